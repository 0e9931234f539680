"""From a file and its configuration to its grid of variants, and the rows of it to try."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Generic

import numpy as np

from tilewright.core.errors import FileError
from tilewright.variants.planning import sampling, values
from tilewright.variants.planning.axes import (
    Axis,
    Grid,
    Rows,
    from_bits,
    name_of,
    rows_of,
    to_bits,
    with_profiles,
)
from tilewright.variants.planning.diagrams import Diagram, Universe
from tilewright.variants.planning.discovery import RESERVED, Survey, Uses, found_axes
from tilewright.variants.preprocessor.environment import Surroundings
from tilewright.variants.preprocessor.expressions import S, TooTangled
from tilewright.variants.preprocessor.source import Branch, Conditional, branches
from tilewright.variants.preprocessor.tokens import NAME, as_source, as_typed, tokenize
from tilewright.variants.preprocessor.walk import Walk
from tilewright.variants.records import Coverage

MAX_LISTED = 1 << 17
MAX_PAIRS = 20_000
MAX_ROUNDS = 200
_TANGLED = TooTangled, RecursionError


@dataclass(frozen=True)
class Rule:
    """No variant meets all of `these` conditions, unless it meets the other one."""

    these: tuple[str, ...]
    unless: str = "0"

    @property
    def names(self) -> set[str]:
        """Less the compilers' own."""
        tokens = (token for condition in (*self.these, self.unless) for token in tokenize(condition))
        return {name for name in filter(NAME.fullmatch, tokens) if not RESERVED.fullmatch(name)} - {"defined"}


@dataclass(frozen=True)
class _Reach(Generic[S]):
    walk: Survey[S]
    allowed: S
    """By the rules."""

    @property
    def accepted(self) -> S:
        return self.allowed & ~self.walk.rejected


class VariantPlan:
    def __init__(
        self,
        path: str,
        surroundings: Surroundings,
        configured: Grid,
        rules: tuple[Rule, ...],
        vary: bool,
        has_unseen_files: bool = False,
    ) -> None:
        """A macro that is configured and never used is not varied, unless the file `has_unseen_files`."""
        self._has_unseen_files = has_unseen_files
        self.path, self.surroundings, self._rules = path, surroundings, rules
        self._configured = self.grid = configured
        names = {name_of(head) for head, _ in configured.fixed}.union(
            *(axis.macros for axis in configured.axes)
        )
        self._settled = set(map(as_source, names))
        self._listed = {
            as_source(name_of(axis.name)) for axis in configured.axes if axis.kind == "expressions"
        }
        self._uses = Uses()
        self._extra: dict[str, set[int]] = {}
        self._is_tangled = False
        if vary:
            self._discover()

    def _reach(self, grid: Grid, everyone: S, having: Callable[[int, int], S], uses: Uses) -> _Reach[S]:
        table = grid.table(everyone, having)
        walk = Survey(self.surroundings, table, everyone, self._settled, self._listed, uses)
        walk.file(self.surroundings.source(self.path), everyone)
        judge, allowed = (
            Walk(self.surroundings, with_profiles(table, grid, everyone, having), everyone),
            everyone,
        )
        # A rule about a macro that the file does not have is for other files.
        for rule in (rule for rule in self._rules if rule.names <= judge.given.keys()):
            barred = everyone & ~judge.satisfying(rule.unless)
            for condition in rule.these:
                barred &= judge.satisfying(condition)
            allowed &= ~barred
        return _Reach(walk, allowed)

    def _exactly(self, grid: Grid, uses: Uses | None = None) -> _Reach[Diagram]:
        universe = Universe(grid.sizes)
        return self._reach(grid, universe.everyone, universe.having, uses or Uses())

    def _among(self, rows: Rows, uses: Uses | None = None) -> _Reach[int]:
        everyone = (1 << len(rows)) - 1
        return self._reach(
            self.grid, everyone, lambda axis, choice: to_bits(rows[:, axis] == choice), uses or Uses()
        )

    def _survey(self) -> Survey[Any]:
        if not self._is_tangled:
            with suppress(*_TANGLED):
                return self._exactly(self.grid, self._uses).walk
        self._is_tangled = True
        return self._among(sampling.at_random(self.grid.sizes), self._uses).walk

    def _discover(self) -> None:
        for _ in range(MAX_ROUNDS):
            walk, known = self._survey(), self.grid
            self.grid = self._grid(walk, probing=True)
            if self.grid == known and not self._add_values(walk):
                break
        else:
            self._is_tangled = True
        self.grid = self._grid(walk, probing=False)

    def _grid(self, walk: Survey[Any], probing: bool) -> Grid:
        used = set().union(*(source.words for source in walk.sources.values()))
        used.update(
            *(
                header.words
                for spelled in walk.headers
                if (header := self.surroundings.system_header(spelled))
            )
        )
        used.update(*(macro.body or () for states in walk.given.values() for macro in states))
        used.update(*(rule.names for rule in self._rules))

        def matters(axis: Axis) -> bool:
            # Pasting can make any name.
            could_be_used = "##" in used or bool(walk.unsure) or self._has_unseen_files
            return could_be_used or any(as_source(name) in used for name in axis.macros)

        configured = tuple(filter(matters, self._configured.axes))
        return Grid(self._configured.fixed, configured + found_axes(self._uses, walk, self._extra, probing))

    def _add_values(self, walk: Survey[Any]) -> bool:
        """For branches that need a value which no single comparison calls for, such as a last `#else`.

        A chain with no `#else` is taken to have an empty one.
        """
        grid, tests = self._grid(walk, probing=False), self._uses.tests
        numeric = {as_typed(name) for test in tests for name in values.names_in(test)}
        if self._is_tangled or not (axes := [axis for axis in grid.axes if axis.name in numeric]):
            return False
        with suppress(*_TANGLED):
            if not (missing := self._missing(self._exactly(grid))):
                return False
            known = {as_source(axis.name): [int(label) for label in axis.labels if label] for axis in axes}
            more = {axis.name: values.others(as_source(axis.name), tests, known) for axis in axes}
            with suppress(*_TANGLED):
                return self._widen(more, grid, missing)
            return any(self._widen({name: listed}, grid, missing) for name, listed in more.items())
        return False

    def _missing(self, reach: _Reach[Diagram]) -> list[Branch | Conditional]:
        everywhere = (branch for source in reach.walk.sources.values() for branch in branches(source.body))
        wanted: list[Branch | Conditional] = [branch for branch in everywhere if not branch.rejects]
        wanted += (each for each in reach.walk.numeric if each.branches[-1].directive.name != "else")
        accepted, ways = reach.accepted, reach.walk.ways
        return [way for way in wanted if not (way in ways and ways[way] & accepted)]

    def _widen(self, more: Mapping[str, list[int]], grid: Grid, missing: list[Branch | Conditional]) -> bool:
        """Tries them all, and keeps the fewest that reach each branch."""

        def wider(axis: Axis) -> Axis:
            return replace(
                axis, labels=tuple(dict.fromkeys([*axis.labels, *map(str, more.get(axis.name, ()))]))
            )

        wide = replace(grid, axes=tuple(map(wider, grid.axes)))
        reach, sizes, added = self._exactly(wide), grid.sizes, False
        ways = reach.walk.ways
        for way in missing:
            if way in ways and (wanted := ways[way] & reach.accepted):

                def cost(place: int, choice: int) -> float:
                    axis = wide.axes[place]
                    is_old = choice < sizes[place] or int(str(axis.labels[choice])) in self._extra.get(
                        as_source(axis.name), ()
                    )
                    return 0 if is_old else 1000 + choice

                choices = zip(wide.axes, sizes, wanted.cheapest(cost), strict=True)
                new = {
                    axis.name: int(str(axis.labels[choice]))
                    for axis, size, choice in choices
                    if choice >= size
                }
                # After `N == 0` and `N > 0`, no one has forgotten a case.
                if isinstance(way, Branch) or min(new.values(), default=0) >= 0:
                    for name, value in new.items():
                        self._extra.setdefault(as_source(name), set()).add(value)
                        added = True
        return added

    @cached_property
    def _whole(self) -> _Reach[Diagram] | None:
        with suppress(*_TANGLED):
            return None if self._is_tangled else self._exactly(self.grid)
        return None

    @property
    def rule_macros(self) -> dict[str, bool]:
        """Whether the file has each name that a rule speaks of."""
        profiles = (str(label) for axis in self._configured.axes if axis.profiles for label in axis.labels)
        known = self._settled | set(map(as_source, (*profiles, *(axis.name for axis in self.grid.axes))))
        return {as_typed(name): name in known for rule in self._rules for name in sorted(rule.names)}

    def permitted(self, rows: Rows) -> Rows:
        """Those that the rules allow."""
        return rows[from_bits(self._among(rows).allowed, len(rows))] if self._rules and len(rows) else rows

    def selections(self) -> Iterator[tuple[Coverage, Rows]]:
        """Ever smaller sets of rows, each with the name of what it covers."""
        lists = [place for place, axis in enumerate(self.grid.axes) if axis.kind == "expressions"]
        with suppress(*_TANGLED):
            if reach := self._whole:
                universe, crossed = reach.allowed.universe, reach.allowed
                for place in lists:
                    crossed &= universe.having(place, 0)
                others = rows_of(
                    [row for place in lists for row in self._once_each(reach, place, lists)],
                    len(self.grid.axes),
                )
                if crossed.count() <= MAX_LISTED:
                    yield "exhaustive", np.vstack([self.grid.plainest(crossed.rows()), others])
                if (
                    prod(
                        sorted(size for place, size in enumerate(self.grid.sizes) if place not in lists)[-2:]
                    )
                    > MAX_PAIRS
                ):
                    raise FileError(
                        f"two of its macros have more than {MAX_PAIRS:,} pairs of values; list fewer values"
                    )
                accepted = crossed & reach.accepted
                covering = sampling.covering(accepted or crossed, list(reach.walk.ways.values()))
                yield "pairs", np.vstack([self.grid.plainest(covering), others])
                return
        yield "random", self.grid.plainest(self.permitted(sampling.at_random(self.grid.sizes)))

    def _once_each(self, reach: _Reach[Diagram], place: int, lists: list[int]) -> Iterator[list[int]]:
        """For each later expression, the plainest of the variants that use it most."""
        axis, universe = self.grid.axes[place], reach.allowed.universe
        for choice in range(1, len(axis.labels)):
            fitting = reach.allowed & universe.having(place, choice)
            for wish in ~reach.walk.rejected, *reach.walk.mentions.get(as_source(name_of(axis.name)), ()):
                fitting = fitting & wish or fitting
            if fitting:
                yield fitting.cheapest(lambda _, choice: bool(choice))
