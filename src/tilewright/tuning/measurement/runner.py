"""Compiles, verifies and times candidates, inside a worker process."""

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
# Timing stops when a candidate is behind the best by this share, divided by the rounds that it has had.
_DROP_MARGIN = 0.3
# A candidate that would be the new best gets this many times the rounds, in case it was lucky.
_NEW_BEST_FACTOR = 3
# A candidate is timed only once if its first run takes this many times the reference trial's, and this long.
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
        self._task, self._timing = task, task.timing
        if threads:
            # For kernels that leave the count to OpenMP.
            os.environ["OMP_NUM_THREADS"] = str(threads)
        self._device = open_device(device, threads)
        start = time.perf_counter()
        _ = self._device.stream
        self.opening_seconds = time.perf_counter() - start
        self._verifier = task.verifier(self._device)
        self._warm_up = _FIRST_WARM_UP
        self._kept: tuple[Config, Executable] | None = None
        """The reference trial's executable or the leading finalist's, which is needed again and again."""
        self._compile_errors: dict[Kernel, str] = {}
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
            cache.compiled(key, partial(bytes, binary), name="a binary from the cluster")

    def compile(self, configs: Sequence[Config]) -> None:
        """Fills the cache in parallel, and waits, so that no compiler disturbs the timing."""

        def attempt(kernel: Kernel) -> None:
            try:
                self._device.compile(kernel)
            except CompileError as error:
                self._compile_errors[kernel] = str(error)

        self._compile_errors.clear()
        with ThreadPoolExecutor(min(host.cores(), self._timing.max_compilers or host.cores())) as pool:
            started: dict[Kernel, Future[None]] = {}
            for config in configs:
                for kernel in set(self.kernels([config])) - started.keys():
                    started[kernel] = pool.submit(attempt, kernel)
            for future in started.values():
                future.result()

    def load(self, config: Config) -> None:
        """Prepares a candidate for `probe`. A failure is left for `measure` to meet again and report."""
        self._loaded = None
        with suppress(*_FAILURES):
            executable = self._prepare(config)
            self._loaded = executable, self._verifier.single_run(executable)

    def probe(self) -> float:
        """The seconds of the loaded candidate's first run. As a separate call, it has its own timeout."""
        start = time.perf_counter()
        with suppress(*_FAILURES):
            if self._loaded:
                self._loaded[1]()
        self._probed = time.perf_counter() - start
        return self._probed

    def measure(self, config: Config, reference: Trial | None, best: float) -> Trial:
        """Verifies a candidate, and times it against the reference trial. `best` is the best score so far."""
        start = time.perf_counter()
        checks = self._verifier.checks
        loaded, self._loaded = self._loaded, None
        try:
            executable = loaded[0] if loaded else self._prepare(config)
            error = self._verifier.run(executable, checks[:1])
            seconds, score = self._time(executable, reference, best)
            # After many runs, so that state which one call leaves for the next is checked too.
            error = max(error, self._verifier.run(executable, checks[1:] or checks))
        except tuple(_FAILURES) as failure:
            status = next(status for kind, status in _FAILURES.items() if isinstance(failure, kind))
            return Trial(config, status, detail=str(failure), cost=time.perf_counter() - start)
        if replaces_reference(score, reference):
            self._kept = config, executable
        return Trial(config, "ok", seconds, error, "", time.perf_counter() - start, score)

    def verify(self, config: Config) -> str:
        """Why a candidate fails verification; empty if it passes."""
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
        """Finalists are compared in pairs, so that only two are in memory at a time."""
        rivals = [(leader, self._prepare_and_keep(leader)), (challenger, self._prepare(challenger))]
        timed = [self._verifier.timed(executable) for _, executable in rivals]
        times = time_in_turn(timed, self._timing.comparison_seconds, _WARM_UP)
        self._kept = rivals[1] if times[1] < times[0] else rivals[0]
        return self._kept[0]

    def _prepare(self, config: Config) -> Executable:
        for kernel in self._task.kernels(config) if self._compile_errors else ():
            if kernel in self._compile_errors:
                raise CompileError(self._compile_errors[kernel])
        return self._task.load(config, self._device)

    def _prepare_and_keep(self, config: Config) -> Executable:
        if self._kept is None or self._kept[0] != config:
            self._kept = None
            self._kept = config, self._prepare(config)
        return self._kept[1]

    def _time(self, executable: Executable, reference: Trial | None, best: float) -> tuple[float, float]:
        """The median time and the score, from rounds in which it alternates with the reference trial."""
        if reference and reference.time:
            slow = max(_SLOW_FACTOR * reference.time, _SLOW_SECONDS)
            if self._probed > slow and (seconds := self._verifier.timed(executable)(1)()) > slow:
                return seconds, seconds / reference.time * (reference.score or 0.0)
        executables = (
            [executable] if reference is None else [executable, self._prepare_and_keep(reference.config)]
        )
        rounds = timing_rounds([self._verifier.timed(rival) for rival in executables], self._warm_up)
        self._warm_up = _WARM_UP
        start = time.perf_counter()
        for count, times in enumerate(rounds, 1):
            score = times[0] if reference is None else times[0] / times[1] * (reference.score or 0.0)
            factor = _NEW_BEST_FACTOR if reference is not None and score < best else 1
            if (
                score > (1 + _DROP_MARGIN / count) * best
                or count >= factor * self._timing.rounds
                or time.perf_counter() - start > factor * self._timing.sampling_seconds
            ):
                break
        return times[0], score
