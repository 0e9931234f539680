"""A part as slices: from a leaf's blocks, warps and threads to the steps that sum it."""

from dataclasses import dataclass, field

import numpy as np

from tilewright.core.integers import ceil_div, round_up
from tilewright.core.program import Array
from tilewright.sparse.graph.design import Leaf
from tilewright.sparse.graph.operators import ByColumn, Thread, Warp
from tilewright.sparse.packing import native
from tilewright.sparse.packing.groups import groups
from tilewright.sparse.packing.part import Part, check_padding, chunks, hot_columns
from tilewright.sparse.packing.steps import (
    VALUE_FORMS,
    PackingContext,
    Stages,
    Step,
    combine,
    new_stream,
    place_tiles,
    with_atomic_sums,
)
from tilewright.sparse.packing.tables import WORTH_SHRINKING, table

_SLICE = np.dtype([(name, "i4") for name in ("first", "segments", "log_lanes", "depth", "base", "units")])
_FORMS: dict[int | str, int] = {16: 0, "hot": 0, 32: -1, "deltas": -2, "diagonals": -3}
"""How a slice stores its columns: the special values of `base` in `format.h`."""
_BLOCK_COLUMNS = "slice", "slices", "segment", "output", "outputs", "column", "columns"
_SHORT_SPAN, MAX_ESCAPES = 65535, 255
# The cost of writing a row's sum, in units of one entry.
_ROW_COST = 2


@dataclass(frozen=True)
class _Division:
    """A part's rows cut into pieces, which blocks take, and those into segments, which lanes take."""

    pieces: Part
    segments: Part
    first_pieces: Array | None
    """Each row's first piece, and the end; None if no row is cut."""
    first_segments: Array | None
    """The same, for each piece's first segment."""
    groups: Array | None
    """Each block's first piece, and the end."""


@dataclass
class _Blocks:
    """Which slices each block takes, and what it keeps in shared memory."""

    tiles: dict[str, Array]
    costs: Array
    count: int
    slices_each: int
    """The slices of every block; 0 if the counts differ, and `columns` lists them."""
    sum_bytes: int
    stage_bytes: int = 0
    columns: dict[str, Array | int] = field(default_factory=lambda: dict.fromkeys(_BLOCK_COLUMNS, 0))
    chunks: dict[str, Array | int] = field(default_factory=lambda: {"start": 0, "count": 0})
    """Where each output's chunks lie in shared memory."""


def stages(context: PackingContext, part: Part, leaf: Leaf) -> Stages:
    before: Stages = []
    if "atomic" in leaf.sums:
        before, part = with_atomic_sums(context, part)
    division = _divide(context, part, leaf)
    shared = "shared" in leaf.sums and division.first_segments is not None
    # The outputs are the sums that leave a block: of its pieces if it adds their segments, else of those.
    outputs, firsts = division.pieces, division.first_pieces
    if not shared and division.first_segments is not None:
        outputs = division.segments
        firsts = division.first_segments if firsts is None else division.first_segments[firsts]
    columns: dict[str, Array | int] = {"target": outputs.targets, "row": 0, "first": 0, "partials": 0}
    after: list[Step] = []
    last = False
    if firsts is not None and "pass" in leaf.sums:
        # The last warp to arrive can add the partial sums, but only on CUDA, since OpenCL promises no order
        # between blocks, and only if a warp has a single sum to write.
        whole_warps = shared or (isinstance(leaf.unit, Warp) and bool(leaf.unit.chunk))
        last = context.device.kind == "cuda" and whole_warps
        after = _second_pass(context, part, np.diff(firsts), columns, last)
    return [*before, [_step(context, leaf, division, columns, shared, last)], after]


def _divide(context: PackingContext, part: Part, leaf: Leaf) -> _Division:
    unit, block = leaf.unit, leaf.block
    assert not isinstance(unit, ByColumn)
    width, stack = context.lanes(leaf.interleave.ways)
    granule = width * stack if isinstance(unit, Warp) else 1
    chunk = width * unit.nonzeros if leaf.segmented else unit.chunk
    pieces, first_pieces, firsts = part, None, None
    if block:
        if leaf.spans_blocks and (limit := block.chunk or block.nonzeros):
            pieces, first_pieces = chunks(part, limit, unit.chunk or granule)
        weights = pieces.lengths.astype(np.int64) + (_ROW_COST if block.count else 0)
        if unit.chunk and block.nonzeros:
            # Count whole chunks, so that a block gets no more chunks than it has threads or warps for.
            weights = np.maximum(ceil_div(weights, chunk), 1) * chunk
        weights = np.maximum(weights, 1)
        if first_pieces is not None:
            # A piece of a longer row has a block to itself.
            counts = np.diff(first_pieces)
            weights[np.repeat(counts > 1, counts)] = limit
        firsts = groups(pieces, block, weights)
        pieces = pieces.with_breaks(firsts)
    segments, first_segments = chunks(pieces, chunk, granule) if chunk else (pieces, None)
    return _Division(pieces, segments, first_pieces, first_segments, firsts)


def _second_pass(
    context: PackingContext, part: Part, counts: Array, columns: dict[str, Array | int], last: bool
) -> list[Step]:
    """Sends the outputs of cut rows to scratch. With `last`, the warp that arrives last adds them."""
    cut = counts > 1
    sizes = counts[cut] * part.height
    start = context.new_partials(int(sizes.sum()))
    firsts = start - context.rows + np.cumsum(sizes) - sizes
    partial = np.repeat(cut, counts)
    rows = np.repeat(part.targets, counts)
    targets = columns["target"] = rows.copy()
    targets[partial] = start + np.arange(partial.sum()) * part.height
    if not last:
        return combine(context, part.select(cut), firsts, counts[cut], part.height)
    context.counters = context.partials
    first = np.zeros(len(rows), np.int64)
    first[partial] = np.repeat(firsts, counts[cut])
    columns |= {"row": rows, "first": first, "partials": np.repeat(counts, counts)}
    return []


def _cut(
    context: PackingContext, part: Part, leaf: Leaf, coding: bytes, escapes: Array
) -> tuple[Array, Array]:
    """The slices, and the `shape_t` that they share."""
    width, stack = context.lanes(leaf.interleave.ways)
    slots, log_lanes, depth = width * stack, 0, 0
    match leaf.unit:
        case Warp(nonzeros=nonzeros) if nonzeros:
            log_lanes, depth = -1, max(1, nonzeros // slots)
        case Warp(rows=rows):
            log_lanes = max(1, slots // (rows or 1)).bit_length() - 1
        case Thread(nonzeros=nonzeros):
            depth = nonzeros // stack
    padding = leaf.pad.to if leaf.pad else 1
    multiple = 1 if isinstance(padding, str) else padding
    shape = native.ints(width, stack, leaf.segmented, _FORMS[leaf.indices.form], multiple, 0, context.on_cpu)
    shape = np.concatenate([shape, native.ints(len(escapes), *np.resize(escapes, MAX_ESCAPES))])
    # There is at most one slice a segment. Pages that are never written cost nothing.
    slices = np.empty(part.segments, _SLICE)
    count = part.run("cut_slices", shape, part.breaks, len(part.breaks) - 1, log_lanes, depth, slices)
    slices = slices[:count].copy()
    shape[5] = slices["depth"].max() if padding == "longest" else 0
    depths = np.maximum(round_up(slices["depth"].astype(np.int64), multiple), shape[5])
    check_padding(int(depths.sum()) * slots, part.entries, context.max_padding)
    part.run("choose_columns", shape, coding, slices, count)
    # Diagonals may have made slices deeper.
    check_padding(int(slices["depth"].sum(dtype=np.int64)) * slots, part.entries, context.max_padding)
    if padding == "longest" and not context.on_cpu:
        # Whatever their columns take, so that a warp knows where its slice is without a table.
        slices["units"] = slices["units"].max()
    return slices, shape


def _step(
    context: PackingContext,
    leaf: Leaf,
    division: _Division,
    outputs: dict[str, Array | int],
    shared: bool,
    last: bool,
) -> Step:
    part = division.segments
    coding, dictionary = context.coding(part, leaf.values)
    # With few columns, 16 bits reach them all, and hot columns need no escape codes.
    escaping = leaf.indices.form == "hot" and part.columns > _SHORT_SPAN
    escapes = hot_columns(part, MAX_ESCAPES, 1 << 17, least=8) if escaping else np.zeros(0, np.int32)
    slices, shape = _cut(context, part, leaf, coding, escapes)
    offsets = place_tiles(slices["units"])
    width, stack = map(int, shape[:2])
    costs = slices["depth"].astype(np.int64) * (width * stack) + _ROW_COST * slices["segments"]
    costs *= part.height * part.breadth
    targets = outputs["target"]
    assert isinstance(targets, np.ndarray)
    forms = np.unique(np.minimum(slices["base"], 0))
    log_lanes = slices["log_lanes"]
    tiles = {name: slices[name] for name in ("first", "segments", "log_lanes", "depth", "base")}
    # Without warp shuffles, lanes exchange their sums through shared memory.
    exchange = 0 if context.on_cpu or context.device.capability else context.threads * stack * part.height
    blocks = _Blocks(
        tiles | {"offset": offsets[:-1]},
        costs,
        count=ceil_div(len(slices), context.warps),
        slices_each=context.warps,
        sum_bytes=exchange * context.item_bytes,
    )
    if division.groups is not None:
        _group(context, blocks, division, shared, staged=bool(leaf.stage))
    unroll = context.unroll(
        stack * part.breadth * (part.height * context.dtype.itemsize + context.item_bytes)
    )
    depths = blocks.tiles["depth"]
    # Small matrices keep the general loop, so that they share their kernels.
    is_shared = context.is_tiny or len(depths) < WORTH_SHRINKING
    one_pass = not context.on_cpu and not is_shared and depths.max() <= unroll
    macros = {
        "UNROLL": max(int(depths.max()), 1) if one_pass else unroll,
        "ONE_PASS": int(one_pass),
        "EVEN": int(one_pass and depths.min() == depths.max() > 0),
        "WIDTH": width,
        "STACK": stack,
        "HEIGHT": part.height,
        "BREADTH": part.breadth,
        "GAPS": int(part.gaps),
        "VALUES": VALUE_FORMS.index(leaf.values.form),
        "FORMS": sum(1 << -int(form) for form in forms),
        "SPREAD": int(log_lanes.any()) + bool(np.all(1 << log_lanes == width * stack)),
        "ESCAPES": int(len(escapes) > 0),
        "SEGMENTED": int(leaf.segmented),
        "STAGE": 0 if not leaf.stage else 1 if part.hot is None else 2,
        "SHARED_SUM": int(shared),
        "LAST": int(last),
        "GROUPED": int(division.groups is not None),
        "SLICES": blocks.slices_each,
        "RISING": int(context.on_cpu and not shared and bool(np.all(targets[1:] > targets[:-1]))),
        **context.output_macros(part, targets),
    }

    is_general = context.is_tiny and isinstance(leaf.unit, Warp) and bool(leaf.unit.nonzeros)
    if is_general:
        macros |= {"SPREAD": 1, "RISING": 0}

    def pack() -> tuple[Array, ...]:
        stream = new_stream(offsets)
        part.run("fill_slices", shape, coding, slices, offsets, len(slices), stream)
        hot = escapes if part.hot is None else part.hot
        return stream, context.dictionary_or_floats(stream, dictionary, leaf.values), hot

    staged_at = round_up(blocks.sum_bytes, 16)
    tables = {
        "tiles": table(blocks.tiles, shrink=not is_general),
        "blocks": table(blocks.columns),
        "outputs": table(outputs | blocks.chunks, part.height, shrink=not is_general),
    }
    numbers = {"tile_count": len(blocks.tiles["offset"]), "staged_at": staged_at}
    shared_bytes, packed = staged_at + blocks.stage_bytes, ("stream", "dictionary", "hot")
    return Step("slices", macros, tables, numbers, blocks.count, blocks.costs, shared_bytes, packed, pack)


def _group(context: PackingContext, blocks: _Blocks, division: _Division, shared: bool, staged: bool) -> None:
    """Gives each block the slices of one of the division's groups."""
    part, firsts, first_segments = division.segments, division.groups, division.first_segments
    assert firsts is not None
    starts = firsts if first_segments is None else first_segments[firsts]
    first_slices = np.searchsorted(blocks.tiles["first"], starts)
    sizes, count = np.diff(first_slices), len(firsts) - 1
    blocks.count, blocks.costs = count, np.add.reduceat(blocks.costs, first_slices[:-1])
    if not context.on_cpu and (limit := int(sizes.max())) <= context.warps:
        # With as many slices in every block, a warp finds its own with no table.
        blocks.slices_each = limit
        at = np.arange(first_slices[-1]) + np.repeat(np.arange(count) * limit - first_slices[:-1], sizes)
        blocks.tiles = {name: _spread(name, each, at, count * limit) for name, each in blocks.tiles.items()}
    else:
        blocks.slices_each = 0
        blocks.columns |= {"slice": first_slices[:-1], "slices": sizes}
    if shared:
        assert first_segments is not None
        blocks.columns |= {"segment": starts[:-1], "output": firsts[:-1], "outputs": np.diff(firsts)}
        local = first_segments[:-1] - np.repeat(starts[:-1], np.diff(firsts))
        blocks.chunks = {"start": local, "count": np.diff(first_segments)}
        blocks.sum_bytes += (
            int(np.diff(starts).max()) * part.height * context.item_bytes * context.vectors.group
        )
    if staged and not (context.on_cpu and part.hot is None):
        panels = np.searchsorted(part.panel_starts, starts[:-1], "right") - 1
        widths = np.diff(part.panel_bounds)[panels]
        blocks.columns |= {"column": part.panel_bounds[panels], "columns": widths}
        blocks.stage_bytes = int(widths.max()) * context.item_bytes


def _spread(name: str, column: Array, at: Array, size: int) -> Array:
    """Puts a column's values `at` their indices. The empty slices between keep a constant column constant."""
    spread = np.full(size, 0 if name in ("segments", "depth") else column[0], column.dtype)
    spread[at] = column
    return spread
