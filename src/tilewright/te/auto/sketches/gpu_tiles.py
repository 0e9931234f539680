"""Tiles on a GPU. A block stages its operands in shared memory, and each thread keeps its sums in registers.

Along each axis a block has `threads` threads with `elements` elements each. Those lie in runs of neighbours,
and the runs of a block's threads take turns. The reduction goes over its terms `depth` at a time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.integers import ceil_div, round_up
from tilewright.ir.dtypes import ITEM_BYTES
from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.grouping import Tiled
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.reads import cost_of
from tilewright.te.auto.sketches.gpu import WARP, GpuModel
from tilewright.te.auto.sketches.loops import Loops
from tilewright.te.auto.sketches.operands import Nest, Operand, Reader, Tile, is_transposed, tile_sizes
from tilewright.te.auto.sketches.sketch import Sketch, overlapped
from tilewright.te.auto.trace import Name, Recorder
from tilewright.tuning.space import Config

_VECTOR, _LOADS_AT_ONCE = 4, 8
# The reduce axes within a step have at most so many terms.
_MAX_WINDOW = 64
_MAX_UNROLLED, _MAX_REGISTERS, _MAX_FETCHED = 1200, 230, 48


@dataclass(frozen=True)
class _Copy:
    """An operand's tile in shared memory."""

    operand: Operand
    order: list[int]
    extents: list[int]
    vector: int
    """The elements in a load from global memory."""
    pitch_rule: tuple[int, int] | None
    """For `storage_align`, so that threads on different rows meet different banks."""

    @property
    def elements(self) -> int:
        return math.prod(self.extents)

    @property
    def nbytes(self) -> int:
        width = self.extents[self.order[-1]]
        pitch = width + (self.pitch_rule[1] - width) % self.pitch_rule[0] if self.pitch_rule else width
        return round_up(self.elements // width * pitch * self.operand.itemsize, 16)


class GpuTiles(Sketch):
    kind = "tiles"

    def __init__(self, group: Tiled, problem: Problem, device: DeviceInfo) -> None:
        super().__init__(group, problem, device)
        self._nest = nest = Nest(group, problem)
        self._model, self._last = GpuModel(device), nest.spatial[-1]
        self.parameters = {}
        for loop in nest.spatial:
            size, is_constant = nest.sizes[loop], nest.is_constant[loop]
            self.parameters[f"threads{loop}"] = tile_sizes(size, min(256, device.block_threads), is_constant)
            self.parameters[f"elements{loop}"] = tile_sizes(size, 16, is_constant)
        self._windows = {
            loop
            for operand in nest.operands
            for each in operand.dimensions
            if len(each.loops) > 1 or each.spread
            for loop in each.loops
        }
        """The loops along which neighbours read some of the same elements."""
        self._cost = cost_of(self.root.op)
        self._stageable = [each for each in nest.operands if is_transposed(each, self._last)]
        if nest.reductions:
            self._stepped = step = self._stepped_loop()
            outer, *inner = (cost_of(node.op) for node in nest.reductions)
            self._cost = outer + sum(inner) * math.prod(nest.sizes[nest.nested.start :])
            self._stageable = [e for e in nest.operands if e.is_box and not e.loops.isdisjoint(nest.reduce)]
            self.parameters["depth"] = tile_sizes(nest.sizes[step], 128, nest.is_constant[step])
            self.parameters["roomy"] = [False, True] if device.kind == "cuda" else [False]
        if self._stageable:
            self.parameters["staged"] = [False, True]
        if self._stageable and nest.reductions:
            self.parameters |= {"double": [False, True], "transposed": [False, True]}
        self._words = sum(
            max(ITEM_BYTES[b.dtype] // 4, 1) for node in nest.reductions for b in node.op.buffers
        )
        self._output_bytes = sum(ITEM_BYTES[each.dtype] for each in self.root.op.buffers)
        read = {each.buffer: problem.count(each.buffer) * each.itemsize for each in nest.operands}
        self._bytes = sum(read.values()) + math.prod(self.shape) * self._output_bytes

    def _stepped_loop(self) -> int:
        """The outermost reduce loop within which there are few terms. Splitting it keeps their order."""
        nest, window = self._nest, 1
        for loop in reversed(nest.reduce):
            window *= nest.sizes[loop]
            if window > _MAX_WINDOW or not nest.is_constant[loop]:
                return loop
        return nest.reduce.start

    def starts(self) -> list[Config]:
        def up_to(name: str, most: int) -> Config:
            return {name: max(each for each in self.parameters.get(name, [1]) if each <= most)}

        start = up_to(f"threads{self._last}", 16) | up_to(f"elements{self._last}", 4)
        for loop in self._nest.spatial[-2:-1]:
            start |= up_to(f"threads{loop}", 8)
        start |= up_to("depth", 8) if "depth" in self.parameters else {}
        return [start | {name: True for name in ("staged", "double") if name in self.parameters}]

    def _tiles(self, config: Config) -> tuple[Tile, Tile, int]:
        """What a block and what a thread computes in one step, and the threads of a block."""
        nest, reduce = self._nest, list[int]()
        if nest.reductions:
            reduce = [1] * (self._stepped - nest.reduce.start)
            reduce += [config["depth"], *nest.sizes[self._stepped + 1 : nest.reduce.stop]]
        elements = {loop: config[f"elements{loop}"] for loop in nest.spatial}
        block = {loop: count * config[f"threads{loop}"] for loop, count in elements.items()}
        threads = math.prod(block.values()) // math.prod(elements.values())
        return nest.tile(block, reduce), nest.tile(elements, reduce), threads

    def _run(self, loop: int, config: Config) -> int:
        """How many of a thread's elements along an axis are neighbours."""
        count: int = config[f"elements{loop}"]
        if loop in self._windows and (loop != self._last or self._nest.reductions):
            return count
        if loop == self._last:
            return math.gcd(count, _VECTOR, self._nest.sizes[loop] if not self._nest.reductions else 0)
        is_vector = config.get("transposed") or any(loop in e.dimensions[-1].loops for e in self._stageable)
        return math.gcd(count, _VECTOR) if is_vector and self._nest.reductions else 1

    def _copies(self, config: Config, block: Tile) -> Iterator[_Copy]:
        nest = self._nest
        for operand in self._stageable if config.get("staged") else ():
            extents, last, moved = operand.extents(block), operand.dimensions[-1], None
            if config.get("transposed") and last.loops.isdisjoint(nest.spatial):
                own = [
                    loop for loop in nest.spatial if loop in operand.loops and config[f"elements{loop}"] > 1
                ]
                moved = operand.dimension_of(own[-1]) if own else None
            order = operand.order_with_last(moved)
            steps = (step * block[loop] for loop, step in last.strides if block[loop] < nest.sizes[loop])
            vector = math.gcd(max(16 // operand.itemsize, 1), extents[-1], last.size, last.offset, *steps)
            rule = (2 * _VECTOR, _VECTOR) if nest.reductions else (2, 1)
            has_rows = len(order) > 1 and extents[order[-1]] >= 8 and math.prod(extents) > extents[order[-1]]
            yield _Copy(operand, order, extents, vector, rule if has_rows else None)

    def _steps(self, block: Tile) -> int:
        return math.prod(ceil_div(self._nest.sizes[loop], block[loop]) for loop in self._nest.reduce)

    def _seconds(self, config: Config) -> float:
        nest, model = self._nest, self._model
        block, own, threads = self._tiles(config)
        copies, steps = list(self._copies(config, block)), self._steps(block)
        is_double, staged = bool(config.get("double")), {each.operand: each for each in copies}
        sums = math.prod(own[: nest.reduce.start])
        fetched = sum(ceil_div(each.elements, threads) for each in copies)
        registers = (
            24 + 1.3 * sums * (self._words or 1) + min(fetched, _MAX_FETCHED) * (1.5 if is_double else 0.5)
        )
        shared = sum(each.nbytes for each in copies) * (1 + is_double)
        has_no_effect = (is_double and (steps == 1 or not copies)) or (
            config.get("transposed") and all(each.order == sorted(each.order) for each in copies)
        )
        if (
            has_no_effect
            or shared > self.device.shared_bytes
            or threads > min(self.device.block_threads, 512)
        ):
            return math.inf
        if (
            (copies and threads == 1)
            or fetched > 2 * _MAX_FETCHED
            or (sums > 1 and sums * self._cost > (4096 if nest.reductions else 256))
        ):
            return math.inf

        # For each thread and step: its instructions, and the cycles for which it holds the path to memory.
        issued = sums * math.prod(own[nest.reduce.start : nest.reduce.stop]) * self._cost + 10.0
        held, traffic, direct = 0.0, 0.0, 0.0
        run, across = self._run(self._last, config), min(config[f"threads{self._last}"], WARP)
        for operand in nest.operands:
            loads = operand.elements(own)
            if nest.reductions and operand.loops.isdisjoint(nest.reduce):
                registers, loads = registers + loads, ceil_div(loads, steps)
            width, wavefronts = self._access(operand, staged.get(operand), config, own, across)
            if operand not in staged:
                direct += loads / width
                wavefronts *= 3 if nest.reductions else 1
                issued += 0 if operand.is_input else loads
            issued, held = (
                issued + loads / width * (1 if operand in staged else 1.5),
                held + loads / width * wavefronts,
            )
            row = operand.dimensions[-1].extent(block) * operand.itemsize
            is_whole = row >= operand.dimensions[-1].size * operand.itemsize
            traffic += operand.elements(block) * operand.itemsize * (1 if is_whole else 1 + 24 / row)
        for copy in copies:
            vectors = ceil_div(copy.elements, threads * copy.vector)
            stores = vectors * (1 if copy.order == sorted(copy.order) else copy.vector)
            issued += vectors * (3 if steps > 1 else 10) * (1 if copy.operand.is_input else 2) + stores + 10
            held += vectors * max(copy.vector, min(8 / copy.extents[-1], 4)) + 2 * stores * copy.vector**0.5
        if registers > _MAX_REGISTERS or registers * threads > model.registers:
            return math.inf

        width = math.gcd(run, _VECTOR, self.shape[self._last])
        leaving = sums / width * max(width, min(run, 16), WARP / across)
        blocks = math.prod(ceil_div(nest.sizes[loop], block[loop]) for loop in nest.spatial)
        warps, resident = ceil_div(threads, WARP), model.resident_blocks(threads, registers, shared, blocks)
        turns = ceil_div(blocks, self.device.units)
        cycles = overlapped((steps * issued + 40 + 3 * sums) / 4, steps * held + leaving) * warps
        waits = model.latency * (1 + steps * ((0.1 if is_double else bool(copies)) + direct / _LOADS_AT_ONCE))
        busy = turns * cycles * (1 + 2.5 / (warps * resident))
        row = block[self._last] * self._output_bytes
        written = math.prod(block[: nest.reduce.start]) * self._output_bytes * (1 + 32 / row)
        # Many elements a thread make an elementwise kernel's partial tiles slow, and use up its registers.
        return (1 + (0 if nest.reductions else max(sums - 8, 0) / 100)) * overlapped(
            model.seconds(busy + ceil_div(turns, resident) * waits),
            model.cache_seconds(blocks * (steps * traffic + written)),
            self.device.rough_seconds(self._bytes),
        )

    def _access(
        self, operand: Operand, copy: _Copy | None, config: Config, own: Tile, across: int
    ) -> tuple[float, float]:
        """The elements in one load of a thread, and the cycles that a warp's load takes."""
        dimension = operand.dimensions[copy.order[-1] if copy else -1]
        spatial = [loop for loop in self._nest.spatial if loop in dimension.loops]
        neighbours = self._run(spatial[-1], config) if spatial else dimension.extent(own)
        width = math.gcd(neighbours, _VECTOR, 0 if copy else dimension.size if not dimension.spread else 1)
        if self._last not in operand.loops:
            return width, max(1, width / 2) if copy else max(1, width / 2, WARP / across / 2)
        if self._last not in dimension.loops:
            return width, width * (
                self._run(self._last, config) if self._nest.reductions else 1
            ) if copy else across
        stride = neighbours * max(abs(step) for loop, step in dimension.strides if loop == self._last)
        conflicts = math.gcd(stride, WARP) / width if copy else max(stride / width, WARP / across / width)
        return width, max(1, max(conflicts, 1) * width * (0.5 if copy and across <= 16 else 1))

    def apply(self, recorder: Recorder, config: Config) -> None:
        nest, root = self._nest, Loops.of(recorder, self.root.name, self.root.op)
        readers = {self.root: Reader.of(root, self.root, range(len(root.spatial)))}
        for node in nest.reductions:
            written = root if node is self.root else Loops.of(recorder, node.name, node.op)
            readers[node] = Reader.of(written.cache_write(order := nest.order_of(node)), node, order)
            readers[node].loops.call("pad")
            if node is not self.root:
                written.call("compute_inline")
        block, own, threads = self._tiles(config)
        copies = [
            (
                each,
                readers[each.operand.reader].cache(
                    each.operand, recorder.tensor(each.operand.buffer), "shared", each.order
                ),
            )
            for each in self._copies(config, block)
        ]
        block_loop, thread_loop = self._tile_root(root, config, bool(copies))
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

    def _tile_root(self, root: Loops, config: Config, has_copies: bool) -> tuple[Name, Name]:
        """Returns the loops over the blocks and over the threads."""
        parts = []
        for loop, axis in enumerate(root.spatial):
            run = self._run(loop, config) if loop in self._nest.spatial else 1
            strips, threads = config.get(f"elements{loop}", 1) // run, config.get(f"threads{loop}", 1)
            parts.append(root.tile(axis, "block", strip=strips, thread=threads, run=run))
        blocks, strips, threads, runs = zip(*parts, strict=True)
        has_sums = bool(self._nest.reductions)
        root.reorder(*blocks, *((*strips, *threads) if has_sums else (*threads, *strips)), *runs)
        root.bind(block := root.fuse(blocks, "block"), "blockIdx.x")
        root.bind(thread := root.fuse(threads, "thread") if any(threads) else None, "threadIdx.x")
        for strip in strips if has_sums else ():
            root.bind(strip, "vthread")
        unrolled = [*(() if has_sums else strips), *(run for run in runs if run != runs[self._last])]
        root.each("unroll", unrolled)
        root.each("vectorize", [runs[self._last]])
        if not has_sums and (first := next(filter(None, unrolled), None)):
            root.call("pragma", first, "partition")
        return block, thread or next(filter(None, strips[::-1] if has_sums else ()), block)

    def _order_reduction(self, outer: Loops, inner: list[Loops], own: Tile) -> Name:
        """Returns the loop over the steps."""
        nest, position = self._nest, self._stepped - self._nest.reduce.start
        depth, window = own[self._stepped], outer.reduce[position + 1 :]
        each = math.prod(own[: nest.reduce.stop]) // depth * self._cost
        unrolled = max(
            (n for n in range(1, depth + 1) if depth % n == 0 and n * each <= _MAX_UNROLLED), default=1
        )
        step, rolled, term = outer.tile(outer.reduce[position], "step", part=depth // unrolled, term=unrolled)
        terms = [loop for loop in (rolled, term, *window) if loop]
        outer.reorder(*outer.reduce[:position], step, *terms, *outer.spatial)
        step = outer.fuse([*outer.reduce[:position], step], "step")
        outer.each("unroll", [term, *(window if each <= 2 * _MAX_UNROLLED else window[-1:]), *outer.spatial])
        if terms and (nest.sizes[self._stepped] % depth or not nest.is_constant[self._stepped]):
            outer.call("pragma", terms[0], "partition")
        for nested in inner:
            nested.compute_at(outer, terms[-1] if terms else step)
            nested.reorder(*nested.reduce, *nested.spatial)
            nested.each("unroll", nested.reduce + nested.spatial)
        return step


def _fetch(loops: Loops, copy: _Copy, threads: int) -> None:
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
