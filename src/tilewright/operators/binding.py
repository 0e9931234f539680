"""The argument binder: checks a call against a signature, and brings its arrays within a device's reach.

An array is used where it is if it can be. Otherwise the kernels get a copy: of one that is strided, or that
is on the host while they are not, and of an input that an output overlaps.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Number
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.errors import InputError
from tilewright.core.program import Array, Buffer
from tilewright.core.signature import (
    Access,
    ArrayParameter,
    ScalarParameter,
    Shape,
    Signature,
    Sizes,
    shape_in,
)
from tilewright.operators.dispatch import Monitor
from tilewright.operators.ordering import StreamOrder, Use
from tilewright.operators.scalars import checked_number
from tilewright.runtime.arrays import Library, View, adopt, library_of, returned_as
from tilewright.runtime.device import Device, Stream

MAX_ALIGNMENT = 16
"""No kernel asks more of an address."""


class WrongDType(InputError):
    """An array's elements are not of the type that the kernels take."""


class OutputsOverlap(InputError):
    """Two arrays that the kernels may write share an element."""


class CallShape(NamedTuple):
    """What the choice of a program may go by. The sequences have an item for each parameter."""

    shapes: Sequence[Shape | None]
    dtypes: Sequence[DType | None]
    numbers: Sequence[Any]
    sizes: Sizes
    alignment: int
    """Divides the address of every array."""
    device: Device


@dataclass(slots=True, eq=False)
class Operand:
    """One array of a call, or the copy that stands in for it."""

    position: int
    parameter: ArrayParameter
    library: Library
    array: Any
    view: View
    is_new: bool = False

    @property
    def use(self) -> Use:
        return Use(self.library, self.array, self.parameter.access is not Access.READ and not self.is_new)


class Binding:
    """One call's arguments, checked and within the device's reach."""

    def __init__(
        self,
        signature: Signature,
        arguments: Sequence[Any],
        device: Device,
        owner: str,
        spare: dict[Any, Buffer],
    ) -> None:
        """`owner` names the operator in messages. `spare` keeps staging buffers between calls."""
        self.signature, self.arguments, self._owner, self._spare = signature, list(arguments), owner, spare
        self.values: list[Any] = [0] * len(arguments)
        """For each parameter, what a kernel takes."""
        self.sizes: Sizes = {}
        self.operands: list[Operand] = []
        self.copied: list[Operand] = []
        self.is_overlapped = False
        self._is_foreign = False
        self._copied_back: list[tuple[Operand, Any]] = []
        self._staged: list[tuple[Operand, Buffer]] = []

        missing = []
        for position, (parameter, given) in enumerate(zip(signature.parameters, arguments, strict=True)):
            if isinstance(parameter, ScalarParameter):
                self.values[position] = checked_number(parameter, given)
            elif given is not None or not parameter.optional:
                self.operands.append(self._checked(position, parameter, given, device))
            elif parameter.is_output:
                missing.append((position, parameter))
        self._make_usable()
        self.operands += [self._new_output(*each) for each in missing]

        self.order = StreamOrder(device, [each.use for each in self.operands])
        self.device = device.reaching(self.order.streams()[0])
        for operand in self.operands:
            self.values[operand.position] = operand.view.handle
        if not device.reads_host_memory:
            self._stage([each for each in self.operands if each.library.is_staged])

    def _checked(self, position: int, parameter: ArrayParameter, given: Any, device: Device) -> Operand:
        name, written = parameter.name, parameter.access is not Access.READ
        if (library := library_of(given)) is None:
            if given is None or isinstance(given, Number | str):
                raise InputError(f"{name} must be an array, not {given!r:.60}")
            library = library_of(given := adopt(given, name, written))
            assert library is not None
            # DLPack orders the owner's earlier work before ours, and cannot order ours before its next.
            self._is_foreign = True
        view = library.view(given, name)
        if not library.is_staged and view.place not in (device.info.name, device.info.kind):
            raise InputError(
                f"{name} is on {view.place}, and {self._owner} is on {device.info.name}; move it there"
            )
        if view.dtype != parameter.dtype and view.dtype not in parameter.other_dtypes:
            if view.dtype.name == "object":
                raise InputError(f"{name} must be an array that holds numbers")
            wanted = " or ".join(map(str, (parameter.dtype, *parameter.other_dtypes)))
            raise WrongDType(f"{name} is {view.dtype}, and {self._owner} needs {wanted}; convert it")
        self.signature.match(parameter, view.shape, self.sizes, self._owner)
        if written and not view.writable:
            raise InputError(f"{name} is read-only; pass an array that can be written")
        return Operand(position, parameter, library, given, view)

    @property
    def waits(self) -> bool:
        """Whether the call ends before it returns, even on a GPU."""
        return self._is_foreign or bool(self._staged)

    @property
    def is_direct(self) -> bool:
        """Whether the kernels work on the very arrays that were given, and nothing waits for them."""
        return not (self.copied or self.waits)

    def _make_usable(self) -> None:
        """Every check comes before the first copy."""
        unusable = [each for each in self.operands if not _is_usable(each)]
        for operand in unusable:
            view = operand.view
            repeats = any(
                size > 1 and not stride for size, stride in zip(view.shape, view.strides, strict=True)
            )
            if repeats and operand.parameter.access is not Access.READ:
                name = operand.parameter.name
                raise InputError(f"{name} repeats one element, as a broadcast array does; use a real array")
        overwritten, in_place = self._overlaps(set(unusable))
        self.is_overlapped = bool(overwritten or in_place)
        if not unusable and not overwritten:
            return
        # Outputs are copied back last, over any input that they overlap.
        self.copied = sorted(
            {*unusable, *overwritten}, key=lambda each: (each.parameter.is_output, each.position)
        )
        for operand in (each for each in self.copied if each not in in_place):
            original, view, access = operand.array, operand.view, operand.parameter.access
            operand.array, operand.view = _allocated(operand, operand.parameter, view.shape, view.dtype)
            if access is not Access.WRITE:
                operand.library.assign(operand.array, original)
            if access is not Access.READ and operand not in overwritten:
                self._copied_back.append((operand, original))
        for operand, output in in_place.items():
            operand.array, operand.view = output.array, output.view

    def _overlaps(self, unusable: set[Operand]) -> tuple[set[Operand], dict[Operand, Operand]]:
        """The inputs that an output would overwrite; and each array that is one with an output on purpose."""
        overwritten, in_place = set[Operand](), dict[Operand, Operand]()
        for output, other in () if self.signature.interleaved else _meeting(self.operands):
            pair = min(output.position, other.position), max(output.position, other.position)
            if pair in self.signature.aliases and output.view[:4] == other.view[:4]:
                in_place[other] = in_place.get(output, output)
            elif not other.parameter.is_output:
                if output not in unusable:
                    overwritten.add(other)
            elif output.view.shares_elements(other.view):
                first, second = (self.signature.parameters[each].name for each in pair)
                raise OutputsOverlap(
                    f"{second} overlaps {first}, and {self._owner} may write both; use another array"
                )
        return overwritten, in_place

    def _new_output(self, position: int, parameter: ArrayParameter) -> Operand:
        """Of the first array's kind."""
        if not self.operands or parameter.shape is None:
            raise InputError(f"{self._owner} cannot tell what array to make for {parameter.name}; pass one")
        like = self.operands[0]
        array, view = _allocated(like, parameter, shape_in(parameter.shape, self.sizes), parameter.dtype)
        self.arguments[position] = array
        return Operand(position, parameter, like.library, array, view, is_new=True)

    def _stage(self, operands: Sequence[Operand]) -> None:
        """An array that is given twice has one buffer."""
        buffers: dict[tuple[int, int], Buffer] = {}
        for operand in operands:
            extent, nbytes = operand.view.extent(), operand.array.nbytes
            if extent not in buffers:
                buffer = self._spare.pop((self.device, operand.position), None)
                buffers[extent] = (
                    buffer if buffer and buffer.nbytes >= nbytes else self.device.allocate(nbytes)
                )
                self._staged.append((operand, buffers[extent]))
            if operand.parameter.access is not Access.WRITE and not operand.is_new:
                self.device.write(buffers[extent], _as_bytes(operand.array))
            self.values[operand.position] = buffers[extent].handle

    def _unstage(self) -> None:
        """Reads back what may have been written, and keeps the buffers for the next call."""
        written = {each.view.extent() for each in self.operands if each.parameter.access is not Access.READ}
        for operand, buffer in self._staged:
            if operand.view.extent() in written:
                self.device.read(buffer, _as_bytes(operand.array))
            self._spare[self.device, operand.position] = buffer

    @property
    def shape(self) -> CallShape:
        shapes: list[Shape | None] = [None] * len(self.values)
        dtypes: list[DType | None] = [None] * len(self.values)
        alignment = MAX_ALIGNMENT
        for each in self.operands:
            shapes[each.position], dtypes[each.position] = each.view.shape, each.view.dtype
            if self.device.reads_host_memory or not each.library.is_staged:
                alignment = math.gcd(alignment, each.view.address)
        return CallShape(shapes, dtypes, self.values, self.sizes, alignment, self.device)

    @contextmanager
    def queueing(self, monitor: Monitor | None = None) -> Iterator[Stream]:
        """Gives the stream for the call's launches, and then gives their results to the caller's arrays."""
        if monitor:
            monitor.before_call()
        streams = self.order.begin()
        yield streams[0]
        self.order.end(streams)
        if monitor:
            monitor.after_call(streams[0])
        if self.waits:
            # Copies back to the host wait for the device's own stream anyway.
            if self._is_foreign or streams[0] != self.device.stream:
                self.device.wait(streams[0])
            if monitor:
                monitor.wait(earlier=False)
        if self._staged:
            self._unstage()
        for operand, original in self._copied_back:
            operand.library.assign(original, operand.array)
            for stream in operand.library.streams([original], self.device) if self._is_foreign else ():
                self.device.wait(stream)

    def result(self, position: int | None, given: Sequence[Any]) -> Any:
        """What the call returns: the caller's own array, or a new one of its first array's kind."""
        if position is None:
            return None
        if given[position] is not None:
            return given[position]
        return returned_as(given[self.operands[0].position], self.arguments[position])


def _is_usable(operand: Operand) -> bool:
    view, parameter = operand.view, operand.parameter
    itemsize = view.dtype.itemsize
    alignment = max(parameter.alignment, min(itemsize & -itemsize, MAX_ALIGNMENT))
    return (
        view.handle is not None and not view.address % alignment and view.is_contiguous(parameter.transposed)
    )


def _allocated(like: Operand, parameter: ArrayParameter, shape: Shape, dtype: DType) -> tuple[Any, View]:
    array = like.library.allocator(like.array, shape, dtype, parameter.transposed)(like.array)
    return array, like.library.view(array, parameter.name)


def _as_bytes(contiguous: Array) -> Array:
    """In the order of memory. PyOpenCL needs the buffer protocol, which has no bfloat16."""
    return np.asarray(contiguous).ravel("K").view(np.uint8)


def _meeting(operands: Sequence[Operand]) -> Iterator[tuple[Operand, Operand]]:
    """The pairs that clash and whose extents meet, by one sweep over the addresses.

    Of each pair, the first is the more surely written.
    """
    written: list[tuple[int, Operand]] = []
    read: list[tuple[int, Operand]] = []
    for (low, high), operand in sorted(((each.view.extent(), each) for each in operands), key=itemgetter(0)):
        if low == high:
            continue
        written = [each for each in written if each[0] > low]
        for _, other in written:
            if other.parameter.clashes_with(operand.parameter):
                is_first = operand.parameter.is_output and not other.parameter.is_output
                yield (operand, other) if is_first else (other, operand)
        if operand.parameter.access is Access.READ:
            read.append((high, operand))
        else:
            read = [each for each in read if each[0] > low]
            yield from ((operand, other) for _, other in read)
            written.append((high, operand))
