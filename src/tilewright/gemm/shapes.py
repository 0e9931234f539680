"""A model's list of shapes, from a CSV file."""

import csv
import io
import os
import re

from tilewright.errors import FileError, InputError
from tilewright.gemm.operand import whole_number
from tilewright.gemm.problem import Sizes
from tilewright.runtime.files import read_text

# As typed, and as pandas and NumPy write one. Not 3.200, whose point may mark thousands.
_SIZE = re.compile(r"[0-9]{1,20}(\.0)?|[0-9](\.[0-9]+)?e\+?[0-9]{1,2}")
_SPREADSHEET_ERROR = re.compile(r"#([a-z/0]+[!?]|n/a)")


def read_shapes(path: str | os.PathLike[str], grouped: bool = False) -> list[Sizes]:
    """Each distinct m, n and k, in order: from the columns that a header names so, or else from all three."""
    text = read_text(path)
    lines = (line.strip() for line in text.splitlines())
    first = next((line for line in lines if line and not line.startswith("#")), "")
    delimiter = max(",;\t", key=first.count) if set(first) & set(",;\t") else " "
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    places: list[int] = []
    width = 0
    shapes: dict[Sizes, None] = {}
    try:
        for row in reader:
            cells = [cell.strip().lower() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if not cells:
                continue
            if not shapes and (header := _header(cells, delimiter)):
                if grouped and (counts := [name for name in header if "group" in name]):
                    raise InputError(
                        f"its column {counts[0]!r} would be ignored; remove it, and use --group_count"
                    )
                places, width = [header.index(name) for name in "mnk"], len(header)
                continue
            if _is_comment(cells, places):
                continue
            if not places:
                if len(cells) != 3 or cells[0][:1].isalpha():
                    raise InputError("it must be a header that names m, n and k once each, or three sizes")
                places, width = [0, 1, 2], 3
            if not max(places) < len(cells) <= width:
                raise InputError(f"it has {len(cells)} values, and the first line has {width}")
            if "total" in cells:
                raise InputError("it is a total, not a shape; remove it")
            m, n, k = (_size(cells[place], name) for name, place in zip("mnk", places, strict=True))
            shapes[m, n, k] = None
    except (InputError, csv.Error) as error:
        raise FileError(f"cannot use {path}, line {reader.line_num}: {error}") from error
    if not shapes:
        raise FileError(f"{path} lists no shapes; give m, n and k on each line")
    return list(shapes)


def _header(cells: list[str], delimiter: str) -> list[str] | None:
    """The columns' names, if that is what these are. NumPy writes them behind a #."""
    names = cells[1:] if cells[0] == "#" and delimiter == " " else [cells[0].lstrip("# "), *cells[1:]]
    if not all(names.count(name) == 1 for name in "mnk") or (
        cells[0][:1] == "#" and delimiter == " " and len(names) > 3
    ):
        return None
    if typed := [name for name in names if name in ("a", "b", "c") or "dtype" in name or "layout" in name]:
        raise InputError(f"its column {typed[0]!r} would be ignored; remove it, and use --A, --B and --C")
    return names


def _is_comment(cells: list[str], places: list[int]) -> bool:
    """Not a row whose name, or failed formula, starts with a #."""
    has_sizes = places and all(place < len(cells) and _SIZE.fullmatch(cells[place]) for place in places)
    return cells[0].startswith("#") and not has_sizes and not _SPREADSHEET_ERROR.fullmatch(cells[0])


def _size(cell: str, name: str) -> int:
    return whole_number(
        int(float(cell)) if _SIZE.fullmatch(cell) and float(cell).is_integer() else cell, name
    )
