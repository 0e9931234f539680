"""Decides which elementwise stages are computed again at each use, and not kept in memory."""

from collections.abc import Collection
from dataclasses import dataclass

from tilewright.ir import expr as ir
from tilewright.ir.simplify import Simplifier
from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.reads import cost_of, is_affine, loads_of
from tilewright.te.schedule.rewrites import with_inlined
from tilewright.te.schedule.schedule import Schedule
from tilewright.te.schedule.stage import Stage
from tilewright.te.tensor.operations import ComputeOp
from tilewright.te.tensor.recurrence import ScanOp

# In additions: writing an element and reading it again, on a CPU and on a GPU, and one more launch there.
_MEMORY_COSTS, _LAUNCH_COST = (16, 40), 3e7
_MAX_DEPTH, _MAX_NODES = 200, 1500
# A stage that a reduction reads this often is copied in tiles, and may be computed on the way if it is cheap.
MIN_REUSE, _MAX_COPY_COST = 3, 12


@dataclass(frozen=True)
class Inlined:
    stages: list[Stage]
    """Those to inline."""
    ops: dict[Stage, ComputeOp]
    """The others, consumers first, with the inlined ones written into them."""
    operands: dict[Stage, ComputeOp]
    """Inlined stages that `ops` still shows as tensors, since it is their tiles that are to be copied."""


def choose_inlined(problem: Problem, schedule: Schedule, device: DeviceInfo) -> Inlined:
    scans = [op for op in schedule.written if isinstance(op, ScanOp)]
    needed = {schedule[each] for each in (*problem.outputs, *(t for op in scans for t in op.input_tensors))}
    found, is_gpu = Inlined([], {}, {}), device.kind != "cpu"
    for stage in reversed(list(ir.post_order([schedule[op] for op in schedule.outputs], schedule.producers))):
        if not isinstance(op := stage.op, ComputeOp):
            continue
        readers = {
            reader: each
            for reader, each in (found.ops | found.operands).items()
            if any(not expr.buffers.isdisjoint(op.buffers) for expr in each.expressions)
        }
        if op.fold or stage in needed or not all(_has_room(each, op) for each in readers.values()):
            found.ops[stage] = op
            continue
        cost, size = cost_of(op) + len(loads_of(op)) - 1, problem.count(op.buffers[0])
        copiers = [reader for reader, each in readers.items() if _copies_tiles(problem, each, op, cost)]
        evaluations = sum(
            2 * size
            if reader in copiers
            else len(_reads(each, op.buffers)) * problem.iterations(each) * (1 + (reader in found.operands))
            for reader, each in readers.items()
        )
        if (evaluations - size) * cost > size * _MEMORY_COSTS[is_gpu] + is_gpu * _LAUNCH_COST:
            found.ops[stage] = op
            continue
        found.stages.append(stage)
        for reader in readers.keys() - copiers:
            home = found.ops if reader in found.ops else found.operands
            home[reader] = with_inlined(home[reader], op).rewritten(Simplifier())
        if copiers:
            found.operands[stage] = op
    return found


def _reads(reader: ComputeOp, buffers: Collection[ir.Buffer]) -> list[ir.Load]:
    return [load for load in loads_of(reader) if load.buffer in buffers]


def _has_room(reader: ComputeOp, op: ComputeOp) -> bool:
    depth = sum(max(expr.depth for expr in each.expressions) for each in (reader, op))
    own, added = (len(list(ir.nodes(each.expressions))) for each in (reader, op))
    return depth <= _MAX_DEPTH and own + added * len(_reads(reader, op.buffers)) <= _MAX_NODES


def _copies_tiles(problem: Problem, reader: ComputeOp, op: ComputeOp, cost: int) -> bool:
    terms = {axis.node for axis in reader.reduce_axis}
    return (
        cost <= _MAX_COPY_COST
        and problem.iterations(reader) >= MIN_REUSE * problem.count(op.buffers[0])
        and all(is_affine(load) and load.variables & terms for load in _reads(reader, op.buffers))
        and not any(ir.STATUS in expr.buffers for expr in op.expressions)
    )
