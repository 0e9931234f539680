"""The directives of a file, carried out for a whole set of variants in one pass.

A name has a set of variants for each of its definitions, and a branch has the set that reaches it. So the
work grows with the number of different outcomes at each line, not with the number of variants.
"""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Generic, TypeVar

from tilewright.variants.preprocessor import expressions
from tilewright.variants.preprocessor.environment import IncludeEnvironment
from tilewright.variants.preprocessor.expressions import (
    FALSE,
    TRUE,
    Expression,
    Malformed,
    Name,
    Number,
    S,
    TooComplex,
    evaluate,
    gather,
)
from tilewright.variants.preprocessor.limits import (
    FREE_TOKENS,
    MAX_EXPANDED_TOKENS_IN_ALL_FORMS,
    MAX_INCLUDES,
    MAX_NESTING,
    MAX_REREAD_TOKENS,
    TooLarge,
)
from tilewright.variants.preprocessor.macros import (
    REMOVED,
    UNSET,
    Expander,
    Macro,
    Unexpandable,
    check_expansion,
)
from tilewright.variants.preprocessor.source import Branch, Conditional, Directive, Node, Source, Text
from tilewright.variants.preprocessor.tokens import NAME, Tokens, as_typed, tokenize, without_spaces

T = TypeVar("T")
MAX_CASES = 20_000
# A directive takes about as long as this many tokens of text.
_DIRECTIVE_TOKENS = 30
_HEADER = re.compile(r'"[^"]+"|<[^>]+>')


@lru_cache(4096)
def constant(macro: Macro) -> Number | None:
    """Its value in a condition, if it is a constant that precedence cannot split: 4, -1 or (1 << 4)."""
    if macro.body is None:
        return FALSE
    if macro.parameters is None and not any(map(NAME.fullmatch, macro.body)):
        with suppress(Malformed):
            doubled = expressions.parse(["~", *without_spaces(macro.body)])
            if isinstance(doubled, expressions.Operation) and doubled.symbol == "~":
                return expressions.value_of(doubled.operands[0], {})
    return None


def define(table: dict[str, dict[Macro, S]], name: str, macro: Macro, active: S, universe: S) -> None:
    """Gives a name a new definition in the `active` variants, and leaves it as it was in the others."""
    states: dict[Macro, S] = {}
    for old, variants in table.get(name, {UNSET: universe}).items():
        gather(states, old, variants & ~active)
    gather(states, macro, active)
    table[name] = states


class _Everything:
    def __contains__(self, token: object) -> bool:
        return isinstance(token, str) and NAME.fullmatch(token) is not None


class Walk(Generic[S]):
    """Subclasses observe text, conditions and includes by overriding the `on_` methods."""

    def __init__(
        self, environment: IncludeEnvironment, given: Mapping[str, Mapping[Macro, S]], universe: S
    ) -> None:
        self.environment, self.given, self.universe = environment, given, universe
        self.table = {name: dict(states) for name, states in given.items()}
        self.reached: dict[Branch, S] = {}
        self.rejected = universe & ~universe
        """The variants that reach an `#error`."""
        self.last_error = ""
        self.unsure = self.rejected
        """The variants that reach a construct not implemented here, so only the compiler knows their text."""
        self.divided_by_zero = self.rejected
        self.sources: dict[str, Source] = {}
        self.headers: dict[str, S] = {}
        """For each system header, spelled as in its `#include`, the variants that include it."""
        self.pastes: dict[str, tuple[str, str]] = {}
        """Each token that `##` made, with its two operands."""
        self._once: dict[str, S] = {}
        self._narrowed = universe
        self._depth = self._includes = self._reread = self._made = 0
        self._visited: set[Text | Directive] = set()
        self._expander: Expander | None = None

    def on_text(self, source: Source, node: Text, active: S) -> None:
        pass

    def on_directive(self, source: Source, node: Directive, active: S) -> None:
        """Called before the directive takes effect."""

    def on_condition(
        self, conditional: Conditional, branch: Branch, expression: Expression, active: S
    ) -> None:
        pass

    def on_passed_over(self, conditional: Conditional, branch: Branch, active: S) -> None:
        """No variant reaches this branch's condition, since all took earlier branches."""

    def on_skipped(self, branch: Branch) -> None:
        """No variant takes this branch."""

    def on_fallen_through(self, conditional: Conditional, active: S) -> None:
        """The `active` variants took none of its branches."""

    def on_system_header(self, source: Source, node: Directive, spelled: str, active: S) -> None:
        pass

    def on_include(self, node: Directive, source: Source, active: S) -> None:
        self.file(source, active)

    def file(self, source: Source, active: S) -> None:
        self.sources[source.path] = source
        if not source.is_balanced:
            self.unsure |= active
        if active := active & ~self.seen_once(source):
            self._nodes(source, source.body, active)

    def seen_once(self, source: Source) -> S:
        """The variants that have already passed the file's `#pragma once`."""
        return self._once.get(source.real_path, self.universe & ~self.universe)

    def _visit(self, node: Text | Directive) -> None:
        if node in self._visited:
            self._reread += len(node.tokens) + _DIRECTIVE_TOKENS
            if self._reread > MAX_REREAD_TOKENS:
                raise TooLarge(
                    f"it includes the same headers again for more than {MAX_REREAD_TOKENS:,} tokens"
                )
        self._visited.add(node)

    def _nodes(self, source: Source, body: list[Node], active: S) -> None:
        for node in body:
            if not isinstance(node, Conditional):
                self._visit(node)
            if isinstance(node, Text):
                self.on_text(source, node, active)
            elif isinstance(node, Directive):
                self.on_directive(source, node, active)
                self._directive(source, node, active)
            else:
                remaining = active
                for branch in node.branches:
                    self._visit(branch.directive)
                    if not remaining:
                        self.on_passed_over(node, branch, active)
                        self.on_skipped(branch)
                    elif taken := self._taken(node, branch, remaining):
                        gather(self.reached, branch, taken)
                        self._nodes(source, branch.body, taken)
                        remaining &= ~taken
                    else:
                        self.on_skipped(branch)
                if remaining:
                    self.on_fallen_through(node, remaining)

    def _directive(self, source: Source, node: Directive, active: S) -> None:
        first = "".join(node.tokens[:1])
        match node.name:
            case "define" if node.definition:
                define(self.table, *node.definition, active, self.universe)
            case "undef" if NAME.fullmatch(first):
                define(self.table, first, REMOVED, active, self.universe)
            case "include" if node.prelude:
                self.on_include(node, self.environment.source(node.prelude), active)
            case "include":
                self._include(source, node, active)
            case "include_next" | "import" | "embed":
                # They are left to the compiler, which must not be sent to a pipe or a device.
                for spelled, _ in self._spellings(node, active):
                    if spelled and not self.environment.find(spelled, source.path):
                        self.environment.system_header(spelled)
                self.unsure |= active
            case "error":
                self.rejected |= active & ~self.unsure
                self.last_error = f"{source.path}:{node.line}: {as_typed(str(node))}"
            case "pragma" if first == "once":
                gather(self._once, source.real_path, active)
            case "pragma" if first not in ("push_macro", "pop_macro"):
                pass
            case "warning" | "ident":
                pass
            case _:
                self.unsure |= active

    def _spellings(self, node: Directive, active: S) -> Iterator[tuple[str, S]]:
        """The `"name"` or `<name>` that follows a directive, or "" if none does, each with its variants."""

        def spell() -> str:
            if match := _HEADER.match("".join(node.tokens)):
                return match[0]
            with suppress(Unexpandable):
                if match := _HEADER.match("".join(self.expander().text(node.tokens, True)).strip()):
                    return match[0]
            return ""

        return self.cases(active, spell)

    def _include(self, source: Source, node: Directive, active: S) -> None:
        for spelled, variants in self._spellings(node, active):
            self._includes += 1
            if self._includes > MAX_INCLUDES:
                raise TooLarge(
                    f"it comes to more than {MAX_INCLUDES:,} includes; does a header lack its guard?"
                )
            path = spelled and self.environment.find(spelled, source.path)
            # A cycle is left to the compiler, which says where it is.
            if path and self._depth >= MAX_NESTING and path not in self.sources:
                raise TooLarge(f"its includes nest more than {MAX_NESTING} deep")
            if path and self._depth < MAX_NESTING:
                self._depth += 1
                self.on_include(node, self.environment.source(path), variants)
                self._depth -= 1
            elif spelled and not path and self.environment.system_header(spelled):
                self.on_system_header(source, node, spelled, variants)
                gather(self.headers, spelled, variants)
            else:
                self.unsure |= variants

    def cases(self, active: S, work: Callable[[], T], limit: int = MAX_CASES) -> Iterator[tuple[T, S]]:
        """Calls `work` once for each set of variants that agree on the macros that it expands.

        Each lookup in `work` goes through `_choose`, which picks one definition and narrows the set to its
        variants.
        """
        made = largest = 0
        for _ in range(limit):
            self._narrowed, self._expander = active, None
            result = work()
            active &= ~(variants := self._narrowed)
            if self._expander:
                # A variant has only one of the cases, so the largest counts towards the limit for a variant.
                made += max(0, self._expander.made - FREE_TOKENS)
                self._made += max(0, self._expander.made - largest)
                largest = max(largest, self._expander.made)
                check_expansion(self._made)
            yield result, variants
            if not active:
                return
            if made > MAX_EXPANDED_TOKENS_IN_ALL_FORMS:
                raise TooLarge(
                    f"the forms of one declaration expand to more than {MAX_EXPANDED_TOKENS_IN_ALL_FORMS:,} "
                    "tokens; fix some of its macros with -D"
                )
        raise TooComplex

    def expander(
        self, names: Container[str] | None = None, lookup: Callable[[str], Macro] | None = None
    ) -> Expander:
        """An expander for one run of `work` in `cases`. By default it expands the table's macros."""
        self._expander = Expander(
            self.table if names is None else names,
            lookup or (lambda name: self._choose(self.table[name])),
            self.environment.cplusplus,
            self.pastes,
        )
        return self._expander

    def _choose(self, states: Mapping[T, S]) -> T:
        for state, variants in states.items():
            if agreeing := self._narrowed & variants:
                self._narrowed = agreeing
                return state
        raise AssertionError("a name has a state in every variant")

    def states(self, name: str) -> dict[Macro, S]:
        """The variants that have each definition of a name (or call), the compiler's own included."""
        states = dict(self.table.get(name, {UNSET: self.universe}))
        if UNSET in states and name not in self.given:
            rest = states.pop(UNSET)
            for header, variants in [("", self.universe), *self.headers.items()]:
                if rest & variants and (macro := self.environment.builtin_macro(header, name)) is not UNSET:
                    gather(states, macro, rest & variants)
                    rest &= ~variants
            gather(states, UNSET, rest)
        return states

    def meaning(self, leaf: Name) -> dict[Number, S]:
        values: dict[Number, S] = {}
        for macro, variants in self.states(leaf.name).items():
            # A name that is left after expansion, such as that of a macro with parameters, is 0.
            is_defined = FALSE if macro.body is None else TRUE
            gather(values, is_defined if leaf.is_test else constant(macro) or FALSE, variants)
        return values

    def expressions(
        self, tokens: Tokens, path: str, line: int, active: S
    ) -> Iterator[tuple[Expression | None, S]]:
        """A condition's forms, with all but numeric macros expanded. None is for a malformed one."""
        keywords = self.environment.keywords

        def keeps(name: str) -> bool:
            if name in keywords or name == "__LINE__":
                return True
            # The variants in which it is a plain number are one case, and the others expand it.
            is_number: dict[bool, S] = {}
            for macro, variants in self.states(name).items():
                gather(is_number, constant(macro) is not None, variants)
            return self._choose(is_number)

        def lookup(name: str) -> Macro:
            if name == "__LINE__":
                return Macro((str(line),), "compiler")
            return UNSET if name in keywords else self._choose(self.states(name))

        def call(name: str, inside: str) -> Expression:
            if name == "__has_include" and _HEADER.fullmatch(inside):
                found = self.environment.find(inside, path) or self.environment.system_header(inside)
                return TRUE if found else FALSE
            if name in ("__has_include_next", "__has_embed"):
                raise Malformed
            macro = (
                self._choose(self.states(f"{name}({inside})")) if lookup(name).origin == "compiler" else UNSET
            )
            return expressions.parse(without_spaces(macro.body or ()))

        def build() -> Expression | None:
            with suppress(Unexpandable, Malformed):
                expanded = without_spaces(self.expander(_Everything(), lookup).condition(tokens, keeps))
                return expressions.parse(_with_keywords(expanded, keywords | {"__LINE__": str(line)}), call)
            return None

        return self.cases(active, build)

    def outcomes(self, condition: Expression, active: S) -> dict[Number, S]:
        return evaluate(condition, active, self.meaning)

    def _taken(self, conditional: Conditional, branch: Branch, active: S) -> S:
        taken = active & ~active
        for expression, variants in self.expressions(
            branch.condition, branch.path, branch.directive.line, active
        ):
            if expression is None:
                self.unsure |= variants
                continue
            self.on_condition(conditional, branch, expression, variants)
            for number, those in self.outcomes(expression, variants).items():
                if number.value is None:
                    self.unsure |= those
                    self.divided_by_zero |= those
                elif number.value:
                    taken |= those
        return taken

    def satisfying(self, condition: str) -> S:
        """The variants that meet a rule's condition. A bare name holds if it is set to anything but 0."""
        holding = self.universe & ~self.universe
        if NAME.fullmatch(condition):
            for macro, variants in self.states(condition).items():
                if constant(macro) != FALSE:
                    holding |= variants
            return holding
        for expression, variants in self.expressions(tokenize(condition), "", 0, self.universe):
            for number, those in evaluate(expression or FALSE, variants, self.meaning).items():
                if number.value:
                    holding |= those
        return holding


def _with_keywords(tokens: list[str], keywords: Mapping[str, str]) -> list[str]:
    replaced: list[str] = []
    for token in tokens:
        is_tested = replaced[-1:] == ["defined"] or replaced[-2:] == ["defined", "("]
        replaced.append(token if is_tested else keywords.get(token, token))
    return replaced
