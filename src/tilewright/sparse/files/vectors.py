"""Files that hold one vector: NumPy's .npy, any matrix file with one column, or plain text."""

import io
import os
import re
from typing import Any

import numpy as np
import scipy.io

from tilewright.core.errors import FileError
from tilewright.core.program import Array
from tilewright.runtime.files import read_text, reading, user_path, write_file
from tilewright.runtime.npy import read_npy
from tilewright.sparse.files import is_matrix, read
from tilewright.sparse.files.names import split_compression

# Text may take this many characters for each number, besides an allowance for comments.
_CHARACTERS_A_NUMBER, _SPARE_CHARACTERS = 128, 1 << 16
_SEPARATORS = re.compile(r"[,;\s]+")


def read_vector(path: str | os.PathLike[str], size: int) -> Array:
    """One column or one row of `size` numbers."""
    name = user_path(path).name.lower()
    table: Any
    titles: list[str] = []
    if name.endswith(".npy"):
        table = _from_npy(path, 16 * size + _SPARE_CHARACTERS)
    elif name.endswith((".mat", ".npz")) or (split_compression(name)[1] and not is_matrix(name)):
        raise FileError(f"cannot read {path}: a vector must be in a .npy, a Matrix Market file or plain text")
    elif is_matrix(name):
        table = read(path)
    else:
        table = _from_text(path, _CHARACTERS_A_NUMBER * size + _SPARE_CHARACTERS, titles)
    if table.shape not in ((size,), (size, 1), (1, size)):
        hint = (
            "; drop any column of indices, and use a decimal point, not a comma"
            if table.shape == (size, 2)
            else ""
        )
        if titles:
            hint += f"; {titles[-1]!r:.40} was taken for a title"
        raise FileError(
            f"{path} holds {' x '.join(map(str, table.shape))} numbers, and the matrix needs one column or "
            f"one row of {size}{hint}"
        )
    return np.reshape(table if isinstance(table, np.ndarray) else table.toarray(), size)


def require_writable_kind(path: str | os.PathLike[str]) -> None:
    name = user_path(path).name.lower()
    if not name.endswith(".mtx") and (is_matrix(name) or split_compression(name)[1]):
        raise FileError(
            f"cannot write {path}: a vector is written as .npy, .mtx or text, with no compression"
        )


def write_vector(path: str | os.PathLike[str], vector: Array) -> None:
    """By the name's ending: .npy, .mtx, or else text with every digit that counts, a number a line."""
    name, contents = user_path(path).name.lower(), io.BytesIO()
    if name.endswith(".npy"):
        np.save(contents, vector)
    elif name.endswith(".mtx"):
        scipy.io.mmwrite(contents, vector[:, None], symmetry="general")
    else:
        contents.write("".join(f"{str(number).strip('()')}\n" for number in vector).encode())
    write_file(path, contents.getvalue())


def _from_npy(path: str | os.PathLike[str], limit: int) -> Array:
    with reading(path) as file:
        contents = file.read(limit + 1)
    try:
        if len(contents) > limit:
            raise ValueError("it is too long for a vector of the matrix's size")
        if (table := read_npy(io.BytesIO(contents), len(contents))).dtype.kind not in "biufc":
            raise ValueError(f"it holds {table.dtype}, and not numbers")
    except ValueError as error:
        raise FileError(f"cannot read {path}: {error}") from error
    return table.astype(table.dtype.newbyteorder("="))


def _from_text(path: str | os.PathLike[str], limit: int, titles: list[str]) -> Array:
    """Comments and blank lines are passed over. So are titles above the numbers, which go in `titles`."""
    rows: list[list[complex]] = []
    for place, line in enumerate(read_text(path, limit).splitlines(), 1):
        text = line.partition("#")[0].strip()
        if not text or text.startswith("%"):
            continue
        cells = [cell for each in _SEPARATORS.split(text) if (cell := each.strip("\"'[]"))]
        numbers = [_number(cell) for cell in cells]
        if not cells or (not rows and numbers[0] is None and not cells[0][0].isdigit()):
            titles.append(text)
            continue
        if None in numbers:
            raise FileError(
                f"cannot read {path}: {cells[numbers.index(None)]!r:.40} in line {place} is no number"
            )
        if re.search(r"\d,\d", text) and re.search(r"\d[;\s]+[-+\d]", text):
            raise FileError(
                f"cannot read {path}: line {place} has decimal commas or thousands; use points alone"
            )
        if rows and len(numbers) != len(rows[0]):
            raise FileError(
                f"cannot read {path}: line {place} has {len(numbers)} numbers, and those before have "
                f"{len(rows[0])}; give one a line, with no indices, and a decimal point for a comma"
            )
        rows.append(numbers)  # type: ignore[arg-type]
    return np.array(rows, ndmin=2)


def _number(cell: str) -> complex | None:
    """Also with Fortran's D for an exponent, and i for the imaginary unit."""
    text = cell.lower().replace("d", "e")
    try:
        return complex(re.sub(r"i(\)?)$", r"j\1", text)) if text.rstrip(")")[-1:] in "ij" else float(text)
    except ValueError:
        return None
