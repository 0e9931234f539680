"""From a case to the CPU kernel's arguments: its method, its block sizes and its scratch."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from tilewright.core.integers import ceil_div, round_up
from tilewright.gemm.engines.case import Case, Tile, Variant
from tilewright.gemm.engines.cpu.samples import Sample, samples_of
from tilewright.gemm.operand import Operand
from tilewright.gemm.problem import Problem, Scheduler
from tilewright.gemm.weights import BLOCK_COLUMNS, BLOCK_K
from tilewright.runtime.device import DeviceInfo

IN_PLACE, PACKED, REPACKED = range(3)
FETCH_NOTHING, FETCH_A, FETCH_B = range(3)
LINE = 16
"""Cells in a cache line. A cell is 32 bits: a sum, a float, or integers that are neighbours in k."""
_RUN_BYTES, _ENTRY_BYTES = 128, 88
# A list's program may be given larger products than it was made for.
MIN_LISTED_SIDE = 256


class CpuPlan(NamedTuple):
    """`plan_t` of cpu_job.h, field for field."""

    m: int
    n: int
    k: int
    groups: int
    tile_m: int
    tile_n: int
    tile_k: int
    step: int
    band: int
    direction: int
    tile_rows: int
    tile_columns: int
    blocks: int
    members: int
    split: int
    prefetch: int
    a_source: int
    b_source: int
    a_pitch: int
    b_pitch: int
    a_cells: int
    b_cells: int
    sums_cells: int
    slot_cells: int
    offset_cells: int

    @property
    def tasks(self) -> int:
        return self.tile_rows * self.tile_columns * self.split

    @property
    def scratch_bytes(self) -> tuple[int, ...]:
        """For the threads' task ranges, the groups' entries, the blocks of A and B, sums and offsets."""
        of_a = self.tile_rows * self.blocks if self.a_source == REPACKED else self.members
        of_b = self.tile_columns * self.blocks if self.b_source == REPACKED else self.members
        of_sums = self.tasks if self.split > 1 else self.members
        cells = of_a * self.a_cells, of_b * self.b_cells, of_sums * self.sums_cells
        lists = _RUN_BYTES * self.members, _ENTRY_BYTES * (self.groups + 1)
        return *lists, *(4 * count for count in cells), 4 * self.members * self.offset_cells


class Method(NamedTuple):
    """The micro-kernel, and how it gets its A and its B."""

    swap: int
    dot: int
    rows: int
    vectors: int
    a_source: int
    b_source: int
    prefetch: int = FETCH_NOTHING
    lookahead: int = 0


class Planner:
    def __init__(self, problem: Problem, device: DeviceInfo) -> None:
        self.problem, self.device = problem, device
        self.lanes = device.vector_bytes // 4
        self.depth = 1 if not problem.integer else 4 if device.vnni else 2
        """The elements in a cell."""
        # Without VNNI the products need a register before they are added.
        self.registers = (32 if self.lanes == 16 else 16) - (self.depth == 2)
        self.block_cells = 1 << 18 if self.lanes == 16 else 1 << 16
        """Half the L2 cache of a typical processor with this vector width."""
        samples = samples_of(problem)
        transposed = tuple(Sample(count, Tile(n, m, k)) for count, (m, n, k) in samples)
        self.samples = samples, transposed
        """The products that a call is expected to have, indexed by `swap`."""
        if problem.scheduler == Scheduler.LISTED:
            m, n, k = (max(*sizes, MIN_LISTED_SIDE) for sizes in zip(*problem.products, strict=True))
            problem = replace(problem, m=m, n=n, k=k, listed=())
        both = problem, problem.transposed
        self.views = {(swap, dot): _simplified(both[swap], dot) for swap, dot in product((0, 1), repeat=2)}
        """The problem that the kernel sees, indexed by `swap` and `dot`. No tile is larger."""

    def columns(self, method: Method) -> int:
        return method.vectors * (1 if method.dot else self.lanes)

    def _method(self, variant: Variant, options: Mapping[str, int]) -> Method:
        sources = [
            REPACKED if repacks else IN_PLACE if options["dot"] or options["unpacked"] & bit else PACKED
            for bit, repacks in zip((1, 2), variant.repacks, strict=True)
        ]
        swap, dot, rows, vectors = (options[name] for name in Method._fields[:4])
        a_source, b_source = sources[::-1] if swap else sources
        return Method(swap, dot, rows, vectors, a_source, b_source, options["prefetch"], options["lookahead"])

    def plan(self, case: Case, options: Mapping[str, int]) -> tuple[Method, CpuPlan]:
        method = self._method(case.variant, options)
        view = self.views[method.swap, method.dot]
        (m, n, k), (band, direction) = case.l1, case.swizzle
        if method.swap:
            m, n, direction = n, m, 1 - direction
        if view.needs_wide_sums:
            k = min(k, view.max_int32_terms // self.depth * self.depth)
        k, step = (round_up(min(size, view.k), self.depth) for size in (k, min(case.l0_k, k)))
        tile = m, n, k = min(m, view.m), min(n, view.n), k
        counts = ceil_div(view.m, m), ceil_div(view.n, n), ceil_div(view.k, k)
        split = max(options["split"], view.min_splits(k))
        columns, members = self.columns(method), self.device.units
        if not view.grouped:
            members = min(members, counts[0] * counts[1] * split)
        strips, panels = ceil_div(m, method.rows), ceil_div(n, columns)
        # Odd pitches spread rows and panels over the cache's sets. Packing stores whole vectors, and so
        # needs some room beyond k.
        a_pitch = (ceil_div(k // self.depth, LINE) + 1 | 1) * LINE
        b_pitch = round_up(k // self.depth, self.lanes) + 1
        a_cells = 0 if method.a_source == IN_PLACE else strips * method.rows * a_pitch
        if method.b_source == IN_PLACE:
            b_cells = 0 if method.dot else columns * step
        else:
            b_cells = columns * panels * b_pitch
        slot = round_up(method.rows * columns, self.lanes)
        # If k may take several steps, each micro-tile keeps its sums in a slot of its own.
        cut_short = method.b_source == IN_PLACE and view.b.blocked
        stride = slot if step < view.k or cut_short or view.scheduler == Scheduler.LISTED else 0
        # Both are read or written in whole vectors, and threads must not share a cache line.
        sums_cells = round_up(max(strips * panels * stride, slot) + 2 * LINE, 2 * LINE)
        offset_cells = round_up(m + LINE, 2 * LINE) if self.depth == 4 else 0
        return method, CpuPlan(
            *(view.m, view.n, view.k, view.groups, *tile, step, band, direction, *counts),
            *(members, split, method.prefetch, method.a_source, method.b_source),
            *(a_pitch, b_pitch, a_cells, b_cells, sums_cells, stride, offset_cells),
        )

    def prune_reason(self, method: Method) -> str | None:
        view = self.views[method.swap, method.dot]
        if (method.rows + 1) * method.vectors >= self.registers:
            return "the micro-kernel needs too many registers"
        if view.weights and (method.swap or method.prefetch == FETCH_B):
            return "quantized weights must be the vector operand, with no prefetch 2"
        if view.weights and method.dot and (BLOCK_COLUMNS % method.vectors or method.prefetch):
            return "dot products of quantized weights need 1, 2, 4 or 8 vectors, and do their own prefetching"
        if view.gated and (method.rows if method.swap else self.columns(method)) % 2:
            return "a micro-tile must hold whole gated pairs"
        for operand, source in ((view.a, method.a_source), (view.b, method.b_source)):
            if source == REPACKED and (view.grouped or operand.blocked):
                return "neither a grouped product nor an operand in blocks is repacked"
        if method.lookahead and method.b_source == IN_PLACE and (not method.dot or view.weights):
            return "lookahead needs a packed vector operand, or dot products of plain matrices"
        if method.prefetch == FETCH_B and (method.b_source == REPACKED or view.b.layout != "row"):
            return "prefetch 2 needs a vector operand that is not repacked, in blocks or contiguous in k"
        if method.dot:
            fits = (view.a.layout, view.b.layout) == ("row", "column")
            return None if fits else "dot products need A and B contiguous in k, with no blocks"
        if method.a_source == IN_PLACE and not self._broadcasts_in_place(view):
            return (
                "the broadcast operand can be unpacked only in fp32, or with VNNI in whole fours of bytes "
                "along k; and not from blocks"
            )
        return self._streaming_prune_reason(method, view) if method.b_source == IN_PLACE else None

    def tiling_prune_reason(self, method: Method, plan: CpuPlan) -> str | None:
        view = self.views[method.swap, method.dot]
        if view.gated and (plan.tile_m if method.swap else plan.tile_n) % 2:
            return "a tile must hold whole gated pairs"
        if method.dot and method.lookahead and plan.step < plan.k:
            return "lookahead in dot products needs a step of all of k"
        if view.weights and any(size % BLOCK_K and size < view.k for size in (plan.tile_k, plan.step)):
            return f"quantized weights are taken in multiples of {BLOCK_K} along k"
        if view.weights and method.dot and plan.tile_n % method.vectors and plan.tile_n < view.n:
            return "dot products of quantized weights need tiles of whole micro-tiles"
        return None

    def _broadcasts_in_place(self, view: Problem) -> bool:
        if self.depth == 4:
            return view.a.layout == "row" and view.k % 4 == 0 and view.scheduler != Scheduler.LISTED
        return view.a.dtype == "fp32" and not view.a.blocked

    def _streaming_prune_reason(self, method: Method, view: Problem) -> str | None:
        if not view.b.by_row:
            return "the vector operand cannot be unpacked if it is contiguous in k"
        if method.prefetch == FETCH_A:
            return "prefetch 1 needs a packed vector operand"
        # A slice may begin anywhere in a block.
        storage, sliced = view.storages[1], view.scheduler == Scheduler.SLICED and method.swap
        if view.b.blocked and (storage.piece % self.lanes or storage.group % self.depth or sliced):
            return "the vector operand cannot be unpacked if a vector would lie in two blocks"
        return None


def _simplified(problem: Problem, dot: int) -> Problem:
    """A single row or column is the same in both layouts, so it gets the one that suits the kernel."""
    wanted = "row", "column" if dot else "row", "row"
    a, b, c = (
        Operand(operand.dtype, layout) if 1 in shape and not operand.blocked else operand
        for operand, shape, layout in zip(problem.operands, problem.shapes, wanted, strict=True)
    )
    return replace(problem, a=a, b=problem.b if problem.weights else b, c=c)
