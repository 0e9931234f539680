"""Runs a kernel on known inputs, and holds each output element to its own error bound.

A kernel also fails if it writes just outside an output, or changes an input.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.core.program import Array, Buffer
from tilewright.runtime.device import Device, Executable
from tilewright.runtime.timing import Timed, rotating
from tilewright.tuning.verify.guards import GuardedArray, ReadOnlyArray
from tilewright.tuning.verify.guards import WrongResult as WrongResult

_CHUNK = 1 << 15
# NumPy's large arrays start this far into a cache line, so a CPU kernel is timed on outputs that do too.
_OUTPUT_OFFSET = 16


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
        for check in checks:
            for position, arg in enumerate(check):
                name = f"argument {position}"
                if isinstance(arg, np.ndarray) and id(arg) not in self._inputs:
                    self._inputs[id(arg)] = ReadOnlyArray(device, arg, name)
                elif isinstance(arg, Output) and id(arg.expected) not in self._outputs:
                    array = GuardedArray(device, arg.size, arg.dtype, name, position, _OUTPUT_OFFSET)
                    self._outputs[id(arg.expected)] = array

    def _arguments(self, check: Check) -> list[Any]:
        """As an executable takes them."""
        return [self._argument(arg) for arg in check]

    def _argument(self, arg: Array | Output | float) -> Any:
        if isinstance(arg, Output):
            return self._outputs[id(arg.expected)].buffer.handle
        return self._inputs[id(arg)].buffer.handle if isinstance(arg, np.ndarray) else arg

    def run(self, executable: Executable, checks: Sequence[Check]) -> float:
        """Returns the largest error as a share of its bound. Raises `WrongResult` if a check fails."""
        worst = 0.0
        for check in checks:
            outputs = [(arg, self._outputs[id(arg.expected)]) for arg in check if isinstance(arg, Output)]
            for output, array in outputs:
                array.write(output.initial)
            executable(self._device.stream, *self._arguments(check))
            for output, array in outputs:
                worst = max(worst, output.compare(array.read()))
            for arg in check:
                if isinstance(arg, np.ndarray):
                    self._inputs[id(arg)].require_unchanged()
        return worst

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
        check = self.checks[0]
        values = [self._outputs[id(arg.expected)].host if isinstance(arg, Output) else arg for arg in check]
        return [
            [self._device.upload(value) if isinstance(value, np.ndarray) else value for value in values]
            for _ in range(self._copies - 1)
        ]

    def timed(self, executable: Executable) -> Timed:
        calls = [self._arguments(self.checks[0])]
        for copy in self._copied_arguments:
            calls.append([arg.handle if isinstance(arg, Buffer) else arg for arg in copy])
        return rotating(self._device, executable, calls)
