"""Verifies and times a user's kernel, on guarded copies of its arguments that every run finds the same."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array, Buffer, Launch
from tilewright.custom.arguments import HostArgument
from tilewright.custom.expectation import Expectation, Tolerance, is_inexact, same_bytes
from tilewright.custom.perturbation import Perturbation, perturbations
from tilewright.runtime.bandwidth import sweep
from tilewright.runtime.device import Clock, Device, Executable, Stream, Work
from tilewright.runtime.sources import read_kernel
from tilewright.runtime.timing import Timed
from tilewright.tuning.reference_check import WRITES_SKIPPED_ELEMENTS
from tilewright.tuning.verify import Check, Verifier, WrongResult
from tilewright.tuning.verify.guards import GuardedArray

# Runs in one timing sample. Restoring the arrays between them may take far longer than they do.
_MAX_REPEATS = 16
_MAX_COLD_REPEATS = 3
# OpenCL drivers do not tell the size of a GPU's last cache.
_UNKNOWN_CACHE_BYTES = 128 << 20


@dataclass(frozen=True, eq=False)
class Workload:
    """The arguments that a user's kernel is run on, and what it must make of them."""

    args: Sequence[HostArgument]
    labels: Sequence[str]
    expected: Mapping[int, Array]
    """By position. If empty, the reference configuration's results are expected."""
    outputs: Sequence[int]
    """The arrays to compare with the reference's."""
    written: Sequence[int]
    """The arrays that the kernel may change."""
    tolerance: Tolerance
    cold: bool
    """Whether each timed run finds the arrays out of the device's caches."""


class _Argument(GuardedArray):
    """One of the user's arrays on the device. `initial` is the user's own, and is never written."""

    def __init__(self, device: Device, initial: Array, name: str, seed: int) -> None:
        super().__init__(device, initial.size, initial.dtype, name, seed)
        self.initial = initial

    @cached_property
    def pristine(self) -> Buffer:
        return self._device.upload(self.initial)

    def contents(self) -> Array:
        """A copy, or `initial` itself if the array is unchanged."""
        now = self.read()
        return self.initial if same_bytes(now, self.initial) else now.reshape(self.initial.shape).copy()


def _same_elements(one: Array, other: Array) -> Array:
    """Bit for bit, so that a NaN equals itself."""
    return np.asarray(one.view(f"V{one.itemsize}") == other.view(f"V{one.itemsize}"))


class CustomVerifier(Verifier):
    """There is one check, the workload's. `passed` are the positions of the arguments that launches take."""

    def __init__(
        self, device: Device, workload: Workload, passed: Sequence[int], reference: Sequence[Launch]
    ) -> None:
        super().__init__(device, [()])
        self._workload, self._reference = workload, reference
        distinct: dict[int, _Argument] = {}
        self._arrays: dict[int, _Argument] = {}
        for place, arg in enumerate(workload.args):
            if isinstance(arg, np.ndarray):
                if id(arg) not in distinct:
                    distinct[id(arg)] = _Argument(device, arg, workload.labels[place], place)
                self._arrays[place] = distinct[id(arg)]
        self._distinct = list(distinct.values())
        self._values = [
            self._arrays[place].buffer.handle if place in self._arrays else workload.args[place].item()
            for place in passed
        ]
        writable = [self._arrays[place] for place in workload.written]
        self._constant = [array for array in self._distinct if array not in writable]
        self._changed: dict[_Argument, None] = {}
        """The arrays that any candidate has changed so far, which are restored before each timed run."""

    def _arguments(self, check: Check) -> list[Any]:
        return self._values

    def single_run(self, executable: Executable) -> Callable[[], object]:
        _ = self._expectations
        self._reset()
        return super().single_run(executable)

    def _reset(self) -> None:
        for array in self._distinct:
            array.write(array.initial)

    def _outcome(self, executable: Executable) -> dict[int, Array]:
        """Every array after one run, by position."""
        self._reset()
        executable(self._device.stream, *self._values)
        contents = {array: array.contents() for array in self._distinct}
        changed = [array for array, now in contents.items() if now is not array.initial]
        for array in changed:
            if array in self._constant:
                raise WrongResult.changed_input(array.name)
        self._changed |= dict.fromkeys(changed)
        return {place: contents[array] for place, array in self._arrays.items()}

    def _movements(self, executable: Executable, place: int, before: Array) -> Iterator[Iterator[Array]]:
        """How far an output moves when the inputs change slightly. Nothing runs until it is asked for."""
        wide = np.complex128 if before.dtype.kind == "c" else np.float64

        def movement(perturbation: Perturbation) -> Array:
            changed, step = perturbation
            after = self._after(
                executable, {self._distinct[index]: each for index, each in changed.items()}, place
            )
            with np.errstate(all="ignore"):
                return np.asarray(np.abs(after.astype(wide) - before.astype(wide)) / step)

        for way in perturbations([each.initial for each in self._distinct]):
            yield map(movement, way)

    def _after(self, executable: Executable, starts: Mapping[_Argument, Array], place: int) -> Array:
        """One array after a run in which some start with other contents."""
        for array in self._distinct:
            array.write(starts.get(array, array.initial))
        executable(self._device.stream, *self._values)
        after = self._arrays[place].contents()
        self._reset()
        return after

    @cached_property
    def _expectations(self) -> dict[int, Expectation]:
        if expected := self._workload.expected:
            found, source = self._expecting(expected), "what is expected"
        else:
            found = self._results_of(self._device.prepare(self._reference))
            source = "what the default configuration leaves in them"
        if self._hold_initially(found):
            raise InputError(
                f"the arrays already hold {source}, so a kernel that does nothing would pass; "
                "pass outputs that hold something else, and inputs that are not zeros"
            )
        return found

    def _results_of(self, reference: Executable) -> dict[int, Expectation]:
        outcome = self._outcome(reference)
        for place in self._workload.outputs:
            if is_inexact((values := outcome[place]).dtype) and values.size and np.isnan(values).all():
                raise WrongResult(f"it leaves only NaNs in {self._workload.labels[place]}")
        return self._expecting({place: outcome[place] for place in self._workload.outputs})

    def _expecting(self, expected: Mapping[int, Array]) -> dict[int, Expectation]:
        workload = self._workload
        # Where there are floats, a tolerance is meant for them alone.
        tolerant = [place for place in expected if is_inexact(workload.args[place].dtype)] or list(expected)
        return {
            place: Expectation(
                workload.labels[place],
                values,
                workload.args[place].dtype,
                workload.tolerance if place in tolerant else Tolerance(),
                exact_zeros=bool(workload.expected),
            )
            for place, values in expected.items()
        }

    def _hold_initially(self, expectations: Mapping[int, Expectation]) -> bool:
        try:
            for place, expectation in expectations.items():
                expectation.compare(self._arrays[place].initial)
        except WrongResult:
            return False
        return True

    def run(self, executable: Executable, checks: Sequence[Check]) -> float:
        expectations, outcome = self._expectations, self._outcome(executable)
        try:
            return self._check(executable, expectations, outcome)
        except WrongResult as mismatch:
            if not self._workload.expected and self._only_writes_skipped_elements(executable, outcome):
                raise WrongResult(f"{mismatch}; {WRITES_SKIPPED_ELEMENTS}") from None
            raise

    def _only_writes_skipped_elements(self, executable: Executable, outcome: Mapping[int, Array]) -> bool:
        """Whether it differs from the reference only in writing elements that the reference never writes."""
        reference = self._device.prepare(self._reference)
        theirs, merged, found = self._outcome(reference), dict(outcome), False
        for place in self._workload.outputs:
            array, ours = self._arrays[place], outcome[place]
            gaps = _same_elements(theirs[place], array.initial) & ~_same_elements(ours, array.initial)
            if gaps.any():
                # The reference may have written the initial value. Run it on other values to tell.
                marked = np.where(gaps, ours, array.initial)
                gaps &= _same_elements(self._after(reference, {array: marked}, place), marked)
                merged[place], found = np.where(gaps, theirs[place], ours), found or bool(gaps.any())
        with suppress(WrongResult):
            return found and self._check(executable, self._expectations, merged) <= 1
        return False

    def compare(self, reference: Executable, executable: Executable) -> None:
        if self._hold_initially(expectations := self._results_of(reference)):
            raise WrongResult("it changes nothing")
        self._check(executable, expectations, self._outcome(executable))

    def _check(
        self, executable: Executable, expectations: Mapping[int, Expectation], outcome: Mapping[int, Array]
    ) -> float:
        return max(
            expectation.compare(outcome[place], self._movements(executable, place, outcome[place]))
            for place, expectation in expectations.items()
        )

    @cached_property
    def _evict(self) -> Work:
        device = self._device
        if device.info.kind != "cpu":
            return device.prepare([sweep(device.info, 2 * (device.info.cache_bytes or _UNKNOWN_CACHE_BYTES))])
        kernel = read_kernel(Path(__file__).with_name("kernels") / "evict.c", "evict", "Pq", {})
        return device.prepare([Launch(kernel, (each.buffer, each.buffer.nbytes)) for each in self._distinct])

    def timed(self, executable: Executable) -> Timed:
        device, cold = self._device, self._workload.cold
        copies = [partial(device.copy, target=each.buffer, source=each.pristine) for each in self._changed]
        steps: list[Work] = [*copies, self._evict] if cold else [*copies]

        def before(stream: Stream) -> None:
            for step in steps:
                step(stream)

        def clock(repeats: int) -> Clock:
            count = min(repeats, _MAX_COLD_REPEATS if cold else _MAX_REPEATS)
            return device.clock_after(before, lambda stream: executable(stream, *self._values), count)

        return clock
