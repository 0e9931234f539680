"""Lines of a text file: bounded in length, numbered, and quoted in errors."""

from collections.abc import Iterator
from typing import IO

from tilewright.errors import InputError

MAX_LINE = 1 << 20
Lines = Iterator[tuple[int, str]]


def read_line(text: IO[str]) -> str:
    line = text.readline(MAX_LINE)
    if len(line) == MAX_LINE:
        raise InputError(f"it has a line of more than {MAX_LINE:,} characters")
    return line


def numbered_lines(text: IO[str]) -> Lines:
    """The lines that are not blank. It reads no further than the line it last gave."""
    return (pair for pair in enumerate(iter(lambda: read_line(text), ""), 1) if not pair[1].isspace())


def shown(line: str) -> str:
    return repr(line.strip()[:60])
