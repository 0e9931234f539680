"""The Hopper engine: wgmma instructions, fed by TMA (the Tensor Memory Accelerator)."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import ClassVar

from tilewright.core.integers import ceil_div, round_up
from tilewright.core.program import Kernel, Launch, Scratch
from tilewright.gemm.engines.case import Case, Tile, Variant
from tilewright.gemm.engines.engine import KERNELS
from tilewright.gemm.engines.gpu import PARAMETERS, GpuEngine, Macros
from tilewright.gemm.engines.view import View, view_of
from tilewright.gemm.engines.wgmma_model import seconds
from tilewright.gemm.engines.wgmma_plan import WgmmaPlan
from tilewright.gemm.problem import Scheduler
from tilewright.gemm.weights import BLOCK_K, WHOLE_BLOCKS
from tilewright.runtime.sources import read_kernel, read_source
from tilewright.runtime.templates import kernel_template

MAX_CLUSTER = 8
_MAP_BYTES = 128
_DESCRIBE_MACROS = "CAPABILITY", "OVERLAP", "X_TYPE", "OUTPUT", "SWAP", "X_ALONG_K", "Y_ALONG_K", "EXTRAS"
# For each number of consumer warpgroups: a thread's registers at launch, and after `setmaxnreg`.
_REGISTERS = {1: (255, 255), 2: (168, 232), 3: (128, 160)}
_OTHER_REGISTERS = 32
# The k that is unpacked at a time from quantized weights, and that FP8's instructions may sum alone.
_UNPACKED_K, _MAX_FP8_STEP = 64, 128
_MAX_WARP_MMA_WIDTH = 32
# What keeps the memory busy, over all blocks: its bandwidth times about twice its latency.
_BYTES_IN_FLIGHT = 5.5e6
# Blocks along m, n and k.
_CLUSTERS = [(1, 1, 1), (2, 1, 1), (1, 2, 1), (2, 2, 1)]
_CLUSTERS += [(1, 1, 2), (2, 1, 2), (1, 2, 2), (1, 1, 3), (1, 1, 4), (1, 1, 8)]


class Wgmma(GpuEngine):
    name = "wgmma"
    defaults: ClassVar[Mapping[str, int]] = {
        "stages": 0,
        "groups": 1,
        "clusterm": 1,
        "clustern": 1,
        "clusterk": 1,
        "split": 1,
        "swap": 0,
        "prefetch": 0,
        "grain": 0,
        "warpmma": 0,
        "inflight": 0,
    }

    def serves(self) -> bool:
        return self.device.kind == "cuda" and self.device.capability == 90 and self.problem.a.itemsize <= 2

    @property
    def _max_stages(self) -> int:
        """As many as have room for their barriers in one kilobyte."""
        return 16 if self.problem.grouped else 32

    def cases(self, variant: Variant) -> Iterator[Case]:
        if view_of(self.problem, variant.repacks, False).tma_prune_reason:
            return
        is_natural = self._is_natural(variant)
        for case in self._tilings(variant, is_natural):
            yield case
            if is_natural and (count := self._stages_in_flight(case)):
                yield self.changed(case, inflight=count)

    def _stages_in_flight(self, case: Case) -> int:
        """A limit on the stages that load at once, or 0 if none is worth trying.

        Where B is read once from memory, the limit is just enough to keep the memory busy. Elsewhere it is a
        share of all stages. The fractions are rules of thumb from an H100.
        """
        plan = self._plan(*self._kernel_view(case))
        blocks = min(plan.jobs * math.prod(plan.cluster), self.device.units)
        wanted = _BYTES_IN_FLIGHT / (blocks * plan.x_bytes) if plan.streams_x else 0.6 * plan.stages
        count = math.ceil(wanted - 0.3)
        return count if (2 if plan.streams_x else 3) <= count < 0.7 * plan.stages else 0

    def _tilings(self, variant: Variant, is_natural: bool) -> Iterator[Case]:
        for case in self._best(self._base_cases(variant, is_natural), 60 if is_natural else 2):
            yield from self._swizzle_variants(case)
            if is_natural and ("warpmma", 1) in case.options:
                yield self.changed(case, warpmma=0)
            if is_natural and not self.prune_reason(alone := self.changed(case, clusterm=1, clustern=1)):
                yield alone
            for depth in self._depths if is_natural else ():
                deeper = self._with_max_stages(
                    replace(case, l1=case.l1._replace(k=depth), l0_k=self._step_for(depth))
                )
                plan = self._plan(*self._kernel_view(deeper))
                if depth < 2 * self._source_view.typical[2] and plan.stages >= min(3, plan.steps):
                    yield deeper
                    if plan.stages >= 10:
                        yield self.changed(deeper, stages=plan.stages // 2)

    @property
    def _depths(self) -> list[int]:
        """The k of the tiles that are tried."""
        return [(BLOCK_K if self.problem.weights else 4 * self._mma_k) * count for count in (1, 2, 4)]

    @property
    def _suits_warp_mma(self) -> bool:
        return bool(self.problem.weights) and self.problem.a.layout == "row"

    def _step_for(self, depth: int) -> int:
        if self.problem.weights:
            return _UNPACKED_K
        return min(depth, _MAX_FP8_STEP) if self.problem.a.dtype == "fp8" else depth

    def _base_cases(self, variant: Variant, is_natural: bool) -> Iterator[Case]:
        """Each m and n of a tile, with the clusters and splits that may suit it."""
        *sizes, k = self._source_view.typical
        depth, units = min(4 * self._mma_k, round_up(k, self._mma_k)), self.device.units
        depth = BLOCK_K if self.problem.weights else depth
        widths = (8, 24, 40, *range(16, 257, 16)) if is_natural else (16, 64, 256)
        for swap, height, width in itertools.product(
            (1,) if self.problem.weights else (0, 1), (64, 128, 192, 256), widths
        ):
            m, n = sizes[::-1] if swap else sizes
            if height >= m + 64 or width >= n + 16 or height * width > 256 * 192:
                continue
            tile = Tile(width, height, depth) if swap else Tile(height, width, depth)
            tiles = self._source_view.tiles(tile.m, tile.n)
            if tiles > 3 * units and height * width < min(128, m) * min(128, n):
                continue
            for cluster in _CLUSTERS if is_natural else _CLUSTERS[:1]:
                if cluster[2] > 1 and (tiles * cluster[2] > units or self.problem.grouped):
                    continue
                splits = self._splits(tile, units) if cluster[2] == 1 else (1,)
                uneven = self.problem.scheduler == Scheduler.LISTED or (
                    self.problem.scheduler == Scheduler.SLICED and swap
                )
                for split, grain in itertools.product(splits, (0, 16, 32) if uneven and width > 32 else (0,)):
                    options = dict(zip(("clusterm", "clustern", "clusterk"), cluster, strict=True))
                    options |= {"groups": _groups(height), "split": split, "swap": swap, "grain": grain}
                    options["warpmma"] = int(self._suits_warp_mma and width <= _MAX_WARP_MMA_WIDTH)
                    yield self._with_max_stages(
                        self.case(variant, tile, self._step_for(depth), (8, 0), **options)
                    )

    def complete(self, bare: Case) -> Case:
        cases = [
            self._with_max_stages(self.changed(bare, groups=_groups(height), swap=swap))
            for swap, height in enumerate(bare.l1[:2])
        ]
        return next(iter(self._best(cases, 1)), cases[0])

    def _with_max_stages(self, case: Case) -> Case:
        """With the most stages that fit and have work to do, and at least two."""
        plan = self._plan(*self._kernel_view(case))
        fitting = (self.shared_limit - plan.buffer_bytes - plan.other_bytes) // plan.stage_bytes
        return self.changed(case, stages=max(2, min(fitting, plan.steps * plan.waves, self._max_stages)))

    def _swaps(self, case: Case) -> bool:
        return ("swap", 1) in case.options

    def _split_step(self, case: Case) -> int:
        """A cluster's blocks add their sums in int32, and each may have one L1 tile more than its share."""
        return case.l1.k * max(self.options(case)["clusterk"], 1)

    def _plan(self, view: View, case: Case) -> WgmmaPlan:
        options = self.options(case)
        cluster = Tile(*self._in_kernel_order(case, "clusterm", "clustern"), options["clusterk"])
        groups, stages, splits = options["groups"], options["stages"], self._split_count(case)
        writes_c, units = self._writes_c(case), self.device.units
        return WgmmaPlan(view, case.l1, groups, stages, cluster, splits, writes_c, options["grain"], units)

    def _prune_reason(self, view: View, case: Case) -> str | None:
        plan, (m, n, k), options = self._plan(view, case), case.l1, self.options(case)
        if view.tma_prune_reason:
            return view.tma_prune_reason
        if view.problem.grouped and plan.cluster.k > 1:
            return "a grouped product cannot share k in a cluster"
        if view.problem.scheduler == Scheduler.LISTED and options["prefetch"]:
            return "a list's products cannot be prefetched"
        if plan.groups not in _REGISTERS or options["swap"] > 1 or not 2 <= plan.stages <= self._max_stages:
            return f"it has 1 to 3 groups, 2 to {self._max_stages} stages, and a swap of 0 or 1"
        if plan.grain and not (view.problem.grouped and view.y.along_k and not view.y.operand.blocked):
            return "a grain needs a grouped product whose narrower side lies along k, with no blocks"
        if plan.grain and (plan.grain % 16 or n % (plan.grain * plan.cluster.m) or plan.cluster.n > 1):
            return "a grain must be a multiple of 16, and a cluster must share a tile's grains evenly"
        if not 1 <= math.prod(plan.cluster) <= MAX_CLUSTER:
            return f"a cluster has 1 to {MAX_CLUSTER} blocks"
        if options["prefetch"] > plan.steps:
            return "it would prefetch more L1 tiles than it has steps"
        if options["inflight"] >= plan.stages:
            return "it must have fewer stages in flight than it has stages, or 0 for no limit"
        fits_warps = (
            self._suits_warp_mma and n <= _MAX_WARP_MMA_WIDTH and not plan.grain and case.l0_k % 32 == 0
        )
        if options["warpmma"] > fits_warps:
            return (
                f"warpmma is 0; or 1 for quantized weights, an A by rows, "
                f"an m of up to {_MAX_WARP_MMA_WIDTH}, no grain, and steps that are multiples of 32"
            )
        if reason := _unsuited_to_types(plan, case):
            return reason
        if plan.shared_bytes() > self.shared_limit:
            return self.shared_limit_reason
        if m % (64 * plan.groups) or n % (8 if view.y.along_k else 16) or n > 256 or k % 16 or case.l0_k % 16:
            return (
                "wgmma needs one side to be a multiple of 64 a group, the other at most 256, and "
                "multiples of 16"
            )
        if view.problem.is_8_bit and (k % 32 or case.l0_k % 32 or (n > 24 and n % 16)):
            return "in 8 bits wgmma needs k to be a multiple of 32, and a side past 24 of 16"
        at_launch, rebalanced_limit = _REGISTERS[plan.groups]
        # ptxas requires the sums of one instruction to fit in the registers that a thread has at launch.
        if (
            plan.sums + _other_registers(plan, case) > rebalanced_limit
            or n // 2 + _OTHER_REGISTERS > at_launch
        ):
            return "its sums need more registers than there are"
        if not all(lines for _, lines in plan.boxes):
            return "the blocks of its cluster cannot share the lines of a tile in eights"
        sizes = view.typical
        counts = plan.cluster._replace(k=plan.cluster.k * plan.splits)
        if any(
            count > ceil_div(size, side) for count, size, side in zip(counts, sizes, case.l1, strict=True)
        ):
            return "its cluster has more blocks than there are tiles"
        return None

    def _seconds(self, view: View, case: Case) -> float:
        options = self.options(case)
        return seconds(self._plan(view, case), bool(options["warpmma"]), bool(options["inflight"]))

    def _main(self, view: View, case: Case) -> tuple[Macros, Launch]:
        plan, z = self._plan(view, case), view.problem.c
        (at_launch, rebalanced_limit), z_map = _REGISTERS[plan.groups], plan.output_map
        spare = self.shared_limit - plan.shared_bytes(0)
        buffers = plan.buffer_bytes and min(
            spare // plan.buffer_bytes, 2 * plan.sums * plan.z_n // plan.tile.n // plan.z_width
        )
        # Deferred sums wait as 16-bit numbers, in half as many registers again.
        defer = buffers > 0 and plan.sums * 3 // 2 + _other_registers(plan, case) <= rebalanced_limit
        registers = (plan.sums * 3 // 2 if defer else plan.sums) + _other_registers(plan, case) + 8
        rebalanced = at_launch < min(registers, rebalanced_limit)
        (x_width, x_lines), (y_width, y_lines) = plan.boxes
        macros = {
            "STAGES": plan.stages,
            "GROUPS": plan.groups,
            **dict(zip(("CLUSTER_M", "CLUSTER_N", "CLUSTER_K"), plan.cluster, strict=True)),
            "X_WIDTH": x_width,
            "X_BOX_LINES": x_lines,
            "Y_WIDTH": y_width,
            "Y_BOX_LINES": y_lines,
            "Z_WIDTH": plan.z_width,
            "TEAM": plan.team,
            "Z_MAPPED": int(z_map is not None),
            "Z_BY_ROW": int(z.by_row),
            "Z_VECTOR": math.gcd(view.z_multiple, 8),
            "BUFFERS": buffers,
            "DEFER": int(defer),
            "REGISTERS": rebalanced_limit if rebalanced else 0,
            "PREFETCH": self.options(case)["prefetch"],
            "GRAIN": plan.grain,
            "WARP_MMA": self.options(case)["warpmma"],
            "IN_FLIGHT": self.options(case)["inflight"],
            "STREAMS_X": int(plan.streams_x),
            "PERSISTENT": int(plan.persistent),
            "TILE_GRID": int(plan.has_tile_grid),
            "SPLITS_K": int(plan.has_tile_grid and plan.splits > 1),
            "Z_STAGED": int(plan.z_staged),
        }
        return macros, Launch(
            Kernel(
                _source(
                    plan.tile.n, plan.grain, self._mma_k, self.problem.integer, bool(self.problem.weights)
                ),
                "gemm",
                self._main_codes,
            ),
            (),
            plan.grid,
            128 * plan.groups + (128 if rebalanced else 32),
            plan.shared_bytes(buffers),
            maps=(*plan.input_maps(PARAMETERS.index("workspace")), *filter(None, [z_map])),
        )

    def _workspace(self, view: View, main: Launch) -> tuple[Scratch, list[Launch]]:
        if view.problem.scheduler != Scheduler.LISTED:
            return Scratch(_MAP_BYTES if view.problem.grouped else 0), []
        count, macros = 2 * view.problem.groups, dict(main.kernel.macros)
        needed = {name: macros[name] for name in _DESCRIBE_MACROS}
        kernel = read_kernel(
            KERNELS / "describe.cu", "describe", f"P{self.problem.call_codes}", needed | {"THREADS": 128}
        )
        workspace = Scratch((1 + count) * _MAP_BYTES)
        templates = tuple(replace(template, parameter=0) for template in main.maps)
        return workspace, [Launch(kernel, (workspace,), ceil_div(count, 4), 128, maps=templates)]


def _unsuited_to_types(plan: WgmmaPlan, case: Case) -> str | None:
    problem, (_, n, k) = plan.view.problem, case.l1
    if problem.weights and (not plan.view.swapped or plan.cluster.n > 1):
        return "quantized weights need a swap, and no cluster along m"
    if problem.weights and k % BLOCK_K:
        return WHOLE_BLOCKS
    if problem.weights and k % (2 * case.l0_k):
        return "quantized weights are unpacked in an even number of steps of L0"
    if problem.a.dtype == "fp8" and case.l0_k > _MAX_FP8_STEP:
        return f"FP8's sums are too coarse for an L0 of more than {_MAX_FP8_STEP} along k"
    return "gated pairs need a tile whose n is a multiple of 16" if plan.z_n < n and n % 16 else None


def _other_registers(plan: WgmmaPlan, case: Case) -> int:
    """A consumer's, besides its sums. They may hold two steps of weights, or one instruction's sums."""
    if plan.view.problem.weights:
        return _OTHER_REGISTERS + 16 + plan.tile.m // plan.groups * case.l0_k // 128
    return _OTHER_REGISTERS + (plan.tile.n // 2 if plan.view.problem.a.dtype == "fp8" else 0)


def _groups(height: int) -> int:
    """The consumer warpgroups for a tile of this height, each of which takes a multiple of 64 rows."""
    return 2 if height % 128 == 0 else 3 if height % 192 == 0 else 1


@cache
def _source(width: int, grain: int, depth: int, integer: bool, has_weights: bool) -> str:
    template = kernel_template(KERNELS / "wgmma.h.j2", trim_blocks=False)
    widths = range(grain or width, width + 1, grain or width)
    return str(
        template.render(
            widths=widths,
            depth=depth,
            integer=integer,
            has_weights=has_weights,
            kernel=read_source(KERNELS / "wgmma.cu"),
        )
    )
