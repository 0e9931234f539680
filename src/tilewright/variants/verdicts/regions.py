"""Variants' texts, cut wherever every one of them is between two declarations."""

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
from tilewright.variants.preprocessor.expressions import TooTangled, gather
from tilewright.variants.preprocessor.tokens import Tokens

Fingerprint = tuple[int, int]
"""A text's bytes as a number, and 256 to the power of their count, both modulo a prime."""

_PRIME = 0xB7E151628AED2A6ABF7158809CF4F441
_DEPTHS = dict.fromkeys("{([", 1) | dict.fromkeys("})]", -1)
_ATTRIBUTE = re.compile(r"__attribute__ \( \( (?:[^()]|\([^()]*\))*\) \) ")
_HEAD = re.compile(r"(?:\w+ |\* )+(\w+) \( [^()\n]*\) ")
_LOOPS = "(?:unroll|nounroll|clang loop)"
# What may reach beyond the function that it is in: a pragma that is not a loop's, the preprocessor's counter,
# or an external declaration.
_SPREADING = re.compile(
    rf'\n(?!#pragma {_LOOPS})|\b_Pragma (?!\( "{_LOOPS})|__COUNTER__|\bextern '
    r"|(?:^|[;{}] )(?!return |else |do )\w+ (?:\w+ |\* )*\w+ \( "
)


def joined(parts: Iterable[Fingerprint]) -> Fingerprint:
    """That of the whole, wherever it was cut."""
    whole, whole_scale = 0, 1
    for remainder, scale in parts:
        whole, whole_scale = (whole * scale + remainder) % _PRIME, whole_scale * scale % _PRIME
    return whole, whole_scale


@dataclass(frozen=True)
class _Stretch:
    """What is known of a piece's tokens."""

    fingerprint: Fingerprint
    opening: str
    """The text before its first brace, or all of it."""
    has_brace: bool
    depth: int
    """How many more brackets it opens than it closes."""
    lowest: int
    """The least depth after any closing brace but its last token."""
    closes: bool
    spreads: bool
    spreads_after_brace: bool


@lru_cache(4096)
def _stretch(tokens: Tokens) -> _Stretch:
    text = " ".join(tokens) + " "
    data, brace = text.encode("utf-8", "surrogatepass"), text.find("{")
    depth, lowest = 0, 1 << 30
    for token in filter(_DEPTHS.__contains__, tokens[:-1]):
        depth += _DEPTHS[token]
        lowest = min(lowest, depth) if token == "}" else lowest
    spreads = bool(_SPREADING.search(text))
    return _Stretch(
        fingerprint=(int.from_bytes(data) % _PRIME, pow(256, len(data), _PRIME)),
        opening=text.partition("{")[0],
        has_brace=brace >= 0,
        depth=depth + _DEPTHS.get(tokens[-1], 0),
        lowest=lowest,
        closes=tokens[-1] == "}",
        spreads=spreads,
        spreads_after_brace=spreads and bool(_SPREADING.search(text, max(brace, 0))),
    )


def _function_head(stretches: Sequence[_Stretch]) -> str:
    """Empty unless they are one block, with what comes before it, that has no effect on what follows."""
    head, depth, in_body = "", 0, False
    for stretch in stretches:
        spreads = stretch.spreads if in_body else stretch.has_brace and stretch.spreads_after_brace
        if spreads or (in_body and depth <= 0) or depth + stretch.lowest <= 0:
            return ""
        if not in_body:
            head, in_body = head + stretch.opening, stretch.has_brace
        depth += stretch.depth
    return head if in_body and not depth and stretches[-1].closes else ""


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
    """If it is the definition of one function, and no more."""
    head: str

    @property
    def is_kernel(self) -> bool:
        return bool(self.name) and not {"kernel", "__kernel"}.isdisjoint(self.head.split())


@dataclass(frozen=True)
class Region:
    pieces: list[Piece]
    forms: list[Form]
    form_of: Numbers
    """For each chosen variant."""

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset[str]().union(*(piece.tokens for piece in self.pieces))

    @cached_property
    def declared(self) -> frozenset[str]:
        """At least the names that it declares for the rest of the file."""
        if any(form.spans and not form.name for form in self.forms):
            return self.words
        return frozenset(form.name for form in self.forms if form.name)

    def form(self, variant: int) -> Form:
        return self.forms[int(self.form_of[variant])]


def presence(pieces: Sequence[Piece], rows: Numbers, total: int) -> NDArray[np.bool_]:
    """For each of some rows, whether it has each piece."""
    columns = {bits: from_bits(bits, total)[rows] for bits in {piece.variants for piece in pieces}}
    return np.array([columns[piece.variants] for piece in pieces], bool).reshape(len(pieces), len(rows)).T


def regions(expansion: Expansion, chosen: Numbers, most: int) -> list[Region]:
    """Of the `chosen` rows, numbered here from 0. `TooTangled` says that one has over `most` forms."""
    total, found = expansion.everyone.bit_length(), []
    for pieces in _cut(expansion.pieces, expansion.everyone & ~expansion.rejected):
        columns = (from_bits(bits, total)[chosen] for bits in {piece.variants for piece in pieces})
        firsts, form_of = classes(columns, len(chosen))
        if len(firsts) > most:
            raise TooTangled
        stretches, spans = [_stretch(piece.tokens) for piece in pieces], [piece.span for piece in pieces]
        forms = []
        for row in map(np.ndarray.tolist, presence(pieces, chosen[firsts], total)):
            present = list(compress(stretches, row))
            name = _function_name(head := _function_head(present))
            fingerprint = joined(stretch.fingerprint for stretch in present)
            forms.append(Form(fingerprint, tuple(compress(spans, row)), name, head if name else ""))
        found.append(Region(pieces, forms, form_of))
    return found


def _cut(pieces: Sequence[Piece], everyone: int) -> Iterator[list[Piece]]:
    """The last is what follows the last cut, even if that is nothing."""
    # A state is the depth in brackets, and whether a declaration is under way.
    states = {(0, False): everyone}
    region: list[Piece] = []
    for _, alternatives in groupby(
        (piece for piece in pieces if piece.variants & everyone), attrgetter("span")
    ):
        for piece in alternatives:
            region.append(piece)
            last, step, before, states = piece.tokens[-1], _stretch(piece.tokens).depth, states, {}
            for (depth, is_open), variants in before.items():
                gather(states, (depth, is_open), variants & ~piece.variants)
                is_open = is_open if last[0] == "\n" else last not in (";", "}")
                gather(states, (depth + step, is_open), variants & piece.variants)
        if states.keys() == {(0, False)}:
            yield region
            region = []
    yield region
