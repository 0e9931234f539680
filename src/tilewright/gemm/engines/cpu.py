"""The CPU kernel: its parameters, its default space and a model of its time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import product
from typing import ClassVar, NamedTuple

import numpy as np

from tilewright.gemm.case import MAX_TILE, Case, Tile, Variant
from tilewright.gemm.engines.engine import KERNELS, Engine, parts, rounded_up
from tilewright.gemm.problem import Operand, Problem
from tilewright.runtime.kernel import Kernel, Launch, Scratch

_IN_PLACE, _PACKED, _REPACKED = range(3)
_FETCH_NOTHING, _FETCH_A, _FETCH_B = range(3)
_LINE = 16
"""Floats in a cache line."""
_RUN_BYTES = 128
_MOST_TASKS = 1 << 30
_RANGES = {
    "swap": (0, 1),
    "dot": (0, 1),
    "rows": (1, 16),
    "vectors": (1, 8),
    "unpacked": (0, 3),
    "prefetch": (0, 2),
    "lookahead": (0, 64),
    "split": (1, MAX_TILE),
}

_SKINNY = 128
"""Up to this many uses of an element, bringing it from memory costs about as much as using it."""
_MOST_CASES = 160
_HERTZ = 3e9
_TEAM_CYCLES = 2000
"""To start some threads and wait for them."""


class _Plan(NamedTuple):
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
        of_a = self.tile_rows * self.blocks if self.a_source == _REPACKED else self.members
        of_b = self.tile_columns * self.blocks if self.b_source == _REPACKED else self.members
        of_sums = self.tasks if self.split > 1 else self.members
        floats = of_a * self.a_floats, of_b * self.b_floats, of_sums * self.sums_floats
        return _RUN_BYTES * self.members, *(4 * count for count in floats)


class _Method(NamedTuple):
    """The micro-kernel, and how it gets its A and its B."""

    swap: int
    dot: int
    rows: int
    vectors: int
    a_source: int
    b_source: int
    prefetch: int = _FETCH_NOTHING
    lookahead: int = 0


class Cpu(Engine):
    """The kernel broadcasts its A and loads vectors of its B. With `swap` those are the user's B and A."""

    name = ""
    defaults: ClassVar[Mapping[str, int]] = {
        "swap": 0,
        "dot": 0,
        "rows": 6,
        "vectors": 2,
        "unpacked": 0,
        "prefetch": 0,
        "lookahead": 0,
        "split": 1,
    }

    def serves(self) -> bool:
        return self.device.kind == "cpu"

    @cached_property
    def _lanes(self) -> int:
        return self.device.vector_bytes // 4

    @cached_property
    def _registers(self) -> int:
        return 32 if self._lanes == 16 else 16

    @cached_property
    def _block_floats(self) -> int:
        """Half the second cache of the usual processor with vectors so wide."""
        return 1 << 18 if self._lanes == 16 else 1 << 16

    @cached_property
    def _views(self) -> dict[tuple[int, int], Problem]:
        """The problem that the kernel sees, by `swap` and `dot`."""
        both = self.problem, self.problem.transposed
        return {(swap, dot): _simplified(both[swap], dot) for swap, dot in product((0, 1), repeat=2)}

    def _columns(self, method: _Method) -> int:
        return method.vectors * (1 if method.dot else self._lanes)

    def _method(self, variant: Variant, options: Mapping[str, int]) -> _Method:
        sources = [
            _REPACKED if repacks else _IN_PLACE if options["dot"] or options["unpacked"] & bit else _PACKED
            for bit, repacks in zip((1, 2), variant.repacks, strict=True)
        ]
        swap, dot, rows, vectors = (options[name] for name in _Method._fields[:4])
        return _Method(
            swap,
            dot,
            rows,
            vectors,
            sources[swap],
            sources[1 - swap],
            options["prefetch"],
            options["lookahead"],
        )

    def _plan(self, case: Case) -> tuple[_Method, _Plan]:
        options = self.options(case)
        method = self._method(case.variant, options)
        view = self._views[method.swap, method.dot]
        (m, n, k), (band, direction) = case.l1, case.swizzle
        if method.swap:
            m, n, direction = n, m, 1 - direction
        tile = m, n, k = min(m, view.m), min(n, view.n), min(k, view.k)
        counts = parts(view.m, m), parts(view.n, n), parts(view.k, k)
        step, split, columns = min(case.l0_k, k), options["split"], self._columns(method)
        members = min(self.device.units, counts[0] * counts[1] * split)
        strips, panels = parts(m, method.rows), parts(n, columns)
        # Odd pitches spread rows and panels over the cache's sets. Packing stores whole vectors, and so
        # needs some room beyond k.
        a_pitch = (parts(k, _LINE) + 1 | 1) * _LINE
        b_pitch = rounded_up(k, self._lanes) + 1
        a_floats = 0 if method.a_source == _IN_PLACE else strips * method.rows * a_pitch
        b_floats = columns * (step * (not method.dot) if method.b_source == _IN_PLACE else panels * b_pitch)
        slot = rounded_up(method.rows * columns, self._lanes)
        stride = slot * (step < view.k)
        # `store` reads whole vectors, and members must not share a line.
        sums_floats = rounded_up(max(strips * panels * stride, slot) + _LINE, 2 * _LINE)
        return method, _Plan(
            *(view.m, view.n, view.k, *tile, step, band, direction, *counts),
            *(members, split, method.prefetch, method.a_source, method.b_source),
            *(a_pitch, b_pitch, a_floats, b_floats, sums_floats, stride),
        )

    def launches(self, case: Case) -> list[Launch]:
        method, plan = self._plan(case)
        view = self._views[method.swap, method.dot]
        macros: dict[str, int | str] = {
            "IN": view.a.dtype.upper(),
            "OUT": view.c.dtype.upper(),
            **{f"{name}_BY_ROW": int(each.by_row) for name, each in zip("ABC", view.operands, strict=True)},
            "LANES": self._lanes,
            "ROWS": method.rows,
            "VECTORS": method.vectors,
            "SWAP": method.swap,
            "DOT": method.dot,
            "B_IN_PLACE": int(method.b_source == _IN_PLACE),
            "LOOKAHEAD": method.lookahead,
        }
        kernel = Kernel.from_file(KERNELS / "cpu.c", "gemm", "P" * 8, macros)
        # Vectorizing the copies of small structs only stalls the loads that follow their fields' stores.
        kernel = replace(kernel, options=("-fno-tree-slp-vectorize",))
        return [Launch(kernel, (np.array(plan, np.int64), *map(Scratch, plan.scratch_bytes)))]

    def misfit(self, case: Case) -> str | None:
        options = self.options(case)
        for name, (least, most) in _RANGES.items():
            if not least <= options[name] <= most:
                return f"{name} must be from {least} to {most}"
        method, plan = self._plan(case)
        repacks_a, repacks_b = case.variant.repacks
        if options["unpacked"] & (repacks_a + 2 * repacks_b):
            return "an operand cannot be both unpacked and repacked"
        if method.dot and (repacks_a or repacks_b or options["unpacked"]):
            return "dot products read both operands in place, so take neither repacking nor unpacked"
        if reason := self._unfit(method):
            return reason
        if method.dot and plan.step < self._lanes:
            return "dot products need a step of at least a vector"
        if method.a_source == method.b_source == _IN_PLACE and case.l0_k != case.l1.k:
            return "with nothing packed, L0's k must equal L1's"
        if plan.split > plan.blocks:
            return "k is split into more parts than it has L1 tiles"
        if plan.tasks > _MOST_TASKS:
            return "there are too many tiles to count"
        return "its scratch needs too much memory" if sum(plan.scratch_bytes) > self.device.memory else None

    def _unfit(self, method: _Method) -> str | None:
        view = self._views[method.swap, method.dot]
        if (method.rows + 1) * method.vectors >= self._registers:
            return "the micro-kernel needs too many registers"
        if method.lookahead and method.b_source == _IN_PLACE:
            return "lookahead needs a packed vector operand"
        if method.prefetch == _FETCH_B and (method.b_source == _REPACKED or not view.b.by_row):
            return "prefetch 2 needs a vector operand that is neither repacked nor contiguous in k"
        if method.dot:
            return (
                None if view.a.by_row and not view.b.by_row else "dot products need A and B contiguous in k"
            )
        if method.a_source == _IN_PLACE and view.a.dtype != "fp32":
            return "the broadcast operand can be unpacked only in fp32"
        if method.b_source == _IN_PLACE and not view.b.by_row:
            return "the vector operand cannot be unpacked if it is contiguous in k"
        if method.b_source == _IN_PLACE and method.prefetch == _FETCH_A:
            return "prefetch 1 needs a packed vector operand"
        return None

    def cases(self, variant: Variant) -> Iterator[Case]:
        """The most promising of each method's tilings, and then the most promising of the rest."""
        leaders, others = [], []
        for method in self._methods(variant):
            tilings = dict.fromkeys(self._tilings(variant, method))
            ranked = sorted(
                ((self.estimate(case), case) for case in tilings if not self.misfit(case)), key=_seconds
            )
            leaders += ranked[:3]
            others += ranked[3:]
        if not leaders:
            # Scratch for the usual tiles does not fit in memory.
            yield self.case(variant, Tile(48, 64, 64), 64, (1, 0))
            return
        limit = 2 * min(map(_seconds, leaders))
        hopeful = [case for seconds, case in leaders + sorted(others, key=_seconds) if seconds <= limit]
        yield from hopeful[: _MOST_CASES // (1 + any(variant.repacks))]

    def _methods(self, variant: Variant) -> Iterator[_Method]:
        problem = self.problem
        skinny = min(problem.m, problem.n) <= _SKINNY
        for swap in (0, 1) if skinny else (int(not problem.c.by_row),):
            view = self._views[swap, 0]
            repacks_a, repacks_b = variant.repacks[:: -1 if swap else 1]
            streams = view.m <= _SKINNY and view.b.by_row and not repacks_b
            a_sources = (_REPACKED,) if repacks_a else (_IN_PLACE, _PACKED)
            b_sources = (_REPACKED,) if repacks_b else (_PACKED, _IN_PLACE) if streams else (_PACKED,)
            prefetches = _FETCH_NOTHING, _FETCH_B if streams else _FETCH_A
            lookaheads = (0, 8) if self._lanes == 16 and not skinny else (0,)
            ways = product(self._shapes(swap, 0), a_sources, b_sources, prefetches, lookaheads)
            methods = [_Method(swap, 0, *shape, *rest) for shape, *rest in ways]
            if skinny and not any(variant.repacks) and (problem.n > problem.m) == swap:
                dots = product(self._shapes(swap, 1), (_FETCH_NOTHING, _FETCH_A))
                methods += [_Method(swap, 1, *shape, _IN_PLACE, _IN_PLACE, fetch) for shape, fetch in dots]
            yield from (method for method in methods if not self._unfit(method))

    def _shapes(self, swap: int, dot: int) -> list[tuple[int, int]]:
        """The few micro-kernels that waste least on this matrix."""
        view, unit = self._views[swap, dot], 1 if dot else self._lanes
        across = parts(view.n, unit)

        def cycles(shape: tuple[int, int]) -> float:
            return _cover_cycles(view.m, across, *shape, dot)

        # Many rows run out of registers for their addresses, or of ways in the first cache.
        heights = {min(rows, view.m) for rows in ((4, 5, 6) if dot else (4, 5, 6, 7, 8))}
        best = []
        for vectors in range(1, min(5 if dot else 4 if view.m > 2 else 8, across) + 1):
            if fitting := [(rows, vectors) for rows in heights if (rows + 1) * vectors < self._registers]:
                best.append(min(fitting, key=cycles))
        if self._registers == 32 and view.m >= 12 and not dot:
            best.append((12, min(2, across)))
        best.sort(key=cycles)
        return [shape for shape in best[: 2 + (self._lanes == 16)] if cycles(shape) < 1.2 * cycles(best[0])]

    @cached_property
    def _teams(self) -> list[int]:
        """Counts of threads worth trying. A case uses no more than it has tasks."""
        problem, units = self.problem, self.device.units
        cycles = problem.flops / (4 * self._lanes) + sum(problem.nbytes) / 32
        most = max(1, min(units, int(cycles / _TEAM_CYCLES)))
        if cycles > 20 * _TEAM_CYCLES * units:
            return [units]
        counts = {most if most == units else 1, *(1 << power for power in range(most.bit_length()))}
        return sorted(counts)[-3:]

    def _blocks(self, method: _Method) -> list[tuple[int, int]]:
        """The most columns and the most k for a block of B."""
        view, floats = self._views[method.swap, method.dot], self._block_floats
        if method.dot:
            return [(_SKINNY, depth) for depth in (512, 2048, 8192)]
        if method.b_source == _IN_PLACE:
            return [(2048, depth) for depth in ((16, 32, 64) if method.prefetch else (8, 32, 128))]
        if method.prefetch == _FETCH_B:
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

    def _tilings(self, variant: Variant, method: _Method) -> Iterator[Case]:
        """Each gives every thread of a team as many tasks as the others."""
        view, columns = self._views[method.swap, method.dot], self._columns(method)
        sources = (method.a_source, method.b_source)[:: -1 if method.swap else 1]
        unpacked = sum(bit for bit, source in zip((1, 2), sources, strict=True) if source == _IN_PLACE)
        options = {name: value for name, value in method._asdict().items() if name in self.defaults}
        options["unpacked"] = 0 if method.dot else unpacked
        for team, (widest, deepest) in product(self._teams, self._blocks(method)):
            for split, down, across in self._grids(view, method, team, widest):
                m = _side(view.m, down, method.rows, 1)
                n = _side(view.n, across, columns, 1 if method.dot else self._lanes)
                k = step = _side(view.k, rounded_up(parts(view.k, deepest), split), min(deepest, _LINE))
                if method.a_source != _IN_PLACE and method.b_source == _IN_PLACE:
                    k = min(step * parts(256, step), _side(view.k, split, step))
                # With one task each, or one line of tiles, the order changes nothing.
                ordered = down > 1 and across > 1 and split * down * across > team
                for swizzle in ((1, 1), (1, 0), (4, 0)) if ordered else ((1, 1),):
                    case = self.case(variant, Tile(m, n, k), step, swizzle, **options, split=split)
                    yield case.transposed if method.swap else case

    def _grids(
        self, view: Problem, method: _Method, team: int, widest: int
    ) -> Iterator[tuple[int, int, int]]:
        """The parts of k, of m and of n. The finer ones let a thread take over from one that lags."""
        few_tiles = min(view.m, view.n) <= _SKINNY or view.m * view.n < team * _SKINNY**2
        splits = {1, team, math.gcd(team, 4)} if few_tiles and view.k >= 64 * team else {1}
        for split in sorted(splits):
            sharers, needed = team // split, parts(view.n, widest)
            if view.m <= _SKINNY or view.m < sharers * method.rows:
                yield split, 1, rounded_up(needed, sharers)
                if team > 1 and needed < 4 * sharers <= view.n // (2 * self._columns(method)):
                    yield split, 1, 4 * sharers
            down = sharers // math.gcd(sharers, needed)
            if view.m >= down * method.rows:
                yield split, down, needed
            if view.m >= 2 * _SKINNY * down:
                yield split, rounded_up(parts(view.m, min(view.m // (4 * down), 4 * _SKINNY)), down), needed

    def estimate(self, case: Case) -> float:
        method, plan = self._plan(case)
        view, lanes = self._views[method.swap, method.dot], self._lanes
        m, n, k = plan.tile_m, plan.tile_n, min(view.k, parts(plan.blocks, plan.split) * plan.tile_k)
        rounds, strips = parts(plan.tasks, plan.members), parts(m, method.rows)
        micro_tiles, sums = strips * parts(n, self._columns(method)), method.rows * method.vectors
        across, turns = (n, parts(k, lanes)) if method.dot else (parts(n, lanes), k)
        work = turns * _cover_cycles(m, across, method.rows, method.vectors, method.dot)
        work += micro_tiles * parts(k, plan.step) * (30 + sums * (4 if method.dot else 1.5))
        work += m * n * (1.5 if method.dot or not view.c.by_row else 0.1)
        if n * (plan.step if method.b_source == _IN_PLACE else plan.tile_k) > self._block_floats:
            work *= 1.15

        # The rest is by the cache line, and dearer when a thread's share does not stay in its cache.
        # Fetching ahead pays only where there is arithmetic to hide it behind.
        a_lines, b_lines = (size * k * view.a.itemsize / 64 for size in (m, n))
        far = rounds * (a_lines + b_lines) * _LINE > 2 * self._block_floats
        a_read = (2 if method.prefetch == _FETCH_A and n > 4 else 4) if far else 0.5
        b_read = (2 if method.prefetch == _FETCH_B and m > 4 else 4) if far else 0.5
        a_pack = m * k / _LINE * (4 if view.a.by_row else 8)
        b_pack = across * lanes * k / _LINE * (5 if view.b.by_row else 10)
        if method.a_source == _IN_PLACE and not view.a.by_row and far:
            a_read *= 8
        if method.b_source == _IN_PLACE and not method.dot:
            # Rows a multiple of 1 KB apart crowd a few of the cache's sets.
            crowded = view.n * view.b.itemsize % 1024 == 0 and plan.step > 8
            b_read += 5 * strips * crowded + 8 * (far and plan.step > 32 and not method.prefetch)
        work += a_lines * a_read + b_lines * b_read + method.prefetch * micro_tiles * turns * 0.02
        work += a_pack * (method.a_source == _PACKED) + b_pack * (method.b_source == _PACKED)
        # Some thread always lags, and the others wait out a share of its last task.
        cycles = (rounds + 0.04 * (plan.members > 1)) * work

        phases = 1 + (plan.split > 1) + (_REPACKED in (method.a_source, method.b_source))
        repacking = a_pack * plan.tile_rows * (method.a_source == _REPACKED)
        repacking += b_pack * plan.tile_columns * (method.b_source == _REPACKED)
        cycles += 3 * repacking * plan.split / plan.members
        cycles += (plan.split > 1) * rounds * m * n / 2
        return (cycles + phases * (plan.members > 1) * (_TEAM_CYCLES + 100 * plan.members)) / _HERTZ


def _seconds(ranked: tuple[float, Case]) -> float:
    return ranked[0]


def _side(size: int, count: int, unit: int, finer: int | None = None) -> int:
    """A tile's side for so many tiles: whole units, unless that would leave the last tile much shorter."""
    even = parts(size, count)
    side = rounded_up(even, unit)
    if finer and side > 1.03 * even:
        side = rounded_up(even, finer)
    return min(side, size, MAX_TILE)


def _pieces(size: int, whole: int, smaller: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """The sides that the micro-kernels cut a length into, each with its count."""
    for side in (whole, *smaller):
        count, size = divmod(size, side)
        yield side, count


@lru_cache(4096)
def _cover_cycles(m: int, across: int, rows: int, vectors: int, dot: int) -> float:
    """For one turn of every micro-kernel over m x `across` vectors of sums."""

    def turn(r: int, v: int) -> float:
        # Two FMAs or two loads a cycle, and four cycles before a sum can be added to again.
        return max(r * v / 2, (r + v) / 2, 4) + (r + v) * (0.3 if dot else 0.05)

    if dot:
        return parts(m, rows) * parts(across, vectors) * turn(rows, vectors)
    pairs = product(_pieces(m, rows, (4, 2, 1)), _pieces(across, vectors, (2, 1)))
    return sum(down * along * turn(r, v) for (r, down), (v, along) in pairs)


def _simplified(problem: Problem, dot: int) -> Problem:
    """A single row or column lies the same in both layouts, so it takes the one that suits the kernel."""
    wanted = "row", "column" if dot else "row", "row"
    a, b, c = (
        Operand(operand.dtype, layout) if 1 in shape else operand
        for operand, shape, layout in zip(problem.operands, problem.shapes, wanted, strict=True)
    )
    return Problem(problem.m, problem.n, problem.k, a, b, c)
