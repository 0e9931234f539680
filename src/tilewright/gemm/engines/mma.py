"""The mma.sync kernel: tensor cores on Ampere and newer, for any strides."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from tilewright.gemm.case import Case, Tile, Variant
from tilewright.gemm.engines.engine import rounded_up
from tilewright.gemm.engines.gpu import BlockEngine, Macros, View
from tilewright.runtime.kernel import Launch

_MOST_STAGES = 8


class Mma(BlockEngine):
    name = "mma"
    defaults: ClassVar[Mapping[str, int]] = {"stages": 0, "warpsm": 1, "warpsn": 1, "split": 1}

    def serves(self) -> bool:
        return self.device.kind == "cuda" and self.device.capability >= 80 and self.problem.a.itemsize == 2

    def cases(self, variant: Variant) -> Iterator[Case]:
        sizes = self.problem.m, self.problem.n, self.problem.k
        choices = (16, 32, 64, 128, 256), (16, 32, 64, 128, 256), (32, 64)
        sides = [
            sorted({min(side, rounded_up(size, 16)) for side in some})
            for size, some in zip(sizes, choices, strict=True)
        ]
        bare = [
            self._fitted(variant, tile, 16, (8, 0), split)
            for tile in itertools.starmap(Tile, itertools.product(*sides))
            for split in self._splits(tile, 2 * self.device.units)
        ]
        # On Hopper the other kernel is faster wherever it can run.
        few = self.device.capability == 90 if self._suits(variant) else bool(variant.padding)
        for case in self._best(bare, 2 if few else 16):
            yield from self._swizzled(case)
            for l0_k, stages in itertools.product({16, min(32, case.l1.k)}, () if few else (2, 3, 4)):
                yield self.changed(replace(case, l0_k=l0_k), stages=stages)

    def complete(self, bare: Case) -> Case:
        return self._fitted(bare.variant, bare.l1, bare.l0_k, bare.swizzle, 1)

    def _fitted(self, variant: Variant, l1: Tile, l0_k: int, swizzle: tuple[int, int], split: int) -> Case:
        """With the warps that read the least of shared memory, four or more if there is work for them."""
        grids = [
            (down, across)
            for down in range(1, 9)
            for across in range(1, 16 // down + 1)
            if not (l1.m % (16 * down) or l1.n % (16 * across))
        ]

        def cost(grid: tuple[int, int]) -> tuple[bool, int, int]:
            return (
                _too_many_registers(l1, l0_k, *grid),
                max(4 - math.prod(grid), 0),
                l1.m * grid[1] + l1.n * grid[0],
            )

        down, across = min(grids, key=cost, default=(1, 1))
        stages = max(
            1, min(3, self.shared_limit // _stage_bytes(*self._seen(self.case(variant, l1, l0_k, swizzle))))
        )
        return self.case(variant, l1, l0_k, swizzle, stages=stages, warpsm=down, warpsn=across, split=split)

    def _warps(self, case: Case) -> tuple[int, int]:
        return self._along_sides(case, "warpsm", "warpsn")

    def _misfit(self, view: View, case: Case) -> str | None:
        (down, across), stages = self._warps(case), self.options(case)["stages"]
        if any(side % 16 for side in (*case.l1, case.l0_k)):
            return "tensor cores need a tile whose sides are multiples of 16"
        if not 1 <= down * across <= 32 or case.l1.m % (16 * down) or case.l1.n % (16 * across):
            return "up to 32 warps must share the tile evenly, in multiples of 16"
        if not 1 <= stages <= _MOST_STAGES:
            return f"it has from 1 to {_MOST_STAGES} stages"
        if stages * _stage_bytes(view, case) > self.shared_limit:
            return self.too_much_shared
        if _too_many_registers(case.l1, case.l0_k, down, across):
            return "its sums and its L0 tiles need more registers than there are"
        return None

    def _seconds(self, view: View, case: Case) -> float:
        (down, across), (m, n, _) = self._warps(case), case.l1
        copying = sum(
            size * (0.05 + 0.25 / math.gcd(side.pitch, 8)) for size, side in ((m, view.x), (n, view.y))
        )
        cycles = max(m * n / 1100, (m * across + n * down) / 64) + copying / 2
        return self._rounds(view, case, cycles, 32 * down * across, 256)

    def _main(self, view: View, case: Case) -> tuple[Macros, Launch]:
        (down, across), stages = self._warps(case), self.options(case)["stages"]
        macros = {
            "STAGES": stages,
            "WARPS_M": down,
            "WARPS_N": across,
            "X_VECTOR": math.gcd(view.x.pitch, 8),
            "Y_VECTOR": math.gcd(view.y.pitch, 8),
            "Z_BY_ROW": 1,
            "Z_PAIRED": int(view.problem.n % 2 == 0),
        }
        return macros, self._launch(view, case, 32 * down * across, stages * _stage_bytes(view, case))


def _stage_bytes(view: View, case: Case) -> int:
    m, n, k = case.l1
    return 2 * sum(size * k + 8 * (size if side.along_k else k) for size, side in ((m, view.x), (n, view.y)))


def _too_many_registers(l1: Tile, l0_k: int, down: int, across: int) -> bool:
    rows, columns = l1.m // down, l1.n // across
    return rows * columns // 32 + (rows + columns) * l0_k // 64 + 40 > min(
        255, 2048 // rounded_up(down * across, 4)
    )
