"""Why no variant reaches a branch: whether none can, or the values that would were not found."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property

from tilewright.variants.planning import values
from tilewright.variants.planning.axes import Grid, macro_of
from tilewright.variants.planning.diagrams import Diagram, DiagramManager
from tilewright.variants.planning.discovery import MacroSurvey, MacroUses
from tilewright.variants.planning.reach import TOO_COMPLEX, Reach, Surveyor
from tilewright.variants.preprocessor.expressions import (
    COMPARISONS,
    Expression,
    Name,
    Number,
    Operation,
    TooComplex,
    parts,
)
from tilewright.variants.preprocessor.macros import UNSET, Macro
from tilewright.variants.preprocessor.source import Branch, Conditional, Directive, Node, Source
from tilewright.variants.preprocessor.tokens import NAME, RESERVED, as_typed
from tilewright.variants.records import Reason

_MAX_UNKNOWNS = 64


class Dependencies:
    """The names that could decide whether a branch is taken, through derived macros too."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self._of_name: dict[str, set[str]] = {}
        self._of_branch: dict[Branch, frozenset[str]] = {}
        for source in sources:
            self._read(source.body, frozenset())

    def _read(self, body: list[Node], outer: frozenset[str]) -> None:
        for node in body:
            if isinstance(node, Directive) and node.name in ("define", "undef") and node.tokens:
                self._of_name.setdefault(node.tokens[0], set()).update(outer, node.tokens[1:])
            elif isinstance(node, Conditional):
                tokens = outer
                for branch in node.branches:
                    tokens = self._of_branch[branch] = tokens.union(branch.condition)
                    self._read(branch.body, tokens)

    def of(self, branches: Iterable[Branch]) -> set[str]:
        """The tokens of the conditions around the branches, and of all that defines the names among them."""
        found = list(set[str]().union(*(self._of_branch.get(branch, ()) for branch in branches)))
        seen = set(found)
        for token in found:
            found += (new := self._of_name.get(token, set()) - seen)
            seen |= new
        return seen


class _OptimisticWalk(MacroSurvey[Diagram]):
    """Takes each test that does arithmetic on a varied macro for an unknown that may be true or false.

    So it reaches every branch that some values reach, and perhaps more.
    """

    def __init__(self, surveyor: Surveyor, grid: Grid, manager: DiagramManager) -> None:
        table = grid.table(manager.universe, manager.having)
        super().__init__(surveyor.environment, table, manager.universe, surveyor.scope, MacroUses())
        self._spare_axes = iter(range(len(grid.axes), len(manager.sizes)))
        self._unknowns: dict[object, Name] = {}

    def outcomes(self, condition: Expression, active: Diagram) -> dict[Number, Diagram]:
        return super().outcomes(self._loosened(condition, active), active)

    def _loosened(self, test: Expression, active: Diagram) -> Expression:
        if isinstance(test, Operation) and test.symbol in ("&&", "||", "!"):
            return Operation(test.symbol, tuple([self._loosened(each, active) for each in test.operands]))
        leaves = [part for part in parts(test) if isinstance(part, Name)]
        varied = [leaf for leaf in leaves if not leaf.is_test and self.is_external(leaf.name, active)]
        sides = test.operands if isinstance(test, Operation) and test.symbol in COMPARISONS else (test,)
        if not varied or (len(varied) == 1 and varied[0] in sides and varied[0].name in self.given):
            return test
        # The same test gives the same answer, until one of its macros is defined again.
        key = test, *(tuple(self.table.get(leaf.name, {}).items()) for leaf in leaves)
        if key not in self._unknowns:
            if (axis := next(self._spare_axes, None)) is None:
                raise TooComplex
            holds = self.universe.manager.having(axis, 1)
            self._unknowns[key] = Name(name := f"unknown {axis}")
            self.table[name] = {macro_of("flag", "1") or UNSET: holds, Macro(("0",), "file"): ~holds}
        return self._unknowns[key]


class Holes:
    """The branches that no variant of a grid reaches."""

    def __init__(
        self, surveyor: Surveyor, grid: Grid, uses: MacroUses, reach: Reach[Diagram] | Reach[int]
    ) -> None:
        self._surveyor, self._grid, self._uses, self._walk = surveyor, grid, uses, reach.walk
        self._is_exact = isinstance(reach.allowed, Diagram)

    @cached_property
    def _dependencies(self) -> Dependencies:
        return Dependencies(self._walk.sources.values())

    def tokens(self, branch: Branch) -> set[str]:
        """What decides whether an accepted variant reaches the branch."""
        if branch not in self._walk.reached:
            return self._dependencies.of([branch])
        rejecting = (each for each in self._walk.reached if each.rejects)
        return self._dependencies.of([branch, *rejecting]).union(
            *(rule.names for rule in self._surveyor.rules)
        )

    def numeric_macros(self, branch: Branch) -> list[str]:
        """The varied macros whose values decide it."""
        tokens = self.tokens(branch)
        compared = (name for test in self._uses.tests for name in values.names_in(test))
        return [name for name in dict.fromkeys(compared) if name in tokens]

    @cached_property
    def _perhaps_taken(self) -> Mapping[Branch | Conditional, Diagram] | None:
        grid = self._grid.widened(
            {as_typed(name): each for name, each in values.boundaries(self._uses.tests)}
        )
        with suppress(*TOO_COMPLEX):
            manager = DiagramManager([*grid.sizes, *[2] * _MAX_UNKNOWNS])
            return self._surveyor.follow(
                _OptimisticWalk(self._surveyor, grid, manager), grid, manager.having
            ).taken
        return None

    def may_be_reachable(self, branch: Branch) -> bool:
        """False only if no values of the varied macros reach it."""
        if branch.condition == ("0",) or self.tokens(branch).isdisjoint(self._uses.names):
            return False
        if not self._is_exact:
            return True
        return bool(self.numeric_macros(branch)) and (
            self._perhaps_taken is None or branch in self._perhaps_taken
        )

    def _compilers_own(self, names: Iterable[str]) -> Iterator[str]:
        for name in set(names).difference(self._walk.table):
            if RESERVED.fullmatch(name) or self._walk.states(name).keys() != {UNSET}:
                yield name

    def reason(self, branch: Branch) -> Reason:
        if self.may_be_reachable(branch):
            return "unsolved"
        if branch.condition == ("0",):
            return "dead"
        names = set(filter(NAME.fullmatch, self.tokens(branch)))
        if any(self._compilers_own(names - {"defined"})):
            return "compiler"
        is_barred = branch in self._walk.reached and bool(self._surveyor.rules)
        return "configuration" if is_barred or names & self._surveyor.scope.configured else "dead"
