"""The grid of a file's variants: an axis for each thing that varies, and a row of choices for a variant."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tilewright.variants.preprocessor.expressions import S, gather
from tilewright.variants.preprocessor.macros import UNSET, Macro, parse_definition
from tilewright.variants.preprocessor.tokens import RESERVED, as_source, tokenize
from tilewright.variants.preprocessor.walk import define

Rows = NDArray[np.int32]
"""A row for each variant, holding the index of its choice on each axis."""
Numbers = NDArray[np.intp]
Setting = tuple[str, str | None]
"""A name, with its parameters if it has any, and its text. None leaves it undefined."""


def name_of(head: str) -> str:
    return head.partition("(")[0]


@cache
def macro_of(head: str, text: str | None) -> Macro | None:
    """None if the definition is malformed."""
    definition = parse_definition(tokenize(as_source(f"{head} {text or ''}")), "outside")
    return definition and (UNSET if text is None else definition[1])


@dataclass(frozen=True)
class Axis:
    name: str
    kind: Literal["found", "values", "expressions", "profile"]
    labels: tuple[str | None, ...]
    """A macro's values (None for unset), or the profiles' names. The first is the default choice."""
    profiles: tuple[tuple[Setting, ...], ...] = ()
    invented: frozenset[str | None] = frozenset()
    """The values that were found for it and that the source does not name."""

    def settings(self, choice: int) -> tuple[Setting, ...]:
        return self.profiles[choice] if self.profiles else ((self.name, self.labels[choice]),)

    @property
    def macros(self) -> set[str]:
        return {name_of(head) for choice in range(len(self.labels)) for head, _ in self.settings(choice)}


@dataclass(frozen=True)
class Grid:
    fixed: tuple[Setting, ...]
    axes: tuple[Axis, ...]

    @property
    def sizes(self) -> list[int]:
        return [len(axis.labels) for axis in self.axes]

    @property
    def combinations(self) -> int:
        """The number of variants before rules are applied."""
        crossed = prod(len(axis.labels) for axis in self.axes if axis.kind != "expressions")
        return crossed + sum(len(axis.labels) - 1 for axis in self.axes if axis.kind == "expressions")

    def widened(self, more: Mapping[str, Iterable[int]]) -> "Grid":
        """With further values after each macro's own. A macro that had no axis gets one at the end."""
        names = {axis.name for axis in self.axes}
        axes = *self.axes, *(Axis(name, "found", (None,)) for name in more if name not in names)
        labels = (dict.fromkeys([*axis.labels, *map(str, more.get(axis.name, ()))]) for axis in axes)
        return Grid(
            self.fixed, tuple(replace(a, labels=tuple(each)) for a, each in zip(axes, labels, strict=True))
        )

    def definitions(self, row: Iterable[int]) -> tuple[Setting, ...]:
        """The macros that one variant defines, and those of the compiler's own that it undefines."""
        chosen = (
            setting for axis, choice in zip(self.axes, row, strict=True) for setting in axis.settings(choice)
        )
        latest = {name_of(head): (head, text) for head, text in (*self.fixed, *chosen)}
        return tuple(
            (head, text) for head, text in latest.values() if text is not None or RESERVED.fullmatch(head)
        )

    def table(self, universe: S, having: Callable[[int, int], S]) -> dict[str, dict[Macro, S]]:
        """The macros before the file's first line. `having` gives the variants with a choice on an axis."""
        table: dict[str, dict[Macro, S]] = {}

        def put(head: str, text: str | None, variants: S) -> None:
            define(table, as_source(name_of(head)), macro_of(head, text) or UNSET, variants, universe)

        for head, text in self.fixed:
            put(head, text, universe)
        for index, axis in enumerate(self.axes):
            if not axis.profiles:
                # Every variant has one of its choices, so nothing earlier remains.
                choices = table[as_source(name_of(axis.name))] = {}
                for choice, text in enumerate(axis.labels):
                    gather(choices, macro_of(axis.name, text) or UNSET, having(index, choice))
                continue
            for choice in range(len(axis.labels)):
                for head, text in axis.settings(choice):
                    put(head, text, having(index, choice))
        return table

    def table_of(self, rows: Rows) -> dict[str, dict[Macro, int]]:
        return self.table((1 << len(rows)) - 1, lambda axis, choice: to_bits(rows[:, axis] == choice))

    def simplest_first(self, rows: Rows) -> Rows:
        """The rows, sorted by how many of their choices are not the default."""
        return rows[np.argsort(np.count_nonzero(rows, axis=1), kind="stable")]


def rows_of(choices: Sequence[Sequence[int]], width: int) -> Rows:
    return np.array(choices, np.int32).reshape(len(choices), width)


def classes(columns: Iterable[NDArray[np.integer | np.bool_]], count: int) -> tuple[Numbers, Numbers]:
    """Groups equal rows, given as columns. Returns the first row of each group, and each row's group."""
    code, size = np.zeros(count, np.int64), 1
    for column in columns:
        width = int(column.max(initial=0)) + 1
        if size * width >= 1 << 62:
            distinct, code = np.unique(code, return_inverse=True)
            size = len(distinct)
        code, size = code * width + column, size * width
    _, firsts, numbers = np.unique(code, return_index=True, return_inverse=True)
    return firsts, numbers


def to_bits(flags: NDArray[np.bool_]) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def from_bits(bits: int, count: int) -> NDArray[np.bool_]:
    packed = np.frombuffer(bits.to_bytes((count + 7) // 8, "little"), np.uint8)
    return np.unpackbits(packed, count=count, bitorder="little").view(np.bool_)


def with_profiles(
    table: Mapping[str, Mapping[Macro, S]], grid: Grid, universe: S, having: Callable[[int, int], S]
) -> dict[str, Mapping[Macro, S]]:
    """The macro table as rules see it: each profile's name is a flag, set in that profile's variants."""
    flags = {
        str(label): {
            macro_of("flag", "1") or UNSET: having(index, choice),
            UNSET: universe & ~having(index, choice),
        }
        for index, axis in enumerate(grid.axes)
        for choice, label in enumerate(axis.labels if axis.profiles else ())
    }
    return {**flags, **table}
