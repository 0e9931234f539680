"""Repeats calls from Python where C cannot, because the device's memory has no addresses, as on OpenCL."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from tilewright.core.signature import ScalarParameter
from tilewright.operators.binding import Binding
from tilewright.operators.dispatch import Dispatch, values_of
from tilewright.operators.scalars import checked_number
from tilewright.runtime.arrays import Library
from tilewright.runtime.device import Stream

MAX_PLANS = 1024


class _Plan(NamedTuple):
    work: Dispatch
    stream: Stream
    arrays: list[int]
    """The positions of the arrays, a new one included."""
    changed: list[int]
    scalars: list[tuple[int, ScalarParameter]]
    fixed: list[tuple[int, Any]]
    """The position and value of each scalar that the work depends on."""
    result: int | None
    allocate: Callable[[Any], Any] | None


class HandlePlans:
    """Plans for calls on one queue, whose arrays are of one library and each in an allocation of its own."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._kinds: set[type] = set()
        self._plans: dict[Hashable, _Plan] = {}

    def _outline(self, arguments: tuple[Any, ...]) -> tuple[Hashable, list[Any]]:
        """With each array's handle, and 0 for any other argument. The outline is None if there is none."""
        outline, handles, allocations = list[Any](), list[Any](), set[int]()
        for argument in arguments:
            if type(argument) not in self._kinds:
                outline.append(type(argument))
                handles.append(0)
                continue
            described = self._library.outline(argument)
            if described is None or (allocation := described[1].int_ptr) in allocations:
                return None, []
            outline.append(described[0])
            handles.append(described[1])
            allocations.add(allocation)
        return tuple(outline), handles

    def record(self, arguments: tuple[Any, ...], binding: Binding, work: Dispatch, stream: Stream) -> None:
        operands, library, result = binding.operands, self._library, binding.signature.result
        new = [each for each in operands if each.is_new]
        if (
            not binding.is_direct
            or work.monitor
            or operands[0].library is not library
            or binding.order.streams() != [stream]
            or [each.position for each in new] not in ([], [result])
            or any(len(run.sources) != len(run.values) for run in work.runs)
        ):
            return
        self._kinds.update(type(each.array) for each in operands)
        if (outline := self._outline(arguments)[0]) is None:
            return
        allocate = None
        for each in new:
            shape, dtype = each.view.shape, each.view.dtype
            allocate = library.allocator(operands[0].array, shape, dtype, each.parameter.transposed)
        if len(self._plans) >= MAX_PLANS:
            self._plans.clear()
        parameters = enumerate(binding.signature.parameters)
        self._plans[outline] = _Plan(
            # Without this call's values, which would keep its arrays' memory.
            work._replace(runs=[run._replace(values=()) for run in work.runs]),
            stream,
            [each.position for each in operands],
            [each.position for each in operands if each.use.is_changed],
            [(position, each) for position, each in parameters if isinstance(each, ScalarParameter)],
            [(position, binding.values[position]) for position in work.depends_on],
            result,
            allocate,
        )

    def call(self, arguments: tuple[Any, ...]) -> Any:
        """The result of a call like an earlier one, or NotImplemented."""
        outline, values = self._outline(arguments)
        if (plan := self._plans.get(outline)) is None:
            return NotImplemented
        for position, parameter in plan.scalars:
            values[position] = checked_number(parameter, arguments[position])
        for position, value in plan.fixed:
            if values[position] != value:
                return NotImplemented
        library, given = self._library, list(arguments)
        if plan.allocate and plan.result is not None:
            given[plan.result] = new = plan.allocate(arguments[plan.arrays[0]])
            values[plan.result] = library.view(new, "the result").handle
        arrays = [given[position] for position in plan.arrays]
        library.before(arrays, plan.stream)
        for run in plan.work.runs:
            run.executable(plan.stream, *values_of(run.sources, values, None))
        library.after(arrays, [given[position] for position in plan.changed], plan.stream)
        return None if plan.result is None else given[plan.result]
