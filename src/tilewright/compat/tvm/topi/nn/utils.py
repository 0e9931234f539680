"""`topi.nn.utils`: the ways to write a padding."""

from collections.abc import Sequence
from typing import Any

from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.topi.arguments import integer, items
from tilewright.core.errors import InputError

__getattr__ = missing_names("tvm.topi.nn.utils")


def get_pad_tuple_generic(padding: Any, kernel: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The padding before and after each axis. An odd total for "SAME" puts more before, as TVM does."""
    count = len(kernel)
    if isinstance(padding, str):
        if padding not in ("SAME", "VALID"):
            raise InputError(f'a padding must be numbers, "SAME" or "VALID", not {padding!r}')
        spans = kernel if padding == "SAME" else [1] * count
        return [span // 2 for span in spans], [(span - 1) // 2 for span in spans]
    sides = [integer(each, "a padding", 0) for each in items(padding)]
    if len(sides) not in (1, count, 2 * count):
        raise InputError(f"a padding of {count} axes must have 1, {count} or {2 * count} numbers: {padding}")
    sides *= 2 * count // len(sides)
    return sides[:count], sides[count:]


def get_pad_tuple(padding: Any, kernel: Sequence[Any]) -> tuple[Any, ...]:
    """Top, left, bottom and right."""
    before, after = get_pad_tuple_generic(padding, kernel)
    return *before, *after
