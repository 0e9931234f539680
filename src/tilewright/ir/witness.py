"""Looks for a point at which a read is out of bounds, once the sizes are known."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.ir.arithmetic import FUNCTIONS, evaluate
from tilewright.ir.dtypes import INDEX, Number
from tilewright.ir.expr import Binary, Call, Expr, Select, Var, nodes
from tilewright.ir.function import Read

_MOST_POINTS = 1 << 16
_UFUNCS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "//": np.floor_divide,
    "%": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "<": np.less,
    "<=": np.less_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "/": np.divide,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "&": np.bitwise_and,
    "|": np.bitwise_or,
    "^": np.bitwise_xor,
    "<<": np.left_shift,
    ">>": np.right_shift,
}


def is_arithmetic(expr: Expr) -> bool:
    """Whether axes and sizes alone decide it, by operations that NumPy has."""
    calls = (node.name for node in nodes([expr]) if isinstance(node, Call))
    known = not expr.buffers and all(var.dtype == INDEX for var in expr.variables)
    return known and all(name not in ("erf", "popcount") for name in calls)


def check_read(read: Read, sizes: Mapping[Var, Number]) -> None:
    """Tries every point of a small domain, and both ends of each axis of a large one."""
    extents = {axis: evaluate(axis.limit, sizes) for axis in read.axes if axis.limit}
    if any(extent <= 0 for extent in extents.values()):
        return
    axes = sorted((axis for axis in extents if axis in read.outside.variables), key=extents.__getitem__)
    room, samples = _MOST_POINTS, []
    for place, axis in enumerate(axes):
        ends = np.arange(min(max(int(room ** (1 / (len(axes) - place))) // 2, 1), extents[axis]))
        samples.append(np.union1d(ends, extents[axis] - 1 - ends))
        room //= len(samples[-1])
    grid = dict(zip(axes, np.meshgrid(*samples, indexing="ij", sparse=True), strict=True))
    hits = np.broadcast_to(_on_grid(read.outside, {**sizes, **grid}), tuple(map(len, samples)))
    if hits.any():
        found = np.unravel_index(hits.argmax(), hits.shape)
        point = {axis: int(values[at]) for axis, values, at in zip(axes, samples, found, strict=True)}
        values = {**sizes, **dict.fromkeys(read.axes, 0), **point}
        raise read.error(evaluate(read.index, values), evaluate(read.extent, values), axes)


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
