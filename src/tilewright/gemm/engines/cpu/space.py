"""The methods and tilings that the CPU's default space is drawn from."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import product

from tilewright.gemm.case import MAX_TILE, Case, Tile, Variant
from tilewright.gemm.engines.cpu.model import TEAM_CYCLES, cover_cycles
from tilewright.gemm.engines.cpu.plan import (
    FETCH_A,
    FETCH_B,
    FETCH_NOTHING,
    IN_PLACE,
    LINE,
    PACKED,
    REPACKED,
    Method,
    Planner,
)
from tilewright.gemm.engines.engine import Engine, parts, rounded_up
from tilewright.gemm.problem import Problem

_SKINNY = 128
"""Up to this many uses of an element, bringing it from memory costs about as much as using it."""


class Candidates:
    def __init__(self, engine: Engine, planner: Planner) -> None:
        self.engine, self.planner = engine, planner

    def methods(self, variant: Variant) -> Iterator[Method]:
        problem = self.planner.problem
        skinny = min(problem.m, problem.n) <= _SKINNY
        for swap in (0, 1) if skinny else (int(not problem.c.by_row),):
            view = self.planner.views[swap, 0]
            repacks_a, repacks_b = variant.repacks[:: -1 if swap else 1]
            streams = view.m <= _SKINNY and view.b.by_row and not repacks_b
            a_sources = (REPACKED,) if repacks_a else (IN_PLACE, PACKED)
            b_sources = (REPACKED,) if repacks_b else (PACKED, IN_PLACE) if streams else (PACKED,)
            prefetches = FETCH_NOTHING, FETCH_B if streams else FETCH_A
            lookaheads = (0, 8) if self.planner.lanes == 16 and not skinny else (0,)
            ways = product(self._shapes(swap, 0), a_sources, b_sources, prefetches, lookaheads)
            methods = [Method(swap, 0, *shape, *rest) for shape, *rest in ways]
            if skinny and not any(variant.repacks) and (problem.n > problem.m) == swap:
                dots = product(self._shapes(swap, 1), (FETCH_NOTHING, FETCH_A))
                methods += [Method(swap, 1, *shape, IN_PLACE, IN_PLACE, fetch) for shape, fetch in dots]
            yield from (method for method in methods if not self.planner.unfit(method))

    def _shapes(self, swap: int, dot: int) -> list[tuple[int, int]]:
        """The few micro-kernels that waste least on this matrix."""
        view, unit = self.planner.views[swap, dot], 1 if dot else self.planner.lanes
        across = parts(view.n, unit)

        def cycles(shape: tuple[int, int]) -> float:
            return cover_cycles(view.m, across, *shape, dot)

        # Many rows run out of registers for their addresses, or of ways in the first cache.
        heights = {min(rows, view.m) for rows in ((4, 5, 6) if dot else (4, 5, 6, 7, 8))}
        best = []
        for vectors in range(1, min(5 if dot else 4 if view.m > 2 else 8, across) + 1):
            if fitting := [
                (rows, vectors) for rows in heights if (rows + 1) * vectors < self.planner.registers
            ]:
                best.append(min(fitting, key=cycles))
        if self.planner.registers == 32 and view.m >= 12 and not dot:
            best.append((12, min(2, across)))
        best.sort(key=cycles)
        return [
            shape for shape in best[: 2 + (self.planner.lanes == 16)] if cycles(shape) < 1.2 * cycles(best[0])
        ]

    @cached_property
    def _teams(self) -> list[int]:
        """Counts of threads worth trying. A case uses no more than it has tasks."""
        problem, units = self.planner.problem, self.planner.device.units
        cycles = problem.flops / (4 * self.planner.lanes) + sum(problem.nbytes) / 32
        most = max(1, min(units, int(cycles / TEAM_CYCLES)))
        if cycles > 20 * TEAM_CYCLES * units:
            return [units]
        counts = {most if most == units else 1, *(1 << power for power in range(most.bit_length()))}
        return sorted(counts)[-3:]

    def _blocks(self, method: Method) -> list[tuple[int, int]]:
        """The most columns and the most k for a block of B."""
        view, floats = self.planner.views[method.swap, method.dot], self.planner.block_floats
        if method.dot:
            return [(_SKINNY, depth) for depth in (512, 2048, 8192)]
        if method.b_source == IN_PLACE:
            return [(2048, depth) for depth in ((16, 32, 64) if method.prefetch else (8, 32, 128))]
        if method.prefetch == FETCH_B:
            return [(256, 32), (256, 64), (256, 128), (1024, 32), (1024, 64)]
        if view.n <= _SKINNY:
            return [(_SKINNY, depth) for depth in (256, 1024, 4096)]
        sizes = (
            (floats, 256),
            (floats, 512),
            (floats, 1024),
            (floats // 2, 512),
            (floats // 2, 1024),
            (floats // 4, 1024),
        )
        return [(size // depth, depth) for size, depth in sizes]

    def tilings(self, variant: Variant, method: Method) -> Iterator[Case]:
        """Each gives every thread of a team as many tasks as the others."""
        view, columns = self.planner.views[method.swap, method.dot], self.planner.columns(method)
        sources = (method.a_source, method.b_source)[:: -1 if method.swap else 1]
        unpacked = sum(bit for bit, source in zip((1, 2), sources, strict=True) if source == IN_PLACE)
        options = {name: value for name, value in method._asdict().items() if name in self.engine.defaults}
        options["unpacked"] = 0 if method.dot else unpacked
        for team, (widest, deepest) in product(self._teams, self._blocks(method)):
            for split, down, across in self._grids(view, method, team, widest):
                m = _side(view.m, down, method.rows, 1)
                n = _side(view.n, across, columns, 1 if method.dot else self.planner.lanes)
                k = step = _side(view.k, rounded_up(parts(view.k, deepest), split), min(deepest, LINE))
                if method.a_source != IN_PLACE and method.b_source == IN_PLACE:
                    k = min(step * parts(256, step), _side(view.k, split, step))
                # With one task each, or one line of tiles, the order changes nothing.
                ordered = down > 1 and across > 1 and split * down * across > team
                for swizzle in ((1, 1), (1, 0), (4, 0)) if ordered else ((1, 1),):
                    case = self.engine.case(variant, Tile(m, n, k), step, swizzle, **options, split=split)
                    yield case.transposed if method.swap else case

    def _grids(self, view: Problem, method: Method, team: int, widest: int) -> Iterator[tuple[int, int, int]]:
        """The parts of k, of m and of n. The finer ones let a thread take over from one that lags."""
        few_tiles = min(view.m, view.n) <= _SKINNY or view.m * view.n < team * _SKINNY**2
        splits = {1, team, math.gcd(team, 4)} if few_tiles and view.k >= 64 * team else {1}
        for split in sorted(splits):
            sharers, needed = team // split, parts(view.n, widest)
            if view.m <= _SKINNY or view.m < sharers * method.rows:
                yield split, 1, rounded_up(needed, sharers)
                if team > 1 and needed < 4 * sharers <= view.n // (2 * self.planner.columns(method)):
                    yield split, 1, 4 * sharers
            down = sharers // math.gcd(sharers, needed)
            if view.m >= down * method.rows:
                yield split, down, needed
            if view.m >= 2 * _SKINNY * down:
                yield split, rounded_up(parts(view.m, min(view.m // (4 * down), 4 * _SKINNY)), down), needed


def _side(size: int, count: int, unit: int, finer: int | None = None) -> int:
    """A tile's side for so many tiles: whole units, unless that would leave the last tile much shorter."""
    even = parts(size, count)
    side = rounded_up(even, unit)
    if finer and side > 1.03 * even:
        side = rounded_up(even, finer)
    return min(side, size, MAX_TILE)
