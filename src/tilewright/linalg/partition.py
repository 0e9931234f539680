"""A square matrix cut into parts, one for each block of a persistent kernel.

`kernels/persistent.h` describes the result.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.program import Array
from tilewright.runtime.cpu import call_c
from tilewright.sparse.clusters import grow_parts

MAX_COLUMNS = 1 << 16
"""Of one part, which are its rows and its halo."""
# A row's elements of the vectors take as much shared memory as so many entries.
_ROW_WEIGHT = 4
_MIN_STEPS, _MAX_STEPS = 4, 32
_call = partial(call_c, Path(__file__).parent / "kernels" / "partition.c")


@dataclass(frozen=True, eq=False)
class Partition:
    firsts: Array
    """For each part and one more, where it starts in `order`, `halos`, `exports`, `slices` and `columns`."""
    order: Array
    halos: Array
    exports: Array
    slices: Array
    columns: Array
    sources: Array
    """For each of the columns, the entry of the CSR matrix, or -1 for padding."""

    @property
    def counts(self) -> Array:
        """The rows, halo, exports, slices and entries of each part."""
        return np.diff(self.firsts, axis=0).T.astype(np.int64)


def _ints(shape: Any) -> Array:
    return np.zeros(shape, np.int32)


def partition(indptr: Array, indices: Array, parts: int, threads: int, has_shuffles: bool) -> Partition:
    """Into so many parts of about equal size, some of which may be empty, for blocks of so many threads.

    The arrays are of int32. A part of more than `MAX_COLUMNS` comes out wrong, and fits no shared memory.
    """
    rows, csr = len(indptr) - 1, (indptr, indices)
    halo_firsts, slice_firsts, entry_firsts = _ints((3, parts + 1))
    (order, firsts), positions, lengths = grow_parts(*csr, parts, _ROW_WEIGHT), _ints(rows), np.diff(indptr)
    owners = np.repeat(np.arange(parts, dtype=np.int32), np.diff(firsts))
    for start, end in pairwise(firsts):
        order[start:end] = order[start:end][np.argsort(-lengths[order[start:end]], kind="stable")]
    positions[order] = np.arange(rows)

    halos = _ints(len(indices))
    _call("find_halos", *csr, parts, order, firsts, positions, halos, halo_firsts, _ints(rows))
    halos = halos[: halo_firsts[-1]]
    for halo in np.split(halos, halo_firsts[1:-1]):
        halo.sort()
    is_exported = np.zeros(rows, bool)
    is_exported[halos] = True
    exported, ranks = np.flatnonzero(is_exported), np.append(0, np.cumsum(is_exported))

    # Twice the steps that would keep all threads busy, so that no warp gets a second slice for a few rows.
    steps = min(max(2 * len(indices) // (parts * threads), _MIN_STEPS), _MAX_STEPS)
    slices, lane_bits = _ints((rows, 4)), 5 if has_shuffles else 0
    _call("cut_slices", lengths[order], parts, firsts, steps, lane_bits, slices, slice_firsts, entry_firsts)
    sources, columns = np.full(entry_firsts[-1], -1, np.int32), np.zeros(entry_firsts[-1], np.uint16)
    layout = order, firsts, halos, halo_firsts, slices, slice_firsts, entry_firsts
    _call("fill_slices", *csr, parts, *layout, sources, columns, np.zeros(rows, np.uint16))

    export_firsts = ranks[firsts]
    return Partition(
        np.column_stack([firsts, halo_firsts, export_firsts, slice_firsts, entry_firsts]).astype(np.int32),
        order,
        (owners[halos] * MAX_COLUMNS + ranks[halos] - export_firsts[owners[halos]]).astype(np.int32),
        (exported - firsts[owners[exported]]).astype(np.uint16),
        slices[: slice_firsts[-1]],
        columns,
        sources,
    )
