"""A problem's reference: its own stages again, in float64, each with a bound on a right kernel's error."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.ir import error_bounds as bounds
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import FLOATS
from tilewright.ir.error_bounds import (
    INFINITY,
    WIDE,
    ZERO,
    Analysis,
    Bounded,
    Grid,
    magnitude,
    number,
    total,
)
from tilewright.ir.stmt import Reducer
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.reads import cost_of, long_axes
from tilewright.te.tensor.operations import (
    ComputeOp,
    PlaceholderOp,
    Storage,
    Tensor,
    new_compute,
    spatial_axes,
)
from tilewright.te.tensor.recurrence import ScanOp
from tilewright.te.tensor.reduction import Fold

# A sum of n terms is allowed n roundings, or on made-up data this many times the root of n.
_ROUNDINGS_A_ROOT = 64
_REDUCER_SLACK = 4
_PRIMES = 3, 5, 11, 17, 37, 67, 131, 257, 521, 1031

_Element = tuple[tuple[ir.Var, ...], Bounded]


def reference_of(problem: Problem, grids: Mapping[ir.Buffer, Grid], max_work: float) -> Problem:
    """It takes the problem's inputs and vars, and then for each output its expected values and their bounds.

    Args:
        problem: What is to be checked.
        grids: What is known of the inputs' numbers.
        max_work: In additions. A longer reduction that feeds no other is checked on a sample of its rows.
    """
    widener = _Widener(problem, grids, max_work)
    given = [arg for arg in problem.args if not isinstance(arg, Tensor) or isinstance(arg.op, PlaceholderOp)]
    made = [tensor for output in problem.outputs for tensor in widener.expectation(output)]
    return Problem((*given, *made), problem.values)


def _stored(op: ComputeOp, name: str, values: Sequence[ir.Expr], fold: Fold | None = None) -> list[ir.Expr]:
    """A new stage with the op's axes, as its elements at those axes."""
    made = new_compute(name, op.axis, values, fold)
    return [ir.Load(buffer, tuple(axis.node for axis in op.axis)) for buffer in made.buffers]


class _Widener:
    def __init__(self, problem: Problem, grids: Mapping[ir.Buffer, Grid], max_work: float) -> None:
        self._problem, self._max_work = problem, max_work
        self._elements: dict[ir.Buffer, _Element] = {}
        self._analysis = Analysis(self._elements)
        scans = [op for op in problem.ops if isinstance(op, ScanOp)]
        self._parts: dict[ir.Buffer, list[Tensor]] = {buffer: [] for op in scans for buffer in op.parts}
        """For each init, update and state of a scan, its value and its error as tensors."""
        self._reduced = {
            each
            for op in problem.ops
            if isinstance(op, ScanOp) or (isinstance(op, ComputeOp) and op.fold)
            for each in ir.post_order(
                [t.op for t in op.input_tensors], lambda e: [t.op for t in e.input_tensors]
            )
        }
        for op in problem.ops:
            if isinstance(op, ComputeOp):
                self._compute(op)
            elif isinstance(op, ScanOp):
                self._scan(op)
            elif (buffer := op.buffers[0]) in self._parts:
                own = (
                    Storage(buffer.name, dtype, buffer.shape)
                    for dtype in (bounds.widened(buffer.dtype), WIDE)
                )
                self._parts[buffer] = [PlaceholderOp(each.name, [each]).output(0) for each in own]
                self._define(buffer, self._parts[buffer][0], self._parts[buffer][1])
            else:
                self._define(buffer, op.output(0), None, grids.get(buffer))

    def _define(
        self, buffer: ir.Buffer, value: Tensor, error: Tensor | None, grid: Grid | None = None
    ) -> None:
        at = tuple(ir.Var("index") for _ in buffer.shape)
        load = ir.Load(value.buffer, at)
        wide = bounds.as_wide(load) if load.dtype in FLOATS else load
        self._elements[buffer] = at, Bounded(wide, None if error is None else ir.Load(error.buffer, at), grid)

    def _scan(self, op: ScanOp) -> None:
        inits, updates, states = (
            [tensor for each in part for tensor in self._parts[each.buffer]]
            for part in (op.init, op.update, op.state_placeholder)
        )
        made = ScanOp(op.name, inits, updates, states, (), "", None).outputs
        for buffer, value, error in zip(op.buffers, made[::2], made[1::2], strict=True):
            self._define(buffer, value, error)

    def _compute(self, op: ComputeOp) -> None:
        results = self._reduction(op, op.fold) if op.fold else list(map(self._analysis, op.values))
        for buffer, result in zip(op.buffers, results, strict=True):
            error = result.error or (ZERO if buffer in self._parts else None)
            values = [result.value, *([error] if error else [])]
            tensors = list(new_compute(buffer.name, op.axis, values, None).outputs)
            self._define(buffer, tensors[0], tensors[1] if error else None, None if error else result.grid)
            if buffer in self._parts:
                self._parts[buffer] = tensors

    def _reduction(self, op: ComputeOp, fold: Fold) -> list[Bounded]:
        analysis = self._analysis
        values = op.values
        if fold.operator and analysis(fold.where).error:
            # Only a term whose condition is near a tie is then in doubt.
            values = (ir.Select(fold.where, values[0], fold.reducer.identities[0]),)
            fold = replace(fold, where=ir.TRUE)
        terms, init = ([analysis(each) for each in part] for part in (values, fold.init))
        is_unsure = any(analysis(each).error for each in (*fold.starts, *fold.extents, fold.where))
        wide = replace(fold.rewritten(lambda each: analysis(each).value), terms=None)
        if (sampled := self._sample(op)) is not ir.TRUE:
            wide = replace(wide, extents=(ir.Select(sampled, wide.extents[0], ir.ZERO), *wide.extents[1:]))
        if not fold.operator:
            results = self._any_reducer(op, wide, terms, init)
        elif fold.operator == "+" and op.buffers[0].dtype in FLOATS:
            results = [self._sum(op, wide, terms[0], init)]
        else:
            results = [self._exact_reducer(op, wide, terms[0], init)]
        if is_unsure or sampled is not ir.TRUE:
            known = ir.FALSE if is_unsure else sampled
            return [Bounded(each.value, ir.Select(known, each.error or ZERO, INFINITY)) for each in results]
        return results

    def _sample(self, op: ComputeOp) -> ir.Expr:
        """Which elements to compute: rows at a prime distance, so as to meet every place in a tile."""
        excess, rows = self._problem.iterations(op) * cost_of(op) / self._max_work, long_axes(op)[:-1]
        if excess < 2 or not rows or op in self._reduced or not op.reduce_axis:
            return ir.TRUE
        position: ir.Expr = ir.ZERO
        for axis, _, extent in op.ranges:
            if axis in set(rows):
                position = ir.affine(position, extent, ir.binary("-", ir.binary("-", extent, 1), axis.node))
        return ir.binary(
            "==", ir.binary("%", position, next((p for p in _PRIMES if p > excess), _PRIMES[-1])), 0
        )

    @staticmethod
    def _folded(op: ComputeOp, fold: Fold, columns: Sequence[tuple[str, ir.Expr, ir.Expr]]) -> list[ir.Expr]:
        """Several plain reductions as one stage. Each column has an operator, an identity and a term."""
        left, right = (tuple(ir.Var(side, term.dtype) for *_, term in columns) for side in "xy")
        results = tuple(ir.Binary(name, x, y) for (name, *_), x, y in zip(columns, left, right, strict=True))
        reducer = Reducer("reference", left, right, results, tuple(identity for _, identity, _ in columns))
        return _stored(op, op.name, [term for *_, term in columns], replace(fold, reducer=reducer, init=()))

    def _exact_reducer(self, op: ComputeOp, fold: Fold, term: Bounded, init: list[Bounded]) -> Bounded:
        """A minimum, a maximum or a sum of integers, none of which rounds."""
        name, [identity] = fold.operator or "", fold.reducer.identities
        columns = [(name, self._analysis(identity).value, term.value)]
        value, *errors = self._folded(op, fold, columns + ([("max", ZERO, term.error)] if term.error else []))
        error = total(*errors, *(each.error for each in init), op="max")
        value = ir.Binary(name, init[0].value, value) if init else value
        is_extreme = name in ("min", "max")
        return Bounded(
            value,
            error if is_extreme else bounds.anything_if(error),
            term.grid if is_extreme and not init else None,
        )

    def _sum(self, op: ComputeOp, fold: Fold, term: Bounded, init: list[Bounded]) -> Bounded:
        assert op.fold
        dtype, grid, extents = op.buffers[0].dtype, None if term.error else term.grid, op.fold.extents
        is_fixed, count = all(each.fixed for each in extents), math.prod(map(self._problem.size, extents))
        if grid and is_fixed and not init and (whole := Grid(grid.step, count * grid.most)).fits(dtype):
            return Bounded(self._folded(op, fold, [("+", ZERO, term.value)])[0], None, whole)
        terms = [
            term.value,
            magnitude(term.value),
            *([] if is_fixed else [number(1)]),
            *filter(None, [term.error]),
        ]
        value, size, *rest = self._folded(op, fold, [("+", ZERO, each) for each in terms])
        length = number(count) if is_fixed else rest.pop(0)
        for each in init:
            value, size = ir.Binary("+", each.value, value), ir.Binary("+", magnitude(each.value), size)
        roundings = length
        if is_fixed and not self._problem.examples:
            roundings = number(min(count, _ROUNDINGS_A_ROOT * math.sqrt(count)))
        error: ir.Expr = ir.Binary("*", ir.Binary("+", roundings, number(1)), bounds.rounding(size, dtype))
        if grid and not init:
            is_exact = ir.Binary("<=", size, number(grid.exact_limit(dtype)))
            error = ir.Select(is_exact, ZERO, error)
        return Bounded(value, total(error, *rest, *(each.error for each in init)))

    def _any_reducer(
        self, op: ComputeOp, fold: Fold, terms: list[Bounded], init: list[Bounded]
    ) -> list[Bounded]:
        """A user's reducer, which carries an error beside each of its values, in the written order."""
        old = fold.reducer
        dtypes = [bounds.widened(each.dtype) for each in old.left] + [WIDE] * len(terms)
        left, right = (tuple(ir.Var(side, dtype) for dtype in dtypes) for side in "xy")
        operands = {
            variable: Bounded(new[i], new[len(terms) + i])
            for own, new in ((old.left, left), (old.right, right))
            for i, variable in enumerate(own)
        }
        analysis = Analysis({}, operands, _REDUCER_SLACK)

        def columns(parts: Sequence[Bounded]) -> tuple[ir.Expr, ...]:
            return *(each.value for each in parts), *(each.error or ZERO for each in parts)

        results, identities = (columns(list(map(analysis, part))) for part in (old.results, old.identities))
        reducer = Reducer(old.name, left, right, results, identities)
        found = _stored(
            op, op.name, columns(terms), replace(fold, reducer=reducer, init=columns(init), is_ordered=True)
        )
        return [
            Bounded(value, error)
            for value, error in zip(found[: len(terms)], found[len(terms) :], strict=True)
        ]

    def expectation(self, output: Tensor) -> tuple[Tensor, ...]:
        """The expected values, in float32 at least if they are floats, and their bounds."""
        at, element = self._elements[output.buffer]
        axes = spatial_axes((f"i{position}" for position in range(len(at))), output.buffer.shape)
        placed = ir.substituting({index: axis.node for index, axis in zip(at, axes, strict=True)})
        value, error = placed(element.value), placed(element.error or ZERO)
        dtype = WIDE if output.dtype == WIDE else "float32"
        if output.dtype in FLOATS and element.error:
            # Twice, for errors of the second order, and for the reference's own if it is no wider.
            error = ir.Binary("*", ir.Binary("+", error, bounds.rounding(value, dtype)), number(2))
        bound = ir.Cast(ir.Select(ir.Binary("==", error, error), error, INFINITY), dtype)
        return new_compute(
            output.name, axes, [ir.Cast(value, dtype) if output.dtype in FLOATS else value, bound], None
        ).outputs
