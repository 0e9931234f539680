"""Lines of a text file: bounded in length and in number."""

from collections.abc import Iterator
from functools import partial
from typing import IO

from tilewright.core.errors import InputError

MAX_LINE = 1 << 20
MAX_SKIPPED_LINES = 2_000_000
MAX_SKIPPED_CHARACTERS = 128 << 20
MAX_SKIPPED_PER_DATA_LINE = 4
"""Each line of numbers raises the limits by this many lines of 256 characters."""
_TOO_LONG = f"it has a line of more than {MAX_LINE:,} characters"
Lines = Iterator[tuple[int, str]]


class Skipped:
    """Counts the lines that hold no part of the matrix, so that they cannot go on for ever."""

    def __init__(self) -> None:
        self._lines = self._characters = 0

    def add(self, lines: int, characters: int, last_line: int) -> None:
        self._lines += lines
        self._characters += characters
        earned = MAX_SKIPPED_PER_DATA_LINE * (last_line - self._lines)
        if (
            self._lines > MAX_SKIPPED_LINES + earned
            or self._characters > MAX_SKIPPED_CHARACTERS + 256 * earned
        ):
            raise InputError(
                f"by line {last_line:,}, its blank lines, comments and right-hand sides pass the limit of "
                f"{MAX_SKIPPED_LINES:,} lines or {MAX_SKIPPED_CHARACTERS >> 20} MiB; remove them"
            )


def read_line(text: IO[str]) -> str:
    line = text.readline(MAX_LINE)
    if len(line) == MAX_LINE:
        raise InputError(_TOO_LONG)
    return line


def numbered_lines(text: IO[str], skipped: Skipped) -> Lines:
    """The lines that are not blank. It reads no further than the line it last gave."""
    for number, line in enumerate(iter(partial(text.readline, MAX_LINE), ""), 1):
        if len(line) == MAX_LINE:
            raise InputError(_TOO_LONG)
        if line.isspace():
            skipped.add(1, len(line), number)
        else:
            yield number, line
