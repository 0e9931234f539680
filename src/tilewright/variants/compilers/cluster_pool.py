"""Compilations on the workers of a Dask cluster, which need none of the user's files."""

import itertools
import math
import threading
import warnings
from collections import Counter, defaultdict
from concurrent.futures import CancelledError
from contextlib import suppress
from copy import copy
from typing import Any

from tilewright.core.errors import Error
from tilewright.tuning.cluster.connection import Cluster, SharedValue
from tilewright.tuning.cluster.remote import RemoteWorker
from tilewright.tuning.measurement.worker import Crashed, Hung, Lost, OutOfTime
from tilewright.variants.compilers.base import Compiler, Job
from tilewright.variants.compilers.pool import OPENING_SECONDS, Pool

MAX_LOST_OPENINGS = 20
"""Failed attempts to start on a worker before giving it up. One that pauses or retires fails a few."""


class ClusterPool(Pool):
    """Probes run on this machine's compiler. Jobs go only to workers that have the same compiler."""

    shares_files = False

    def __init__(self, cluster: Cluster, jobs: int | None) -> None:
        # Two for each of Dask's threads, so that one's job is on its way while the other's compiles.
        super().__init__(jobs or 2 * sum(cluster.workers().values()))
        self._cluster, self._turns = cluster, itertools.count()
        self._remote: dict[tuple[int, Compiler], RemoteWorker] = {}
        self._unfit: dict[Compiler, set[str]] = defaultdict(set)
        self._unshared: set[Compiler] = set()
        self._lost_openings: Counter[str] = Counter()

    def _call(self, compiler: Compiler, method: str, *arguments: object, timeout: float) -> Any:
        stands_alone = any(isinstance(job, Job) and job.labelled for job in arguments)
        while stands_alone and (worker := self._worker(compiler)):
            with suppress(Lost, OutOfTime):
                return worker.call(method, *arguments, timeout=timeout, deadline=math.inf)
        return super()._call(compiler, method, *arguments, timeout=timeout)

    def _worker(self, compiler: Compiler) -> RemoteWorker | None:
        """This thread's running remote worker, or None if no machine in the cluster has the compiler."""
        key, unfit = (threading.get_ident(), compiler), self._unfit[compiler]
        while compiler not in self._unshared:
            if self._is_closed:
                raise CancelledError
            if (worker := self._remote.get(key)) and worker.is_running:
                return worker
            workers = self._cluster.workers()
            slots = [each for each, threads in workers.items() if each not in unfit for _ in range(threads)]
            if not slots:
                self._unshared.add(compiler)
                label = self.describe(compiler).label
                warnings.warn(f"no worker of the cluster has this {label}, so it runs here", stacklevel=1)
                break
            address = slots[next(self._turns) % len(slots)]
            worker = self._remote[key] = RemoteWorker(self._cluster, address, copy, SharedValue(compiler))
            try:
                theirs = worker.call("describe", timeout=OPENING_SECONDS, deadline=math.inf)
                if theirs.identity == self.describe(compiler).identity:
                    self._lost_openings[address] = 0
                    continue
            except (Lost, OutOfTime):
                self._lost_openings[address] += 1
                if self._lost_openings[address] < MAX_LOST_OPENINGS:
                    continue
            except (Error, Crashed, Hung):
                pass
            unfit.add(address)
            worker.stop()
        return None

    def _stop_workers(self) -> None:
        super()._stop_workers()
        for worker in list(self._remote.values()):
            worker.stop()
