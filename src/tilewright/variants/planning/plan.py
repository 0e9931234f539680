"""From a file and its configuration to its grid of variants, and the rows of the grid to try."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from tilewright.core.errors import FileError
from tilewright.variants.paths import tidy
from tilewright.variants.planning import sampling
from tilewright.variants.planning.axes import Axis, Grid, Rows, from_bits, name_of, rows_of
from tilewright.variants.planning.diagrams import Diagram
from tilewright.variants.planning.discovery import MacroScope, MacroSurvey, MacroUses, found_axes
from tilewright.variants.planning.holes import Holes
from tilewright.variants.planning.reach import TOO_COMPLEX, Reach, Rule, Surveyor
from tilewright.variants.planning.solving import ValueSolver
from tilewright.variants.preprocessor.environment import IncludeEnvironment
from tilewright.variants.preprocessor.source import Branch, Directive, Source, descend, enclosing
from tilewright.variants.preprocessor.tokens import as_source, as_typed, could_be_pasted
from tilewright.variants.records import Coverage, Reason

MAX_LISTED = 1 << 17
MAX_PAIRS = 20_000
MAX_ROUNDS = 200
MAX_TRIAL_ROWS = 12

Choice = tuple[int, int]
"""The index of an axis, and of one of its values."""


class VariantPlan:
    def __init__(
        self,
        path: str,
        environment: IncludeEnvironment,
        configured: Grid,
        rules: tuple[Rule, ...],
        vary: bool,
        has_unseen_files: bool = False,
        imitates: Callable[[str, bool], bool] = lambda name, is_defined: False,
    ) -> None:
        """A macro that is configured and never used is not varied, unless the file `has_unseen_files`.

        A reserved macro is varied if the compiler `imitates` it.
        """
        self._has_unseen_files, self._vary = has_unseen_files, vary
        self.path, self.environment, self._rules = path, environment, rules
        self._configured = self.grid = configured
        names = {name_of(head) for head, _ in configured.fixed}.union(
            *(axis.macros for axis in configured.axes)
        )
        self._configured_names = set(map(as_source, names))
        lists = {as_source(name_of(axis.name)) for axis in configured.axes if axis.kind == "expressions"}
        scope = MacroScope(self._configured_names, lists, imitates)
        self._surveyor, self._uses = Surveyor(path, environment, scope, rules), MacroUses()
        self._solver = ValueSolver(self._surveyor, self._uses)
        self._is_too_complex = False
        if vary:
            self._discover()
            while not self._is_too_complex and (useless := self._solver.forced_in_vain(self.grid)):
                scope.not_forced.update(useless)
                scope.forced.clear()
                self.grid, self._uses = configured, MacroUses()
                self._solver = ValueSolver(self._surveyor, self._uses)
                self._discover()

    def _survey(self) -> MacroSurvey[Any]:
        if not self._is_too_complex:
            with suppress(*TOO_COMPLEX):
                return self._surveyor.exactly(self.grid, self._uses).walk
        self._is_too_complex = True
        return self._surveyor.among(self.grid, sampling.at_random(self.grid.sizes), self._uses).walk

    def _discover(self) -> None:
        """Alternates between surveying the grid and adding the macros and values found, to a fixed point."""
        for _ in range(MAX_ROUNDS):
            walk, known = self._survey(), self.grid
            self.grid = self._grid(walk, probing=True)
            if self.grid == known:
                if self._is_too_complex or not self._solver.extend(self._grid(walk, probing=False)):
                    break
                self.grid = self._grid(walk, probing=True)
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
            names = set(map(as_source, axis.macros))
            if walk.unsure or self._has_unseen_files or not used.isdisjoint(names):
                return True
            return "##" in used and any(could_be_pasted(name, used) for name in names)

        configured = tuple(filter(matters, self._configured.axes))
        found = found_axes(self._uses, walk, self._solver.found, probing)
        return Grid(self._configured.fixed, configured + found)

    @cached_property
    def _whole(self) -> Reach[Diagram] | None:
        with suppress(*TOO_COMPLEX):
            return None if self._is_too_complex else self._surveyor.exactly(self.grid)
        return None

    @cached_property
    def _random_rows(self) -> Rows:
        return self.grid.simplest_first(self.permitted(sampling.at_random(self.grid.sizes)))

    @cached_property
    def _reach(self) -> Reach[Any]:
        return self._whole or self._surveyor.among(self.grid, self._random_rows)

    @property
    def sources(self) -> list[Source]:
        return list(self._reach.walk.sources.values())

    @cached_property
    def switches(self) -> frozenset[str]:
        """The macros that are only ever asked whether they are defined, so that any text would do."""
        defined = {name for source in self.sources for name, _ in source.definitions}
        flags = (
            as_source(axis.name)
            for axis in self.grid.axes
            if axis.kind == "found" and axis.labels == (None, "1")
        )
        return frozenset(flags).intersection(self._uses.tested) - defined

    @cached_property
    def settled_macros(self) -> frozenset[str]:
        """The macros that get their texts from the configuration, the sources, or the conditions on them."""
        defined = (name for source in self.sources for name, _ in source.definitions)
        varied = (as_source(name) for axis in self.grid.axes for name in axis.macros)
        return frozenset([*self._configured_names, *defined, *varied]) - self.switches

    def _choosy_branches(self, source: Source, line: int) -> Iterator[Branch]:
        """The branches around a line that some variant does not take."""
        accepted, reached = self._reach.accepted, self._reach.walk.reached
        around = enclosing(source.body, line)
        return (branch for branch in around if branch not in reached or accepted & ~reached[branch])

    def is_unconditional(self, path: str | None, line: int | None) -> bool:
        sources = (source for source in self.sources if tidy(source.path) == path)
        return not any(any(self._choosy_branches(source, line or 0)) for source in sources)

    @cached_property
    def half_flags(self) -> list[str] | None:
        """The switches under which the file enables half precision. None if it does not, or not so simply."""
        for source in self.sources:
            pragmas = (
                node for node in descend(source.body) if isinstance(node, Directive) and node.name == "pragma"
            )
            for pragma in (node for node in pragmas if {"cl_khr_fp16", "enable"} <= {*node.tokens}):
                flags = [branch.present_name for branch in self._choosy_branches(source, pragma.line)]
                if self.switches.issuperset(flags):
                    return list(filter(None, flags))
        return None

    def reasons(self, unreached: list[Branch]) -> list[Reason]:
        """Why no variant of the selection reaches each branch."""
        if not unreached or not self._vary:
            return ["configuration"] * len(unreached)
        holes, taken = Holes(self._surveyor, self.grid, self._uses, self._reach), self._reach.taken
        return ["unsolved" if branch in taken else holes.reason(branch) for branch in unreached]

    @cached_property
    def idle_values(self) -> list[Choice]:
        """The invented values that reach no branch of their own, such as 3 for a vector's width."""
        idle: list[Choice] = []
        with suppress(*TOO_COMPLEX):
            if reach := self._whole:
                rest = reach.accepted
                ways = [variants for way, variants in reach.taken.items() if isinstance(way, Branch)]
                for index, axis in enumerate(self.grid.axes):
                    for choice in reversed(range(len(axis.labels))):
                        if axis.labels[choice] in axis.invented:
                            without = rest & ~rest.manager.having(index, choice)
                            if without and all(variants & without for variants in dict.fromkeys(ways)):
                                rest = without
                                idle.append((index, choice))
        return idle

    def _without(self, variants: Diagram, choices: Iterable[Choice]) -> Diagram:
        for choice in choices:
            variants &= ~variants.manager.having(*choice)
        return variants

    def trial_rows(self, every_branch: bool) -> Rows:
        """The simplest variant, and perhaps a few more that take every branch. None has an idle value."""
        limit = MAX_TRIAL_ROWS if every_branch else 1
        with suppress(*TOO_COMPLEX):
            if (reach := self._whole) and (accepted := self._without(reach.accepted, self.idle_values)):
                return sampling.taking_every_branch(accepted, list(reach.walk.reached.values()), limit)
        return self._random_rows[:: len(self._random_rows) // limit + 1]

    def rows_with(self, value: Choice) -> Rows:
        """A few variants with one idle value and no other, which take all the branches that they can."""
        assert self._whole
        accepted = self._without(self._whole.accepted, {*self.idle_values} - {value})
        accepted &= accepted.manager.having(*value)
        if not accepted:
            return rows_of([], len(self.grid.axes))
        return sampling.taking_every_branch(accepted, list(self._whole.walk.ways.values()), 2)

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
        if not self._rules or not len(rows):
            return rows
        return rows[from_bits(self._surveyor.among(self.grid, rows).allowed, len(rows))]

    def selections(self, left_out: Iterable[Choice] = ()) -> Iterator[tuple[Coverage, Rows]]:
        """Ever smaller sets of rows without the values `left_out`, each with the name of what it covers."""
        lists = [index for index, axis in enumerate(self.grid.axes) if axis.kind == "expressions"]
        with suppress(*TOO_COMPLEX):
            if reach := self._whole:
                reach = Reach(reach.walk, self._without(reach.allowed, left_out))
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
        yield "random", self._random_rows

    def _once_each(self, reach: Reach[Diagram], index: int) -> Iterator[list[int]]:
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
