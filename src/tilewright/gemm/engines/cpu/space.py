"""The methods and tilings that the CPU's default space is drawn from."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import product
from typing import NamedTuple

from tilewright.core.integers import ceil_div, round_up
from tilewright.gemm.engines.case import MAX_TILE, Case, Tile, Variant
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
from tilewright.gemm.engines.engine import Engine
from tilewright.gemm.problem import Problem, Scheduler
from tilewright.gemm.weights import BLOCK_K

_SKINNY = 128
"""With up to this many uses of an element, loading it costs about as much as its arithmetic."""
_FEW_ROWS = 6
"""One micro-kernel of dot products can take so many, and then reads B once, in the order of memory."""


class _Tiling(NamedTuple):
    split: int
    m: int
    n: int
    ordered: bool
    """Whether the order of the tiles matters."""


class Candidates:
    def __init__(self, engine: Engine, planner: Planner) -> None:
        self.engine, self.planner = engine, planner

    def methods(self, variant: Variant) -> Iterator[Method]:
        usual = self._typical(0)
        skinny = min(usual.m, usual.n) <= _SKINNY
        for swap in (0, 1) if skinny else (int(not self.planner.problem.c.by_row),):
            view = self.planner.views[swap, 0]
            repacks_a, repacks_b = variant.repacks[::-1] if swap else variant.repacks
            streams = self._typical(swap).m <= _SKINNY and view.b.by_row and not repacks_b
            a_sources = (REPACKED,) if repacks_a else (IN_PLACE, PACKED)
            b_sources = (REPACKED,) if repacks_b else (PACKED, IN_PLACE) if streams else (PACKED,)
            prefetches = FETCH_NOTHING, FETCH_B if streams and not view.b.blocked else FETCH_A
            lookaheads = (0, 8) if self.planner.lanes == 16 and not skinny else (0,)
            ways = product(self._shapes(swap, 0), a_sources, b_sources, prefetches, lookaheads)
            methods = [Method(swap, 0, *shape, *rest) for shape, *rest in ways]
            dots_swap = usual.n > usual.m and not view.weights
            if skinny and not any(variant.repacks) and dots_swap == swap:
                dots = product(self._shapes(swap, 1), (FETCH_NOTHING, FETCH_A))
                methods += [Method(swap, 1, *shape, IN_PLACE, IN_PLACE, fetch) for shape, fetch in dots]
            if not swap and usual.m <= _FEW_ROWS < usual.n and not any(variant.repacks):
                shapes = [(usual.m, vectors) for vectors in (2, 4, 8)]
                methods += [Method(0, 1, *shape, IN_PLACE, IN_PLACE, FETCH_NOTHING, 8) for shape in shapes]
            yield from (method for method in methods if not self.planner.prune_reason(method))

    def _typical(self, swap: int) -> Tile:
        """The sizes of the product, or of its median group."""
        samples = self.planner.samples[swap]
        return samples[len(samples) // 2].sizes

    def _shapes(self, swap: int, dot: int) -> list[tuple[int, int]]:
        """The few micro-kernels that waste least on this matrix."""
        samples, unit = self.planner.samples[swap], 1 if dot else self.planner.lanes
        m, across = max(sizes.m for _, sizes in samples), ceil_div(max(sizes.n for _, sizes in samples), unit)

        def cycles(shape: tuple[int, int]) -> float:
            return sum(
                copies * sizes.k * cover_cycles(sizes.m, ceil_div(sizes.n, unit), *shape, dot)
                for copies, sizes in samples
            )

        # More rows would run out of registers for their addresses, or of ways in the L1 cache.
        heights = {min(rows, m) for rows in ((4, 5, 6) if dot else (4, 5, 6, 7, 8))}
        problem, best = self.planner.problem, []
        if problem.gated and swap:
            heights = {round_up(rows, 2) for rows in heights}
        widths: Iterable[int] = range(1, min(5 if dot else 4 if m > 2 else 8, across) + 1)
        if dot and (problem.weights or (problem.gated and not swap)):
            widths = 2, 4, 8
        for vectors in widths:
            fitting = [(rows, vectors) for rows in heights if (rows + 1) * vectors < self.planner.registers]
            if fitting:
                best.append(min(fitting, key=cycles))
        if self.planner.lanes == 16 and m >= 12 and not dot:
            best.append((12, min(2, across)))
        best.sort(key=cycles)
        count = 3 if self.planner.lanes == 16 else 2
        return [shape for shape in best[:count] if cycles(shape) < 1.2 * cycles(best[0])]

    @cached_property
    def _thread_counts(self) -> list[int]:
        """Counts of threads worth trying. A case uses no more than it has tasks."""
        problem, units = self.planner.problem, self.planner.device.units
        cycles = problem.flops / (4 * self.planner.lanes * self.planner.depth) + sum(problem.nbytes) / 32
        most = max(1, min(units, int(cycles / TEAM_CYCLES)))
        if cycles > 20 * TEAM_CYCLES * units:
            return [units]
        counts = {most if most == units else 1, *(1 << power for power in range(most.bit_length()))}
        return sorted(counts)[-3:]

    def _blocks(self, method: Method) -> list[tuple[int, int]]:
        """Bounds on the columns and the k of a cache block of B."""
        view, cells = self.planner.views[method.swap, method.dot], self.planner.block_cells
        if method.dot:
            sizes = [(_SKINNY, depth) for depth in ((MAX_TILE,) if method.lookahead else (512, 2048, 8192))]
        elif method.b_source == IN_PLACE and view.b.blocked:
            return [(2048, depth) for depth in (64, 256, 1024)]
        elif method.b_source == IN_PLACE:
            return [(2048, depth) for depth in ((16, 32, 64) if method.prefetch else (8, 32, 128))]
        elif method.prefetch == FETCH_B:
            sizes = [(256, 32), (256, 64), (256, 128), (1024, 32), (1024, 64)]
        elif self._typical(method.swap).n <= _SKINNY:
            sizes = [(_SKINNY, depth) for depth in (256, 1024, 4096)]
        else:
            shares = (1, 256), (1, 512), (1, 1024), (2, 512), (2, 1024), (4, 1024)
            sizes = [(cells // share // depth, depth) for share, depth in shares]
        return [(columns, depth * self.planner.depth) for columns, depth in sizes]

    def tilings(self, variant: Variant, method: Method) -> Iterator[Case]:
        view = self.planner.views[method.swap, method.dot]
        sources = (method.b_source, method.a_source) if method.swap else (method.a_source, method.b_source)
        unpacked = sum(bit for bit, source in zip((1, 2), sources, strict=True) if source == IN_PLACE)
        options = {name: value for name, value in method._asdict().items() if name in self.engine.defaults}
        options["unpacked"] = 0 if method.dot else unpacked
        for widest, deepest in self._blocks(method):
            tiles = (self._for_groups if view.grouped else self._for_threads)(view, method, widest)
            for split, m, n, ordered in tiles:
                count = round_up(ceil_div(view.k, deepest), split)
                k = step = _side(
                    view.k, count, BLOCK_K if view.weights else min(deepest, LINE * self.planner.depth)
                )
                if view.scheduler == Scheduler.LISTED:
                    k = step = min(view.k, deepest)
                if method.a_source != IN_PLACE and method.b_source == IN_PLACE:
                    k = min(step * ceil_div(256 * self.planner.depth, step), _side(view.k, split, step))
                for swizzle in ((1, 1), (1, 0), (4, 0)) if ordered else ((1, 1),):
                    case = self.engine.case(variant, Tile(m, n, k), step, swizzle, **options, split=split)
                    yield case.transposed if method.swap else case

    def _for_groups(self, view: Problem, method: Method, widest: int) -> Iterator[_Tiling]:
        """These sides are only bounds, which the scheduler lowers to suit each call."""
        rows = 4 * _SKINNY
        if not method.dot and (method.b_source == IN_PLACE or method.prefetch == FETCH_B):
            # Short steps go over all of a tile's sums, which must stay in the cache even for a large group.
            usual = self._typical(method.swap)
            rows = max(usual.m, min(2 * _SKINNY, self.planner.block_cells // min(widest, usual.n)))
        columns = round_up(widest, self.planner.columns(method))
        yield _Tiling(1, min(view.m, round_up(rows, method.rows)), min(view.n, columns), False)

    def _for_threads(self, view: Problem, method: Method, widest: int) -> Iterator[_Tiling]:
        """Tilings that give every thread the same number of tasks."""
        for team in self._thread_counts:
            for split, down, across in self._grids(view, method, team, widest):
                pair, columns = 1 + view.gated, self.planner.columns(method)
                m = _side(view.m, down, method.rows, pair)
                n = _side(
                    view.n,
                    across,
                    columns,
                    self.planner.lanes if not method.dot else columns if view.weights else pair,
                )
                # With one task each, or one line of tiles, the order changes nothing.
                yield _Tiling(split, m, n, down > 1 and across > 1 and split * down * across > team)

    def _grids(self, view: Problem, method: Method, team: int, widest: int) -> Iterator[tuple[int, int, int]]:
        """Numbers of parts of k, m and n. The finer grids let threads steal work from one that lags."""
        few_tiles = min(view.m, view.n) <= _SKINNY or view.m * view.n < team * _SKINNY**2
        splits = {1, team, math.gcd(team, 4)} if few_tiles and view.k >= 64 * team else {1}
        for split in sorted(splits):
            sharers, needed = team // split, ceil_div(view.n, widest)
            if view.m <= _SKINNY or view.m < sharers * method.rows:
                yield split, 1, round_up(needed, sharers)
                if team > 1 and needed < 4 * sharers <= view.n // (2 * self.planner.columns(method)):
                    yield split, 1, 4 * sharers
            down = sharers // math.gcd(sharers, needed)
            if view.m >= down * method.rows:
                yield split, down, needed
            if view.m >= 2 * _SKINNY * down:
                yield split, round_up(ceil_div(view.m, min(view.m // (4 * down), 4 * _SKINNY)), down), needed


def _side(size: int, count: int, unit: int, finer: int | None = None) -> int:
    """The side that cuts a size into `count` tiles: a multiple of `unit`, or of `finer` if that is uneven."""
    even = ceil_div(size, count)
    side = round_up(even, unit)
    if finer and side > 1.03 * even:
        side = round_up(even, finer)
    return min(side, size, MAX_TILE)
