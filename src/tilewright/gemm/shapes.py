"""A model's list of shapes, from a CSV file."""

import csv
import io
import os

from tilewright.errors import FileError, InputError
from tilewright.gemm.problem import whole_number
from tilewright.runtime.files import read_text

Sizes = tuple[int, int, int]


def read_shapes(path: str | os.PathLike[str]) -> list[Sizes]:
    """Each distinct m, n and k, in order: from the columns that a header names so, or else from all three."""
    text = read_text(path)
    first = next(
        (line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")), ""
    )
    delimiter = max(",;\t", key=first.count) if set(first.strip()) & set(",;\t") else " "
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    places: list[int] = []
    shapes: dict[Sizes, None] = {}
    try:
        for row in reader:
            cells = [cell.strip().lower() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if not cells or cells[0].startswith("#"):
                continue
            if not places:
                places, width = _columns(cells), len(cells)
                if "m" in cells:
                    continue
            if not max(places) < len(cells) <= width:
                raise InputError(f"it has {len(cells)} values, and the first line has {width}")
            m, n, k = (_size(cells[place], name) for name, place in zip("mnk", places, strict=True))
            shapes[m, n, k] = None
    except (InputError, csv.Error) as error:
        raise FileError(f"cannot use {path}, line {reader.line_num}: {error}") from error
    if not shapes:
        raise FileError(f"{path} lists no shapes; give m, n and k on each line")
    return list(shapes)


def _columns(cells: list[str]) -> list[int]:
    if all(cells.count(name) == 1 for name in "mnk"):
        return [cells.index(name) for name in "mnk"]
    if len(cells) == 3 and not any(cell[:1].isalpha() for cell in cells):
        return [0, 1, 2]
    raise InputError("it must be a header that names m, n and k once each, or three sizes")


def _size(cell: str, name: str) -> int:
    return whole_number(int(cell) if cell.isdecimal() and len(cell) < 20 else cell, name)
