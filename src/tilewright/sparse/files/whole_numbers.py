"""Whole numbers that were written as floats, such as 3.0 or 1e3."""

import re
from decimal import Decimal
from functools import lru_cache

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array

NUMBER = r"[-+]?(?:[0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})(?:[eEdD][-+]?[0-9]{1,3})?"
MAX_EXACT = 1e14
"""Up to here a float64 keeps the fraction that shows a number not to be whole."""


@lru_cache(maxsize=1 << 12)
def parse_whole(text: str) -> int:
    """Exact at any size. Raises ValueError for anything but a whole number."""
    if not re.fullmatch(NUMBER, text):
        raise ValueError(text)
    number = Decimal(text.upper().replace("D", "E"))
    if number != int(number):
        raise ValueError(text)
    return int(number)


def parse_sizes(line: str) -> list[int]:
    """The numbers of a header's line, or none unless they are all whole and not negative."""
    try:
        sizes = [parse_whole(word) for word in line.split(maxsplit=8)]
    except ValueError:
        return []
    return sizes if all(0 <= size < 10**30 for size in sizes) else []


def as_indices(array: Array, noun: str) -> Array:
    """A binary file's indices or sizes, of any numeric type, as signed integers."""
    if array.dtype.kind == "i" and array.dtype.isnative:
        return array
    if array.dtype.kind not in "iuf":
        raise InputError(f"its {noun} are not real numbers")
    with np.errstate(invalid="ignore"):
        indices = array.astype(np.int64)
    if (wrong := indices != array).any():
        raise InputError(f"its {noun} must be whole numbers within 64 bits, and one is {array[wrong][0]}")
    return indices
