"""Tiles on a GPU. A block stages its operands in shared memory, and each thread keeps its sums in registers.

`gpu_tiling` explains the sizes. `staged` copies the operands, `double` does so a step ahead, and `transposed`
makes a thread's elements neighbours in the copy. `roomy` lets the compiler use all registers.
"""

import math

from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.grouping import Tiled
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.sketches.gpu_tile_model import TileModel
from tilewright.te.auto.sketches.gpu_tiling import Copy, Tiling
from tilewright.te.auto.sketches.loops import Loops
from tilewright.te.auto.sketches.operands import Reader, Tile, tile_sizes
from tilewright.te.auto.sketches.sketch import Sketch
from tilewright.te.auto.trace import Name, Recorder
from tilewright.tuning.space import Config


class GpuTiles(Sketch):
    kind = "tiles"

    def __init__(self, group: Tiled, problem: Problem, device: DeviceInfo) -> None:
        super().__init__(group, problem, device)
        self._tiling = tiling = Tiling(group, problem, device)
        self._nest, self._model = tiling.nest, TileModel(tiling, group, problem, device)
        self.parameters = {}
        for loop in self._nest.spatial:
            self.parameters[f"threads{loop}"] = self._sizes(loop, min(256, device.block_threads))
            self.parameters[f"elements{loop}"] = self._sizes(loop, 16)
        if self._nest.reductions:
            self.parameters["depth"] = self._sizes(tiling.stepped, 128)
            self.parameters["roomy"] = [False, True] if device.kind == "cuda" else [False]
        switches = ("staged", "double", "transposed") if self._nest.reductions else ("staged",)
        self.parameters |= {name: [False, True] for name in switches if tiling.stageable}

    def _sizes(self, loop: int, most: int) -> list[int]:
        return tile_sizes(self._nest.sizes[loop], most, self._nest.is_constant[loop])

    def _seconds(self, config: Config) -> float:
        return self._model.seconds(config)

    def starts(self) -> list[Config]:
        def up_to(name: str, most: int) -> Config:
            return {name: max(each for each in self.parameters.get(name, [1]) if each <= most)}

        start = up_to(f"threads{self._tiling.last}", 16) | up_to(f"elements{self._tiling.last}", 4)
        for loop in self._nest.spatial[-2:-1]:
            start |= up_to(f"threads{loop}", 8)
        start |= up_to("depth", 8) if "depth" in self.parameters else {}
        return [start | {name: True for name in ("staged", "double") if name in self.parameters}]

    def apply(self, recorder: Recorder, config: Config) -> None:
        nest, root = self._nest, Loops.of(recorder, self.root.name, self.root.op)
        readers = {self.root: Reader.of(root, self.root, range(len(root.spatial)))}
        for node in nest.reductions:
            written = root if node is self.root else Loops.of(recorder, node.name, node.op)
            readers[node] = Reader.of(written.cache_write(order := nest.order_of(node)), node, order)
            readers[node].loops.call("pad")
            if node is not self.root:
                written.call("compute_inline")
        block, own, threads = self._tiling.tiles(config)
        copies = [
            (
                each,
                readers[each.operand.reader].cache(
                    each.operand, recorder.tensor(each.operand.buffer), "shared", each.order
                ),
            )
            for each in self._tiling.copies(config, block)
        ]
        block_loop, thread_loop = self._tile_root(root, config)
        site = root, block_loop
        if nest.reductions:
            outer, *inner = (readers[node].loops for node in nest.reductions)
            outer.compute_at(root, thread_loop)
            if config["roomy"]:
                root.call("pragma", thread_loop, "min_blocks", 1)
            site = outer, self._order_reduction(outer, inner, own)
        for copy, loops in copies:
            loops.compute_at(*site)
            _fetch(loops, copy, threads)
            if config.get("double"):
                loops.call("double_buffer")

    def _tile_root(self, root: Loops, config: Config) -> tuple[Name, Name]:
        """Returns the loops over the blocks and over the threads."""
        parts = []
        for loop, axis in enumerate(root.spatial):
            run = self._tiling.run(loop, config) if loop in self._nest.spatial else 1
            strips, threads = config.get(f"elements{loop}", 1) // run, config.get(f"threads{loop}", 1)
            parts.append(root.tile(axis, "block", strip=strips, thread=threads, run=run))
        blocks, strips, threads, runs = zip(*parts, strict=True)
        has_sums = bool(self._nest.reductions)
        root.reorder(*blocks, *((*strips, *threads) if has_sums else (*threads, *strips)), *runs)
        root.bind(block := root.fuse(blocks, "block"), "blockIdx.x")
        root.bind(thread := root.fuse(threads, "thread") if any(threads) else None, "threadIdx.x")
        for strip in strips if has_sums else ():
            root.bind(strip, "vthread")
        unrolled = [*(() if has_sums else strips), *(run for run in runs if run != runs[self._tiling.last])]
        root.each("unroll", unrolled)
        root.each("vectorize", [runs[self._tiling.last]])
        if not has_sums and (first := next(filter(None, unrolled), None)):
            root.call("pragma", first, "partition")
        return block, thread or next(filter(None, strips[::-1] if has_sums else ()), block)

    def _order_reduction(self, outer: Loops, inner: list[Loops], own: Tile) -> Name:
        """Returns the loop over the steps."""
        nest, position = self._nest, self._tiling.stepped - self._nest.reduce.start
        depth, window = own[self._tiling.stepped], outer.reduce[position + 1 :]
        each = math.prod(own[: nest.reduce.stop]) // depth * self._tiling.cost
        unrolled = max(
            (n for n in range(1, depth + 1) if depth % n == 0 and n * each <= self._tiling.max_unrolled),
            default=1,
        )
        step, rolled, term = outer.tile(outer.reduce[position], "step", part=depth // unrolled, term=unrolled)
        terms = [loop for loop in (rolled, term, *window) if loop]
        outer.reorder(*outer.reduce[:position], step, *terms, *outer.spatial)
        step = outer.fuse([*outer.reduce[:position], step], "step")
        outer.each(
            "unroll",
            [term, *(window if each <= 2 * self._tiling.max_unrolled else window[-1:]), *outer.spatial],
        )
        if terms and (nest.sizes[self._tiling.stepped] % depth or not nest.is_constant[self._tiling.stepped]):
            outer.call("pragma", terms[0], "partition")
        for nested in inner:
            nested.compute_at(outer, terms[-1] if terms else step)
            nested.reorder(*nested.reduce, *nested.spatial)
            nested.each("unroll", nested.reduce + nested.spatial)
        return step


def _fetch(loops: Loops, copy: Copy, threads: int) -> None:
    """Neighbouring threads fetch neighbouring vectors of global memory."""
    loops.call("pad")
    if copy.pitch_rule:
        loops.call("storage_align", loops.spatial[-2], *copy.pitch_rule)
    *rows, last = (loops.spatial[copy.order.index(position)] for position in range(len(copy.order)))
    if copy.order != sorted(copy.order):
        loops.reorder(*rows, last)
    vectors, lane = loops.tile(last, "vector", lane=copy.vector)
    turn, thread = loops.split(loops.fuse([*rows, vectors], "vector"), threads, ("turn", "thread"))
    loops.bind(thread, "threadIdx.x")
    loops.call("unroll", turn)
    loops.each("vectorize", [lane])
