"""A worker process on another machine, with the interface of a local `Worker`."""

import logging
import os
import pickle
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright.tuning.cluster import worker_side
from tilewright.tuning.cluster.connection import Cluster, SharedValue
from tilewright.tuning.measurement.worker import Crashed, Hung, Lost, OutOfTime
from tilewright.tuning.versions import code_digest

_log = logging.getLogger(__name__)
# The remote machine ends a call at the deadline. Its reply is awaited this much longer.
_GRACE_SECONDS = 0.25


class RemoteWorker:
    """It serves the methods of `opener(shared value, *arguments)`.

    `claim` is the serial of a device that is locked during every call, and whether that lock is exclusive.
    """

    def __init__(
        self,
        cluster: Cluster,
        address: str,
        opener: Callable[..., object],
        shared: SharedValue,
        *arguments: object,
        claim: tuple[str, bool] | None = None,
    ) -> None:
        self._cluster, self.address, self._shared, self._claim = cluster, address, shared, claim
        self._opening = pickle.dumps((opener, arguments, os.getcwd()))
        self._session: Any = None
        self._stops = 0
        self.opening_seconds = 0.0
        self.is_running = self.is_lost = False

    def call(self, method: str, *arguments: object, timeout: float, deadline: float) -> Any:
        cluster, address, stops = self._cluster, self.address, self._stops
        if time.monotonic() >= deadline:
            raise OutOfTime
        self.is_running = False
        try:
            if self.is_lost:
                raise Lost(f"the cluster's worker at {address} is gone")
            if self._session is None:
                shared = cluster.deliver(self._shared, address)
                key = f"tilewright-session-{uuid.uuid4().hex}"
                # Bound in advance, since Dask takes an argument that equals a key for that task's result.
                opener = partial(worker_side.open_session, key, code_digest(), self._opening)
                self._session = cluster.submit(address, opener, shared, key=key)
                _log.info("started a worker process at %s", address)
            request = method, arguments, timeout, deadline - time.monotonic(), self._claim
            reply = cluster.result(
                address,
                cluster.submit(address, worker_side.call, self._session, pickle.dumps(request)),
                lambda: self._stops != stops or time.monotonic() > deadline + _GRACE_SECONDS,
            )
        except (Lost, OutOfTime) as error:
            self.is_lost, self._session = isinstance(error, Lost), None
            if self.is_lost:
                _log.info("lost the cluster's worker at %s during %s", address, method)
            raise
        failure, value, self.opening_seconds = pickle.loads(reply)
        if isinstance(failure, Crashed | Hung):
            _log.info("lost a worker process at %s during %s: %s", address, method, failure)
        if failure is not None:
            raise failure
        self.is_running = True
        return value

    def stop(self) -> None:
        """Dask drops the session, and its process ends with it."""
        self._stops += 1
        self._session, self.is_running = None, False
