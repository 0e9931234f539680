"""A CSV file as spreadsheets save it and people type it: its separator, its rows and its numbers."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterator
from decimal import Decimal

from tilewright.core.errors import FileError, InputError
from tilewright.runtime.files import MAX_TEXT_LENGTH, reading

_SEPARATORS = "\t;|, "
_SEPARATOR_LINE = re.compile(r'\s*"?sep=(.)"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)
_SPREADSHEET_ERROR = re.compile(r"#([a-z/0]+[!?]|n/a|#+)", re.IGNORECASE)
_PLAIN = re.compile(r"\+?[0-9]{1,20}(\.[0-9]{0,20})?([eE]\+?[0-9]{1,2})?")
# A decimal mark other than the thousands separator may follow, with zeros.
_GROUPED = re.compile(r"\+?([1-9][0-9]{0,2}([,.'\u2019_\s])[0-9]{3}(?:\2[0-9]{3}){0,5})(?:(?!\2)[.,]0+)?")


def read_table(path: str | os.PathLike[str]) -> str:
    """Labels come in any encoding; a bad byte in a number is refused as any bad number is."""
    with reading(path) as file, io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace") as decoded:
        text = decoded.read(MAX_TEXT_LENGTH + 1)
    if "\0" in text:
        raise FileError(f"cannot read {path}: it is UTF-16 or a binary file; save it as CSV in UTF-8")
    if len(text) > MAX_TEXT_LENGTH:
        raise FileError(f"cannot read {path}: it is longer than {MAX_TEXT_LENGTH:,} characters")
    return text


def separator_of(text: str, starts_table: Callable[[list[str]], bool]) -> str:
    """The one that Excel's `sep=` line gives, or else the first that makes a line the start of the table."""
    if declared := _SEPARATOR_LINE.match(text):
        return declared[1]
    for line in text.splitlines():
        for separator in _SEPARATORS:
            if separator in line and len(line) <= csv.field_size_limit():
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                if starts_table(_trimmed(cells, separator)):
                    return separator
    return ","


def rows_of(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The line and the cells of each row that is not empty, less any empty cells at its end."""
    if declared := _SEPARATOR_LINE.match(text):
        text = "\n" * declared[0].count("\n") + text[declared.end() :]
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = _trimmed(row, separator)
            # A rule, such as ---+--- or Markdown's ```, is as good as empty.
            if "".join(cells).strip("-=+:`"):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: its quotes do not pair up ({error})") from error


def _trimmed(row: list[str], separator: str) -> list[str]:
    cells = [cell.strip() for cell in row if cell or separator != " "]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def starts_comment(cell: str) -> bool:
    """Not a formula that failed, such as #REF!."""
    return "#" in cell and not _SPREADSHEET_ERROR.fullmatch(cell)


def cut_comment(cells: list[str], is_label: Callable[[int], bool] = lambda index: False) -> list[str]:
    """Drops a # and all that follows it, unless it is in a label such as `layer #1`."""
    for index, cell in enumerate(cells):
        if starts_comment(cell) and not is_label(index):
            return _trimmed([*cells[:index], cell.partition("#")[0]], ",")
    return cells


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[0-9][0-9,.'\u2019_\s]*([eE][-+]?[0-9]+)?", cell))


def parse_count(cell: str, name: str, separator: str) -> int | str:
    """The whole number in a cell, or else its text. Refuses a number that can be read in two ways."""

    def ambiguous(why: str) -> InputError:
        return InputError(
            f"{name} must be a whole number, and {cell!r} is ambiguous: {why}; write it as plain digits"
        )

    if re.fullmatch(r"[0-9]{1,3}\.[0-9]{3}", cell):
        raise ambiguous("its point may mark thousands or decimals")
    if separator == ";" and re.fullmatch(r"[0-9]{1,3},000", cell):
        raise ambiguous("its comma may mark thousands or decimals")
    if separator == "," and re.fullmatch(r"0[0-9]{2}", cell):
        raise ambiguous("it may be the end of a number such as 1,024 that has no quotes")
    if re.fullmatch(r"[0-9][.,][0-9]{2}E\+(0[3-9]|[1-9][0-9])", cell):
        raise ambiguous("a spreadsheet may have rounded it")
    if grouped := _GROUPED.fullmatch(cell):
        return int(grouped[1].replace(grouped[2], ""))
    plain = cell.replace(",", ".")
    if _PLAIN.fullmatch(plain) and (number := Decimal(plain)) == int(number):
        return int(number)
    return cell
