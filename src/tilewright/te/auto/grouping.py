"""Divides the stages that are not inlined into groups, each of which is one kernel or one loop nest."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.ir import expr as ir
from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.inlining import MIN_REUSE, Inlined
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.reads import can_rearrange, is_regular, loads_of, long_axes, plain_axes, reuse_of
from tilewright.te.auto.trace import Name
from tilewright.te.lowering.graph import graph_of
from tilewright.te.lowering.padding import can_be_padded
from tilewright.te.schedule.schedule import Schedule
from tilewright.te.tensor.expr import IterVar
from tilewright.te.tensor.operations import ComputeOp

MIN_TILED_OUTPUTS = 64
# A reduction of so few terms is computed again wherever the reduction that reads it needs it.
_MAX_NESTED_TERMS = 64
# One block or one thread goes over a whole row. So a long one is fused only if the rows can fill the device.
_SHORT_ROW = 16 << 10
# The time to lower a group grows with the square of its stages.
_MAX_STAGES = 24


@dataclass(frozen=True, eq=False)
class Node:
    """A stage, with whatever is inlined into it."""

    name: Name
    op: ComputeOp
    shared_axes: Mapping[IterVar, IterVar] = field(default_factory=dict)
    """For those of its axes that run in step with a loop of the group, the axis of that loop."""


@dataclass(frozen=True, eq=False)
class Group:
    """The root is written to memory. The members, consumers first, are computed within its loops."""

    root: Node
    members: tuple[Node, ...] = ()


class Flat(Group):
    """A root alone, of which nothing is known."""


class Tiled(Group):
    """An elementwise root, or a reduction that uses its operands many times.

    That reduction is the root, or else the first member. A last member may be a short reduction inside it.
    """

    @property
    def reductions(self) -> list[Node]:
        return [node for node in (self.root, *self.members) if node.op.fold]


@dataclass(frozen=True, eq=False)
class Rows(Group):
    """Reductions that read each element about once, and what is computed from their results, row by row."""

    axes: tuple[IterVar, ...] = ()
    """The root's axes that tell the rows apart."""


def has_reuse(problem: Problem, op: ComputeOp) -> bool:
    """Whether it is a reduction that is worth computing in tiles."""
    is_large = problem.count(op.buffers[0]) >= MIN_TILED_OUTPUTS
    return (
        bool(op.fold and op.fold.axes)
        and is_large
        and reuse_of(problem, op) >= MIN_REUSE
        and can_be_padded(op)
    )


class Grouper:
    def __init__(
        self,
        problem: Problem,
        schedule: Schedule,
        inlined: Inlined,
        names: Mapping[ir.Buffer, Name],
        device: DeviceInfo,
    ) -> None:
        self._problem, self._device, self._names = problem, device, names
        self._waiting = list(inlined.ops.values())
        self._readers: dict[ir.Buffer, list[ComputeOp]] = {}
        for op in *self._waiting, *inlined.operands.values():
            for buffer in {load.buffer for load in loads_of(op)}:
                self._readers.setdefault(buffer, []).append(op)
        graph = graph_of(schedule)
        self._in_scans = {*graph.aliases, *(b for stage in graph.recurrent for b in stage.op.buffers)}
        self._stored = self._in_scans | {tensor.buffer for tensor in problem.outputs}

    def groups(self) -> Iterator[Group]:
        while self._waiting:
            group = self._group_of(self._waiting.pop(0))
            for member in group.members:
                self._waiting.remove(member.op)
            yield group

    def _node(self, op: ComputeOp, shared_axes: Mapping[IterVar, IterVar]) -> Node:
        return Node(self._names[op.buffers[0]], op, shared_axes)

    def _group_of(self, op: ComputeOp) -> Group:
        root = self._node(op, {axis: axis for axis in op.axis + op.reduce_axis})
        if op.buffers[0] in self._in_scans or (op.fold and not op.fold.axes):
            return Flat(root)
        if not is_regular(op):
            # A GPU's threads can share a range that varies, as a sparse row's does.
            is_shared = self._device.kind != "cpu" and len(op.reduce_axis) == 1
            return Rows(root, (), tuple(long_axes(op))) if is_shared else Flat(root)
        if op.fold:
            return self._tiled(root, [], root) or self._rows(op, long_axes(op))
        for producer in (each for each in self._candidates([op]) if each.fold):
            node = self._in_step(producer, root, long_axes(op))
            if node and (tiled := self._tiled(root, [node], node)):
                return tiled
        for load in loads_of(op):
            axes = [axis for axis in long_axes(op) if axis.node in load.variables]
            if self._is_produced(load) and self._fills_device(op, axes):
                rows = self._rows(op, axes)
                if any(member.op.fold for member in rows.members):
                    return rows
        return Tiled(root) if self._problem.count(op.buffers[0]) >= MIN_TILED_OUTPUTS else Flat(root)

    def _is_produced(self, load: ir.Load) -> bool:
        return any(load.buffer in each.buffers for each in self._waiting)

    def _readers_of(self, op: ComputeOp) -> list[ComputeOp]:
        return list(dict.fromkeys(each for buffer in op.buffers for each in self._readers.get(buffer, ())))

    def _candidates(self, group: Sequence[ComputeOp]) -> Iterator[ComputeOp]:
        """The stages that nothing outside the group needs. The group may grow meanwhile."""
        for op in self._waiting:
            if len(group) >= _MAX_STAGES:
                return
            readers = self._readers_of(op)
            is_private = bool(readers) and all(each in group for each in readers)
            if is_private and self._stored.isdisjoint(op.buffers) and is_regular(op) and op not in group:
                yield op

    def _in_step(self, op: ComputeOp, reader: Node, axes: Sequence[IterVar]) -> Node | None:
        """The op as a member, if the reader takes one element of it for each value of these axes."""
        reads = {load.indices for load in loads_of(reader.op) if load.buffer in op.buffers}
        if len(reads) != 1:
            return None
        found = plain_axes(ir.Load(op.buffers[0], reads.pop()), axes)
        pairs = {own: axis for own, axis in zip(op.axis, found, strict=True) if axis is not None}
        if set(pairs) != set(long_axes(op)) or len(pairs) != len(axes) or set(pairs.values()) != set(axes):
            return None
        shared = {own: reader.shared_axes[axis] for own, axis in pairs.items()}
        return self._node(op, shared | {axis: axis for axis in op.reduce_axis})

    def _tiled(self, root: Node, members: list[Node], outer: Node) -> Tiled | None:
        op, problem = outer.op, self._problem
        if not op.reduce_axis or not can_be_padded(op) or problem.count(op.buffers[0]) < MIN_TILED_OUTPUTS:
            return None
        for inner in self._candidates([op]):
            terms = (
                math.prod(ir.constant(size) or math.inf for size in inner.fold.extents) if inner.fold else 0
            )
            is_short = 1 < terms <= _MAX_NESTED_TERMS and has_reuse(problem, inner)
            if is_short and set(inner.reduce_axis).isdisjoint(op.reduce_axis):
                node = self._in_step(inner, outer, long_axes(op) + op.reduce_axis)
                if node:
                    return Tiled(root, (*members, node))
        return Tiled(root, tuple(members)) if has_reuse(problem, op) else None

    def _fills_device(self, op: ComputeOp, axes: Sequence[IterVar]) -> bool:
        sizes = dict(zip(op.axis, self._problem.shape(op.buffers[0]), strict=True))
        rows = math.prod(sizes.pop(axis) for axis in axes)
        is_across = bool(axes) and axes[-1] is long_axes(op)[-1]
        return math.prod(sizes.values()) <= _SHORT_ROW // (
            32 if is_across else 1
        ) or rows >= self._device.units * (32 if is_across else 1)

    def _rows(self, op: ComputeOp, axes: Sequence[IterVar]) -> Rows:
        nodes = {op: self._node(op, {axis: axis for axis in axes})}
        group = [op]
        for producer in self._candidates(group):
            mappings = [
                self._row_axes(producer, load, nodes[reader])
                for reader in self._readers_of(producer)
                for load in loads_of(reader)
                if load.buffer in producer.buffers
            ]
            first = mappings[0]
            if first is None or any(each is None or _ids(each) != _ids(first) for each in mappings):
                continue
            is_one_number = set(first) == set(long_axes(producer))
            if producer.fold:
                joins = (
                    is_one_number and bool(producer.reduce_axis) and not has_reuse(self._problem, producer)
                )
                joins = joins and can_rearrange(producer)
            else:
                joins = is_one_number or self._device.kind == "cpu"
            if joins:
                nodes[producer] = self._node(producer, first)
                group.append(producer)
        root, *members = nodes.values()
        return Rows(root, tuple(members), tuple(axes))

    @staticmethod
    def _row_axes(op: ComputeOp, load: ir.Load, reader: Node) -> dict[IterVar, IterVar] | None:
        """Which of the op's axes is which of the row's, if the load stays within the reader's own row."""
        found = plain_axes(load, list(reader.shared_axes))
        pairs = {
            own: reader.shared_axes[each]
            for own, each in zip(op.axis, found, strict=True)
            if each is not None
        }
        row = {axis.node for axis in reader.shared_axes}
        others = (index for index, each in zip(load.indices, found, strict=True) if each is None)
        if len(pairs) != len(row) or len(set(pairs.values())) != len(row):
            return None
        return None if any(index.variables & row for index in others) else pairs


def _ids(mapping: Mapping[IterVar, IterVar]) -> dict[int, int]:
    """Axes compare as expressions do."""
    return {id(key): id(value) for key, value in mapping.items()}
