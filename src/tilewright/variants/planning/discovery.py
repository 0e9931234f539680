"""The macros that a file leaves to the command line, and the values worth giving them.

A walk over the variants known so far reaches conditions, and those name new macros, until none does. So a
name is left out if the file sets it before testing it, in any variant, or if only dead code tests it.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Generic

from tilewright.core.errors import FileError
from tilewright.variants.planning import values
from tilewright.variants.planning.axes import Axis
from tilewright.variants.preprocessor.environment import IncludeEnvironment
from tilewright.variants.preprocessor.expressions import (
    COMPARISONS,
    FALSE,
    Expression,
    Name,
    Number,
    Operation,
    S,
    gather,
    parts,
)
from tilewright.variants.preprocessor.limits import MAX_COMPARISONS, TooLarge
from tilewright.variants.preprocessor.macros import Macro
from tilewright.variants.preprocessor.source import Branch, Conditional, Directive, Source, Text, descend
from tilewright.variants.preprocessor.tokens import RESERVED, as_typed
from tilewright.variants.preprocessor.walk import Walk, constant

MAX_MACROS = 1000
MAX_FORMS = 32


@dataclass
class MacroUses:
    """What the conditions ask of the macros that the command line could set."""

    names: dict[str, None] = field(default_factory=dict)
    tested: set[str] = field(default_factory=set)
    """Those tested with `defined` or `#ifdef`, other than to give them a default."""
    tests: dict[Expression, None] = field(default_factory=dict)
    """The comparisons on numeric macros, with the values of all other macros substituted."""
    defaults: dict[str, list[Macro]] = field(default_factory=dict)
    defined: set[str] = field(default_factory=set)
    """Those that the file itself defines in some variants."""


@dataclass(frozen=True)
class MacroScope:
    """Which macros are not left to discovery, and the exceptions."""

    configured: set[str]
    expressions: set[str]
    """The configured macros that have a list of expressions."""
    imitates: Callable[[str, bool], bool]
    """Given a reserved name and whether the compiler defines it, whether it can be varied."""
    forced: set[str] = field(default_factory=set)
    """Macros to vary although the file sets them."""
    not_forced: set[str] = field(default_factory=set)
    """Those for which that was tried, and reached nothing."""


class MacroSurvey(Walk[S], Generic[S]):
    """A walk that records in `uses` what conditions ask of the macros that are not yet configured."""

    def __init__(
        self,
        environment: IncludeEnvironment,
        given: Mapping[str, Mapping[Macro, S]],
        universe: S,
        scope: MacroScope,
        uses: MacroUses,
    ) -> None:
        super().__init__(environment, given, universe)
        self._scope, self._uses = scope, uses
        self.own: set[str] = set()
        """The macros that the file defines so far in some branch, other than as a default."""
        self.own_in_unreached: set[str] = set()
        """Those of them that it defines in a branch which no variant takes."""
        self._expected: set[str] = set()
        """The macros that it tests or undefines before any definition, and so expects from outside."""
        self.numeric: dict[Conditional, None] = {}
        """The conditionals that depend on the value of a varied macro."""
        self.fell_through: dict[Conditional, S] = {}
        self.mentions: dict[str, list[S]] = {}
        """For each macro with a list of expressions, the variants that expand it in each stretch of text."""

    def on_text(self, source: Source, node: Text, active: S) -> None:
        if not self._scope.expressions:
            return
        reaching: dict[str, S] = {}
        waiting = [(name, active) for name in node.words.intersection(self.table)]
        while waiting:
            name, variants = waiting.pop()
            if fresh := variants & ~reaching[name] if name in reaching else variants:
                gather(reaching, name, fresh)
                for macro, those in self.table[name].items():
                    inner = {*(macro.body or ())}.difference(macro.parameters or ()).intersection(self.table)
                    waiting += ((word, fresh & those) for word in inner)
        for name in self._scope.expressions & reaching.keys():
            self.mentions.setdefault(name, []).append(reaching[name])

    def on_directive(self, source: Source, node: Directive, active: S) -> None:
        if node.name == "define" and node.definition:
            name, macro = node.definition
            self._uses.defined.add(name)
            if node.is_default and macro not in self._uses.defaults.setdefault(name, []):
                self._uses.defaults[name].append(macro)
            if not node.is_default:
                self.own.add(name)
        elif node.name == "undef":
            self._expected.update({*node.tokens[:1]} - self.own)

    def on_skipped(self, branch: Branch) -> None:
        if branch.condition != ("0",):
            directives = (node for node in descend(branch.body) if isinstance(node, Directive))
            defines = (node for node in directives if node.name == "define" and not node.is_default)
            names = {name for node in defines for name in node.tokens[:1]}
            self.own |= names
            self.own_in_unreached |= names

    def is_external(self, name: str, active: S) -> bool:
        """Whether the command line may decide the macro here, and the configuration does not."""
        scope = self._scope
        if name in scope.configured or (name in self.own and name not in self._expected | scope.forced):
            return False
        origins = {macro.origin for macro, variants in self.states(name).items() if variants & active}
        if RESERVED.fullmatch(name):
            is_builtin = self.environment.builtin_macro("", name).body is not None
            return scope.imitates(name, is_builtin) and origins != {"file"}
        return not origins.isdisjoint(("outside", "default"))

    def on_passed_over(self, conditional: Conditional, branch: Branch, active: S) -> None:
        # No variant so far reaches this branch, but other values might, so its comparisons count.
        if conditional in self.numeric:
            for expression, variants in self.expressions(
                branch.condition, branch.path, branch.directive.line, active
            ):
                self.on_condition(conditional, branch, expression or FALSE, variants)

    def on_fallen_through(self, conditional: Conditional, active: S) -> None:
        if conditional in self.numeric:
            gather(self.fell_through, conditional, active)

    @property
    def ways(self) -> dict[Branch | Conditional, S]:
        """The variants that take each branch, and those that take no branch of a numeric conditional."""
        return dict([*self.reached.items(), *self.fell_through.items()])

    def on_condition(
        self, conditional: Conditional, branch: Branch, expression: Expression, active: S
    ) -> None:
        leaves = dict.fromkeys(part for part in parts(expression) if isinstance(part, Name))
        external = [leaf for leaf in leaves if self.is_external(leaf.name, active)]
        self._expected.update(leaf.name for leaf in external)
        self._uses.names |= dict.fromkeys(leaf.name for leaf in external)
        if not _only_gives_default(conditional, branch):
            self._uses.tested |= {leaf.name for leaf in external if leaf.is_test}
        numeric = {leaf for leaf in external if not leaf.is_test}
        if numeric:
            self.numeric[conditional] = None
        for test in _tests(expression):
            within = list(dict.fromkeys(part for part in parts(test) if isinstance(part, Name)))
            if numeric.intersection(within):
                others = [leaf for leaf in within if leaf not in numeric]
                ranges = (
                    [number for number, those in self.meaning(leaf).items() if those & active]
                    for leaf in others
                )
                for numbers in islice(product(*ranges), MAX_FORMS):
                    self._uses.tests[_substituted(test, dict(zip(others, numbers, strict=True)))] = None
        if len(self._uses.tests) > MAX_COMPARISONS:
            raise TooLarge(
                f"it makes more than {MAX_COMPARISONS:,} different comparisons; fix some macros with -D"
            )


def _only_gives_default(conditional: Conditional, branch: Branch) -> bool:
    """Whether it is `#ifndef X` with a `#define X` and no other branch, as an include guard is too."""
    defaults = [node.tokens[0] for node in branch.body if isinstance(node, Directive) and node.is_default]
    return len(conditional.branches) == 1 and branch.absent_name in defaults


def _tests(expression: Expression) -> Iterator[Expression]:
    """The subexpressions that are used as truth values, except those that only combine others."""
    logical, wanted = ("&&", "||", "!"), [expression]
    for part in parts(expression):
        match part:
            case Operation(symbol, operands) if symbol in logical:
                wanted += operands
            case Operation("?", operands):
                wanted.append(operands[0])
            case Operation(symbol) if symbol in COMPARISONS:
                wanted.append(part)
    return (part for part in wanted if not (isinstance(part, Operation) and part.symbol in logical))


def _substituted(expression: Expression, numbers: Mapping[Name, Number]) -> Expression:
    match expression:
        case Operation(symbol, operands):
            return Operation(symbol, tuple([_substituted(operand, numbers) for operand in operands]))
        case Name():
            return numbers.get(expression, expression)
    return expression


def found_axes(
    uses: MacroUses, walk: Walk[S], extra: Mapping[str, set[int]], probing: bool
) -> tuple[Axis, ...]:
    """An axis for each macro found. `probing` also sets those with defaults, to reveal their tests."""
    if len(uses.names) > MAX_MACROS:
        raise FileError(f"{next(iter(walk.sources))} tests more than {MAX_MACROS:,} macros; fix some with -D")
    in_code = frozenset[str]().union(*(source.code_words for source in walk.sources.values()))
    guards = {name for name, macros in uses.defaults.items() if _is_guard(name, macros, walk)}
    defaults = {
        name: [number.value for macro in macros if (number := constant(macro)) and number.value is not None]
        for name, macros in uses.defaults.items()
    }
    numbers = values.choose(uses.tests, defaults, in_code)
    compared = {name for test in uses.tests if not isinstance(test, Name) for name in values.names_in(test)}
    every = {name: numbers.get(name, set()) | extra.get(name, set()) for name in uses.names}
    invented, axes = values.invented(uses.tests, every, defaults), []
    for name in uses.names:
        if name in guards or any(
            walk.environment.builtin_macro(header, name).body is not None for header in walk.headers
        ):
            continue
        chosen = numbers.get(name, set())
        # To a condition, a macro that is unset is 0.
        is_flag = (
            name not in compared and (name not in in_code or name in uses.tested) and name not in defaults
        )
        unset = is_flag or name in uses.tested or name in uses.defined or RESERVED.fullmatch(name)
        texts = [
            str(value) for value in sorted((chosen - {0} if is_flag else chosen) | extra.get(name, set()))
        ]
        head = name
        if not texts and name in defaults and name in uses.tested:
            default = uses.defaults[name][0]
            head, texts = default.head(name), [as_typed("".join(default.body or ())) or "1"]
        if not texts and (probing or name not in defaults):
            texts = ["1"]
        if texts:
            labels = (None, *texts) if unset else tuple(texts)
            axes.append(
                Axis(as_typed(head), "found", labels, invented=frozenset(map(str, invented.get(name, ()))))
            )
    return tuple(axes)


def _is_guard(name: str, macros: list[Macro], walk: Walk[S]) -> bool:
    """Whether it guards the whole of a file that holds more than its definition."""
    for source in walk.sources.values():
        body = [
            node
            for node in source.body
            if not (isinstance(node, Directive) and (node.name == "pragma" or node.prelude))
        ]
        match body:
            case [Conditional(branches=[Branch(absent_name=absent, body=[Directive(name="define"), _, *_])])]:
                if absent == name and all(macro.body in ((), ("1",)) for macro in macros):
                    return True
    return False
