"""From a file and its configuration to its grid of variants, and the rows of the grid to try."""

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
from tilewright.variants.planning.diagrams import Diagram, DiagramManager
from tilewright.variants.planning.discovery import RESERVED, MacroSurvey, MacroUses, found_axes
from tilewright.variants.preprocessor.environment import IncludeEnvironment
from tilewright.variants.preprocessor.expressions import S, TooComplex
from tilewright.variants.preprocessor.source import Branch, Conditional, branches
from tilewright.variants.preprocessor.tokens import NAME, as_source, as_typed, tokenize
from tilewright.variants.preprocessor.walk import Walk
from tilewright.variants.records import Coverage

MAX_LISTED = 1 << 17
MAX_PAIRS = 20_000
MAX_ROUNDS = 200
_TOO_COMPLEX = TooComplex, RecursionError


@dataclass(frozen=True)
class Rule:
    """Forbids the variants that meet all of `these` conditions and do not meet `unless`."""

    these: tuple[str, ...]
    unless: str = "0"

    @property
    def names(self) -> set[str]:
        """The macros that it mentions, except those reserved for compilers."""
        tokens = (token for condition in (*self.these, self.unless) for token in tokenize(condition))
        return {name for name in filter(NAME.fullmatch, tokens) if not RESERVED.fullmatch(name)} - {"defined"}


@dataclass(frozen=True)
class _Reach(Generic[S]):
    walk: MacroSurvey[S]
    allowed: S
    """The variants that the rules allow."""

    @property
    def accepted(self) -> S:
        return self.allowed & ~self.walk.rejected


class VariantPlan:
    def __init__(
        self,
        path: str,
        environment: IncludeEnvironment,
        configured: Grid,
        rules: tuple[Rule, ...],
        vary: bool,
        has_unseen_files: bool = False,
    ) -> None:
        """A macro that is configured and never used is not varied, unless the file `has_unseen_files`."""
        self._has_unseen_files = has_unseen_files
        self.path, self.environment, self._rules = path, environment, rules
        self._configured = self.grid = configured
        names = {name_of(head) for head, _ in configured.fixed}.union(
            *(axis.macros for axis in configured.axes)
        )
        self._configured_names = set(map(as_source, names))
        self._expression_names = {
            as_source(name_of(axis.name)) for axis in configured.axes if axis.kind == "expressions"
        }
        self._uses = MacroUses()
        self._extra: dict[str, set[int]] = {}
        self._is_too_complex = False
        if vary:
            self._discover()

    def _reach(self, grid: Grid, universe: S, having: Callable[[int, int], S], uses: MacroUses) -> _Reach[S]:
        table = grid.table(universe, having)
        walk = MacroSurvey(
            self.environment, table, universe, self._configured_names, self._expression_names, uses
        )
        walk.file(self.environment.source(self.path), universe)
        rule_walk, allowed = (
            Walk(self.environment, with_profiles(table, grid, universe, having), universe),
            universe,
        )
        # A rule that names a macro which this file does not have is meant for other files.
        for rule in (rule for rule in self._rules if rule.names <= rule_walk.given.keys()):
            barred = universe & ~rule_walk.satisfying(rule.unless)
            for condition in rule.these:
                barred &= rule_walk.satisfying(condition)
            allowed &= ~barred
        return _Reach(walk, allowed)

    def _exactly(self, grid: Grid, uses: MacroUses | None = None) -> _Reach[Diagram]:
        manager = DiagramManager(grid.sizes)
        return self._reach(grid, manager.universe, manager.having, uses or MacroUses())

    def _among(self, rows: Rows, uses: MacroUses | None = None) -> _Reach[int]:
        universe = (1 << len(rows)) - 1
        return self._reach(
            self.grid, universe, lambda axis, choice: to_bits(rows[:, axis] == choice), uses or MacroUses()
        )

    def _survey(self) -> MacroSurvey[Any]:
        if not self._is_too_complex:
            with suppress(*_TOO_COMPLEX):
                return self._exactly(self.grid, self._uses).walk
        self._is_too_complex = True
        return self._among(sampling.at_random(self.grid.sizes), self._uses).walk

    def _discover(self) -> None:
        """Alternates between surveying the grid and adding the macros and values found, to a fixed point."""
        for _ in range(MAX_ROUNDS):
            walk, known = self._survey(), self.grid
            self.grid = self._grid(walk, probing=True)
            if self.grid == known and not self._add_values(walk):
                break
        else:
            self._is_too_complex = True
        self.grid = self._grid(walk, probing=False)

    def _grid(self, walk: MacroSurvey[Any], probing: bool) -> Grid:
        used = set().union(*(source.words for source in walk.sources.values()))
        used.update(
            *(header.words for spelled in walk.headers if (header := self.environment.system_header(spelled)))
        )
        used.update(*(macro.body or () for states in walk.given.values() for macro in states))
        used.update(*(rule.names for rule in self._rules))

        def matters(axis: Axis) -> bool:
            # Token pasting can form any name, so then every macro might be used.
            could_be_used = "##" in used or bool(walk.unsure) or self._has_unseen_files
            return could_be_used or any(as_source(name) in used for name in axis.macros)

        configured = tuple(filter(matters, self._configured.axes))
        return Grid(self._configured.fixed, configured + found_axes(self._uses, walk, self._extra, probing))

    def _add_values(self, walk: MacroSurvey[Any]) -> bool:
        """Adds values for branches that no single comparison leads to, such as a last `#else`.

        A chain with no `#else` is taken to have an empty one.
        """
        grid, tests = self._grid(walk, probing=False), self._uses.tests
        numeric = {as_typed(name) for test in tests for name in values.names_in(test)}
        if self._is_too_complex or not (axes := [axis for axis in grid.axes if axis.name in numeric]):
            return False
        with suppress(*_TOO_COMPLEX):
            if not (missing := self._missing(self._exactly(grid))):
                return False
            known = {as_source(axis.name): [int(label) for label in axis.labels if label] for axis in axes}
            more = {axis.name: values.others(as_source(axis.name), tests, known) for axis in axes}
            with suppress(*_TOO_COMPLEX):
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
        """Tries the values in `more`, and keeps the fewest that reach each missing branch."""

        def wider(axis: Axis) -> Axis:
            return replace(
                axis, labels=tuple(dict.fromkeys([*axis.labels, *map(str, more.get(axis.name, ()))]))
            )

        wide = replace(grid, axes=tuple(map(wider, grid.axes)))
        reach, sizes, added = self._exactly(wide), grid.sizes, False
        ways = reach.walk.ways
        for way in missing:
            if way in ways and (wanted := ways[way] & reach.accepted):

                def cost(index: int, choice: int) -> float:
                    axis = wide.axes[index]
                    is_old = choice < sizes[index] or int(str(axis.labels[choice])) in self._extra.get(
                        as_source(axis.name), ()
                    )
                    return 0 if is_old else 1000 + choice

                choices = zip(wide.axes, sizes, wanted.cheapest(cost), strict=True)
                new = {
                    axis.name: int(str(axis.labels[choice]))
                    for axis, size, choice in choices
                    if choice >= size
                }
                # Falling through `N == 0` and `N > 0` takes a negative value, which is not a forgotten case.
                if isinstance(way, Branch) or min(new.values(), default=0) >= 0:
                    for name, value in new.items():
                        self._extra.setdefault(as_source(name), set()).add(value)
                        added = True
        return added

    @cached_property
    def _whole(self) -> _Reach[Diagram] | None:
        with suppress(*_TOO_COMPLEX):
            return None if self._is_too_complex else self._exactly(self.grid)
        return None

    @property
    def rule_macros(self) -> dict[str, bool]:
        """For each name in a rule, whether the file varies or fixes it."""
        profiles = (str(label) for axis in self._configured.axes if axis.profiles for label in axis.labels)
        known = self._configured_names | set(
            map(as_source, (*profiles, *(axis.name for axis in self.grid.axes)))
        )
        return {as_typed(name): name in known for rule in self._rules for name in sorted(rule.names)}

    def permitted(self, rows: Rows) -> Rows:
        """The rows that the rules allow."""
        return rows[from_bits(self._among(rows).allowed, len(rows))] if self._rules and len(rows) else rows

    def selections(self) -> Iterator[tuple[Coverage, Rows]]:
        """Ever smaller sets of rows, each with the name of what it covers."""
        lists = [index for index, axis in enumerate(self.grid.axes) if axis.kind == "expressions"]
        with suppress(*_TOO_COMPLEX):
            if reach := self._whole:
                manager, crossed = reach.allowed.manager, reach.allowed
                for index in lists:
                    crossed &= manager.having(index, 0)
                others = rows_of(
                    [row for index in lists for row in self._once_each(reach, index)],
                    len(self.grid.axes),
                )
                if crossed.count() <= MAX_LISTED:
                    yield "exhaustive", np.vstack([self.grid.simplest_first(crossed.rows()), others])
                sizes = [size for index, size in enumerate(self.grid.sizes) if index not in lists]
                if prod(sorted(sizes)[-2:]) > MAX_PAIRS:
                    raise FileError(
                        f"two of its macros have more than {MAX_PAIRS:,} pairs of values; list fewer values"
                    )
                accepted = crossed & reach.accepted
                covering = sampling.covering(accepted or crossed, list(reach.walk.ways.values()))
                yield "pairs", np.vstack([self.grid.simplest_first(covering), others])
                return
        yield "random", self.grid.simplest_first(self.permitted(sampling.at_random(self.grid.sizes)))

    def _once_each(self, reach: _Reach[Diagram], index: int) -> Iterator[list[int]]:
        """For each of an axis's expressions but the first, one simple variant that uses it the most."""
        axis, manager = self.grid.axes[index], reach.allowed.manager
        for choice in range(1, len(axis.labels)):
            fitting = reach.allowed & manager.having(index, choice)
            for preferred in (
                ~reach.walk.rejected,
                *reach.walk.mentions.get(as_source(name_of(axis.name)), ()),
            ):
                fitting = fitting & preferred or fitting
            if fitting:
                yield fitting.cheapest(lambda _, choice: bool(choice))
