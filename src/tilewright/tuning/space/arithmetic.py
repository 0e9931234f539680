"""The operators that can make a huge value out of small ones, as formulas use them.

Each refuses before it does the work, since `9**9**9` or `[0] * 10**10` cannot be stopped once started.
"""

from numbers import Integral
from typing import Any

MAX_INTEGER_BITS = 8192
MAX_SEQUENCE_LENGTH = 10_000

_SEQUENCES = str, bytes, list, tuple


def add(a: Any, b: Any) -> Any:
    if isinstance(a, _SEQUENCES) and isinstance(b, _SEQUENCES):
        _require_length(len(a) + len(b))
    return a + b


def multiply(a: Any, b: Any) -> Any:
    if type(a) is int is type(b):
        if (product := a * b).bit_length() > MAX_INTEGER_BITS:
            raise _too_many_bits()
        return product
    for sequence, count in (a, b), (b, a):
        if isinstance(sequence, _SEQUENCES) and isinstance(count, Integral):
            _require_length(_length(sequence) * int(count))
    return a * b


def modulo(a: Any, b: Any) -> Any:
    if type(a) is not int and isinstance(a, str | bytes):
        raise TypeError("% takes numbers, and does not format text")
    return a % b


def power(a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int) and abs(a) > 1 and b > 0:
        if (a.bit_length() - 1) * b >= MAX_INTEGER_BITS or (result := a**b).bit_length() > MAX_INTEGER_BITS:
            raise _too_many_bits()
        return result
    return a**b


def shift_left(a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int) and a and a.bit_length() + b > MAX_INTEGER_BITS:
        raise _too_many_bits()
    return a << b


def _too_many_bits() -> OverflowError:
    return OverflowError(f"it makes an integer of more than {MAX_INTEGER_BITS:,} bits")


def _length(value: Any) -> int:
    """The items at every level of nesting."""
    if isinstance(value, list | tuple):
        return sum(max(_length(item), 1) for item in value)
    return len(value) if isinstance(value, _SEQUENCES) else 1


def _require_length(length: int) -> None:
    if length > MAX_SEQUENCE_LENGTH:
        raise OverflowError(f"it makes a list or a text of more than {MAX_SEQUENCE_LENGTH:,} items")
