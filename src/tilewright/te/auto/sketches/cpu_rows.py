"""Rows on a CPU. A thread takes a row through all stages while it is in the cache.

A reduction along memory keeps `lanes` partial results, which are then folded as a tree. With `strip` above 1
a thread instead takes so many neighbouring rows, and each has a lane.

Only a row's first stage waits for memory. With `prefetch`, its costliest later stage fetches the next row.
With `in_place`, a whole row of a stage, such as a softmax's exponentials, is kept in the output.
"""

import math
from functools import cached_property

from tilewright.core.integers import ceil_div
from tilewright.ir import expr as ir
from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.grouping import Node, Rows
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.reads import forms_of, is_affine, loads_of
from tilewright.te.auto.sketches.cpu import CpuModel
from tilewright.te.auto.sketches.loops import Loops
from tilewright.te.auto.sketches.rows import RowSketch, inner_axes, inner_extents
from tilewright.te.auto.trace import Name, Recorder
from tilewright.tuning.space import Config

_FAN_IN, _LATENCY, _MIN_RUN = 4, 4, 8
# An elementwise stage that prefetches goes along its row in steps of so many elements.
_PREFETCH_STEP = 16
# Factors of the time with `prefetch` or `in_place`: for data that would leave the cache, and for the rest.
_HELPED, _HINDERED = 0.87, 1.03
_SHARED_CACHE_BYTES = 16 << 20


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
            "prefetch": [False, True] if self._fetcher else [False],
            "in_place": [False, True] if self._keeps_row else [False],
        }

    @cached_property
    def _keeps_row(self) -> bool:
        """Whether an elementwise root reads a stage of its own shape and type."""
        [out, *others], read = self.root.op.buffers, {load.buffer for load in loads_of(self.root.op)}
        kept = (buffer for node in self.members for buffer in node.op.buffers if buffer in read)
        is_alike = any((each.shape, each.dtype) == (out.shape, out.dtype) for each in kept)
        return is_alike and not others and not self.root.op.fold and bool(inner_axes(self.root))

    @cached_property
    def _streamed(self) -> dict[Node, list[ir.Buffer]]:
        """Each node's tensors from outside the group that it reads in one place, and each row in its own."""
        found: dict[Node, list[ir.Buffer]] = {node: [] for node in self.nodes}
        for node, read in zip(self.nodes, self.read, strict=True):
            if math.prod(map(self.problem.size, inner_extents(node)[-1:])) >= _PREFETCH_STEP:
                for buffer in read:
                    first, *others = (each for each in loads_of(node.op) if each.buffer is buffer)
                    if not others and _runs_along_row(first, node):
                        found[node].append(buffer)
        return found

    @cached_property
    def _fetcher(self) -> Node | None:
        """The node that can prefetch. The last one is the first to run."""
        later = [node for node in self.nodes[:-1] if self._streamed[node]]
        return max(later, key=self.costs.__getitem__, default=None) if self.rows > 1 else None

    def _seconds(self, config: Config) -> float:
        strip, lanes = config["strip"], config["lanes"]
        if not self._can_run(config):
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
        seconds = self._model.seconds(tasks, cycles, nbytes, config["parallel"])
        if config["prefetch"]:
            seconds *= _HELPED if self.nbytes > _SHARED_CACHE_BYTES else _HINDERED
        if config["in_place"]:
            seconds *= _HELPED if 2 * self.length * self.itemsize > self._model.cache_bytes else _HINDERED
        return seconds

    def _can_run(self, config: Config) -> bool:
        if config["strip"] > 1:
            return config["lanes"] == 1 and not config["prefetch"] and not config["in_place"]
        if not config["prefetch"] or not self._fetcher:
            return True
        if self._fetcher.op.fold:
            return bool(config["lanes"] >= _PREFETCH_STEP)
        # A loop that is split cannot compute in place.
        return not (config["in_place"] and self._fetcher is self.root)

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

        def prefetch(node: Node, loops: Loops, step: Name) -> None:
            for buffer in self._streamed[node]:
                loops.call("prefetch", recorder.tensor(buffer), step, 1, along=task)

        def vectorize(node: Node, loops: Loops, last: Name) -> None:
            if node is fetcher:
                step, last = loops.split(last, _PREFETCH_STEP, ("step", "lane"))
                prefetch(node, loops, step)
            loops.call("vectorize", last)

        fetcher = self._fetcher if config["prefetch"] else None
        if config["in_place"]:
            root.call("pragma", along[0], "in_place")
        if lane:
            root.call("vectorize", lane)
        elif along:
            vectorize(self.root, root, along[-1])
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
                parts = _in_lanes(loops, config["lanes"], self._run(node) == self.lengths[node])
                for part in parts:
                    part.compute_at(root, task)
                if node is fetcher:
                    prefetch(node, parts[0], parts[0].reduce[-1])
            elif not node.op.fold and inner_axes(node):
                vectorize(node, loops, inner[-1])


def _runs_along_row(load: ir.Load, node: Node) -> bool:
    """Whether it moves with the row, and reads neighbouring elements along it."""
    if not is_affine(load) or not any(axis.node in load.variables for axis in node.shared_axes):
        return False
    *others, last = (form.stride(inner_axes(node)[-1].node) for form in forms_of(load))
    return last == 1 and all(each == 0 for each in others)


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
