"""The table that tells a kernel where a list's products are. `kernels/arguments.h` has its layout."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.core.integers import ceil_div, round_up
from tilewright.core.program import Array, Launch
from tilewright.gemm.engines.engine import KERNELS
from tilewright.gemm.problem import Problem, Sizes
from tilewright.runtime.sources import read_kernel

_ENTRY_WORDS = 6
ENTRY_BYTES = 8 * _ENTRY_WORDS
# A kernel takes up to 32,764 bytes of arguments.
MAX_ENTRIES_PER_LAUNCH = 680
_ALIGNED = 16


def element_counts(sizes: Array) -> Array:
    """Of each product's A, B and C."""
    counts: Array = sizes[:, [0, 2, 0]] * sizes[:, [2, 1, 1]]
    return counts


def entries_of(offsets: Array, sizes: Array) -> Array:
    """The longest k first, so that the last tiles to be taken are the quickest."""
    entries: Array = np.hstack([offsets, sizes])[np.argsort(-sizes[:, 2], kind="stable")]
    return entries


class Table(NamedTuple):
    """For products whose matrices lie in three arrays: one of all the As, one of the Bs and one of the Cs."""

    sizes: Array
    starts: Array
    """Of each product's A, B and C, in elements."""
    elements: list[int]
    """In each array."""
    entries: Array

    @classmethod
    def end_to_end(cls, problem: Problem, products: Sequence[Sizes]) -> "Table":
        sizes = np.array(products, np.int64).reshape(-1, 3)
        itemsizes = np.array([operand.itemsize for operand in problem.operands])
        nbytes = round_up(element_counts(sizes) * itemsizes, _ALIGNED)
        offsets = nbytes.cumsum(0) - nbytes
        return cls(
            sizes, offsets // itemsizes, (nbytes.sum(0) // itemsizes).tolist(), entries_of(offsets, sizes)
        )


def writing_launch(most_entries: int) -> tuple[int, Launch]:
    """With how many entries it writes at a time."""
    entries = min(most_entries, MAX_ENTRIES_PER_LAUNCH)
    words = entries * _ENTRY_WORDS
    kernel = read_kernel(KERNELS / "write_table.cu", "write_table", f"Pq{8 * words}s", {"WORDS": words})
    return entries, Launch(kernel, (), ceil_div(words, 256), 256)
