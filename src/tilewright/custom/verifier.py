"""Verifies and times a user's kernel, on guarded copies of its arguments that every run finds the same."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array, Buffer, Launch
from tilewright.core.signature import Shape
from tilewright.custom.arguments import HostArgument
from tilewright.custom.expectation import Expectation, Tolerance, is_inexact, same_bytes
from tilewright.custom.perturbation import Perturbation, perturbations
from tilewright.custom.predicate import Predicate
from tilewright.custom.snapshots import Snapshots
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
    """The arguments that a user's kernel is run on, and what it must make of them.

    What a Python kernel returns has the positions after those of its arguments.
    """

    args: Sequence[HostArgument]
    labels: Sequence[str]
    expected: Mapping[int, Array]
    """By position. If empty, and with no `verify`, the reference configuration's results are expected."""
    outputs: Sequence[int]
    """The arrays to compare with the reference's."""
    written: Sequence[int]
    """The arrays that the kernel may change."""
    tolerance: Tolerance
    cold: bool
    """Whether each timed run finds the arrays out of the device's caches."""
    verify: Predicate | None = None
    checks_returned: bool = False
    """Whether what a Python kernel returns is among its results."""
    axes: Mapping[int, Shape] = field(default_factory=dict)
    """By position, an array's axes in the order of memory. By default it is row-major."""

    @property
    def needs_reference(self) -> bool:
        return not self.expected and self.verify is None

    @property
    def verified(self) -> list[int]:
        """The arrays that are known to be outputs. `verify` does not say which it reads."""
        return [] if self.verify else list(self.expected or self.outputs)

    def label(self, place: int) -> str:
        number = place - len(self.args)
        return (
            self.labels[place]
            if number < 0
            else f"returned value {number}"
            if number
            else "the returned value"
        )


class _Argument(GuardedArray):
    """One of the user's arrays on the device. `initial` is the user's own, and is never written."""

    def __init__(self, device: Device, initial: Array, name: str, seed: int, axes: Shape | None) -> None:
        super().__init__(device, initial.size, initial.dtype, name, seed)
        self.initial, self._axes = initial, tuple(range(initial.ndim)) if axes is None else axes

    @property
    def with_guards(self) -> Buffer:
        return self._whole

    @cached_property
    def pristine(self) -> Buffer:
        return self._device.upload(self.initial.transpose(self._axes))

    def fill(self, contents: Array) -> None:
        self.write(contents.transpose(self._axes))

    def contents(self) -> Array:
        """A copy, or `initial` itself if the array is unchanged."""
        stored = self.initial.transpose(self._axes)
        if same_bytes(now := self.read(), stored):
            return self.initial
        return now.reshape(stored.shape).transpose(np.argsort(self._axes)).copy()


def _same_elements(one: Array, other: Array) -> Array:
    """Bit for bit, so that a NaN equals itself."""
    return np.asarray(one.view(f"V{one.itemsize}") == other.view(f"V{one.itemsize}"))


class CustomVerifier(Verifier):
    """There is one check, the workload's. `passed` are the positions of the arguments that launches take."""

    def __init__(
        self,
        device: Device,
        workload: Workload,
        passed: Sequence[int],
        reference: Callable[[], Executable] | None,
    ) -> None:
        super().__init__(device, [()])
        self._workload, self._reference = workload, reference
        distinct: dict[int, _Argument] = {}
        self._arrays: dict[int, _Argument] = {}
        for place, arg in enumerate(workload.args):
            if isinstance(arg, np.ndarray):
                if id(arg) not in distinct:
                    distinct[id(arg)] = _Argument(
                        device, arg, workload.labels[place], place, workload.axes.get(place)
                    )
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
        self._expectations_by_types: dict[tuple[np.dtype[Any], ...], dict[int, Expectation]] = {}

    def _arguments(self, check: Check) -> list[Any]:
        return self._values

    def single_run(self, executable: Executable) -> Callable[[], object]:
        self._require_a_test()
        self._reset()
        return super().single_run(executable)

    @cached_property
    def _snapshots(self) -> Snapshots | None:
        buffers = [each.with_guards for each in self._distinct]
        if not Snapshots.are_worthwhile(self._device, sum(each.nbytes for each in buffers)):
            return None
        self._fill({})
        return Snapshots(self._device, buffers)

    def _fill(self, starts: Mapping[_Argument, Array]) -> None:
        for array in self._distinct:
            array.fill(starts.get(array, array.initial))

    def _reset(self) -> None:
        # A Python kernel may use any stream.
        self._device.synchronize()
        if self._snapshots:
            self._snapshots.restore()
        else:
            self._fill({})
        self._device.synchronize()

    def _execute(self, executable: Executable, start: Callable[[], object]) -> dict[int, Array]:
        """Runs it once, after `start` has filled the arrays. Returns what it returned, by position."""
        start()
        executable(self._device.stream, *self._values)
        self._device.synchronize()
        return {}

    def _outcome(self, executable: Executable) -> dict[int, Array]:
        """Every array after one run, by position."""
        return self._execute(executable, self._reset) | self._read()

    def _read(self) -> dict[int, Array]:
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
        returned = self._execute(executable, partial(self._fill, starts))
        after = returned[place] if place in returned else self._arrays[place].contents()
        self._reset()
        return after

    def _load_reference(self) -> Executable:
        assert self._reference is not None
        return self._reference()

    @cached_property
    def _expected(self) -> Mapping[int, Array]:
        return self._workload.expected or self._results_of(self._load_reference())

    def _expectations(self, outcome: Mapping[int, Array]) -> dict[int, Expectation]:
        """The tolerance of a returned value follows its type, which only a run can tell."""
        workload, expected = self._workload, self._expected
        sources = {**expected, **outcome} if workload.expected else expected
        types = {
            place: (self._arrays[place].initial if place in self._arrays else sources[place]).dtype
            for place in expected
        }
        if (key := tuple(types.values())) not in self._expectations_by_types:
            self._expectations_by_types[key] = self._expecting(expected, types)
        return self._expectations_by_types[key]

    def _require_a_test(self) -> None:
        if self._passes_untouched:
            workload = self._workload
            state = "hold what the default configuration leaves in them"
            if not workload.needs_reference:
                state = "pass verify" if workload.verify else "hold what is expected"
            raise InputError(
                f"the arrays already {state}, so a kernel that does nothing would pass; "
                "pass outputs that hold something else, and inputs that are not zeros"
            )

    @cached_property
    def _passes_untouched(self) -> bool:
        if (verify := self._workload.verify) is None:
            return self._hold_initially(self._expectations({}))
        if not verify.takes_result and not verify.is_waived:
            self._reset()
            with suppress(WrongResult):
                verify.require(
                    *self._for_verify({place: each.initial for place, each in self._arrays.items()})
                )
                return True
        return False

    def _for_verify(self, outcome: dict[int, Array]) -> tuple[list[Any], Any]:
        """The arguments after a run, which `verify` may change, and what the run returned."""
        args = self._workload.args
        return [
            outcome[place].copy() if place in outcome else arg.item() for place, arg in enumerate(args)
        ], None

    def _results_of(self, reference: Executable) -> dict[int, Array]:
        outcome = self._outcome(reference)
        places = [*self._workload.outputs, *(place for place in outcome if place not in self._arrays)]
        for place in places:
            if is_inexact((values := outcome[place]).dtype) and values.size and np.isnan(values).all():
                raise WrongResult(f"it leaves only NaNs in {self._workload.label(place)}")
        return {place: outcome[place] for place in places}

    def _expecting(
        self, expected: Mapping[int, Array], types: Mapping[int, np.dtype[Any]]
    ) -> dict[int, Expectation]:
        workload = self._workload
        # Where there are floats, a tolerance is meant for them alone.
        tolerant = [place for place in expected if is_inexact(types[place])] or list(expected)
        return {
            place: Expectation(
                workload.label(place),
                values,
                types[place],
                workload.tolerance if place in tolerant else Tolerance(),
                exact_zeros=bool(workload.expected),
            )
            for place, values in expected.items()
        }

    def _hold_initially(self, expectations: Mapping[int, Expectation]) -> bool:
        if expectations.keys() - self._arrays.keys():
            return False
        try:
            for place, expectation in expectations.items():
                expectation.compare(self._arrays[place].initial)
        except WrongResult:
            return False
        return True

    def run(self, executable: Executable, checks: Sequence[Check]) -> float:
        self._require_a_test()
        returned = self._execute(executable, self._reset)
        # They show the arguments alone.
        snapshots = None if self._judges_returned() else self._snapshots
        if snapshots and (error := snapshots.known_error()) is not None:
            return error
        outcome = returned | self._read()
        snapshot = snapshots.take([each.with_guards for each in self._changed]) if snapshots else ()
        error = self._judge(executable, outcome)
        if snapshots:
            snapshots.keep(snapshot, error)
        return error

    def _judges_returned(self) -> bool:
        if verify := self._workload.verify:
            return verify.takes_result
        return bool(self._expected.keys() - self._arrays.keys())

    def _judge(self, executable: Executable, outcome: dict[int, Array]) -> float:
        if verify := self._workload.verify:
            verify.require(*self._for_verify(outcome))
            return 0.0
        try:
            return self._check(executable, self._expectations(outcome), outcome)
        except WrongResult as mismatch:
            if not self._workload.expected and self._only_writes_skipped_elements(executable, outcome):
                raise WrongResult(f"{mismatch}; {WRITES_SKIPPED_ELEMENTS}") from None
            raise

    def _only_writes_skipped_elements(self, executable: Executable, outcome: Mapping[int, Array]) -> bool:
        """Whether it differs from the reference only in writing elements that the reference never writes."""
        reference = self._load_reference()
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
            return found and self._check(executable, self._expectations(merged), merged) <= 1
        return False

    def compare(self, reference: Executable, executable: Executable) -> None:
        results = self._results_of(reference)
        expectations = self._expecting(results, {place: each.dtype for place, each in results.items()})
        if self._hold_initially(expectations):
            raise WrongResult("it changes nothing")
        self._check(executable, expectations, self._outcome(executable))

    def _check(
        self, executable: Executable, expectations: Mapping[int, Expectation], outcome: Mapping[int, Array]
    ) -> float:
        for place in expectations.keys() - self._arrays.keys():
            label, shape = self._workload.label(place), expectations[place].shape
            if place not in outcome:
                raise WrongResult(
                    f"{label} is missing; if it writes an argument, expect that, as {{0: y}} does"
                )
            if outcome[place].shape != shape:
                raise WrongResult(f"{label} has shape {outcome[place].shape}, and should have {shape}")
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
        return self._timed_by(self._device.clock_after, executable)

    def _timed_by(self, clock_after: Callable[[Work, Work, int], Clock], executable: Executable) -> Timed:
        device, cold = self._device, self._workload.cold
        copies = [partial(device.copy, target=each.buffer, source=each.pristine) for each in self._changed]
        steps: list[Work] = [*copies, self._evict] if cold else [*copies]

        def before(stream: Stream) -> None:
            for step in steps:
                step(stream)

        def clock(repeats: int) -> Clock:
            count = min(repeats, _MAX_COLD_REPEATS if cold else _MAX_REPEATS)
            return clock_after(before, lambda stream: executable(stream, *self._values), count)

        return clock
