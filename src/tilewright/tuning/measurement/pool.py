"""The workers of one search: one for each device, which runs one trial at a time."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from tilewright.core.errors import InputError
from tilewright.runtime import host, registry
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.registry import open_device
from tilewright.tuning.measurement.runner import TrialRunner, warm_up
from tilewright.tuning.measurement.worker import Crashed, Hung, Lost, OutOfTime, WarmUp, Worker
from tilewright.tuning.records import Trial
from tilewright.tuning.space import Config, config_key
from tilewright.tuning.task import Task

COMPILE_SECONDS = 60.0
_MAX_THREADS = 512
# A candidate is blamed once this many of a cluster's workers have been lost while running it.
_MAX_LOSSES = 3


class DeviceWorker(Protocol):
    """A `Worker` that serves a `TrialRunner`, here or on another machine."""

    opening_seconds: float

    def call(self, method: str, *arguments: object, timeout: float, deadline: float) -> Any: ...

    def stop(self) -> None: ...


Shares = Mapping[DeviceWorker, Sequence[Config]]


class WorkerPool:
    def __init__(self, task: Task, info: DeviceInfo, names: Sequence[str]) -> None:
        devices = [open_device(name) for name in names if info.kind == "cuda"]
        for device in devices:
            # A worker is another process, and cannot ask for it when it runs out.
            device.release_cached_memory()
        self._is_shared = not any(device.is_exclusive for device in devices)
        self._keeps = task.keeps_worker and self._is_shared
        self._local = [self._new_worker(task, name, info.threads) for name in names]
        self._workers: list[DeviceWorker] = [*self._local]
        self.compiles_ahead = info.times_itself and len(names) == 1
        """Whether later candidates compile during a trial, which then cannot disturb it."""
        self._threads = ThreadPoolExecutor(_MAX_THREADS)
        self._busy: set[Future[Any]] = set()

    def _new_worker(self, task: Task, name: str, threads: int | None) -> Worker:
        first = WarmUp(partial(warm_up, name, threads, type(task)), task.timing.handover)
        return Worker(TrialRunner, task, name, threads, label=name, warm_up=first if self._keeps else None)

    def workers(self) -> Sequence[DeviceWorker]:
        """The workers that can be used now."""
        return self._workers

    @property
    def compilers(self) -> int:
        """How many kernels compile at once."""
        return host.cores()

    @property
    def opening_seconds(self) -> float:
        """What this process will take to open the device, if it must wait until the workers have gone."""
        if self._is_shared:
            return 0.0
        return max((worker.opening_seconds for worker in self._workers), default=0.0)

    def run(
        self,
        batch: Sequence[Config],
        attempt: Callable[[Config], Callable[[DeviceWorker], Trial]],
        seconds: float,
        deadline: float,
        ahead: Sequence[Config] = (),
    ) -> Iterator[Trial]:
        """Yields a trial for each configuration, as they end. A lost worker's share goes to the others.

        `attempt(config)` is called in this thread when that trial is due, and its result in another thread.
        Compiling may take `seconds`, and at `deadline` it is ended by force. `ahead` will be asked for next.
        """
        waiting, losses, late = list(batch), defaultdict[str, set[str]](set), False
        while waiting and not late:
            workers = self.workers()[: len(waiting)]
            shares = {worker: deque(waiting[first :: len(workers)]) for first, worker in enumerate(workers)}
            waiting = []
            self._compile(shares, ahead, seconds, deadline)
            running = {self._start(attempt(share[0]), worker): worker for worker, share in shares.items()}
            while running:
                future = wait(running, return_when=FIRST_COMPLETED).done.pop()
                share = shares[worker := running.pop(future)]
                try:
                    yield future.result()
                except OutOfTime:
                    late = True
                except Lost as loss:
                    # The message names the worker, so the set counts distinct workers.
                    losses[key := config_key(share[0])].add(str(loss))
                    if len(losses[key]) == _MAX_LOSSES:
                        yield Trial(share.popleft(), "crash", detail=f"{_MAX_LOSSES} times, {loss}")
                    waiting += share
                else:
                    share.popleft()
                    if share:
                        running[self._start(attempt(share[0]), worker)] = worker
        if late:
            raise OutOfTime

    def _compile(self, shares: Shares, ahead: Sequence[Config], seconds: float, deadline: float) -> None:
        requests = {worker: ([*share, *ahead], len(share), seconds) for worker, share in shares.items()}
        if False in self._on_each(requests, "compile", deadline).values():
            raise OutOfTime

    def _on_each(
        self, arguments: Mapping[DeviceWorker, tuple[object, ...]], method: str, deadline: float
    ) -> dict[DeviceWorker, Any]:
        """Calls the workers in parallel. One that fails gives None: the trials then find the cause."""

        def call(worker: DeviceWorker) -> Any:
            with suppress(Crashed, Hung, Lost):
                return worker.call(method, *arguments[worker], timeout=COMPILE_SECONDS, deadline=deadline)

        futures = {worker: self._start(call, worker) for worker in arguments}
        return {worker: future.result() for worker, future in futures.items()}

    def _start(self, work: Callable[[DeviceWorker], Any], worker: DeviceWorker) -> Future[Any]:
        self._busy = {future for future in self._busy if not future.done()}
        self._busy.add(future := self._threads.submit(work, worker))
        return future

    def settle(self) -> None:
        """Waits for the calls that are still running, which the deadline will end."""
        wait(self._busy)

    def release(self) -> None:
        """After a search that ended in good order: its workers may serve the next one."""
        for worker in self._local if self._keeps else ():
            worker.release()

    def _stop(self) -> None:
        for worker in self._workers:
            worker.stop()

    def close(self) -> None:
        self._stop()
        # A thread may have been about to start a worker.
        while wait(self._busy, 0.05).not_done:
            self._stop()
        self._stop()
        self._threads.shutdown()


def primary_device(device: object, devices: object) -> object:
    """The device that an operator is built on: `device`, or else the first of `devices`."""
    listed = isinstance(devices, list | tuple) and devices
    return listed[0] if device is None and listed else device


def local_devices(info: DeviceInfo, devices: object) -> list[str]:
    """The names of the devices to time on. All must be of the model of `info`, for times to compare."""
    if devices is None:
        return [info.name]
    everything = isinstance(devices, str) and devices.strip().lower() == "all"
    if not everything and not (isinstance(devices, list | tuple) and devices):
        raise InputError(f'devices must be a list such as ["cuda:0", "cuda:1"], or "all", not {devices!r}')
    names: Any = registry.names(info.kind) if everything else devices
    found = [registry.open_device(name).info for name in names]
    alike = [each.name for each in found if each.identity == info.identity or each.name == info.name]
    if not everything and (other := next((each for each in found if each.name not in alike), None)):
        raise InputError(f"times on {other} and on {info} cannot be compared; tune each model apart")
    return list(dict.fromkeys(alike))
