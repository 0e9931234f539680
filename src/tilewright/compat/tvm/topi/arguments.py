"""Checks of the operators' arguments. `who` is the operator, for the message."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.te.tensor.broadcasting import known
from tilewright.te.tensor.expr import Expr
from tilewright.te.tensor.operations import Tensor


def shape_of(tensor: Any, who: str, ndim: int | None = None) -> list[Expr]:
    if not isinstance(tensor, Tensor):
        raise InputError(f"{who} takes a tensor, and was given {type(tensor).__name__}")
    if ndim not in (None, tensor.ndim):
        raise InputError(f"{who} needs {ndim} dimensions, and {tensor.name} has {tensor.ndim}")
    return list(tensor.shape)


def items(value: Any) -> list[Any]:
    """One thing will do for a list of them."""
    return list(value) if isinstance(value, Sequence | np.ndarray) and not isinstance(value, str) else [value]


def integer(value: Any, what: str, least: int | None = None) -> int:
    number = known(value) if isinstance(value, Integral | Expr) else None
    if not isinstance(number, int) or (least is not None and number < least):
        bound = "" if least is None else f" from {least} up"
        raise InputError(f"{what} must be a constant integer{bound}, not {value!r}")
    return int(number)


def per_axis(value: Any, count: int, what: str) -> list[int]:
    """Positive integers, such as strides. A single one stands for all."""
    numbers = [integer(each, what, 1) for each in items(value)]
    if len(numbers) not in (1, count):
        raise InputError(f"{what} must be one number or {count}, not {value}")
    return numbers if len(numbers) == count else numbers * count


def axis_of(axis: Any, ndim: int, who: str) -> int:
    """A negative axis counts from the end."""
    if not -ndim <= (number := integer(axis, f"the axis of {who}")) < ndim:
        raise InputError(f"{who} has no axis {number}: there are {ndim} dimensions")
    return number % ndim


def axes_of(axes: Any, ndim: int, who: str) -> list[int]:
    found = [axis_of(axis, ndim, who) for axis in items(axes)]
    if len(set(found)) < len(found):
        raise InputError(f"{who} was given an axis twice, in {axes}")
    return found


def check_equal(first: Any, second: Any, what: str) -> None:
    """Extents that depend on vars are left to the bounds checks."""
    if known(first - second):
        raise InputError(f"{what} must be equal, and are {first} and {second}")


def layout_order(layout: Any, leading: str, ndim: int, who: str) -> list[int]:
    """The positions in a layout of the `leading` letters, and then of the others: NHWC gives 0, 3, 1, 2."""
    letters = str(layout)
    plain = letters.isalpha() and letters.isupper() and set(leading) <= set(letters)
    if not plain or not len(letters) == len(set(letters)) == ndim:
        raise InputError(
            f"{who} needs a layout of {ndim} distinct capitals, {' and '.join(leading)} among them, "
            f"not {layout!r}"
        )
    return [*map(letters.index, leading), *(at for at, each in enumerate(letters) if each not in leading)]
