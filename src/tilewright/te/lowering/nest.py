"""Builds one stage's loop nest, over a given box of its tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.core.errors import ScheduleError
from tilewright.ir import expr as ir
from tilewright.ir.regions import Span
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import (
    BLOCKS,
    THREADS,
    Allocate,
    AllReduce,
    Elect,
    For,
    Pragma,
    Stmt,
    Store,
    guarded,
    seq,
)
from tilewright.te.schedule.relations import ByAxis, ancestors, extents_of, roots_from_leaves
from tilewright.te.schedule.stage import Stage
from tilewright.te.tensor.expr import IterVar
from tilewright.te.tensor.operations import ComputeOp
from tilewright.te.tensor.recurrence import ScanOp
from tilewright.te.tensor.reducer_laws import for_partial_results
from tilewright.te.tensor.reduction import Fold


@dataclass(frozen=True)
class _Loops:
    """Loop variables for some of a stage's leaves, and what its axes are in terms of them."""

    stage: Stage
    variables: dict[IterVar, ir.Var]
    extents: ByAxis
    resolve: ir.Rewriter
    inside: ir.Expr
    """The condition that the element is within the tensor and the box."""
    counted: ir.Expr
    """The condition that the term is within the reduction's range."""

    def around(self, leaves: Sequence[IterVar], body: Stmt, labelled: bool = True) -> Stmt:
        for leaf in reversed(leaves):
            kind = "scan" if leaf.role == "scan" else self.stage.kind(leaf)
            label = (self.stage, leaf) if labelled else None
            body = For(self.variables[leaf], self.extents[leaf], kind, body, label)
            annotations = self.stage.annotations.get(leaf)
            for key, value in sorted(annotations.pragmas.items()) if annotations else ():
                body = Pragma(key, value, body)
        return body


class _Axes:
    """The ranges of a stage's axes. Those of reduce axes may be in terms of the other axes."""

    def __init__(
        self, stage: Stage, spans: dict[IterVar, Span], shape: Sequence[ir.Expr], simplify: Simplifier
    ) -> None:
        self.stage, self.spans, self.simplify = stage, spans, simplify
        self.limits = {
            axis: size for axis, size in zip(spans, shape, strict=False) if spans[axis] != Span(ir.ZERO, size)
        }
        """Of the axes whose box may reach past the tensor."""
        bound = ancestors(
            stage.relations, [leaf for leaf in stage.leaves if stage.kind(leaf) in BLOCKS + THREADS]
        )
        self.extents = extents_of(stage.relations, {a: s.extent for a, s in spans.items()}, bound, simplify)

    def variables(self, leaves: Sequence[IterVar], suffix: str = "") -> dict[IterVar, ir.Var]:
        return {leaf: ir.loop_var(leaf.name + suffix, self.extents[leaf]) for leaf in leaves}

    def loops(self, variables: dict[IterVar, ir.Var]) -> _Loops:
        """`variables` are in the order of their loops. They may leave out all the reduce axes."""
        stage, simplify = self.stage, self.simplify
        values: ByAxis = {}
        guards = {}
        for role in "spatial", "reduce", "scan":
            own = {leaf: var for leaf, var in variables.items() if leaf.role == role}
            found, guards[role] = roots_from_leaves(stage.relations, self.extents, own)
            values |= found
        # An axis of extent 1 is always 0, since the guards exclude other values.
        values |= {
            axis: ir.ZERO for axis, span in self.spans.items() if span.extent is ir.ONE and axis in values
        }
        positions: dict[ir.Var, ir.Expr] = {
            a.node: ir.binary("+", s.start, values[a]) for a, s in self.spans.items() if a in values
        }
        for _ in positions:
            positions = dict(zip(positions, map(ir.substituting(positions), positions.values()), strict=True))
            if all(position.variables.isdisjoint(positions) for position in positions.values()):
                break
        substitute = ir.substituting(positions)

        def resolve(expr: ir.Expr) -> ir.Expr:
            return simplify(substitute(expr))

        for axis, limit in self.limits.items():
            guards["spatial"] += [ir.binary("<=", 0, axis.node), ir.binary("<", axis.node, limit)]
        inside = resolve(ir.conjunction(guards["spatial"] + guards["scan"]))
        counted = resolve(ir.conjunction(guards["reduce"]))
        extents: ByAxis = {}
        for leaf in variables:
            extents[leaf] = extent = resolve(self.extents[leaf])
            known = {variables[outer] for outer in extents if outer is not leaf}
            inner = (set(variables.values()) | set(positions)) - known
            if not extent.variables.isdisjoint(inner):
                raise ScheduleError(
                    f"cannot order the loops of {stage.name} so: the range of axis {leaf.name} depends on "
                    f"{min(var.name for var in extent.variables & inner)}; put that loop outside it"
                )
            if extent.buffers:
                guard = ir.conjuncts(inside) + ir.conjuncts(counted)
                tests = [part for part in guard if part.variables.isdisjoint(inner)]
                extents[leaf] = simplify(ir.Select(ir.conjunction(tests), extent, ir.ZERO))
        return _Loops(stage, variables, extents, resolve, inside, counted)


def scan_nest(stage: Stage, scan: ScanOp, simplify: Simplifier) -> tuple[Stmt, ir.Expr, ir.Expr]:
    """A scan's loops with an empty body, the current step's index, and the condition that it exists."""
    axes = _Axes(stage, {scan.scan_axis: Span(scan.start, scan.steps)}, (), simplify)
    loops = axes.loops(axes.variables(stage.leaves))
    return loops.around(stage.leaves, seq()), loops.resolve(scan.scan_axis.node), loops.inside


def compute_nest(
    stage: Stage, op: ComputeOp, box: Sequence[Span], simplify: Simplifier, is_padded: bool = False
) -> Stmt:
    """If it `is_padded`, all of the box is computed, and not only what lies within the tensor."""
    spans = dict(zip(op.axis, box, strict=True))
    if fold := op.fold:
        for axis, start, extent in zip(fold.axes, fold.starts, fold.extents, strict=True):
            spans[axis] = Span(start, simplify(ir.binary("max", extent, 0)))
    axes = _Axes(stage, spans, () if is_padded else op.buffers[0].shape, simplify)
    element = [ir.Load(buffer, tuple(axis.node for axis in op.axis)) for buffer in op.buffers]

    def result(loops: _Loops, values: Sequence[ir.Expr], when: ir.Expr = ir.TRUE) -> Stmt:
        body = _store(loops, element, values, ir.conjunction([loops.inside, when]))
        return body if stage.predicate is None else Elect(_predicate(stage), body)

    if fold and any(leaf.role == "reduce" and stage.kind(leaf) in THREADS for leaf in stage.leaves):
        return _across_threads(axes, op, fold, result)
    loops = axes.loops(axes.variables(stage.leaves))
    if not fold:
        return loops.around(stage.leaves, result(loops, op.values))
    first = next(
        (position for position, leaf in enumerate(stage.leaves) if leaf.role == "reduce"), len(stage.leaves)
    )
    outer, inner = stage.leaves[:first], stage.leaves[first:]
    inner_spatial = [leaf for leaf in inner if leaf.role == "spatial"]
    initialising = axes.loops(
        {leaf: loops.variables[leaf] for leaf in outer} | axes.variables(inner_spatial, ".init")
    )
    initialise = initialising.around(
        inner_spatial, result(initialising, fold.init or fold.reducer.identities), labelled=False
    )
    step = result(
        loops, fold.reducer.combine(element, op.values), ir.conjunction([loops.counted, fold.where])
    )
    return loops.around(outer, seq(initialise, loops.around(inner, step)))


def _store(loops: _Loops, targets: Sequence[ir.Load], values: Sequence[ir.Expr], when: ir.Expr) -> Stmt:
    positions = tuple(ir.Load(target.buffer, tuple(map(loops.resolve, target.indices))) for target in targets)
    return guarded(loops.resolve(when), Store(positions, tuple(map(loops.resolve, values))))


def _across_threads(axes: _Axes, op: ComputeOp, fold: Fold, result: Callable[..., Stmt]) -> Stmt:
    """Each thread reduces its own terms, so the reduce loops move innermost: threads first, then the rest."""
    stage = axes.stage
    spatial = [leaf for leaf in stage.leaves if leaf.role == "spatial"]
    reducing = sorted(
        (leaf for leaf in stage.leaves if leaf.role == "reduce"), key=lambda k: stage.kind(k) not in THREADS
    )
    loops = axes.loops(axes.variables(spatial + reducing))
    slots = tuple(ir.Load(ir.Buffer(f"{b.name}.partial", b.dtype, (), "local"), ()) for b in op.buffers)
    when = ir.conjunction([loops.inside, loops.counted, fold.where])
    merger = for_partial_results(fold.reducer)
    body = seq(
        *[Allocate(slot.buffer) for slot in slots],
        Store(slots, fold.reducer.identities),
        loops.around(reducing, _store(loops, slots, fold.reducer.combine(slots, op.values), when)),
        AllReduce(merger, slots, tuple(stage.kind(k) for k in reducing if stage.kind(k) in THREADS)),
        result(loops, merger.combine(fold.init, slots) if fold.init else slots),
    )
    return loops.around(spatial, body)


def _predicate(stage: Stage) -> ir.Expr:
    """With each bound axis renamed as its thread axis."""
    assert stage.predicate
    bound = {
        leaf.node: ir.Var(stage.kind(leaf), loop=True) for leaf in stage.leaves if stage.kind(leaf) in THREADS
    }
    renamed = ir.substituting(bound)(stage.predicate)
    first: dict[str, ir.Var] = {}
    return ir.substituting({var: first.setdefault(var.name, var) for var in renamed.variables})(renamed)
