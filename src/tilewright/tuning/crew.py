"""The workers of one search: a lane for each device, on which one trial runs at a time."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, Protocol

from tilewright.core.errors import InputError
from tilewright.runtime import host, registry
from tilewright.runtime.device import DeviceInfo
from tilewright.tuning.bench import Bench
from tilewright.tuning.records import Trial
from tilewright.tuning.space import Config, config_key
from tilewright.tuning.task import Task
from tilewright.tuning.worker import Crashed, Hung, Lost, OutOfTime, Worker

COMPILE_SECONDS = 60.0
_MOST_THREADS = 512
# A candidate that has taken so many machines' workers with it is the cause.
_MOST_LOSSES = 3


class Lane(Protocol):
    """A `Worker` that serves a `Bench`, here or on another machine."""

    opening_seconds: float

    def call(self, method: str, *arguments: object, timeout: float, deadline: float) -> Any: ...

    def stop(self) -> None: ...


class Crew:
    def __init__(self, task: Task, info: DeviceInfo, names: Sequence[str]) -> None:
        self._lanes: list[Lane] = [Worker(Bench, task, name, info.threads) for name in names]
        self._threads = ThreadPoolExecutor(_MOST_THREADS)
        self._busy: set[Future[Any]] = set()

    def lanes(self) -> Sequence[Lane]:
        """Those that can be used now."""
        return self._lanes

    @property
    def compilers(self) -> int:
        """How many kernels compile at once."""
        return host.cores()

    @property
    def opening_seconds(self) -> float:
        return max((lane.opening_seconds for lane in self._lanes), default=0.0)

    def run(
        self, batch: Sequence[Config], attempt: Callable[[Config], Callable[[Lane], Trial]], deadline: float
    ) -> Iterator[Trial]:
        """A trial for each configuration, as they end. Those of a lane that is lost go to the others.

        `attempt` is called in this thread as each is due, and what it returns in another.
        """
        waiting, losses, late = list(batch), defaultdict[str, set[str]](set), False
        while waiting and not late:
            lanes = self.lanes()[: len(waiting)]
            shares = {lane: deque(waiting[place :: len(lanes)]) for place, lane in enumerate(lanes)}
            waiting = []
            self._compile(shares, deadline)
            running = {self._start(attempt(share[0]), lane): lane for lane, share in shares.items()}
            while running:
                future = wait(running, return_when=FIRST_COMPLETED).done.pop()
                share = shares[lane := running.pop(future)]
                try:
                    yield future.result()
                except OutOfTime:
                    late = True
                except Lost as loss:
                    # The message names the worker, which counts once.
                    losses[key := config_key(share[0])].add(str(loss))
                    if len(losses[key]) == _MOST_LOSSES:
                        yield Trial(share.popleft(), "crash", detail=f"{_MOST_LOSSES} times, {loss}")
                    waiting += share
                else:
                    share.popleft()
                    if share:
                        running[self._start(attempt(share[0]), lane)] = lane
        if late:
            raise OutOfTime

    def _compile(self, shares: Mapping[Lane, Sequence[Config]], deadline: float) -> None:
        """It has all ended on return, so no timing is disturbed."""
        self._on_each(shares, "compile", deadline)

    def _on_each(self, arguments: Mapping[Lane, object], method: str, deadline: float) -> dict[Lane, Any]:
        """If a compiler crashes or hangs, the trials find out on which candidate."""

        def call(lane: Lane) -> Any:
            with suppress(Crashed, Hung, Lost):
                return lane.call(method, arguments[lane], timeout=COMPILE_SECONDS, deadline=deadline)

        futures = {lane: self._start(call, lane) for lane in arguments}
        return {lane: future.result() for lane, future in futures.items()}

    def _start(self, work: Callable[[Lane], Any], lane: Lane) -> Future[Any]:
        self._busy = {future for future in self._busy if not future.done()}
        self._busy.add(future := self._threads.submit(work, lane))
        return future

    def settle(self) -> None:
        """Waits for calls that the deadline is ending."""
        wait(self._busy)

    def _stop(self) -> None:
        for lane in self._lanes:
            lane.stop()

    def close(self) -> None:
        self._stop()
        # A thread may have been about to start a worker.
        while wait(self._busy, 0.05).not_done:
            self._stop()
        self._stop()
        self._threads.shutdown()


def first_of(device: object, devices: object) -> object:
    """The device that an operator is built on."""
    listed = isinstance(devices, list | tuple) and devices
    return listed[0] if device is None and listed else device


def local_devices(info: DeviceInfo, devices: object) -> list[str]:
    """Their names. Times are compared only within one model, so all must be like `info`."""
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
