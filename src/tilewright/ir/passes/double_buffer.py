"""Computes a stage one iteration early, into the other half of a buffer of twice the size."""

from dataclasses import replace

from tilewright.core.errors import ScheduleError
from tilewright.ir.expr import ZERO, Buffer, Expr, Load, binary, const, redirecting, substituting
from tilewright.ir.stmt import (
    Allocate,
    For,
    If,
    Produce,
    Stmt,
    Store,
    expressions,
    find,
    items_of,
    map_loops,
    rewrite,
    seq,
)


def double_buffer(stmt: Stmt) -> Stmt:
    return map_loops(stmt, _pipelined)


def _pipelined(loop: For) -> Stmt:
    items = items_of(loop.body)
    stages = [item for item in items if isinstance(item, Produce) and item.double]
    if not stages:
        return loop
    for stage in stages:
        others = [store for item in items if item is not stage for store in find(item, Store)]
        _check(stage, loop, {target.buffer for store in others for target in store.targets})
    doubled = {old: replace(old, shape=(const(2), *old.shape)) for stage in stages for old in stage.buffers}

    def in_half(stmt: Stmt, step_index: Expr) -> Stmt:
        half = binary("%", step_index, 2)
        return rewrite(stmt, redirecting(doubled, lambda at: Load(doubled[at.buffer], (half, *at.indices))))

    def produce(stage: Produce, step_index: Expr, ahead: bool) -> Stmt:
        body = in_half(rewrite(stage.body, substituting({loop.var: step_index})), step_index)
        made = Produce(stage.name, tuple(doubled[buffer] for buffer in stage.buffers), body, ahead=ahead)
        return If(binary("<", step_index, loop.extent), made)

    rest = [i for i in items if i not in stages and not (isinstance(i, Allocate) and i.buffer in doubled)]
    following = binary("+", loop.var, 1)
    body = seq(*[produce(stage, following, True) for stage in stages], in_half(seq(*rest), loop.var))
    first = [produce(stage, ZERO, False) for stage in stages]
    return seq(*map(Allocate, doubled.values()), *first, replace(loop, body=body))


def _check(stage: Produce, loop: For, made_here: set[Buffer]) -> None:
    start = f"cannot double-buffer {stage.name} over axis {loop.var.name}"
    if loop.kind not in ("serial", "unrolled"):
        raise ScheduleError(f"{start}: that loop is {loop.kind}; use compute_at with a plain loop")
    for expr in expressions(stage):
        if late := expr.buffers & made_here:
            raise ScheduleError(
                f"{start}: it reads {min(buffer.name for buffer in late)}, which the same iteration "
                f"computes; compute that inside {stage.name} or further out"
            )
