"""Edge lists, as SNAP and spreadsheets save them: a source, a target and perhaps a weight on each line."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.core.units import counted
from tilewright.runtime.host import require_memory
from tilewright.sparse.files.entries import assemble, check_header
from tilewright.sparse.files.lines import Lines, Skipped
from tilewright.sparse.files.market import is_banner
from tilewright.sparse.problem import MAX_SIZE

ENDINGS = ".txt", ".csv", ".tsv", ".edges", ".edgelist", ".el"
_MAX_TITLES = 5
_BATCH_LINES, _BATCH_CHARACTERS = 1 << 16, 1 << 22
# A spreadsheet's error, such as #N/A, starts none.
_COMMENT = re.compile(r"\s*(%|#(?!N/A|NAME\?|[A-Z/0]+!))")
_LATE_COMMENT = re.compile(r"\s#\s.*", re.DOTALL)
_QUOTED = re.compile(r'"[^"]*"')
_NUMBER = re.compile(r"\s*[-+.]?\d[-+.,\deE]*\s*")
_THOUSANDS = re.compile(r"(?<![\d.])[1-9]\d{0,2}\.\d{3}(?!\d)")
_NAMES = "(source|src|from)(node)?(id)?", "(target|dst|to)(node)?(id)?", "weights?|values?"
_NO_WEIGHT = "id|edgeid|index|time|timestamp|date|type|label|name"


class _Layout(NamedTuple):
    separator: str
    width: int
    columns: tuple[int, ...]
    """Where the source, the target and any weight are."""

    def cells(self, line: str) -> list[str]:
        if '"' not in line:
            return line.split(None if self.separator == " " else self.separator)
        try:
            return next(csv.reader([line.strip(" ")], delimiter=self.separator, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"a line with quotes cannot be read: {error}") from error


def read_edges(whole: Lines, skipped: Skipped, base: int | None) -> "sp.csr_array[Any]":
    """A square matrix, with an entry (source, target) for each line."""
    comments: list[str] = []
    layout, lines = _after_titles(_content(whole, skipped, comments), comments)
    tables: list[Array] = []
    for batch in _batches(lines):
        tables.append(_table(batch, layout))
        require_memory(tables[-1].nbytes * len(tables), "its edges")
    table = np.concatenate(tables)
    lowest, highest = int(table[:, :2].min()), int(table[:, :2].max())
    if base is None and lowest:
        raise InputError(
            "it has no node 0, so its nodes may be numbered from 0 or from 1; "
            "use tw.sparse.read(path, base=) or spmv --base"
        )
    if lowest < (base := base or 0):
        raise InputError("it has a node 0, and base=1 numbers the nodes from 1")
    check_header(shape := (highest + 1 - base,) * 2, len(table))
    sources, targets = ((table[:, end] - base).astype(np.int32) for end in (0, 1))
    weights = table[:, 2].copy() if len(layout.columns) == 3 else np.ones(len(table))
    return assemble(sources, targets, weights, shape, "general")


def _content(lines: Lines, skipped: Skipped, comments: list[str]) -> Lines:
    """Without the separators of empty cells at a line's end. The latest comment goes in `comments`."""
    for number, line in lines:
        if "%" in line and is_banner(line):
            raise InputError(f"line {number:,} is Matrix Market's banner, which must be the first")
        bare = (_LATE_COMMENT.sub("", line) if "#" in line and '"' not in line else line).rstrip(",; \t\r\n")
        if bare and not _COMMENT.match(bare):
            yield number, bare
        else:
            comments[:] = [bare.lstrip("#% ")] if bare else comments
            skipped.add(1, len(line), number)


def _after_titles(lines: Lines, comments: list[str]) -> tuple[_Layout, Lines]:
    """The edges start at the first line that has two numbers."""
    titles: list[tuple[int, str]] = []
    for number, line in islice(lines, _MAX_TITLES + 1):
        layout = _Layout(next((each for each in ";\t," if each in _QUOTED.sub("", line)), " "), 0, ())
        cells = layout.cells(line)
        if _NUMBER.fullmatch(cells[0]) or (layout.separator != " " and _count_numbers(cells) > 1):
            rows = [layout.cells(title) for _, title in titles]
            # One that has a number in each column but the first is a damaged edge.
            if rows and len(rows[-1]) == len(cells) > 1 and _count_numbers(rows[-1]) == len(cells) - 1:
                raise _bad_line(*titles[-1], len(cells) > 2)
            rows += [row for row in map(layout.cells, comments) if len(row) == len(cells)]
            return _with_columns(layout, number, len(cells), rows), chain([(number, line)], lines)
        titles.append((number, line))
    raise InputError(
        "it is neither Matrix Market, which starts with %%MatrixMarket, nor a list of edges between numbered "
        "nodes"
    )


def _count_numbers(cells: list[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(each)) for each in cells)


def _with_columns(layout: _Layout, number: int, width: int, titles: list[list[str]]) -> _Layout:
    """By a header's names if it has those of both ends, and else in order."""
    for title in titles:
        names = [re.sub(r"[\s_]", "", each.lower()) for each in title]
        source, target, weight = (
            [at for at, name in enumerate(names) if re.fullmatch(known, name)] for known in _NAMES
        )
        if len(source) == len(target) == 1:
            if len(names) < width:
                raise InputError(
                    f"its header names {len(names)} columns, and line {number:,} has {width}; name them all"
                )
            if (source, target, len(names)) == ([0], [1], 3) and not re.fullmatch(_NO_WEIGHT, names[2]):
                weight = [2]
            return _Layout(layout.separator, len(names), (*source, *target, *weight[:1]))
        if len(names) == width > 2 and names[0] in ("", "id", "index"):
            raise InputError(
                "its first column may only number the lines; remove it, or name the source and the target"
            )
    if width not in (2, 3):
        raise InputError(
            f"line {number:,} has {counted(width, 'column')}, and an edge has two nodes and at most a "
            "weight; a header that names the source, the target and any weight picks them among more"
        )
    return _Layout(layout.separator, width, tuple(range(width)))


def _batches(lines: Lines) -> Iterator[list[tuple[int, str]]]:
    batch, size = [], 0
    for each in lines:
        batch.append(each)
        size += len(each[1])
        if len(batch) == _BATCH_LINES or size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _table(batch: list[tuple[int, str]], layout: _Layout) -> Array:
    """A batch that fails is halved until the line is found."""
    lines, separator = [line for _, line in batch], layout.separator
    if separator == ";":
        # With semicolons, spreadsheets write a decimal comma, and may put a point after thousands.
        has_commas = any("," in line for line in lines)
        for number, line in batch:
            if found := _THOUSANDS.search(line if has_commas else ";".join(line.split(";")[:2])):
                raise InputError(
                    f"line {number:,} has {found[0]}, which may be thousands; save it with no groups"
                )
        lines = [line.replace(",", ".") for line in lines]
    delimiter, is_plain = (
        None if separator == " " else separator,
        layout.columns == tuple(range(layout.width)),
    )
    with suppress(ValueError):
        table = np.loadtxt(
            lines,
            float,
            None,
            delimiter,
            usecols=None if is_plain else layout.columns,
            ndmin=2,
            quotechar='"',
        )
        ends = table[:, :2]
        fits = (
            table.shape[1] == layout.width
            if is_plain
            else max(len(layout.cells(each)) for each in lines) <= layout.width
        )
        # An open quote would take in the next lines.
        if (
            fits
            and len(table) == len(lines)
            and np.all((ends >= 0) & (ends <= MAX_SIZE) & (ends == np.floor(ends)))
        ):
            return table
    if len(batch) > 1:
        for half in batch[: len(batch) // 2], batch[len(batch) // 2 :]:
            _table(half, layout)
    raise _bad_line(*batch[0], len(layout.columns) == 3)


def _bad_line(number: int, line: str, has_weight: bool) -> InputError:
    return InputError(
        f"line {number:,} is {line!r:.60}; like the others it must have two whole numbers from 0 to "
        f"{MAX_SIZE:,} and {'a' if has_weight else 'no'} weight"
    )
