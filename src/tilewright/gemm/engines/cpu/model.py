"""A model of the CPU kernel's time."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product

from tilewright.gemm.engines.cpu.plan import (
    FETCH_A,
    FETCH_B,
    IN_PLACE,
    LINE,
    PACKED,
    REPACKED,
    Method,
    Plan,
    Planner,
)
from tilewright.gemm.engines.engine import parts

_HERTZ = 3e9
TEAM_CYCLES = 2000
"""To start some threads and wait for them."""


def seconds(planner: Planner, method: Method, plan: Plan) -> float:
    view, lanes = planner.views[method.swap, method.dot], planner.lanes
    m, n, k = plan.tile_m, plan.tile_n, min(view.k, parts(plan.blocks, plan.split) * plan.tile_k)
    rounds, strips = parts(plan.tasks, plan.members), parts(m, method.rows)
    micro_tiles, sums = strips * parts(n, planner.columns(method)), method.rows * method.vectors
    across, turns = (n, parts(k, lanes)) if method.dot else (parts(n, lanes), k)
    work = turns * cover_cycles(m, across, method.rows, method.vectors, method.dot)
    work += micro_tiles * parts(k, plan.step) * (30 + sums * (4 if method.dot else 1.5))
    work += m * n * (1.5 if method.dot or not view.c.by_row else 0.1)
    if n * (plan.step if method.b_source == IN_PLACE else plan.tile_k) > planner.block_floats:
        work *= 1.15

    # The rest is by the cache line, and dearer when a thread's share does not stay in its cache.
    # Fetching ahead pays only where there is arithmetic to hide it behind.
    a_lines, b_lines = (size * k * view.a.itemsize / 64 for size in (m, n))
    far = rounds * (a_lines + b_lines) * LINE > 2 * planner.block_floats
    a_read = (2 if method.prefetch == FETCH_A and n > 4 else 4) if far else 0.5
    b_read = (2 if method.prefetch == FETCH_B and m > 4 else 4) if far else 0.5
    a_pack = m * k / LINE * (4 if view.a.by_row else 8)
    b_pack = across * lanes * k / LINE * (5 if view.b.by_row else 10)
    if method.a_source == IN_PLACE and not view.a.by_row and far:
        a_read *= 8
    if method.b_source == IN_PLACE and not method.dot:
        # Rows a multiple of 1 KB apart crowd a few of the cache's sets.
        crowded = view.n * view.b.itemsize % 1024 == 0 and plan.step > 8
        b_read += 5 * strips * crowded + 8 * (far and plan.step > 32 and not method.prefetch)
    work += a_lines * a_read + b_lines * b_read + method.prefetch * micro_tiles * turns * 0.02
    work += a_pack * (method.a_source == PACKED) + b_pack * (method.b_source == PACKED)
    # Some thread always lags, and the others wait out a share of its last task.
    cycles = (rounds + 0.04 * (plan.members > 1)) * work

    phases = 1 + (plan.split > 1) + (REPACKED in (method.a_source, method.b_source))
    repacking = a_pack * plan.tile_rows * (method.a_source == REPACKED)
    repacking += b_pack * plan.tile_columns * (method.b_source == REPACKED)
    cycles += 3 * repacking * plan.split / plan.members
    cycles += (plan.split > 1) * rounds * m * n / 2
    return (cycles + phases * (plan.members > 1) * (TEAM_CYCLES + 100 * plan.members)) / _HERTZ


def _pieces(size: int, whole: int, smaller: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """The sides that the micro-kernels cut a length into, each with its count."""
    for side in (whole, *smaller):
        count, size = divmod(size, side)
        yield side, count


@lru_cache(4096)
def cover_cycles(m: int, across: int, rows: int, vectors: int, dot: int) -> float:
    """For one turn of every micro-kernel over m x `across` vectors of sums."""

    def turn(r: int, v: int) -> float:
        # Two FMAs or two loads a cycle, and four cycles before a sum can be added to again.
        return max(r * v / 2, (r + v) / 2, 4) + (r + v) * (0.3 if dot else 0.05)

    if dot:
        return parts(m, rows) * parts(across, vectors) * turn(rows, vectors)
    pairs = product(_pieces(m, rows, (4, 2, 1)), _pieces(across, vectors, (2, 1)))
    return sum(down * along * turn(r, v) for (r, down), (v, along) in pairs)
