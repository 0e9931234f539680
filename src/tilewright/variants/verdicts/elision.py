"""Shortens the forms of one function by emptying each block that an earlier form already has.

Nothing declared in a block outlives it. So a block's diagnostics depend only on the text before it, not
counting the insides of earlier blocks, and emptying a block does not change the diagnostics of the rest.
"""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from tilewright.variants.compilers.base import Verdict
from tilewright.variants.preprocessor.tokens import Tokens

_UNROLL = re.compile(r"\n#pragma ((?:no)?unroll(?: \d+)?) \('[\w', ]*\)")
# Text that might be lexed differently when printed again, and labels, whose scope is the whole function.
_UNSAFE = re.compile(r"""["'\\#\n]|\bswitch\b|(?:^|[;{}):] |\belse |\bdo )\w+ : |^: """)
_BRACE = re.compile("([{}])")
_MARK = re.compile(r"/\*\d+\*/")
_CONDITIONAL = frozenset(["if", "for", "while"])


class Elided(NamedTuple):
    text: str
    """The text between two braces is one line, numbered alike in all forms that agree up to that point."""
    omitted: dict[int, int]
    """For each elided line, the index of the earlier form that has it."""
    share: float
    """The fraction of the text that remains."""

    def faults(self, own: Verdict, earlier: Sequence[Verdict]) -> Verdict:
        """Its own diagnostics, with those that earlier forms got on the lines that it omits."""
        inherited = (
            diagnostic
            for source in set(self.omitted.values())
            for diagnostic in earlier[source]
            if self.omitted.get(diagnostic.line or 0) == source
        )
        return tuple(sorted([*own, *inherited], key=lambda diagnostic: diagnostic.line or 0))


def printed(tokens: Tokens, number: int, macros: Container[str]) -> str:
    """A preprocessed piece as source that needs no macros, or nothing if that might not mean the same.

    It is marked with its `number`, since the same text elsewhere has its errors on other lines.
    """
    if pragma := _UNROLL.fullmatch(tokens[0]):
        return f'/*{number}*/_Pragma("{pragma[1]}") '
    text = " ".join(tokens) + " "
    is_safe = not _UNSAFE.search(text) and not any(token in macros for token in tokens)
    return re.sub("^|(?<=[{}])", f"/*{number}*/", text) if is_safe else ""


@lru_cache(4096)
def _opens_block(before: str) -> bool:
    """Whether a brace starts statements, and not a list of members or values, after this text in a block."""
    tokens = _MARK.sub("", before).split()
    if not tokens or tokens[-1] != ")":
        return not tokens or tokens[-1] in (";", "else", "do")
    depth = 0
    for index in range(len(tokens) - 1, 0, -1):
        depth += (tokens[index] == ")") - (tokens[index] == "(")
        if not depth:
            return tokens[index - 1] in _CONDITIONAL
    return False


def elided(functions: Iterable[str]) -> Iterator[Elided]:
    # A history is the text so far, with its finished blocks emptied. Its number is that of its last line.
    histories: dict[tuple[int, str, str], int] = {}
    first_with: dict[int, int] = {}
    for number, function in enumerate(functions):
        parts, history, newest = _BRACE.split(function), 0, 0
        kept: list[tuple[int, str, str]] = []
        omitted: dict[int, int] = {}
        # For each open brace, where its inside starts in `kept` and its history, or None if it is no block.
        braces: list[tuple[int, int] | None] = []
        for text, brace in zip(parts[::2], parts[1::2], strict=False):
            history = histories.setdefault((history, text, brace), len(histories) + 1)
            kept.append((history, text, brace))
            if brace == "{":
                is_block = not braces or (braces[-1] and _opens_block(text))
                braces.append((len(kept), history) if is_block else None)
            elif len(braces) > 1 and (block := braces.pop()):
                (start, outside), first = block, first_with.setdefault(history, number)
                if first == number:
                    newest = len(kept)
                elif newest <= start:
                    omitted.update((line, first) for line, _, _ in kept[start:] if line)
                    kept[start:] = [(0, "", "}")]
                history = histories.setdefault((outside, "", ""), len(histories) + 1)
        text = "".join(
            f'\n#line {line} "tw0"\n{text}{brace}' if line else brace for line, text, brace in kept
        )
        yield Elided(text, omitted, sum(len(text) for _, text, _ in kept) / len(function))
