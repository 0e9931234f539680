"""Decides whether a read that depends only on axes and sizes is in bounds, once the sizes are known."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.ir.arithmetic import FUNCTIONS, OPERATIONS, evaluate
from tilewright.ir.dtypes import INDEX, INTEGERS, Number
from tilewright.ir.expr import (
    FALSE,
    Binary,
    Call,
    Const,
    Expr,
    Select,
    Var,
    binary,
    const,
    loop_var,
    nodes,
    substituting,
)
from tilewright.ir.facts import Interval, combined
from tilewright.ir.function import Read
from tilewright.ir.simplify import Simplifier

MAX_GRID_POINTS = 1 << 16
# Python's operators serve arrays as they do numbers. These are the operations that do not.
_UFUNCS: dict[str, Callable[..., Any]] = OPERATIONS | {
    "/": np.divide,
    "//": np.floor_divide,
    "%": np.mod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "<<": np.left_shift,
    ">>": np.right_shift,
}


def is_arithmetic(expr: Expr) -> bool:
    """Whether axes and sizes alone decide it, by operations that NumPy has."""
    calls = (node.name for node in nodes([expr]) if isinstance(node, Call))
    known = not expr.buffers and all(var.dtype == INDEX for var in expr.variables)
    return known and all(name not in ("erf", "popcount") for name in calls)


class Prover(Simplifier):
    """A slower simplifier that proves more, such as that `i - i // 4 * 4` and `J[i] & 3` are below 4."""

    def uses_definition(self, term: Expr) -> bool:
        return True

    def structural_interval(self, expr: Expr) -> Interval:
        match expr:
            case Binary("&", _, Const(int(mask))) if mask >= 0:
                return 0, mask
            case Binary("min" | "max" | "%" as op, a, b) if expr.dtype in INTEGERS:
                return combined(op, self.interval(a), self.interval(b))
        return super().structural_interval(expr)


def check_read(read: Read, sizes: Mapping[Var, Number], max_boxes: float = math.inf) -> bool:
    """Raises if the read is out of bounds anywhere. Returns False if `max_boxes` were too few to tell.

    The domain is halved until each box is proved in bounds, or is small enough to try every point of it.
    """
    extents = {axis: evaluate(axis.limit, sizes) for axis in read.axes if axis.limit}
    if any(extent <= 0 for extent in extents.values()):
        return True
    boxes = [{axis: range(extent) for axis, extent in extents.items() if axis in read.outside.variables}]
    examined = 0
    while boxes and examined < max_boxes:
        box = boxes.pop()
        examined += 1
        if math.prod(map(len, box.values())) <= MAX_GRID_POINTS:
            _try_every_point(read, sizes, box)
        elif not _is_proved(read, sizes, box):
            axis, values = max(box.items(), key=lambda item: len(item[1]))
            middle = len(values) // 2
            boxes += [box | {axis: values[middle:]}, box | {axis: values[:middle]}]
    return not boxes


def _is_proved(read: Read, sizes: Mapping[Var, Number], box: Mapping[Var, range]) -> bool:
    known: dict[Var, Expr] = {var: const(value) for var, value in sizes.items()}
    for axis, values in box.items():
        known[axis] = binary("+", values.start, loop_var(axis.name, const(len(values))))
    return Prover()(substituting(known)(read.outside)) is FALSE


def _try_every_point(read: Read, sizes: Mapping[Var, Number], box: Mapping[Var, range]) -> None:
    coordinates = np.ix_(*[np.arange(values.start, values.stop) for values in box.values()])
    outside = _on_grid(read.outside, {**sizes, **dict(zip(box, coordinates, strict=True))})
    hits = np.broadcast_to(outside, tuple(map(len, box.values())))
    if hits.any():
        found = np.unravel_index(hits.argmax(), hits.shape)
        point = {axis: box[axis][at] for axis, at in zip(box, found, strict=True)}
        values = {**sizes, **dict.fromkeys(read.axes, 0), **point}
        raise read.error(evaluate(read.index, values), evaluate(read.extent, values), list(box))


@np.errstate(all="ignore")
def _on_grid(expr: Expr, variables: Mapping[Var, Any]) -> Any:
    values: dict[Expr, Any] = {}
    for node in nodes([expr]):
        operands = [values[child] for child in node.children]
        match node:
            case Binary(op):
                value = _UFUNCS[op](*operands)
            case Call(name):
                value = FUNCTIONS[name](*operands)
            case Select():
                value = np.where(*operands)
            case _:
                value = operands[0] if operands else evaluate(node, variables)
        values[node] = np.asarray(value).astype("int64" if node.dtype == INDEX else node.dtype)
    return values[expr]
