"""What the worker does with candidates: compile, verify, time."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from tilewright.core.errors import CompileError, DeviceError
from tilewright.core.program import Kernel
from tilewright.runtime import cache, host
from tilewright.runtime.device import Executable
from tilewright.runtime.registry import open_device
from tilewright.runtime.timing import time_in_turn, timing_rounds
from tilewright.tuning.records import Status, Trial, replaces_reference
from tilewright.tuning.space import Config
from tilewright.tuning.task import Pruned, Task
from tilewright.tuning.verify import WrongResult

_FIRST_WARM_UP = 0.05
_WARM_UP = 0.004
# A candidate is given up when it is this share behind the leader, divided by the turns it has had.
_HOPELESS = 0.3
# One that is about to take the lead gets this many times the turns, in case it was luck.
_LEADING_PATIENCE = 3
# One whose first run is this much slower than the anchor, and takes this long, is timed just once.
_SLOW_FACTOR, _SLOW_SECONDS = 3, 0.005
_FAILURES: dict[type[Exception], Status] = {
    Pruned: "pruned",
    CompileError: "compile_error",
    WrongResult: "wrong",
    DeviceError: "crash",
    MemoryError: "crash",
}


class TrialRunner:
    def __init__(self, task: Task, device: str, threads: int | None) -> None:
        self._task = task
        if threads:
            # For kernels that leave the count to OpenMP.
            os.environ["OMP_NUM_THREADS"] = str(threads)
        self._device = open_device(device, threads)
        start = time.perf_counter()
        _ = self._device.stream
        self.opening_seconds = time.perf_counter() - start
        self._verifier = task.verifier(self._device)
        self._warm_up = _FIRST_WARM_UP
        self._resident_candidate: tuple[Config, Executable] | None = None
        self._refused: dict[Kernel, str] = {}
        self._loaded: tuple[Executable, Callable[[], object]] | None = None
        self._probed = 0.0

    def kernels(self, configs: Sequence[Config]) -> list[Kernel]:
        found: list[Kernel] = []
        for config in configs:
            with suppress(Pruned):
                found += self._task.kernels(config)
        return found

    def keep(self, entries: Sequence[cache.Entry]) -> None:
        """Takes binaries that other machines have compiled."""
        for key, binary in entries:
            cache.compiled(key, partial(bytes, binary))

    def compile(self, configs: Sequence[Config]) -> None:
        """Fills the cache, in parallel. It has all ended on return, so no timing is disturbed."""

        def attempt(kernel: Kernel) -> None:
            try:
                self._device.compile(kernel)
            except CompileError as error:
                self._refused[kernel] = str(error)

        self._refused.clear()
        with ThreadPoolExecutor(min(host.cores(), self._task.timing.max_compilers or host.cores())) as pool:
            started: dict[Kernel, Future[None]] = {}
            for config in configs:
                for kernel in set(self.kernels([config])) - started.keys():
                    started[kernel] = pool.submit(attempt, kernel)
            for future in started.values():
                future.result()

    def load(self, config: Config) -> None:
        """Readies a candidate for `probe` and `measure`, which meets any failure again and reports it."""
        self._loaded = None
        with suppress(*_FAILURES):
            program = self._prepare(config)
            self._loaded = program, self._verifier.single_run(program)

    def probe(self) -> float:
        """The seconds of its first run, which is a call of its own so that the caller can bound it."""
        start = time.perf_counter()
        with suppress(*_FAILURES):
            if self._loaded:
                self._loaded[1]()
        self._probed = time.perf_counter() - start
        return self._probed

    def measure(self, config: Config, reference: Trial | None, best: float) -> Trial:
        """`best` is the leader's score."""
        start = time.perf_counter()
        checks = self._verifier.checks
        loaded, self._loaded = self._loaded, None
        try:
            program = loaded[0] if loaded else self._prepare(config)
            error = self._verifier.run(program, checks[:1])
            seconds, score = self._time(program, reference, best)
            # After many runs, so that state which one call leaves for the next is checked too.
            error = max(error, self._verifier.run(program, checks[1:] or checks))
        except tuple(_FAILURES) as failure:
            status = next(status for kind, status in _FAILURES.items() if isinstance(failure, kind))
            return Trial(config, status, detail=str(failure), cost=time.perf_counter() - start)
        if replaces_reference(score, reference):
            self._resident_candidate = config, program
        return Trial(config, "ok", seconds, error, "", time.perf_counter() - start, score)

    def verify(self, config: Config) -> str:
        """Verifies without timing. Empty if it passes."""
        try:
            self._verifier.run(self._prepare(config), self._verifier.checks)
        except tuple(_FAILURES) as failure:
            return str(failure) or "out of memory"
        return ""

    def agree(self, one: Config, other: Config) -> bool:
        """Whether `other` would pass if the results of `one` were the expected ones."""
        try:
            self._verifier.compare(self._prepare(one), self._prepare(other))
        except (CompileError, WrongResult):
            return False
        return True

    def faster_of(self, leader: Config, challenger: Config) -> Config:
        """The faster of two finalists. Two at a time keeps the memory small."""
        rivals = [(leader, self._resident(leader)), (challenger, self._prepare(challenger))]
        times = time_in_turn(
            [self._verifier.timed(program) for _, program in rivals],
            self._task.timing.comparison_seconds,
            _WARM_UP,
        )
        self._resident_candidate = rivals[times[1] < times[0]]
        return self._resident_candidate[0]

    def _prepare(self, config: Config) -> Executable:
        launches = self._task.build(config)
        for launch in launches:
            if launch.kernel in self._refused:
                raise CompileError(self._refused[launch.kernel])
        return self._device.prepare(launches)

    def _resident(self, config: Config) -> Executable:
        if self._resident_candidate is None or self._resident_candidate[0] != config:
            self._resident_candidate = None
            self._resident_candidate = config, self._prepare(config)
        return self._resident_candidate[1]

    def _time(self, program: Executable, reference: Trial | None, best: float) -> tuple[float, float]:
        """Time and score, from turns with the anchor."""
        if (
            reference
            and reference.time
            and self._probed > (slow := max(_SLOW_FACTOR * reference.time, _SLOW_SECONDS))
        ):
            seconds = self._verifier.timed(program)(1)()
            if seconds > slow:
                return seconds, seconds / reference.time * (reference.score or 0.0)
        programs = [program] if reference is None else [program, self._resident(reference.config)]
        rounds = timing_rounds([self._verifier.timed(rival) for rival in programs], self._warm_up)
        self._warm_up = _WARM_UP
        start = time.perf_counter()
        for count, times in enumerate(rounds, 1):
            score = times[0] if reference is None else times[0] / times[1] * (reference.score or 0.0)
            patience = _LEADING_PATIENCE if reference is not None and score < best else 1
            if (
                score > (1 + _HOPELESS / count) * best
                or count >= patience * self._task.timing.rounds
                or time.perf_counter() - start > patience * self._task.timing.sampling_seconds
            ):
                break
        return times[0], score
