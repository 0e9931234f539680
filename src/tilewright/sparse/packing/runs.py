"""Runs: stretches of the CSR arrays, either whole rows or a piece of one long row."""

import numpy as np

from tilewright.runtime.kernel import Array
from tilewright.sparse.matrix import Matrix
from tilewright.sparse.packing import native

RUN = np.dtype(
    [("offset", "u4")]
    + [
        (name, "i4")
        for name in ("base", "entries", "first_entry", "first_row", "rows", "first_piece", "pieces")
    ]
)


def row_runs(matrix: Matrix, most_rows: int, most_entries: int, longest: int) -> Array:
    """The rows of up to `longest` entries, in runs that a longer row ends."""
    limits = most_rows, most_entries, longest
    runs = np.zeros(native.call("cut_runs", matrix, 1, *limits, None), RUN)
    native.call("cut_runs", matrix, 1, *limits, runs)
    return runs


def piece_runs(matrix: Matrix, longest: int, piece: int) -> Array:
    """The rows of more than `longest` entries, each cut evenly into pieces of up to `piece`."""
    if matrix.longest_row <= longest:
        return np.zeros(0, RUN)
    lengths = np.diff(matrix.indptr)
    rows = np.flatnonzero(lengths > longest)
    # Longest first: they take a further step to finish, so they should start early.
    rows = rows[np.argsort(-lengths[rows], kind="stable")]
    counts = -(-lengths[rows] // piece)
    runs = np.zeros(counts.sum(), RUN)
    runs["first_row"] = np.repeat(rows, counts)
    runs["rows"] = 1
    runs["pieces"] = np.repeat(counts, counts)
    runs["first_piece"] = np.repeat(np.cumsum(counts) - counts, counts)
    place = np.arange(len(runs)) - runs["first_piece"]
    length = lengths[runs["first_row"]].astype(np.int64)
    start, end = (length * k // runs["pieces"] for k in (place, place + 1))
    runs["first_entry"] = matrix.indptr[runs["first_row"]] + start
    runs["entries"] = end - start
    return runs
