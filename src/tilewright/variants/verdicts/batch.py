"""Variants as units that a compiler judges one by one.

A unit is a variant's whole text, or for a front end one region of it. What a front end for OpenCL C says of a
function depends only on the function, on the other declarations before it, and on the heads of the functions
that it names. A file's kernels mostly depend on different macros, so there are far fewer units than texts.
"""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.variants.planning.axes import Grid, Numbers, Rows, classes, from_bits
from tilewright.variants.preprocessor.expansion import Expansion
from tilewright.variants.preprocessor.expressions import TooTangled
from tilewright.variants.verdicts.regions import joined, regions

_BLOCK = 256


class Unit(NamedTuple):
    text: str
    key: str
    """The same wherever its text and its setting are, so a clean verdict outlasts a new comment."""
    placed_key: str
    """For a verdict that has line numbers."""
    setting: str = ""
    """All that it depends on besides its own text."""


class Units(NamedTuple):
    distinct: list[Unit]
    of: Numbers
    """A row for each variant, with a column for each region or just one."""


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def cover(keys: Numbers, needed: NDArray[np.bool_]) -> list[int]:
    """A few rows of `keys` that between them have each that is needed and that any has."""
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
    """Some rows, preprocessed. Its variants are those that `#error` lets through, numbered from 0.

    `TooTangled` says that some region or text has over `most` forms. Where units are known `by_place`,
    as they must be for warnings, two that lie differently in the source are never the same.
    """

    def __init__(
        self, grid: Grid, rows: Rows, expansion: Expansion, most: int, by_place: bool, in_parts: bool
    ) -> None:
        self.grid, self.rows, self.expansion, self.in_parts = grid, rows, expansion, in_parts
        self.accepted = np.flatnonzero(~from_bits(expansion.rejected, len(rows)))
        self.regions = regions(expansion, self.accepted, most)
        self._most, self._by_place = most, by_place
        self._files = _digest([(path, source.digest) for path, source in expansion.sources.items()])
        numbered = {
            span: number
            for number, span in enumerate(dict.fromkeys(piece.span for piece in expansion.pieces))
        }
        self._files += _digest(list(numbered))
        # A new file that an include could mean makes new units, so the compiler is asked which it takes.
        self._ambiguous = _digest(sorted(expansion.surroundings.ambiguous))
        self._places = [
            [_digest(*map(numbered.get, form.spans)) for form in region.forms] for region in self.regions
        ]
        self.units = self._parts() if in_parts else self.wholes

    def definitions(self, variant: int) -> tuple[tuple[str, str], ...]:
        return self.grid.definitions(self.rows[self.accepted[variant]].tolist())

    def _classes(self, columns: Sequence[Numbers], most: int) -> tuple[list[int], Numbers]:
        firsts, numbers = classes(columns, len(self.accepted))
        if len(firsts) > most:
            raise TooTangled
        return firsts.tolist(), numbers

    def _unit(self, text: object, places: Sequence[str], setting: str = "") -> Unit:
        digest = _digest(text, setting, self._ambiguous)
        placed = _digest(digest, places, self._files)
        return Unit(digest, placed if self._by_place else digest, placed, setting)

    @cached_property
    def wholes(self) -> Units:
        columns = [region.form_of for region in self.regions]
        firsts, numbers = self._classes(columns, len(self.rows) if self.in_parts else self._most)
        units = []
        for row in np.stack(columns, axis=1)[firsts].tolist():
            text = joined(
                region.forms[form].fingerprint for region, form in zip(self.regions, row, strict=True)
            )
            units.append(
                self._unit(text, [places[form] for places, form in zip(self._places, row, strict=True)])
            )
        return Units(units, numbers[:, None])

    def _parts(self) -> Units:
        units: list[Unit] = []
        columns = []
        # Each is a list of the different ones, and the number of each variant's.
        contexts, context_of = [""], np.zeros(len(self.accepted), np.intp)
        functions: list[tuple[set[str], list[str], Numbers]] = []
        for region, places in zip(self.regions, self._places, strict=True):
            named = [
                (heads, head_of) for names, heads, head_of in functions if not names.isdisjoint(region.words)
            ]
            firsts, numbers = self._classes(
                [region.form_of, context_of, *(head_of for _, head_of in named)], self._most
            )
            columns.append(numbers + len(units))
            following = []
            for first in firsts:
                form, context = region.form(first), contexts[context_of[first]]
                setting = context + "".join(heads[head_of[first]] for heads, head_of in named)
                units.append(self._unit(form.fingerprint, [places[region.form_of[first]]], setting))
                following.append(context if form.name or not form.spans else units[-1].text)
            contexts, context_of = _numbered(following, numbers)
            if names := {form.name for form in region.forms if form.name}:
                functions.append((names, *_numbered([form.head for form in region.forms], region.form_of)))
        return Units(units, np.stack(columns, axis=1))

    @cached_property
    def key_numbers(self) -> Numbers:
        """For each unit, a number that those with its key share."""
        return _numbered([unit.key for unit in self.units.distinct], np.arange(len(self.units.distinct)))[1]

    @cached_property
    def compilations(self) -> int:
        """Of whole files, to see every unit."""
        return len(cover(self.key_numbers[self.units.of], np.ones(len(self.key_numbers), bool)))


def _numbered(texts: list[str], chosen: Numbers) -> tuple[list[str], Numbers]:
    """The different texts, and the number among them of each that is chosen."""
    numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
    return list(numbers), np.array([numbers[text] for text in texts], np.intp)[chosen]
