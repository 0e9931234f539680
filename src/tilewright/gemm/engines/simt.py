"""The SIMT kernel: true float32 on CUDA, and every type on OpenCL."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from tilewright.core.integers import ceil_div, round_up
from tilewright.core.program import Launch
from tilewright.gemm.engines.case import Case, Tile, Variant
from tilewright.gemm.engines.gpu import BlockEngine, Macros
from tilewright.gemm.engines.view import View
from tilewright.gemm.problem import Scheduler

# The rows and columns of a thread's register tile, the most promising first.
_THREAD_TILES = (16, 8), (8, 16), (8, 8), (8, 4), (4, 8), (4, 4)


class Simt(BlockEngine):
    name = "simt"
    defaults: ClassVar[Mapping[str, int]] = {"stages": 0, "rows": 0, "columns": 0, "split": 1, "slices": 1}

    def serves(self) -> bool:
        if self.device.kind == "cuda":
            return self.problem.a.dtype in ("fp32", "fp8") or self.device.capability < 80
        return self.device.kind == "opencl"

    def cases(self, variant: Variant) -> Iterator[Case]:
        heights, widths = (
            sorted({min(side, round_up(size, 4 if size <= 8 else 16)) for side in (16, 32, 64, 128, 256)})
            for size in self._source_view.typical[:2]
        )
        tiles = [Tile(m, n, k) for m in heights for n in widths for k in (8, 16, 32, 64)]
        bare = [
            self.case(variant, tile, tile.k // slices, (8, 0), **options, slices=slices, split=split)
            for tile in tiles
            for rows, columns in _THREAD_TILES
            for options in [{"stages": 2, "rows": rows, "columns": columns}]
            for slices in self._slices(tile, rows * columns)
            for split in self._splits(tile, 4 * self.device.units)
        ]
        many = self._is_natural(variant) or variant.is_basic
        best = self._best(bare, 64 if many else 2)
        for case in best or [self.complete(Case(variant, Tile(4, 4, 4), 4, (8, 0)))]:
            yield from self._swizzle_variants(case)
            for l0_k in (case.l0_k // 2, case.l0_k // 4) if many and case.l0_k >= 8 else ():
                yield replace(case, l0_k=l0_k)

    def _slices(self, tile: Tile, sums: int) -> Iterator[int]:
        """Where tiles are few, slices of k give a multiprocessor enough threads with many sums each."""
        threads = tile.m * tile.n // sums
        if tile.k <= 32 and (sums == 16 or 64 <= threads <= 256):
            yield 1
        view = self._source_view
        if view.tiles(tile.m, tile.n) <= 4 * self.device.units and view.typical[2] >= 4 * tile.k:
            yield from (n for n in (2, 4, 8, 16) if 128 <= threads * n <= 512 and 2 * n <= tile.k)

    def complete(self, bare: Case) -> Case:
        cases = [
            self.changed(bare, stages=stages, rows=rows, columns=columns)
            for stages, (rows, columns) in itertools.product((2, 1), _THREAD_TILES)
        ]
        return next(iter(self._best(cases, 1)), cases[len(_THREAD_TILES)])

    def _thread_tile(self, case: Case) -> tuple[int, int]:
        return self._in_kernel_order(case, "rows", "columns")

    def _threads(self, case: Case) -> int:
        rows, columns = self._thread_tile(case)
        return case.l1.m * case.l1.n // (rows * columns) * self.options(case)["slices"]

    def _fetched(self, case: Case) -> int:
        """The elements that a thread copies in a step."""
        return ceil_div((case.l1.m + case.l1.n) * case.l1.k, self._threads(case))

    def _registers(self, case: Case) -> int:
        rows, columns = self._thread_tile(case)
        return rows * columns + rows + columns + (self.options(case)["stages"] - 1) * self._fetched(case) + 16

    def _shared_bytes(self, view: View, case: Case) -> int:
        (m, n, k), options = case.l1, self.options(case)
        stages = options["stages"] * k * (m + n + 4 * (view.x.along_k + view.y.along_k))
        return 4 * max(stages, options["slices"] * m * n if options["slices"] > 1 else 0)

    def _prune_reason(self, view: View, case: Case) -> str | None:
        (rows, columns), stages = self._thread_tile(case), self.options(case)["stages"]
        if stages not in (1, 2):
            return "it has 1 or 2 stages"
        slices = self.options(case)["slices"]
        if not slices or case.l1.k % slices or case.l0_k > case.l1.k // slices:
            return "its slices must share L1's k evenly, each with at least L0's"
        if self._shared_bytes(view, case) > self.shared_limit:
            return self.shared_limit_reason
        if not rows or not columns or rows % 4 or columns % 4 or case.l1.m % rows or case.l1.n % columns:
            return "threads must share the tile evenly, in multiples of 4"
        if (threads := self._threads(case)) > self.device.block_threads:
            return f"a block holds at most {self.device.block_threads} threads"
        if self._registers(case) > min(255, 65536 // round_up(threads, 128)):
            return "its sums and the next tiles need more registers than there are"
        if case.l0_k * rows * columns > 1 << 13:
            return "its L0 tile is too deep to unroll"
        return None

    def _seconds(self, view: View, case: Case) -> float:
        (rows, columns), (m, n, k), threads = self._thread_tile(case), case.l1, self._threads(case)
        options, registers, fetched = self.options(case), self._registers(case), self._fetched(case)
        # Cycles for a step, fitted to an H100. A warp is limited by arithmetic or by shared memory reads.
        cycles_per_k = max(rows * columns, 5.1 * (rows + columns)) + 4 / case.l0_k
        unaligned = sum(size for size, side in ((m, view.x), (n, view.y)) if side.multiple % 4)
        cycles = k * (ceil_div(threads, 32) * cycles_per_k / options["slices"] / 4 + unaligned / 32)
        cycles *= (1 + max(registers - 200, 0) / 350) * (1 if options["stages"] == 2 else 1.3)
        # Blocks that are resident together overlap their waits for loads.
        each = ceil_div(self._blocks(view, case), self.device.units)
        by_registers = 65536 // (threads * min(registers + 24, 255))
        resident = min(by_registers, self.shared_limit // self._shared_bytes(view, case))
        rounds = ceil_div(each, max(resident, 1))
        step = each * cycles + rounds * (400 + 5 * fetched + 0.23 * fetched**2)
        steps = ceil_div(view.steps(m, n, k), self._split_count(case))
        return (steps * step + 600 * rounds + each * m * n * options["slices"] / 200) / 1.6e9

    def _main(self, view: View, case: Case) -> tuple[Macros, Launch]:
        rows, columns = self._thread_tile(case)
        x_vector, y_vector = (
            1 if side.multiple % 4 or (side.along_k and case.l1.k % 4) else 4 for side in (view.x, view.y)
        )
        macros = {
            "STAGES": self.options(case)["stages"],
            "SLICES": self.options(case)["slices"],
            "ROWS": rows,
            "COLUMNS": columns,
            "X_VECTOR": x_vector,
            "Y_VECTOR": y_vector,
            "Z_VECTOR": 1 if view.z_multiple % 4 else 4,
            "WHOLE_K": int(view.problem.scheduler != Scheduler.LISTED and view.problem.k % case.l1.k == 0),
        }
        return macros, self._launch(view, case, self._threads(case), self._shared_bytes(view, case))
