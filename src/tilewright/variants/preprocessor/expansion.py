"""The preprocessed text of listed variants, as pieces that each belong to some of them.

A set of variants is an integer with a bit for each. Variants whose pieces join into the same text are the
same to the compiler. Where that cannot be known, a variant's macros and files become part of its text.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple

from tilewright.variants.paths import tidy
from tilewright.variants.preprocessor.environment import IncludeEnvironment
from tilewright.variants.preprocessor.expressions import gather
from tilewright.variants.preprocessor.macros import PAINT, UNSET, Macro, Unexpandable, Unfinished
from tilewright.variants.preprocessor.source import Conditional, Directive, Source, Text, descend
from tilewright.variants.preprocessor.tokens import Tokens, without_spaces
from tilewright.variants.preprocessor.walk import Walk

_HAS_INCLUDE = re.compile(r'__has_include\s*\(\s*("[^"]+"|<[^>]+>)\s*\)')


class Span(NamedTuple):
    path: str
    first: int
    last: int

    def holds(self, path: str | None, line: int | None) -> bool:
        return self.first <= (line or -1) <= self.last and tidy(self.path) == path


class Piece(NamedTuple):
    tokens: Tokens
    """A directive, or a note of something else that affects a verdict, is one token after a line feed."""
    variants: int
    span: Span
    order: int


@dataclass(frozen=True)
class _Inclusion:
    source: Source
    variants: int
    directive: Directive | None = None
    inner: list["_Inclusion"] = field(default_factory=list)


def _spelled(name: str, macro: Macro) -> str:
    return f"{name} {macro.parameters} {macro.variadic} {macro.body}"


class Expansion(Walk[int]):
    """Raises `TooComplex` if one stretch of text expands in more than `limit` different ways."""

    def __init__(
        self,
        environment: IncludeEnvironment,
        given: Mapping[str, Mapping[Macro, int]],
        universe: int,
        path: str,
        limit: int,
    ) -> None:
        super().__init__(environment, given, universe)
        self.pieces: list[Piece] = []
        self.definitions: list[Piece] = []
        """Each `#define` and `#undef`, with its name as its token."""
        self.irregular = 0
        """The variants whose pieces cannot be compiled on their own, as in a bundle."""
        self._limit, self._order = limit, count()
        self._waiting: dict[Tokens, int] = {}
        """Text that ended inside a macro's arguments, to be continued by the next text."""
        self._tested: set[str] = set()
        self._influenced: dict[str, int] = {}
        """For each system header, the variants that set a macro which it mentions."""
        self._root = self._inclusion = _Inclusion(environment.root(path), universe)
        self.file(self._root.source, universe)
        for variants in self._waiting.values():
            self.unsure |= variants
        if environment.probe_failed:
            self.unsure = universe
        inexact = self.unsure
        for spelled, variants in self._influenced.items():
            # The header's macros were probed with no others set, so a condition may have gone the other way.
            if (header := environment.system_header(spelled)) and not header.defined.isdisjoint(self._tested):
                inexact |= variants
        self.isolate(inexact)

    @property
    def is_rewritten(self) -> bool:
        """Whether a compiler must be given the `flattened` source."""
        return any(source.is_rewritten for source in self.sources.values())

    def states(self, name: str) -> dict[Macro, int]:
        self._tested.add(name.partition("(")[0])
        return super().states(name)

    def isolate(self, variants: int) -> None:
        """Adds these variants' macros and files to their text, so that they share no verdict with others."""
        if not variants:
            return
        span = Span(self._root.source.path, 0, 0)
        self.irregular |= variants
        self._note(str(sorted(self.environment.snapshot.digests.items())), variants, span)
        for name, states in self.given.items():
            for macro, those in states.items():
                self._note(_spelled(name, macro), variants & those, span)

    def tell_branches_apart(self) -> None:
        """Gives variants different texts if they take different branches, even ones that leave no tokens."""
        for branch, variants in self.reached.items():
            self._note(f"{branch.path}:{branch.directive.line}", variants, Span(self._root.source.path, 0, 0))

    def _add(self, tokens: Tokens, variants: int, span: Span) -> None:
        if tokens and variants:
            self.pieces.append(Piece(tokens, variants, span, next(self._order)))

    def _note(self, fact: str, variants: int, span: Span) -> None:
        self._add(("\n" + fact,), variants, span)

    def on_text(self, source: Source, node: Text, active: int) -> None:
        span = Span(source.path, node.line, node.last)
        if not self._waiting and "__LINE__" not in node.words and node.words.isdisjoint(self.table):
            self._add(tuple(without_spaces(node.tokens)), active, span)
            return
        starts: dict[Tokens, int] = {(): active}
        waiting, self._waiting = self._waiting, {}
        for start, variants in waiting.items():
            gather(self._waiting, start, variants & ~active)
            starts |= {(): starts[()] & ~variants, start: variants & active}
        forms: dict[Tokens, int] = {}
        for start, variants in starts.items():
            tokens = (*start, *node.tokens)
            for result, those in self._expanded(source, node.line, tokens, variants, is_last=False):
                gather(forms, result or (), those)
                if result is None:
                    gather(self._waiting, tokens, those)
                    self.irregular |= those
        for tokens, variants in forms.items():
            self._add(tokens, variants, span)

    def _expanded(
        self, source: Source, line: int, tokens: Tokens, active: int, is_last: bool
    ) -> Iterator[tuple[Tokens | None, int]]:
        """Each expansion of the tokens, with its variants. None if a macro's arguments are still open."""

        def attempt(tokens: Tokens) -> Tokens | type[Unexpandable]:
            try:
                expanded = without_spaces(self.expander().text(tokens, is_last))
            except Unexpandable as error:
                return type(error)
            # `__LINE__` becomes a token that is unique to this position in this file.
            where = "_" + hashlib.sha256(f"{line} {source.digest}".encode()).hexdigest()
            if "__LINE__" in (joined := "\0".join(expanded)) or PAINT in joined:
                return tuple(token.replace(PAINT, "").replace("__LINE__", where) for token in expanded)
            return tuple(expanded)

        for result, variants in self.cases(active, partial(attempt, tokens), self._limit) if active else ():
            if isinstance(result, tuple):
                yield result, variants
            elif result is Unfinished and not is_last:
                yield None, variants
            else:
                self.unsure |= variants

    def on_directive(self, source: Source, node: Directive, active: int) -> None:
        span = Span(source.path, node.line, node.last)
        for variants in self._waiting.values():
            self.unsure |= variants & active
        if node.name in ("define", "undef"):
            name = "".join(node.tokens[:1])
            self.definitions.append(Piece((name,), active, span, next(self._order)))
            for spelled, variants in self.headers.items():
                # That header's macros may use this one.
                if (header := self.environment.system_header(spelled)) and name in header.words:
                    self._note(str(node), active & variants, span)
            for old, variants in self.table.get(name, {UNSET: active}).items():
                if node.name == "undef" and old is UNSET and name not in self.given:
                    self._note(f"{name} may have been the compiler's", active & variants, span)
                elif (
                    node.name == "define"
                    and node.definition
                    and old.body not in (None, node.definition[1].body)
                ):
                    self._note(f"{name} is redefined", active & variants, span)
        elif node.name == "pragma":
            # Some pragmas expand their macros and some do not, so both forms count.
            for tokens, variants in self._expanded(source, node.line, node.tokens, active, is_last=True):
                self._note(f"{node} {tokens}", variants, span)
        elif node.name != "include":
            self._note(str(node), active, span)

    def on_system_header(self, source: Source, node: Directive, spelled: str, active: int) -> None:
        header, span = self.environment.system_header(spelled), Span(source.path, node.line, node.last)
        assert header is not None
        self.irregular |= active
        self._note(f"#include {spelled} {header.digest}", active, span)
        names = sorted(header.words.intersection(self.table))
        if not header.defined.isdisjoint(names):
            gather(self._influenced, spelled, active)
        for name in names:
            for macro, variants in self.table[name].items():
                if macro.body is not None and variants & active:
                    self._note(_spelled(name, macro), variants & active, span)
                    gather(self._influenced, spelled, variants & active)
                    names += [
                        word for word in dict.fromkeys(macro.body) if word in self.table and word not in names
                    ]

    def on_include(self, node: Directive, source: Source, active: int) -> None:
        outer, self._inclusion = self._inclusion, _Inclusion(source, active & ~self.seen_once(source), node)
        nothing = Source(source.path, b"", [], is_balanced=True)
        outer.inner.extend([_Inclusion(nothing, active & self.seen_once(source), node), self._inclusion])
        self.file(source, active)
        self._inclusion = outer

    def included(self, row: int) -> set[str]:
        """The real paths of the user's headers that a variant includes."""
        inclusions = [self._root]
        for inclusion in inclusions:
            inclusions += (inner for inner in inclusion.inner if inner.variants >> row & 1)
        return {inclusion.source.real_path for inclusion in inclusions} - {self._root.source.real_path}

    def _line_directive(self, path: str, line: int) -> str:
        """Names the file by its index among the sources, as in `"tw2"`, which any compiler can print."""
        return f'#line {line} "tw{list(self.sources).index(path)}"'

    def excerpt(self, span: Span) -> str:
        lines = self.sources[span.path].lines[span.first - 1 : span.last]
        return "\n".join([self._line_directive(span.path, span.first), *lines, "\n"])

    def flattened(self, row: int) -> bytes:
        """A variant's source with the user's headers inlined, for a compiler that cannot read them."""

        def answer(path: str, test: re.Match[str]) -> str:
            return " 1 " if self.environment.find(test[1], path) else test[0]

        def lines_of(inclusion: _Inclusion) -> list[str]:
            path, lines = inclusion.source.path, list(inclusion.source.lines)
            # Remove `#pragma once`, of which compilers warn in a main file, and resolve `__has_include`.
            for each in descend(inclusion.source.body):
                if isinstance(each, Directive) and str(each) == "#pragma once":
                    lines[each.line - 1 : each.last] = [""] * (each.last - each.line + 1)
                elif isinstance(each, Conditional) and "__has_include" in inclusion.source.tested_words:
                    for test in (branch.directive for branch in each.branches):
                        lines[test.line - 1 : test.last] = [
                            _HAS_INCLUDE.sub(partial(answer, path), line)
                            for line in lines[test.line - 1 : test.last]
                        ]
            for inner in reversed(inclusion.inner):
                if inner.variants >> row & 1 and (node := inner.directive):
                    lines[node.line - 1 : node.last] = (
                        *lines_of(inner),
                        "",
                        self._line_directive(path, node.last + 1),
                    )
            return [self._line_directive(path, 1), *lines]

        return "\n".join([*lines_of(self._root), ""]).encode("latin-1")
