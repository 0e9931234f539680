"""Slightly changed copies of a kernel's arrays, which show the outputs that are sums of larger terms.

Numbers only ever shrink, so that one that serves as a position stays in range.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tilewright.core.program import Array
from tilewright.custom.expectation import default_rtol, is_inexact

_MAX_PAIRS = 16

Perturbation = tuple[dict[int, Array], float]
"""The changed arrays by their positions, and the size of the change relative to them."""


def perturbations(arrays: Sequence[Array]) -> list[Iterator[Perturbation]]:
    """One series changes the floats, and one the integers. Wide integers beside floats are likely indices."""
    floats = {place: each for place, each in enumerate(arrays) if is_inexact(each.dtype)}
    integers = {
        place: each
        for place, each in enumerate(arrays)
        if each.dtype.kind in "iu"
        and each.size
        and (each.itemsize <= 2 or not any(map(_varies, floats.values())))
    }
    return [each(found) for each, found in [(_of_floats, floats), (_of_integers, integers)] if found]


def _varies(array: Array) -> bool:
    """False for an array of one value or of NaNs, which is taken to be an output."""
    return bool(array.size and not np.isnan(array.flat[0]) and (array != array.flat[0]).any())


def _shares(arrays: dict[int, Array]) -> Iterator[dict[int, Any]]:
    """Random numbers from 0 to 1, and then their complements, which move a cancelling sum the other way."""
    rng = np.random.default_rng(0)
    for _ in range(_MAX_PAIRS):
        yield (shares := {place: rng.random(each.shape, np.float32) for place, each in arrays.items()})
        yield {place: 1 - each for place, each in shares.items()}


def _of_floats(arrays: dict[int, Array]) -> Iterator[Perturbation]:
    step = np.float64(max(default_rtol(each.dtype) for each in arrays.values()))
    for shares in _shares(arrays):
        with np.errstate(all="ignore"):
            shrunk = {place: each * (1 - step * shares[place]) for place, each in arrays.items()}
            changed = {
                place: np.array(shrunk[place], each.dtype, order="C") for place, each in arrays.items()
            }
        yield changed, float(step)


def _of_integers(arrays: dict[int, Array]) -> Iterator[Perturbation]:
    largest = max(max(int(each.max()), -int(each.min()), 1) for each in arrays.values())
    for shares in _shares(arrays):
        changed = {place: each - np.sign(each) * (shares[place] < 0.5) for place, each in arrays.items()}
        yield {place: np.array(each, order="C") for place, each in changed.items()}, 1 / largest
