"""Runs a user's kernel on copies of its arguments, between guard zones, from the same state every time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array, Buffer, Launch
from tilewright.custom.arguments import Argument
from tilewright.custom.expectation import Expectation, Tolerance, finfo, is_inexact, same_bytes
from tilewright.custom.perturbation import Perturbation, perturbations
from tilewright.runtime.bandwidth import sweep
from tilewright.runtime.device import Clock, Device, Executable, Stream, Work
from tilewright.runtime.sources import read_kernel
from tilewright.runtime.timing import Timed
from tilewright.tuning.reference_check import WRITES_SKIPPED_ELEMENTS
from tilewright.tuning.verify import Check, Verifier, WrongResult

_GUARD_BYTES = 64 << 10
# What comes between runs may take far longer than they do.
_MAX_REPEATS = 16
_MAX_COLD_REPEATS = 3
# OpenCL drivers do not tell the size of a GPU's last cache.
_UNKNOWN_CACHE_BYTES = 128 << 20


@dataclass(frozen=True, eq=False)
class Workload:
    args: Sequence[Argument]
    labels: Sequence[str]
    expected: Mapping[int, Array]
    """Empty if the reference's results stand for it."""
    outputs: Sequence[int]
    """The arrays to compare with the reference's."""
    written: Sequence[int]
    """The arrays that the kernel may change."""
    tolerance: Tolerance
    cold: bool


class _Guarded:
    """An array on the device, with a guard zone on either side."""

    def __init__(self, device: Device, initial: Array, name: str, seed: int) -> None:
        self._device, self.initial, self.name = device, initial, name
        self._whole = device.allocate(initial.nbytes + 2 * _GUARD_BYTES)
        self.buffer = device.window(self._whole, _GUARD_BYTES, initial.nbytes)
        self._guard = _guard(initial.dtype, seed)
        self._offsets = 0, _GUARD_BYTES + initial.nbytes

    @cached_property
    def pristine(self) -> Buffer:
        return self._device.upload(self.initial)

    def reset(self, contents: Array | None = None) -> None:
        self._device.write(self._whole, self.initial if contents is None else contents, _GUARD_BYTES)
        for offset in self._offsets:
            self._device.write(self._whole, self._guard, offset)

    def read(self) -> Array:
        """Raises `WrongResult` if a guard has changed."""
        seen, size = np.empty_like(self._guard), self.initial.itemsize
        for offset in self._offsets:
            self._device.read(self._whole, seen, offset)
            if (changed := np.flatnonzero(seen != self._guard)).size:
                index = (offset - _GUARD_BYTES + changed[0 if offset else -1]) // size
                raise WrongResult(
                    f"it writes out of bounds, to element {index} of {self.initial.size} in {self.name}"
                )
        contents = np.empty_like(self.initial)
        self._device.read(self._whole, contents, _GUARD_BYTES)
        return contents


def _guard(dtype: np.dtype[Any], seed: int) -> Array:
    """Random bytes, so that a stray copy of another guard shows.

    Floats are signalling NaNs: arithmetic in place changes them, and a stray read spoils the result.
    """
    noise = np.random.default_rng(seed).integers(0, 256, _GUARD_BYTES, np.uint8)
    if is_inexact(dtype) and (limits := finfo(dtype)).bits in (16, 32, 64):
        words = noise.view(f"u{limits.bits // 8}")
        words &= (1 << limits.nmant - 1) - 1
        words |= ((1 << limits.nexp) - 1) << limits.nmant | 1
    return noise


def _same_elements(one: Array, other: Array) -> Array:
    """Bit for bit, so that a NaN equals itself."""
    return np.asarray(one.view(f"V{one.itemsize}") == other.view(f"V{one.itemsize}"))


class CustomVerifier(Verifier):
    def __init__(
        self, device: Device, workload: Workload, wired: Sequence[int], reference: Sequence[Launch]
    ) -> None:
        super().__init__(device, [()])
        self._workload, self._reference = workload, reference
        distinct: dict[int, _Guarded] = {}
        self._arrays: dict[int, _Guarded] = {}
        for place, arg in enumerate(workload.args):
            if isinstance(arg, np.ndarray):
                if id(arg) not in distinct:
                    distinct[id(arg)] = _Guarded(device, arg, workload.labels[place], place)
                self._arrays[place] = distinct[id(arg)]
        self._distinct = list(distinct.values())
        self._values = [
            self._arrays[place].buffer.handle if place in self._arrays else workload.args[place].item()
            for place in wired
        ]
        writable = [self._arrays[place] for place in workload.written]
        self._constant = [array for array in self._distinct if array not in writable]
        self._changed: dict[_Guarded, None] = {}
        """By any candidate so far."""

    def _arguments(self, check: Check) -> list[Any]:
        return self._values

    def get_ready(self, program: Executable) -> Callable[[], object]:
        _ = self._expectations
        self._reset()
        return super().get_ready(program)

    def _reset(self) -> None:
        for array in self._distinct:
            array.reset()

    def _outcome(self, program: Executable) -> dict[int, Array]:
        self._reset()
        program(self._device.stream, *self._values)
        contents = {array: array.read() for array in self._distinct}
        changed = [array for array, now in contents.items() if not same_bytes(now, array.initial)]
        for array in (array for array in changed if array in self._constant):
            raise WrongResult(f"it changes {array.name}, which is declared as an input")
        self._changed |= dict.fromkeys(changed)
        return {place: contents[array] for place, array in self._arrays.items()}

    def _movements(self, program: Executable, place: int, before: Array) -> Iterator[Iterator[Array]]:
        """How far an output moves when the inputs change slightly. Nothing runs until it is asked for."""
        wide = np.complex128 if before.dtype.kind == "c" else np.float64

        def movement(perturbation: Perturbation) -> Array:
            changed, step = perturbation
            after = self._after(
                program, {self._distinct[index]: each for index, each in changed.items()}, place
            )
            with np.errstate(all="ignore"):
                return np.asarray(np.abs(after.astype(wide) - before.astype(wide)) / step)

        for way in perturbations([each.initial for each in self._distinct]):
            yield map(movement, way)

    def _after(self, program: Executable, starts: Mapping[_Guarded, Array], place: int) -> Array:
        """One array after a run in which some start with other contents."""
        for array in self._distinct:
            array.reset(starts.get(array))
        program(self._device.stream, *self._values)
        after = self._arrays[place].read()
        self._reset()
        return after

    @cached_property
    def _expectations(self) -> dict[int, Expectation]:
        if expected := self._workload.expected:
            found, source = self._expecting(expected), "what is expected"
        else:
            found = self._results_of(self._device.prepare(self._reference))
            source = "what the default configuration leaves in them"
        if self._hold_already(found):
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

    def _hold_already(self, expectations: Mapping[int, Expectation]) -> bool:
        try:
            for place, expectation in expectations.items():
                expectation.compare(self._arrays[place].initial)
        except WrongResult:
            return False
        return True

    def run(self, program: Executable, checks: Sequence[Check]) -> float:
        expectations, outcome = self._expectations, self._outcome(program)
        try:
            return self._check(program, expectations, outcome)
        except WrongResult as mismatch:
            if not self._workload.expected and self._fills_a_gap(program, outcome):
                raise WrongResult(f"{mismatch}; {WRITES_SKIPPED_ELEMENTS}") from None
            raise

    def _fills_a_gap(self, program: Executable, outcome: Mapping[int, Array]) -> bool:
        """Whether it differs from the reference only in writing elements that the reference never writes."""
        reference = self._device.prepare(self._reference)
        theirs, merged, found = self._outcome(reference), dict(outcome), False
        for place in self._workload.outputs:
            array, ours = self._arrays[place], outcome[place]
            gaps = _same_elements(theirs[place], array.initial) & ~_same_elements(ours, array.initial)
            if gaps.any():
                # The reference may write what the array held already, so it gets something else to replace.
                marked = np.where(gaps, ours, array.initial)
                gaps &= _same_elements(self._after(reference, {array: marked}, place), marked)
                merged[place], found = np.where(gaps, theirs[place], ours), found or bool(gaps.any())
        with suppress(WrongResult):
            return found and self._check(program, self._expectations, merged) <= 1
        return False

    def compare(self, reference: Executable, program: Executable) -> None:
        if self._hold_already(expectations := self._results_of(reference)):
            raise WrongResult("it changes nothing")
        self._check(program, expectations, self._outcome(program))

    def _check(
        self, program: Executable, expectations: Mapping[int, Expectation], outcome: Mapping[int, Array]
    ) -> float:
        return max(
            expectation.compare(outcome[place], self._movements(program, place, outcome[place]))
            for place, expectation in expectations.items()
        )

    @cached_property
    def _evict(self) -> Work:
        device = self._device
        if device.info.kind != "cpu":
            return device.prepare([sweep(device.info, 2 * (device.info.cache_bytes or _UNKNOWN_CACHE_BYTES))])
        kernel = read_kernel(Path(__file__).with_name("kernels") / "evict.c", "evict", "Pq", {})
        return device.prepare([Launch(kernel, (each.buffer, each.buffer.nbytes)) for each in self._distinct])

    def timed(self, program: Executable) -> Timed:
        device, cold = self._device, self._workload.cold
        copies = [partial(device.copy, target=each.buffer, source=each.pristine) for each in self._changed]
        steps: list[Work] = [*copies, self._evict] if cold else [*copies]

        def before(stream: Stream) -> None:
            for step in steps:
                step(stream)

        def clock(repeats: int) -> Clock:
            count = min(repeats, _MAX_COLD_REPEATS if cold else _MAX_REPEATS)
            return device.clock_after(before, lambda stream: program(stream, *self._values), count)

        return clock
