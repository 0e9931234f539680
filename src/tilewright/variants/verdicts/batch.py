"""Splits variants into units, each of which gets a verdict of its own.

A unit is a variant's whole text or, with Clang's OpenCL front end, one region of it. There the diagnostics of
a function depend only on the function, the other declarations before it, and the signatures of the functions
that it calls. A file's kernels mostly depend on different macros, so there are far fewer units than texts.
"""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.variants.planning.axes import Grid, Numbers, Rows, Setting, classes, from_bits
from tilewright.variants.preprocessor.expansion import Expansion
from tilewright.variants.preprocessor.expressions import TooComplex
from tilewright.variants.verdicts.regions import joined, regions

_BLOCK = 256


class Unit(NamedTuple):
    text: str
    key: str
    """A digest of its text and context but not its position, so a pass survives a new comment above it."""
    positioned_key: str
    """Also covers its position in the source, for a verdict that has line numbers."""
    context: str = ""
    """A digest of everything else that its verdict depends on."""


class Units(NamedTuple):
    distinct: list[Unit]
    of: Numbers
    """Indices into `distinct`: a row for each variant, and a column for each region (one for whole texts)."""


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def cover(keys: Numbers, needed: NDArray[np.bool_]) -> list[int]:
    """Greedy set cover: a few rows of `keys` that together contain every `needed` key that any row has."""
    needed, rows = needed.copy(), np.arange(len(keys))
    picks: list[int] = []
    while (gains := needed[keys[rows]].sum(axis=1)).any():
        enough = np.ceil(0.9 * gains.max())
        good, rows = rows[gains >= enough], rows[gains > 0]
        for block in np.split(good, range(_BLOCK, len(good), _BLOCK)):
            while len(block := block[needed[keys[block]].sum(axis=1) >= enough]):
                picks.append(int(block[0]))
                needed[keys[block[0]]] = False
    return picks


class Batch:
    """Some rows, preprocessed. Its variants are the rows that reach no `#error`, numbered from 0.

    Raises `TooComplex` if a region or the whole text has more than `limit` forms. With `by_position`, which
    warnings need, equal texts at different positions in the source are different units.
    """

    def __init__(
        self, grid: Grid, rows: Rows, expansion: Expansion, limit: int, by_position: bool, in_parts: bool
    ) -> None:
        self.grid, self.rows, self.expansion, self.in_parts = grid, rows, expansion, in_parts
        self.accepted = np.flatnonzero(~from_bits(expansion.rejected, len(rows)))
        self.regions = regions(expansion, self.accepted, limit)
        self._limit, self._by_position = limit, by_position
        self._files = _digest([(path, source.digest) for path, source in expansion.sources.items()])
        numbered = {
            span: number
            for number, span in enumerate(dict.fromkeys(piece.span for piece in expansion.pieces))
        }
        self._files += _digest(list(numbered))
        # If a new header could shadow an old one, the keys change, and the compiler shows which it takes.
        self._ambiguous = _digest(sorted(expansion.environment.ambiguous))
        self._positions = [
            [_digest(*map(numbered.get, form.spans)) for form in region.forms] for region in self.regions
        ]
        self.units = self._parts() if in_parts else self.wholes

    def definitions(self, variant: int) -> tuple[Setting, ...]:
        return self.grid.definitions(self.rows[self.accepted[variant]].tolist())

    def _classes(self, columns: Sequence[Numbers], limit: int) -> tuple[list[int], Numbers]:
        firsts, numbers = classes(columns, len(self.accepted))
        if len(firsts) > limit:
            raise TooComplex
        return firsts.tolist(), numbers

    def _unit(self, text: object, positions: Sequence[str], context: str = "") -> Unit:
        digest = _digest(text, context, self._ambiguous)
        placed = _digest(digest, positions, self._files)
        return Unit(digest, placed if self._by_position else digest, placed, context)

    @cached_property
    def wholes(self) -> Units:
        columns = [region.form_of for region in self.regions]
        firsts, numbers = self._classes(columns, len(self.rows) if self.in_parts else self._limit)
        units = []
        for row in np.stack(columns, axis=1)[firsts].tolist():
            text = joined(
                region.forms[form].fingerprint for region, form in zip(self.regions, row, strict=True)
            )
            units.append(
                self._unit(
                    text, [positions[form] for positions, form in zip(self._positions, row, strict=True)]
                )
            )
        return Units(units, numbers[:, None])

    def _parts(self) -> Units:
        units: list[Unit] = []
        columns = []
        # A prefix is a digest of the declarations so far, without function definitions. Prefixes and
        # signatures are each held as a list of the distinct ones, and every variant's index into it.
        prefixes, prefix_of = [""], np.zeros(len(self.accepted), np.intp)
        functions: list[tuple[set[str], list[str], Numbers]] = []
        for region, positions in zip(self.regions, self._positions, strict=True):
            named = [
                (heads, head_of) for names, heads, head_of in functions if not names.isdisjoint(region.words)
            ]
            firsts, numbers = self._classes(
                [region.form_of, prefix_of, *(head_of for _, head_of in named)], self._limit
            )
            columns.append(numbers + len(units))
            following = []
            for first in firsts:
                form, prefix = region.form(first), prefixes[prefix_of[first]]
                context = prefix + "".join(heads[head_of[first]] for heads, head_of in named)
                units.append(self._unit(form.fingerprint, [positions[region.form_of[first]]], context))
                following.append(prefix if form.name or not form.spans else units[-1].text)
            prefixes, prefix_of = _numbered(following, numbers)
            if names := {form.name for form in region.forms if form.name}:
                functions.append((names, *_numbered([form.head for form in region.forms], region.form_of)))
        return Units(units, np.stack(columns, axis=1))

    @cached_property
    def key_numbers(self) -> Numbers:
        """For each unit, a number that is equal for units with equal keys."""
        return _numbered([unit.key for unit in self.units.distinct], np.arange(len(self.units.distinct)))[1]

    @cached_property
    def compilations(self) -> int:
        """How many whole variants must be compiled to see every unit."""
        return len(cover(self.key_numbers[self.units.of], np.ones(len(self.key_numbers), bool)))

    def is_within(self, cap: int) -> bool:
        """Whether it takes at most `cap` compilations. Each has a new unit, which often settles that."""
        return min(len(self.accepted), len(self.units.distinct)) <= cap or self.compilations <= cap

    @cached_property
    def least_runs_in_bundles(self) -> int:
        """A bundle holds forms of one kernel in one context, and other regions' forms are compiled singly."""
        bundles = singles = 0
        for index, region in enumerate(self.regions):
            units = [self.units.distinct[number] for number in np.unique(self.units.of[:, index]).tolist()]
            if any(form.is_kernel for form in region.forms):
                bundles += len({unit.context for unit in units})
            else:
                singles = max(singles, len({unit.key for unit in units}))
        return bundles + singles

    def distinct_texts(self, among: NDArray[np.bool_]) -> int:
        wholes, whole_of = self.wholes
        return len({wholes[whole].text for whole in np.unique(whole_of[among]).tolist()})


def _numbered(texts: list[str], chosen: Numbers) -> tuple[list[str], Numbers]:
    """The distinct texts, and the index among them of each `texts[chosen]`."""
    numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
    return list(numbers), np.array([numbers[text] for text in texts], np.intp)[chosen]
