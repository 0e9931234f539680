"""The expressions of `#if`: parsing them, and evaluating them for many variants at once.

Arithmetic is that of 64-bit integers, signed or unsigned as C says.
"""

import operator
import re
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple, Protocol, Self, TypeVar

from tilewright.variants.preprocessor.limits import MAX_CONDITION_TOKENS, TooLarge
from tilewright.variants.preprocessor.macros import PAINT
from tilewright.variants.preprocessor.tokens import NAME


class VariantSet(Protocol):
    """An integer with a bit for each variant, or a decision diagram."""

    def __and__(self, other: Self, /) -> Self: ...
    def __or__(self, other: Self, /) -> Self: ...
    def __invert__(self) -> Self: ...
    def __bool__(self) -> bool: ...


S = TypeVar("S", bound=VariantSet)
K = TypeVar("K")


class Number(NamedTuple):
    value: int | None
    """None for the result of a division by zero."""
    unsigned: bool = False


class Name(NamedTuple):
    name: str
    is_test: bool = False
    """For `defined name`."""


class Operation(NamedTuple):
    symbol: str
    operands: tuple["Expression", ...]


Expression = Number | Name | Operation


class Malformed(Exception):
    """Not an expression."""


class TooComplex(Exception):
    """Tracking every variant exactly would take too long."""


COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}
_PLAIN = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}
_LEVELS = [",", "?", "||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %"]
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}
_INTEGER = re.compile(r"(?:0x([\da-f]+)|0b([01]+)|(0[0-7]*)|([1-9]\d{0,30}))(u?l{0,2}|l{1,2}u)", re.I | re.A)
_CHARACTER = re.compile(r"\\x([\da-fA-F]+)|\\([0-7]{1,3})|\\(.)|(.)")
_ESCAPES = dict(zip("abefnrtv", "\a\b\x1b\f\n\r\t\v", strict=True))
MAX_COMBINATIONS = 200_000
FALSE, TRUE = Number(0), Number(1)


def _wrapped(value: int, unsigned: bool, bits: int = 64) -> Number:
    half = 0 if unsigned else 1 << bits - 1
    return Number((value + half) % (1 << bits) - half, unsigned)


def _character_code(hexadecimal: str, octal: str, escape: str, plain: str) -> int:
    if hexadecimal or octal:
        return int(hexadecimal, 16) if hexadecimal else int(octal, 8)
    return ord(plain or _ESCAPES.get(escape, escape))


def _literal(token: str) -> Number:
    if match := _INTEGER.fullmatch(token.replace("'", "") if token[0].isdigit() else token):
        value = next(
            int(part, base) for part, base in zip(match.groups(), (16, 2, 8, 10), strict=False) if part
        )
        if value >> 64:
            raise Malformed
        return Number(value, "u" in match[5].lower() or value >= 1 << 63)
    if not (match := re.fullmatch(r"(L|u|U|)'(.+)'", token)):
        raise Malformed
    codes = [_character_code(*groups) for groups in _CHARACTER.findall(match[2])]
    if match[1]:
        return Number(codes[-1], match[1] != "L")
    return _wrapped(int.from_bytes(bytes(code % 256 for code in codes)), False, 8 if len(codes) == 1 else 32)


def parse(tokens: list[str], call: Callable[[str, str], Expression] | None = None) -> Expression:
    """From tokens with no spaces. `call` gives the meaning of `name(text)`, which is malformed without it."""
    if len(tokens) > MAX_CONDITION_TOKENS:
        raise TooLarge(f"a condition has more than {MAX_CONDITION_TOKENS:,} tokens")
    stack = ["", *reversed(tokens)]

    def take(expected: str | None = None) -> str:
        if not stack[-1] or expected not in (None, stack[-1]):
            raise Malformed
        return stack.pop()

    def primary() -> Expression:
        token = take()
        if token == "(":
            inner = binary(0)
            take(")")
            return inner
        if token in ("!", "~", "-", "+"):
            return Operation(token, (primary(),))
        if token == "defined":
            closers = [take()] if stack[-1] == "(" else []
            if not NAME.fullmatch(name := take().removeprefix(PAINT)):
                raise Malformed
            if closers:
                take(")")
            return Name(name, is_test=True)
        if not NAME.fullmatch(token.removeprefix(PAINT)):
            return _literal(token)
        if call and stack[-1] == "(":
            inside, depth = [take()], 1
            while depth:
                inside.append(take())
                depth += (inside[-1] == "(") - (inside[-1] == ")")
            return call(token.removeprefix(PAINT), " ".join(inside[1:-1]).replace(PAINT, ""))
        return FALSE if token[0] == PAINT else Name(token)

    def binary(lowest: int) -> Expression:
        left = primary()
        while (level := _PRECEDENCE.get(stack[-1], -1)) >= lowest:
            if (symbol := take()) == "?":
                middle = binary(0)
                take(":")
                left = Operation(symbol, (left, middle, binary(level)))
            else:
                left = Operation(symbol, (left, binary(level + 1)))
        return left

    whole = binary(0)
    if stack[-1]:
        raise Malformed
    return whole


def _apply(symbol: str, *operands: Number) -> Number:
    first, last = operands[0], operands[-1]
    a, b = first.value, last.value
    if symbol == "?":
        unsigned = operands[1].unsigned or last.unsigned
        chosen = None if a is None else operands[1].value if a else b
        return Number(None, unsigned) if chosen is None else _wrapped(chosen, unsigned)
    if symbol in ("&&", "||") and a is not None and bool(a) == (symbol == "||"):
        return Number(int(bool(a)))
    common = first.unsigned or last.unsigned
    is_truth = symbol in ("&&", "||", "!", *COMPARISONS)
    unsigned = not is_truth and {"<<": first.unsigned, ">>": first.unsigned, ",": last.unsigned}.get(
        symbol, common
    )
    if a is None or b is None or (symbol in "/%" and not b):
        return Number(None, unsigned)
    if len(operands) == 1:
        return _wrapped({"!": int(not a), "~": ~a, "-": -a, "+": a}[symbol], unsigned)
    if symbol in ("&&", "||", ","):
        return last if symbol == "," else Number(int(bool(b)))
    if symbol in ("<<", ">>"):
        count = min(abs(b), 64)
        return _wrapped(a << count if (symbol == "<<") == (b >= 0) else a >> count, unsigned)
    if common:
        a, b = a % (1 << 64), b % (1 << 64)
    if symbol in "/%":
        quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        return _wrapped(quotient if symbol == "/" else a - quotient * b, unsigned)
    return _wrapped(int((COMPARISONS.get(symbol) or _PLAIN[symbol])(a, b)), unsigned)


def gather(groups: dict[K, S], key: K, variants: S) -> None:
    """Adds the variants to the key's group, unless there are none."""
    if variants:
        groups[key] = groups[key] | variants if key in groups else variants


def evaluate(expression: Expression, among: S, meaning: Callable[[Name], dict[Number, S]]) -> dict[Number, S]:
    """Each value that it takes, with the variants that give it."""
    results: dict[Number, S] = {}
    match expression:
        case Number():
            return {expression: among}
        case Name():
            for number, variants in meaning(expression).items():
                gather(results, number, variants & among)
        case Operation(symbol, operands):
            # A loop, where a comprehension would take a second frame for each term of a long chain.
            parts, combinations = [], 1
            for operand in operands:
                parts.append(evaluate(operand, among, meaning))
                combinations *= len(parts[-1])
            if combinations > MAX_COMBINATIONS:
                raise TooComplex
            for choice in product(*(part.items() for part in parts)):
                variants = choice[0][1]
                for _, more in choice[1:]:
                    variants &= more
                if variants:
                    gather(results, _apply(symbol, *(number for number, _ in choice)), variants)
    return results


def value_of(expression: Expression, values: dict[str, int]) -> Number:
    """For one variant, which gives every name a value."""
    (number,) = evaluate(expression, 1, lambda leaf: {Number(values[leaf.name]): 1})
    return number


def parts(expression: Expression) -> Iterator[Expression]:
    """The expression and all its subexpressions."""
    stack = [expression]
    while stack:
        yield (part := stack.pop())
        if isinstance(part, Operation):
            stack += reversed(part.operands)
