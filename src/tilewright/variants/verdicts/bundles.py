"""Many forms of one kernel in one compilation.

A third or more of a front end's time on a file goes on starting, and on reading the built-ins that it calls.
A bundle has the file's earlier declarations once, and then the kernel's own lines again and again, each time
with one variant's macros and a new name. The compiler still does the expanding, and names the file's lines.
An elided bundle has expanded text instead, without the blocks that it would repeat: see `elision.py`.
"""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import compress, islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.variants.compilers import messages
from tilewright.variants.compilers.base import Diagnostic, Job, Verdict, as_directives
from tilewright.variants.planning.axes import from_bits
from tilewright.variants.preprocessor.expansion import Piece, Span
from tilewright.variants.preprocessor.tokens import as_source
from tilewright.variants.verdicts.batch import Batch, Unit
from tilewright.variants.verdicts.elision import Elided, elided, printed
from tilewright.variants.verdicts.regions import Region, presence

_COPIES, _ELIDED_COPIES = 24, 128
_WORTH_ELIDING = 0.8
_END = "tw_end_of_copy"
_OWN_NAME = frozenset(["__func__", "__FUNCTION__", "__PRETTY_FUNCTION__", "__builtin_FUNCTION"])


class Bundle(NamedTuple):
    job: Job
    units: list[Unit]
    elided: Sequence[Elided] = ()
    """The copies, in an elided bundle. Its verdicts only tell which forms pass, and which fail alike."""

    def verdicts(self, reported: Verdict) -> Iterator[tuple[Unit, Verdict]]:
        """Each copy's verdict, until one may affect later copies. A failed assertion ends each copy."""
        shares: list[list[Diagnostic]] = [[]]
        for diagnostic in reported:
            if _END in diagnostic.message:
                shares.append([])
            else:
                shares[-1].append(diagnostic)
        if len(shares) != len(self.units) + 2 or shares[0] or shares[-1]:
            return
        verdicts = list(map(tuple, shares[1:-1]))
        for number, (unit, share) in enumerate(zip(self.units, verdicts, strict=True)):
            affects_rest = any(
                messages.breaks_parsing(each) or messages.is_implicit_declaration(each) for each in share
            )
            if not all(diagnostic.line for diagnostic in share) or (affects_rest and self.elided):
                return
            yield unit, self.elided[number].faults(share, verdicts) if self.elided else share
            if affects_rest:
                return


@dataclass(frozen=True)
class _Kernel:
    """The forms of one kernel that have the same context."""

    batch: Batch
    index: int
    """Of its region in the batch."""
    name: str
    variants: list[int]
    """One variant for each form."""
    needed: list[Region]

    @cached_property
    def _start(self) -> str:
        pieces = [piece for before in self.needed for piece in before.pieces]
        (start,) = _copies(self.batch, pieces, self.variants[:1])
        # The copies are renamed, so an empty kernel checks the real name: `main`, for one, is not allowed.
        return f'{start}kernel void {self.name}(void) {{}}\n_Static_assert(0, "{_END}");\n'

    def unit(self, variant: int) -> Unit:
        return self.batch.units.distinct[int(self.batch.units.of[variant, self.index])]

    def bundle(self, path: str, variants: Sequence[int], copies: Iterable[str]) -> Bundle:
        batch, name = self.batch, self.name
        source = self._start + "".join(
            f'#define {name} {name}_tw{number}\n{copy}\n#undef {name}\n_Static_assert(0, "{_END}");\n'
            for number, copy in enumerate(copies)
        )
        job = Job(path, source=source.encode("latin-1"), labelled=tuple(batch.expansion.sources))
        return Bundle(job, list(map(self.unit, variants)))


def _kernels(batch: Batch, wanted: NDArray[np.bool_]) -> Iterator[_Kernel]:
    """The kernels that have several `wanted` forms with one context, and can safely be renamed."""
    regular = np.flatnonzero(~from_bits(batch.expansion.irregular, len(batch.rows))[batch.accepted])
    for index, region in enumerate(batch.regions):
        numbers, firsts = np.unique(batch.units.of[regular, index], return_index=True)
        groups: dict[tuple[str, str], dict[str, int]] = {}
        for number, variant in zip(numbers.tolist(), regular[firsts].tolist(), strict=True):
            unit, form = batch.units.distinct[number], region.form(variant)
            if wanted[number] and form.is_kernel:
                groups.setdefault((unit.context, str(form.name)), {}).setdefault(unit.key, variant)
        can_be_renamed = cache(partial(_can_be_renamed, batch, region))
        for (_, name), keyed in groups.items():
            variants = list(keyed.values())
            earlier = [before for before in batch.regions[:index] if before.form(variants[0]).spans]
            if len(variants) < 2 or any(name in before.words for before in earlier):
                continue
            needed = [
                before
                for before in earlier
                if not (form := before.form(variants[0])).is_kernel or form.name in region.words
            ]
            if can_be_renamed(name):
                yield _Kernel(batch, index, name, variants, needed)


def bundles(batch: Batch, path: str, wanted: NDArray[np.bool_], skipped: Container[Unit]) -> Iterator[Bundle]:
    for kernel in _kernels(batch, wanted):
        variants = [variant for variant in kernel.variants if kernel.unit(variant) not in skipped]
        copies = _copies(batch, batch.regions[kernel.index].pieces, variants)
        for first in range(0, len(variants), _COPIES):
            yield kernel.bundle(path, variants[first : first + _COPIES], islice(copies, _COPIES))


def elided_bundles(batch: Batch, path: str, wanted: NDArray[np.bool_]) -> Iterator[Bundle]:
    """Only where eliding saves enough to pay for compiling faulty forms again to get their line numbers."""
    for kernel in _kernels(batch, wanted):
        pieces = batch.regions[kernel.index].pieces
        texts = [printed(piece.tokens, number, batch.expansion.table) for number, piece in enumerate(pieces)]
        rows = presence(pieces, batch.accepted[kernel.variants], len(batch.rows))
        # Sorted so that forms with a common prefix are neighbours, and without those that cannot be printed.
        order = np.lexsort(rows.T[::-1])
        order = order[~rows[order][:, [not text for text in texts]].any(axis=1)]
        for first in range(0, len(order), _ELIDED_COPIES):
            chosen = order[first : first + _ELIDED_COPIES]
            copies = list(elided("".join(compress(texts, row)) for row in rows[chosen].tolist()))
            if sum(copy.share for copy in copies) < _WORTH_ELIDING * len(copies):
                variants = [kernel.variants[row] for row in chosen]
                yield kernel.bundle(path, variants, (copy.text for copy in copies))._replace(elided=copies)


def _can_be_renamed(batch: Batch, region: Region, name: str) -> bool:
    """Whether a kernel's name comes up only at its head, and not as a built-in's or a variable's too."""
    table = batch.expansion.table
    if name in table or region.words & _OWN_NAME:
        return False
    if any(name in (macro.body or ()) for states in table.values() for macro in states):
        return False
    counts: Counter[Span] = Counter()
    for piece in region.pieces:
        counts[piece.span] = max(counts[piece.span], piece.tokens.count(name))
    for span in counts:
        # A macro may paste it into another word.
        written = len(re.findall(rf"\b{re.escape(name)}\b", batch.expansion.excerpt(span)))
        counts[span] = max(counts[span], written)
    return all(sum(counts[span] for span in form.spans) <= 1 for form in region.forms)


def _copies(batch: Batch, pieces: Sequence[Piece], variants: Sequence[int]) -> Iterator[str]:
    """For each variant, its lines among the pieces, with its macros set before them and put back after."""
    expansion, end = batch.expansion, max((piece.order for piece in pieces), default=0)
    directives = [piece for piece in expansion.definitions if piece.order <= end]
    # A note on a directive is a piece with the directive's span, which must not be copied twice.
    spans = {piece.span for piece in directives}
    steps = sorted(
        [*directives, *(piece for piece in pieces if piece.span not in spans)], key=attrgetter("order")
    )
    texts = [expansion.excerpt(step.span) for step in steps]
    names = [*dict.fromkeys([*expansion.given, *(name for piece in directives for name in piece.tokens)])]
    saving, restoring = (
        "".join(f'#pragma {verb}_macro("{name}")\n' for name in names) for verb in ("push", "pop")
    )
    rows = presence(steps, batch.accepted[list(variants)], len(batch.rows))
    for variant, row in zip(variants, rows, strict=True):
        macros = as_source(as_directives(batch.definitions(variant)))
        yield "".join([saving, macros, *compress(texts, row.tolist()), '#line 1 "<bundle>"\n', restoring])
