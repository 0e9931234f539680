"""Products with a block of vectors: how a kernel holds them, and the design that it follows."""

from typing import Any

import numpy as np

from tilewright.core.integers import ceil_pow2, floor_pow2
from tilewright.runtime.device import DeviceInfo
from tilewright.sparse.graph.design import CPU_LANES, Design, Fork, Graph, Leaf, Then
from tilewright.sparse.graph.operators import (
    WARP,
    Bands,
    Block,
    Blocks,
    Cpu,
    Gpu,
    Interleave,
    Panels,
    Sort,
    Values,
    Warp,
)
from tilewright.sparse.packing.steps import Vectors
from tilewright.sparse.space.features import Features
from tilewright.sparse.task import SpmvTask

MAX_VECTORS = 32
"""The columns of a block that one pass over the matrix takes."""
_WIDEST_LOAD, _NARROW = 16, 8
_LONGEST, _PIECE = 512, 4096
_PANEL_BYTES, _SHARED_CACHE_BYTES = 128 << 10, 4 << 20
_ENTRIES_A_PANEL = 48


def suits_slices(task: SpmvTask, count: int) -> bool:
    """Whether these designs are likely to beat the kernels of `spmm`, which share nothing between rows."""
    if task.device.kind == "cpu":
        return False
    # Blocks of one column save too few reads to repay a pass over the matrix for every 32 columns.
    return count <= _NARROW or (task.structure.block_columns > 1 and _has_dense_blocks(task.structure))


def _has_dense_blocks(matrix: Features) -> bool:
    return matrix.block_rows > 1 and matrix.block_fill > 0.75


def vectors_for(
    count: int, dtype: np.dtype[Any], device: DeviceInfo, alignment: int = _WIDEST_LOAD
) -> Vectors:
    """Counts that round up alike share a kernel. `alignment` is that of the arrays' first bytes."""
    columns = min(ceil_pow2(count), MAX_VECTORS)
    if device.kind == "cpu":
        return Vectors(columns, 1)
    item = max(1, min(count & -count, min(alignment, _WIDEST_LOAD) // dtype.itemsize))
    return Vectors(item, columns // item)


def design_for(vectors: Vectors, matrix: Features, device: DeviceInfo, values: str) -> Design:
    """Reading X costs far more than reading the matrix, so this goes by how X's rows are reused."""
    on_cpu = device.kind == "cpu"
    row_bytes = vectors.columns * matrix.value_bytes
    shape = Blocks(matrix.block_rows, matrix.block_columns)
    # Each row of a dense block has a sum in registers.
    blocked = _has_dense_blocks(matrix) and (not on_cpu or shape.rows * row_bytes <= 384)
    long_rows, uneven = matrix.row_mean > 32, matrix.row_deviation > matrix.row_mean
    ways = 1 if on_cpu or blocked or long_rows else 2 if uneven else 4
    slots = (CPU_LANES if on_cpu else WARP // vectors.group) * ways
    block = max(WARP, min(128 if long_rows else 256, floor_pow2(device.block_threads)))
    execution = Cpu(stealing=True) if on_cpu else Gpu(block, 2 if blocked else 8 // ways, keep=0)
    storage: dict[str, Any] = {
        "interleave": Interleave(ways),
        "values": Values("plain" if blocked else values),
    }

    graph: Graph = Then(Sort(256), Leaf(Warp(nonzeros=32 * slots), **storage))
    if matrix.row_longest > _LONGEST:
        chunk = _PIECE * WARP // block
        long = Leaf(Warp(chunk=chunk), Block(nonzeros=_PIECE), sums=("warp", "shared", "pass"), **storage)
        graph = Fork(Bands(_LONGEST), graph, long)
    # Panels keep their rows of X in cache, if the partial sums are few beside the entries.
    panels = min(matrix.columns * row_bytes // _PANEL_BYTES, int(matrix.row_mean / _ENTRIES_A_PANEL))
    if matrix.scatter > 0.3 and panels > 1 and (on_cpu or matrix.columns * row_bytes > _SHARED_CACHE_BYTES):
        graph = Then(Panels(count=min(panels, 1024)), graph)
    return Design(execution, Then(shape, graph) if blocked else graph)
