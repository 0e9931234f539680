"""Tiles on a CPU. A task packs its operands, and then computes one block of registers after another.

Along each axis a task has `blocks` blocks of `elements` elements. The axis `vector` runs across the lanes,
and its `elements` counts vectors.
"""

import math
from collections.abc import Collection, Iterator

from tilewright.core.integers import ceil_div, round_up
from tilewright.ir.dtypes import ITEM_BYTES
from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.grouping import Tiled
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.reads import cost_of
from tilewright.te.auto.sketches.cpu import CpuModel
from tilewright.te.auto.sketches.loops import Loops
from tilewright.te.auto.sketches.operands import Nest, Operand, Reader, Tile, is_transposed, tile_sizes
from tilewright.te.auto.sketches.sketch import Sketch, overlapped
from tilewright.te.auto.trace import Recorder
from tilewright.tuning.space import Config

_LATENCY, _FEW_VECTORS, _MAX_BLOCKS = 4, 5, 256
_MAX_UNROLLED, _MAX_PACKED_BYTES, _L1_BYTES = 200, 64 << 20, 24 << 10


def _moving(nbytes: float, run_bytes: int, is_whole: bool) -> float:
    """The cycles that bytes take to or from memory, where they lie in such runs or in whole rows."""
    return nbytes / 24 * (1 if is_whole else 1 + 512 / run_bytes)


class CpuTiles(Sketch):
    kind = "tiles"

    def __init__(self, group: Tiled, problem: Problem, device: DeviceInfo) -> None:
        super().__init__(group, problem, device)
        self._nest = nest = Nest(group, problem)
        self._model = CpuModel(device)
        computed = [buffer for node in nest.reductions or [self.root] for buffer in node.op.buffers]
        self._lanes = self._model.lanes(max(ITEM_BYTES[each.dtype] for each in computed))
        self._sums = len(computed)
        self.parameters = {"vector": nest.spatial[::-1] if nest.reductions else nest.spatial[-1:]}
        for loop in nest.spatial:
            size, is_constant = nest.sizes[loop], nest.is_constant[loop]
            counts = {*tile_sizes(size, 14, is_constant), *(each for each in (3, 6, 12) if each < size)}
            self.parameters[f"elements{loop}"] = sorted(counts) if nest.reductions else [1]
            whole = {
                ceil_div(size, each * lanes)
                for each in self.parameters[f"elements{loop}"]
                for lanes in (1, self._lanes)
            }
            self.parameters[f"blocks{loop}"] = sorted(
                {
                    *tile_sizes(size, _MAX_BLOCKS, is_constant),
                    *(each for each in whole if each <= _MAX_BLOCKS),
                }
            )
        self.parameters |= {"packed": [False, True], "parallel": [False, True]}
        costs = [cost_of(node.op) for node in nest.reductions or [self.root]]
        self._cost = costs[0] + sum(costs[1:]) * math.prod(nest.sizes[nest.nested.start :])
        read = {each.buffer: problem.count(each.buffer) * each.itemsize for each in nest.operands}
        self._itemsize = sum(ITEM_BYTES[each.dtype] for each in self.root.op.buffers)
        self._bytes = sum(read.values()) + math.prod(self.shape) * self._itemsize

    def starts(self) -> list[Config]:
        return [
            {"vector": loop, "parallel": True}
            for loop in self.parameters["vector"]
            if self._nest.sizes[loop] >= 4
        ]

    def _tiles(self, config: Config) -> tuple[Tile, Tile]:
        """What a task computes, and what a block does in one step."""
        nest, block, task = self._nest, {}, {}
        for loop in nest.spatial:
            block[loop] = config[f"elements{loop}"] * (self._lanes if loop == config["vector"] else 1)
            task[loop] = block[loop] * config[f"blocks{loop}"]
        whole = nest.sizes[nest.reduce.start : nest.reduce.stop]
        return nest.tile(task, whole), nest.tile(block, [1] * len(whole))

    def _packed(self, config: Config, block: Tile) -> Iterator[tuple[Operand, list[int]]]:
        """Each with the order of its dimensions, in which the lanes are neighbours."""
        nest, vector = self._nest, config["vector"]
        for operand in (each for each in nest.operands if each.is_box):
            order = operand.order_with_last(operand.dimension_of(vector))
            if not nest.reductions:
                is_packed = config["packed"] and is_transposed(operand, vector)
            else:
                # A padded stage tests the last index of a tensor that is not padded, and any of unknown size.
                ragged = {loop for loop in nest.spatial if nest.sizes[loop] % block[loop]}
                is_tested = not ragged.isdisjoint(operand.dimensions[-1].loops)
                is_tested |= not all(
                    nest.is_constant[loop] for loop in operand.loops.intersection(nest.spatial)
                )
                is_packed = is_tested or order != sorted(order) or not operand.is_input
                is_packed |= config["packed"] and vector in operand.loops
            if is_packed:
                yield operand, order

    def _is_redundant(self, config: Config, task: Tile, block: Tile) -> bool:
        """Whether another configuration differs only by less waste, or by a switch that does nothing."""
        for loop in self._nest.spatial:
            size = self._nest.sizes[loop]
            if (
                task[loop] - block[loop] >= size
                or block[loop] - block[loop] // config[f"elements{loop}"] >= size
            ):
                return True
        unpacked = self._packed(config | {"packed": False}, block)
        return bool(config["packed"]) and list(unpacked) == list(self._packed(config, block))

    def _seconds(self, config: Config) -> float:
        nest, model, last = self._nest, self._model, self._nest.spatial[-1]
        task, block = self._tiles(config)
        packed = dict(self._packed(config, block))
        reused = [each for each in nest.operands if each in packed or config["vector"] in each.loops]
        resident = sum(each.elements(task) * each.itemsize for each in reused)
        if self._is_redundant(config, task, block) or (packed and resident > _MAX_PACKED_BYTES):
            return math.inf
        is_cached = resident <= model.cache_bytes
        covered = [min(task[loop], round_up(nest.sizes[loop], block[loop])) for loop in nest.spatial]
        blocks = math.prod(covered) / math.prod(block[loop] for loop in nest.spatial)
        cycles = blocks * self._block_cycles(config, task, block, packed, is_cached)
        cycles += _moving(
            math.prod(covered) * self._itemsize, task[last] * self._itemsize, task[last] >= nest.sizes[last]
        )
        for operand in nest.operands:
            count, row = operand.elements(task), operand.dimensions[-1]
            cycles += _moving(
                count * operand.itemsize, row.extent(task) * operand.itemsize, row.extent(task) >= row.size
            )
            if order := packed.get(operand):
                extents = operand.extents(task)
                side = (
                    min(self._lanes, extents[-1], extents[order[-1]])
                    if operand.is_input and order[-2:-1] == [len(order) - 1]
                    else 1
                )
                cycles += count * (0.1 if order == sorted(order) else 0.1 + 2 / side if side >= 4 else 1.2)
        tasks = math.prod(ceil_div(nest.sizes[loop], task[loop]) for loop in nest.spatial)
        cycles *= 1 if is_cached else 1.2 if nest.reductions else 2
        return model.seconds(tasks, cycles, self._bytes, config["parallel"])

    def _block_cycles(
        self, config: Config, task: Tile, block: Tile, packed: Collection[Operand], is_cached: bool
    ) -> float:
        nest, vector = self._nest, config["vector"]
        whole = [*block[: nest.reduce.start], *task[nest.reduce.start :]]
        loads = vectors = streaming = 0.0
        for operand in nest.operands:
            count = float(operand.reads * math.prod(block[loop] for loop in operand.loops))
            last = operand.dimensions[-1].loops
            if vector in operand.loops:
                is_contiguous = (
                    operand in packed or operand.dimension_of(vector) == len(operand.dimensions) - 1
                )
                vectors += math.prod(
                    config[f"elements{loop}"] for loop in nest.spatial if loop in operand.loops
                )
                # A vector that is not aligned takes two lines of the cache.
                is_aligned = operand in packed and (vector not in last or len(last) == 1)
                count *= (1 if is_aligned else 2) / self._lanes if is_contiguous else 4
            loads += count
            if (nbytes := operand.elements(whole) * operand.itemsize) > _L1_BYTES / 4:
                # Rows that lie far apart evict each other, and the prefetcher does not follow them.
                streaming += nbytes / (8 if operand not in packed and last.isdisjoint(nest.reduce) else 32)
        sums = math.prod(config[f"elements{loop}"] for loop in nest.spatial)
        issued = sums * self._cost / 2
        if not nest.reductions:
            return max(issued, loads / 2)
        # The operand that has fewer values in a step stays in registers.
        held = vectors if vectors < _FEW_VECTORS else min(vectors, sums / vectors)
        spare = self._model.registers - sums * self._sums - held - min(self._cost, 4)
        if sums > 1 and spare < 0:
            return math.inf
        step = max(issued, loads / 2, _LATENCY) + 0.2 * loads + (0.5 if spare > 1 else 2)
        leaving = 10 + (3 * sums if vector == nest.spatial[-1] else 1.5 * sums * self._lanes)
        terms = math.prod(task[nest.reduce.start : nest.reduce.stop])
        return overlapped(terms * step, streaming * (1 if is_cached else 3)) + leaving

    def apply(self, recorder: Recorder, config: Config) -> None:
        nest, root, vector = self._nest, Loops.of(recorder, self.root.name, self.root.op), config["vector"]
        readers = {self.root: Reader.of(root, self.root, range(len(root.spatial)))}
        for node in nest.reductions:
            written = root if node is self.root else Loops.of(recorder, node.name, node.op)
            readers[node] = Reader.of(written.cache_write(order := nest.order_of(node, vector)), node, order)
            readers[node].loops.call("pad", readers[node].loops.spatial[-1], self._lanes)
            if node is not self.root:
                written.call("compute_inline")
        task, block = self._tiles(config)
        copies = [
            readers[operand.reader].cache(operand, recorder.tensor(operand.buffer), "local", order)
            for operand, order in self._packed(config, block)
        ]
        if not nest.reductions:
            block = task
        parts = [
            root.tile(axis, "task", block=task[loop] // block[loop], element=block[loop])
            for loop, axis in enumerate(root.spatial)
        ]
        tasks, blocks, elements = map(list, zip(*parts, strict=True))
        # The vectors of a packed operand then serve many blocks in a row.
        blocks.insert(0, blocks.pop(vector))
        root.reorder(*tasks, *blocks, *elements)
        task_loop = root.fuse(tasks, "task")
        root.each("parallel", [task_loop] * config["parallel"])
        last = elements[nest.spatial[-1]]
        root.each("vectorize", [last])
        if not nest.reductions:
            root.call("pragma", next(filter(None, elements)), "partition")
        for copy in copies:
            copy.compute_at(root, task_loop)
            copy.call("pad")
            copy.call("pragma", copy.spatial[0], "partition")
            copy.call("vectorize", copy.spatial[-1])
        site = root, next(filter(None, reversed(blocks)), task_loop)
        sums = math.prod(config[f"elements{loop}"] for loop in nest.spatial)
        for node in nest.reductions:
            loops = readers[node].loops
            loops.compute_at(*site)
            loops.reorder(*loops.reduce, *loops.spatial)
            loops.each("unroll", loops.spatial[:-1])
            vectors, lane = loops.split(loops.spatial[-1], self._lanes, ("vector", "lane"))
            loops.call("unroll", vectors)
            loops.call("vectorize", lane)
            size = sums * cost_of(node.op)
            own = nest.reduce if node is nest.reductions[0] else nest.nested
            for loop, name in reversed([*zip(own, loops.reduce, strict=True)]):
                size *= nest.sizes[loop]
                if size <= _MAX_UNROLLED and nest.is_constant[loop] and node is nest.reductions[-1]:
                    loops.call("unroll", name)
            site = loops, loops.reduce[-1]
