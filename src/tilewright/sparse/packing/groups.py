"""Groups a part's segments into the work of each thread block."""

import numpy as np

from tilewright.core.integers import round_up
from tilewright.core.program import Array
from tilewright.sparse.graph.operators import Block
from tilewright.sparse.packing.part import Part

_NO_LIMIT = 1 << 62


def _totals(weights: Array) -> Array:
    totals = np.zeros(len(weights) + 1, np.int64)
    np.cumsum(weights, out=totals[1:])
    return totals


def groups(
    part: Part, block: Block, weights: Array, slots: Array | None = None, capacity: int = _NO_LIMIT
) -> Array:
    """Each group's first segment, and the end. No group spans two panels or has `slots` over `capacity`.

    `block(count=)` makes the heaviest group as light as it can be. If the capacity or the panels allow no
    such count, it makes a multiple, so that the blocks still come in whole waves.
    """
    if block.chunk:
        return np.arange(part.segments + 1, dtype=np.int32)
    totals = np.arange(part.segments + 1) if block.rows else _totals(weights)
    others = totals if slots is None else _totals(slots)
    breaks, firsts = part.panel_starts.astype(np.int32), np.empty(part.segments + 1, np.int32)

    def cut(limit: int) -> int:
        limits = np.array([limit, capacity])
        return part.run("cut_groups", totals, others, limits, breaks, len(breaks) - 1, firsts)

    limit = block.rows or block.nonzeros
    if block.count:
        limit = int(totals[-1])
        count = round_up(cut(limit), block.count)
        low = limit // count
        while limit - low > 1 + limit // 1000:
            middle = (low + limit) // 2
            low, limit = (low, middle) if cut(middle) <= count else (middle, limit)
    return firsts[: cut(limit) + 1].copy()
