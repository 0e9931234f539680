"""Checks a call's arguments and queues its program. A route serves one combination of argument types."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.errors import InputError
from tilewright.ir.dtypes import FLOATS, INDEX, LIMITS, converted
from tilewright.ir.expr import Buffer, Var
from tilewright.runtime.arrays import Library, NumpyArrays, adopt, library_of
from tilewright.runtime.device import Device, Executable, Stream
from tilewright.te import ndarray
from tilewright.te.direct import Last, checked_call, direct_call
from tilewright.te.ndarray import NDArray, NDArrays
from tilewright.te.programs import Programs
from tilewright.te.status import Status
from tilewright.te.tensor.expr import Operand

Arguments = Sequence[Any]


class Call(NamedTuple):
    program: Executable
    stream: Stream
    values: list[Any]
    device: Device
    arguments: Arguments
    """Keeps alive what `values` point into."""
    status: Status | None


class Route(ABC):
    def __call__(self, arguments: Arguments) -> None:
        with self.resolved(arguments) as call:
            call.program(call.stream, *call.values)

    @abstractmethod
    def resolved(self, arguments: Arguments) -> AbstractContextManager[Call]:
        """The call, which may be made any number of times before the block ends."""


def route_for(programs: Programs, arguments: Arguments, dispatch: Callable[[Arguments], Route]) -> Route:
    plan, info = programs.plan, programs.device.info
    if len(arguments) != len(plan.parameters):
        names = ", ".join(parameter.name for parameter in plan.parameters)
        raise InputError(
            f"{plan.name} takes {len(plan.parameters)} arguments ({names}), and was given {len(arguments)}"
        )
    libraries: dict[int, Library | None] = {}
    for place, (parameter, given) in enumerate(zip(plan.parameters, arguments, strict=True)):
        if isinstance(parameter, Buffer):
            if isinstance(given, Operand | Real | str | None):
                raise InputError(f"{parameter.name} must be an array that holds its data, not {given!r:.60}")
            dtype = np.dtype(parameter.dtype)
            libraries[place] = (
                NDArrays(info, dtype) if isinstance(given, NDArray) else library_of(given, info, dtype)
            )
    known = {place: library for place, library in libraries.items() if library}
    for library in known.values():
        library.owner, library.remedy = "function", "build"
    if len(known) < len(libraries):
        return _Adopting(programs, [place for place in libraries if place not in known], dispatch)
    on_host: dict[int, Library] = {
        place: library for place, library in known.items() if isinstance(library, NumpyArrays)
    }
    if info.kind != "cpu" and on_host:
        return _Staging(programs, on_host, dispatch)
    alike = len(known) == len(arguments) and len({type(library) for library in known.values()}) == 1
    return (_Direct if alike and info.kind != "opencl" else _InPlace)(programs, known)


def _scalar(parameter: Var, given: Any) -> int | float:
    name, dtype = parameter.name, parameter.dtype
    if dtype in FLOATS and isinstance(given, Real):
        with suppress(OverflowError):
            return converted(float(given), dtype)
    whole = dtype not in FLOATS and isinstance(given, int | np.integer | np.bool_)
    if whole and LIMITS[dtype][0] <= int(given) <= LIMITS[dtype][1]:
        return converted(int(given), "int64")
    kind = (
        "a number" if dtype in FLOATS else "an integer" if dtype == INDEX else f"an integer that fits {dtype}"
    )
    raise InputError(f"{name} must be {kind}, not {given!r:.60}")


class _Slot(NamedTuple):
    """An array among the arguments."""

    place: int
    name: str
    written: bool
    library: Library


class _InPlace(Route):
    """For arrays that the device can reach where they are."""

    def __init__(self, programs: Programs, libraries: dict[int, Library]) -> None:
        self._programs, parameters = programs, programs.plan.parameters
        self._opencl = programs.device.info.kind == "opencl"
        self._scalars = [(place, each) for place, each in enumerate(parameters) if isinstance(each, Var)]
        self._slots = slots = [
            _Slot(place, parameters[place].name, parameters[place] in programs.plan.written, library)
            for place, library in libraries.items()
        ]
        outputs = [a for a, slot in enumerate(slots) if slot.written]
        self._rivals = [(a, b) for a in outputs for b, slot in enumerate(slots) if b > a or not slot.written]
        # A stream belongs to a library, and a queue to an array.
        self._queued = slots if self._opencl else list({type(slot.library): slot for slot in slots}.values())

    def __call__(self, arguments: Arguments) -> None:
        call = self.resolve(arguments)
        call.program(call.stream, *call.values)
        if call.status:
            call.status.after_call(call.stream)

    @contextmanager
    def resolved(self, arguments: Arguments) -> Iterator[Call]:
        yield (call := self.resolve(arguments))
        if call.status:
            call.status.after_call(call.stream)

    def resolve(self, arguments: Arguments) -> Call:
        programs, slots = self._programs, self._slots
        numbers = {place: _scalar(parameter, arguments[place]) for place, parameter in self._scalars}
        try:
            facts: list[Any] = [getattr(given, "shape", None) for given in arguments]
            handles = [
                lib.locate(arguments[place], name, facts[place], out) for place, name, out, lib in slots
            ]
        except RuntimeError as error:
            raise _unusable(error) from error
        for place, parameter in self._scalars:
            facts[place] = numbers.pop(place) if parameter.dtype == INDEX else None
        binding = programs.binding(tuple(facts))
        if None in handles:
            raise _scattered(slots[handles.index(None)].name)
        starts = handles
        if self._opencl:
            starts = [slot.library.address(handle) for slot, handle in zip(slots, handles, strict=True)]
        for a, b in self._rivals:
            if max(starts[a], starts[b]) < min(starts[a] + binding.nbytes[a], starts[b] + binding.nbytes[b]):
                return self.resolve(_separated(arguments, slots[a], slots[b]))
        stream = self._stream(arguments)
        programs = programs.on_queue(stream) if self._opencl else programs
        unaligned = any(start % programs.plan.alignment for start in starts)
        program = programs.programs.get((binding.key, unaligned)) or programs.prepare(binding, unaligned)
        values = [*binding.sizes, *numbers.values(), *handles]
        if status := programs.status():
            status.before_call()
            values.insert(len(binding.sizes), status.handle)
        return Call(program, stream, values, programs.device, arguments, status)

    def _stream(self, arguments: Arguments) -> Stream:
        streams = [
            library.stream(arguments[place], arguments[place]) for place, _, _, library in self._queued
        ]
        if streams and streams.count(streams[0]) < len(streams):
            raise InputError(
                "the arrays are on different streams or queues; pass arrays of one library, on one stream"
            )
        return streams[0] if streams else self._programs.device.stream


def _separated(arguments: Arguments, output: _Slot, other: _Slot) -> Arguments:
    """An input that an output overlaps is copied first, so that a call in place gives the same result."""
    if other.written:
        raise InputError(f"the outputs {output.name} and {other.name} overlap; give each its own array")
    return [
        other.library.dense(given) if place == other.place else given for place, given in enumerate(arguments)
    ]


def _unusable(error: RuntimeError) -> InputError:
    """For such as PyTorch's nested tensors, and those inside vmap."""
    return InputError(f"an argument is not a plain array with memory of its own: {error}")


def _scattered(name: str) -> InputError:
    return InputError(
        f"{name} is not contiguous in row-major order from an aligned start; "
        "pass a copy, such as np.ascontiguousarray or .contiguous() makes"
    )


class _Direct(_InPlace):
    """For arrays of one library, and no scalars. A call like the last one goes through `direct.c`."""

    def __init__(self, programs: Programs, libraries: dict[int, Library]) -> None:
        super().__init__(programs, libraries)
        self._last, self._library = Last(), libraries[0]
        self._outputs = [slot.place for slot in self._slots if slot.written]

    def __call__(self, arguments: Arguments) -> None:
        last, library = self._last, self._library
        try:
            facts = library.facts(arguments)
            if facts == last.facts and last.call(*library.handles(arguments, self._outputs)):
                return
        except RuntimeError as error:
            raise _unusable(error) from error
        program, stream, values, device, used, status = self.resolve(arguments)
        program(stream, *values)
        if status:
            status.after_call(stream)
        native, alignment = device.in_c(program, stream), self._programs.plan.alignment
        # An unaligned call has a slower program, which the calls after it should not inherit.
        if native and used is arguments and not any(start % alignment for start in values[-len(used) :]):
            binding = self._programs.binding(tuple(given.shape for given in arguments))
            arrays = [
                (given if isinstance(given, np.ndarray) else None, slot.written, nbytes)
                for given, slot, nbytes in zip(arguments, self._slots, binding.nbytes, strict=True)
            ]
            call = direct_call(native, values[: -len(used)], arrays, alignment)
            vars(last).update(
                facts=facts, program=program, call=checked_call(call, status, stream) if status else call
            )


class _Staging(Route):
    """For NumPy arrays and a GPU: they are copied there and back."""

    def __init__(
        self, programs: Programs, on_host: dict[int, Library], dispatch: Callable[[Arguments], Route]
    ) -> None:
        self._plan, self._device, self._on_host, self._dispatch = (
            programs.plan,
            programs.device,
            on_host,
            dispatch,
        )

    @contextmanager
    def resolved(self, arguments: Arguments) -> Iterator[Call]:
        kind, _, index = self._device.info.name.partition(":")
        device, staged = ndarray.Device(kind, int(index)), list(arguments)
        outputs: dict[int, Any] = {}
        for place, library in self._on_host.items():
            given, parameter = arguments[place], self._plan.parameters[place]
            written = parameter in self._plan.written
            if library.locate(given, parameter.name, given.shape, written) is None:
                raise _scattered(parameter.name)
            if written and any(np.may_share_memory(given, arguments[other]) for other in outputs):
                raise InputError(f"the output {parameter.name} overlaps another; give each its own array")
            staged[place] = (
                NDArray(given.shape, given.dtype, device) if written else ndarray.array(given, device)
            )
            if written:
                outputs[place] = given
        with self._dispatch(staged).resolved(staged) as call:
            yield call
        if call.status:
            call.status.wait(earlier=False)
        for place, given in outputs.items():
            self._device.read(staged[place].memory, given)
        self._device.synchronize()


class _Adopting(Route):
    """For other libraries' arrays, which are viewed through DLPack or the buffer protocol."""

    def __init__(self, programs: Programs, places: list[int], dispatch: Callable[[Arguments], Route]) -> None:
        self._plan, self._places, self._dispatch = programs.plan, places, dispatch

    @contextmanager
    def resolved(self, arguments: Arguments) -> Iterator[Call]:
        views = list(arguments)
        for place in self._places:
            parameter = self._plan.parameters[place]
            views[place], _ = adopt(arguments[place], parameter.name, parameter in self._plan.written)
        with self._dispatch(views).resolved(views) as call:
            yield call
