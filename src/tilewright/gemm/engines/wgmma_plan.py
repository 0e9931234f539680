"""What follows from a case of the Hopper kernel: its jobs, its shared memory and its tensor maps."""

import math
from dataclasses import dataclass

from tilewright.core.integers import ceil_div, round_up
from tilewright.core.program import TensorMap
from tilewright.gemm.engines.case import Tile
from tilewright.gemm.engines.gpu import PARAMETERS
from tilewright.gemm.engines.view import Side, View
from tilewright.gemm.problem import Scheduler

MAX_BOX_LINES = 256
_GRAINED_BOX_LINES = 64
_BARRIER_BYTES = 1024


@dataclass(frozen=True)
class WgmmaPlan:
    """A case as the kernel sees it, and the quantities derived from it. wgmma.cu explains the terms."""

    view: View
    tile: Tile
    groups: int
    stages: int
    cluster: Tile
    splits: int
    writes_c: bool
    grain: int
    units: int

    @property
    def sums(self) -> int:
        """The accumulators of one thread."""
        return self.tile.m * self.tile.n // (128 * self.groups)

    @property
    def jobs(self) -> int:
        return self.view.tiles(self.tile.m * self.cluster.m, self.tile.n * self.cluster.n) * self.splits

    @property
    def steps(self) -> int:
        """The L1 tiles along k in the longest job."""
        return ceil_div(self.view.steps(*self.tile), self.splits * self.cluster.k)

    @property
    def resident_clusters(self) -> int:
        """How many clusters can run at once."""
        size, units = math.prod(self.cluster), self.units
        # A cluster must lie within one GPC, and their sizes differ from card to card, so large ones waste
        # some.
        return max(1, (units if size <= 2 else units * 10 // 11) // size)

    @property
    def waves(self) -> int:
        return ceil_div(self.jobs, self.resident_clusters)

    @property
    def clusters(self) -> int:
        """How many to launch. A grouped call may have more jobs than were tuned for, so it gets all."""
        if self.view.problem.grouped:
            return self.resident_clusters
        return ceil_div(self.jobs, self.waves) if self.persistent else self.jobs

    @property
    def has_tile_grid(self) -> bool:
        return self.waves == 1 and not self.view.problem.grouped

    @property
    def grid(self) -> tuple[int, int, int]:
        size, (rows, columns, _) = math.prod(self.cluster), self.view.typical
        if not self.has_tile_grid:
            return self.clusters * size, 1, 1
        across = ceil_div(columns, self.tile.n * self.cluster.n)
        return ceil_div(rows, self.tile.m * self.cluster.m) * size, across, self.splits

    @property
    def streams_x(self) -> bool:
        """Whether X is B, and one tile covers the rows of A, so that B is read once."""
        return self.view.swapped and self.view.typical[1] <= self.tile.n

    @property
    def x_bytes(self) -> int:
        """Of one stage."""
        (m, _, k), problem = self.tile, self.view.problem
        return math.prod(problem.weights.shape((k, m))) if problem.weights else problem.a.itemsize * k * m

    @property
    def stage_bytes(self) -> int:
        y_bytes = self.view.problem.a.itemsize * self.tile.k * self.tile.n
        return round_up(self.x_bytes, 1024) + round_up(y_bytes, 1024)

    @property
    def z_n(self) -> int:
        """The width of a tile's results."""
        return self.tile.n // (
            2 if self.view.problem.gated and self.writes_c and not self.view.swapped else 1
        )

    @property
    def z_width(self) -> int:
        return math.gcd(self.z_n, 64)

    @property
    def team(self) -> int:
        """The warps that store together. If a cluster shares k, each warp's sums end in a different block."""
        return 1 if self.view.problem.c.by_row or self.cluster.k > 1 else 4

    @property
    def persistent(self) -> bool:
        return self.view.problem.grouped or (self.waves > 1 and self.cluster.k == 1)

    @property
    def z_staged(self) -> bool:
        has_gated_rows = self.view.problem.gated and self.view.swapped
        return (
            self.view.problem.c.itemsize == 2 and self.writes_c and self.z_width >= 16 and not has_gated_rows
        )

    @property
    def buffer_bytes(self) -> int:
        """Shared memory for one box of output for each warp, if they need any."""
        return 4 * self.groups * 32 * self.z_width if self.z_staged and self.persistent else 0

    @property
    def other_bytes(self) -> int:
        """Shared memory for the sums that other blocks send, the epilogue's vectors and the barriers."""
        received = ceil_div(4 * self.groups, self.cluster.k) * (self.cluster.k - 1) * 128 * self.sums
        epilogue = self.view.problem.whole_epilogue
        along_columns = ("m",) if self.view.swapped else ("n", "gn")
        vectors = (
            sum(extra.axes in along_columns for extra in epilogue.extras) if epilogue and self.writes_c else 0
        )
        return received + 4 * self.groups * self.tile.n * vectors + _BARRIER_BYTES

    def shared_bytes(self, buffers: int = 1) -> int:
        stages = max(self.stages * self.stage_bytes, 2 * self.tile.m * self.z_n if self.z_staged else 0)
        return stages + buffers * self.buffer_bytes + self.other_bytes

    @property
    def boxes(self) -> list[tuple[int, int]]:
        """The TMA box of X and of Y, as its width and its lines. The lines are 0 if no box fits."""
        boxes = []
        for side, extent, multicast in (
            (self.view.x, self.tile.m, self.cluster.n),
            (self.view.y, self.tile.n, self.cluster.m),
        ):
            lines, length = (extent, self.tile.k) if side.along_k else (self.tile.k, extent)
            count = multicast * ceil_div(lines, multicast * MAX_BOX_LINES)
            width, box_lines = math.gcd(length, 128 // side.operand.itemsize), lines // count
            fits = lines % (8 * count) == 0
            if side.operand.blocked:
                # A box is whole groups of lines, or lies within one.
                width, group = math.gcd(width, side.storage.piece), side.storage.group
                box_lines = box_lines if box_lines % group == 0 else math.gcd(box_lines, group)
            boxes.append((width, box_lines if fits else 0))
        if self.grain:
            # TMA is slower on many small boxes than on a few lines that are not needed.
            lines = math.gcd(self.tile.n // self.cluster.m, max(self.grain, _GRAINED_BOX_LINES))
            boxes[1] = boxes[1][0], lines
        return boxes

    def input_maps(self, templates_at: int) -> list[TensorMap]:
        """For a list these are one-line templates, from which the device makes each product's maps."""
        maps = []
        for index, (side, box) in enumerate(zip((self.view.x, self.view.y), self.boxes, strict=True)):
            itemsize, of_b = side.operand.itemsize, index != self.view.swapped
            if self.view.problem.scheduler == Scheduler.LISTED:
                maps.append(TensorMap(templates_at, itemsize, (16 // itemsize, 1), (16 // itemsize,), box))
            else:
                is_batch = self.view.problem.scheduler == Scheduler.BATCHED
                maps.append(_map(side, *box, several=is_batch or (of_b and self.view.problem.grouped)))
        # Quantized weights are copied with no map, so the other stands in for theirs.
        return [maps[1]] * 2 if self.view.problem.weights else maps

    @property
    def output_map(self) -> TensorMap | None:
        """None if Z is stored without TMA, as in grouped products, where a box could reach another group."""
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
        sizes = piece, group, ceil_div(storage.lines, group), ceil_div(storage.length, piece), side.matrices
        strides = piece, storage.group_stride, storage.piece_stride, storage.size
        return TensorMap(
            at, itemsize, sizes, strides, (width, min(lines, group), ceil_div(lines, group), 1, 1)
        )
    if several:
        sizes_of_b = storage.length, storage.lines, side.matrices
        return TensorMap(at, itemsize, sizes_of_b, (storage.length, storage.size), (width, lines, 1))
    counted = PARAMETERS.index("count") if side.argument == "a" and side.along_k else None
    return TensorMap(
        at, itemsize, (storage.length, storage.lines), (storage.length,), (width, lines), counted
    )
