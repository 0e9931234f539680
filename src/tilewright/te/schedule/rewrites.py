"""The primitives that add a stage, and so redefine another: cache_read, cache_write and rfactor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.core.errors import ScheduleError
from tilewright.ir import expr as ir
from tilewright.ir.linear import linear
from tilewright.ir.simplify import Simplifier
from tilewright.te.schedule.relations import (
    ByAxis,
    extents_of,
    family,
    keeps_order,
    leaves_from_roots,
    roots_from_leaves,
)
from tilewright.te.schedule.stage import Stage
from tilewright.te.tensor.expr import Expr, IterVar, Range, checked_depth, listed
from tilewright.te.tensor.operations import ComputeOp, Tensor, new_compute, spatial_axes
from tilewright.te.tensor.reducer_laws import Rearrangement, for_partial_results
from tilewright.te.tensor.reduction import Fold


def value_at(op: ComputeOp, load: ir.Load) -> ir.Expr:
    """What a read of an elementwise stage stands for."""
    indices = {axis.node: index for axis, index in zip(op.axis, load.indices, strict=True)}
    return ir.substituting(indices)(op.values[op.buffers.index(load.buffer)])


def with_inlined(reader: ComputeOp, producer: ComputeOp) -> ComputeOp:
    return reader.rewritten(
        ir.redirecting(producer.buffers, lambda load: checked_depth(value_at(producer, load)))
    )


def indexing_axes(op: ComputeOp, load: ir.Load) -> tuple[IterVar, ...]:
    """The op's axes in each of a read's indices, one index after another."""
    axes = op.axis + op.reduce_axis
    return tuple(axis for index in load.indices for axis in axes if axis.node in index.variables)


def cached_copy(
    tensor: Tensor, scope: str, readers: Sequence[Stage], order: Any, indexed_by: Any
) -> ComputeOp:
    """A copy of the tensor, which the readers now read in its place. See `Schedule.cache_read`."""
    dimensions = list(range(tensor.ndim))
    order = dimensions if order is None else listed(order)
    if not all(isinstance(each, int) for each in order) or sorted(order) != dimensions:
        raise ScheduleError(f"cannot cache {tensor.name}: order must be some order of {dimensions}")
    axis = spatial_axes((f"ax{dimension}" for dimension in dimensions), tensor.buffer.shape)
    copy = new_compute(f"{tensor.name}.{scope}", [axis[each] for each in order], [tensor(*axis).node], None)

    def redirected(reader: Stage) -> ComputeOp:
        start = f"cannot cache {tensor.name} for {reader.name}"
        if tensor not in reader.op.input_tensors or not isinstance(op := reader.op, ComputeOp):
            inputs = ", ".join(each.name for each in reader.op.input_tensors) or "nothing"
            raise ScheduleError(f"{start}: that stage reads {inputs}")

        def moved(load: ir.Load) -> ir.Load:
            wanted = indexed_by is None or [*map(id, indexing_axes(op, load))] == [
                *map(id, listed(indexed_by))
            ]
            return ir.Load(copy.buffers[0], tuple(load.indices[each] for each in order)) if wanted else load

        changed = op.rewritten(ir.redirecting([tensor.buffer], moved))
        if copy.output(0) not in changed.input_tensors:
            raise ScheduleError(f"{start}: none of its reads there is indexed by {indexed_by}")
        return changed

    for reader, op in [(reader, redirected(reader)) for reader in readers]:
        reader.op = op
    return copy


def cached_result(stage: Stage, scope: str) -> ComputeOp:
    """The stage's computation, with a dimension for each spatial loop. The stage becomes its copy."""
    op = stage.definition("cache the writes of")
    simplify = _simplifier(op)
    extents = extents_of(stage.relations, dict(zip(op.axis, op.buffers[0].shape, strict=True)), (), simplify)
    leaves = [leaf for leaf in stage.leaves if leaf.role == "spatial"]
    axis = spatial_axes((f"{leaf.name}.c" for leaf in leaves), (extents[leaf] for leaf in leaves))
    values, guards = roots_from_leaves(stage.relations, extents, _paired(leaves, axis))
    inside = _needed(guards, axis, simplify)
    moved = op.rewritten(ir.substituting({each.node: values[each] for each in op.axis}))

    def if_inside(values: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
        return tuple(v if inside is ir.TRUE else ir.Select(inside, v, ir.const(0, v.dtype)) for v in values)

    if fold := moved.fold:
        spans = tuple(e if e.fixed else if_inside([e])[0] for e in fold.extents)
        fold = replace(
            fold, extents=spans, where=ir.conjunction([inside, fold.where]), init=if_inside(fold.init)
        )
    cache = new_compute(f"{op.name}.{scope}", axis, moved.values if fold else if_inside(moved.values), fold)
    positions = leaves_from_roots(stage.relations, extents, _paired(op.axis, op.axis))
    indices = tuple(simplify(positions[leaf]) for leaf in leaves)
    stage.restart(op.redefined([ir.Load(buffer, indices) for buffer in cache.buffers], None))
    return cache


def factored(stage: Stage, axis: IterVar, position: int) -> ComputeOp:
    """The partial results, one for each value of a reduce loop. The stage becomes their combination."""
    op = stage.definition("rfactor")
    stage.position_of(axis, "rfactor")
    start = f"cannot rfactor axis {axis.name} of {op.name}"
    if axis.role != "reduce" or not (fold := op.fold):
        raise ScheduleError(f"{start}: it is not a reduction; use a reduce axis, or a part of one")
    if not isinstance(position, int) or not -len(op.axis) - 1 <= position <= len(op.axis):
        raise ScheduleError(f"{start}: factor_axis must be from 0 to {len(op.axis)}, not {position}")
    simplify = _simplifier(op)
    related = family(stage.relations, axis)
    spans = {k: simplify(ir.binary("max", e, 0)) for k, e in zip(fold.axes, fold.extents, strict=True)}
    extents = extents_of(stage.relations, {k: spans[k] for k in fold.axes if k in related}, (), simplify)
    if not extents[axis].fixed:
        raise ScheduleError(f"{start}: its extent varies; split it by a factor, and rfactor the inner part")
    spatial = spatial_axes((each.name for each in op.axis), op.buffers[0].shape)
    [partial] = spatial_axes([axis.name], [extents[axis]])
    leaves = [leaf for leaf in stage.leaves if leaf in related and leaf is not axis]
    fresh = [_reduce_axis(leaf.name, extents[leaf]) for leaf in leaves]
    values, guards = roots_from_leaves(stage.relations, extents, _paired([axis, *leaves], [partial, *fresh]))
    ranges = zip(fold.axes, fold.starts, fold.extents, strict=True)
    kept = [(k, first, extent) for k, first, extent in ranges if k not in related]
    new = [(k, ir.ZERO, extents[leaf]) for k, leaf in zip(fresh, leaves, strict=True)]
    # TVM's order, unless a range needs a loop that it would put inside.
    needs_new = any(k.node in extent.variables for k in related for _, _, extent in kept)
    loops = [*new, *kept] if needs_new else [*kept, *new]
    where = ir.conjunction([_needed(guards, [partial, *fresh], simplify), fold.where])
    axes, starts, lengths = zip(*loops, strict=True) if loops else ((), (), ())
    inner = replace(fold, axes=axes, starts=starts, extents=lengths, where=where, init=())
    offsets = {
        k.node: ir.binary("+", s, values[k])
        for k, s in zip(fold.axes, fold.starts, strict=True)
        if k in related
    }
    if any(not value.variables.isdisjoint(offsets) for value in offsets.values()):
        raise ScheduleError(f"{start}: it is fused with an axis that its range depends on")
    moved = op.redefined(op.values, inner).rewritten(ir.substituting(offsets))
    moved = moved.rewritten(
        ir.substituting({old.node: new.node for old, new in zip(op.axis, spatial, strict=True)})
    )
    if moved.fold and not moved.fold.axes:
        terms = zip(moved.values, fold.reducer.identities, strict=True)
        where = moved.fold.where
        moved = moved.redefined(
            [v if where is ir.TRUE else ir.Select(where, v, none) for v, none in terms], None
        )
    position %= len(op.axis) + 1
    partials = new_compute(f"{op.name}.rf", _inserted(spatial, position, partial), moved.values, moved.fold)
    across = _reduce_axis(f"{axis.name}.v", extents[axis])
    indices = tuple(each.node for each in _inserted(op.axis, position, across))
    others = [k for k, _, _ in kept]
    order = [axis, *leaves, *others] if needs_new else [axis, *others, *leaves]
    in_order = keeps_order(
        [r for r in stage.relations if related.issuperset(r.ends[1])], fold.axes, order, spans | extents
    )
    # With no other reduce loop, and no term left out, each partial result is just one term.
    regrouped = bool(loops) or where is not ir.TRUE
    reducer = for_partial_results(fold.reducer) if regrouped else fold.reducer
    change = fold.rearrangement | Rearrangement(reordered=not in_order, regrouped=regrouped)
    last = Fold(reducer, (across,), (ir.ZERO,), (extents[axis],), ir.TRUE, fold.init, fold.terms, change)
    stage.restart(op.redefined([ir.Load(buffer, indices) for buffer in partials.buffers], last))
    return partials


def _simplifier(op: ComputeOp) -> Simplifier:
    return Simplifier(linear(extent) for extent in op.buffers[0].shape)


def _paired(keys: Sequence[IterVar], axes: Sequence[IterVar]) -> ByAxis:
    return {key: axis.node for key, axis in zip(keys, axes, strict=True)}


def _inserted(axes: Sequence[IterVar], position: int, axis: IterVar) -> list[IterVar]:
    return [*axes[:position], axis, *axes[position:]]


def _reduce_axis(name: str, extent: ir.Expr) -> IterVar:
    return IterVar(name, "reduce", Range(Expr(ir.ZERO), Expr(extent)))


def _needed(guards: Sequence[ir.Expr], axes: Sequence[IterVar], simplify: Simplifier) -> ir.Expr:
    """The guards that can fail while the axes keep to their ranges."""
    ranged = ir.substituting({a.node: ir.loop_var(a.name, a.dom.extent.node) for a in axes if a.dom})
    return ir.conjunction(guard for guard in guards if simplify(ranged(guard)) is not ir.TRUE)
