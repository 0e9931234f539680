"""Matrix Market text.

The numbers go through `numpy.loadtxt`, which refuses what it does not wholly understand. SciPy's
`mmread` stops at the first strange character of a number, and so reads 1.5D+02 as 1.5.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import scipy.sparse as sp

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.sparse.files.entries import assemble, check_header
from tilewright.sparse.files.lines import MAX_LINE, Lines, Skipped, read_line
from tilewright.sparse.files.messages import shown
from tilewright.sparse.files.truncation import ENOUGH_TO_SHOW_A_FORMAT, SAMPLE, check_last_number
from tilewright.sparse.files.whole_numbers import MAX_EXACT, parse_sizes, parse_whole

# Field: the columns that hold a value, and the matrix's dtype.
_FIELDS: dict[str, tuple[list[tuple[str, str]], type]] = {
    "real": ([("value", "f8")], np.float64),
    "double": ([("value", "f8")], np.float64),
    "integer": ([("value", "i8")], np.int64),
    "unsigned-integer": ([("value", "u8")], np.uint64),
    "complex": ([("value", "f8"), ("imaginary part", "f8")], np.complex128),
    "pattern": ([], np.float64),
}
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")


@dataclass(frozen=True)
class _Header:
    dense: bool
    field: str
    symmetry: str
    rows: int
    columns: int
    entries: int
    lines: int

    @property
    def record(self) -> np.dtype[Any]:
        return np.dtype(([] if self.dense else [("row", "i8"), ("column", "i8")]) + _FIELDS[self.field][0])


def is_banner(line: str) -> bool:
    return line.lower().strip().lstrip("%").split()[:1] == ["matrixmarket"]


def read_market(text: IO[str], lines: Lines, skipped: Skipped) -> "sp.csr_array[Any]":
    """`lines` are the text's own, from its start."""
    header = _read_header(lines, skipped)
    shape = header.rows, header.columns
    check_header(shape, header.entries, header.symmetry)
    records = np.concatenate([np.empty(0, header.record), *_read_records(text, header, skipped)])
    values = _values(records, header)
    if header.dense:
        row, column = _dense_places(header)
        row, column, values = (array[values != 0] for array in (row, column, values))
    else:
        row, column = (np.subtract(records[name], 1, dtype=np.int32) for name in ("row", "column"))
    del records
    return assemble(row, column, values, shape, header.symmetry)


def _read_header(lines: Lines, skipped: Skipped) -> _Header:
    number, banner = next(lines, (0, ""))
    words = banner.lower().strip().lstrip("%").split()
    if not banner:
        raise InputError("it is empty")
    if not is_banner(banner):
        raise InputError(
            f"it starts with {shown(banner)}, not with %%MatrixMarket; "
            "Matrix Market must be in UTF-8, and another format needs its own ending: "
            ".rb, .hb or a type such as .rua for Harwell-Boeing, .mat, .npz, .gz, .bz2, .xz, .tar or .zip"
        )
    choices = ["matrix"], ["coordinate", "array"], list(_FIELDS), _SYMMETRIES
    if len(words) != 5:
        raise InputError(f"line {number} must read like '%%MatrixMarket matrix coordinate real general'")
    for word, allowed in zip(words[1:], choices, strict=True):
        if word not in allowed:
            raise InputError(f"line {number} has {shown(word)} where it needs one of: {', '.join(allowed)}")
    dense, field, symmetry = words[2] == "array", words[3], words[4]
    if field == "pattern" and (dense or symmetry == "skew-symmetric"):
        raise InputError(
            f"line {number}: a pattern has no values, so it cannot be an array or skew-symmetric"
        )

    for number, line in lines:
        if not line.lstrip().startswith("%"):
            break
        skipped.add(1, len(line), number)
    else:
        raise InputError("it is truncated: it ends before the line that gives the matrix's size")
    sizes = parse_sizes(line.partition("%")[0])
    if len(sizes) != (2 if dense else 3):
        wanted = "rows and columns" if dense else "rows, columns and entries"
        raise InputError(
            f"line {number} is {shown(line)}, and should be {wanted}: whole numbers, separated by spaces"
        )
    rows, columns, *count = sizes
    triangle = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    entries = count[0] if count else rows * columns if symmetry == "general" else triangle
    return _Header(dense, field, symmetry, rows, columns, entries, number)


def _read_records(text: IO[str], header: _Header, skipped: Skipped) -> Iterator[Array]:
    """A block of lines at a time, so that memory follows what the file holds and not what it promises."""
    number, count = header.lines + 1, 0
    previous = last = ""
    while block := text.read(MAX_LINE // 2):
        previous, last = last, block + read_line(text)
        lines = last.removesuffix("\n")
        try:
            records = _parse(lines, header)
        except ValueError:
            raise _first_fault(lines, number, header) from None
        count += len(records)
        if count > header.entries:
            raise InputError(f"it has more entries than the {header.entries:,} that its header gives")
        line_count = lines.count("\n") + 1
        number += line_count
        # Blanks and comments among the entries are not measured, so all of the block's characters count.
        skipped.add(line_count - len(records), len(lines), number - 1)
        yield records
    if count < header.entries:
        raise InputError(
            f"it is truncated: it has {count:,} of the {header.entries:,} entries its header gives"
        )
    if last and not last[-1].isspace():
        _check_last_line((previous + last).rsplit("\n", 2 * SAMPLE)[-2 * SAMPLE :], number - 1)


def _check_last_line(lines: list[str], number: int) -> None:
    """For a file that ends without a newline."""
    if "%" in lines[-1]:
        return
    entries = [entry for line in lines if (entry := line.partition("%")[0].rstrip())]
    words = [entry.split()[-1] for entry in entries]
    # Blanks bring the numbers to one last column. A few typed lines can be equally long by chance.
    in_columns = (
        len(set(map(len, entries[:-1]))) == 1
        and (
            len(set(map(len, words[:-1]))) > 1 or len(words) > ENOUGH_TO_SHOW_A_FORMAT or entries[0][0] == " "
        )
        and any(entry.endswith(f"  {word}") for entry, word in zip(entries, words, strict=True))
    )
    check_last_number(entries if in_columns else words, in_columns, number)


def _parse(lines: str, header: _Header) -> Array:
    if not re.search(r"^[^\S\n]*[^\s%]", lines, re.MULTILINE):
        return np.empty(0, header.record)
    # loadtxt takes some letters beyond ASCII for digits.
    if not lines.isascii() and not re.sub("%.*", "", lines).isascii():
        raise ValueError
    # Fortran writes exponents with a D.
    records = _load(lines.replace("D", "e").replace("d", "e").split("\n"), header.record)
    for name, size in () if header.dense else (("row", header.rows), ("column", header.columns)):
        if records[name].min() < 1 or records[name].max() > size:
            raise _OutOfRange(f"its {name} is out of the range 1 to {size:,}")
    return records


def _load(lines: list[str], record: np.dtype[Any]) -> Array:
    with suppress(ValueError):
        return np.loadtxt(lines, record, "%", ndmin=1)
    # Whole numbers may be written as floats, as numpy.savetxt and MATLAB write them.
    names = record.names or ()
    whole = {place: name for place, name in enumerate(names) if record[name].kind != "f"}
    floats = np.loadtxt(lines, [(name, "f8") for name in names], "%", ndmin=1)
    if any(np.abs(floats[name]).max() > MAX_EXACT for name in whole.values()):
        return np.loadtxt(lines, record, "%", converters=dict.fromkeys(whole, parse_whole), ndmin=1)
    with np.errstate(invalid="ignore"):
        records = floats.astype(record)
    if any(np.any(records[name] != floats[name]) for name in whole.values()):
        raise ValueError
    return records


class _OutOfRange(ValueError):
    pass


def _first_fault(lines: str, first_number: int, header: _Header) -> InputError:
    """Finds the first line that fails, by halving, and says why it does."""
    suspects = lines.split("\n")
    while len(suspects) > 1:
        half = len(suspects) // 2
        try:
            _parse("\n".join(suspects[:half]), header)
            suspects, first_number = suspects[half:], first_number + half
        except ValueError:
            suspects = suspects[:half]
    line, names = suspects[0], header.record.names or ()
    found = len(line.partition("%")[0].split())
    if "," in line or ";" in line:
        cause = "numbers need a decimal point, never a comma, and spaces between them"
    elif not line.partition("%")[0].isascii():
        cause = "it has a character that is not ASCII"
    elif found != len(names):
        cause = f"it should be {', '.join(names)}"
        if found < len(names):
            cause += "; the file may be truncated"
    else:
        whole = [name for name in names if header.record[name].kind != "f"]
        cause = "one of these is not a number"
        if whole:
            cause += f" ({', '.join(whole)}: whole and within 64 bits)"
        try:
            _parse(line, header)
        except _OutOfRange as error:
            cause = str(error)
        except ValueError:
            pass
    return InputError(f"line {first_number} is {shown(line)}: {cause}")


def _values(records: Array, header: _Header) -> Array:
    values: Array = np.ones(len(records), _FIELDS[header.field][1])
    if header.field != "pattern":
        values.real = records["value"]
    if header.field == "complex":
        values.imag = records["imaginary part"]
    return values


def _dense_places(header: _Header) -> tuple[Array, Array]:
    """An array is listed column by column, and only its lower triangle if it has a symmetry."""
    if header.symmetry == "general":
        column, row = np.divmod(np.arange(header.entries), max(header.rows, 1))
    else:
        column, row = np.triu_indices(header.rows, int(header.symmetry == "skew-symmetric"))
    return row.astype(np.int32), column.astype(np.int32)
