"""Configurations as points, near each other where they are likely to take the same time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

# A number with up to this many values is encoded one-hot too, since each may behave in its own way.
_MAX_LEVELS = 32


@dataclass(frozen=True)
class Points:
    """A row for each configuration. A facet is one encoding of a parameter, such as one-hot or logarithmic.

    The columns of a facet share one weight in the model.
    """

    matrix: Floats
    facets: tuple[tuple[str, str], ...]
    """Each facet's parameter and kind."""
    facet_of: NDArray[np.intp]
    """The facet of each column."""

    def __getitem__(self, rows: Sequence[int]) -> "Points":
        return Points(self.matrix[rows], self.facets, self.facet_of)


def encode(rows: Sequence[Mapping[str, Any]]) -> Points:
    """No two rows are more than 1 apart in any facet."""
    names = sorted(set().union(*rows))
    facets = dict(facet for name in names for facet in _facets(name, [row.get(name) for row in rows]))
    matrix = np.column_stack([np.empty((len(rows), 0), np.float32), *facets.values()])
    widths = np.array([block.shape[1] for block in facets.values()], np.intp)
    return Points(matrix, tuple(facets), np.repeat(np.arange(len(facets)), widths))


def _facets(name: str, column: list[Any]) -> Iterator[tuple[tuple[str, str], Floats]]:
    if {list, tuple} & set(map(type, column)):
        parts = _parts(column)
        for place in range(max(map(len, parts))):
            yield from _facets(f"{name}[{place}]", [p[place] if place < len(p) else None for p in parts])
        return
    places = {value: place for place, value in enumerate(dict.fromkeys(column))}
    codes = np.fromiter(map(places.__getitem__, column), np.intp, len(column))
    for kind, table in _views(list(places)):
        if np.ptp(table, axis=0).any():
            yield (name, kind), table.astype(np.float32)[codes]


def _parts(column: list[Any]) -> Sequence[Sequence[Any]]:
    """Tuples as they are, such as the factors of a split. Permutations are inverted, to give positions."""
    present = [() if value is None else value for value in column]
    parts = [value if isinstance(value, list | tuple) else [value] for value in present]
    if all(set(part) == set(range(len(part))) for part in parts):
        return [sorted(range(len(part)), key=part.__getitem__) for part in parts]
    return parts


def _views(values: list[Any]) -> Iterator[tuple[str, Floats]]:
    """Each encoding of a parameter: its kind, and a table with a row for each value."""
    numbers = np.array([v if isinstance(v, int | float) else math.nan for v in values], float)
    known = np.isfinite(numbers)
    if len(values) <= 2:
        yield "choice", np.arange(len(values), dtype=float)[:, None]
        return
    if len(values) <= _MAX_LEVELS or known.sum() < 2:
        # Beyond so many names, some share a column.
        table = np.eye(_MAX_LEVELS)[np.arange(len(values)) % _MAX_LEVELS, : len(values)]
        yield "level" if known.all() else "choice", table / math.sqrt(2)
    if known.sum() < 2:
        return
    sizes = np.log(numbers[known]) if numbers[known].min() > 0 else np.arcsinh(numbers[known])
    scaled = np.full(len(values), 0.5)
    scaled[known] = (sizes - sizes.min()) / (np.ptp(sizes) or 1.0)
    yield "size", scaled[:, None]
    yield "power of two", np.array([[isinstance(v, int) and v.bit_count() > 1] for v in values], float)
