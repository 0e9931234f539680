"""Orders of a matrix's rows in which neighbours share columns. Index arrays are CSR's, of int32."""

from pathlib import Path

import numpy as np

from tilewright.core.program import Array
from tilewright.runtime.cpu import call_c

_SOURCE = Path(__file__).with_suffix(".c")


def grow_parts(indptr: Array, indices: Array, parts: int, row_weight: int) -> tuple[Array, Array]:
    """The rows of a square matrix part by part, and where each part and one more starts among them.

    Parts are of about equal weight, in which a row counts for `row_weight` entries. Some may be empty.
    """
    rows = len(indptr) - 1
    order, firsts, work = (np.zeros(size, np.int32) for size in (rows, parts + 1, 3 * rows))
    call_c(_SOURCE, "grow_parts", rows, indptr, indices, parts, row_weight, order, firsts, work)
    return order, firsts


def distinct_columns(indices: Array, columns: int, run: int) -> int:
    """How many rows of a block would be fetched, if a cache lasted for `run` entries."""
    marks = np.zeros(columns, np.int32)
    return call_c(_SOURCE, "count_distinct", len(indices), indices, run, marks)
