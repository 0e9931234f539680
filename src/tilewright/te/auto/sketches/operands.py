"""The tensors that a tiled group reads, and the part of each that a tile needs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir import expr as ir
from tilewright.ir.dtypes import ITEM_BYTES
from tilewright.te.auto.grouping import Node, Tiled
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.reads import bytes_read, forms_of, is_affine, keeps_layout, loads_of, long_axes
from tilewright.te.auto.sketches.loops import Loops, position_of
from tilewright.te.auto.trace import Name
from tilewright.te.schedule.rewrites import indexing_axes
from tilewright.te.tensor.expr import IterVar
from tilewright.te.tensor.operations import PlaceholderOp, Storage

Tile = Sequence[int]
"""An extent for each loop of a group: the root's axes, and then the reduce axes, outermost first."""
_SMALL_BYTES = 32 << 10


@dataclass(frozen=True)
class Dimension:
    strides: tuple[tuple[int, int], ...]
    """The loops that move its index, each with its step."""
    offset: int
    spread: int
    """From the least constant that a read adds, which is `offset`, to the greatest."""
    size: int

    @cached_property
    def loops(self) -> frozenset[int]:
        return frozenset(loop for loop, _ in self.strides)

    def extent(self, tile: Tile) -> int:
        extent = 1 + self.spread
        for loop, step in self.strides:
            extent += abs(step) * (tile[loop] - 1)
        return extent


@dataclass(frozen=True, eq=False)
class Operand:
    """Reads of one tensor, by one stage, whose indices have the same axes."""

    reader: Node
    buffer: Storage
    indexed_by: tuple[IterVar, ...] | None
    """Those axes, if the stage has other reads of the tensor too."""
    dimensions: tuple[Dimension, ...]
    reads: int
    is_box: bool
    """Whether they differ only by constants, and have indices that are sums of multiples of axes."""

    @cached_property
    def loops(self) -> frozenset[int]:
        return frozenset(loop for each in self.dimensions for loop in each.loops)

    @property
    def itemsize(self) -> int:
        return ITEM_BYTES[self.buffer.dtype]

    @property
    def is_input(self) -> bool:
        return isinstance(self.buffer.tensor.op, PlaceholderOp)

    def extents(self, tile: Tile) -> list[int]:
        return [each.extent(tile) for each in self.dimensions]

    def elements(self, tile: Tile) -> int:
        """Those that the tile reads."""
        reads = self.reads * math.prod(tile[loop] for loop in self.loops)
        return min(math.prod(self.extents(tile)), reads) if self.is_box else reads

    def dimension_of(self, loop: int) -> int | None:
        """The only dimension that the loop moves, if that is by one element at a time."""
        moved = [i for i, each in enumerate(self.dimensions) if loop in each.loops]
        return moved[0] if len(moved) == 1 and (loop, 1) in self.dimensions[moved[0]].strides else None

    def order_with_last(self, dimension: int | None) -> list[int]:
        order = list(range(len(self.dimensions)))
        return order if dimension is None else [*(each for each in order if each != dimension), dimension]


class Nest:
    """A tiled group's loops, numbered as in a `Tile`, and its operands."""

    def __init__(self, group: Tiled, problem: Problem) -> None:
        self.reductions, root = group.reductions, group.root.op
        ranges = root.ranges[: len(root.axis)]
        ranges += [each for node in self.reductions for each in node.op.ranges[len(node.op.axis) :]]
        self.axes = [axis for axis, _, _ in ranges]
        self.sizes = [max(problem.size(extent), 1) for _, _, extent in ranges]
        self.is_constant = [ir.constant(extent) is not None for _, _, extent in ranges]
        self.spatial = [position_of(axis, self.axes) for axis in long_axes(root)]
        """The root's axes that are worth tiling."""
        outer = len(self.reductions[0].op.reduce_axis) if self.reductions else 0
        self.reduce = range(len(root.axis), len(root.axis) + outer)
        self.nested = range(self.reduce.stop, len(self.axes))
        inner = {buffer for node in group.members for buffer in node.op.buffers}
        self.operands = [
            operand
            for node in self.reductions or [group.root]
            for operand in self._operands(node, problem)
            if operand.buffer not in inner and operand.loops
        ]

    def _operands(self, node: Node, problem: Problem) -> Iterator[Operand]:
        loop_of = {own.node: position_of(axis, self.axes) for own, axis in node.shared_axes.items()}
        alike: dict[tuple[ir.Buffer, tuple[int, ...]], list[ir.Load]] = {}
        for load in loads_of(node.op):
            alike.setdefault((load.buffer, tuple(map(id, indexing_axes(node.op, load)))), []).append(load)
        for (buffer, _), loads in alike.items():
            assert isinstance(buffer, Storage)
            is_box, dimensions = all(map(is_affine, loads)), []
            for size, *forms in zip(problem.shape(buffer), *map(forms_of, loads), strict=True):
                is_box &= all(form.terms == forms[0].terms for form in forms)
                moving = sorted((loop_of[var], var) for var in forms[0].expr.variables if var in loop_of)
                strides = tuple((loop, forms[0].stride(var) or 0) for loop, var in moving)
                offsets = [form.offset for form in forms]
                dimensions.append(Dimension(strides, min(offsets), max(offsets) - min(offsets), size))
            is_alone = sum(other is buffer for other, _ in alike) == 1
            axes = None if is_alone else indexing_axes(node.op, loads[0])
            yield Operand(node, buffer, axes, tuple(dimensions), len(loads), is_box)

    def tile(self, spatial: Mapping[int, int], reduce: Sequence[int]) -> list[int]:
        """With the whole of any nested reduction."""
        outer = [spatial.get(loop, 1) for loop in range(self.reduce.start)]
        return [*outer, *reduce, *self.sizes[self.nested.start :]]

    def order_of(self, node: Node, last: int | None = None) -> list[int]:
        """A reduction's spatial axes in the order of the group's loops, but for one that goes last."""

        def rank(position: int) -> tuple[bool, int]:
            axis = node.shared_axes.get(node.op.axis[position])
            loop = -1 if axis is None else position_of(axis, self.axes)
            return loop == last, loop

        return sorted(range(len(node.op.axis)), key=rank)


@dataclass(frozen=True)
class Reader:
    """A stage that reads operands, and its loop for each axis of its node."""

    loops: Loops
    names: Mapping[IterVar, Name]

    @classmethod
    def of(cls, loops: Loops, node: Node, order: Sequence[int]) -> "Reader":
        axes = [*(node.op.axis[position] for position in order), *node.op.reduce_axis]
        return cls(loops, dict(zip(axes, loops.spatial + loops.reduce, strict=True)))

    def cache(self, operand: Operand, tensor: Name, scope: str, order: Sequence[int]) -> Loops:
        axes = tuple(self.names[axis] for axis in operand.indexed_by or ()) or None
        permutation = None if list(order) == sorted(order) else tuple(order)
        return self.loops.cache_read(tensor, len(order), scope, order=permutation, indexed_by=axes)


def is_transposed(operand: Operand, last: int) -> bool:
    """Whether neighbours along the root's last loop are far apart in it, and those along another are not."""
    own = next((each.loops for each in reversed(operand.dimensions) if each.size > 1), frozenset[int]())
    return operand.is_box and last in operand.loops and bool(own) and last not in own


def is_streamed(group: Tiled, problem: Problem) -> bool:
    """Whether it is elementwise, and has neither a transposed operand nor reads that neighbours share."""
    nest = Nest(group, problem)
    # Finding an element's indices from its position would take divisions by the sizes.
    if nest.reductions or not (all(nest.is_constant[1:]) or keeps_layout(group.root.op)):
        return False
    large = {load.buffer for load in loads_of(group.root.op) if bytes_read(problem, load) > _SMALL_BYTES}
    return not any(
        each.buffer in large and (is_transposed(each, nest.spatial[-1]) or (each.is_box and each.reads > 2))
        for each in nest.operands
    )


def tile_sizes(extent: int, most: int, is_constant: bool) -> list[int]:
    """Powers of two, and for a known extent its divisors and what leaves little over."""
    sizes = {1 << power for power in range(most.bit_length()) if 1 << power < 2 * extent}
    if is_constant:
        sizes |= {
            size
            for size in range(1, min(most, extent) + 1)
            if extent % size == 0 and (size <= 16 or size % 2 == 0 or size == extent)
        }
    return sorted(size for size in sizes if size <= extent or extent not in sizes)
