"""A source file as a tree of conditionals, directives and text."""

import hashlib
import os
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from tilewright.variants.preprocessor.headers import scan
from tilewright.variants.preprocessor.limits import MAX_BRANCHES, MAX_NESTING, TooLarge
from tilewright.variants.preprocessor.macros import Macro, parse_definition
from tilewright.variants.preprocessor.tokens import (
    SPACE,
    Tokens,
    decode,
    logical_lines,
    trimmed,
    without_spaces,
)

_OPENERS = ("if", "ifdef", "ifndef")
_ALTERNATIVES = ("elif", "elifdef", "elifndef", "else")


@dataclass(eq=False)
class Text:
    """Lines with no directive among them. It also ends wherever a top-level declaration seems to."""

    line: int
    last: int
    tokens: list[str]

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(self.tokens)


@dataclass(eq=False)
class Directive:
    line: int
    last: int
    name: str
    tokens: Tokens
    is_default: bool = False
    """A `#define` in a conditional that asks whether that name is defined."""
    prelude: str = ""
    """The path of a file that the host puts in front. Its `#include` is on no line of the source."""

    @cached_property
    def definition(self) -> tuple[str, Macro] | None:
        """Of a `#define` that is well formed."""
        return parse_definition(self.tokens, "default" if self.is_default else "file")

    def __str__(self) -> str:
        return f"#{self.name} {''.join(self.tokens)}".rstrip()


@dataclass(eq=False)
class Branch:
    path: str
    directive: Directive
    body: list["Node"] = field(default_factory=list)

    @cached_property
    def condition(self) -> Tokens:
        """The condition as an `#if` would spell it."""
        name, tokens = self.directive.name, self.directive.tokens
        if name.endswith("def"):
            return ("!", "defined", *tokens[:1]) if name.endswith("ndef") else ("defined", *tokens[:1])
        return ("1",) if name == "else" else tokens

    @cached_property
    def absent_name(self) -> str | None:
        """X, if the condition is only that X is not defined."""
        words = [token for token in without_spaces(self.condition) if token not in "()"]
        return words[2] if len(words) == 3 and words[:2] == ["!", "defined"] else None

    @cached_property
    def present_name(self) -> str | None:
        """X, if the condition is only that X is defined."""
        words = [token for token in without_spaces(self.condition) if token not in "()"]
        return words[1] if len(words) == 2 and words[0] == "defined" else None

    @cached_property
    def rejects(self) -> bool:
        return any(isinstance(node, Directive) and node.name == "error" for node in self.body)


@dataclass(eq=False)
class Conditional:
    branches: list[Branch]
    present: set[str] = field(default_factory=set)
    """The names X for which a branch before the last has the condition `defined X`."""


Node = Text | Directive | Conditional


@dataclass(eq=False)
class Source:
    path: str
    data: bytes
    body: list[Node]
    is_balanced: bool
    """Each `#if` has its `#endif`, with the rest in order between them."""
    is_rewritten: bool = False
    """It came out of raw strings or has a prelude, so a compiler cannot be given the file itself."""

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    @cached_property
    def real_path(self) -> str:
        return os.path.realpath(self.path)

    @cached_property
    def has_hidden_input(self) -> bool:
        return scan(self.data).has_hidden_input

    @cached_property
    def lines(self) -> list[str]:
        return decode(self.data).split("\n")

    @cached_property
    def is_renumbered(self) -> bool:
        names = (node.name for node in descend(self.body) if isinstance(node, Directive))
        return any(name == "line" or name.isdigit() for name in names)

    @cached_property
    def code_words(self) -> frozenset[str]:
        """The tokens outside conditions, except the names being defined."""
        words: set[str] = set()
        for node in descend(self.body):
            if isinstance(node, Text):
                words |= node.words
            elif isinstance(node, Directive) and node.name not in ("undef", "error", "warning"):
                words.update(node.tokens[1:] if node.name == "define" else node.tokens)
        return frozenset(words)

    @cached_property
    def definitions(self) -> list[tuple[str, Macro]]:
        """Those of all branches."""
        defines = (
            node for node in descend(self.body) if isinstance(node, Directive) and node.name == "define"
        )
        return [node.definition for node in defines if node.definition]

    @cached_property
    def tested_words(self) -> frozenset[str]:
        return frozenset(token for branch in branches(self.body) for token in branch.condition)

    @cached_property
    def words(self) -> frozenset[str]:
        return self.code_words | self.tested_words


def descend(body: list[Node]) -> Iterator[Node]:
    for node in body:
        yield node
        if isinstance(node, Conditional):
            for branch in node.branches:
                yield from descend(branch.body)


def branches(body: list[Node]) -> Iterator[Branch]:
    return (branch for node in descend(body) if isinstance(node, Conditional) for branch in node.branches)


def enclosing(body: list[Node], line: int) -> Iterator[Branch]:
    """The branches around a line of code or a directive, the outermost first."""
    for branch in (branch for node in body if isinstance(node, Conditional) for branch in node.branches):
        if any(
            not isinstance(node, Conditional) and node.line <= line <= node.last
            for node in descend(branch.body)
        ):
            yield branch
            yield from enclosing(branch.body, line)
            return


def outermost_untaken(body: list[Node], taken: Container[object]) -> Iterator[Branch]:
    """Those with an `#error` are left out, since they are meant not to be taken."""
    for branch in (branch for node in body if isinstance(node, Conditional) for branch in node.branches):
        if branch in taken:
            yield from outermost_untaken(branch.body, taken)
        elif not branch.rejects:
            yield branch


def parse(path: str, data: bytes, cplusplus: bool) -> Source:
    top: list[Node] = []
    stack: list[Conditional] = []
    is_balanced, depth, ended = True, 0, False
    for first, last, tokens in logical_lines(decode(data), cplusplus):
        body = stack[-1].branches[-1].body if stack else top
        if tokens[0] != "#":
            if ended or not body or not isinstance(text := body[-1], Text):
                body.append(text := Text(first, last, []))
            text.tokens += *tokens, SPACE
            text.last = last
            # Branches that each open a brace leave the count too high, so a brace on its own ends one too.
            depth = max(0, depth + tokens.count("{") - tokens.count("}"))
            ended = without_spaces(tokens) == ["}"] or (not depth and without_spaces(tokens)[-1] in ";}")
            continue
        name, *rest = trimmed(tokens[1:]) or ("",)
        directive = Directive(first, last, name, trimmed(rest))
        if name in _OPENERS:
            stack.append(Conditional([Branch(path, directive)]))
            body.append(stack[-1])
            if len(stack) > MAX_NESTING:
                raise TooLarge(f"conditionals nest more than {MAX_NESTING} deep at {path}:{first}")
        elif name in _ALTERNATIVES and stack and stack[-1].branches[-1].directive.name != "else":
            if tested := stack[-1].branches[-1].present_name:
                stack[-1].present.add(tested)
            stack[-1].branches.append(Branch(path, directive))
            if len(stack[-1].branches) > MAX_BRANCHES:
                raise TooLarge(f"one #if has more than {MAX_BRANCHES:,} branches at {path}:{first}")
        elif name == "endif" and stack:
            stack.pop()
        elif name in (*_ALTERNATIVES, "endif"):
            is_balanced = False
        elif name:
            directive.is_default = name == "define" and any(_lacks(outer, directive) for outer in stack)
            body.append(directive)
    return Source(path, data, top, is_balanced and not stack)


def _lacks(conditional: Conditional, define: Directive) -> bool:
    """Whether the current branch is taken only if the macro that `define` sets is undefined."""
    name = "".join(define.tokens[:1])
    return conditional.branches[-1].absent_name == name or name in conditional.present
