"""What a configuration of GPU tiles comes to: the tiles of a block and a thread, and the shared copies.

Along each axis a block has `threads` threads with `elements` elements each. Those lie in runs of neighbours,
and the runs of a block's threads take turns. The reduction goes over its terms `depth` at a time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.integers import ceil_div, round_up
from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.grouping import Tiled
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.reads import cost_of
from tilewright.te.auto.sketches.operands import Nest, Operand, Tile, is_transposed
from tilewright.tuning.space import Config

VECTOR = 4
# The reduce axes within a step have at most so many terms.
_MAX_WINDOW = 64
_MAX_UNROLLED, _MAX_UNROLLED_ON_POCL = 1200, 16


@dataclass(frozen=True)
class Copy:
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


class Tiling:
    def __init__(self, group: Tiled, problem: Problem, device: DeviceInfo) -> None:
        self.nest = nest = Nest(group, problem)
        self.last = nest.spatial[-1]
        self.max_unrolled = _MAX_UNROLLED_ON_POCL if device.emulating_vector_bytes else _MAX_UNROLLED
        """In instructions. PoCL takes seconds to compile a long kernel."""
        self._windows = {
            loop
            for operand in nest.operands
            for each in operand.dimensions
            if len(each.loops) > 1 or each.spread
            for loop in each.loops
        }
        """The loops along which neighbours read some of the same elements."""
        self.cost = cost_of(group.root.op)
        """Of one element, or of one term of its reduction."""
        self.stageable = [each for each in nest.operands if is_transposed(each, self.last)]
        if nest.reductions:
            self.stepped = self._stepped_loop()
            outer, *inner = (cost_of(node.op) for node in nest.reductions)
            self.cost = outer + sum(inner) * math.prod(nest.sizes[nest.nested.start :])
            self.stageable = [e for e in nest.operands if e.is_box and not e.loops.isdisjoint(nest.reduce)]

    def _stepped_loop(self) -> int:
        """The outermost reduce loop within which there are few terms. Splitting it keeps their order."""
        nest, window = self.nest, 1
        for loop in reversed(nest.reduce):
            window *= nest.sizes[loop]
            if window > _MAX_WINDOW or not nest.is_constant[loop]:
                return loop
        return nest.reduce.start

    def tiles(self, config: Config) -> tuple[Tile, Tile, int]:
        """What a block and what a thread computes in one step, and the threads of a block."""
        nest, reduce = self.nest, list[int]()
        if nest.reductions:
            reduce = [1] * (self.stepped - nest.reduce.start)
            reduce += [config["depth"], *nest.sizes[self.stepped + 1 : nest.reduce.stop]]
        elements = {loop: config[f"elements{loop}"] for loop in nest.spatial}
        block = {loop: count * config[f"threads{loop}"] for loop, count in elements.items()}
        threads = math.prod(block.values()) // math.prod(elements.values())
        return nest.tile(block, reduce), nest.tile(elements, reduce), threads

    def run(self, loop: int, config: Config) -> int:
        """How many of a thread's elements along an axis are neighbours."""
        count: int = config[f"elements{loop}"]
        if loop in self._windows and (loop != self.last or self.nest.reductions):
            return count
        if loop == self.last:
            return math.gcd(count, VECTOR, self.nest.sizes[loop] if not self.nest.reductions else 0)
        is_vector = config.get("transposed") or any(loop in e.dimensions[-1].loops for e in self.stageable)
        return math.gcd(count, VECTOR) if is_vector and self.nest.reductions else 1

    def copies(self, config: Config, block: Tile) -> Iterator[Copy]:
        nest = self.nest
        for operand in self.stageable if config.get("staged") else ():
            extents, last, moved = operand.extents(block), operand.dimensions[-1], None
            if config.get("transposed") and last.loops.isdisjoint(nest.spatial):
                own = [
                    loop for loop in nest.spatial if loop in operand.loops and config[f"elements{loop}"] > 1
                ]
                moved = operand.dimension_of(own[-1]) if own else None
            order = operand.order_with_last(moved)
            steps = (step * block[loop] for loop, step in last.strides if block[loop] < nest.sizes[loop])
            vector = math.gcd(max(16 // operand.itemsize, 1), extents[-1], last.size, last.offset, *steps)
            rule = (2 * VECTOR, VECTOR) if nest.reductions else (2, 1)
            has_rows = len(order) > 1 and extents[order[-1]] >= 8 and math.prod(extents) > extents[order[-1]]
            yield Copy(operand, order, extents, vector, rule if has_rows else None)

    def steps(self, block: Tile) -> int:
        return math.prod(ceil_div(self.nest.sizes[loop], block[loop]) for loop in self.nest.reduce)
