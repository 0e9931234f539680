"""A part as bands of rows, whose sums stay in shared memory while the entries come in order of column."""

import numpy as np

from tilewright.core.integers import ceil_div
from tilewright.core.program import Array
from tilewright.runtime.host import aligned_bytes
from tilewright.sparse.graph.design import Leaf
from tilewright.sparse.graph.operators import WARP, Block, ByColumn
from tilewright.sparse.packing import native
from tilewright.sparse.packing.groups import groups
from tilewright.sparse.packing.part import Part, check_padding
from tilewright.sparse.packing.steps import VALUE_FORMS, PackingContext, Stages, Step, new_stream, place_tiles
from tilewright.sparse.packing.tables import table
from tilewright.tuning.task import Pruned

_BAND = np.dtype([("offset", "u4"), ("groups", "i4"), ("rest", "i4", 6)])
_NO_MEMORY, _TOO_PADDED = 1, 2
# The largest fraction of a block's batches that may add into one slot. The higher value makes more entries
# wait, and is used only to avoid a further wave of blocks.
_SLOT_LOADS = 0.5, 0.8
# The share of the slots that is held back for the last batch.
_SPARE = 1 / 16
MAX_PADDING = 1 << 10


def _bands(part: Part, block: Block, slots: int, batch: int) -> tuple[Array, Array]:
    """Each band's first segment, and the end; and the slots of each segment (1 if `batch` is 0)."""
    capacity, choices = slots - int(slots * _SPARE), []
    for load in _SLOT_LOADS:
        copies = np.ones(part.segments, np.int32)
        if batch:
            limit = max(1, round((block.nonzeros or part.entries / block.count) / batch * load))
            np.clip(ceil_div(part.lengths, limit), 1, capacity, out=copies)
        choices.append((groups(part, block, part.lengths + np.int64(1), copies, capacity), copies))
        if not batch or not block.count or len(choices[-1][0]) - 1 <= block.count:
            return choices[-1]
    return min(choices, key=lambda choice: (len(choice[0]) - 2) // block.count)


def stages(context: PackingContext, part: Part, leaf: Leaf) -> Stages:
    unit, block = leaf.unit, leaf.block
    assert isinstance(unit, ByColumn)
    assert block is not None
    width, stack = (WARP, 1) if context.on_cpu else context.lanes(leaf.interleave.ways)
    firsts, copies = _bands(part, block, unit.slots, 0 if context.on_cpu else context.threads * stack)
    count = len(firsts) - 1
    entries = np.add.reduceat(part.lengths, firsts[:-1], dtype=np.int64)
    used = int(np.add.reduceat(copies, firsts[:-1]).max())
    slots = min(unit.slots, used + context.threads * stack // 2)
    ordered = not (context.on_cpu or unit.atomic)
    padding = int(np.ceil(min(context.max_padding, MAX_PADDING)))
    batching = native.ints(width, stack, context.warps, ordered, slots, padding)
    coding, dictionary = context.coding(part, leaf.values)

    def pack() -> tuple[Array, ...]:
        bands, tiles = aligned_bytes(count * _BAND.itemsize).view(_BAND), np.zeros(count, np.uintp)
        status = part.run("pack_bands", batching, coding, firsts, count, copies, bands, tiles)
        offsets = stream = None
        try:
            if status & _NO_MEMORY:
                raise MemoryError("no memory to sort the entries by column")
            if status & _TOO_PADDED:
                raise Pruned(f"padding stores over {padding}x the entries of a block")
            check_padding(int(bands["groups"].sum()) * width * stack, part.entries, context.max_padding)
            offsets = place_tiles(bands["offset"])
            bands["offset"], stream = offsets[:-1], new_stream(offsets)
        finally:
            part.run("join_bands", offsets, tiles, count, stream)
        return stream, context.dictionary_or_floats(stream, dictionary, leaf.values), bands

    macros = {"STACK": stack, "VALUES": VALUE_FORMS.index(leaf.values.form), "ORDERED": int(ordered)}
    tables = {
        "blocks": table({"output": firsts[:-1], "outputs": np.diff(firsts)}),
        "outputs": table({"target": part.targets}),
    }
    macros |= context.output_macros(part, part.targets)
    costs, packed = entries + np.diff(firsts), ("stream", "dictionary", "bands")
    return [[Step("by_column", macros, tables, {}, count, costs, slots * context.item_bytes, packed, pack)]]
