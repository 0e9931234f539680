"""A symmetric matrix as its upper triangle, in which each value is used for both sides."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from tilewright.core.integers import ceil_div, ceil_pow2, round_up
from tilewright.core.program import Array
from tilewright.sparse.graph.design import Leaf
from tilewright.sparse.packing.native import UNIT
from tilewright.sparse.packing.part import Mode, Part, check_padding
from tilewright.sparse.packing.steps import PackingContext, Stages, Step, combine, new_stream, place_tiles
from tilewright.sparse.problem import MAX_SIZE
from tilewright.tuning.task import Pruned

MAX_DIAGONALS = 64
_CPU_ROWS = 256
"""The rows of a unit of work."""
_PAGE_BYTES, _SKEW_BYTES = 4096, 320


@dataclass(frozen=True)
class Outline:
    """What decides whether a symmetric matrix is worth storing as a triangle."""

    diagonals: int
    """In the upper triangle; 0 if they are too many."""
    side: int = 1
    """Of the square blocks that suit it; 1 if none do."""
    block_fill: float = 0.0
    reach: int = 0
    """The furthest that such a block lies from the diagonal, in rows."""


def outline(matrix: Part, side: int) -> Outline:
    diagonals = len(upper_diagonals(matrix))
    if side == 1 or matrix.segments % side:
        return Outline(diagonals)
    fill = matrix.entries / _numbers(_count_blocks(matrix, side), side)
    return Outline(diagonals, side, fill, _reach(_last_nodes(matrix, side)) * side)


def is_symmetric(matrix: Part, in_values: bool = True) -> bool:
    """Whether it is real, and has the pattern of its transpose; and with `in_values`, the same values."""
    if matrix.segments != matrix.columns or matrix.values.dtype.kind == "c":
        return False
    return bool(matrix.run("is_symmetric", int(in_values), np.empty(matrix.segments, np.int32)))


def upper_diagonals(matrix: Part) -> Array:
    """Their offsets from 0 on, or none if they are too many."""
    offsets = np.zeros(MAX_DIAGONALS, np.int32)
    return offsets[: matrix.run("list_upper_diagonals", MAX_DIAGONALS, offsets)]


def as_diagonals(context: PackingContext, part: Part, mirrored: Part, leaf: Leaf) -> Stages:
    """`mirrored` is the transpose, and `part` itself if they are equal."""
    offsets = upper_diagonals(part)
    rows, count, size = part.segments, len(offsets), context.dtype.itemsize
    if not count:
        raise Pruned(f"the upper triangle has more than {MAX_DIAGONALS} diagonals")
    check_padding((2 * count - 1) * rows, part.entries, context.max_padding)
    # Diagonals that lay whole pages apart would contend for the same few lines of a cache.
    pitch = (round_up(rows * size, _PAGE_BYTES) + _SKEW_BYTES) // size
    ends = place_tiles(np.full(count if context.on_cpu else 2 * count, pitch * size // UNIT))

    def pack() -> tuple[Array, ...]:
        stream = new_stream(ends)
        for each, half in zip((part, mirrored), stream.reshape(-1, count, pitch * size), strict=False):
            half[:, rows * size :] = 0
            each.run("fill_triangle", offsets, count, pitch, half)
        return (stream, offsets) if context.on_cpu else (stream, _flag(part, mirrored), offsets)

    width, stack = context.lanes(leaf.interleave.ways)
    unit_rows = _CPU_ROWS if context.on_cpu else context.threads * stack
    units = ceil_div(rows, unit_rows)
    macros = {"WIDTH": width, "STACK": stack, "UNIT_ROWS": unit_rows, "UPPER": count}
    costs = np.full(units, 1 + part.entries // units)
    packed = ("stream", "offsets") if context.on_cpu else ("stream", "flag", "offsets")
    return [[Step("upper_diagonals", macros, {}, {"pitch": pitch}, units, costs, 0, packed, pack)]]


def _flag(part: Part, mirrored: Part) -> Array:
    """As in `format.h`. It is a step's second argument, after the stream."""
    return np.array([mirrored is not part], np.int32)


def as_linked_blocks(context: PackingContext, part: Part, mirrored: Part, side: int) -> Stages:
    """For a GPU, on which each node reads its lower blocks from the earlier nodes that store them."""
    if (block_nodes := context.threads // side**2) == 0:
        raise Pruned(f"blocks of {side} x {side} need at least {side**2} threads")
    counts, starts, stored = _upper_blocks(context, part, side)
    total, size = int(starts[-1]), context.dtype.itemsize
    if (pitch := round_up(total * side**2, UNIT // size)) > MAX_SIZE:
        raise Pruned(f"the upper triangle would have more than {MAX_SIZE:,} numbers")
    part.run("merge_upper_blocks", side, counts, starts, others := np.empty(total, np.int32), None)
    firsts, links = _links(starts, others, side)

    def pack() -> tuple[Array, ...]:
        stream = new_stream(place_tiles(np.full(2, pitch * size // UNIT)))
        for each, half in zip((part, mirrored), stream.reshape(2, -1), strict=True):
            half[total * side**2 * size :] = 0
            each.run("merge_upper_blocks", side, counts, starts, others, half)
        return stream, _flag(part, mirrored), firsts, links

    units = ceil_div(len(counts), block_nodes)
    macros = {"SIDE": side, "GAPS": int(stored > part.entries), "UNROLL": context.unroll(2 * size)}
    costs, packed = np.full(units, 1 + part.entries // units), ("stream", "flag", "starts", "links")
    shared_bytes = context.threads * size + 8 * int(np.diff(firsts[::block_nodes], append=len(links)).max())
    return [[Step("upper_blocks", macros, {}, {"pitch": pitch}, units, costs, shared_bytes, packed, pack)]]


def _links(starts: Array, others: Array, side: int) -> tuple[Array, Array]:
    """Where each node's links start, and the links, as in `upper_blocks.cu`."""
    nodes = len(starts) - 1
    # Numbered from 1, since SciPy drops zeros.
    upper = sp.csr_array((np.arange(1, len(others) + 1, dtype=np.int32), others, starts), (nodes, nodes))
    both = upper.maximum(upper.T)
    links = np.column_stack([both.indices * side, (both.data - 1) * side**2])
    return both.indptr.astype(np.int32), links.astype(np.uint32)


def _upper_blocks(context: PackingContext, part: Part, side: int) -> tuple[Array, Array, int]:
    """Each node's count of blocks and its first; and the numbers that they stand for."""
    if part.segments % side:
        raise Pruned(f"the rows are not a multiple of {side}")
    counts = _count_blocks(part, side)
    check_padding(stored := _numbers(counts, side), part.entries, context.max_padding)
    return counts, np.append(0, np.cumsum(counts)).astype(np.int32), stored


def as_blocks(context: PackingContext, part: Part, side: int, units: int) -> Stages:
    """For the CPU. A unit is a run of nodes. What it adds to later units goes through scratch."""
    counts, starts, stored = _upper_blocks(context, part, side)
    total, size = int(starts[-1]), context.dtype.itemsize
    firsts = np.unique(np.searchsorted(starts, np.linspace(0, total, min(units, total) + 1)))

    lasts = _last_nodes(part, side)
    spills = np.maximum.reduceat(lasts, firsts[:-1]) + 1 - firsts[1:]
    check_padding(int(spills.sum()) * side, part.entries, context.max_padding, "the sums between blocks")
    spilled = np.concatenate(
        [np.arange(end, end + count) for end, count in zip(firsts[1:], spills, strict=True)]
    )
    # A node's partial sums lie together, in the order of the units.
    places = np.empty(len(spilled), np.int32)
    places[np.argsort(spilled, kind="stable")] = np.arange(len(spilled))
    context.new_partials(len(spilled) * side)
    reached, first_places, shares = np.unique(np.sort(spilled), return_index=True, return_counts=True)
    targets, partials = (
        np.add.outer(each * side, np.arange(side)).ravel() for each in (reached, first_places)
    )
    adding = combine(
        context, replace(part, targets=targets, mode=Mode.ADD), partials, shares.repeat(side), side
    )

    def pack() -> tuple[Array, ...]:
        # The kernel's loads reach past the last block.
        stream = new_stream(place_tiles(np.array([ceil_div((total + 1) * side**2 * size, UNIT)])))
        stream[total * side**2 * size :] = 0
        others = np.empty(total, np.int32)
        part.run("merge_upper_blocks", side, counts, starts, others, stream)
        runs = np.column_stack([firsts, np.append(0, np.cumsum(spills))]).astype(np.int32)
        return stream, others, starts, runs, places

    window, lanes = ceil_pow2(_reach(lasts) + 1), ceil_pow2(side)
    macros = {"SIDE": side, "SIDE_LANES": lanes, "GAPS": int(stored > part.entries)}
    costs = np.diff(starts[firsts]).astype(np.int64) * 2 * side**2
    packed = "stream", "others", "starts", "runs", "places"
    numbers, shared_bytes = {"window": window}, window * lanes * size
    return [
        [Step("upper_blocks", macros, {}, numbers, len(costs), costs, shared_bytes, packed, pack)],
        adding,
    ]


def _count_blocks(part: Part, side: int) -> Array:
    counts = np.empty(part.segments // side, np.int32)
    part.run("merge_upper_blocks", side, counts, None, None, None)
    return counts


def _numbers(counts: Array, side: int) -> int:
    """Those that the upper blocks stand for, in both triangles."""
    return (2 * int(counts.sum()) - len(counts)) * side**2


def _reach(lasts: Array) -> int:
    return int((lasts - np.arange(len(lasts))).max())


def _last_nodes(part: Part, side: int) -> Array:
    """For each node, the last that it has a block with."""
    lasts, filled = np.arange(part.segments), part.lengths > 0
    lasts[filled] = np.maximum(lasts[filled], part.indices[(part.starts + part.lengths - 1)[filled]])
    return np.asarray(lasts.reshape(-1, side).max(axis=1) // side)
