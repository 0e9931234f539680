"""Cuts the preprocessed text into regions, at points where every variant is between two declarations.

The different texts that variants give one region are its forms.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import compress, groupby
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from tilewright.variants.planning.axes import Numbers, classes, from_bits
from tilewright.variants.preprocessor.expansion import Expansion, Piece, Span
from tilewright.variants.preprocessor.expressions import TooComplex, gather
from tilewright.variants.preprocessor.tokens import Tokens

Fingerprint = tuple[int, int]
"""A Rabin-Karp hash: a text's bytes as a number, and 256 to the power of their count, modulo a prime."""

_PRIME = 0xB7E151628AED2A6ABF7158809CF4F441
_DEPTHS = dict.fromkeys("{([", 1) | dict.fromkeys("})]", -1)
_ATTRIBUTE = re.compile(r"__attribute__ \( \( (?:[^()]|\([^()]*\))*\) \) ")
_HEAD = re.compile(r"(?:\w+ |\* )+(\w+) \( [^()\n]*\) ")
_LOOPS = "(?:unroll|nounroll|clang loop)"
# What can affect code outside its function: a pragma other than a loop's, `__COUNTER__`, or an external
# declaration.
_LEAKING = re.compile(
    rf'\n(?!#pragma {_LOOPS})|\b_Pragma (?!\( "{_LOOPS})|__COUNTER__|\bextern '
    r"|(?:^|[;{}] )(?!return |else |do )\w+ (?:\w+ |\* )*\w+ \( "
)


def joined(parts: Iterable[Fingerprint]) -> Fingerprint:
    """The fingerprint of the concatenated texts, which does not depend on where they were cut."""
    whole, whole_scale = 0, 1
    for remainder, scale in parts:
        whole, whole_scale = (whole * scale + remainder) % _PRIME, whole_scale * scale % _PRIME
    return whole, whole_scale


@dataclass(frozen=True)
class _PieceSummary:
    """What is needed of a piece's tokens to recognise a function definition."""

    fingerprint: Fingerprint
    opening: str
    """The text before its first brace, or all of it."""
    has_brace: bool
    depth: int
    """How many more brackets it opens than it closes."""
    lowest: int
    """The least depth after any closing brace but its last token."""
    closes: bool
    leaks: bool
    leaks_after_brace: bool


@lru_cache(4096)
def _summary(tokens: Tokens) -> _PieceSummary:
    text = " ".join(tokens) + " "
    data, brace = text.encode("utf-8", "surrogatepass"), text.find("{")
    depth, lowest = 0, 1 << 30
    for token in filter(_DEPTHS.__contains__, tokens[:-1]):
        depth += _DEPTHS[token]
        lowest = min(lowest, depth) if token == "}" else lowest
    leaks = bool(_LEAKING.search(text))
    return _PieceSummary(
        fingerprint=(int.from_bytes(data) % _PRIME, pow(256, len(data), _PRIME)),
        opening=text.partition("{")[0],
        has_brace=brace >= 0,
        depth=depth + _DEPTHS.get(tokens[-1], 0),
        lowest=lowest,
        closes=tokens[-1] == "}",
        leaks=leaks,
        leaks_after_brace=leaks and bool(_LEAKING.search(text, max(brace, 0))),
    )


def _function_head(summaries: Sequence[_PieceSummary]) -> str:
    """The signature, if the pieces are one function definition that cannot affect later code; else ""."""
    head, depth, in_body = "", 0, False
    for summary in summaries:
        leaks = summary.leaks if in_body else summary.has_brace and summary.leaks_after_brace
        if leaks or (in_body and depth <= 0) or depth + summary.lowest <= 0:
            return ""
        if not in_body:
            head, in_body = head + summary.opening, summary.has_brace
        depth += summary.depth
    return head if in_body and not depth and summaries[-1].closes else ""


@lru_cache(4096)
def _function_name(head: str) -> str | None:
    match = _HEAD.fullmatch(_ATTRIBUTE.sub("", head))
    return match[1] if match else None


@dataclass(frozen=True)
class Form:
    """A region as some variants have it."""

    fingerprint: Fingerprint
    spans: tuple[Span, ...]
    name: str | None
    """The function's name, if the form is exactly one function definition."""
    head: str

    @property
    def is_kernel(self) -> bool:
        return bool(self.name) and not {"kernel", "__kernel"}.isdisjoint(self.head.split())


@dataclass(frozen=True)
class Region:
    pieces: list[Piece]
    forms: list[Form]
    form_of: Numbers
    """For each variant, the index of its form."""

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset[str]().union(*(piece.tokens for piece in self.pieces))

    @cached_property
    def declared(self) -> frozenset[str]:
        """A superset of the names that it declares for the rest of the file."""
        if any(form.spans and not form.name for form in self.forms):
            return self.words
        return frozenset(form.name for form in self.forms if form.name)

    def form(self, variant: int) -> Form:
        return self.forms[int(self.form_of[variant])]


def presence(pieces: Sequence[Piece], rows: Numbers, total: int) -> NDArray[np.bool_]:
    """For each of some rows, whether it has each piece."""
    columns = {bits: from_bits(bits, total)[rows] for bits in {piece.variants for piece in pieces}}
    return np.array([columns[piece.variants] for piece in pieces], bool).reshape(len(pieces), len(rows)).T


def regions(expansion: Expansion, chosen: Numbers, limit: int) -> list[Region]:
    """The regions of the `chosen` rows. Raises `TooComplex` if one has more than `limit` forms."""
    total, found = expansion.universe.bit_length(), []
    for pieces in _cut(expansion.pieces, expansion.universe & ~expansion.rejected):
        columns = (from_bits(bits, total)[chosen] for bits in {piece.variants for piece in pieces})
        firsts, form_of = classes(columns, len(chosen))
        if len(firsts) > limit:
            raise TooComplex
        summaries, spans = [_summary(piece.tokens) for piece in pieces], [piece.span for piece in pieces]
        forms = []
        for row in map(np.ndarray.tolist, presence(pieces, chosen[firsts], total)):
            present = list(compress(summaries, row))
            name = _function_name(head := _function_head(present))
            fingerprint = joined(summary.fingerprint for summary in present)
            forms.append(Form(fingerprint, tuple(compress(spans, row)), name, head if name else ""))
        found.append(Region(pieces, forms, form_of))
    return found


def _cut(pieces: Sequence[Piece], universe: int) -> Iterator[list[Piece]]:
    """The pieces of each region. The last region is what follows the last cut, and may be empty."""
    # A state is the depth in brackets, and whether a declaration is under way.
    states = {(0, False): universe}
    region: list[Piece] = []
    for _, alternatives in groupby(
        (piece for piece in pieces if piece.variants & universe), attrgetter("span")
    ):
        for piece in alternatives:
            region.append(piece)
            last, step, before, states = piece.tokens[-1], _summary(piece.tokens).depth, states, {}
            for (depth, is_open), variants in before.items():
                gather(states, (depth, is_open), variants & ~piece.variants)
                is_open = is_open if last[0] == "\n" else last not in (";", "}")
                gather(states, (depth + step, is_open), variants & piece.variants)
        if states.keys() == {(0, False)}:
            yield region
            region = []
    yield region
