"""From a design's text to the design."""

import difflib
import re
from collections import deque
from dataclasses import MISSING, fields
from typing import Any

from tilewright.sparse.graph.design import Design, Fork, Graph, Leaf, Then
from tilewright.sparse.graph.operators import (
    OPERATORS,
    SUMS,
    Bands,
    Blocks,
    ByColumn,
    Cpu,
    Gpu,
    Operator,
    Panels,
    Sort,
    Split,
    Thread,
    Warp,
    refusal,
)

_LONGEST_TEXT = 20_000
MAX_OPERATORS = 100
_TOKEN = re.compile(r"([a-z_]++)\s*+(?:\(([^(){}]*)\)|(?!\())|([{}])|[\s>\ufeff]+|(\w*\s*\(|.)")
Token = Operator | tuple[str, ...] | str
"""An operator, the levels of a `sum`, or a brace."""


def parse(text: str, default: Gpu | Cpu) -> Design:
    """`default` is the execution of a text that names none."""
    if len(text) > _LONGEST_TEXT:
        raise refusal(f"it has {len(text):,} characters, and the limit is {_LONGEST_TEXT:,}")
    tokens: deque[Token] = deque()
    for match in _TOKEN.finditer(re.sub(r"#[^\r\n]*", "", text).lower()):
        name, arguments, brace, stray = match.groups("")
        if stray:
            raise refusal(f"cannot make sense of {stray!r}; write operators as name(key=value), joined by >")
        if name or brace:
            tokens.append(brace or _operator(name, arguments))
    if len(tokens) > MAX_OPERATORS:
        raise refusal(f"it has more than {MAX_OPERATORS} operators")
    if tokens and isinstance(first := tokens[0], Gpu | Cpu):
        default = first
        tokens.popleft()
    graph = _graph(tokens)
    if tokens:
        raise refusal(f"{_text(tokens[0])} comes after the end of the graph")
    return Design(default, graph)


def _text(token: Token) -> str:
    return f"sum({', '.join(token)})" if isinstance(token, tuple) else str(token)


def _operator(name: str, arguments: str) -> Token:
    words = [word.strip() for word in arguments.split(",") if word.strip()]
    if name == "sum":
        if unknown := [word for word in words if word not in SUMS]:
            raise refusal(f"sum has no level {unknown[0]!r}; it takes {', '.join(SUMS)}")
        return tuple(words)
    if name not in OPERATORS:
        known = [*OPERATORS, "sum"]
        close = difflib.get_close_matches(name, known, 1)
        raise refusal(f"there is no operator {name!r}; use {' '.join(close) or ', '.join(known)}")
    kind = OPERATORS[name]
    required = [field.name for field in fields(kind) if field.default is MISSING]
    given: dict[str, Any] = {}
    for index, word in enumerate(words):
        key, equals, value = (side.strip() for side in word.partition("="))
        if not equals and key in kind.allowed:
            value = "true"
        elif not equals and index < len(required):
            key, value = required[index], key
        if key not in kind.allowed:
            takes = ", ".join(f"{each}=" for each in kind.allowed) or "nothing"
            raise refusal(f"{name} does not take {word!r}; it takes {takes}")
        if key in given:
            raise refusal(f"{name} has {key}= twice")
        number = re.fullmatch(r"[0-9][0-9_]{0,15}", value)
        given[key] = (
            int(value.replace("_", "")) if number else {"true": True, "false": False}.get(value, value)
        )
    if missing := [key for key in required if key not in given]:
        raise refusal(f"{name} needs {missing[0]}=")
    return kind(**given)


def _graph(tokens: deque[Token]) -> Graph:
    first = tokens[0] if tokens else None
    if isinstance(first, Blocks | Sort | Panels):
        tokens.popleft()
        return Then(first, _graph(tokens))
    if isinstance(first, Bands | Split):
        tokens.popleft()
        return Fork(first, _branch(tokens, first), _branch(tokens, first))
    return _leaf(tokens)


def _branch(tokens: deque[Token], fork: Operator) -> Graph:
    if tokens and tokens.popleft() == "{":
        graph = _graph(tokens)
        if tokens and tokens.popleft() == "}":
            return graph
    raise refusal(f"{fork} needs two designs after it, each in braces: {fork} {{ ... }} {{ ... }}")


def _leaf(tokens: deque[Token]) -> Leaf:
    found: dict[str, Any] = {}
    while tokens and not isinstance(token := tokens[0], str):
        tokens.popleft()
        if isinstance(token, Gpu | Cpu):
            raise refusal(f"{token} must come first, and once")
        if isinstance(token, Blocks | Sort | Panels | Bands | Split):
            raise refusal(f"{token} acts on a whole matrix, so it must come before the operators of a part")
        role = "sums" if isinstance(token, tuple) else token.name()
        role = "unit" if isinstance(token, Warp | Thread | ByColumn) else role
        if role in found:
            raise refusal(f"one part cannot have both {_text(found[role])} and {_text(token)}")
        found[role] = token
    if "unit" not in found:
        raise refusal("a part must say who takes its entries: add warp(...), thread(...) or by_column(...)")
    return Leaf(**found)
