"""A model of the CPU kernel's time."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product

from tilewright.core.integers import ceil_div, round_up
from tilewright.gemm.engines.case import Tile
from tilewright.gemm.engines.cpu.plan import (
    FETCH_A,
    FETCH_B,
    IN_PLACE,
    LINE,
    PACKED,
    REPACKED,
    CpuPlan,
    Method,
    Planner,
)
from tilewright.gemm.operand import Operand
from tilewright.gemm.problem import Scheduler

_CLOCK_HZ = 3e9
TEAM_CYCLES = 2000
"""The cost of starting some threads and waiting for them."""
# As in cpu_scheduler.h.
_MEMBER_CYCLES = 8000


def seconds(planner: Planner, method: Method, plan: CpuPlan) -> float:
    return (_grouped if planner.problem.grouped else _single)(planner, method, plan) / _CLOCK_HZ


def _single(planner: Planner, method: Method, plan: CpuPlan) -> float:
    tile = Tile(plan.tile_m, plan.tile_n, min(plan.k, ceil_div(plan.blocks, plan.split) * plan.tile_k))
    rounds = ceil_div(plan.tasks, plan.members)
    # Some thread always lags, and the others wait for part of its last task.
    lag = 0.04 if plan.members > 1 else 0
    cycles, phases = (rounds + lag) * _task(planner, method, plan, tile, rounds), 1
    if REPACKED in (method.a_source, method.b_source):
        a_pack, b_pack = _packing(planner, method, tile)
        repacking = a_pack * plan.tile_rows if method.a_source == REPACKED else 0
        repacking += b_pack * plan.tile_columns if method.b_source == REPACKED else 0
        cycles, phases = cycles + 3 * repacking * plan.split / plan.members, phases + 1
    if plan.split > 1:
        cycles, phases = cycles + rounds * tile.m * tile.n / 2, phases + 1
    return cycles + phases * _team(plan.members)


def _grouped(planner: Planner, method: Method, plan: CpuPlan) -> float:
    """Assumes that the scheduler makes a group's tiles equal, and balances the threads."""
    cycles, samples = 0.0, planner.samples[method.swap]
    groups = sum(copies for copies, _ in samples)
    for copies, (m, n, k) in samples:
        down, across = ceil_div(m, plan.tile_m), ceil_div(n, plan.tile_n)
        rows = min(m, round_up(ceil_div(m, down), method.rows))
        columns = min(n, round_up(ceil_div(n, across), planner.columns(method)))
        task = _task(planner, method, plan, Tile(rows, columns, k), groups * down * across / plan.members)
        cycles += copies * (m * n / (rows * columns) * task + 200 * down * across)
    members = min(plan.members, 1 + int(cycles / _MEMBER_CYCLES))
    return cycles / members + 100 * groups + _team(members)


def _team(members: int) -> float:
    return TEAM_CYCLES + 100 * members if members > 1 else 0


def _task(planner: Planner, method: Method, plan: CpuPlan, tile: Tile, rounds: float) -> float:
    """The cycles of one task, where each thread does `rounds` of them."""
    view, lanes, depth = planner.views[method.swap, method.dot], planner.lanes, planner.depth
    m, n, k = tile
    streams, step = method.b_source == IN_PLACE and not method.dot, plan.step
    if streams and view.b.blocked and not view.b.pieces_first:
        step = min(step, view.storages[1].group)
    strips = ceil_div(m, method.rows)
    micro_tiles, sums = strips * ceil_div(n, planner.columns(method)), method.rows * method.vectors
    across, iterations = (
        (n, ceil_div(k, lanes * depth)) if method.dot else (ceil_div(n, lanes), ceil_div(k, depth))
    )
    work = iterations * cover_cycles(m, across, method.rows, method.vectors, method.dot)
    if streams and view.grouped:
        sums = min(m, method.rows) * method.vectors
    work += micro_tiles * ceil_div(k, step) * (30 + sums * (4 if method.dot else 1.5))
    work += m * n * (1.5 if method.dot or not view.c.by_row else 0.1)
    if epilogue := planner.problem.whole_epilogue:
        work += m * ceil_div(n, method.vectors if method.dot else lanes) * (1 + 0.9 * epilogue.cost)
    if view.weights:
        # Each strip of dot products unpacks the weights anew.
        work += (strips if method.dot else 1) * n * k / lanes * (1.5 if view.a.dtype == "fp32" else 2.5)
    if view.integer and streams:
        # Each strip interleaves the lines of B anew.
        work += strips * across * k * 0.8
    if depth == 4 and view.a.dtype == view.b.dtype:
        # The offsets of flipped integers.
        work += m * (k / (lanes * depth) + 4 * ceil_div(k, step))
    if depth == 2 and method.dot:
        work += micro_tiles * iterations * (method.rows + method.vectors) * 0.5
    if n * min(k, step if method.b_source == IN_PLACE else plan.tile_k) > planner.block_cells * depth:
        work *= 1.15

    # Memory costs are per cache line, and higher when a thread's data does not stay in its cache. Prefetching
    # pays only where there is arithmetic to hide it behind.
    a_lines, b_lines = (size * k * view.a.itemsize / 64 for size in (m, n))
    b_lines *= view.weights.bits / (8 * view.a.itemsize) if view.weights else 1
    far = rounds * (a_lines + b_lines) * LINE > 2 * planner.block_cells
    a_read = (2 if method.prefetch == FETCH_A and n > 4 else 4) if far else 0.5
    b_read = (2 if method.prefetch == FETCH_B and m > 4 else 4) if far else 0.5
    if method.dot and method.lookahead:
        b_read *= 0.7
    if method.a_source == IN_PLACE and not view.a.by_row and far:
        a_read *= 8
    if streams and not view.b.blocked:
        # Rows a multiple of 1 KB apart crowd a few of the cache's sets.
        line = n if view.scheduler == Scheduler.LISTED else view.n
        if line * view.b.itemsize % 1024 == 0 and step > 8:
            b_read += 5 * strips
        if far and step > 32 and not method.prefetch:
            b_read += 8
    work += a_lines * a_read + b_lines * b_read + method.prefetch * micro_tiles * iterations * 0.02
    a_pack, b_pack = _packing(planner, method, tile)
    work += a_pack if method.a_source == PACKED else 0
    return work + (b_pack if method.b_source == PACKED else 0)


def _packing(planner: Planner, method: Method, tile: Tile) -> tuple[float, float]:
    """The cycles to pack a task's A, and its B."""
    view, lines = planner.views[method.swap, method.dot], tile.k / planner.depth / LINE

    def cycles_per_line(operand: Operand, usual: int, across_k: bool) -> float:
        return (usual + (2 * (planner.depth - 1) if across_k else 0)) * (1.5 if operand.blocked else 1)

    of_a = cycles_per_line(view.a, 4 if view.a.by_row else 8, not view.a.by_row)
    of_b = cycles_per_line(view.b, 5 if view.b.by_row else 10, view.b.by_row)
    return tile.m * lines * of_a, round_up(tile.n, planner.lanes) * lines * of_b


def _pieces(size: int, whole: int, smaller: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """The sides that the micro-kernels cut a length into, each with its count."""
    for side in (whole, *smaller):
        count, size = divmod(size, side)
        yield side, count


@lru_cache(4096)
def cover_cycles(m: int, across: int, rows: int, vectors: int, dot: int) -> float:
    """The cycles for one k iteration of every micro-kernel that covers m x `across` vectors of sums."""

    def iteration(r: int, v: int) -> float:
        # Two FMAs or two loads a cycle, and four cycles before a sum can be added to again.
        return max(r * v / 2, (r + v) / 2, 4) + (r + v) * (0.3 if dot else 0.05)

    if dot:
        return ceil_div(m, rows) * ceil_div(across, vectors) * iteration(rows, vectors)
    pairs = product(_pieces(m, rows, (4, 2, 1)), _pieces(across, vectors, (2, 1)))
    return sum(down * along * iteration(r, v) for (r, down), (v, along) in pairs)
