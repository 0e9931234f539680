"""The mma.sync kernel: tensor cores on Ampere and newer, for any strides."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from tilewright.core.integers import ceil_div, round_up
from tilewright.core.program import Launch
from tilewright.gemm.engines.case import Case, Tile, Variant
from tilewright.gemm.engines.gpu import BlockEngine, Macros
from tilewright.gemm.engines.view import Side, View, view_of
from tilewright.gemm.weights import BLOCK_COLUMNS, BLOCK_K, WHOLE_BLOCKS

MAX_STAGES = 8


class Mma(BlockEngine):
    name = "mma"
    defaults: ClassVar[Mapping[str, int]] = {"stages": 0, "warpsm": 1, "warpsn": 1, "split": 1}

    def serves(self) -> bool:
        has_types = self.problem.a.dtype not in ("fp32", "fp8")
        return self.device.kind == "cuda" and self.device.capability >= 80 and has_types

    def cases(self, variant: Variant) -> Iterator[Case]:
        depth, outer = self._mma_k, (16, 32, 64, 128, 256)
        choices = outer, outer, (depth, 2 * depth, 4 * depth)
        sides = [
            sorted({min(side, round_up(size, some[0])) for side in some})
            for size, some in zip(self._source_view.typical, choices, strict=True)
        ]
        if self.problem.weights:
            sides[1:] = [BLOCK_COLUMNS, 2 * BLOCK_COLUMNS], [BLOCK_K]
        bare = [
            self._with_warps(variant, tile, depth, (8, 0), split)
            for tile in itertools.starmap(Tile, itertools.product(*sides))
            if tile.k > depth or len(sides[2]) == 1
            for split in self._splits(tile, 2 * self.device.units)
        ]
        # On Hopper wgmma is faster wherever it can run.
        view = view_of(self.problem, variant.repacks, False)
        wgmma_runs = self.device.capability == 90 and not view.tma_prune_reason
        few = wgmma_runs if self._is_natural(variant) else not variant.is_basic
        for case in self._best(bare, 2 if few else 16):
            yield from self._swizzle_variants(case)
            if few:
                continue
            for l0_k, stages in itertools.product({depth, min(2 * depth, case.l1.k)}, (2, 3, 4)):
                yield self.changed(replace(case, l0_k=l0_k), stages=stages)

    def complete(self, bare: Case) -> Case:
        return self._with_warps(bare.variant, bare.l1, bare.l0_k, bare.swizzle, 1)

    def _with_warps(
        self, variant: Variant, l1: Tile, l0_k: int, swizzle: tuple[int, int], split: int
    ) -> Case:
        """With the grid of warps that reads the least shared memory, and at least four if it can."""
        grids = [
            (down, across)
            for down in range(1, 9)
            for across in range(1, 16 // down + 1)
            if not (l1.m % (16 * down) or l1.n % (16 * across))
        ]

        def cost(grid: tuple[int, int]) -> tuple[bool, int, int]:
            spills = _too_many_registers(l1, l0_k // self._mma_k, *grid)
            return spills, max(4 - math.prod(grid), 0), l1.m * grid[1] + l1.n * grid[0]

        down, across = min(grids, key=cost, default=(1, 1))
        stage_bytes = _stage_bytes(*self._kernel_view(self.case(variant, l1, l0_k, swizzle)))
        stages = max(1, min(3, self.shared_limit // stage_bytes))
        return self.case(variant, l1, l0_k, swizzle, stages=stages, warpsm=down, warpsn=across, split=split)

    def _warps(self, case: Case) -> tuple[int, int]:
        return self._in_kernel_order(case, "warpsm", "warpsn")

    def _prune_reason(self, view: View, case: Case) -> str | None:
        (down, across), stages = self._warps(case), self.options(case)["stages"]
        if case.l1.m % 16 or case.l1.n % 16 or case.l1.k % self._mma_k or case.l0_k % self._mma_k:
            reason = "tensor cores need a tile whose sides are multiples of 16"
            return f"{reason}, and k of 32" if self.problem.integer else reason
        if self.problem.weights and (case.l1.n % BLOCK_COLUMNS or case.l1.k % BLOCK_K):
            return WHOLE_BLOCKS
        if not 1 <= down * across <= 32 or case.l1.m % (16 * down) or case.l1.n % (16 * across):
            return "up to 32 warps must share the tile evenly, in multiples of 16"
        if not 1 <= stages <= MAX_STAGES:
            return f"it has from 1 to {MAX_STAGES} stages"
        if stages * _stage_bytes(view, case) > self.shared_limit:
            return self.shared_limit_reason
        if _too_many_registers(case.l1, case.l0_k // self._mma_k, down, across):
            return "its sums and its L0 tiles need more registers than there are"
        return None

    def _seconds(self, view: View, case: Case) -> float:
        (down, across), (m, n, k) = self._warps(case), case.l1
        copying = sum(
            size * (0.8 / self._mma_k + 0.25 / _vector(side)) for size, side in ((m, view.x), (n, view.y))
        )
        cycles = max(m * n / 1100, (m * across + n * down) / 64) * 16 / self._mma_k + copying / 2
        each = ceil_div(self._blocks(view, case), self.device.units)
        steps = ceil_div(view.steps(m, n, k), self._split_count(case))
        # A multiprocessor needs eight warps to hide latency.
        step = max(each * k * cycles * math.sqrt(max(1.0, 8 / (each * down * across))), 500)
        return (steps * step + each * m * n / 8) / 1.6e9

    def _main(self, view: View, case: Case) -> tuple[Macros, Launch]:
        (down, across), stages = self._warps(case), self.options(case)["stages"]
        macros = {
            "STAGES": stages,
            "WARPS_M": down,
            "WARPS_N": across,
            "X_VECTOR": _vector(view.x),
            "Y_VECTOR": _vector(view.y),
            "Z_BY_ROW": 1,
            "Z_VECTOR": math.gcd(view.z_multiple, 2),
        }
        return macros, self._launch(view, case, 32 * down * across, stages * _stage_bytes(view, case))


def _vector(side: Side) -> int:
    """The elements in one asynchronous copy, which must be at least 4 bytes; otherwise 1."""
    return side.vector(16) if side.vector(16) * side.operand.itemsize >= 4 else 1


def _stage_bytes(view: View, case: Case) -> int:
    (m, n, k), itemsize = case.l1, view.problem.a.itemsize
    if weights := view.problem.weights:
        of_x = itemsize * m * k + 16 * (m if view.x.along_k else k)
        return of_x + math.prod(weights.shape((k, n)))
    return sum(
        itemsize * size * k + 16 * (size if side.along_k else k) for size, side in ((m, view.x), (n, view.y))
    )


def _too_many_registers(l1: Tile, instructions_deep: int, down: int, across: int) -> bool:
    rows, columns = l1.m // down, l1.n // across
    needed = rows * columns // 32 + (rows + columns) * instructions_deep // 4 + 40
    return needed > min(255, 2048 // round_up(down * across, 4))
