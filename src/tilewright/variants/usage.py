"""What a name seems to be, from the tokens around its uses."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from tilewright.variants.preprocessor.source import Directive, Source, Text, descend
from tilewright.variants.preprocessor.tokens import NAME, without_spaces

Role = Literal["type", "qualifier", "function", "value"]
BUILTIN_TYPE = re.compile(r"(?:u?(?:char|short|int|long)|half|float|double)(?:[2348]|16)?|void|bool|size_t")
_QUALIFIERS = frozenset(
    prefix + word
    for prefix in ("", "__")
    for word in (
        *("const", "volatile", "restrict", "static", "inline", "extern", "typedef", "register", "kernel"),
        *("global", "local", "private", "constant", "read_only", "write_only"),
        *("global__", "device__", "shared__", "constant__", "restrict__"),
    )
)
_KEYWORDS = frozenset(
    ["return", "else", "case", "sizeof", "goto", "do", "new", "if", "for", "while", "switch"]
)
_MAX_STATEMENT = 200
_ASSIGNMENT = re.compile(r"(?:[-+*/%&|^]|<<|>>)?=|\+\+|--")


def _is_name(token: str) -> bool:
    return bool(NAME.fullmatch(token)) and token not in _KEYWORDS and token not in _QUALIFIERS


class Use(NamedTuple):
    tokens: Sequence[str]
    place: int

    def at(self, offset: int) -> str:
        """The token so far from the name, or "" past either end."""
        return self.tokens[index] if 0 <= (index := self.place + offset) < len(self.tokens) else ""

    def _skipping_qualifiers(self, step: int) -> int:
        offset = step
        while self.at(offset) in _QUALIFIERS:
            offset += step
        return offset

    @property
    def _is_in_declaration(self) -> bool:
        """Whether its statement starts with a type and a name, and it is outside any brackets there."""
        depth, start = 0, 0
        while self.at(start - 1) not in (";", "{", "}", "") and depth >= 0 and start > -_MAX_STATEMENT:
            start -= 1
            depth += (self.at(start) in (")", "]")) - (self.at(start) in ("(", "["))
        head = [token for offset in range(start, 0) if (token := self.at(offset)) not in {"*", *_QUALIFIERS}]
        return not depth and len(head) > 2 and all(map(_is_name, head[:2]))

    @property
    def _is_among_parameters(self) -> bool:
        """Whether it is directly inside the brackets of a function's head."""

        def past_bracket(step: int) -> str:
            depth = 0
            for offset in range(step, step * _MAX_STATEMENT, step):
                depth += step * ((self.at(offset) == "(") - (self.at(offset) == ")"))
                if depth < 0:
                    return self.at(offset + step)
            return ""

        return past_bracket(1) == "{" and _is_name(past_bracket(-1))

    @property
    def declares(self) -> bool:
        """Whether the name is declared or assigned here, and so is no macro of the host's."""
        start = self._skipping_qualifiers(-1)
        before, after = self.at(start), self.at(1)
        if _ASSIGNMENT.fullmatch(after) and before != "*":
            return True
        if before == "*":
            outside = self.at(start - 2)
            is_type = (
                BUILTIN_TYPE.fullmatch(self.at(start - 1)) or outside in _QUALIFIERS or _is_name(outside)
            )
            return _is_name(self.at(start - 1)) and bool(
                is_type or outside in (";", "{", "}") or self._is_among_parameters
            )
        if before == "," and after in tuple(";,["):
            return self._is_in_declaration
        return (_is_name(before) and after in tuple(";,[(){")) or (before, after) == ("}", ";")

    @property
    def arguments(self) -> int:
        """The number in the call that follows the name."""
        depth, count = 0, int(self.at(2) != ")")
        for token in self.tokens[self.place + 1 :]:
            depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
            count += (token, depth) == (",", 1)
            if not depth:
                break
        return count

    @property
    def role(self) -> Role | None:
        """None where it could as well be a type as a value."""
        end = self._skipping_qualifiers(1)
        before, after = self.at(-1), self.at(end)
        if after in _KEYWORDS or (
            _is_name(after)
            and (BUILTIN_TYPE.fullmatch(after) or _is_name(self.at(end + 1)) or self.at(end + 1) == "*")
        ):
            return "qualifier"
        if after == "(":
            return "function"
        is_pointer = after == "*" and (self.at(end + 1) in (")", *_QUALIFIERS) or before in (";", "{", "}"))
        is_pointer |= after == "*" and before in ("(", ",") and self._is_among_parameters
        if _is_name(after) or is_pointer or before in _QUALIFIERS:
            return "type"
        if (before, after) == ("(", ")"):
            following = self.at(end + 1)
            is_operand = following == "(" or _is_name(following) or following[:1].isdigit()
            return "type" if is_operand and not NAME.fullmatch(self.at(-2).removeprefix("return")) else None
        return None if after == "*" and before in ("(", ",", "") else "value"


class Usage:
    """The uses of each name in some runs of tokens."""

    def __init__(self, runs: Iterable[Sequence[str]]) -> None:
        self._runs = list(runs)
        self._words = [frozenset(tokens) for tokens in self._runs]
        self.names = frozenset(filter(NAME.fullmatch, frozenset[str]().union(*self._words)))
        self._places: dict[str, list[int]] = {}
        for number, words in enumerate(self._words):
            for name in words & self.names:
                self._places.setdefault(name, []).append(number)

    def of(self, name: str) -> Iterator[Use]:
        """Its uses, except as a member."""
        for tokens in (self._runs[number] for number in self._places.get(name, ())):
            place = -1
            for _ in range(tokens.count(name)):
                if (use := Use(tokens, place := tokens.index(name, place + 1))).at(-1) not in (".", "->"):
                    yield use

    def is_declared(self, name: str) -> bool:
        return any(use.declares for use in self.of(name))

    def defines_function(self, name: str) -> bool:
        return any(use.declares and use.at(1) == "(" for use in self.of(name))

    def role(self, name: str) -> Role | None:
        roles = Counter(filter(None, (use.role for use in self.of(name))))
        return "type" if "type" in roles else max(roles, key=roles.__getitem__, default=None)

    def arguments(self, name: str) -> set[int]:
        """The numbers of arguments that it is called with."""
        return {use.arguments for use in self.of(name) if use.at(1) == "("}


def written_runs(sources: Iterable[Source]) -> Iterator[list[str]]:
    """The code and the macros' bodies in all branches, with a macro's parameters replaced by 0."""
    for node in (node for source in sources for node in descend(source.body)):
        if isinstance(node, Text):
            yield without_spaces(node.tokens)
        elif isinstance(node, Directive) and node.name == "define" and node.definition:
            macro = node.definition[1]
            yield [
                "0" if token in (macro.parameters or ()) else token
                for token in without_spaces(macro.body or ())
            ]
