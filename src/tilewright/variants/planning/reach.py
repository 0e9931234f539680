"""Which variants of a grid reach each branch of a file, and which of them the rules allow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from tilewright.variants.planning.axes import Grid, Rows, to_bits, with_profiles
from tilewright.variants.planning.diagrams import Diagram, DiagramManager
from tilewright.variants.planning.discovery import MacroScope, MacroSurvey, MacroUses
from tilewright.variants.preprocessor.environment import IncludeEnvironment
from tilewright.variants.preprocessor.expressions import S, TooComplex
from tilewright.variants.preprocessor.source import Branch, Conditional, outermost_untaken
from tilewright.variants.preprocessor.tokens import NAME, RESERVED, tokenize
from tilewright.variants.preprocessor.walk import Walk

TOO_COMPLEX = TooComplex, RecursionError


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
class Reach(Generic[S]):
    walk: MacroSurvey[S]
    allowed: S
    """The variants that the rules allow."""

    @property
    def accepted(self) -> S:
        return self.allowed & ~self.walk.rejected

    @property
    def taken(self) -> dict[Branch | Conditional, S]:
        """The accepted variants on each way through a conditional, if there are any."""
        # A condition that cannot be evaluated is an error, and no way into a branch.
        accepted = self.accepted & ~self.walk.divided_by_zero
        return {way: those for way, variants in self.walk.ways.items() if (those := variants & accepted)}

    @property
    def unreached(self) -> list[Branch]:
        taken = self.taken
        return [
            each
            for source in self.walk.sources.values()
            for each in outermost_untaken(source.body, taken.keys())
        ]


class Surveyor:
    """Walks one file for the variants of any grid."""

    def __init__(
        self, path: str, environment: IncludeEnvironment, scope: MacroScope, rules: tuple[Rule, ...]
    ) -> None:
        self.path, self.environment, self.scope, self.rules = path, environment, scope, rules
        self._latest: dict[object, Reach[Diagram]] = {}

    def follow(self, walk: MacroSurvey[S], grid: Grid, having: Callable[[int, int], S]) -> Reach[S]:
        """Runs a new walk, and applies the rules."""
        universe = allowed = walk.universe
        walk.file(self.environment.root(self.path), universe)
        rule_walk = Walk(self.environment, with_profiles(walk.given, grid, universe, having), universe)
        # A rule that names a macro which this file does not have is meant for other files.
        for rule in (rule for rule in self.rules if rule.names <= rule_walk.given.keys()):
            barred = universe & ~rule_walk.satisfying(rule.unless)
            for condition in rule.these:
                barred &= rule_walk.satisfying(condition)
            allowed &= ~barred
        return Reach(walk, allowed)

    def _reach(
        self, grid: Grid, universe: S, having: Callable[[int, int], S], uses: MacroUses | None
    ) -> Reach[S]:
        table = grid.table(universe, having)
        walk = MacroSurvey(self.environment, table, universe, self.scope, uses or MacroUses())
        return self.follow(walk, grid, having)

    def exactly(self, grid: Grid, uses: MacroUses | None = None) -> Reach[Diagram]:
        """For all the grid's variants. Raises one of `TOO_COMPLEX` if that takes too long."""
        key = grid, frozenset(self.scope.forced)
        if uses or key not in self._latest:
            manager = DiagramManager(grid.sizes)
            reach = self._reach(grid, manager.universe, manager.having, uses)
            self._latest = dict([*self._latest.items(), (key, reach)][-3:])
        return self._latest[key]

    def among(self, grid: Grid, rows: Rows, uses: MacroUses | None = None) -> Reach[int]:
        universe = (1 << len(rows)) - 1
        return self._reach(grid, universe, lambda axis, choice: to_bits(rows[:, axis] == choice), uses)
