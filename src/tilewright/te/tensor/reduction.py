"""Reduce axes and reducers."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from tilewright.core.errors import InputError
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import FLOATS
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import Reducer
from tilewright.ir.text import expr_text
from tilewright.te.tensor.expr import (
    Expr,
    IterVar,
    Operand,
    Range,
    condition_of,
    const,
    expr_of,
    index_of,
    listed,
    operation,
)
from tilewright.te.tensor.functions import max_value, min_value
from tilewright.te.tensor.reducer_laws import UNCHANGED, Rearrangement, Terms


@dataclass(frozen=True, eq=False)
class Fold:
    """All of a reduction but the values that it combines."""

    reducer: Reducer
    axes: tuple[IterVar, ...]
    starts: tuple[ir.Expr, ...]
    extents: tuple[ir.Expr, ...]
    """These may depend on the spatial axes, and on data."""
    where: ir.Expr = ir.TRUE
    init: tuple[ir.Expr, ...] = ()
    terms: Terms | None = None
    """None if the reducer is known to allow any order and grouping."""
    rearrangement: Rearrangement = UNCHANGED
    """What rfactor has done to the terms before they reach this fold."""
    is_ordered: bool = False
    """Whether automatic scheduling must keep its terms in their order, with no test of the reducer."""

    @property
    def operator(self) -> str | None:
        """`+`, `min` or `max` if it is a plain sum, minimum or maximum."""
        reducer = self.reducer
        match reducer.results:
            case [ir.Binary("+" | "min" | "max" as op, a, b)] if (a, b) == reducer.left + reducer.right:
                return None if self.terms else op
        return None

    @property
    def expressions(self) -> tuple[ir.Expr, ...]:
        return *self.starts, *self.extents, self.where, *self.init

    def rewritten(self, change: ir.Rewriter) -> "Fold":
        starts, extents, init = (tuple(map(change, part)) for part in (self.starts, self.extents, self.init))
        return replace(self, starts=starts, extents=extents, where=change(self.where), init=init)


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Operand):
    """One result of a reduction. It can only be the whole body of a `compute`."""

    fold: Fold
    values: tuple[ir.Expr, ...]
    value_index: int

    def as_expr(self) -> Expr:
        raise InputError(
            f"a reduction must be the whole body of a compute, and {self} is part of an expression; "
            "give it a compute of its own, or write k.var if a reduce axis k was meant as a plain operand"
        )

    @property
    def dtype(self) -> str:
        return self.values[self.value_index].dtype

    @property
    def axis(self) -> list[IterVar]:
        return list(self.fold.axes)

    @property
    def source(self) -> list[Expr]:
        return list(map(Expr, self.values))

    def __repr__(self) -> str:
        where = "" if self.fold.where is ir.TRUE else f", where={expr_text(self.fold.where)}"
        axes = ", ".join(axis.name for axis in self.fold.axes)
        return f"{self.fold.reducer.name}({', '.join(map(expr_text, self.values))}, axis=[{axes}]{where})"


def reduce_axis(dom: Any, name: str = "rv") -> IterVar:
    """An axis for a reduction such as `te.sum` to run over.

    Args:
        dom: The pair (start, end), with the end left out. Either may depend on other axes and on data.
        name: What printed loops and messages call it.

    Returns:
        The axis, which serves as an index, as a reduction's `axis`, and as a loop in a schedule.

    Example:
        k = te.reduce_axis((0, n), name="k")
        total = te.compute((1,), lambda i: te.sum(A[k], axis=k))
    """
    if isinstance(dom, Range):
        dom = dom.min, dom.min + dom.extent
    if not isinstance(dom, Sequence) or len(dom) != 2:
        raise InputError(f"the range of the reduce axis {name} must be a pair (start, end), not {dom!r}")
    start, end = (index_of(bound, f"each end of the reduce axis {name}") for bound in dom)
    simplify = Simplifier()
    return IterVar(
        str(name), "reduce", Range(Expr(simplify(start)), Expr(simplify(ir.binary("-", end, start))))
    )


@dataclass(frozen=True)
class CommReducer:
    fcombine: Callable[[Any, Any], Any]
    fidentity: Callable[..., Any]
    name: str
    is_monoid: bool = False
    """Whether it is known to be associative and commutative, with a true identity."""

    def __call__(self, expr: Any, *more: Any, axis: Any = None, where: Any = None, init: Any = None) -> Any:
        """Reduces over `axis`. Given values in its place, as in `te.max(x, 0)`, it combines them."""
        if more and axis is None and not isinstance(more[0], IterVar | list | tuple):
            return reduce(self.fcombine, map(expr_of, [expr, *more]))
        axis, where, init = [*more, *(axis, where, init)[len(more) :]]
        axes = tuple(listed(axis))
        domains = [
            each.dom for each in axes if isinstance(each, IterVar) and each.role == "reduce" and each.dom
        ]
        if len(domains) < len(axes) or len(set(axes)) < len(axes):
            raise InputError(f"{self.name} needs distinct axes made by te.reduce_axis, and was given {axis}")
        several = isinstance(expr, list | tuple)
        values = tuple(expr_of(value).stored for value in listed(expr))
        reducer = self._reducer(values, several)
        fold = Fold(
            reducer,
            axes,
            tuple(domain.min.node for domain in domains),
            tuple(domain.extent.node for domain in domains),
            ir.TRUE if where is None else condition_of(where, "where"),
            () if init is None else self._typed(init, values, "init"),
            None if self.is_monoid else Terms(values, tuple(axis.node for axis in axes)),
        )
        results = tuple(Reduce(fold, values, index) for index in range(len(values)))
        return results if several else results[0]

    def _reducer(self, values: tuple[ir.Expr, ...], several: bool) -> Reducer:
        left, right = (tuple(ir.Var(side, value.dtype) for value in values) for side in "xy")
        operands = [tuple(map(Expr, side)) if several else Expr(side[0]) for side in (left, right)]
        results = self._typed(self.fcombine(*operands), values, "fcombine")
        identities = self._typed(self.fidentity(*[value.dtype for value in values]), values, "fidentity")
        if any(e.buffers or e.variables - {*left, *right} for e in results + identities):
            raise InputError(f"the reducer {self.name} may use only its two operands and constants")
        return Reducer(self.name, left, right, results, identities)

    def _typed(self, given: Any, values: tuple[ir.Expr, ...], what: str) -> tuple[ir.Expr, ...]:
        items = listed(given)
        if len(items) != len(values):
            raise InputError(f"{self.name} reduces {len(values)} values, and its {what} gives {len(items)}")
        return tuple(expr_of(item).as_type(value.dtype) for item, value in zip(items, values, strict=True))


def comm_reducer(
    fcombine: Callable[[Any, Any], Any], fidentity: Callable[..., Any], name: str = "reduce"
) -> CommReducer:
    """Makes a reduction of your own.

    `build` refuses a schedule that changes the order or grouping of the terms, if a quick numeric test shows
    that this changes the result. That cannot happen if `fcombine` is associative and commutative.

    Args:
        fcombine: Combines the result so far with the next term. Both are tuples if it reduces several values.
        fidentity: Takes the dtype of each value, and returns the result of reducing no terms.
        name: What printed loops and messages call it.

    Returns:
        A reducer, which is called as `te.sum` is.

    Example:
        product = te.comm_reducer(lambda x, y: x * y, lambda dtype: te.const(1, dtype))
        total = te.compute((1,), lambda i: product(A[k], axis=k))
    """
    if not callable(fidentity) or not callable(fcombine) or len(inspect.signature(fcombine).parameters) < 2:
        raise InputError(
            "comm_reducer takes a function of two operands, and a function from dtypes to identities"
        )
    return CommReducer(fcombine, fidentity, str(name))


sum = CommReducer(lambda x, y: x + y, lambda dtype: const(0, dtype), "sum", is_monoid=True)
"""`te.sum(expr, axis, where=None, init=None)` adds up an expression. It must be a `compute`'s whole body.

Args:
    expr: The term.
    axis: An axis from `reduce_axis`, or a list of them.
    where: A condition. Terms for which it is false are left out.
    init: The value to start from, in place of 0.

Example:
    total = te.compute((1,), lambda i: te.sum(A[k], axis=k, where=A[k] > 0))
"""
# Infinite identities, or the greatest of several -inf would come out finite.
min = CommReducer(
    lambda x, y: operation("min", x, y),
    lambda t: const(math.inf, t) if t in FLOATS else max_value(t),
    "min",
    is_monoid=True,
)
"""The least term, with the arguments of `te.sum`. With no axis, `te.min(a, b)` is the lesser value."""
max = CommReducer(
    lambda x, y: operation("max", x, y),
    lambda t: const(-math.inf, t) if t in FLOATS else min_value(t),
    "max",
    is_monoid=True,
)
"""The greatest term, with the arguments of `te.sum`. With no axis, `te.max(a, b)` is the greater value."""
