"""Runs a program on known inputs and holds each output element to its own error bound."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import TuningError
from tilewright.runtime.device import Buffer, Device, Program
from tilewright.runtime.kernel import Array
from tilewright.runtime.timing import Timed

_CHUNK = 1 << 15


class WrongResult(TuningError):
    """A kernel's output is outside its bound."""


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


Check = tuple[Array | Output | float, ...]
"""The arguments of one call."""


class Verifier:
    """Holds the checks' arguments on a device."""

    def __init__(self, device: Device, checks: Sequence[Check]) -> None:
        self._device = device
        self.checks = checks
        # Checks share an input that is the same array, and an output that has the same expectation.
        self._buffers: dict[int, Buffer] = {}
        self._mirrors: dict[int, Array] = {}
        for arg in (arg for check in checks for arg in check):
            if isinstance(arg, np.ndarray) and id(arg) not in self._buffers:
                self._buffers[id(arg)] = device.upload(arg)
            elif isinstance(arg, Output) and id(arg.expected) not in self._buffers:
                # On the CPU the buffer is this array itself.
                self._mirrors[id(arg.expected)] = np.empty(arg.expected.size, arg.dtype)
                self._buffers[id(arg.expected)] = device.upload(self._mirrors[id(arg.expected)])

    def _arguments(self, check: Check) -> list[Any]:
        keyed = [arg.expected if isinstance(arg, Output) else arg for arg in check]
        return [self._buffers[id(arg)].handle if isinstance(arg, np.ndarray) else arg for arg in keyed]

    def run(self, program: Program, checks: Sequence[Check]) -> float:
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
                worst = max(worst, _compare(self._mirrors[key], output))
        return worst

    def timed(self, program: Program) -> Timed:
        arguments = self._arguments(self.checks[0])
        return partial(self._device.clock, lambda stream: program(stream, *arguments))


def _compare(actual: Array, output: Output) -> float:
    worst = 0.0
    expected, bounds = output.expected.ravel(), output.bound.ravel()
    # In chunks, so that the temporaries stay in cache.
    for start in range(0, actual.size, _CHUNK):
        part = slice(start, start + _CHUNK)
        got, want, bound = actual[part], expected[part] * output.scale, bounds[part]
        with np.errstate(all="ignore"):
            share = np.abs(got - want) / bound
        if not share.max() <= 1:
            share[(got == want) | (np.isnan(got) & np.isnan(want)) | np.isinf(bound)] = 0
            if (bad := np.flatnonzero(~(share <= 1))).size:
                i = bad[0]
                raise WrongResult(
                    f"element {start + i} is {got[i]:.17g}, "
                    f"and should be {want[i]:.17g} within {bound[i]:.3g}"
                )
        worst = max(worst, float(share.max()))
    return worst
