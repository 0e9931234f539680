"""Verifies and times a Python kernel, which compiles at its first call and may return its results."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array, Buffer
from tilewright.custom.expectation import is_inexact
from tilewright.custom.host_copies import host_copy
from tilewright.custom.predicate import Predicate
from tilewright.custom.python.arrays import made_current, poison, results_in, spoilt
from tilewright.custom.python.candidate import Candidate, Launcher
from tilewright.custom.verifier import CustomVerifier, Workload
from tilewright.runtime.device import Device, Executable, Stream, Work
from tilewright.runtime.timing import Timed
from tilewright.tuning.verify import WrongResult


class _Replay:
    """A candidate's captured graph, which writes the arrays that the captured call returned."""

    def __init__(self, work: Work, returned: Any) -> None:
        self._work, self.returned = work, returned

    def __call__(self, stream: Stream, *values: Any) -> None:
        self._work(stream)


class PythonVerifier(CustomVerifier):
    def __init__(
        self, launcher: Launcher, workload: Workload, reference: Callable[[], Executable] | None
    ) -> None:
        super().__init__(launcher.device, workload, range(len(workload.args)), reference)
        self._launcher = launcher
        self._returned: Any = None
        """By the latest run."""
        self._keys: dict[tuple[Any, ...], list[Any]] = {}
        self._can_fail = False

    @property
    def values(self) -> Sequence[Any]:
        """What executables are given."""
        return self._values

    def _compile(self, executable: Executable) -> None:
        if isinstance(executable, Candidate) and not executable.is_compiled:
            self._reset()
            executable.compile(self._values)

    def single_run(self, executable: Executable) -> Callable[[], object]:
        self._compile(executable)
        return super().single_run(executable)

    def _results(self, executable: Any) -> list[Any]:
        """Those to check. An argument that is returned is checked as an argument, unless it is expected."""
        workload = self._workload
        if not workload.checks_returned:
            return []
        arguments = [] if workload.expected else self._launcher.arguments(self._values)
        return [
            each
            for each in results_in(executable.returned, self._keys)
            if not any(each is arg for arg in arguments)
        ]

    def _execute(self, executable: Any, start: Callable[[], object]) -> dict[int, Array]:
        self._compile(executable)
        if self._workload.checks_returned:
            # Memory that is allocated and never written must not hold an earlier candidate's right results.
            self._returned = None
            if isinstance(executable, Candidate):
                super()._execute(executable, start)
            # An expanded tensor cannot be filled.
            with suppress(RuntimeError), made_current(self._device, self._device.stream):
                poison(self._results(executable))
            self._device.synchronize()
        super()._execute(executable, start)
        self._returned = executable.returned
        results = self._results(executable) or self._written_in_place()
        return {
            position: np.array(host_copy(each, self._workload.label(position)), order="C")
            for position, each in enumerate(results, len(self._workload.args))
        }

    def _written_in_place(self) -> list[Array]:
        """If one result is expected and none is returned, the only array of its shape that has changed."""
        expected, first = self._workload.expected, len(self._workload.args)
        if expected.keys() != {first}:
            return []
        alike = [each for each in self._distinct if each.initial.shape == expected[first].shape]
        changed = [now for each in alike if (now := each.contents()) is not each.initial]
        return changed if len(changed) == 1 else []

    def _judge(self, executable: Executable, outcome: dict[int, Array]) -> float:
        error = super()._judge(executable, outcome)
        if (verify := self._workload.verify) and verify.takes_result and not verify.is_waived:
            self._can_fail = self._can_fail or self._fails_on_nonsense(verify)
        return error

    def _fails_on_nonsense(self, verify: Predicate) -> bool:
        """On arguments that no kernel has written, with a result that none has returned."""
        nonsense = spoilt(self._returned)
        # All that a flag can be changed to may be right.
        if any("bool" in str(getattr(each, "dtype", type(each))) for each in results_in(self._returned, {})):
            nonsense = None
        self._reset()
        try:
            verify.require(self._launcher.arguments(self._values), nonsense)
        except WrongResult:
            return True
        raise InputError("verify passes a result of nonsense too; have it return whether `result` is right")

    def _for_verify(self, outcome: dict[int, Array]) -> tuple[list[Any], Any]:
        return self._launcher.arguments(self._values), self._returned

    def timed(self, executable: Executable) -> Timed:
        assert isinstance(executable, Candidate)
        self._compile(executable)
        if executable.can_be_captured is None:
            executable.can_be_captured = self._can_be_captured(executable)
        if executable.can_be_captured:
            return super().timed(executable)
        # The base class's clock is the host's. It waits for every stream, so none need be made current.
        clock_after = partial(Device.clock_after, self._device)
        return self._timed_by(clock_after, lambda stream, *values: executable(None, *values))

    def _can_be_captured(self, candidate: Candidate) -> bool:
        """Whether a replay alone gives the right results, as it does not if some work went elsewhere."""
        if self._device.info.kind != "cuda" or not self._launcher.plan.graph:
            return False
        capture = import_module("tilewright.custom.python.capture")
        self._shift_numbers()
        with capture.captured(self._device, lambda stream: candidate(stream, *self._values)) as replay:
            self._device.synchronize()
            if replay is not None:
                with suppress(WrongResult):
                    self.run(_Replay(replay, candidate.returned), self.checks)
                    return True
        return False

    def _shift_numbers(self) -> None:
        """Moves the elements of all but arrays of indices by one place.

        Work that escapes a capture runs at once, and must not leave right values for the replay to find.
        """
        self._reset()
        for each in self._distinct:
            dtype = each.initial.dtype
            if each.initial.size > 1 and (is_inexact(dtype) or dtype.itemsize <= 2):
                rest = Buffer(each.pristine.handle, each.pristine.nbytes - dtype.itemsize)
                self._device.copy(self._device.stream, each.buffer, rest, (0, dtype.itemsize))
        self._device.synchronize()
