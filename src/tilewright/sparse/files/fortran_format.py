"""Fortran formats, such as (16I5), (1P,3D24.15) or (4(1X,E18.10)): where each number of a line lies."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core.errors import InputError, prefixed_errors
from tilewright.sparse.files.messages import shown

MAX_FORMATS_LENGTH = 1000
MAX_GROUP_DEPTH = 16
MAX_DESCRIPTORS = 30_000
MAX_WIDTH = 99
"""Of a field, and of the columns that are skipped for each field."""

_TOKEN = re.compile(
    r"(?P<scale>[-+]?\d{1,3})P|(?P<skip>\d*)X|(?P<group>\d*)\(|(?P<end>\))|,"
    r"|(?P<repeat>\d*)(?P<letter>I|E[SN]?|[DFG])(?P<width>[1-9]\d*)(?:\.(?P<decimals>\d\d?)(?:E\d)?)?",
    re.ASCII,
)


class Field(NamedTuple):
    start: int
    width: int
    decimals: int
    scale: int


Layout = tuple[Field, ...]
"""The fields of one line."""


@dataclass(frozen=True)
class Format:
    text: str
    first: Layout
    later: Layout
    """For each line after the first, Fortran goes back to the format's last outermost group, if any."""
    integer: bool
    """Whether every field is an I."""


class _Descriptor(NamedTuple):
    letter: str
    number: int
    """The width, or the scale factor of a P."""
    decimals: int = 0


def split_formats(line: str) -> Iterator[str]:
    """The outermost parentheses of a line."""
    if len(line.strip()) > MAX_FORMATS_LENGTH:
        raise InputError(f"its line of formats is longer than the limit of {MAX_FORMATS_LENGTH:,} characters")
    depth = start = 0
    for match in re.finditer("[()]", line):
        if match[0] == "(":
            start, depth = start if depth else match.start(), depth + 1
        elif depth and not (depth := depth - 1):
            yield line[start : match.end()]


def parse_format(text: str) -> Format:
    """`text` is one of `split_formats`."""
    with prefixed_errors(f"its format ({shown(text[1:-1])}) is unsupported: "):
        descriptors, restart = _expand("".join(text.upper().split())[1:-1])
        first, scale = _layout(descriptors, 0)
        later, _ = _layout(descriptors[restart:], scale)
    return Format(text, first, later, all(each.letter in "IXP" for each in descriptors))


def _expand(text: str) -> tuple[list[_Descriptor], int]:
    """The descriptors with every repeat written out, and the index at which later lines start."""
    descriptors: list[_Descriptor] = []
    open_groups: list[tuple[int, str]] = []
    restart = position = 0

    def repeat_from(start: int, times: str) -> None:
        count = int(times or 1)
        if not count or start + count * max(len(descriptors) - start, 1) > MAX_DESCRIPTORS:
            raise InputError(f"its repeat counts must give from 1 to {MAX_DESCRIPTORS:,} descriptors")
        descriptors[start:] *= count

    while position < len(text):
        if not (token := _TOKEN.match(text, position)):
            raise InputError(
                "it may have I, E, D, F and G fields, nX, nP and groups, as in (16I5) or (1P,4(1X,D18.10))"
            )
        position = token.end()
        if token["letter"]:
            decimals = 0 if token["letter"] == "I" else int(token["decimals"] or 0)
            descriptors.append(_Descriptor(token["letter"], int(token["width"]), decimals))
            repeat_from(len(descriptors) - 1, token["repeat"])
        elif token["scale"]:
            descriptors.append(_Descriptor("P", int(token["scale"])))
        elif token["skip"] is not None:
            descriptors.append(_Descriptor("X", int(token["skip"] or 1)))
        elif token["group"] is not None:
            open_groups.append((len(descriptors), token["group"]))
            if len(open_groups) > MAX_GROUP_DEPTH:
                raise InputError(f"its groups nest more than {MAX_GROUP_DEPTH} deep")
        elif token["end"]:
            # The last group to close is an outermost one.
            restart, times = open_groups.pop()
            repeat_from(restart, times)
    return descriptors, restart


def _layout(descriptors: list[_Descriptor], scale: int) -> tuple[Layout, int]:
    """With the scale factor that is in force at the end of the line."""
    fields, column = [], 0
    for letter, number, decimals in descriptors:
        if letter == "P":
            scale = number
            continue
        if letter != "X":
            fields.append(Field(column, number, decimals, 0 if letter == "I" else scale))
        column += number
    if not fields:
        raise InputError("it leaves a line with no field for a number")
    widths = [field.width for field in fields]
    if max(widths) > MAX_WIDTH or column - sum(widths) > MAX_WIDTH * len(fields):
        raise InputError(f"it may take up to {MAX_WIDTH} columns for a number, and skip as many")
    return tuple(fields), scale
