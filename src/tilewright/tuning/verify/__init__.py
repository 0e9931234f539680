"""Runs a kernel on known inputs, and holds each output element to its own error bound.

A kernel also fails if it writes just outside an output, or changes an input.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.core.program import Array, Buffer
from tilewright.runtime import host
from tilewright.runtime.device import Device, Executable
from tilewright.runtime.timing import Timed, rotating
from tilewright.tuning.verify import on_device
from tilewright.tuning.verify.guards import GuardedArray, ReadOnlyArray
from tilewright.tuning.verify.guards import WrongResult as WrongResult
from tilewright.tuning.verify.on_device import DeviceComparison, Pooling

_CHUNK = 1 << 15
NUMPY_OFFSET, PYTORCH_OFFSET = 16, 0
"""How far into a cache line each library's large arrays start."""


@dataclass(frozen=True, eq=False)
class Output:
    """An argument that must go from `initial` to within `bound` of `scale * expected`.

    An expected NaN or infinity must be matched exactly. An infinite bound accepts anything.
    """

    dtype: np.dtype[Any]
    initial: Array | float
    expected: Array
    bound: Array
    scale: float = 1.0

    @property
    def size(self) -> int:
        return self.expected.size

    @property
    def pooling(self) -> Pooling | None:
        """Where each element's expected value lies, if not at the element's own index."""
        return None

    @property
    def is_plain(self) -> bool:
        """Whether `compare` does nothing but hold the elements to their bounds, as a device can too."""
        return True

    def compare(self, actual: Array) -> float:
        """The largest error as a share of its bound. Raises `WrongResult` past 1."""
        worst = 0.0
        expected, bounds = self.expected.ravel(), self.bound.ravel()
        # In chunks, so that the temporaries stay in cache.
        for start in range(0, actual.size, _CHUNK):
            part = slice(start, start + _CHUNK)
            got, want, bound = actual[part], expected[part] * self.scale, bounds[part]
            with np.errstate(all="ignore"):
                share = np.abs(got - want) / bound
            if not share.max() <= 1:
                share[(got == want) | (np.isnan(got) & np.isnan(want)) | np.isinf(bound)] = 0
                if (bad := np.flatnonzero(~(share <= 1))).size:
                    i = bad[0]
                    raise WrongResult.at(start + i, got[i], want[i], bound[i])
            worst = max(worst, float(share.max()))
        return worst


Check = tuple[Array | Output | float, ...]
"""The arguments of one call."""


class Verifier:
    """Holds the arguments of some checks on a device, to verify and time executables on them.

    Timed calls rotate through `copies` sets of the first check's arguments.
    """

    def __init__(self, device: Device, checks: Sequence[Check], copies: int = 1) -> None:
        self._device, self.checks, self._copies = device, checks, copies
        # By id: checks share an input that is the same array, and an output with the same `expected`.
        self._inputs: dict[int, ReadOnlyArray] = {}
        self._outputs: dict[int, GuardedArray] = {}
        self._comparisons: dict[Output, DeviceComparison | None] = {}
        self._tables: dict[tuple[int, str], Buffer] = {}
        self._placed: dict[int, list[Buffer | float]] = {}
        for check in checks:
            for position, arg in enumerate(check):
                name = f"argument {position}"
                if isinstance(arg, np.ndarray) and id(arg) not in self._inputs:
                    self._inputs[id(arg)] = ReadOnlyArray(device, arg, name)
                elif isinstance(arg, Output) and id(arg.expected) not in self._outputs:
                    array = GuardedArray(device, arg.size, arg.dtype, name, position, NUMPY_OFFSET)
                    self._outputs[id(arg.expected)] = array

    def _arguments(self, check: Check) -> list[Any]:
        """As an executable takes them."""
        return [self._argument(arg) for arg in check]

    def _argument(self, arg: Array | Output | float) -> Any:
        return self._buffer(arg).handle if isinstance(arg, Output | np.ndarray) else arg

    def _buffer(self, arg: Array | Output) -> Buffer:
        return (self._outputs[id(arg.expected)] if isinstance(arg, Output) else self._inputs[id(arg)]).buffer

    def run(self, executable: Executable, checks: Sequence[Check]) -> float:
        """Returns the largest error as a share of its bound. Raises `WrongResult` if a check fails."""
        worst = 0.0
        for check in checks:
            outputs = [arg for arg in check if isinstance(arg, Output)]
            for output in outputs:
                self._start(output)
            executable(self._device.stream, *self._arguments(check))
            worst = max([worst, *map(self._worst_share, outputs)])
            for arg in check:
                if isinstance(arg, np.ndarray):
                    self._inputs[id(arg)].require_unchanged()
        return worst

    def _start(self, output: Output) -> None:
        array, initial = self._outputs[id(output.expected)], output.initial
        if self._comparison(output) is None:
            array.write(initial)
        else:
            array.write_on_device(
                self._table(initial, output.dtype) if isinstance(initial, np.ndarray) else initial
            )

    def _worst_share(self, output: Output) -> float:
        array = self._outputs[id(output.expected)]
        if comparison := self._comparison(output):
            array.check_guards()
            if (share := comparison.worst_share(array.buffer)) <= 1:
                return share
        return output.compare(array.read())

    def _comparison(self, output: Output) -> DeviceComparison | None:
        """None for an output that is compared on the host."""
        if output not in self._comparisons:
            device, tables, made = self._device, (output.expected, output.bound), None
            is_large = output.size * output.dtype.itemsize >= on_device.MIN_BYTES
            dtypes = [output.dtype, *(table.dtype for table in tables)]
            is_wide = all(table.itemsize > 2 for table in tables)
            if is_large and is_wide and output.is_plain and DeviceComparison.is_possible(device, dtypes):
                copies = [(table, self._table(table, table.dtype)) for table in tables]
                made = DeviceComparison(device, output.dtype, copies, output.scale, output.pooling)
            self._comparisons[output] = made
        return self._comparisons[output]

    def _table(self, array: Array, dtype: np.dtype[Any]) -> Buffer:
        """An array of an output's on the device. Checks share them, and `_comparisons` keeps them alive."""
        if (key := (id(array), dtype.name)) not in self._tables:
            with np.errstate(over="ignore"):
                self._tables[key] = self._device.upload(array.astype(dtype, copy=False))
        return self._tables[key]

    def compare(self, reference: Executable, executable: Executable) -> None:
        """Raises `WrongResult` unless the two give the same results. For tasks with a `reference_config`."""
        raise NotImplementedError

    def single_run(self, executable: Executable) -> Callable[[], object]:
        """A function that only runs the first check's call, once, and waits for it."""
        arguments, device = self._arguments(self.checks[0]), self._device

        def once() -> None:
            executable(device.stream, *arguments)
            device.synchronize()

        return once

    @cached_property
    def _copied_arguments(self) -> list[list[Buffer | float]]:
        """The first check's, again for each further set. Nothing reads them back, so they have no guards."""
        return [list(map(self._copy_of, self.checks[0])) for _ in range(self._copies - 1)]

    def _copy_of(self, arg: Array | Output | float) -> Buffer | float:
        if not isinstance(arg, Output | np.ndarray):
            return arg
        source = self._buffer(arg)
        copy = self._device.allocate(source.nbytes)
        if source.nbytes:
            self._device.copy(self._device.stream, copy, source)
            self._device.wait(self._device.stream)
        return copy

    def timed(self, executable: Executable) -> Timed:
        calls = [self._arguments(self.checks[0]), *map(_handles, self._copied_arguments)]
        return rotating(self._device, executable, calls)

    def timed_at(self, offset: int, executable: Executable) -> Timed:
        """For the CPU: on one set of arrays, which start so many bytes into a cache line."""
        if offset not in self._placed:
            self._placed[offset] = [self._placed_at(offset, arg) for arg in self.checks[0]]
        return rotating(self._device, executable, [_handles(self._placed[offset])])

    def _placed_at(self, offset: int, arg: Array | Output | float) -> Buffer | float:
        if not isinstance(arg, Output | np.ndarray):
            return arg
        if (source := self._buffer(arg)).handle % host.CACHE_LINE == offset:
            return source
        copy = self._device.upload(host.aligned_bytes(offset + source.nbytes)[offset:])
        self._device.copy(self._device.stream, copy, source)
        return copy


def _handles(arguments: Sequence[Buffer | float]) -> list[Any]:
    return [arg.handle if isinstance(arg, Buffer) else arg for arg in arguments]
