"""Many problems on a cluster: each device searches for one at a time."""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from time import monotonic

from tilewright.core.errors import Error
from tilewright.runtime.device import DeviceInfo
from tilewright.tuning.cluster.connection import Cluster, NoWorkersError
from tilewright.tuning.cluster.pool import ReservedDevice
from tilewright.tuning.records import Result
from tilewright.tuning.search import search
from tilewright.tuning.settings import Settings
from tilewright.tuning.task import Task

Job = tuple[Callable[[], Task], Settings]
"""A task is made when its turn comes, so that only a few are in memory."""


def search_many(
    cluster: Cluster, info: DeviceInfo, jobs: Sequence[Job], ended: Callable[[int, Result | Error], object]
) -> None:
    """Calls `ended` with each job's index and outcome. A lost device's job goes to another device."""
    waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
    for index in range(len(jobs)):
        waiting.put(index)

    def work(where: Cluster | ReservedDevice) -> None:
        while not cluster.is_closed:
            try:
                make, settings = jobs[index := waiting.get_nowait()]
            except queue.Empty:
                return
            try:
                task = make()
                ended(index, search(task, info, replace(settings, cluster=where, started=monotonic())))
            except NoWorkersError:
                if isinstance(where, Cluster):
                    raise
                waiting.put(index)
                return
            except Error as error:
                ended(index, error)

    nodes = cluster.nodes(info.kind, info.threads)
    serials = {
        s for node in nodes for s, each in node.capabilities.devices.items() if each.identity == info.identity
    }
    if 1 < len(serials) <= len(jobs):
        with ThreadPoolExecutor(len(serials)) as threads:
            try:
                futures = [threads.submit(work, ReservedDevice(cluster, each)) for each in serials]
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                cluster.is_closed = True
                raise
    # With fewer jobs than devices, each job gets the whole cluster. So do jobs whose device was lost.
    work(cluster)
