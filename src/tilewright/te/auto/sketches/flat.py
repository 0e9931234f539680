"""Elements in the order of memory, each computed by one thread or one lane. It suits any stage."""

import math

from tilewright.core.integers import ceil_div
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import ITEM_BYTES
from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.grouping import Group
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.reads import cost_of, keeps_layout, loads_of, long_axes
from tilewright.te.auto.sketches.loops import Loops, position_of
from tilewright.te.auto.sketches.sketch import Sketch
from tilewright.te.auto.trace import Recorder
from tilewright.tuning.space import Config

# In additions: less work does not repay waking other threads.
MIN_PARALLEL_WORK = 100_000
_CHUNK = 1024


class GpuFlat(Sketch):
    kind = "flat"

    def __init__(self, group: Group, problem: Problem, device: DeviceInfo) -> None:
        super().__init__(group, problem, device)
        op = self.root.op
        widest = max(
            ITEM_BYTES[each.dtype] for each in (*op.buffers, *(load.buffer for load in loads_of(op)))
        )
        is_whole = keeps_layout(op) and not op.fold
        self.parameters = {
            "threads": [each for each in (1, 32, 64, 128, 256, 512) if each <= device.block_threads],
            "vector": [
                each
                for each in (1, 2, 4, 8, 16)
                if each == 1
                or (
                    each * widest <= 16
                    and not op.fold
                    and (is_whole or not math.prod(self.shape[-1:]) % each)
                )
            ],
            "steps": [1] if op.fold else [1, 2, 4],
        }

    def _seconds(self, config: Config) -> float:
        count, threads = math.prod(self.shape), config["threads"]
        each = config["vector"] * config["steps"]
        blocks = ceil_div(count, threads * each)
        penalty: float = 1 + 0.5 / each + 0.05 * (config["steps"] - 1) + 8 / threads + threads / 8192
        return self.device.rough_seconds(8 * count) * (penalty + max(0, 1 - blocks / self.device.units))

    def apply(self, recorder: Recorder, config: Config) -> None:
        root = Loops.of(recorder, self.root.name, self.root.op)
        sizes = {"step": config["steps"], "thread": config["threads"], "lane": config["vector"]}
        block, step, thread, lane = root.tile(root.fuse(root.spatial, "element"), "block", **sizes)
        root.reorder(block, thread, step, lane)
        root.bind(block, "blockIdx.x")
        root.bind(thread, "threadIdx.x")
        root.each("vectorize", [lane])
        if step:
            root.call("unroll", step)
            root.call("pragma", step, "partition")


class CpuFlat(Sketch):
    kind = "flat"

    def __init__(self, group: Group, problem: Problem, device: DeviceInfo) -> None:
        super().__init__(group, problem, device)
        self.parameters = {"parallel": [False, True]}
        op = self.root.op
        self._work = problem.iterations(op) * (cost_of(op) + len(loads_of(op)))

    def _seconds(self, config: Config) -> float:
        work = self._work / self.device.units + MIN_PARALLEL_WORK if config["parallel"] else self._work
        return 1e-7 + 5e-11 * work

    def apply(self, recorder: Recorder, config: Config) -> None:
        op, root = self.root.op, Loops.of(recorder, self.root.name, self.root.op)
        outer, lanes = list(root.spatial), None
        ranges = {var for _, start, extent in op.ranges for var in start.variables | extent.variables}
        last = next(reversed(long_axes(op)), None)
        if last is not None and not op.fold and keeps_layout(op):
            *outer, lanes = root.split(root.fuse(outer, "element"), _CHUNK // 8, ("chunk", "lane"))
        elif last is not None and last.node not in ranges:
            lanes, size = outer.pop(position := position_of(last, op.axis)), op.buffers[0].shape[position]
            if (ir.constant(size) or math.inf) > _CHUNK:
                chunk, lanes = root.split(lanes, _CHUNK // 16, ("chunk", "lane"))
                outer.append(chunk)
            root.reorder(*outer, *root.reduce, lanes)
        root.each("vectorize", [lanes])
        if config["parallel"] and outer:
            root.call("parallel", root.fuse(outer, "task"))
