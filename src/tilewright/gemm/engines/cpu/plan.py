"""From a case to what the CPU kernel is told: its method, its sizes and its scratch."""

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

from tilewright.gemm.case import Case, Variant
from tilewright.gemm.engines.engine import parts, rounded_up
from tilewright.gemm.problem import Operand, Problem
from tilewright.runtime.device import DeviceInfo

IN_PLACE, PACKED, REPACKED = range(3)
FETCH_NOTHING, FETCH_A, FETCH_B = range(3)
LINE = 16
"""Floats in a cache line."""
_RUN_BYTES = 128


class Plan(NamedTuple):
    """`plan_t` of cpu.c, field for field."""

    m: int
    n: int
    k: int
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
    a_floats: int
    b_floats: int
    sums_floats: int
    slot_floats: int

    @property
    def tasks(self) -> int:
        return self.tile_rows * self.tile_columns * self.split

    @property
    def scratch_bytes(self) -> tuple[int, ...]:
        """For the members' runs, the blocks of A, the blocks of B and the sums."""
        of_a = self.tile_rows * self.blocks if self.a_source == REPACKED else self.members
        of_b = self.tile_columns * self.blocks if self.b_source == REPACKED else self.members
        of_sums = self.tasks if self.split > 1 else self.members
        floats = of_a * self.a_floats, of_b * self.b_floats, of_sums * self.sums_floats
        return _RUN_BYTES * self.members, *(4 * count for count in floats)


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
        self.registers = 32 if self.lanes == 16 else 16
        self.block_floats = 1 << 18 if self.lanes == 16 else 1 << 16
        """Half the second cache of the usual processor with vectors so wide."""
        both = problem, problem.transposed
        self.views = {(swap, dot): _simplified(both[swap], dot) for swap, dot in product((0, 1), repeat=2)}
        """The problem that the kernel sees, by `swap` and `dot`."""

    def columns(self, method: Method) -> int:
        return method.vectors * (1 if method.dot else self.lanes)

    def _method(self, variant: Variant, options: Mapping[str, int]) -> Method:
        sources = [
            REPACKED if repacks else IN_PLACE if options["dot"] or options["unpacked"] & bit else PACKED
            for bit, repacks in zip((1, 2), variant.repacks, strict=True)
        ]
        swap, dot, rows, vectors = (options[name] for name in Method._fields[:4])
        return Method(
            swap,
            dot,
            rows,
            vectors,
            sources[swap],
            sources[1 - swap],
            options["prefetch"],
            options["lookahead"],
        )

    def plan(self, case: Case, options: Mapping[str, int]) -> tuple[Method, Plan]:
        method = self._method(case.variant, options)
        view = self.views[method.swap, method.dot]
        (m, n, k), (band, direction) = case.l1, case.swizzle
        if method.swap:
            m, n, direction = n, m, 1 - direction
        tile = m, n, k = min(m, view.m), min(n, view.n), min(k, view.k)
        counts = parts(view.m, m), parts(view.n, n), parts(view.k, k)
        step, split, columns = min(case.l0_k, k), options["split"], self.columns(method)
        members = min(self.device.units, counts[0] * counts[1] * split)
        strips, panels = parts(m, method.rows), parts(n, columns)
        # Odd pitches spread rows and panels over the cache's sets. Packing stores whole vectors, and so
        # needs some room beyond k.
        a_pitch = (parts(k, LINE) + 1 | 1) * LINE
        b_pitch = rounded_up(k, self.lanes) + 1
        a_floats = 0 if method.a_source == IN_PLACE else strips * method.rows * a_pitch
        b_floats = columns * (step * (not method.dot) if method.b_source == IN_PLACE else panels * b_pitch)
        slot = rounded_up(method.rows * columns, self.lanes)
        stride = slot * (step < view.k)
        # `store` reads whole vectors, and members must not share a line.
        sums_floats = rounded_up(max(strips * panels * stride, slot) + LINE, 2 * LINE)
        return method, Plan(
            *(view.m, view.n, view.k, *tile, step, band, direction, *counts),
            *(members, split, method.prefetch, method.a_source, method.b_source),
            *(a_pitch, b_pitch, a_floats, b_floats, sums_floats, stride),
        )

    def unfit(self, method: Method) -> str | None:
        view = self.views[method.swap, method.dot]
        if (method.rows + 1) * method.vectors >= self.registers:
            return "the micro-kernel needs too many registers"
        if method.lookahead and method.b_source == IN_PLACE:
            return "lookahead needs a packed vector operand"
        if method.prefetch == FETCH_B and (method.b_source == REPACKED or not view.b.by_row):
            return "prefetch 2 needs a vector operand that is neither repacked nor contiguous in k"
        if method.dot:
            return (
                None if view.a.by_row and not view.b.by_row else "dot products need A and B contiguous in k"
            )
        if method.a_source == IN_PLACE and view.a.dtype != "fp32":
            return "the broadcast operand can be unpacked only in fp32"
        if method.b_source == IN_PLACE and not view.b.by_row:
            return "the vector operand cannot be unpacked if it is contiguous in k"
        if method.b_source == IN_PLACE and method.prefetch == FETCH_A:
            return "prefetch 1 needs a packed vector operand"
        return None


def _simplified(problem: Problem, dot: int) -> Problem:
    """A single row or column lies the same in both layouts, so it takes the one that suits the kernel."""
    wanted = "row", "column" if dot else "row", "row"
    a, b, c = (
        Operand(operand.dtype, layout) if 1 in shape else operand
        for operand, shape, layout in zip(problem.operands, problem.shapes, wanted, strict=True)
    )
    return Problem(problem.m, problem.n, problem.k, a, b, c)
