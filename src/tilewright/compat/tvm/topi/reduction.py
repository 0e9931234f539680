"""`topi.reduction`. `axis` is one axis, several, or None for all."""

from collections.abc import Callable
from typing import Any

from tilewright import te
from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.topi.arguments import axis_of, items, shape_of
from tilewright.compat.tvm.topi.indexing import inserted, raveled, replaced, without
from tilewright.core.errors import InputError
from tilewright.te.tensor.broadcasting import known
from tilewright.te.tensor.expr import Expr, IterVar, expr_of
from tilewright.te.tensor.reduction import CommReducer

__getattr__ = missing_names("tvm.topi.reduction")

_PRODUCT = CommReducer(lambda x, y: x * y, lambda dtype: te.const(1, dtype), "prod", is_monoid=True)
_ALL = CommReducer(te.all, lambda dtype: True, "all", is_monoid=True)
_ANY = CommReducer(te.any, lambda dtype: False, "any", is_monoid=True)


def _reduced(
    who: str,
    data: Any,
    axis: Any,
    keepdims: bool,
    body: Callable[[Expr, list[IterVar]], Any],
    suffix: str = "",
) -> Any:
    """The stage whose body is `body` of an element and the reduce axes."""
    shape = shape_of(data, who)
    given = range(len(shape)) if axis is None else items(axis)
    axes = sorted({axis_of(each, len(shape), who) for each in given})
    loops = [te.reduce_axis((0, shape[each]), f"k{each}") for each in axes]
    return te.compute(
        replaced(shape, axes, [1] * len(axes)) if keepdims else without(shape, axes),
        lambda *at: body(data(*(replaced if keepdims else inserted)(at, axes, loops)), loops),
        f"{data.op.name}_red{suffix}",
        "comm_reduce_idx" if suffix else "comm_reduce",
    )


def _reduction(who: str, reducer: CommReducer, for_booleans: CommReducer) -> Callable[..., Any]:
    def body(value: Expr, loops: list[IterVar]) -> Any:
        if value.dtype != "bool" and reducer is for_booleans:
            raise InputError(f"{who} takes a tensor of bool, and was given {value.dtype}; compare it first")
        return (for_booleans if value.dtype == "bool" else reducer)(value, axis=loops) if loops else value

    return lambda data, axis=None, keepdims=False: _reduced(who, data, axis, keepdims, body)


def _extremum_with_index(who: str, last: bool) -> CommReducer:
    """Reduces pairs of an index and a value. They are totally ordered, so any schedule picks the same one.

    A NaN beats every number, as in NumPy. The identity loses even to an element of its own value.
    """
    extremum = te.max if who == "argmax" else te.min

    def combine(x: Any, y: Any) -> tuple[Expr, Expr]:
        preferred = x[0] > y[0] if last else x[0] < y[0]
        wins = te.any(x[1] > y[1] if who == "argmax" else x[1] < y[1], te.all(x[1] == y[1], preferred))
        if "float" in x[1].dtype:
            wins = te.any(wins, te.all(te.isnan(x[1]), te.any(~te.isnan(y[1]), preferred)))
        return te.if_then_else(wins, x[0], y[0]), te.if_then_else(wins, x[1], y[1])

    def identity(index: str, value: str) -> tuple[Any, Any]:
        return -1 if last else te.max_value(index), extremum.fidentity(value)

    return CommReducer(combine, identity, who, is_monoid=True)


def _index_reduction(who: str) -> Callable[..., Any]:
    def function(data: Any, axis: Any = None, keepdims: bool = False, select_last_index: bool = False) -> Any:
        def body(value: Expr, loops: list[IterVar]) -> Any:
            extents = [loop.dom.extent for loop in loops if loop.dom]
            if 0 in map(known, extents):
                raise InputError(f"{who} has no answer over an axis of no elements")
            pair = expr_of(raveled([loop.var for loop in loops], extents)).astype("int32"), value
            return _extremum_with_index(who, select_last_index)(pair, axis=loops) if loops else pair

        index, _ = _reduced(who, data, axis, keepdims, body, "_temp")
        return te.compute(index.shape, lambda *at: index(*at), f"{data.op.name}_red", "comm_reduce_idx")

    return function


sum = _reduction("sum", te.sum, _ANY)
prod = _reduction("prod", _PRODUCT, _ALL)
max = _reduction("max", te.max, _ANY)
min = _reduction("min", te.min, _ALL)
all = _reduction("all", _ALL, _ALL)
any = _reduction("any", _ANY, _ANY)
argmax, argmin = _index_reduction("argmax"), _index_reduction("argmin")
