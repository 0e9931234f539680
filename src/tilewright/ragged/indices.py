"""The gather indices, as callers write them."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.ragged.array import RaggedArray
from tilewright.ragged.foreign import on_host
from tilewright.runtime.arrays import is_array


@dataclass(frozen=True, eq=False)
class Indices:
    counts: Array
    """Each output's terms."""
    flat: Array
    grouped: bool = True
    """Whether they came as lists, which say whose terms they are."""


def flattened(indices: Any, name: str) -> Indices:
    """From a list for each output, where a number stands for a list of one; or from a table of such."""
    if isinstance(indices, list | tuple | range) and all(isinstance(row, Integral) for row in indices):
        indices = on_host(indices or np.zeros(0, int), name)
    if tabled := is_array(indices) and indices.dtype != object and indices.ndim:
        table = on_host(indices, name)
        counts, flat = np.full(len(table), table[:1].size), table.ravel()
    else:
        counts, flat = _from_rows(indices.to_host() if isinstance(indices, RaggedArray) else indices, name)
    if flat.size and flat.dtype.kind not in "iu":
        raise InputError(f"{name} must hold whole numbers of 64 bits at most, and holds {flat.dtype}")
    if flat.dtype == np.uint64:
        flat = np.minimum(flat, np.iinfo(np.int64).max)
    return Indices(counts, flat.astype(np.int64), not tabled)


def _from_rows(rows: Any, name: str) -> tuple[Array, Array]:
    wanted = f"{name} must have a list of indices for each output"
    if not isinstance(rows, Iterable) or isinstance(rows, Mapping | Set):
        raise InputError(f"{wanted}, and is a {type(rows).__name__}")
    try:
        lists = [row if type(row) is list else _as_list(row, name) for row in rows]
        flat = np.array(list(chain.from_iterable(lists)))
    except (TypeError, ValueError) as error:
        raise InputError(f"{wanted}: {error}") from error
    counts = np.array(list(map(len, lists)), np.int64)
    if flat.size != counts.sum():
        raise InputError(f"{wanted}, and has lists of lists")
    return counts, flat.ravel()


def _as_list(row: Any, name: str) -> Any:
    if isinstance(row, int):
        return (row,)
    if type(row) is np.ndarray:
        return row.ravel().tolist()
    return row if isinstance(row, tuple | range) else on_host(row, f"a row of {name}").ravel().tolist()
