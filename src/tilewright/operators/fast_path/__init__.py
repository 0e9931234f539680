"""The short way to repeat a call. `fast_path.c` does the work, by the plans that this module makes."""

import math
import struct
import threading
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.signature import Access, ScalarParameter
from tilewright.operators.binding import Binding, Operand
from tilewright.operators.dispatch import Argument, Dispatch
from tilewright.operators.fast_path.by_handles import HandlePlans
from tilewright.operators.fast_path.native import builtin, pack
from tilewright.operators.fast_path.outlines import Outlines
from tilewright.operators.scalars import integer_range
from tilewright.runtime.device import Device, LoadedProgram, NativeStep, Stream

MAX_OUTLINES, MAX_PLANS_PER_OUTLINE = 1024, 8
# They are copied to the stack.
MAX_REQUEST_BYTES = 1 << 15

# As in fast_path.c.
_ADDRESS, _INTEGER, _REAL_PART, _IMAGINARY_PART = range(4)
_INT64 = -(1 << 63), (1 << 63) - 1
_NUMBERS = int, float, complex, np.integer, np.floating


class _Plan(NamedTuple):
    packed: bytes
    allocate: Callable[[Any], Any] | None
    before: Callable[[], object] | None
    after: Callable[[Sequence[Any]], object] | None
    """Takes the arrays that were changed."""
    fail: Callable[[int], object]
    owner: object
    """Keeps alive whatever the outline and the requests have the address of."""


class _Copier(NamedTuple):
    position: int
    allocate: Callable[[Any], Any]
    assign: Callable[[Any, Any], object]
    owner: object


def _copier(copy: Operand, arguments: Sequence[Any]) -> _Copier:
    library, view, given = copy.library, copy.view, arguments[copy.position]
    allocate = library.allocator(given, view.shape, view.dtype, copy.parameter.transposed)
    return _Copier(copy.position, allocate, library.assign, (type(given), given.dtype))


class FastPath(Outlines, threading.local):
    """An operator's plans. Each thread has its own, since they point into that thread's scratch."""

    def __init__(self) -> None:
        super().__init__()
        self._plans: dict[bytes, tuple[_Plan, ...]] = {}
        self._copiers: dict[bytes, list[_Copier]] = {}
        self._by_handles: HandlePlans | None = None
        self.call: Callable[[tuple[Any, ...]], Any] = lambda arguments: NotImplemented
        """The result of a call like an earlier one, or NotImplemented."""

    def call_on_copies(self, arguments: tuple[Any, ...]) -> Any:
        """As `call`, for one whose inputs had to be copied last time, such as a strided vector."""
        words = self.of(arguments) if self._copiers else None
        if not (copiers := words and self._copiers.get(words[8 * len(arguments) :])):
            return NotImplemented
        copies = list(arguments)
        for position, allocate, assign, _ in copiers:
            copies[position] = allocate(arguments[position])
            assign(copies[position], arguments[position])
        return self.call(tuple(copies))

    def record(self, arguments: tuple[Any, ...], binding: Binding, work: Dispatch, stream: Stream) -> None:
        """Plans for the calls that are like one that has just been made, if C can make them."""
        operands, device = binding.operands, binding.device
        if binding.waits or len({each.library for each in operands}) != 1:
            return
        if not device.has_addresses:
            if self._by_handles is None and operands[0].library.outline(operands[0].array):
                self._by_handles = HandlePlans(operands[0].library)
                self.call = self._by_handles.call
            if self._by_handles:
                self._by_handles.record(arguments, binding, work, stream)
            return
        if binding.copied and (
            binding.is_overlapped or any(each.parameter.access is not Access.READ for each in binding.copied)
        ):
            return
        is_complex = any(each.dtype.name.startswith("complex") for each in binding.signature.parameters)
        kinds = {type(each.array) for each in operands} | {
            type(arguments[each.position]) for each in binding.copied
        }
        if not self.learn(operands[0].library, device, kinds, is_complex) or not (
            words := self.of(arguments)
        ):
            return
        if binding.copied:
            if len(self._copiers) >= MAX_OUTLINES:
                self._copiers.clear()
            self._copiers[words[8 * len(arguments) :]] = [_copier(each, arguments) for each in binding.copied]
            copies = {each.position: each.array for each in binding.copied}
            arguments = tuple(copies.get(position, each) for position, each in enumerate(arguments))
        self._plan(arguments, binding, work, stream)

    def _plan(self, arguments: tuple[Any, ...], binding: Binding, work: Dispatch, stream: Stream) -> None:
        operands, ranges = binding.operands, _ranges(binding, arguments, work.depends_on)
        steps, patches = _steps(binding, work, stream)
        if ranges is None or patches is None or sum(len(step.request) for step in steps) > MAX_REQUEST_BYTES:
            return
        if not (words := self.of(arguments)):
            return
        result, new = binding.signature.result, [each for each in operands if each.is_new]
        if [each.position for each in new] not in ([], [result]):
            return
        like, allocate = operands[0], None
        for each in new:
            allocate = like.library.allocator(
                like.array, each.view.shape, each.view.dtype, each.parameter.transposed
            )
        changed = [each.position for each in operands if each.use.is_changed]
        packed = pack(steps, ranges, _pairs(binding), patches, changed, result, like.position)
        after = _ending(like.library.marker() if changed else None, work, stream)
        owner = (
            steps,
            [type(each) for each in arguments],
            [getattr(each.array, "dtype", None) for each in operands],
        )
        before = work.monitor.before_call if work.monitor else None
        plan = _Plan(packed, allocate, before, after, _raising(binding.device), owner)

        key = words[8 * len(arguments) :]
        if not self._plans:
            self.call = builtin("call", (self._readers, self._plans))
        elif len(self._plans) >= MAX_OUTLINES:
            self._plans.clear()
        others = [each for each in self._plans.get(key, ()) if each.packed != packed]
        self._plans[key] = (plan, *others[: MAX_PLANS_PER_OUTLINE - 1])


def _ranges(binding: Binding, arguments: Sequence[Any], fixed: Sequence[int]) -> list[tuple[int, ...]] | None:
    """For the integers. None if C cannot read a number, or compare one that the work depends on."""
    ranges: list[tuple[int, ...]] = []
    for position, parameter in enumerate(binding.signature.parameters):
        if not isinstance(parameter, ScalarParameter):
            continue
        limits, value = integer_range(parameter.dtype), binding.values[position]
        if not isinstance(arguments[position], _NUMBERS) or (limits and value > _INT64[1]):
            return None
        if position in fixed and not limits:
            return None
        if limits:
            least, greatest = (value, value) if position in fixed else limits
            ranges.append((position, least, min(greatest, _INT64[1])))
    return ranges


def _steps(
    binding: Binding, work: Dispatch, stream: Stream
) -> tuple[list[NativeStep], list[list[tuple[int, ...]]] | None]:
    """With the patches of each, or None if there is one that C cannot make."""
    steps: list[NativeStep] = []
    patches: list[list[tuple[int, ...]]] = []
    arrays = {each.position for each in binding.operands}
    for program, values, sources, _ in work.runs:
        if not isinstance(program, LoadedProgram):
            return [], None
        for step in program.steps(stream, values):
            steps.append(step)
            patches.append([])
            own = sources if step.positions is None else [sources[each] for each in step.positions]
            for (offset, code), source in zip(step.fields, own, strict=bool(step.fields)):
                if not isinstance(source, Argument) or (code == "P" and source.position not in arrays):
                    continue
                if code == "e":
                    return [], None
                kind = _ADDRESS if code == "P" else _INTEGER
                if code in "fd":
                    kind = _IMAGINARY_PART if source.imaginary else _REAL_PART
                patches[-1].append((offset, source.position, kind, struct.calcsize(code)))
    return steps, patches


def _pairs(binding: Binding) -> list[tuple[int, ...]]:
    """Those of the caller's arrays that must not overlap."""
    given = [each for each in binding.operands if not each.is_new and 0 not in each.view.shape]
    pairs: list[tuple[int, ...]] = []
    for one, other in () if binding.signature.interleaved else combinations(given, 2):
        if one.parameter.clashes_with(other.parameter):
            one_bytes, other_bytes = (
                math.prod(each.view.shape) * each.view.dtype.itemsize for each in (one, other)
            )
            may_be_one = (one.position, other.position) in binding.signature.aliases
            pairs.append((one.position, one_bytes, other.position, other_bytes, may_be_one))
    return pairs


def _ending(
    mark: Callable[[Sequence[Any]], object] | None, work: Dispatch, stream: Stream
) -> Callable[[Sequence[Any]], object] | None:
    if not (monitor := work.monitor):
        return mark

    def ending(changed: Sequence[Any]) -> None:
        if mark:
            mark(changed)
        monitor.after_call(stream)

    return ending


def _raising(device: Device) -> Callable[[int], object]:
    def fail(status: int) -> None:
        raise device.failure(status)

    return fail
