"""Chooses the model of device to tune for, which a cluster may have and this machine may lack."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.core.errors import DeviceMissingError
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.registry import open_device, parse_name
from tilewright.tuning.cluster.connection import Cluster, connected


def target_of(cluster: Cluster, device: object, threads: int | None) -> tuple[DeviceInfo, bool]:
    """The model to tune for, and whether this machine has it. The local model is preferred."""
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
    """Yields the connection and what `target_of` returns. With no cluster: None, the local device, True."""
    if cluster is None:
        yield None, open_device(device, threads).info, True
        return
    with connected(cluster) as connection:
        yield connection, *target_of(connection, device, threads)
