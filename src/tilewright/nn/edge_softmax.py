"""Graph attention's weights: a softmax over each node's edges, of scores that its two ends add up to.

The kernels are tensor expressions. Every stage is an argument, so that PyTorch's allocator has its memory.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from tilewright import te
from tilewright.operators.pytorch import step
from tilewright.runtime.device import DeviceInfo
from tilewright.te.building import build
from tilewright.te.operator import Module

_ROW_THREADS, _BLOCK_THREADS, _UNROLL = 16, 128, 4


class Pattern(NamedTuple):
    """A graph's entries by rows, which are the targets, as int32 tensors."""

    starts: Any
    rows: Any
    columns: Any
    column_starts: Any
    by_column: Any
    """The entries in the order of their columns."""


class _Program:
    """`ends[h, 0]` has what each node adds as a target, and `ends[h, 1]` as a source."""

    def __init__(self, dtype: str) -> None:
        self.heads, self.nodes, self.entries = heads, nodes, entries = (
            te.var("heads"),
            te.var("nodes"),
            te.var("entries"),
        )
        self.slope, self.ends = te.var("slope", dtype), te.placeholder((heads, 2, nodes), dtype, "ends")
        lengths = nodes + 1, entries, entries, nodes + 1, entries
        self.pattern = Pattern(
            *(te.placeholder(n, "int32", name) for n, name in zip(lengths, Pattern._fields, strict=True))
        )

    def added(self, head: Any, row: Any, entry: Any) -> Any:
        return self.ends[head, 0, row] + self.ends[head, 1, self.pattern.columns[entry]]

    def score(self, head: Any, row: Any, entry: Any) -> Any:
        added = self.added(head, row, entry)
        return te.max(added, 0) + self.slope * te.min(added, 0)

    def each_entry(self, name: str, value: Callable[..., Any]) -> Any:
        return te.compute((self.heads, self.entries), lambda h, e: value(h, self.pattern.rows[e], e), name)

    def each_node(self, name: str, reducer: Any, term: Callable[..., Any], by_column: bool = False) -> Any:
        starts = self.pattern.column_starts if by_column else self.pattern.starts

        def reduced(head: Any, node: Any) -> Any:
            entry = te.reduce_axis((starts[node], starts[node + 1]), "k")
            return reducer(term(head, node, entry), axis=entry)

        return te.compute((self.heads, self.nodes), reduced, name)

    def built(self, device: DeviceInfo, inputs: list[Any], stages: list[Any]) -> Module:
        # `Graph` has checked the indices.
        s = te.create_schedule(stages, check_bounds=False)
        for stage in (s[each] for each in stages):
            (_on_cpu if device.kind == "cpu" else _on_gpu)(stage, *stage.leaf_iter_vars)
        args = [self.ends, *self.pattern, *inputs, *stages, self.slope]
        return build(s, args, device.name, threads=device.threads)


def _on_cpu(stage: te.Stage, head: Any, item: Any, term: Any = None) -> None:
    chunk, inner = stage.split(item, 256)
    stage.parallel(stage.fuse(head, chunk))
    if term is None:
        stage.vectorize(inner)


def _on_gpu(stage: te.Stage, head: Any, item: Any, term: Any = None) -> None:
    block, thread = stage.split(item, _BLOCK_THREADS // (1 if term is None else _ROW_THREADS))
    stage.bind(block, te.thread_axis("blockIdx.x"))
    if term is None:
        stage.reorder(block, thread, head)
        stage.bind(thread, te.thread_axis("threadIdx.x"))
        stage.unroll(stage.split(head, _UNROLL)[1])
        return
    turns, lane = stage.split(term, _ROW_THREADS)
    stage.bind(head, te.thread_axis("blockIdx.y"))
    stage.bind(thread, te.thread_axis("threadIdx.y"))
    stage.bind(lane, te.thread_axis("threadIdx.x"))
    stage.unroll(stage.split(turns, _UNROLL)[1])


@cache
def _forward_function(device: DeviceInfo, dtype: str, has_counts: bool) -> Module:
    p = _Program(dtype)
    counts = te.placeholder(p.entries, "float32", "counts")
    top = p.each_node("top", te.max, p.score)
    power = p.each_entry(
        "power", lambda h, i, e: te.exp(p.score(h, i, e) - top[h, i]) * (counts[e] if has_counts else 1)
    )
    total = p.each_node("total", te.sum, lambda h, i, e: power[h, e])
    weights = p.each_entry("weights", lambda h, i, e: power[h, e] / total[h, i])
    return p.built(device, [counts] if has_counts else [], [top, power, total, weights])


@cache
def _backward_function(device: DeviceInfo, dtype: str) -> Module:
    p = _Program(dtype)
    weights, given = (te.placeholder((p.heads, p.entries), dtype, name) for name in ("weights", "gradient"))
    mean = p.each_node("mean", te.sum, lambda h, i, e: weights[h, e] * given[h, e])

    def of_score(h: Any, i: Any, e: Any) -> Any:
        is_positive = (p.added(h, i, e) > 0).astype(dtype)
        return weights[h, e] * (given[h, e] - mean[h, i]) * (is_positive + (1 - is_positive) * p.slope)

    scores = p.each_entry("scores", of_score)
    targets = p.each_node("targets", te.sum, lambda h, i, e: scores[h, e])
    sources = p.each_node(
        "sources", te.sum, lambda h, j, e: scores[h, p.pattern.by_column[e]], by_column=True
    )
    return p.built(device, [weights, given], [mean, scores, targets, sources])


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


@step
def edge_softmax_forward(operator: Any, counts: Any, ends: Any, *rest: Any) -> None:
    pattern, others = rest[: len(Pattern._fields)], rest[len(Pattern._fields) :]
    function = _forward_function(operator._device.info, _dtype_name(ends), counts is not None)
    function(ends, *pattern, *([] if counts is None else [counts]), *others)


@step
def edge_softmax_backward(operator: Any, ends: Any, *rest: Any) -> None:
    _backward_function(operator._device.info, _dtype_name(ends))(ends, *rest)


class EdgeSoftmax(torch.autograd.Function):  # type: ignore[misc]
    """`apply(ends, slope, key, counts, *pattern)` gives a weight for each head and entry.

    `key` is that of the graph's operator. `counts` has how often each edge is listed, or is None.
    """

    @staticmethod
    def forward(ctx: Any, ends: Any, slope: float, key: int, counts: Any, *pattern: Any) -> Any:
        ends, (heads, _, nodes) = ends.detach().contiguous(), ends.shape
        stages = [ends.new_empty(heads, size) for size in (nodes, pattern[1].shape[0]) * 2]
        edge_softmax_forward(key, [counts, ends, *pattern], stages, [slope])
        ctx.save_for_backward(ends, stages[-1], *pattern)
        ctx.slope, ctx.key = slope, key
        return stages[-1]

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        ends, weights, *pattern = ctx.saved_tensors
        heads, _, nodes = ends.shape
        stages = [ends.new_empty(heads, size) for size in (nodes, weights.shape[1], nodes, nodes)]
        edge_softmax_backward(
            ctx.key, [ends, *pattern, weights.detach(), gradient.contiguous()], stages, [ctx.slope]
        )
        return torch.stack(stages[2:], 1), None, None, None, *(None for _ in pattern)
