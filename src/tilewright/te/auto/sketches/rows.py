"""What the sketches of rows share: the loops along a row, and which way it lies in memory."""

import math
from collections.abc import Sequence

from tilewright.ir import expr as ir
from tilewright.ir.dtypes import ITEM_BYTES
from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.grouping import Node, Rows
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.reads import can_rearrange, contiguous_variables, cost_of, loads_of, long_axes
from tilewright.te.auto.sketches.loops import Loops, position_of
from tilewright.te.auto.sketches.sketch import Sketch
from tilewright.te.auto.trace import Name, Recorder
from tilewright.te.tensor.expr import IterVar


def inner_axes(node: Node) -> list[IterVar]:
    """Those along a row: a reduction's reduce axes, or an elementwise stage's own."""
    return node.op.reduce_axis or [axis for axis in long_axes(node.op) if axis not in node.shared_axes]


def inner_extents(node: Node) -> list[ir.Expr]:
    inner = set(inner_axes(node))
    return [extent for axis, _, extent in node.op.ranges if axis in inner]


class RowSketch(Sketch):
    kind = "rows"

    def __init__(self, group: Rows, problem: Problem, device: DeviceInfo) -> None:
        super().__init__(group, problem, device)
        self.nodes, self.axes = (self.root, *self.members), group.axes
        self.positions = [position_of(axis, self.root.op.axis) for axis in group.axes]
        self.rows = math.prod(self.shape[position] for position in self.positions)
        self.lengths = {
            node: max(math.prod(map(problem.size, inner_extents(node))), 1) for node in self.nodes
        }
        self.length = max(self.lengths.values())
        self.costs = {node: cost_of(node.op) + len(loads_of(node.op)) for node in self.nodes}
        self.is_ordered = not can_rearrange(self.root.op)
        contiguous = contiguous_variables(problem, [node.op for node in self.nodes])
        beside = [
            axis for node in self.nodes for own, axis in node.shared_axes.items() if own.node in contiguous
        ]
        is_along = any(axis.node in contiguous for node in self.nodes for axis in inner_axes(node))
        self.is_across = bool(beside) and not is_along
        """Whether neighbours in memory belong to different rows."""
        self.beside = position_of(beside[0], group.axes) if beside else len(group.axes) - 1
        """Which of `axes` tells such rows apart."""
        own = {buffer for node in self.members for buffer in node.op.buffers}
        self.read = [
            {load.buffer: None for load in loads_of(node.op) if load.buffer not in own} for node in self.nodes
        ]
        """Each node's tensors from outside the group."""
        buffers = {buffer for each in self.read for buffer in each}.union(self.root.op.buffers)
        self.nbytes = sum(problem.count(each) * ITEM_BYTES[each.dtype] for each in buffers)
        self.itemsize = max(
            ITEM_BYTES[each.dtype] for node in self.nodes for each in loads_of(node.op) or buffers
        )

    def stages(self, recorder: Recorder) -> tuple[Loops, dict[Node, Loops]]:
        """The stage that writes the root, and the one that computes each node."""
        found = {node: Loops.of(recorder, node.name, node.op) for node in self.nodes}
        root = found[self.root]
        return root, found | ({self.root: root.cache_write()} if self.root.op.fold else {})

    def row_loops(self, root: Loops) -> tuple[list[Name], list[Name]]:
        """The root's loops over the rows, with that of neighbours in memory last, and those along a row."""
        along = [] if self.root.op.fold else self.loops_along(self.root, root)
        beside = [root.spatial[position] for position in self.positions[self.beside :][:1]]
        return [*(loop for loop in root.spatial if loop not in along + beside), *beside], along

    @staticmethod
    def loops_along(node: Node, loops: Loops) -> list[Name]:
        return loops.reduce or _loops_of(inner_axes(node), node, loops)

    def loop_beside(self, node: Node, loops: Loops) -> Name:
        own = [own for own, axis in node.shared_axes.items() if axis is self.axes[self.beside]]
        return _loops_of(own, node, loops)[0]


def _loops_of(axes: Sequence[IterVar], node: Node, loops: Loops) -> list[Name]:
    return [loops.spatial[position_of(axis, node.op.axis)] for axis in axes]
