"""The five-part designs of saved format 1, as graphs."""

from dataclasses import replace
from typing import Any

from tilewright.sparse.graph.design import CPU_LANES, Design, Fork, Graph, Leaf, Then
from tilewright.sparse.graph.operators import (
    WARP,
    Bands,
    Block,
    Cpu,
    Gpu,
    Indices,
    Interleave,
    Sort,
    Thread,
    Warp,
    refusal,
)

_ALL_ROWS = 1 << 30


def from_format_1(old: Any) -> Design:
    """The same division of work. CSR becomes slices, which hold the same entries lane by lane."""
    storage, split, reduction, run = (old[key] for key in ("storage", "split", "reduction", "execution"))
    execution: Gpu | Cpu
    if run["kind"] == "Simt":
        execution = Gpu(run["block"], run["unroll"], 0 if run["streaming"] else Gpu.keep)
        lanes, warps = WARP, execution.block // WARP
    else:
        execution = Cpu(run["threads"], run["stealing"], run["gather"], run["prefetch"])
        lanes, warps = CPU_LANES, 1
    indices = Indices(16 if storage["short_columns"] else 32)
    numbers = storage.get("width", 1), storage.get("stack", 1), reduction["lanes"], split.get("depth", 1)
    if any(type(number) is not int or number < 1 for number in numbers):
        raise refusal(f"its width, stack, lanes and depth must be whole numbers, not {numbers}")
    width, stack, row_lanes, depth = numbers
    ways = Interleave(max(1, max(width * stack, row_lanes) // lanes))

    graph: Graph
    if storage["kind"] == "Sliced":
        graph = Leaf(Warp(nonzeros=depth * width * stack), interleave=ways, indices=indices)
    elif split["kind"] == "EqualNonzeros" and isinstance(execution, Gpu):
        graph = Leaf(Thread(chunk=execution.unroll), Block(nonzeros=split["count"]), indices=indices)
    else:
        graph = Leaf(Warp(rows=lanes * ways.ways // row_lanes), interleave=ways, indices=indices)
    long = Leaf(Warp(chunk=reduction["piece"] // warps), Block(chunk=reduction["piece"]), indices=indices)
    if old["arrangement"]["kind"] == "Sorted":
        window = old["arrangement"]["window"]
        graph = Then(Sort(0 if window == _ALL_ROWS else window), graph)
    return Design(execution, Fork(Bands(reduction["longest"]), graph, replace(long, interleave=ways)))
