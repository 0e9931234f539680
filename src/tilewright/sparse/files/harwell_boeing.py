"""Harwell-Boeing text, and its revision Rutherford-Boeing.

    a title
    counts of lines: in all, of pointers, of indices, of values and, in Harwell-Boeing, of right-hand sides
    the type (such as RUA), rows, columns, entries
    Fortran formats of the pointers, indices and values
    the type of the right-hand sides, if there are any

Then come the column pointers, row indices and values, counted from 1, each starting on a new line.
Their lengths are taken from the sizes and formats, as a Fortran program takes them, not from the line counts.
"""

import re
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO, Any

import numpy as np
import scipy.sparse as sp

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.sparse.files.entries import assemble, check_header
from tilewright.sparse.files.fortran import read_numbers
from tilewright.sparse.files.fortran_format import Format, parse_format, split_formats
from tilewright.sparse.files.lines import Lines, Skipped, numbered_lines
from tilewright.sparse.files.messages import shown
from tilewright.sparse.files.whole_numbers import NUMBER, parse_sizes

# A type's first letter, and how many numbers make a value. Type q keeps its values in another file.
_NUMBERS_A_VALUE = {"r": 1, "i": 1, "c": 2, "p": 0, "q": 0}
_SYMMETRIES = {"u": "general", "r": "general", "s": "symmetric", "z": "skew-symmetric", "h": "hermitian"}
_TYPE = "[ricpq][urszh][ae]"
_SIZES = re.compile(rf"\s*([a-z]{{3}})((?:\s+{NUMBER}){{3,4}})\s*", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class _Header:
    field: str
    symmetry: str
    shape: tuple[int, int]
    entries: int
    formats: tuple[Format, ...]
    right_hand_sides: bool


def is_boeing(name: str) -> bool:
    return bool(re.search(rf"\.(rb|hb|{_TYPE})$", name.lower()))


def read_boeing(text: IO[str]) -> "sp.csr_array[Any]":
    skipped = Skipped()
    lines = numbered_lines(text, skipped)
    header = _read_header(lines)
    check_header(header.shape, header.entries, header.symmetry, pointers=header.shape[1])
    # The optional line about right-hand sides starts with their type, F or M.
    if (fifth := next(lines, None)) and not fifth[1].lstrip().upper().startswith(("F", "M")):
        lines = chain([fifth], lines)
    lengths = _read_column_lengths(lines, header)
    row = _read_rows(lines, header)
    values = _read_values(lines, header)
    _check_rest(lines, header, skipped)
    # Only now, when the entries that the pointers promise have all been read.
    column = np.repeat(np.arange(header.shape[1], dtype=np.int32), lengths)
    return assemble(row, column, values, header.shape, header.symmetry)


def _next_in_header(lines: Lines) -> tuple[int, str]:
    if pair := next(lines, None):
        return pair
    raise InputError(
        "it ends within the header: it is empty or truncated, or is not Harwell-Boeing as its name says"
    )


def _read_header(lines: Lines) -> _Header:
    title, counts = _next_in_header(lines), _next_in_header(lines)
    # A blank title has been skipped like any blank line.
    counts, (number, line) = (
        (title, counts) if _SIZES.fullmatch(counts[1]) else (counts, _next_in_header(lines))
    )
    line_counts = parse_sizes(counts[1])
    if not 3 <= len(line_counts) <= 5:
        raise InputError(
            f"line {counts[0]} is {shown(counts[1])}, where a Harwell-Boeing or Rutherford-Boeing matrix "
            "has four or five counts of lines, separated by blanks, after a title of one line; "
            "a file of another format needs its own ending, such as .mtx or .gz"
        )
    sizes = _SIZES.fullmatch(line)
    if not sizes or not parse_sizes(sizes[2]):
        raise InputError(
            f"line {number} is {shown(line)}, and should be a type such as RUA, rows, columns and entries"
        )
    kind = sizes[1].lower()
    _check_type(kind)
    rows, columns, entries = parse_sizes(sizes[2])[:3]
    formats = _formats(*_next_in_header(lines), has_values=bool(_NUMBERS_A_VALUE[kind[0]] and entries))
    right_hand_sides = any(line_counts[4:])
    return _Header(kind[0], _SYMMETRIES[kind[1]], (rows, columns), entries, formats, right_hand_sides)


def _check_type(kind: str) -> None:
    if not re.fullmatch(_TYPE, kind):
        raise InputError(
            f"its type {kind.upper()} is unknown; a type is one of RICPQ, then one of URSZH, then A"
        )
    if kind[2] == "e":
        raise InputError(
            f"it is an elemental matrix (type {kind.upper()}), which is unsupported; "
            "assemble it first, or take the assembled copy from the SuiteSparse collection"
        )
    if kind[1] == "z" and not _NUMBERS_A_VALUE[kind[0]]:
        raise InputError(
            f"its type is {kind.upper()}: a pattern has no values, so it cannot be skew-symmetric"
        )


def _formats(number: int, line: str, has_values: bool) -> tuple[Format, ...]:
    formats = tuple(map(parse_format, islice(split_formats(line), 2 + has_values)))
    if len(formats) < 2 + has_values:
        raise InputError(
            f"line {number} is {shown(line)}, and should give the formats of the pointers, the indices "
            "and any values, such as (16I5) (16I5) (4E20.12)"
        )
    return formats


def _read_column_lengths(lines: Lines, header: _Header) -> Array:
    columns, end = header.shape[1], header.entries + 1
    pointers = read_numbers(lines, header.formats[0], columns + 1, "column pointers", whole=True)
    if pointers[0] != 1 or pointers[-1] != end:
        raise InputError(
            f"its column pointers run from {pointers[0]:,} to {pointers[-1]:,}, and for the "
            f"{header.entries:,} entries that its header gives they must run from 1 to {end:,}"
        )
    if (falls := np.flatnonzero(pointers[1:] < pointers[:-1])).size:
        raise InputError(f"its column pointers fall after column {falls[0] + 1:,}, and must never fall")
    return np.diff(pointers)


def _read_rows(lines: Lines, header: _Header) -> Array:
    row = read_numbers(lines, header.formats[1], header.entries, "row indices", whole=True)
    if (bad := np.flatnonzero((row < 1) | (row > header.shape[0]))).size:
        raise InputError(
            f"entry {bad[0] + 1:,} has the row index {row[bad[0]]}, out of the range 1 to {header.shape[0]:,}"
        )
    return row.astype(np.int32) - 1


def _read_values(lines: Lines, header: _Header) -> Array:
    count = header.entries * _NUMBERS_A_VALUE[header.field]
    if not count:
        return np.ones(header.entries, {"i": np.int64, "c": np.complex128}.get(header.field, np.float64))
    values = read_numbers(lines, header.formats[2], count, "values", whole=header.field == "i")
    return values.view(np.complex128) if header.field == "c" else values


def _check_rest(lines: Lines, header: _Header, skipped: Skipped) -> None:
    """Reading to the end also reaches the checksum of a compressed file."""
    for number, line in lines:
        if not header.right_hand_sides or _SIZES.fullmatch(line):
            raise InputError(
                f"line {number} is {shown(line)}, past the end of the matrix that its header describes; "
                "correct the header or, if the file holds several matrices, split it"
            )
        skipped.add(1, len(line), number)
