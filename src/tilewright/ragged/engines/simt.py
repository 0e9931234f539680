"""The engine for CUDA and OpenCL. `kernels/simt_class.h` explains the parameters of a tiling."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.core.integers import ceil_div, ceil_pow2, floor_pow2, round_up
from tilewright.core.program import Kernel, Launch
from tilewright.ragged.engines.engine import MAX_SPLITS, Engine, Macros
from tilewright.ragged.engines.tables import Tables, tabulated
from tilewright.ragged.items import LOAD_BYTES
from tilewright.ragged.problem import Problem
from tilewright.ragged.space.classes import Class, Geometry
from tilewright.ragged.space.design import Design, Tiling

_WARP, _TEAM = 32, 256
_RESIDENT_THREADS = 1024
MAX_SUMS, MAX_LOADS = 32, 32
_PADDING, _MIN_PAIRED_WIDTH = 1.3, 8
# Shifted loads read X by elements and the ends of rows apart, which only wide and tall matrices repay.
_MIN_SHIFTED_WIDTH, _MIN_SHIFTED_WAYS, _MIN_SHIFTED_TILE = 32, 4, 32
# A round has about so many threads for each multiprocessor.
_ROUND_THREADS, MAX_ROUNDS = 512, 256
# Variations on the first guess: factors on a thread's work, on its rows, and on its loads in flight.
_VARIATIONS = [(1, 1, 1), (1, 2, 1), (1, 0.5, 1), (2, 1, 1), (0.5, 1, 1), (1, 1, 2), (1, 1, 0.5)]
_VARIATIONS += [(0.5, 2, 1), (2, 1, 2)]


class _Policy(NamedTuple):
    """What is wanted of a thread, from which `_tiling` derives a tiling that fits a class."""

    rows: int
    depth: int
    """The loads that a thread makes for each of its rows."""
    flight: int = 8
    """The most loads that it has in flight, over all its rows."""
    fill: int = 2
    """A class is split until it has so many blocks for each multiprocessor."""
    beside: int = 8
    """The threads along a long column, for matrices stored by columns."""


class SimtEngine(Engine):
    name = "simt"

    def guesses(self) -> list[Design]:
        # What each thread would load if the device were just full.
        loads = self.cost * self.itemsize / LOAD_BYTES / (_RESIDENT_THREADS * self.device.units)
        work = next((work for most, work in ((0.5, 1), (1.5, 2), (4, 4), (24, 8)) if loads < most), 32)
        designs = []
        for work_scale, rows_scale, flight_scale in _VARIATIONS:
            policies = (
                self._policy(each, work * work_scale, rows_scale, flight_scale) for each in self.geometries
            )
            pairs = zip(self.geometries, policies, strict=True)
            tilings = tuple(self._tiling(each, policy, self.bundle_sizes(each)[0]) for each, policy in pairs)
            # Blocks are small, since a block holds its resources until its slowest warp ends.
            threads = min(64 if work == 32 else 128, floor_pow2(self.device.block_threads))
            designs.append(Design(self.name, max([threads, *(t.size * t.beside for t in tilings)]), tilings))
        return designs

    def _policy(self, geometry: Geometry, work: float, rows_scale: float, flight_scale: float) -> _Policy:
        """For about `work` loads a thread. Groups stay wide enough to read whole lines of the cache."""
        pieces = geometry.width.mean * max(geometry.terms.mean, 1) * self.itemsize / LOAD_BYTES
        if geometry.by_column:
            rows, depth, flight = 2.0, work / 4, 8
        elif self._suits_shifted_loads(geometry) and self.bundle_sizes(geometry)[0] == 1:
            rows, depth, flight = min(work, 8), min(work / 4, pieces / 4), 8
        elif not geometry.aligned or self.bundle_sizes(geometry)[0] > 1:
            rows, depth, flight = min(work, 4), min(work / 4, pieces / 4), 8
        else:
            depth = floor_pow2(min(work / 2, max(pieces / 8, min(work / 16, pieces / 4))))
            rows = min(work / depth, 4 if depth <= 4 else 2)
            # Wider elements of X take registers too.
            flight = 4 if pieces <= _WARP or self.x_itemsize > self.itemsize else 8
        return _Policy(floor_pow2(rows * rows_scale), floor_pow2(depth), floor_pow2(flight * flight_scale))

    def tilings(self, geometry: Geometry) -> list[Tiling]:
        besides = (4, 8, 16, 32) if geometry.by_column else (1,)
        choices = (1, 2, 4, 8), (1, 2, 4, 8, 16, 32), (4, 8, 16), (2, 8), besides
        found = [
            self._tiling(geometry, _Policy(*policy), vectors)
            for policy in itertools.product(*choices)
            for vectors in self.bundle_sizes(geometry)
        ]
        return list(dict.fromkeys(found))

    def _suits_shifted_loads(self, geometry: Geometry) -> bool:
        is_large = geometry.width.mean >= _MIN_SHIFTED_WIDTH and _largest_tile(geometry) >= _MIN_SHIFTED_TILE
        return is_large and self._reads_pairs(geometry)

    def _has_shifted_loads(self, geometry: Geometry, tiling: Tiling) -> bool:
        """A thread's rows must all be aligned alike."""
        is_alike = tiling.beside * self.itemsize % LOAD_BYTES == 0
        has_ways = tiling.size * tiling.splits >= _MIN_SHIFTED_WAYS * tiling.terms
        return is_alike and has_ways and self._suits_shifted_loads(geometry)

    def _reads_pairs(self, geometry: Geometry) -> bool:
        is_unaligned = not geometry.aligned and not geometry.by_column
        return is_unaligned and self.itemsize == 2 and geometry.width.mean >= _MIN_PAIRED_WIDTH

    def thread_counts(self) -> list[int]:
        return [count for count in (32, 64, 128, 256, 512) if count <= self.device.block_threads]

    def _tiling(self, geometry: Geometry, policy: _Policy, vectors: int) -> Tiling:
        name, piece = self.pins.name, LOAD_BYTES // self.itemsize
        team = min(max(_TEAM, self.pins.size or 1), floor_pow2(self.device.block_threads))
        tile = _largest_tile(geometry)
        rows, depth, flight = policy.rows, policy.depth, policy.flight
        is_shifted = not name and not self.pins.size and self._suits_shifted_loads(geometry)
        if geometry.by_column:
            # One load brings all of a thread's rows.
            pieces, depth = geometry.width.mean, depth * rows * (1 if geometry.aligned else 4)
            rows = min(piece if geometry.aligned else 1, floor_pow2(tile / 4))
        elif geometry.aligned:
            pieces = -(-geometry.width.mean // piece)
        elif is_shifted:
            pieces, rows = geometry.width.mean // piece, min(rows, tile // piece)
            depth = min(depth, floor_pow2(pieces / _MIN_SHIFTED_WAYS))
        else:
            pieces, depth, flight = (
                geometry.width.mean / (1 + self._reads_pairs(geometry)),
                4 * depth,
                2 * flight,
            )
            rows = rows if pieces > 4 else min(2 * rows, 8)
        sums = min(self.device.shared_bytes / team / self.real.itemsize, MAX_SUMS)
        rows = 1 if name in ("thread", "dot") else min(rows, tile, floor_pow2(sums / vectors))

        # One more load for some threads is better than twice the threads.
        slack = _PADDING if geometry.aligned and not geometry.by_column and depth > 1 else 1
        terms = max(geometry.terms.mean, 1)
        ways = 1 if name in ("thread", "scale") else ceil_pow2(pieces * terms / depth / slack)
        beside = min(policy.beside if ways > 8 else _WARP, tile // rows) if geometry.by_column else 1
        beside = piece if is_shifted else beside
        size = self.pins.size or min(
            max(ways, 2 if name in ("group", "dot") else 1), team // min(beside, team)
        )
        beside = min(
            beside if geometry.by_column else max(_WARP // size, beside),
            tile // rows,
            team // min(size, team),
        )
        threads = geometry.outputs / vectors * geometry.height.mean / rows * size
        wanted = policy.fill * _TEAM * self.device.units / threads
        splits = min(floor_pow2(min(ways / size, wanted)), MAX_SPLITS)
        if name == "split":
            splits = max(splits, 2)
        elif name or ways < 4 * size:
            splits = 1

        ways = size * splits
        term_ways = min(floor_pow2(ways / ceil_pow2(pieces / depth)), ceil_pow2(terms))
        steps = -int(-pieces // (ways // term_ways))
        unroll = max(min(steps, flight // (1 if geometry.by_column else rows)), 1)
        # Keep the number of passes, and make them equal.
        unroll = max(ceil_div(steps, max(ceil_div(steps, unroll), 1)), 1)
        name = self.name_of(geometry, size, splits, vectors)
        return Tiling(name, size, rows, beside, unroll, term_ways, splits, vectors)

    def prune_reason(self, design: Design) -> str | None:
        if design.threads != floor_pow2(design.threads) or design.threads > self.device.block_threads:
            return f"a block's threads must be a power of two up to {self.device.block_threads}"
        if self.device.capability and design.threads < _WARP:
            return f"a block must have at least {_WARP} threads"
        for geometry, tiling in zip(self.geometries, design.tilings, strict=True):
            if reason := self._shared_prune_reason(tiling):
                return reason
            if tiling.rows != floor_pow2(tiling.rows) or tiling.rows * tiling.vectors > MAX_SUMS:
                return f"rows must be a power of two, and rows times vectors at most {MAX_SUMS}"
            if not 1 <= tiling.unroll * (1 if geometry.by_column else tiling.rows) <= MAX_LOADS:
                return f"a thread must have from 1 to {MAX_LOADS} loads in flight"
            if tiling.beside != floor_pow2(tiling.beside) or tiling.size * tiling.beside > design.threads:
                return "beside must be a power of two, and size times beside at most threads"
            if tiling.terms > tiling.size * tiling.splits:
                return "terms must be at most size times splits"
        if (needed := self._shared_bytes(design)) > self.device.shared_bytes:
            return f"it needs {needed:,} bytes of shared memory, and a block has {self.device.shared_bytes:,}"
        return None

    def _shared_bytes(self, design: Design) -> int:
        """Shared memory for the reductions of those classes whose groups warp shuffles cannot sum."""
        sums = 0
        for geometry, tiling in zip(self.geometries, design.tilings, strict=True):
            span = tiling.size * tiling.beside if geometry.by_column else tiling.size
            if tiling.size > 1 and (not self.device.capability or span > _WARP):
                sums = max(sums, tiling.rows * tiling.vectors)
        return sums * design.threads * self.real.itemsize

    def kernel(self, design: Design) -> Kernel:
        macros: Macros = {
            "THREADS": design.threads,
            "CAPABILITY": self.device.capability,
            "OVERLAP": int(self.device.can_overlap),
        }
        own: list[Macros] = [
            {
                "UNROLL": tiling.unroll,
                "BY_COLUMN": int(geometry.by_column),
                "WIDE": int(geometry.aligned),
                "PAIRS": int(self._reads_pairs(geometry) and not self._has_shifted_loads(geometry, tiling)),
                "SHIFTED": int(self._has_shifted_loads(geometry, tiling)),
            }
            for geometry, tiling in zip(self.geometries, design.tilings, strict=True)
        ]
        shared = self._shared_bytes(design)
        phased = bool(shared) and not self.device.capability
        bounds = "ii" if len(own) > 1 else ""
        signature = "".join(f"q{bounds}" if each.splits > 1 else bounds for each in design.tilings)
        return self._rendered(design, signature, macros, own, shared_bytes=shared, phased=phased)

    def tables(self, design: Design, problem: Problem, classes: Sequence[Class]) -> Tables:
        return tabulated(problem, classes, design.tilings, _units_per_block(design), self._rounds(design))

    def _rounds(self, design: Design) -> int:
        """How often the classes alternate in the grid, so that latency-bound ones overlap the others."""
        pairs = zip(self.geometries, design.tilings, strict=True)
        threads = sum(g.outputs / t.vectors * g.height.mean / t.rows * t.size * t.splits for g, t in pairs)
        rounds = min(int(threads / _ROUND_THREADS / self.device.units), MAX_ROUNDS)
        return max(rounds, 1) if len(self.geometries) > 1 else 1

    def launch(self, design: Design, tables: Tables, sizes: tuple[int, int]) -> Launch:
        rounds, end = self._rounds(design), 0
        args: list[int] = []
        classes = zip(tables.sections, design.tilings, _units_per_block(design), strict=True)
        for section, tiling, units in classes:
            end += len(section.costs) // units // rounds
            if tiling.splits > 1:
                args.append(section.first_word)
            if len(design.tilings) > 1:
                args += section.first_unit, end
        shared, overlap = self._shared_bytes(design), self.device.can_overlap
        return Launch(self.kernel(design), tuple(args), end * rounds, design.threads, shared, overlap)


def _units_per_block(design: Design) -> list[int]:
    return [design.threads // (tiling.size * tiling.beside) for tiling in design.tilings]


def _largest_tile(geometry: Geometry) -> int:
    """The most rows that a tile can have and leave few threads idle."""
    tile, rows = 1, sum(geometry.heights)
    while tile < _TEAM and sum(round_up(height, 2 * tile) for height in geometry.heights) <= _PADDING * rows:
        tile *= 2
    # A few rows are better read together, with a thread idle, than apart.
    return max(tile, min(ceil_pow2(geometry.height.mean), 8) if geometry.by_column else 1)
