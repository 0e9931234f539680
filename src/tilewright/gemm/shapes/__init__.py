"""A model's list of shapes, from a CSV file."""

import os
import re
from dataclasses import dataclass, field

from tilewright.core.errors import FileError, InputError, prefixed_errors
from tilewright.gemm.problem import Problem
from tilewright.gemm.shapes.columns import (
    are_dtypes,
    has_multiplier,
    is_transpose_pair,
    may_change_product,
    meaning_of,
)
from tilewright.gemm.shapes.shape import Cell, Options, Shape
from tilewright.gemm.shapes.table import (
    cut_comment,
    is_number,
    read_table,
    rows_of,
    separator_of,
    starts_comment,
)
from tilewright.gemm.space.catalogue import Catalogue
from tilewright.runtime.device import DeviceInfo

MAX_SHAPES = 10_000
MAX_PRODUCTS = 4_000_000
"""In all the batches together. Planning a batch takes time for each of its products."""
MAX_COLUMNS = 1000
_MAX_TITLES_QUOTED = 10


@dataclass(frozen=True)
class ShapeList:
    path: str | os.PathLike[str]
    shapes: list[Shape]
    notes: list[str]
    """For the user: what else the file has, which was ignored."""

    def catalogues(self, options: Options, device: DeviceInfo) -> list[list[Catalogue]]:
        """Those of each distinct product, in order."""
        found: dict[tuple[Problem, ...], list[Catalogue]] = {}
        for shape in self.shapes:
            with prefixed_errors(f"cannot use {self.path}, line {shape.line}: ", FileError):
                catalogues = shape.selection(options).catalogues(*shape.sizes, device)
                for each in catalogues:
                    shape.check_against(each.problem)
            found.setdefault(tuple(each.problem for each in catalogues), catalogues)
        return list(found.values())


@dataclass
class _Table:
    """A header, and the rows below it."""

    line: int
    names: list[str]
    meanings: list[str | None]
    rows: list[tuple[int, list[str]]] = field(default_factory=list)


def read_shapes(path: str | os.PathLike[str]) -> ShapeList:
    """Each distinct row: from the columns that a header names, or else from three columns of m, n and k."""
    text = read_table(path)
    shapes: dict[object, Shape] = {}
    ignored: list[str] = []
    products = 0
    with prefixed_errors(f"cannot use {path}, ", FileError):
        separator = separator_of(text, lambda cells: bool(_header(cells) or _are_sizes(cells)))
        tables, titles = _tables(text, separator)
        for table in tables:
            with prefixed_errors(f"line {table.line}: "):
                ignored += _settle_columns(table)
            for line, row in table.rows:
                columns = zip(table.meanings, table.names, row, strict=False)
                cells = {meaning: Cell(name, cell) for meaning, name, cell in columns if meaning and cell}
                with prefixed_errors(f"line {line}: "):
                    shape = Shape(line, cells, separator)
                    others = frozenset(item for item in cells.items() if item[0] not in ("m", "n", "k"))
                    if shapes.setdefault((shape.sizes, others), shape) is shape:
                        products += shape.batch
                    if products > MAX_PRODUCTS:
                        raise InputError(
                            f"the limit is {MAX_PRODUCTS:,} products in all the batches; split the list"
                        )
                    if len(shapes) > MAX_SHAPES:
                        raise InputError(f"the limit is {MAX_SHAPES:,} different shapes; split the list")
    if not shapes:
        raise FileError(f"{path} lists no shapes; give m, n and k on each line")
    return ShapeList(path, list(shapes.values()), _notes(ignored, titles, list(shapes.values())))


def _header(cells: list[str]) -> list[str] | None:
    """The columns' names, if that is what these are. NumPy writes them behind a #."""
    if not 3 <= len(cells) <= MAX_COLUMNS or is_number(cells[0]):
        return None
    for names in [cells[0], *cut_comment(cells[1:])], cells:
        if {"m", "n", "k"} <= set(map(meaning_of, names)):
            return names
    return None


def _are_sizes(cells: list[str]) -> bool:
    sizes = [cell for cell in cut_comment(cells) if cell]
    return len(sizes) == 3 and all(map(is_number, sizes))


def _tables(text: str, separator: str) -> tuple[list[_Table], list[str]]:
    """With the titles: the lines of text above, between and below the rows."""
    rows = list(rows_of(text, separator))
    headers = {line: names for line, cells in rows if (names := _header_in(cells, separator))}
    tables: list[_Table] = []
    titles = []
    for line, cells in rows:
        words = [cell for cell in cells if cell]
        with prefixed_errors(f"line {line}: "):
            if names := headers.get(line):
                tables.append(_Table(line, names, list(map(meaning_of, names))))
            elif _is_comment(cells, tables[-1] if tables else None):
                continue
            elif not tables and _are_sizes(cells):
                letters = iter("mnk")
                names = [next(letters) if cell else "" for cell in cut_comment(cells)]
                tables.append(_Table(line, names, [name or None for name in names]))
                tables[-1].rows.append((line, cut_comment(cells)))
            elif _is_title(words, separator) or (headers and not tables and sum(map(is_number, words)) < 3):
                titles.append(" ".join(words))
            elif tables:
                tables[-1].rows.append((line, _checked_row(cells, tables[-1])))
            else:
                raise InputError("it must be a header that names m, n and k, or three sizes")
    return tables, titles


def _header_in(cells: list[str], separator: str) -> list[str] | None:
    """Between spaces, a leading # is no column, and `# m n k of a model` is only a comment."""
    if separator == " " and cells[0].startswith("#"):
        names = " ".join(cells).lstrip("# ").split()
        is_header = len(names) == 3 or all(len(name) > 1 and meaning_of(name) for name in names[3:])
        return _header(names) if is_header else None
    return _header(cells)


def _is_comment(cells: list[str], table: _Table | None) -> bool:
    """Not a row whose label, such as #1, starts with a #."""
    columns = zip(table.meanings if table else (), cells, strict=False)
    sizes = [cell for meaning, cell in columns if meaning in ("m", "n", "k")]
    has_sizes = len(sizes) == 3 and all(map(is_number, sizes))
    return cells[0].startswith("#") and starts_comment(cells[0]) and not has_sizes


def _is_title(words: list[str], separator: str) -> bool:
    """Text in a single cell. Between spaces a title has many, and three could be the names of the sizes."""
    if separator == " ":
        return len(words) != 3 and not any(map(is_number, words))
    has_sizes = re.search(r"[0-9][ x*,;\t]+[0-9]+[ x*,;\t]+[0-9]", words[0])
    return len(words) == 1 and words[0][0].isalpha() and not has_sizes


def _checked_row(cells: list[str], table: _Table) -> list[str]:
    last = max(index for index, meaning in enumerate(table.meanings) if meaning)
    row = cut_comment(cells, is_label=lambda index: index < last and not table.meanings[index])
    sizes_end = 1 + max(map(table.meanings.index, "mnk"))
    if not sizes_end <= len(row) <= len(table.names):
        advice = "; a number such as 1,024 needs quotes" if len(row) > len(table.names) else ""
        raise InputError(f"it has {len(row)} values, and line {table.line} has {len(table.names)}{advice}")
    if any(cell.lower() in ("total", "totals", "grand total") for cell in row):
        raise InputError("it is a total, not a shape; remove it")
    return row


def _settle_columns(table: _Table) -> list[str]:
    """Corrects the meanings that depend on a column's values, and returns the columns that have none."""
    ignored = []
    values: list[list[str]] = [[] for _ in table.names]
    for _, row in table.rows:
        for index, cell in enumerate(row):
            values[index] += [cell] if cell else []
    for index, (name, cells) in enumerate(zip(table.names, values, strict=True)):
        meaning = table.meanings[index] = _settled(table.meanings[index], name, cells)
        if meaning in ("m", "n", "k", "batch", "groups") and has_multiplier(name):
            raise InputError(
                f"its column {name!r} has a multiplier; write the numbers in full, and remove it"
            )
        if meaning and meaning in table.meanings[:index]:
            first = table.names[table.meanings.index(meaning)]
            if cells == values[table.meanings.index(meaning)]:
                continue
            raise InputError(f"its columns {first!r} and {name!r} give the same thing; remove one")
        if cells and not meaning:
            ignored.append(repr(name) if name else f"number {index + 1}")
            if may_change_product(name, set(cells)):
                raise InputError(
                    f"its column {ignored[-1]} may change the product, and is not one that can be honoured; "
                    "remove it, or name it as dtype, layout, trans_a, trans_b or batch"
                )
    return ignored


def _settled(meaning: str | None, name: str, cells: list[str]) -> str | None:
    if not cells and meaning not in ("m", "n", "k"):
        return None
    if meaning == "operand_b" and all(map(is_number, cells)):
        return "batch"
    if meaning == "layout" and all(map(is_transpose_pair, cells)):
        return "transposes"
    # These are also words for a layer's kind or number, a section of the list, a place in it and a width.
    if name.lower() == "type" and not are_dtypes(cells) and not set(map(str.lower, cells)) <= set("hsdcz"):
        return None
    if name.lower() == "l" and ("0" in cells or not any(map(is_number, cells))):
        return None
    if name.lower() == "group" and not any(map(is_number, cells)):
        return None
    if name.lower() in ("order", "d") and all(map(is_number, cells)):
        return None
    return meaning


def _notes(ignored: list[str], titles: list[str], shapes: list[Shape]) -> list[str]:
    notes = []
    if ignored:
        notes.append(f"these columns are taken for labels, and ignored: {', '.join(dict.fromkeys(ignored))}")
    if titles:
        more = len(titles) - _MAX_TITLES_QUOTED
        quoted = ", ".join(repr(title[:100]) for title in titles[:_MAX_TITLES_QUOTED])
        rest = f" and {more:,} more" if more > 0 else ""
        notes.append(f"these lines are taken for titles, and ignored: {quoted}{rest}")
    for column in dict.fromkeys(shape.cells["batch"].column for shape in shapes if "batch" in shape.cells):
        notes.append(f"the column {column!r} is taken for a batch: that many products of the row's sizes")
    if any(shape.has_transposes and not {"layout", "layout_c"} & set(shape.cells) for shape in shapes):
        notes.append(
            "N means the layout of C, which is by rows unless --C says otherwise, and T the opposite; "
            "for a list from BLAS, add a column `order` that says `column`"
        )
    return notes
