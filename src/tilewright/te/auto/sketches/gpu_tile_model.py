"""The time of GPU tiles, from their instructions, their loads, and the blocks that fit a multiprocessor."""

import math
from typing import NamedTuple

from tilewright.core.integers import ceil_div
from tilewright.ir.dtypes import ITEM_BYTES
from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.grouping import Tiled
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.sketches.gpu import WARP, GpuModel
from tilewright.te.auto.sketches.gpu_tiling import VECTOR, Copy, Tiling
from tilewright.te.auto.sketches.operands import Operand, Tile
from tilewright.te.auto.sketches.sketch import overlapped
from tilewright.tuning.space import Config

_MAX_THREADS, _MAX_REGISTERS, _MAX_FETCHED = 512, 230, 96
# Above so many registers the assembler spills, unless it is told that fewer blocks will do.
_USUAL_REGISTERS = 96
_LOADS_AT_ONCE = 8


class _Step(NamedTuple):
    """What one thread does in one step of the reduction."""

    instructions: float
    memory_cycles: float
    """For which its warp holds the path to shared memory and the L1 cache."""
    waits: float
    """For global memory, one after another."""


class TileModel:
    def __init__(self, tiling: Tiling, group: Tiled, problem: Problem, device: DeviceInfo) -> None:
        self._tiling, self._nest, self._device, self._gpu = tiling, tiling.nest, device, GpuModel(device)
        sums = [buffer for node in tiling.nest.reductions for buffer in node.op.buffers]
        self._words = sum(max(ITEM_BYTES[each.dtype] // 4, 1) for each in sums) or 1
        self._output_bytes = sum(ITEM_BYTES[each.dtype] for each in group.root.op.buffers)
        read = {each.buffer: problem.count(each.buffer) * each.itemsize for each in tiling.nest.operands}
        self._bytes = sum(read.values()) + problem.count(group.root.op.buffers[0]) * self._output_bytes

    def seconds(self, config: Config) -> float:
        tiling, nest, gpu = self._tiling, self._nest, self._gpu
        block, own, threads = tiling.tiles(config)
        copies, steps = list(tiling.copies(config, block)), tiling.steps(block)
        sums, is_double = math.prod(own[: nest.reduce.start]), bool(config.get("double"))
        fetched = sum(ceil_div(each.elements, threads) for each in copies)
        hoisted = sum(
            e.elements(own) for e in nest.operands if nest.reductions and e.loops.isdisjoint(nest.reduce)
        )
        registers = 24 + 1.3 * sums * self._words + hoisted + min(fetched, 48) * (1.5 if is_double else 0.5)
        shared = sum(each.nbytes for each in copies) * (1 + is_double)
        refusals = (
            is_double and (steps == 1 or not copies),
            config.get("transposed") and all(each.order == sorted(each.order) for each in copies),
            shared > self._device.shared_bytes or fetched > _MAX_FETCHED or (copies and threads == 1),
            threads > min(self._device.block_threads, _MAX_THREADS),
            registers > min(_MAX_REGISTERS, gpu.registers / threads),
            sums > 1 and sums * tiling.cost > tiling.max_unrolled * (3 if nest.reductions else 0.2),
        )
        if any(refusals):
            return math.inf

        step = self._step(config, own, threads, copies, steps)
        run, across = tiling.run(tiling.last, config), min(config[f"threads{tiling.last}"], WARP)
        width = math.gcd(run, VECTOR, nest.sizes[tiling.last])
        storing = sums / width * max(width, min(run, 16), WARP / across)
        blocks = math.prod(ceil_div(nest.sizes[loop], block[loop]) for loop in nest.spatial)
        warps, resident = ceil_div(threads, WARP), gpu.resident_blocks(threads, registers, shared, blocks)
        turns = ceil_div(blocks, self._device.units)
        cycles = warps * overlapped(
            (steps * step.instructions + 40 + 3 * sums) / 4, steps * step.memory_cycles + storing
        )
        # Warps and independent sums hide latencies. A barrier stops all of a block's warps.
        stalls = (
            10 / (warps * resident * min(max(sums, 16), 64) ** 0.5) + 0.02 * bool(copies) * warps / resident
        )
        waiting = ceil_div(turns, resident) * gpu.latency * (1 + steps * step.waits)
        row = block[tiling.last] * self._output_bytes
        scattering = 1 if block[tiling.last] >= nest.sizes[tiling.last] else 1 + 32 / row
        traffic = steps * sum(_traffic(each, block) for each in nest.operands)
        traffic += math.prod(block[: nest.reduce.start]) * self._output_bytes * scattering
        seconds = overlapped(
            gpu.seconds(turns * cycles * (1 + stalls) + waiting),
            gpu.cache_seconds(blocks * traffic),
            self._device.rough_seconds(self._bytes * scattering),
        )
        if not nest.reductions:
            # Many elements a thread make partial tiles slow.
            return seconds * (1 + max(sums - 8, 0) / 100)
        return seconds * (1 if config["roomy"] == (registers > _USUAL_REGISTERS) else 1.01)

    def _step(self, config: Config, own: Tile, threads: int, copies: list[Copy], steps: int) -> _Step:
        nest, staged = self._nest, {each.operand: each for each in copies}
        instructions = math.prod(own[: nest.reduce.stop]) * self._tiling.cost + 10.0
        cycles, waited = 0.0, 0.0
        for operand in nest.operands:
            elements = operand.elements(own) / (steps if operand.loops.isdisjoint(nest.reduce) else 1)
            width, each = self._access(operand, staged.get(operand), config, own)
            loads = elements / width
            if operand in staged:
                instructions, cycles = instructions + loads, cycles + loads * each
            else:
                instructions += 1.5 * loads + (0 if operand.is_input else elements)
                cycles, waited = cycles + loads * each * (3 if nest.reductions else 1), waited + loads
        for copy in copies:
            loads = ceil_div(copy.elements, threads * copy.vector)
            stores = loads * (1 if copy.order == sorted(copy.order) else copy.vector)
            instructions += (
                loads * (3 if steps > 1 else 10) * (1 if copy.operand.is_input else 2) + stores + 10
            )
            cycles += loads * max(copy.vector, min(8 / copy.extents[-1], 4)) + 2 * stores * copy.vector**0.5
            waited += 0 if config.get("double") else loads * (1 if copy.operand.is_input else 4)
        return _Step(
            instructions, cycles, waited / _LOADS_AT_ONCE + (0.1 if config.get("double") else bool(copies))
        )

    def _access(self, operand: Operand, copy: Copy | None, config: Config, own: Tile) -> tuple[float, float]:
        """The elements in one load of a thread, and the cycles that a warp's load takes."""
        tiling, last = self._tiling, self._tiling.last
        dimension, across = (
            operand.dimensions[copy.order[-1] if copy else -1],
            min(config[f"threads{last}"], WARP),
        )
        spatial = [loop for loop in self._nest.spatial if loop in dimension.loops]
        neighbours = tiling.run(spatial[-1], config) if spatial else dimension.extent(own)
        width = math.gcd(neighbours, VECTOR, 0 if copy else 1 if dimension.spread else dimension.size)
        if last not in operand.loops:
            return width, max(1, width / 2, 0 if copy else WARP / across / 2)
        if last not in dimension.loops:
            rows_apart = tiling.run(last, config) if self._nest.reductions else 1
            return width, width * rows_apart if copy else across
        stride = neighbours * max(abs(step) for loop, step in dimension.strides if loop == last)
        conflicts = (math.gcd(stride, WARP) if copy else max(stride, WARP / across)) / width
        return width, max(1, max(conflicts, 1) * width * (0.5 if copy and across <= 16 else 1))


def _traffic(operand: Operand, block: Tile) -> float:
    """The bytes that a block reads of it in a step, in whole sectors."""
    row = operand.dimensions[-1]
    scattering = 1 if row.extent(block) >= row.size else 1 + 24 / (row.extent(block) * operand.itemsize)
    return operand.elements(block) * operand.itemsize * scattering
