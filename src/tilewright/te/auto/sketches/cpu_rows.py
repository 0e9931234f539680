"""Rows on a CPU. A thread takes a row through all stages while it is in the cache.

A reduction along memory keeps `lanes` partial results, which are then folded as a tree. With `strip` above 1
a thread instead takes so many neighbouring rows, and each has a lane.
"""

import math

from tilewright.core.integers import ceil_div
from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.grouping import Rows
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.sketches.cpu import CpuModel
from tilewright.te.auto.sketches.loops import Loops
from tilewright.te.auto.sketches.rows import RowSketch, inner_axes
from tilewright.te.auto.trace import Name, Recorder
from tilewright.tuning.space import Config

_FAN_IN, _LATENCY = 4, 4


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
            "lanes": [1] if self.is_ordered else [e for e in (1, 4, 16, 32, 64, 128) if e <= self.length],
            "parallel": [False, True],
        }

    def _seconds(self, config: Config) -> float:
        strip, lanes = config["strip"], config["lanes"]
        if strip > 1 and lanes > 1:
            return math.inf
        is_contiguous, cycles = (strip > 1) == self.is_across, 10.0
        for node, cost in self.costs.items():
            together = strip if strip > 1 else lanes if node.op.fold else self.lengths[node]
            steps, rest = divmod(self.lengths[node] * strip, together)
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
                for part in _in_lanes(loops, config["lanes"]):
                    part.compute_at(root, task)
            elif not node.op.fold and inner_axes(node):
                loops.call("vectorize", inner[-1])


def _in_lanes(loops: Loops, lanes: int) -> list[Loops]:
    """The stages of partial results: `lanes` of them, then a quarter as many, and so on."""
    parts: list[Loops] = []
    while not parts or lanes >= _FAN_IN:
        terms: Name = loops.fuse(loops.reduce, "term")
        part = loops.rfactor(loops.split(terms, lanes, ("step", "lane"))[1], len(loops.spatial), ["step"])
        part.reorder(part.reduce[0], part.spatial[-1])
        part.call("vectorize", part.spatial[-1])
        parts.append(part)
        lanes //= _FAN_IN
    return parts
