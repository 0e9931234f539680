"""A Dask cluster as its client sees it: which workers are there, and tasks bound to one, which may vanish."""

import json
import math
import os
import pickle
import threading
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

from tilewright.core.errors import DeviceMissingError, InputError, TuningError
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.files import read_text
from tilewright.tuning.cluster import worker_side
from tilewright.tuning.measurement.worker import Lost, OutOfTime
from tilewright.tuning.versions import code_digest

_CONNECTING_SECONDS = 10
_MAX_WAIT_SECONDS = 30.0
MAX_QUEUE_SECONDS = 300.0
"""The longest wait for workers that a cluster object has asked a batch system for."""
_SILENCE_SECONDS = 5.0
_POLL_SECONDS = 0.25
_NO_SCHEDULER = "the connection to the cluster's scheduler is closed; the work so far is stored"

T = TypeVar("T")


class NoWorkersError(TuningError):
    """No worker is left that can do the job."""


@dataclass(frozen=True)
class WorkerInfo:
    """A Dask worker, with what it has of one kind of device."""

    address: str
    threads: int
    capabilities: worker_side.Capabilities


class SharedValue:
    """A value that travels to each worker once."""

    def __init__(self, value: object) -> None:
        self.data = pickle.dumps(value, 5)
        self.delivered: dict[str, Any] = {}
        self.lock = threading.Lock()


class Cluster:
    def __init__(self, client: Any) -> None:
        self._client = client
        self._capabilities: dict[tuple[str, str, int | None], worker_side.Capabilities] = {}
        self._checked: set[str] = set()
        self._lock = threading.RLock()
        self._clock_offset = -math.inf
        """The scheduler's clock less this machine's, as the newest heartbeat shows it."""
        self._last_running: dict[str, float] = {}
        """Each worker's last heartbeat at which it took tasks, on the scheduler's clock."""
        self._demand: Any = None
        self._futures: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_closed = False

    def close(self) -> None:
        """Lets an adaptive cluster scale down again."""
        self.is_closed, self._demand = True, None
        # The traceback of a lost or timed-out call holds futures in a cycle, until the next collection.
        with suppress(KeyError):
            while True:
                self._futures.pop().release()

    def _present(self) -> dict[str, int]:
        """Each worker's thread count. One that is silent, paused or retiring for a few seconds is left out.

        Dask would keep its tasks waiting for minutes, or for ever.
        """
        self._require_open()
        try:
            workers = self._client.sync(self._client.scheduler.identity, n_workers=-1)["workers"]
        except (OSError, CancelledError, RuntimeError, AttributeError, KeyError) as error:
            raise NoWorkersError(_NO_SCHEDULER) from error
        now = time.monotonic()
        self._clock_offset = max(
            [self._clock_offset, *(each["last_seen"] - now for each in workers.values())]
        )
        # The more workers there are, the less often each reports.
        oldest = now + self._clock_offset - _SILENCE_SECONDS * (1 + len(workers) / 50)
        for address, each in workers.items():
            if each["status"] == "running":
                self._last_running[address] = each["last_seen"]
        return {
            address: each["nthreads"]
            for address, each in workers.items()
            if self._last_running.get(address, -math.inf) > oldest
        }

    def _require_open(self) -> None:
        if self.is_closed or self._client.status != "running":
            raise NoWorkersError(_NO_SCHEDULER)

    def _has_queued_workers(self) -> bool:
        """Whether the client's cluster object, if it has one, has asked for workers that have yet to come."""
        manager = self._client.cluster
        return bool(getattr(manager, "requested", set()) - getattr(manager, "observed", set()))

    def wait_for(self, find: Callable[[], T], wanted: str = "worker") -> T:
        """The first result of `find` that is not empty. A cluster takes time to start or replace a worker."""
        self._require_open()
        if self._demand is None or self._demand.status in ("cancelled", "error"):
            # An adaptive cluster starts a worker only for a task that any worker can run, and keeps its last
            # one while that holds a result. If the worker is lost, Dask runs the task again.
            self._demand = self._client.submit(int, pure=False)
        start, has_warned = time.monotonic(), False
        while not (found := find()):
            if (waited := time.monotonic() - start) > _MAX_WAIT_SECONDS:
                if waited > MAX_QUEUE_SECONDS or not self._has_queued_workers():
                    raise NoWorkersError(
                        f"the cluster has had no {wanted} for {waited:.0f} s, or only ones that are paused "
                        "for lack of memory; start some and run again, since the work so far is stored"
                    )
                if not has_warned:
                    message = f"waiting up to {MAX_QUEUE_SECONDS:g} s for the cluster's workers to start"
                    warnings.warn(message, stacklevel=1)
                    has_warned = True
            time.sleep(_POLL_SECONDS)
        return found

    def workers(self) -> dict[str, int]:
        """Each worker's thread count, by address. Waits until there is a worker."""
        return self.wait_for(self._checked_workers)

    def _checked_workers(self) -> dict[str, int]:
        present = self._present()
        with self._lock:
            for address, theirs in self._ask(present.keys() - self._checked, code_digest).items():
                if theirs != code_digest():
                    raise InputError(
                        f"the worker at {address} runs another Tilewright; {worker_side.SAME_VERSION_ADVICE}"
                    )
                self._checked.add(address)
        return {address: present[address] for address in sorted(present.keys() & self._checked)}

    def nodes(self, kind: str, threads: int | None) -> list[WorkerInfo]:
        """As `present_nodes`, but waits until there is one."""
        return self.wait_for(lambda: self.present_nodes(kind, threads))

    def present_nodes(self, kind: str, threads: int | None) -> list[WorkerInfo]:
        workers = self._checked_workers()
        with self._lock:
            new = {address for address in workers if (address, kind, threads) not in self._capabilities}
            for address, capabilities in self._ask(new, worker_side.find_capabilities, kind, threads).items():
                self._capabilities[address, kind, threads] = capabilities
        known = {address: self._capabilities.get((address, kind, threads)) for address in workers}
        return [
            WorkerInfo(address, workers[address], capabilities)
            for address, capabilities in known.items()
            if capabilities
        ]

    def models(self, kind: str, threads: int | None) -> list[DeviceInfo]:
        """One device of each model, the commonest first."""
        devices = {
            serial: i for node in self.nodes(kind, threads) for serial, i in node.capabilities.devices.items()
        }
        examples = {info.identity: info for info in devices.values()}
        return [examples[name] for name, _ in Counter(i.identity for i in devices.values()).most_common()]

    def _ask(self, addresses: set[str], function: Callable[..., Any], *arguments: object) -> dict[str, Any]:
        """Calls a function on each worker. One that is lost meanwhile is left out of the result."""
        answers = {}
        for address, future in [(each, self.submit(each, function, *arguments)) for each in addresses]:
            try:
                answers[address] = self.result(address, future, lambda: False)
            except Lost:
                pass
            except (ImportError, AttributeError, RuntimeError, pickle.UnpicklingError) as error:
                raise InputError(
                    f"the cluster cannot run Tilewright ({error}); {worker_side.SAME_VERSION_ADVICE}"
                ) from error
        return answers

    def submit(
        self, address: str, function: Callable[..., Any], *arguments: object, key: str | None = None
    ) -> Any:
        self._require_open()
        future = self._client.submit(function, *arguments, key=key, workers=[address], pure=False)
        self._futures.add(future)
        return future

    def deliver(self, shared: SharedValue, address: str) -> Any:
        with shared.lock:
            # A worker that is restarted may come back at the same address, without what it held.
            if address not in shared.delivered or shared.delivered[address].status != "finished":
                try:
                    [shared.delivered[address]] = self._client.scatter(
                        [shared.data], workers=[address], hash=False, timeout=1
                    )
                except (OSError, KeyError) as error:
                    raise Lost(f"the cluster's worker at {address} is gone") from error
                self._futures.add(shared.delivered[address])
            return shared.delivered[address]

    def result(self, address: str, future: Any, is_late: Callable[[], bool]) -> Any:
        """Waits for a task, and raises `Lost` if its worker goes: Dask would wait for it for ever."""
        killed = import_module("distributed").KilledWorker
        with suppress(CancelledError, import_module("asyncio").CancelledError, killed, Lost):
            while True:
                with suppress(TimeoutError):
                    future.exception(_POLL_SECONDS)
                    return future.result(_MAX_WAIT_SECONDS)
                if is_late():
                    raise OutOfTime
                if address not in self._present():
                    break
        self._require_open()
        raise Lost(f"the cluster's worker at {address} is gone")


@contextmanager
def connected(cluster: Any) -> Iterator[Cluster]:
    """Connects to a scheduler's address or file, a Dask cluster object, or a `Client`, which stays open."""
    if isinstance(cluster, Cluster):
        yield cluster
        return
    try:
        distributed = import_module("distributed")
    except ImportError as error:
        raise DeviceMissingError(
            "cannot use a cluster: Dask is not installed; install Tilewright with its extra [cluster]"
        ) from error
    client = cluster if isinstance(cluster, distributed.Client) else _client(distributed, cluster)
    connection = Cluster(client)
    try:
        yield connection
    finally:
        connection.close()
        if client is not cluster:
            client.close()


def _address_in(path: str) -> str:
    """The address in a scheduler's file. Given a file with none, Dask would fail an assertion."""
    with suppress(ValueError, RecursionError):
        match json.loads(read_text(path)):
            case {"address": str(address)} if address:
                return address
    raise InputError(f"{path} has no scheduler's address; give the file of `dask scheduler --scheduler-file`")


def _client(distributed: Any, cluster: Any) -> Any:
    where = cluster
    if isinstance(cluster, str | os.PathLike) and str(cluster).strip():
        text = os.fspath(cluster).strip()
        where = _address_in(text) if os.path.isfile(text) else text
    elif not hasattr(cluster, "scheduler_address"):
        raise InputError(
            f"cluster must be a scheduler's address or a dask.distributed.Client, not {cluster!r}"
        )
    # In two steps, so that a failed client is closed now. If garbage collected, it can deadlock the next.
    client = distributed.Client.__new__(distributed.Client)
    try:
        client.__init__(where, timeout=_CONNECTING_SECONDS, set_as_default=False)
    except (OSError, ValueError, KeyError, RuntimeError, TypeError) as error:
        client.__del__()
        raise DeviceMissingError(
            f"cannot reach a Dask scheduler at {cluster}: {error}; give an address such as tls://HOST:8786, "
            "and name the cluster's certificate in Dask's settings under distributed.comm.tls"
        ) from error
    return client
