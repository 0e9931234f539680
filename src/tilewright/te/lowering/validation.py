"""Schedules that `lower` can show but `build` refuses, since their results would be wrong or unwritten."""

from collections.abc import Iterator, Sequence

from tilewright.ir import expr as ir
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import BLOCKS, THREADS, VIRTUAL
from tilewright.ir.text import expr_text
from tilewright.te.lowering.graph import Graph
from tilewright.te.schedule.relations import extents_of, keeps_order
from tilewright.te.schedule.schedule import Schedule
from tilewright.te.schedule.stage import Stage
from tilewright.te.tensor.operations import ComputeOp, PlaceholderOp, Storage
from tilewright.te.tensor.reducer_laws import UNCHANGED, Rearrangement, counterexample


def build_errors(schedule: Schedule, graph: Graph, arguments: Sequence[Storage]) -> Iterator[str]:
    for buffer in arguments:
        yield from _argument_errors(buffer, schedule.by_buffer.get(buffer), graph)
    for stage in graph.ops:
        yield from _loop_errors(stage)
        yield from _reducer_errors(stage)
        yield from _predicate_errors(stage)
        if stage.doubled and (stage not in graph.sites or stage.op.buffers[0] in graph.aliases):
            yield f"cannot double-buffer {stage.name}: it is computed only once; use compute_at first"


def _argument_errors(buffer: Storage, stage: Stage | None, graph: Graph) -> Iterator[str]:
    start = f"cannot take {buffer.name} as an argument"
    if buffer in graph.aliases:
        yield f"{start}: it is part of {graph.aliases[buffer].name}; pass the scan's result"
    elif isinstance(buffer.tensor.op, PlaceholderOp):
        return
    elif stage is None:
        yield f"{start}: this schedule never writes it; give its op to create_schedule"
    elif stage.inlined:
        yield (
            f"{start}: it is inlined, so it is never written; "
            "use compute_root, or leave it out of the arguments"
        )
    elif stage.alignments:
        yield f"{start}: storage_align would pad it, and an argument is contiguous; align a cache of it"


def _loop_errors(stage: Stage) -> Iterator[str]:
    bound: dict[str, str] = {}
    for leaf in stage.leaves:
        kind, what = stage.kind(leaf), f"axis {leaf.name} of {stage.name}"
        if leaf.role == "reduce":
            if kind == "parallel":
                yield (
                    f"cannot run {what} in parallel: it is a reduction, so threads would race; "
                    "use rfactor first"
                )
            if kind == "vectorized":
                yield f"cannot vectorize {what}: it is a reduction, so lanes would race; use rfactor first"
            if kind in (*BLOCKS, VIRTUAL):
                yield (
                    f"cannot bind {what} to {kind}: it is a reduction; "
                    "bind it to threadIdx, or use rfactor first"
                )
        if kind in bound:
            yield (
                f"cannot bind {what} to {kind}: axis {bound[kind]} has that; "
                "fuse them, or use another thread axis"
            )
        if kind in BLOCKS + THREADS:
            bound[kind] = leaf.name


def _reducer_errors(stage: Stage) -> Iterator[str]:
    if not isinstance(stage.op, ComputeOp) or not (fold := stage.op.fold) or not fold.terms:
        return
    loops = [leaf for leaf in stage.leaves if leaf.role == "reduce"]
    # Threads combine their results in the order of their numbers, in which x changes fastest.
    bound = [leaf for axis in reversed(THREADS) for leaf in loops if stage.kind(leaf) == axis]
    order = [*bound, *(leaf for leaf in loops if stage.kind(leaf) not in THREADS)]
    extents = extents_of(stage.relations, dict(zip(fold.axes, fold.extents, strict=True)), (), Simplifier())
    reordered = not keeps_order(stage.relations, fold.axes, order, extents)
    change = fold.rearrangement | Rearrangement(reordered, regrouped=bool(bound))
    if change == UNCHANGED or not (found := counterexample(fold.reducer, fold.terms, fold.init, change)):
        return
    if bound:
        action = f"reduce axis {bound[0].name} of {stage.name} across threads"
    elif fold.rearrangement != UNCHANGED:
        action = f"rfactor {stage.name}"
    else:
        action = f"put the reduce loops of {stage.name} in the order {', '.join(leaf.name for leaf in loops)}"
    yield (
        f"cannot {action}: the result of its reducer {fold.reducer.name} would change, as {found}; "
        "keep the reduce loops in their order on one thread, or use a reducer that is associative and "
        "commutative, and whose identity leaves every value unchanged"
    )


def _predicate_errors(stage: Stage) -> Iterator[str]:
    if (predicate := stage.predicate) is None or predicate is ir.TRUE:
        return
    bound = {leaf.node for leaf in stage.leaves if stage.kind(leaf) in THREADS}
    others = [var for var in predicate.variables - bound if not (var.loop and var.name in THREADS)]
    if others or predicate.buffers or not predicate.variables:
        yield (
            f"cannot store {stage.name} only where {expr_text(predicate)}: elements would be left unwritten; "
            "a store predicate may only choose among threads, so put a mask in te.if_then_else"
        )
