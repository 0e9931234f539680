"""Runs a program on known inputs and holds each output element to its own error bound."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.core.errors import TuningError
from tilewright.core.program import Array, Buffer
from tilewright.runtime.device import Device, Executable
from tilewright.runtime.host import off_line_array
from tilewright.runtime.timing import Timed, rotating

_CHUNK = 1 << 15


class WrongResult(TuningError):
    """A kernel's output is outside its bound."""

    @classmethod
    def at(cls, index: int, got: float, want: float, bound: float) -> "WrongResult":
        return cls(f"element {index} is {got:.17g}, and should be {want:.17g} within {bound:.3g}")


@dataclass(frozen=True, eq=False)
class Output:
    """An argument that must go from `initial` to within `bound` of `scale * expected`.

    Where a NaN or an infinity is expected, it must be that. An infinite bound accepts anything.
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
    """Holds the checks' arguments on a device."""

    def __init__(self, device: Device, checks: Sequence[Check], copies: int = 1) -> None:
        self._device, self._copies = device, copies
        self.checks = checks
        # Checks share an input that is the same array, and an output that has the same expectation.
        self._buffers: dict[int, Buffer] = {}
        self._mirrors: dict[int, Array] = {}
        for arg in (arg for check in checks for arg in check):
            if isinstance(arg, np.ndarray) and id(arg) not in self._buffers:
                self._buffers[id(arg)] = device.upload(arg)
            elif isinstance(arg, Output) and id(arg.expected) not in self._buffers:
                # On the CPU the buffer is this array itself.
                self._mirrors[id(arg.expected)] = off_line_array(arg.size, arg.dtype)
                self._buffers[id(arg.expected)] = device.upload(self._mirrors[id(arg.expected)])

    def _arguments(self, check: Check) -> list[Any]:
        keyed = [arg.expected if isinstance(arg, Output) else arg for arg in check]
        return [self._buffers[id(arg)].handle if isinstance(arg, np.ndarray) else arg for arg in keyed]

    def run(self, program: Executable, checks: Sequence[Check]) -> float:
        """The largest error as a share of its bound. Raises `WrongResult` past 1."""
        worst = 0.0
        for check in checks:
            outputs = [(arg, id(arg.expected)) for arg in check if isinstance(arg, Output)]
            for output, key in outputs:
                with np.errstate(over="ignore"):
                    self._mirrors[key][:] = np.ravel(output.initial)
                self._device.write(self._buffers[key], self._mirrors[key])
            program(self._device.stream, *self._arguments(check))
            for output, key in outputs:
                self._device.read(self._buffers[key], self._mirrors[key])
                worst = max(worst, output.compare(self._mirrors[key]))
        return worst

    def compare(self, reference: Executable, program: Executable) -> None:
        """Raises `WrongResult` unless the two give the same results. For tasks that have a `reference`."""
        raise NotImplementedError

    def get_ready(self, program: Executable) -> Callable[[], object]:
        """A function that runs the first check's call once and waits, with nothing else left to do."""
        arguments, device = self._arguments(self.checks[0]), self._device

        def once() -> None:
            program(device.stream, *arguments)
            device.synchronize()

        return once

    @cached_property
    def _timed_calls(self) -> list[list[Any]]:
        """The first check's arguments, and copies of them."""
        check = self.checks[0]
        calls = [self._arguments(check)]
        for _ in range(self._copies - 1):
            arrays = [self._mirrors[id(arg.expected)] if isinstance(arg, Output) else arg for arg in check]
            copies = [self._device.upload(arg) if isinstance(arg, np.ndarray) else arg for arg in arrays]
            self._buffers |= {id(copy): copy for copy in copies if isinstance(copy, Buffer)}
            calls.append([copy.handle if isinstance(copy, Buffer) else copy for copy in copies])
        return calls

    def timed(self, program: Executable) -> Timed:
        return rotating(self._device, program, self._timed_calls)
