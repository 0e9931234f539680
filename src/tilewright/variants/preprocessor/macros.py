"""Macros and their expansion."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Literal

from tilewright.variants.preprocessor.limits import MAX_EXPANDED_TOKENS, TooLarge
from tilewright.variants.preprocessor.tokens import NAME, SPACE, Tokens, tokenize, trimmed, without_spaces

Origin = Literal["outside", "default", "file", "compiler"]
PAINT = "\uffff"
"""Precedes a name that was met within its own expansion, and so is never expanded."""
_END = "\ufffe"
_CHARACTERS_PER_TOKEN = 16


@dataclass(frozen=True, eq=False)
class Macro:
    """One definition of a name. A `body` of None means that the name is undefined."""

    body: Tokens | None
    origin: Origin
    parameters: Tokens | None = None
    variadic: bool = False

    def head(self, name: str) -> str:
        """What `#define` has before the body."""
        if self.parameters is None:
            return name
        return (
            f"{name}({','.join(self.parameters).removesuffix('__VA_ARGS__')}{'...' if self.variadic else ''})"
        )


UNSET = Macro(None, "outside")
REMOVED = Macro(None, "file")


class Unexpandable(Exception):
    """The compiler will reject this expansion, or it uses something that is not implemented here."""


class Unfinished(Unexpandable):
    """The tokens end in the middle of a macro call."""


def check_expansion(tokens: int) -> None:
    if tokens > MAX_EXPANDED_TOKENS:
        raise TooLarge(f"its macros expand to more than {MAX_EXPANDED_TOKENS:,} tokens")


def parse_definition(tokens: Tokens, origin: Origin) -> tuple[str, Macro] | None:
    """The name and macro from the tokens after `#define`, or None if they are malformed."""
    if not tokens or not NAME.fullmatch(tokens[0]) or tokens[0] == "defined":
        return None
    parameters, variadic, rest = None, False, tokens[1:]
    if rest[:1] == ("(",):
        if ")" not in rest:
            return None
        listed, rest = without_spaces(rest[1 : rest.index(")")]), rest[rest.index(")") + 1 :]
        if variadic := listed[-1:] == ["..."]:
            listed[-1:] = ["__VA_ARGS__"] if listed[-2:-1] in ([], [","]) else []
        parameters = tuple(listed[::2])
        if " ".join(listed) != " , ".join(parameters) or not all(map(NAME.fullmatch, parameters)):
            return None
    # White space round ## and after # means nothing.
    body = [
        token
        for before, token, after in zip(("", *rest), rest, (*rest[1:], ""), strict=False)
        if token != SPACE or not ("##" in (before, after) or before == "#")
    ]
    tokens, ends = (tokens[0], *trimmed(body)), without_spaces(body)[:1] + without_spaces(body)[-1:]
    if "##" in ends or len(set(parameters or ())) < len(parameters or ()):
        return None
    operands = {after for token, after in zip(body, [*body[1:], ""], strict=False) if token == "#"}
    if parameters is not None and not operands <= {*parameters, "__VA_OPT__"}:
        return None
    return tokens[0], Macro(tokens[1:], origin, parameters, variadic)


class Expander:
    """`lookup` is asked about the tokens that are in `names`, at the moment each is met."""

    def __init__(
        self,
        names: Container[str],
        lookup: Callable[[str], Macro],
        cplusplus: bool,
        pastes: dict[str, tuple[str, str]],
    ) -> None:
        """Each token that `##` makes is recorded in `pastes`, with its operands."""
        self._names, self._lookup, self._cplusplus, self._pastes = names, lookup, cplusplus, pastes
        self._disabled: set[str] = set()
        self.made = 0
        """Tokens so far. One that is made by `#` or `##` counts once for each of its characters."""

    def _count(self, tokens: int) -> None:
        self.made += tokens
        check_expansion(self.made)

    def text(self, tokens: Sequence[str], is_last: bool) -> list[str]:
        """Expands code. Unless it `is_last`, a macro name at its end may get arguments from later text."""
        return self._scan(tokens, is_last, None)

    def condition(self, tokens: Sequence[str], keeps: Callable[[str], bool]) -> list[str]:
        """Expands a condition, except the operand of `defined` and the top-level names that `keeps`."""
        return self._scan(tokens, True, keeps)

    def _scan(self, tokens: Sequence[str], is_last: bool, keeps: Callable[[str], bool] | None) -> list[str]:
        names, disabled = self._names, self._disabled
        done: list[str] = []
        stack = list(reversed(tokens))
        while stack:
            token = stack.pop()
            if token[0] == _END:
                disabled.discard(token[1:])
            elif keeps and token == "defined":
                done.append(token)
                while self._peek(stack) == "(" and done[-1] != "(":
                    done.append(stack.pop())
                done += [stack.pop()] if stack else []
            elif keeps and token == "__has_include" and self._peek(stack) == "(":
                (header,) = self._arguments(stack, 1)
                is_spelled = header and header[0][0] in '"<'
                done += token, "(", "".join(header if is_spelled else self._scan(header, True, None)), ")"
            elif token not in names:
                done.append(token)
            elif token in disabled:
                done.append(PAINT + token)
            elif (keeps and keeps(token)) or (macro := self._lookup(token)).body is None:
                done.append(token)
            elif macro.parameters is not None and (following := self._peek(stack)) != "(":
                if following is None and not is_last:
                    raise Unfinished
                done += token, SPACE
            else:
                body = self._substitute(macro, stack)
                self._count(len(body) + 1 + sum(map(len, body)) // _CHARACTERS_PER_TOKEN)
                disabled.add(token)
                stack.append(_END + token)
                stack += reversed(body)
        return done

    def _peek(self, stack: list[str]) -> str | None:
        while stack and (stack[-1] == SPACE or stack[-1][0] == _END):
            self._disabled.discard(stack.pop()[1:])
        return stack[-1] if stack else None

    def _arguments(self, stack: list[str], limit: int | None) -> list[Tokens]:
        """Pops a call's arguments and parentheses. After `limit` arguments, commas no longer separate."""
        stack.pop()
        arguments: list[list[str]] = [[]]
        depth = 0
        while stack:
            token = stack.pop()
            depth += (token == "(") - (token == ")")
            if depth < 0:
                return [trimmed(argument) for argument in arguments]
            if token[0] == _END:
                self._disabled.discard(token[1:])
            elif token == "," and not depth and len(arguments) != limit:
                arguments.append([])
            else:
                arguments[-1].append(PAINT + token if token in self._disabled else token)
        raise Unfinished

    def _substitute(self, macro: Macro, stack: list[str]) -> Sequence[str]:
        assert macro.body is not None
        if macro.parameters is None:
            return self._fill(macro.body, {}, None) if "##" in macro.body else macro.body
        count = len(macro.parameters)
        arguments = self._arguments(stack, count if macro.variadic else None)
        if macro.variadic and len(arguments) == count - 1:
            arguments.append(())
        if len(arguments) != count and (count or arguments != [()]):
            raise Unexpandable
        rest = macro.parameters[-1] if macro.variadic else None
        return self._fill(macro.body, dict(zip(macro.parameters, arguments, strict=False)), rest)

    def _fill(self, body: Tokens, arguments: dict[str, Tokens], rest: str | None) -> list[str]:
        """An empty string stands for an empty operand of ## until the end."""
        filled: list[str] = []
        expanded: dict[str, list[str]] = {}
        for index, token in enumerate(body):
            before, after = body[index - 1] if index else "", body[index + 1 : index + 2]
            if rest and token == "__VA_OPT__":
                raise Unexpandable
            if token == "##" or (arguments and before == "#"):
                continue
            part: Sequence[str] = (token,)
            if arguments and token == "#":
                part = (_quoted(arguments.get(after[0], ())),)
                self._count(len(part[0]))
            elif token in arguments and "##" in (before, *after):
                part = arguments[token] or ("",)
            elif token in arguments:
                if token not in expanded:
                    self._count(len(arguments[token]))
                    expanded[token] = self._scan(arguments[token], True, None)
                part = expanded[token]
            check_expansion(len(filled) + len(part))
            if before != "##":
                filled += part
            elif token == rest and filled[-1] == ",":
                filled[-1:] = [",", *part] if arguments[token] else [""]
            else:
                filled[-1:] = self._pasted(filled[-1], part[0]), *part[1:]
        return [token for token in filled if token]

    def _pasted(self, left: str, right: str) -> str:
        if not left or not right:
            return left + right
        joined = (left + right).replace(PAINT, "")
        self._count(len(joined))
        if not NAME.fullmatch(joined) and len(tokenize(joined, self._cplusplus)) != 1:
            raise Unexpandable
        self._pastes[joined] = left.replace(PAINT, ""), right.replace(PAINT, "")
        return joined


def _quoted(tokens: Tokens) -> str:
    kept = [
        token for before, token in zip(("", *tokens), tokens, strict=False) if (before, token) != (SPACE,) * 2
    ]
    escaped = (
        token.replace("\\", "\\\\").replace('"', '\\"') if token[-1] in "\"'" else token for token in kept
    )
    return '"' + "".join(escaped).replace(PAINT, "") + '"'
