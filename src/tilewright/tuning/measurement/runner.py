"""Compiles, verifies and times candidates, inside a worker process."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tilewright.core.errors import CompileError, DeviceError
from tilewright.core.program import Kernel
from tilewright.runtime import cache, host
from tilewright.runtime.device import Clock, Executable
from tilewright.runtime.registry import open_device
from tilewright.runtime.samples import QUIET_FACTOR
from tilewright.runtime.timing import warm_clock
from tilewright.tuning.measurement import sampling
from tilewright.tuning.measurement.sampling import Estimate
from tilewright.tuning.records import Status, Trial, replaces_reference
from tilewright.tuning.space import Config, config_key
from tilewright.tuning.task import Pruned, Task
from tilewright.tuning.verify import NUMPY_OFFSET, PYTORCH_OFFSET, WrongResult

# An idle device takes this long to reach its working clock rate.
_FIRST_WARM_UP = 0.05
# A candidate is timed only once if its first run takes this many times the reference trial's, and this long.
_SLOW_FACTOR, _SLOW_SECONDS = 3, 0.05
# More than one, so that the compilers get ahead of the trials.
_BEGUN_A_CALL = 2
_LONGEST_WAIT = 1e6
_FAILURES: dict[type[Exception], Status] = {
    Pruned: "pruned",
    CompileError: "compile_error",
    WrongResult: "wrong",
    DeviceError: "crash",
    MemoryError: "crash",
}


@dataclass
class _Kept:
    """A candidate that may be timed again."""

    executable: Executable
    clock: Clock
    seconds: float


def warm_up(device: str, threads: int | None, task_class: type[Task]) -> None:
    """The slow part of a worker's start, which serves any later search too. Unpickling imports the class."""
    _ = open_device(device, threads).stream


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
        self._varies_alignment = self._timing.varies_alignment and self._device.reads_host_memory
        self._warm_up, self._was_bursty = _FIRST_WARM_UP, False
        self._kept: dict[str, _Kept] = {}
        """By `config_key`: the reference trial and the leaders."""
        # One core is left for the timing, if that goes on meanwhile.
        cores = max(1, host.cores() - self._device.info.times_itself)
        self._closed = threading.Event()
        self._compilers = ThreadPoolExecutor(
            min(cores, self._timing.max_compilers or cores),
            initializer=partial(cache.write_until, self._closed),
        )
        self._compiling: dict[Kernel, Future[str]] = {}
        """Each gives the compiler's complaint, which is empty if there was none."""
        self._needs: dict[str, list[Future[str]]] = {}
        """Those of each candidate, by `config_key`."""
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

    def compile(self, configs: Sequence[Config], awaited: int, seconds: float) -> bool:
        """Returns whether the first `awaited` candidates are compiled within so many seconds.

        The others are begun while those keep it waiting, and a few of them in any case.
        """
        end, spare = time.perf_counter() + min(seconds, _LONGEST_WAIT), _BEGUN_A_CALL
        futures: list[Future[str]] = []
        for place, config in enumerate(configs):
            if (key := config_key(config)) not in self._needs:
                if time.perf_counter() > end:
                    return False
                if place >= awaited and (spare := spare - 1) < 0 and all(each.done() for each in futures):
                    break
                self._needs[key] = self._begin(config)
            if place < awaited:
                futures += self._needs[key]
        return not wait(futures, max(0.0, end - time.perf_counter())).not_done

    def _begin(self, config: Config) -> list[Future[str]]:
        if self._timing.has_slow_sources:
            return [self._compilers.submit(lambda: "".join(map(self._complaint, self.kernels([config]))))]
        kernels = self.kernels([config])
        for kernel in set(kernels) - self._compiling.keys():
            self._compiling[kernel] = self._compilers.submit(self._complaint, kernel)
        return [self._compiling[kernel] for kernel in kernels]

    def _complaint(self, kernel: Kernel) -> str:
        try:
            self._device.compile(kernel)
        except CompileError as error:
            return str(error)
        return ""

    def close(self) -> None:
        """Drops the compilations that have not begun, and on the CPU waits for the rest.

        Any that go on write nothing, since the caller may remove the cache once `tune` has returned.
        """
        self._compilers.shutdown(not self._device.info.times_itself, cancel_futures=True)
        self._closed.set()
        self._task.close()
        self._needs.clear()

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
        """Verifies a candidate, and times it against the reference trial. `best` is the best time so far."""
        start = time.perf_counter()
        checks = self._verifier.checks
        loaded, self._loaded = self._loaded, None
        try:
            executable = loaded[0] if loaded else self._prepare(config)
            error = self._verifier.run(executable, checks[:1])
            seconds, spread, disturbed, _ = self._time(config, executable, reference, best)
            # After many runs, so that state which one call leaves for the next is checked too.
            error = max(error, self._verifier.run(executable, checks[1:] or checks))
        except tuple(_FAILURES) as failure:
            self._kept.pop(config_key(config), None)
            status = next(status for kind, status in _FAILURES.items() if isinstance(failure, kind))
            return Trial(config, status, detail=str(failure), cost=time.perf_counter() - start)
        stays = reference is not None and not replaces_reference(seconds, reference)
        self._drop_all_but_leaders(reference.config if reference and stays else config)
        cost = time.perf_counter() - start
        return Trial(config, "ok", seconds, error, cost=cost, spread=spread, disturbed=disturbed)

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

    def time_finalists(self, finalists: Sequence[Trial], seconds: float) -> list[Estimate]:
        start = time.perf_counter()
        self.close()
        wanted = {config_key(each.config) for each in finalists}
        self._kept = {key: kept for key, kept in self._kept.items() if key in wanted}
        kept = [self._kept_of(each) for each in finalists]
        clocks, now = [each.clock for each in kept], time.perf_counter
        left = max(seconds - (now() - start), seconds / 2)
        if not self._varies_alignment:
            return sampling.time_finalists(clocks, left, now)
        return sampling.time_finalists_both_ways(
            clocks, lambda place: self._new_clock(kept[place].executable, PYTORCH_OFFSET), left, now
        )

    def _prepare(self, config: Config) -> Executable:
        for future in self._needs.get(config_key(config), ()):
            if complaint := future.result():
                raise CompileError(complaint)
        return self._task.load(config, self._device)

    def _new_clock(self, executable: Executable, offset: int = NUMPY_OFFSET) -> Clock:
        warm_up, self._warm_up = self._warm_up, 2 * sampling.SAMPLE_SECONDS
        timed = partial(self._verifier.timed_at, offset) if self._varies_alignment else self._verifier.timed
        return warm_clock(timed(executable), warm_up, sampling.SAMPLE_SECONDS)

    def _kept_of(self, trial: Trial) -> _Kept:
        if (key := config_key(trial.config)) not in self._kept:
            executable = self._prepare(trial.config)
            # A new worker learns from a checked run which arrays to restore between timed ones.
            self._verifier.run(executable, self._verifier.checks[:1])
            self._kept[key] = _Kept(executable, self._new_clock(executable), trial.seconds)
        return self._kept[key]

    def _drop_all_but_leaders(self, reference: Config) -> None:
        """With the next candidate, no more are then in memory than in the finals."""
        order = sorted(self._kept, key=lambda key: (key != config_key(reference), self._kept[key].seconds))
        self._kept = {key: self._kept[key] for key in order[: self._timing.max_finalists - 1]}

    def _time(self, config: Config, executable: Executable, reference: Trial | None, best: float) -> Estimate:
        slow = max(_SLOW_FACTOR * reference.seconds, _SLOW_SECONDS) if reference else self._probed
        if self._probed > slow and (seconds := self._verifier.timed(executable)(1)()) > slow:
            return Estimate(seconds, QUIET_FACTOR - 1, False)
        clock, now = self._new_clock(executable), time.perf_counter
        if reference is None:
            estimate = sampling.time_first(clock, self._timing, now)
        else:
            clocks = clock, self._kept_of(reference).clock
            estimate = sampling.time_candidate(clocks, reference, best, self._timing, now, self._was_bursty)
        self._was_bursty = estimate.bursty
        self._kept[config_key(config)] = _Kept(executable, clock, estimate.seconds)
        return estimate
