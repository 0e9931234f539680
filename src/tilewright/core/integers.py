"""Rounding of sizes."""

from typing import Any, TypeVar

from numpy.typing import NDArray

Size = TypeVar("Size", int, NDArray[Any])


def ceil_div(size: Size, part: int) -> Size:
    count: Size = -(-size // part)
    return count


def round_up(size: Size, unit: int) -> Size:
    rounded: Size = ceil_div(size, unit) * unit
    return rounded


def ceil_pow2(number: float) -> int:
    """The least power of two that is at least the number."""
    return 1 << max(-int(-number // 1) - 1, 0).bit_length()


def floor_pow2(number: float) -> int:
    """The largest power of two that is at most the number, or 1."""
    return 1 << max(int(number).bit_length() - 1, 0)
