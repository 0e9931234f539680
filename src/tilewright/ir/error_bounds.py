"""Running error analysis: an expression's value in float64, and how far from it a right kernel can be.

The bound allows any rounding of the expression's own types, fused multiply-adds, and math functions that
are off by a few units in the last place. Where the data is on a coarse grid, and an operation's result must
fit its type, there is no error at all.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

from tilewright.ir import expr as ir
from tilewright.ir.dtypes import FLOATS, ITEM_BYTES, float_limits

WIDE = "float64"
# In half units in the last place. OpenCL allows some functions 16 whole ones, and a quotient or a root 3.
_FUNCTION_ROUNDINGS, _QUOTIENT_ROUNDINGS = 32, 6
# Functions whose slope is at most this.
_GENTLE, _SLOPE = ("sin", "cos", "tanh", "atan", "asinh", "erf"), 1.2
_STEPS = "floor", "ceil", "trunc", "round", "rint"


@dataclass(frozen=True)
class Grid:
    """Multiples of `step`, a power of two, that are at most `most` in magnitude."""

    step: float
    most: float

    def exact_limit(self, dtype: str) -> float:
        """Up to this magnitude the type holds every multiple of the step."""
        limits = float_limits(dtype)
        is_normal = self.step >= float(limits.tiny)
        return min(2 * self.step / float(limits.eps), float(limits.max)) if is_normal else 0

    def fits(self, dtype: str) -> bool:
        return self.most <= self.exact_limit(dtype)


@dataclass(frozen=True)
class Bounded:
    """An `error` of None is 0. That of a condition is above 0 where it could go either way."""

    value: ir.Expr
    error: ir.Expr | None = None
    grid: Grid | None = None


def number(value: float) -> ir.Expr:
    return ir.const(value, WIDE)


ZERO, INFINITY = number(0), number(math.inf)


def widened(dtype: str) -> str:
    return WIDE if dtype in FLOATS else dtype


def as_wide(value: ir.Expr) -> ir.Expr:
    return value if value.dtype == WIDE else ir.Cast(value, WIDE)


def magnitude(value: ir.Expr) -> ir.Expr:
    return ir.Call("fabs", (value,))


def total(*errors: ir.Expr | None, op: str = "+") -> ir.Expr | None:
    present = [each for each in errors if each]
    return reduce(lambda a, b: ir.Binary(op, a, b), present) if present else None


def times(factor: ir.Expr | float, error: ir.Expr | None) -> ir.Expr | None:
    return error and ir.Binary("*", factor if isinstance(factor, ir.Expr) else number(factor), error)


def anything_if(error: ir.Expr | None) -> ir.Expr | None:
    return error and ir.Select(ir.Binary("==", error, ZERO), ZERO, INFINITY)


def rounding(value: ir.Expr, dtype: str, count: float = 1) -> ir.Expr:
    """Of so many roundings. It allows a device to flush small numbers to 0, and is infinite on overflow."""
    limits, size = float_limits(dtype), magnitude(value)
    tiny = limits.smallest_subnormal if dtype == "float16" else limits.tiny
    error = ir.Binary("+", ir.Binary("*", size, number(count * float(limits.eps) / 2)), number(float(tiny)))
    beyond = ir.Select(ir.Binary("==", size, INFINITY), ZERO, INFINITY)
    return ir.Select(ir.Binary("<=", size, number(float(limits.max))), error, beyond)


class Analysis:
    """Call it on an expression.

    `tensors` has each tensor's element at the index variables that come with it. `slack` above 1 is for a
    reducer, whose terms may come in another order: it scales each rounding, and a tie may go either way.
    """

    def __init__(
        self,
        tensors: Mapping[ir.Buffer, tuple[tuple[ir.Var, ...], Bounded]],
        variables: Mapping[ir.Var, Bounded] | None = None,
        slack: float = 1,
    ) -> None:
        self._tensors, self._slack = tensors, slack
        self._done: dict[ir.Expr, Bounded] = {**(variables or {})}  # type: ignore[dict-item]

    def __call__(self, root: ir.Expr) -> Bounded:
        for node in ir.nodes([root], lambda node: () if node in self._done else node.children):
            if node not in self._done:
                self._done[node] = self._of(node, [self._done[child] for child in node.children])
        return self._done[root]

    def _of(self, node: ir.Expr, parts: list[Bounded]) -> Bounded:
        match node:
            case ir.Const(value, dtype) if dtype in FLOATS:
                step = 1 / float(value).as_integer_ratio()[1] if math.isfinite(value) else 0
                return Bounded(number(value), None, Grid(step, abs(value)) if step else None)
            case ir.Var(dtype=dtype) if dtype in FLOATS:
                return Bounded(as_wide(node))
            case ir.Load(buffer):
                indices, element = self._tensors[buffer]
                at = ir.substituting({index: each.value for index, each in zip(indices, parts, strict=True)})
                doubt = anything_if(total(*(each.error for each in parts)))
                error = total(element.error and at(element.error), doubt)
                return Bounded(at(element.value), error, None if doubt else element.grid)
            case ir.Select():
                return self._selected(*parts)
            case ir.Cast(value, dtype):
                return self._cast(parts[0], value.dtype, dtype)
            case ir.Binary(op) if op in ir.COMPARISONS:
                return self._compared(op, *parts)
            case ir.Binary("and" | "or" as op):
                a, b = parts
                sides = (b.error, ZERO) if op == "and" else (ZERO, b.error)
                return Bounded(
                    ir.Binary(op, a.value, b.value), total(a.error, b.error and ir.Select(a.value, *sides))
                )
            case ir.Binary(op) if node.dtype in FLOATS:
                return self._arithmetic(op, parts[0], parts[1], node.dtype)
            case ir.Call(name) if node.dtype in FLOATS:
                return self._called(name, parts, node.dtype)
        exact = ir.with_children(node, [each.value for each in parts])
        return Bounded(exact, anything_if(total(*(each.error for each in parts))))

    def _rounded(
        self, value: ir.Expr, error: ir.Expr | None, grid: Grid | None, dtype: str, count: float = 1
    ) -> Bounded:
        if grid and not error and grid.fits(dtype):
            return Bounded(value, None, grid)
        return Bounded(value, total(error, rounding(value, dtype, count * self._slack)))

    def _arithmetic(self, op: str, a: Bounded, b: Bounded, dtype: str) -> Bounded:
        value, grids = ir.Binary(op, a.value, b.value), a.grid and b.grid and (a.grid, b.grid)
        if op in ("min", "max"):
            return Bounded(value, total(a.error, b.error, op="max"), _either(a, b))
        if op in ("+", "-"):
            grid = grids and Grid(min(each.step for each in grids), sum(each.most for each in grids))
            return self._rounded(value, total(a.error, b.error), grid, dtype)
        if op == "*":
            grid = grids and Grid(grids[0].step * grids[1].step, grids[0].most * grids[1].most)
            largest = total(magnitude(a.value), a.error) or ZERO
            return self._rounded(
                value, total(times(magnitude(b.value), a.error), times(largest, b.error)), grid, dtype
            )
        error = total(a.error, times(magnitude(value), b.error))
        least = ir.Binary("max", ir.Binary("-", magnitude(b.value), b.error or ZERO), ZERO)
        return self._rounded(value, error and ir.Binary("/", error, least), None, dtype, _QUOTIENT_ROUNDINGS)

    def _called(self, name: str, args: list[Bounded], dtype: str) -> Bounded:
        values = [each.value for each in args]
        value = ir.Call(name, tuple(values))
        if name == "fabs":
            return Bounded(value, args[0].error, args[0].grid)

        def moved(position: int, op: str) -> ir.Expr | None:
            if not (error := args[position].error):
                return None
            near = (*values[:position], ir.Binary(op, values[position], error), *values[position + 1 :])
            return magnitude(ir.Binary("-", ir.Call(name, near), value))

        if name in _GENTLE:
            error = times(_SLOPE, args[0].error)
        elif name in ("exp", "exp2") and (own := args[0].error):
            far = ir.Call(name, (ir.Binary("+", values[0], own),))
            error = ir.Select(
                ir.Binary("<", own, number(1)), ir.Binary("*", value, ir.Binary("+", own, own)), far
            )
        elif name == "sqrt" and (own := args[0].error):
            root = ir.Call(name, (own,))
            both = ir.Binary("+", value, ir.Call(name, (ir.Binary("-", values[0], own),)))
            error = ir.Select(ir.Binary("<", own, values[0]), ir.Binary("/", own, both), root)
        elif name == "tan" and (own := args[0].error):
            low, high = (ir.Call(name, (ir.Binary(op, values[0], own),)) for op in "-+")
            has_no_pole = ir.conjunction([ir.Binary("<", own, number(1)), ir.Binary("<=", low, high)])
            error = ir.Select(has_no_pole, ir.Binary("-", high, low), INFINITY)
        else:
            error = total(*(total(moved(i, "+"), moved(i, "-"), op="max") for i in range(len(args))))
        count = _QUOTIENT_ROUNDINGS if name == "sqrt" else _FUNCTION_ROUNDINGS
        return Bounded(value, error) if name in _STEPS else self._rounded(value, error, None, dtype, count)

    def _cast(self, source: Bounded, old: str, new: str) -> Bounded:
        if new in FLOATS and old in FLOATS and (old == new or ITEM_BYTES[old] < ITEM_BYTES[new]):
            return source
        if new in FLOATS:
            grid = Grid(1, 1) if old == "bool" else source.grid
            return self._rounded(as_wide(source.value), source.error, grid, new)
        value = ir.Cast(source.value, new)
        if old not in FLOATS:
            return Bounded(value, anything_if(source.error))
        if new == "bool":
            return self._compared("!=", source, Bounded(ZERO))
        # Out of the new type's range, the result is not specified.
        low, high = (ir.Binary(op, source.value, source.error or ZERO) for op in "-+")
        whole = as_wide(value)
        is_sure = ir.conjunction(ir.Binary("==", ir.Call("trunc", (end,)), whole) for end in (low, high))
        return Bounded(value, ir.Select(is_sure, ZERO, INFINITY))

    def _compared(self, op: str, a: Bounded, b: Bounded) -> Bounded:
        value, error = ir.Binary(op, a.value, b.value), total(a.error, b.error)
        if a.value.dtype == "bool":
            return Bounded(value, error)
        if a.value is b.value:
            return Bounded(value, error and ir.Select(ir.Binary("<", error, INFINITY), ZERO, INFINITY))
        if not error and self._slack == 1:
            return Bounded(value)
        is_sure = ir.Binary("<", error or ZERO, magnitude(ir.Binary("-", as_wide(a.value), as_wide(b.value))))
        return Bounded(value, ir.Select(is_sure, ZERO, number(1)))

    def _selected(self, condition: Bounded, a: Bounded, b: Bounded) -> Bounded:
        value = ir.Select(condition.value, a.value, b.value)
        error = total(a.error, b.error) and ir.Select(condition.value, a.error or ZERO, b.error or ZERO)
        if not condition.error:
            return Bounded(value, error, _either(a, b))
        # The side that is not taken may be read only if it reads no tensor.
        either: ir.Expr | None = INFINITY
        if not a.value.buffers and not b.value.buffers:
            gap = magnitude(ir.Binary("-", as_wide(a.value), as_wide(b.value)))
            either = total(gap, total(a.error, b.error, op="max"))
        return Bounded(
            value, ir.Select(ir.Binary("==", condition.error, ZERO), error or ZERO, either or ZERO)
        )


def _either(a: Bounded, b: Bounded) -> Grid | None:
    return a.grid and b.grid and Grid(min(a.grid.step, b.grid.step), max(a.grid.most, b.grid.most))
