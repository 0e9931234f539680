"""Rows on a CPU. A thread takes a row through all stages while it is in the cache.

A reduction along memory keeps `lanes` partial results, which are then folded as a tree. With `strip` above 1
a thread instead takes so many neighbouring rows, and each has a lane.
"""

import math

from tilewright.core.integers import ceil_div
from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.grouping import Node, Rows
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.sketches.cpu import CpuModel
from tilewright.te.auto.sketches.loops import Loops
from tilewright.te.auto.sketches.rows import RowSketch, inner_axes, inner_extents
from tilewright.te.auto.trace import Recorder
from tilewright.tuning.space import Config

_FAN_IN, _LATENCY, _MIN_RUN = 4, 4, 8


class CpuRows(RowSketch):
    def __init__(self, group: Rows, problem: Problem, device: DeviceInfo) -> None:
        super().__init__(group, problem, device)
        self._model = CpuModel(device)
        self._lanes = self._model.lanes(self.itemsize)
        self._width = self.shape[self.positions[self.beside]] if self.axes else 1
        strips = {each for each in (1, 16, 64, 256, 1024) if each < self._width}
        strips |= {-(-self._width // (parts * 16)) * 16 for parts in (1, 2, 4) if 1 < self._width <= 2048}
        self.parameters = {
            "strip": sorted({1, *strips}),
            "lanes": [1]
            if self.is_ordered
            else [e for e in (1, 4, 8, 16, 32, 64, 128) if e <= max(map(self._run, self.nodes))],
            "parallel": [False, True],
        }

    def _seconds(self, config: Config) -> float:
        strip, lanes = config["strip"], config["lanes"]
        if strip > 1 and lanes > 1:
            return math.inf
        is_contiguous, cycles = (strip > 1) == self.is_across, 10.0
        for node, cost in self.costs.items():
            together = strip if strip > 1 else lanes if node.op.fold else self.lengths[node]
            run = self.lengths[node] * strip if strip > 1 else self._run(node)
            steps, rest = (
                self.lengths[node] * strip / run * each for each in divmod(run, min(together, run))
            )
            issued = ceil_div(together, self._lanes) * cost / 2 + (0 if is_contiguous else together)
            chain = _LATENCY * min(cost / 2, 4) * bool(node.op.fold)
            cycles += (
                steps * max(issued, chain)
                + rest * cost / 2
                + (lanes > 1) * chain * 3 * math.log(lanes, _FAN_IN)
            )
        tasks = self.rows // self._width * ceil_div(self._width, strip)
        run = (strip if self.is_across else self.length) * self.itemsize
        is_cached = len(self.nodes) == 1 or strip * self.length * self.itemsize < self._model.cache_bytes
        nbytes = self.nbytes * (1 + 256 / run * self.is_across) * (1 if is_cached else 1.5)
        return self._model.seconds(tasks, cycles, nbytes, config["parallel"])

    def _run(self, node: Node) -> int:
        """How much of a row goes into lanes together: its last axis, if that is long enough."""
        last = math.prod(map(self.problem.size, inner_extents(node)[-1:]))
        return last if last >= _MIN_RUN else self.lengths[node]

    def apply(self, recorder: Recorder, config: Config) -> None:
        root, stages = self.stages(recorder)
        outer, along = self.row_loops(root)
        lane = None
        if config["strip"] > 1:
            outer[-1], lane = root.split(outer[-1], config["strip"], ("strip", "lane"))
        root.reorder(*outer, *along, lane)
        task = root.fuse(outer, "row")
        root.each("parallel", [task] * config["parallel"])
        root.each("vectorize", [lane] if lane else along[-1:])
        for node, loops in stages.items():
            if loops is root:
                continue
            loops.compute_at(root, task)
            inner = self.loops_along(node, loops)
            if lane:
                beside = self.loop_beside(node, loops)
                loops.reorder(*(each for each in loops.spatial + loops.reduce if each != beside), beside)
                loops.call("vectorize", beside)
            elif node.op.fold and config["lanes"] > 1:
                for part in _in_lanes(loops, config["lanes"], self._run(node) == self.lengths[node]):
                    part.compute_at(root, task)
            elif not node.op.fold and inner_axes(node):
                loops.call("vectorize", inner[-1])


def _in_lanes(loops: Loops, lanes: int, fuses: bool) -> list[Loops]:
    """The stages of partial results: `lanes` of them, then a quarter as many, and so on."""
    parts: list[Loops] = []
    while not parts or lanes >= _FAN_IN:
        *outer, last = [loops.fuse(loops.reduce, "term")] if fuses else loops.reduce
        lane = loops.split(last, lanes, ("step", "lane"))[1]
        part = loops.rfactor(lane, len(loops.spatial), ["step"] * (len(outer) + 1))
        part.reorder(*part.reduce, part.spatial[-1])
        part.call("vectorize", part.spatial[-1])
        parts.append(part)
        lanes //= _FAN_IN
    return parts
