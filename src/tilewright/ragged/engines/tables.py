"""Builds the tables that a plan's kernel reads. `kernels/job.h` and `records.h` define their records."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.integers import ceil_div, round_up
from tilewright.core.program import Array
from tilewright.ragged.items import Items, firsts, unrolled
from tilewright.ragged.problem import Problem
from tilewright.ragged.space.classes import Class, opens_run
from tilewright.ragged.space.design import Tiling
from tilewright.runtime import host

RECORD_BYTES = 32
MAX_RECORDS = (1 << 30) - 1
# With at most this many bundles of matrices this large, the same tile of every matrix runs at the same time.
# Terms that share a matrix then find it in the cache, whatever the indices become.
_INTERLEAVED_BUNDLES, _INTERLEAVED_BYTES = 1024, 256 << 10


def records(places: Sequence[Array | int], numbers: Sequence[Array | int]) -> Array:
    """Two columns of 64 bits, and up to four of 32."""
    count = len(np.asarray(places[0]))
    table = host.aligned_bytes(RECORD_BYTES * count, np.zeros).view(np.int32).reshape(count, 8)
    for column, values in enumerate(places):
        table.view(np.int64)[:, column] = values
    for column, values in enumerate(numbers, 4):
        table[:, column] = values
    return table


def term_records(a: Items, x: Items) -> Array:
    return records([a.starts, x.starts], [*a.steps.T, x.steps[:, 0], a.widths])


@dataclass(frozen=True, eq=False)
class Section:
    """One class's part of the tables."""

    first_unit: int
    first_word: int
    costs: Array
    """The work of each unit, in multiplications."""


@dataclass(frozen=True, eq=False)
class Tables:
    records: Array
    """Units, outputs, terms, and room for partial sums. Every index counts from the very start."""
    sections: tuple[Section, ...]
    places: Array
    """For each of the problem's terms, the index of its record, or -1 if it is never read."""


def tabulated(
    problem: Problem,
    classes: Sequence[Class],
    tilings: Sequence[Tiling],
    blocks: Sequence[int],
    rounds: int = 1,
) -> Tables:
    """Each class is padded to a whole number of blocks in each round; `blocks` has the units of one."""
    bundles = [_bundles(problem, each.members, t.vectors) for each, t in zip(classes, tilings, strict=True)]
    none = np.zeros(0, np.int64)
    slots = np.concatenate([none, *(each.ravel() for each in bundles)])
    # An empty slot in a bundle has as many terms as the first output, all of them unused.
    counts = problem.counts[np.concatenate([none, *(each[:, 0].repeat(each.shape[1]) for each in bundles)])]
    _require_room(int(counts.sum()), "terms")
    first_terms, (owners, numbers) = firsts(counts), unrolled(counts)
    filled = np.flatnonzero(slots[owners] >= 0)
    places = np.full(len(problem.a), -1)
    places[problem.first_terms[slots[owners[filled]]] + numbers[filled]] = filled

    units, sections, first_output, first_unit, first_word = [], [], 0, 0, 0
    for each, bundled, tiling, block in zip(classes, bundles, tilings, blocks, strict=True):
        heights = problem.y.heights[bundled[:, 0]]
        bundle, row = _tiles(heights, tiling, block, rounds, _interleaves(problem, each, len(bundled)))
        output = first_output + bundle * tiling.vectors
        units.append(np.stack([output, row, first_terms[output], counts[output]], 1, dtype=np.int32))
        row_costs = (problem.lengths[bundled[:, 0]] / tiling.splits + 4) * (bundled >= 0).sum(1)
        costs = np.minimum(heights[bundle] - row, tiling.tile) * row_costs[bundle]
        sections.append(Section(first_unit, first_word, costs))
        first_output, first_unit = first_output + bundled.size, first_unit + len(row)
        if tiling.splits > 1:
            elements = ceil_div(len(row), tiling.splits) * tiling.tile * tiling.vectors
            first_word += elements * (1 + tiling.splits * problem.real.itemsize // 4)

    outputs = _output_records(problem, slots)
    output_start = round_up(first_unit, 4) // 2
    term_start = output_start + outputs.nbytes // RECORD_BYTES
    partial_start = term_start + len(owners)
    _require_room(partial_start, "units of work and terms")
    host.require_memory(4 * first_word, "splitting these products")
    table = records([np.zeros(partial_start + ceil_div(first_word, 8), np.int64)], [])
    if units:
        offsets = output_start * RECORD_BYTES // outputs[0].nbytes, 0, term_start, 0
        table.reshape(-1, 4)[:first_unit] = np.concatenate(units) + np.array(offsets, np.int32)
    table[output_start:term_start] = outputs.reshape(-1, 8)
    read = places >= 0
    places[read] += term_start
    table[places[read]] = term_records(problem.a, problem.x)[read]
    moved = (replace(each, first_word=each.first_word + 8 * partial_start) for each in sections)
    return Tables(table, tuple(moved), places)


def _output_records(problem: Problem, slots: Array) -> Array:
    """A record for each slot, and a second one with its factors if any factor differs between outputs."""
    y, y_in = problem.y[slots], (problem.y if problem.y_in is None else problem.y_in)[slots]
    outputs = records([y.starts, y_in.starts], [y.steps[:, 0], y_in.steps[:, 0], y.heights * (slots >= 0)])
    if all(isinstance(factor, float) for factor in problem.factors):
        return outputs
    factors = np.zeros_like(outputs)
    factors.view(problem.real)[:, :3] = problem.factor_table()[slots]
    return np.hstack([outputs, factors])


def _require_room(count: int, what: str) -> None:
    if count > MAX_RECORDS:
        raise InputError(
            f"the plan has {count:,} {what}, and the limit is {MAX_RECORDS:,}; use several plans"
        )
    host.require_memory(3 * RECORD_BYTES * count, f"a plan of {count:,} {what}")


def _bundles(problem: Problem, members: Array, vectors: int) -> Array:
    """A row of `vectors` outputs for each bundle. They share their first matrix; empty slots are -1."""
    if vectors == 1:
        return members[:, None]
    lengths = np.diff(np.flatnonzero(opens_run(problem, members)), append=len(members))
    padded, (runs, numbers) = round_up(lengths, vectors), unrolled(lengths)
    slots = np.full(padded.sum(), -1)
    slots[firsts(padded)[runs] + numbers] = members
    return slots.reshape(-1, vectors)


def _interleaves(problem: Problem, each: Class, bundles: int) -> bool:
    geometry = each.geometry
    nbytes = geometry.height.only * geometry.width.only * problem.dtypes[0].itemsize
    return bundles <= _INTERLEAVED_BUNDLES and nbytes >= _INTERLEAVED_BYTES


def _tiles(heights: Array, tiling: Tiling, block: int, rounds: int, interleaves: bool) -> tuple[Array, Array]:
    """Each unit's bundle and first row. Padding units start past the first bundle's last row."""
    counts = ceil_div(heights, tiling.tile)
    _require_room(int(counts.sum()) * tiling.splits, "units of work")
    bundle, tile = unrolled(counts)
    if interleaves:
        order = np.argsort(tile // max(block // tiling.splits, 1), kind="stable")
        bundle, tile = bundle[order], tile[order]
    spare = 0, -len(tile) * tiling.splits % (block * rounds)
    rows = np.pad((tile * tiling.tile).repeat(tiling.splits), spare, constant_values=heights[0])
    return np.pad(bundle.repeat(tiling.splits), spare), rows
