"""Many problems on a cluster: each device searches for one at a time."""

import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic

from tilewright.core.errors import DeviceMissingError, Error
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.registry import open_device, parse_name
from tilewright.tuning.cluster.connection import Cluster, Deserted, connected
from tilewright.tuning.cluster.crew import Share
from tilewright.tuning.records import Result
from tilewright.tuning.search import search
from tilewright.tuning.settings import Settings
from tilewright.tuning.task import Task

Job = tuple[Callable[[], Task], Settings]
"""A task is made when its turn comes, so that only a few are in memory."""


def target_of(cluster: Cluster, device: object, threads: int | None) -> tuple[DeviceInfo, bool]:
    """The model to tune for, and whether this machine has it. That is its own, if the cluster serves that."""
    kinds = [parse_name(device)[0]] if device is not None else ["cpu"] if threads else ["cuda", "cpu"]
    for kind in kinds:
        try:
            local = open_device(kind if device is None else device, threads).info
        except DeviceMissingError:
            local = None
        if local and any(each.identity == local.identity for each in cluster.models(kind, local.threads)):
            return local, True
        if models := cluster.models(kind, threads):
            return models[0], False
        if local and kind == "cuda":
            return local, True
    raise DeviceMissingError(f"no worker of the cluster has a device of the kind {kinds[-1]}")


@contextmanager
def targeting(
    cluster: object, device: object, threads: int | None
) -> Iterator[tuple[Cluster | None, DeviceInfo, bool]]:
    """The connection and `target_of` it; with no cluster, None and the local device."""
    if cluster is None:
        yield None, open_device(device, threads).info, True
        return
    with connected(cluster) as connection:
        yield connection, *target_of(connection, device, threads)


def search_many(
    cluster: Cluster, info: DeviceInfo, jobs: Sequence[Job], ended: Callable[[int, Result | Error], object]
) -> None:
    """Calls `ended` with each job's place and outcome. A device that is lost leaves its job to another."""
    waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
    for place in range(len(jobs)):
        waiting.put(place)

    def work(where: Cluster | Share) -> None:
        while not cluster.is_closed:
            try:
                make, settings = jobs[place := waiting.get_nowait()]
            except queue.Empty:
                return
            try:
                task = make()
                ended(place, search(task, info, replace(settings, cluster=where, started=monotonic())))
            except Deserted:
                if isinstance(where, Cluster):
                    raise
                waiting.put(place)
                return
            except Error as error:
                ended(place, error)

    seats = cluster.seats(info.kind, info.threads)
    serials = {
        s for seat in seats for s, each in seat.offer.devices.items() if each.identity == info.identity
    }
    if 1 < len(serials) <= len(jobs):
        with ThreadPoolExecutor(len(serials)) as threads:
            try:
                for future in as_completed([threads.submit(work, Share(cluster, each)) for each in serials]):
                    future.result()
            except BaseException:
                cluster.is_closed = True
                raise
    # With few jobs each has all the devices, as have those that were left over.
    work(cluster)
