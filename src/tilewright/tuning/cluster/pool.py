"""A search's workers on a cluster: one for each device of its model, and compilers on every thread."""

import queue
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module

from tilewright.core.errors import Error
from tilewright.core.program import Kernel
from tilewright.runtime import cache
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.registry import open_device
from tilewright.tuning.cluster.connection import Cluster, NoWorkersError, SharedValue, WorkerInfo
from tilewright.tuning.cluster.remote import RemoteWorker
from tilewright.tuning.measurement.pool import COMPILE_SECONDS, DeviceWorker, Shares, WorkerPool
from tilewright.tuning.measurement.runner import TrialRunner
from tilewright.tuning.measurement.worker import Crashed, Hung, Lost
from tilewright.tuning.space import Config
from tilewright.tuning.task import Task


@dataclass(frozen=True)
class ReservedDevice:
    """One device of a cluster, for one of several searches that run at once."""

    cluster: Cluster
    serial: str


def _cuda_fingerprint(kernel: Kernel, info: DeviceInfo) -> str:
    nvrtc = import_module("tilewright.runtime.nvrtc")
    return str(nvrtc.fingerprint(kernel, nvrtc.architecture_of(info.capability)))


class RemoteCompiler:
    """Compiles for a model of device, on a cluster's worker. For CUDA it needs only NVRTC, not a GPU."""

    def __init__(self, info: DeviceInfo) -> None:
        self._info = info
        self._compile: Callable[[Kernel], object]
        if info.kind == "cuda":
            nvrtc = import_module("tilewright.runtime.nvrtc")
            self._compile = partial(nvrtc.cubin, architecture=nvrtc.architecture_of(info.capability))
        else:
            self._compile = open_device(info.name).compile

    def build(self, kernel: Kernel, fingerprint: str | None) -> list[cache.Entry]:
        """The cache entries of a kernel. Empty if this machine's headers give it another `fingerprint`."""
        if fingerprint is not None and _cuda_fingerprint(kernel, self._info) != fingerprint:
            return []
        # The trial meets the same error, and reports it for the right configuration.
        with cache.recording() as entries, suppress(Error):
            self._compile(kernel)
        return entries


class ClusterWorkerPool(WorkerPool):
    """If the cluster has no device of the model, it only compiles CUDA, for the local devices in `names`.

    `only` is the serial of the one device to use.
    """

    def __init__(
        self, task: Task, info: DeviceInfo, names: Sequence[str], cluster: Cluster, only: str | None = None
    ) -> None:
        self._info, self._cluster, self._only = info, cluster, only
        self._remote: dict[str, RemoteWorker] = {}
        self._compilers: dict[tuple[str, int], RemoteWorker] = {}
        nodes = cluster.nodes(info.kind, info.threads)
        self._times_remotely = bool(only) or any(map(self._devices, nodes))
        if not self._times_remotely and not any(node.capabilities.has_nvrtc for node in nodes):
            offered = (
                "; ".join(each.identity for each in cluster.models(info.kind, None)) or "none of the kind"
            )
            raise NoWorkersError(f"no worker of the cluster has {info.identity}; it has {offered}")
        super().__init__(task, info, () if self._times_remotely else names)
        self.compiles_ahead = False
        self._task = SharedValue(task if self._times_remotely else None)
        self._update_workers(nodes)

    def _devices(self, node: WorkerInfo) -> dict[str, DeviceInfo]:
        return {
            serial: info
            for serial, info in node.capabilities.devices.items()
            if info.identity == self._info.identity and self._only in (None, serial)
        }

    def _update_workers(self, nodes: Sequence[WorkerInfo]) -> None:
        """Takes on the workers that have come, and drops those that have gone."""
        cluster, present = self._cluster, {node.address for node in nodes}
        self._remote = {s: w for s, w in self._remote.items() if not w.is_lost and w.address in present}
        self._compilers = {s: w for s, w in self._compilers.items() if not w.is_lost and w.address in present}
        for node in nodes:
            devices = self._devices(node)
            for serial, info in devices.items():
                if self._times_remotely and serial not in self._remote:
                    self._remote[serial] = RemoteWorker(
                        cluster,
                        node.address,
                        TrialRunner,
                        self._task,
                        info.name,
                        info.threads,
                        claim=(serial, True),
                    )
            # A worker whose GPU is reserved for another search compiles only for that search.
            if devices or (node.capabilities.has_nvrtc and not (self._only and node.capabilities.devices)):
                serial, info = next(iter(devices.items()), ("", self._info))
                claim = (serial, False) if info.kind == "cpu" else None
                for slot in ((node.address, thread) for thread in range(node.threads)):
                    if slot not in self._compilers:
                        self._compilers[slot] = RemoteWorker(
                            cluster, node.address, RemoteCompiler, SharedValue(info), claim=claim
                        )
        if self._times_remotely:
            self._workers = list(self._remote.values())

    def _present_workers(self) -> Sequence[DeviceWorker]:
        self._update_workers(self._cluster.present_nodes(self._info.kind, self._info.threads))
        return self._workers

    def workers(self) -> Sequence[DeviceWorker]:
        if not self._only:
            return self._cluster.wait_for(self._present_workers, f"worker with {self._info.identity}")
        # The search can go on with another device, so it does not wait for this one.
        if not self._present_workers():
            raise NoWorkersError(
                f"the cluster has lost its {self._info.identity}; the trials so far are stored"
            )
        return self._workers

    @property
    def compilers(self) -> int:
        return len(self._compilers)

    def _compile(self, shares: Shares, ahead: Sequence[Config], seconds: float, deadline: float) -> None:
        found = self._on_each({worker: (share,) for worker, share in shares.items()}, "kernels", deadline)
        wanted = {worker: kernels or [] for worker, kernels in found.items()}
        built = self.build(list({kernel: None for each in wanted.values() for kernel in each}), deadline)
        entries = {
            worker: ([e for kernel in each for e in built.get(kernel, ())],)
            for worker, each in wanted.items()
        }
        self._on_each(entries, "keep", deadline)

    def build(self, kernels: Sequence[Kernel], deadline: float) -> dict[Kernel, list[cache.Entry]]:
        """Compiles on the cluster. A kernel that is left out is compiled by the worker that times it."""
        waiting: queue.SimpleQueue[Kernel] = queue.SimpleQueue()
        for kernel in kernels:
            waiting.put(kernel)
        built = {}

        def work(compiler: DeviceWorker) -> None:
            with suppress(queue.Empty, Lost):
                while kernel := waiting.get_nowait():
                    # A binary timed here may become the user's, so it must come from the same headers.
                    must_match = kernel.reads_files and not self._times_remotely
                    fingerprint = _cuda_fingerprint(kernel, self._info) if must_match else None
                    with suppress(Crashed, Hung):
                        built[kernel] = compiler.call(
                            "build", kernel, fingerprint, timeout=COMPILE_SECONDS, deadline=deadline
                        )

        # Spread over the workers: each one's first thread is used before any one's second.
        compilers = [self._compilers[slot] for slot in sorted(self._compilers, key=lambda slot: slot[1])]
        for future in [self._start(work, compiler) for compiler in compilers[: len(kernels)]]:
            future.result()
        return built

    def _stop(self) -> None:
        super()._stop()
        for compiler in self._compilers.values():
            compiler.stop()
