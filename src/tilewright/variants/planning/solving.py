"""Finds values for the branches that the values of single comparisons do not reach."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from tilewright.variants.planning import sampling, values
from tilewright.variants.planning.axes import Grid, from_bits
from tilewright.variants.planning.diagrams import Diagram
from tilewright.variants.planning.discovery import MacroUses
from tilewright.variants.planning.holes import Holes
from tilewright.variants.planning.reach import TOO_COMPLEX, Reach, Surveyor
from tilewright.variants.preprocessor.source import Branch, Conditional, branches
from tilewright.variants.preprocessor.tokens import as_source, as_typed

Way = Branch | Conditional
"""A branch, or the way past a chain of comparisons that has no `#else`."""
_MAX_SEARCHES = 32
_MAX_JOINT_VALUES = 4_000
_FEW_VALUES = 14


class ValueSolver:
    def __init__(self, surveyor: Surveyor, uses: MacroUses) -> None:
        self._surveyor, self._uses = surveyor, uses
        self.found: dict[str, set[int]] = {}
        """The values to add to each macro."""
        self._searched: set[Branch] = set()
        self._searches = 0
        self._forced_for: dict[str, list[Branch]] = {}

    def extend(self, grid: Grid) -> bool:
        """Whether it found a value or a macro with which the grid would reach more."""
        with suppress(*TOO_COMPLEX):
            reach = self._surveyor.exactly(grid)
            return (
                self._by_comparisons(grid, reach)
                or self._by_search(grid, reach)
                or self._by_force(grid, reach)
            )
        return False

    def _known(self, grid: Grid) -> dict[str, list[int]]:
        numeric = {as_typed(name) for test in self._uses.tests for name in values.names_in(test)}
        axes = (axis for axis in grid.axes if axis.name in numeric)
        return {as_source(axis.name): [int(label) for label in axis.labels if label] for axis in axes}

    def _by_comparisons(self, grid: Grid, reach: Reach[Diagram]) -> bool:
        """Tries new outcomes of each macro's own comparisons, which lead to a last `#else`, for one.

        A chain with no `#else` is taken to have an empty one.
        """
        everywhere = (branch for source in reach.walk.sources.values() for branch in branches(source.body))
        wanted: list[Way] = [branch for branch in everywhere if not branch.rejects]
        wanted += (each for each in reach.walk.numeric if each.branches[-1].directive.name != "else")
        taken, known = reach.taken, self._known(grid)
        if not known or not (missing := [way for way in wanted if way not in taken]):
            return False
        more = {as_typed(name): values.others(name, self._uses.tests, known) for name in known}
        with suppress(*TOO_COMPLEX):
            return self._widen(grid, more, missing)
        with suppress(*TOO_COMPLEX):
            return any(self._widen(grid, {name: listed}, missing) for name, listed in more.items())
        return False

    def _by_search(self, grid: Grid, reach: Reach[Diagram]) -> bool:
        """Tries many values at once of just the macros that a branch depends on."""
        holes, groups = Holes(self._surveyor, grid, self._uses, reach), dict[tuple[str, ...], list[Branch]]()
        for branch in reach.unreached:
            if branch not in self._searched and holes.may_be_reachable(branch):
                groups.setdefault(tuple(holes.numeric_macros(branch)), []).append(branch)
        for names, missing in groups.items():
            for more in self._pools(grid, names):
                if self._searches >= _MAX_SEARCHES:
                    return False
                self._searches += 1
                try:
                    is_found = self._widen(grid, more, missing)
                except TOO_COMPLEX:
                    is_found = self._sample(grid, more, missing)
                if is_found:
                    return True
            self._searched.update(missing)
        return False

    def _pools(self, grid: Grid, names: Sequence[str]) -> Iterator[dict[str, list[int]]]:
        """Values to try together: first a few of each macro, then as many as their number allows."""
        known = self._known(grid)
        for count in sorted(
            {_FEW_VALUES, max(_FEW_VALUES, round(_MAX_JOINT_VALUES ** (1 / max(len(names), 1.5))))}
        ):
            yield {as_typed(name): values.pool(name, self._uses.tests, known, count) for name in names}

    def _by_force(self, grid: Grid, reach: Reach[Diagram]) -> bool:
        """Varies a macro that the file sets itself, where a branch depends on it and is not reached."""
        holes, scope = Holes(self._surveyor, grid, self._uses, reach), self._surveyor.scope
        candidates = reach.walk.own - reach.walk.own_in_unreached - scope.forced - scope.not_forced
        for branch in reach.unreached if candidates else ():
            if branch.condition != ("0",):
                for name in holes.tokens(branch) & candidates:
                    self._forced_for.setdefault(name, []).append(branch)
        new = self._forced_for.keys() - scope.forced
        scope.forced.update(new)
        return bool(new)

    def forced_in_vain(self, grid: Grid) -> set[str]:
        """The forced macros that are now varied, although none of their branches is reached."""
        with suppress(*TOO_COMPLEX):
            if varied := self._forced_for.keys() & self._uses.names:
                taken = self._surveyor.exactly(grid).taken
                return {name for name in varied if taken.keys().isdisjoint(self._forced_for[name])}
        return set()

    def _widen(self, grid: Grid, more: Mapping[str, list[int]], missing: Iterable[Way]) -> bool:
        """Tries the values in `more`, and keeps the fewest that reach each missing way."""
        wide = grid.widened(more)
        sizes = [*grid.sizes, *[1] * (len(wide.axes) - len(grid.axes))]

        def cost(index: int, choice: int) -> float:
            axis = wide.axes[index]
            if choice < sizes[index] or int(str(axis.labels[choice])) in self.found.get(
                as_source(axis.name), ()
            ):
                return 0
            return 1000 + choice

        taken = self._surveyor.exactly(wide).taken
        kept = [self._keep(grid, wide, way, taken[way].cheapest(cost)) for way in missing if way in taken]
        return any(kept)

    def _sample(self, grid: Grid, more: Mapping[str, list[int]], missing: Iterable[Way]) -> bool:
        """As `_widen`, on random variants."""
        wide = grid.widened(more)
        rows = wide.simplest_first(sampling.at_random(wide.sizes, _MAX_JOINT_VALUES))
        taken = self._surveyor.among(wide, rows).taken
        firsts = {way: rows[from_bits(taken[way], len(rows))][0] for way in missing if way in taken}
        kept = [self._keep(grid, wide, way, row.tolist()) for way, row in firsts.items()]
        return any(kept)

    def _keep(self, grid: Grid, wide: Grid, way: Way, row: Sequence[int]) -> bool:
        """Adds the values of a row of the `wide` grid that `grid` lacks."""
        old = {axis.name: axis.labels for axis in grid.axes}
        labels = ((axis.name, axis.labels[choice]) for axis, choice in zip(wide.axes, row, strict=True))
        new = {name: int(label) for name, label in labels if label and label not in old.get(name, ())}
        # Falling through `N == 0` and `N > 0` takes a negative value, which is not a forgotten case.
        if isinstance(way, Conditional) and min(new.values(), default=0) < 0:
            return False
        for name, value in new.items():
            self.found.setdefault(as_source(name), set()).add(value)
        return bool(new)
