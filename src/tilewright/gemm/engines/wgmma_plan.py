"""What follows from a case of the Hopper kernel: its jobs, its shared memory and its tensor maps."""

import math
from dataclasses import dataclass

from tilewright.core.program import TensorMap
from tilewright.gemm.engines.case import Tile
from tilewright.gemm.engines.engine import parts, rounded_up
from tilewright.gemm.engines.gpu import PARAMETERS
from tilewright.gemm.engines.view import Side, View
from tilewright.gemm.problem import Form

MAX_BOX_LINES = 256
_GRAINED_BOX_LINES = 64
_BARRIER_BYTES = 1024


@dataclass(frozen=True)
class WgmmaPlan:
    """A case in the kernel's terms, and what follows from it. wgmma.cu says what the parts are."""

    view: View
    tile: Tile
    groups: int
    stages: int
    cluster: Tile
    splits: int
    finishes: bool
    grain: int
    units: int

    @property
    def sums(self) -> int:
        """Of one thread."""
        return self.tile.m * self.tile.n // (128 * self.groups)

    @property
    def jobs(self) -> int:
        return self.view.tiles(self.tile.m * self.cluster.m, self.tile.n * self.cluster.n) * self.splits

    @property
    def steps(self) -> int:
        """The most in a block's job."""
        return parts(self.view.steps(*self.tile), self.splits * self.cluster.k)

    @property
    def room(self) -> int:
        """The clusters that run at once."""
        size, units = math.prod(self.cluster), self.units
        # A cluster lies within one group of multiprocessors, and the groups' sizes differ from card to card.
        return max(1, (units if size <= 2 else units * 10 // 11) // size)

    @property
    def waves(self) -> int:
        return parts(self.jobs, self.room)

    @property
    def clusters(self) -> int:
        """In the launch. A call's groups may have more jobs than those that were tuned for."""
        if self.view.problem.grouped:
            return self.room
        return parts(self.jobs, self.waves) if self.persistent else self.jobs

    @property
    def stage_bytes(self) -> int:
        line = self.view.problem.a.itemsize * self.tile.k
        return line * self.tile.m + rounded_up(line * self.tile.n, 1024)

    @property
    def z_width(self) -> int:
        return math.gcd(self.tile.n, 64)

    @property
    def team(self) -> int:
        """The warps that store together. Where k is shared, each has its sums in another block."""
        return 1 if self.view.problem.c.by_row or self.cluster.k > 1 else 4

    @property
    def persistent(self) -> bool:
        return self.view.problem.grouped or (self.waves > 1 and self.cluster.k == 1)

    @property
    def z_staged(self) -> bool:
        return self.view.problem.c.itemsize == 2 and self.finishes and self.z_width >= 16

    @property
    def buffer_bytes(self) -> int:
        """Of one box for every warp, if they need any."""
        return (self.z_staged and self.persistent) * 4 * self.groups * 32 * self.z_width

    @property
    def other_bytes(self) -> int:
        """Of the sums that other blocks send, the factors and the barriers."""
        inbox = parts(4 * self.groups, self.cluster.k) * (self.cluster.k - 1) * 128 * self.sums
        form = self.view.problem.form
        factors = self.finishes and (form == Form.SCALED or (form == Form.GELU and not self.view.swapped))
        return inbox + factors * 4 * self.groups * self.tile.n + _BARRIER_BYTES

    def shared_bytes(self, buffers: int = 1) -> int:
        stages = max(self.stages * self.stage_bytes, self.z_staged * 2 * self.tile.m * self.tile.n)
        return stages + buffers * self.buffer_bytes + self.other_bytes

    @property
    def boxes(self) -> list[tuple[int, int]]:
        """For X and Y: the width of a slab, and the lines of a box, which are 0 if none will do."""
        boxes = []
        for side, extent, sharers in (
            (self.view.x, self.tile.m, self.cluster.n),
            (self.view.y, self.tile.n, self.cluster.m),
        ):
            lines, length = (extent, self.tile.k) if side.along_k else (self.tile.k, extent)
            count = sharers * parts(lines, sharers * MAX_BOX_LINES)
            width, box_lines = math.gcd(length, 128 // side.operand.itemsize), lines // count
            fits = lines % (8 * count) == 0
            if side.operand.blocked:
                # A box is whole groups of lines, or lies within one.
                width, group = math.gcd(width, side.storage.piece), side.storage.group
                box_lines = box_lines if box_lines % group == 0 else math.gcd(box_lines, group)
            boxes.append((width, box_lines * fits))
        if self.grain:
            # The copy engine is slower on many small boxes than on a few lines that are not needed.
            boxes[1] = (
                boxes[1][0],
                math.gcd(self.tile.n // self.cluster.m, max(self.grain, _GRAINED_BOX_LINES)),
            )
        return boxes

    def input_maps(self, models_at: int) -> list[TensorMap]:
        """A list's products get theirs on the device, from models of one line at that parameter."""
        maps = []
        for place, (side, box) in enumerate(zip((self.view.x, self.view.y), self.boxes, strict=True)):
            itemsize, of_b = side.operand.itemsize, place != self.view.swapped
            if self.view.problem.form == Form.LISTED:
                maps.append(TensorMap(models_at, itemsize, (16 // itemsize, 1), (16 // itemsize,), box))
            else:
                maps.append(_map(side, *box, several=of_b and self.view.problem.form == Form.SLICED))
        return maps

    @property
    def output_map(self) -> TensorMap | None:
        """A box could reach into another group, so the grouped forms have none."""
        problem = self.view.problem
        if not self.z_staged or problem.grouped or self.view.z_multiple % 8:
            return None
        lines, length = problem.storages[2][:2]
        box = (self.z_width, 16) if problem.c.by_row else (16 * self.team, self.z_width)
        counted = PARAMETERS.index("count") if problem.c.by_row != self.view.swapped else None
        return TensorMap(PARAMETERS.index("c"), 2, (length, lines), (length,), box, counted)


def _map(side: Side, width: int, lines: int, several: bool) -> TensorMap:
    """Its axes are as wgmma_tiles.h says."""
    at, itemsize, storage = PARAMETERS.index(side.argument), side.operand.itemsize, side.storage
    if side.operand.blocked:
        piece, group = storage.piece, storage.group
        sizes = piece, group, parts(storage.lines, group), parts(storage.length, piece), side.matrices
        strides = piece, storage.group_stride, storage.piece_stride, storage.size
        return TensorMap(at, itemsize, sizes, strides, (width, min(lines, group), parts(lines, group), 1, 1))
    if several:
        sizes_of_b = storage.length, storage.lines, side.matrices
        return TensorMap(at, itemsize, sizes_of_b, (storage.length, storage.size), (width, lines, 1))
    counted = PARAMETERS.index("count") if side.argument == "a" and side.along_k else None
    return TensorMap(
        at, itemsize, (storage.length, storage.lines), (storage.length,), (width, lines), counted
    )
