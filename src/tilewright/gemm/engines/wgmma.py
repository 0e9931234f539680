"""The Hopper kernel: wgmma, fed by the copy engine."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar

from jinja2 import Template

from tilewright.gemm.case import Case, Tile, Variant
from tilewright.gemm.engines.engine import KERNELS, parts, rounded_up
from tilewright.gemm.engines.gpu import (
    PARAMETERS,
    SIGNATURE,
    GpuEngine,
    Macros,
    Side,
    View,
    slowest,
    tile_count,
    view_of,
)
from tilewright.runtime.kernel import Kernel, Launch, TensorMap, read_source

_MOST_STAGES = 32
_MOST_BOX_LINES = 256
_MOST_CLUSTER = 8
_BARRIER_BYTES = 1024
# By consumer warpgroups: the registers of a thread at the start, and once the producer gives up its own.
_REGISTERS = {1: (255, 255), 2: (168, 232), 3: (128, 160)}
_OTHER_REGISTERS = 32
_CLUSTERS = (
    (1, 1, 1),
    (2, 1, 1),
    (1, 2, 1),
    (2, 2, 1),
    (1, 1, 2),
    (2, 1, 2),
    (1, 2, 2),
    (1, 1, 3),
    (1, 1, 4),
    (1, 1, 8),
)


@dataclass(frozen=True)
class _Plan:
    """A case in the kernel's terms, and what follows from it. wgmma.cu says what the parts are."""

    view: View
    tile: Tile
    groups: int
    stages: int
    cluster: Tile
    splits: int
    units: int

    @property
    def sums(self) -> int:
        """Of one thread."""
        return self.tile.m * self.tile.n // (128 * self.groups)

    @property
    def jobs(self) -> int:
        problem, tile, cluster = self.view.problem, self.tile, self.cluster
        return parts(problem.m, tile.m * cluster.m) * parts(problem.n, tile.n * cluster.n) * self.splits

    @property
    def steps(self) -> int:
        """The most in a block's job."""
        return parts(parts(self.view.problem.k, self.tile.k), self.splits * self.cluster.k)

    @property
    def waves(self) -> int:
        size, units = math.prod(self.cluster), self.units
        # A cluster lies within one group of multiprocessors, and the groups' sizes differ from card to card.
        return parts(self.jobs, max(1, (units if size <= 2 else units * 10 // 11) // size))

    @property
    def stage_bytes(self) -> int:
        return 2 * self.tile.m * self.tile.k + rounded_up(2 * self.tile.n * self.tile.k, 1024)

    @property
    def z_width(self) -> int:
        return math.gcd(self.tile.n, 64)

    @property
    def persistent(self) -> bool:
        return self.waves > 1 and self.cluster.k == 1

    @property
    def z_staged(self) -> bool:
        return self.view.problem.c.itemsize == 2 and self.splits == 1 and self.z_width >= 16

    @property
    def buffer_bytes(self) -> int:
        """Of one box for every warp, if they need any."""
        return (self.z_staged and self.persistent) * 4 * self.groups * 32 * self.z_width

    @property
    def inbox_bytes(self) -> int:
        return parts(4 * self.groups, self.cluster.k) * (self.cluster.k - 1) * 128 * self.sums

    def shared_bytes(self, buffers: int = 1) -> int:
        stages = max(self.stages * self.stage_bytes, self.z_staged * 2 * self.tile.m * self.tile.n)
        return stages + buffers * self.buffer_bytes + self.inbox_bytes + _BARRIER_BYTES

    @property
    def boxes(self) -> list[tuple[int, int]]:
        """For X and Y: the width of a slab, and the lines of a box, which are 0 if none will do."""
        boxes = []
        for side, extent, sharers in (
            (self.view.x, self.tile.m, self.cluster.n),
            (self.view.y, self.tile.n, self.cluster.m),
        ):
            lines, length = (extent, self.tile.k) if side.along_k else (self.tile.k, extent)
            count = sharers * parts(lines, sharers * _MOST_BOX_LINES)
            boxes.append((math.gcd(length, 64), 0 if lines % (8 * count) else lines // count))
        return boxes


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
    }

    def serves(self) -> bool:
        return self.device.kind == "cuda" and self.device.capability == 90 and self.problem.a.itemsize == 2

    def cases(self, variant: Variant) -> Iterator[Case]:
        if not _aligned(view_of(self.problem, variant.repacks, False)):
            return
        many = self._suits(variant)
        for case in self._best(self._outlines(variant, many), 60 if many else 2):
            yield from self._swizzled(case)
            for depth in (64, 128, 256) if many else ():
                deeper = self._staged(replace(case, l1=case.l1._replace(k=depth), l0_k=depth))
                plan = self._plan(*self._seen(deeper))
                if depth < 2 * self.problem.k and plan.stages >= min(3, plan.steps):
                    yield deeper
                    if not plan.persistent:
                        yield self.changed(deeper, prefetch=1)
                        yield self.changed(deeper, prefetch=plan.stages // 2)
                    if plan.stages >= 10:
                        yield self.changed(deeper, stages=plan.stages // 2)

    def _outlines(self, variant: Variant, many: bool) -> Iterator[Case]:
        """Every tile's m and n, with the clusters and splits that may suit it."""
        depth, units = min(64, rounded_up(self.problem.k, 16)), self.device.units
        widths = (8, 24, 40, *range(16, 257, 16)) if many else (16, 64, 256)
        for swap, height, width in itertools.product((0, 1), (64, 128, 192, 256), widths):
            m, n = (self.problem.n, self.problem.m) if swap else (self.problem.m, self.problem.n)
            if height >= m + 64 or width >= n + 16 or height * width > 256 * 192:
                continue
            tile = Tile(width, height, depth) if swap else Tile(height, width, depth)
            tiles = tile_count(self.problem, tile)
            if tiles > 3 * units and height * width < min(128, m) * min(128, n):
                continue
            for cluster in _CLUSTERS if many else _CLUSTERS[:1]:
                if cluster[2] > 1 and tiles * cluster[2] > units:
                    continue
                for split in self._splits(tile, units) if cluster[2] == 1 else (1,):
                    options = dict(zip(("clusterm", "clustern", "clusterk"), cluster, strict=True))
                    case = self.case(
                        variant,
                        tile,
                        depth,
                        (8, 0),
                        groups=_groups(height),
                        split=split,
                        swap=swap,
                        **options,
                    )
                    yield self._staged(case)

    def complete(self, bare: Case) -> Case:
        cases = [
            self._staged(
                self.case(bare.variant, bare.l1, bare.l0_k, bare.swizzle, groups=_groups(height), swap=swap)
            )
            for swap, height in enumerate(bare.l1[:2])
        ]
        return next(iter(self._best(cases, 1)), cases[0])

    def _staged(self, case: Case) -> Case:
        """With the most stages that fit and have work to do, and at least two."""
        plan = self._plan(*self._seen(case))
        room = self.shared_limit - plan.buffer_bytes - plan.inbox_bytes - _BARRIER_BYTES
        return self.changed(
            case, stages=max(2, min(room // plan.stage_bytes, plan.steps * plan.waves, _MOST_STAGES))
        )

    def _swaps(self, case: Case) -> bool:
        return ("swap", 1) in case.options

    def _plan(self, view: View, case: Case) -> _Plan:
        options = self.options(case)
        cluster = Tile(*self._along_sides(case, "clusterm", "clustern"), options["clusterk"])
        return _Plan(
            view, case.l1, options["groups"], options["stages"], cluster, options["split"], self.device.units
        )

    def _misfit(self, view: View, case: Case) -> str | None:
        plan, (m, n, k), options = self._plan(view, case), case.l1, self.options(case)
        if not _aligned(view):
            return "the copy engine needs lines of A and B that are multiples of 16 bytes"
        if plan.groups not in _REGISTERS or options["swap"] > 1 or not 2 <= plan.stages <= _MOST_STAGES:
            return f"it has 1 to 3 groups, 2 to {_MOST_STAGES} stages, and a swap of 0 or 1"
        if not 1 <= math.prod(plan.cluster) <= _MOST_CLUSTER:
            return f"a cluster has 1 to {_MOST_CLUSTER} blocks"
        if options["prefetch"] > min(plan.stages, plan.steps):
            return "it would prefetch more L1 tiles than it has stages or steps"
        if plan.shared_bytes() > self.shared_limit:
            return self.too_much_shared
        if m % (64 * plan.groups) or n % (8 if view.y.along_k else 16) or n > 256 or k % 16 or case.l0_k % 16:
            return (
                "wgmma needs one side to be a multiple of 64 a group, the other at most 256, and "
                "multiples of 16"
            )
        at_start, at_most = _REGISTERS[plan.groups]
        # The assembler wants one instruction to fit what a thread starts with.
        if plan.sums + _OTHER_REGISTERS > at_most or n // 2 + _OTHER_REGISTERS > at_start:
            return "its sums need more registers than there are"
        if not all(lines for _, lines in plan.boxes):
            return "the blocks of its cluster cannot share the lines of a tile in eights"
        sizes = view.problem.m, view.problem.n, view.problem.k
        counts = plan.cluster._replace(k=plan.cluster.k * plan.splits)
        if any(count > parts(size, side) for count, size, side in zip(counts, sizes, case.l1, strict=True)):
            return "its cluster has more blocks than there are tiles"
        return None

    def _seconds(self, view: View, case: Case) -> float:
        plan, (m, n, k) = self._plan(view, case), case.l1
        waves, cluster = plan.waves, plan.cluster
        blocks = parts(plan.jobs, waves) * math.prod(cluster)
        problem = view.problem
        ragged = m * bool(problem.m % (m * cluster.m)) + n * bool(problem.n % (n * cluster.n))
        # Cycles for a step, fitted to an H100. Idle multiprocessors leave their power to the others.
        tensor_cores = k * m * n / 1900 * (blocks / self.device.units) ** 0.2
        copying = k * (0.69 * (m + n) + 0.13 * ragged) / 32
        cache = k * blocks * (min(m, problem.m) / cluster.n + min(n, problem.n) / cluster.m) / 5100
        step = slowest(tensor_cores, copying, cache, 1600 / (plan.stages - 1), 100 + 1.6 * k)
        ending = m * n * (0.02 * (not problem.c.by_row) + 0.36 * (1 - 1 / cluster.k))
        return (waves * plan.steps * step + ending + 310 * (cluster.m * cluster.n > 1)) / 1.6e9

    def _starting_seconds(self, view: View, case: Case) -> float:
        plan = self._plan(view, case)
        # With half the multiprocessors idle, the next launch gets ready there.
        return 1.5e-6 + 4.5e-7 * (2 * plan.jobs * math.prod(plan.cluster) > self.device.units)

    def _main(self, view: View, case: Case) -> tuple[Macros, Launch]:
        plan, z = self._plan(view, case), view.problem.c
        waves, (at_start, at_most) = plan.waves, _REGISTERS[plan.groups]
        spare = self.shared_limit - plan.shared_bytes(0)
        buffers = plan.buffer_bytes and min(spare // plan.buffer_bytes, 2 * plan.sums // plan.z_width)
        defer = buffers > 0 and plan.sums * 3 // 2 + _OTHER_REGISTERS <= at_most
        rebalanced = plan.sums * (2 + defer) // 2 + _OTHER_REGISTERS + 8 > at_start and at_most > at_start
        maps = [_map(side, *box) for side, box in zip((view.x, view.y), plan.boxes, strict=True)]
        z_side = Side("c", False, *view.problem.stored_shapes[2])
        if plan.z_staged and z_side.pitch % 8 == 0:
            maps.append(_map(z_side, *((plan.z_width, 16) if z.by_row else (16, plan.z_width))))
        macros = {
            "STAGES": plan.stages,
            "GROUPS": plan.groups,
            **dict(zip(("CLUSTER_M", "CLUSTER_N", "CLUSTER_K"), plan.cluster, strict=True)),
            **dict(
                zip(
                    ("X_WIDTH", "X_BOX_LINES", "Y_WIDTH", "Y_BOX_LINES"),
                    itertools.chain(*plan.boxes),
                    strict=True,
                )
            ),
            "Z_WIDTH": plan.z_width,
            "Z_MAPPED": len(maps) - 2,
            "Z_BY_ROW": int(z.by_row),
            "Z_PAIRED": int(view.problem.n % 2 == 0),
            "BUFFERS": buffers,
            "DEFER": int(defer),
            "REGISTERS": at_most * rebalanced,
            "PREFETCH": self.options(case)["prefetch"],
            "PERSISTENT": int(plan.persistent),
            "Z_STAGED": int(plan.z_staged),
        }
        clusters = parts(plan.jobs, waves) if plan.persistent else plan.jobs
        return macros, Launch(
            Kernel(_source(plan.tile.n), "gemm", SIGNATURE),
            (),
            clusters * math.prod(plan.cluster),
            128 * plan.groups + (128 if rebalanced else 32),
            plan.shared_bytes(buffers),
            maps=tuple(maps),
        )


def _groups(height: int) -> int:
    return 2 if height % 128 == 0 else 3 if height % 192 == 0 else 1


def _aligned(view: View) -> bool:
    return view.x.pitch % 8 == view.y.pitch % 8 == 0


def _map(side: Side, width: int, lines: int) -> TensorMap:
    return TensorMap(PARAMETERS.index(side.argument), 2, side.pitch, side.lines, width, lines)


@cache
def _source(width: int) -> str:
    template = Template(read_source(KERNELS / "wgmma.h.j2"))
    return str(template.render(width=width, kernel=read_source(KERNELS / "wgmma.cu")))
