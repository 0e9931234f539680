"""The stages that are left after inlining, in order, and where each is computed."""

from dataclasses import dataclass, field

from tilewright.core.errors import ScheduleError, UnsupportedError
from tilewright.ir import expr as ir
from tilewright.te.schedule.rewrites import value_at
from tilewright.te.schedule.schedule import Schedule
from tilewright.te.schedule.stage import Stage
from tilewright.te.tensor.expr import IterVar, allow_depth, checked_depth
from tilewright.te.tensor.operations import ComputeOp, Operation
from tilewright.te.tensor.recurrence import ScanOp

Site = tuple[Stage, IterVar]
"""One loop of a stage."""


@dataclass
class Graph:
    ops: dict[Stage, Operation] = field(default_factory=dict)
    """Producers come before their consumers."""
    sites: dict[Stage, Site] = field(default_factory=dict)
    recurrent: dict[Stage, Stage] = field(default_factory=dict)
    """The scan of each stage that depends on a scan's state."""
    aliases: dict[ir.Buffer, ir.Buffer] = field(default_factory=dict)
    """Maps a scan's init, update and state to its result, in which they are all stored."""

    def root(self, stage: Stage) -> Stage:
        while stage in self.sites:
            stage = self.sites[stage][0]
        return stage


def graph_of(schedule: Schedule) -> Graph:
    order = list(ir.post_order([schedule[op] for op in schedule.outputs], schedule.producers))
    graph = Graph(_inlined(order))
    for stage in order:
        if isinstance(stage.op, ScanOp):
            _add_scan(graph, schedule, stage, stage.op, order)
    position = {stage: index for index, stage in enumerate(order)}
    for stage in graph.ops:
        if stage.attachment:
            parent, axis = stage.attachment
            start = f"cannot compute {stage.name} at axis {axis.name} of {parent.name}"
            if parent not in graph.ops or position[parent] < position[stage]:
                cause = "is inlined, and has no loops" if parent.inlined else f"does not read {stage.name}"
                raise ScheduleError(f"{start}: {parent.name} {cause}; choose a loop of a stage that reads it")
            graph.sites[stage] = _, leaf = parent, _successor(parent, axis, start)
            if graph.recurrent.get(stage) is parent and leaf is not parent.leaves[-1]:
                raise ScheduleError(
                    f"{start}: it needs each step before its own; use axis {parent.leaves[-1].name}"
                )
    depths: dict[Stage, int] = {}
    for stage in reversed(graph.ops):
        depths[stage] = len(stage.leaves) + 4 + (depths[graph.sites[stage][0]] if stage in graph.sites else 0)
    allow_depth(max(depths.values(), default=0))
    return graph


def _inlined(order: list[Stage]) -> dict[Stage, Operation]:
    bodies: dict[ir.Buffer, ComputeOp] = {}
    depths: dict[ir.Buffer, int] = {}
    for stage in order:
        if stage.inlined and isinstance(op := stage.op, ComputeOp):
            for buffer, value in zip(op.buffers, op.values, strict=True):
                bodies[buffer] = op
                depths[buffer] = value.depth + max((depths.get(read, 0) for read in value.buffers), default=0)
    allow_depth(max(depths.values(), default=0))

    def expand(load: ir.Load) -> ir.Expr:
        return checked_depth(inline(value_at(bodies[load.buffer], load)))

    inline = ir.redirecting(bodies, expand)
    return {
        stage: stage.op.rewritten(inline) if isinstance(stage.op, ComputeOp) else stage.op
        for stage in order
        if isinstance(stage.op, ComputeOp | ScanOp) and not stage.inlined
    }


def _successor(stage: Stage, axis: IterVar, start: str) -> IterVar:
    """The innermost loop that derives from `axis`, through the splits and fuses made since."""
    derived = {axis}
    for relation in stage.relations:
        before, after = relation.ends
        if derived.intersection(before):
            derived.update(after)
    leaves = [leaf for leaf in stage.leaves if leaf in derived]
    if not leaves:
        raise ScheduleError(
            f"{start}: cache_write or rfactor has replaced that loop; call compute_at after them"
        )
    return leaves[-1]


def _add_scan(graph: Graph, schedule: Schedule, stage: Stage, scan: ScanOp, order: list[Stage]) -> None:
    states = {tensor.buffer for tensor in scan.state_placeholder}
    inits, updates = ({schedule[tensor] for tensor in part} for part in (scan.init, scan.update))
    body: set[Stage] = set(updates)
    from_state: set[ir.Buffer] = set(states)
    for other in order:
        reads_state = any(tensor.buffer in from_state for tensor in other.op.input_tensors)
        if other in updates or (reads_state and other is not stage):
            body.add(other)
            from_state.update(other.op.buffers)
    needed = set(ir.post_order(updates, schedule.producers))
    for other in order:
        if other in body and (other not in needed or other in inits):
            raise ScheduleError(
                f"{other.name} reads the inside of {scan.name}; read the scan's result instead"
            )
        if other in body and (isinstance(other.op, ScanOp) or other in graph.recurrent):
            raise UnsupportedError(
                f"{other.name} is a scan inside a scan, or part of two, which is not supported"
            )
        if other in inits | updates and (other.inlined or other.attachment):
            raise ScheduleError(
                f"{other.name} fills {scan.name}, so it cannot be inlined or moved; use compute_root"
            )
        if other in body:
            graph.recurrent[other] = stage
            graph.sites[other] = stage, stage.leaves[-1]
    for result, *tensors in zip(scan.buffers, scan.init, scan.update, scan.state_placeholder, strict=True):
        if any(tensor.buffer in graph.aliases for tensor in tensors):
            raise UnsupportedError(
                f"{scan.name} shares an init or a state with another scan; give each its own"
            )
        graph.aliases |= {tensor.buffer: result for tensor in tensors}
    if any(buffer not in graph.aliases for part in inits | updates for buffer in part.op.buffers):
        raise UnsupportedError(f"an init or update of {scan.name} has an output that is not part of the scan")
