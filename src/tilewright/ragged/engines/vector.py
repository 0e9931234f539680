"""The engine for a CPU, in C or through OpenCL. `kernels/vector_class.h` explains the parameters."""

import itertools
from collections.abc import Sequence

import numpy as np

from tilewright.core.integers import ceil_div, ceil_pow2, floor_pow2, round_up
from tilewright.core.program import Array, Kernel, Launch
from tilewright.ragged.engines.engine import MAX_SPLITS, Engine, Macros
from tilewright.ragged.engines.tables import Tables, tabulated
from tilewright.ragged.problem import Problem
from tilewright.ragged.space.classes import Class, Geometry
from tilewright.ragged.space.design import Design, Tiling
from tilewright.runtime.registry import MAX_THREADS

# The bytes of work that repay waking a thread, and the overhead of one output in the same unit.
_THREAD_BYTES, _OUTPUT_BYTES = 256 << 10, 256
_TILE_BYTES, _TILE_ROWS, MAX_TILE_ROWS = 128 << 10, 1024, 4096
_TILES_PER_THREAD = 8
_CACHED_BYTES = 16 << 20


class VectorEngine(Engine):
    name = "vector"

    @property
    def _lanes(self) -> int:
        return max((self.device.vector_bytes or self.device.emulating_vector_bytes) // self.real.itemsize, 4)

    @property
    def _threads(self) -> int:
        nbytes = self.cost * self.itemsize + _OUTPUT_BYTES * sum(each.outputs for each in self.geometries)
        return max(min(nbytes // _THREAD_BYTES, self.device.units), 1)

    def thread_counts(self) -> list[int]:
        return sorted({min(max(int(self._threads * more), 1), self.device.units) for more in (0.5, 1, 2, 4)})

    def guesses(self) -> list[Design]:
        designs = [
            Design(
                self.name,
                self._threads,
                tuple(self._tiling(each, rows, None, self.bundle_sizes(each)[0]) for each in self.geometries),
            )
            for rows in (self._lanes, self._lanes // 2)
        ]
        return designs + [Design(self.name, threads, designs[0].tilings) for threads in self.thread_counts()]

    def tilings(self, geometry: Geometry) -> list[Tiling]:
        choices = itertools.product((1, 2, 4, 8, 16), (1, 2, 4), self.bundle_sizes(geometry))
        return list(dict.fromkeys(self._tiling(geometry, *choice) for choice in choices))

    def _tiling(self, geometry: Geometry, rows: int, chains: int | None, vectors: int) -> Tiling:
        name, lanes, width = self.pins.name, self._lanes, geometry.width.mean
        by_rows = not geometry.by_column and geometry.width.most > 1
        one_row = not by_rows or name in ("thread", "dot")
        rows = 1 if one_row else min(rows, lanes, ceil_pow2(geometry.height.mean))
        chains = (
            min(chains or floor_pow2(4 / rows), floor_pow2(width / lanes / 2), floor_pow2(8 / rows))
            if by_rows
            else 1
        )
        size = self.pins.size or (1 if name == "thread" else chains * lanes)

        length = max(width * geometry.terms.mean, 1)
        share = self.cost / (_TILES_PER_THREAD * self._threads) if self._threads > 1 else self.cost
        # A matrix by columns is best read in long runs, and is split instead.
        least = rows if by_rows else min(_TILE_ROWS, geometry.height.most)
        tile = max(min(share / length, _TILE_BYTES / self.itemsize / length, _TILE_ROWS), least)
        tile = min(round_up(int(tile), lanes if tile > rows else rows), geometry.height.most)
        splits = min(floor_pow2(tile * length / share), MAX_SPLITS)
        splits = max(splits, 2) if name == "split" else 1 if name or splits < 4 else splits
        term_ways = min(splits, floor_pow2(geometry.terms.mean))
        name = self.name_of(geometry, size, splits, vectors)
        return Tiling(name, size, rows, ceil_div(tile, rows), 1, term_ways, splits, vectors)

    def prune_reason(self, design: Design) -> str | None:
        if not 1 <= design.threads <= MAX_THREADS:
            return f"threads must be from 1 to {MAX_THREADS}"
        for tiling in design.tilings:
            if reason := self._shared_prune_reason(tiling):
                return reason
            if tiling.rows != floor_pow2(tiling.rows) or tiling.rows > self._lanes:
                return f"rows must be a power of two up to the {self._lanes} lanes of a vector"
            if not 1 <= tiling.tile <= MAX_TILE_ROWS:
                return f"rows times beside must be from 1 to {MAX_TILE_ROWS}"
            if tiling.terms > tiling.splits or tiling.unroll != 1:
                return "terms must be at most splits, and unroll 1"
        return None

    def kernel(self, design: Design) -> Kernel:
        own: list[Macros] = [{"SCALES": int(geometry.width.least == 1)} for geometry in self.geometries]
        macros: Macros = {"LANES": self._lanes, "STREAMS": int(self.cost * self.itemsize > _CACHED_BYTES)}
        return self._rendered(design, "qi" * len(own) + "Piqq", macros, own)

    def tables(self, design: Design, problem: Problem, classes: Sequence[Class]) -> Tables:
        return tabulated(problem, classes, design.tilings, [1] * len(classes))

    def launch(self, design: Design, tables: Tables, sizes: tuple[int, int]) -> Launch:
        threads = min(design.threads, self.device.units)
        args = [number for each in tables.sections for number in (each.first_word, each.first_unit)]
        ranges = _ranges([each.costs for each in tables.sections], threads)
        return Launch(self.kernel(design), (*args, ranges, threads, *sizes), threads)


def _ranges(classes: Sequence[Array], threads: int) -> Array:
    """Each thread's range of units in each class. All share every class, since costs vary between them.

    A thread that got too little of one class gets more of the next.
    """
    loads, ranges = np.zeros(threads), []
    for costs in classes:
        running = np.concatenate([[0], np.cumsum(costs)])
        wants = np.maximum((loads.sum() + running[-1]) / threads - loads, 0)
        cuts = np.searchsorted(running[1:] - costs / 2, np.cumsum(wants)[:-1] / wants.sum() * running[-1])
        ranges.append([0, *cuts, len(costs)])
        loads += np.diff(running[ranges[-1]])
    return np.array(ranges, np.int32)
