"""Forms of one function, each without the blocks that an earlier one has.

Nothing declared in a block outlives it. So what is said of a block depends only on the text before it, less
the insides of the blocks there, and what is said of the rest is the same with the block emptied.
"""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from tilewright.variants.compilers.base import Verdict
from tilewright.variants.preprocessor.tokens import Tokens

_UNROLL = re.compile(r"\n#pragma ((?:no)?unroll(?: \d+)?) \('[\w', ]*\)")
# What might be read differently when it is written out again, and labels, which a whole function shares.
_UNSAFE = re.compile(r"""["'\\#\n]|\bswitch\b|(?:^|[;{}):] |\belse |\bdo )\w+ : |^: """)
_BRACE = re.compile("([{}])")
_MARK = re.compile(r"/\*\d+\*/")
_CONDITIONAL = frozenset(["if", "for", "while"])


class Abridged(NamedTuple):
    text: str
    """Each stretch between braces is a line, whose number is the same wherever it follows the same text."""
    omitted: dict[int, int]
    """For each line that it lacks, the earlier form that has it."""
    share: float
    """Of the whole text."""

    def faults(self, own: Verdict, earlier: Sequence[Verdict]) -> Verdict:
        """Two forms that have the same are faulty in the same way."""
        inherited = (
            said
            for source in set(self.omitted.values())
            for said in earlier[source]
            if self.omitted.get(said.line or 0) == source
        )
        return tuple(sorted([*own, *inherited], key=lambda said: said.line or 0))


def written(tokens: Tokens, number: int, macros: Container[str]) -> str:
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
    for place in range(len(tokens) - 1, 0, -1):
        depth += (tokens[place] == ")") - (tokens[place] == "(")
        if not depth:
            return tokens[place - 1] in _CONDITIONAL
    return False


def abridged(functions: Iterable[str]) -> Iterator[Abridged]:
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
        yield Abridged(text, omitted, sum(len(text) for _, text, _ in kept) / len(function))
