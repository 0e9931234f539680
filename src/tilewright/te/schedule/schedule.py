"""A schedule: a stage for each operation that some outputs need."""

from typing import Any

from tilewright.core.errors import ScheduleError, UnsupportedError
from tilewright.ir.expr import Buffer, post_order
from tilewright.te.schedule import rewrites
from tilewright.te.schedule.bounds_checks import with_checks
from tilewright.te.schedule.reads import sort_reads
from tilewright.te.schedule.relations import Fuse
from tilewright.te.schedule.stage import Stage, scope_name
from tilewright.te.tensor.expr import IterVar, listed
from tilewright.te.tensor.operations import ComputeOp, Operation, Tensor
from tilewright.te.tensor.recurrence import ScanOp


def _operation(thing: Any) -> Operation:
    op = thing.op if isinstance(thing, Tensor | Stage) else thing
    if not isinstance(op, Operation):
        raise ScheduleError(f"expected a tensor or its op, not {type(thing).__name__}")
    return op


class Schedule:
    """The loops that compute some tensors. `create_schedule` makes it, and `s[tensor]` is a tensor's `Stage`.

    Example:
        s = te.create_schedule(C.op)
        sums = s.cache_write(C, "local")
        s[sums].compute_at(s[C], C.op.axis[0])
    """

    def __init__(self, ops: Any, check_bounds: bool = True) -> None:
        self.outputs = [_operation(op) for op in listed(ops)]
        self.written = list(post_order(self.outputs, lambda op: [tensor.op for tensor in op.input_tensors]))
        """The operations as the user wrote them, producers first."""
        self.stages = [Stage(op) for op in self.written]
        self.by_buffer: dict[Buffer, Stage] = {b: stage for stage in self.stages for b in stage.op.buffers}
        self.reads = sort_reads(self.written)
        if check_bounds:
            for op, bounds in self.reads.in_kernel.items():
                self[op].op = with_checks(op, bounds)

    def __getitem__(self, key: Tensor | Operation) -> Stage:
        op = _operation(key)
        if op.buffers[0] not in self.by_buffer:
            outputs = ", ".join(output.name for output in self.outputs)
            raise ScheduleError(
                f"{op.name} is not in this schedule, which computes {outputs} and what that reads"
            )
        return self.by_buffer[op.buffers[0]]

    def __contains__(self, key: Tensor | Operation) -> bool:
        return _operation(key).buffers[0] in self.by_buffer

    @property
    def tensors(self) -> list[Tensor]:
        """Every tensor as the user wrote it, producers first."""
        return [tensor for op in self.written for tensor in op.outputs]

    def producers(self, stage: Stage) -> list[Stage]:
        return [self[tensor] for tensor in stage.op.input_tensors]

    def _added(self, op: ComputeOp, position: int, scope: str = "") -> Any:
        stage = Stage(op)
        stage.scope = scope
        self.stages.insert(position, stage)
        self.by_buffer |= dict.fromkeys(op.buffers, stage)
        return list(op.outputs) if op.num_outputs > 1 else op.output(0)

    def _is_recurrent(self, stage: Stage) -> bool:
        def sources(each: Stage) -> list[Stage]:
            return [] if isinstance(each.op, ScanOp) else self.producers(each)

        scans = (op for op in self.written if isinstance(op, ScanOp))
        states = {self[state] for scan in scans for state in scan.state_placeholder if state in self}
        return not states.isdisjoint(post_order([stage], sources))

    def cache_read(
        self, tensor: Tensor, scope: str, readers: Any, *, order: Any = None, indexed_by: Any = None
    ) -> Any:
        """A new stage that copies `tensor` into `scope`, for `readers` to read there.

        Args:
            tensor: What to copy. A reader may reach it through stages that have been inlined.
            scope: Where the copy lies.
            readers: The tensors whose stages read the copy.
            order: The tensor's dimensions as the copy has them: `[1, 0]` transposes a matrix.
            indexed_by: Axes of the reader. Only the reads whose indices have these, in this order, move.

        Returns:
            The copy, as a tensor.

        Example:
            shared = s.cache_read(A, "shared", [C])
        """
        if not isinstance(tensor, Tensor) or not listed(readers):
            raise ScheduleError("cache_read takes a tensor, a scope, and the tensors that read it")
        position, kind = self.stages.index(self[tensor]) + 1, scope_name(scope)
        stages = list(dict.fromkeys(self[reader] for reader in listed(readers)))
        for stage in stages:
            self._expose(tensor, stage)
        return self._added(rewrites.cached_copy(tensor, scope, stages, order, indexed_by), position, kind)

    def _expose(self, tensor: Tensor, reader: Stage) -> None:
        """Writes into the reader those inlined stages through which it reads the tensor."""
        source, between = self[tensor], list[Stage]()

        def inlined(stage: Stage) -> list[Stage]:
            return [each for each in self.producers(stage) if each.inlined and each is not source]

        for stage in post_order(inlined(reader), inlined):
            if any(each is source or each in between for each in self.producers(stage)):
                between.append(stage)
        for stage in reversed(between if isinstance(reader.op, ComputeOp) else []):
            reader.op = rewrites.with_inlined(reader.definition("cache for"), stage.definition("inline"))

    def cache_write(self, tensor: Any, scope: str) -> Any:
        """A new stage that computes `tensor` in `scope`, reduce axes and all. The old stage copies it out."""
        stages, kind = {self[each] for each in listed(tensor)}, scope_name(scope)
        if len(stages) != 1:
            raise ScheduleError("cache_write takes one tensor, or the outputs of one compute")
        stage = stages.pop()
        if any(isinstance(relation, Fuse) for relation in stage.relations) and self._is_recurrent(stage):
            raise ScheduleError(
                f"cannot cache the writes of {stage.name}: it is part of a scan, and a fused axis "
                "would mix its steps; call cache_write before fuse"
            )
        made = self._added(rewrites.cached_result(stage, scope), self.stages.index(stage), kind)
        return listed(made) if isinstance(tensor, list | tuple) else made

    def rfactor(self, tensor: Tensor, axis: IterVar, factor_axis: int = 0) -> Any:
        """A new stage of partial results, with the reduce loop `axis` as its dimension `factor_axis`."""
        stage = self[tensor]
        return self._added(rewrites.factored(stage, axis, factor_axis), self.stages.index(stage))

    def normalize(self) -> "Schedule":
        """Lowering needs no such step, and never changes a schedule."""
        return self

    def create_group(self, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedError("create_group is not supported by Tilewright; use compute_at on each stage")


def create_schedule(ops: Any, *, check_bounds: bool = True) -> Schedule:
    """Makes the default schedule, with one plain loop for each axis, for primitives to rearrange.

    Args:
        ops: The outputs, as ops or tensors.
        check_bounds: Whether the kernel checks each index that cannot be proved in bounds, such as the
            `J[i]` of `A[J[i]]`. Without that, a bad index reads other memory or ends the process.

    Returns:
        A schedule, with a stage for each tensor that the outputs need.

    Example:
        s = te.create_schedule(B.op)
        outer, inner = s[B].split(B.op.axis[0], factor=8)
    """
    return Schedule(ops, check_bounds)


def AutoInlineInjective(sch: Schedule) -> None:
    """Inlines each stage that is no reduction, no output and not yet scheduled.

    Args:
        sch: The schedule, which is changed in place.

    Example:
        te.AutoInlineInjective(s)
    """
    scans = [stage.op for stage in sch.stages if isinstance(stage.op, ScanOp)]
    kept = {sch[op] for op in [*sch.outputs, *(t.op for scan in scans for t in scan.input_tensors)]}
    for stage in sch.stages:
        untouched = not (stage.relations or stage.annotations or stage.attachment or stage.scope)
        if isinstance(stage.op, ComputeOp) and not stage.op.fold and untouched and stage not in kept:
            stage.compute_inline()
