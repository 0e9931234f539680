"""A Python kernel as a task for the tuner."""

import itertools
import random
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilewright.core.program import Kernel
from tilewright.custom.python.candidate import Candidate, Launcher
from tilewright.custom.python.maker import PythonMaker
from tilewright.custom.python.triton_compilers import TritonCompilers, job_of
from tilewright.custom.python.verifier import PythonVerifier
from tilewright.custom.python.watchdog import time_limit
from tilewright.custom.task import CustomTask, as_sent
from tilewright.custom.verifier import Workload
from tilewright.runtime import host
from tilewright.runtime.device import Device, DeviceInfo
from tilewright.tuning.records import Trial
from tilewright.tuning.space import Config, Space, SpaceTooSparse, config_key

# A space of up to this many configurations for each core is compiled whole, on cores that would be idle.
_CONFIGS_A_CORE = 16


class PythonTask(CustomTask):
    """`verifier` comes first in a worker, and opens the user's callable there."""

    _worker: "_WorkerState | None" = None

    def __init__(
        self,
        maker: PythonMaker,
        space: Space,
        workload: Workload,
        device: DeviceInfo,
        timeout: float,
        default: Config | None,
    ) -> None:
        super().__init__(maker, space, workload, device, timeout, default)
        self._plan = maker.plan(timeout)
        self._whole_space = _listed(space) if device.kind == "cuda" else []
        # A new worker makes the first call of the reference trial too.
        self.timing = replace(self.timing, timeout=self.timing.timeout + self._plan.first_call_seconds)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_worker": None}

    def verifier(self, device: Device) -> PythonVerifier:
        compilers = TritonCompilers()
        if "triton" in self._plan.packed.libraries:
            compilers.start(len(self._whole_space))
        launcher = Launcher(self._plan, device)
        verifier = PythonVerifier(launcher, self._workload, self._reference_on(device))
        self._worker = _WorkerState(launcher, compilers, verifier.values, self._whole_space)
        return verifier

    def check_trial(self, trial: Trial) -> None:
        """A worker that replaces a lost one does not try the whole space, which may have been the cause."""
        if trial.status != "pruned":
            self._whole_space = []

    def verify(self, config: Config, info: DeviceInfo) -> None:
        self._whole_space = []
        super().verify(config, info)

    def kernels(self, config: Config) -> Sequence[Kernel]:
        """It has none of ours, but its trial is near, so Triton's can start to compile."""
        if self._worker is not None:
            self._worker.compile_ahead(config)
        return ()

    def load(self, config: Config, device: Device) -> Candidate:
        assert self._worker is not None
        self._worker.compilers.wait(config_key(config))
        return Candidate(self._worker.launcher, config)


class _WorkerState:
    def __init__(
        self,
        launcher: Launcher,
        compilers: TritonCompilers,
        values: Sequence[Any],
        whole_space: Sequence[Config],
    ) -> None:
        self.launcher, self.compilers = launcher, compilers
        self._values, self._whole_space = values, whole_space
        self._started: set[str] = set()
        # Only a callable that uses Triton has imported it by now.
        self._uses_triton = launcher.device.info.kind == "cuda" and "triton" in sys.modules

    def compile_ahead(self, config: Config) -> None:
        if not self._uses_triton:
            return
        self.compilers.hurry(config_key(config))
        is_first = not self._started
        if is_first:
            self.compilers.warm_up_here()
        has_kernel = self._start(config)
        if is_first:
            # With no launch to stop at, the callable would be run whole, ahead of its trials.
            self._uses_triton = has_kernel
            for other in self._whole_space if has_kernel else ():
                self._start(other)

    def _start(self, config: Config) -> bool:
        """Whether the configuration has a kernel to compile."""
        if (key := config_key(config)) in self._started:
            return False
        self._started.add(key)
        launcher = self.launcher
        launcher.arguments(self._values)
        with time_limit(launcher.plan.first_call_seconds):
            job = job_of(partial(Candidate(launcher, config), launcher.device.stream, *self._values))
        if job is not None:
            self.compilers.add(key, job)
        return job is not None


def _listed(space: Space) -> list[Config]:
    """All of a small space in a random order, since the search may ask for any of it; else nothing."""
    most = _CONFIGS_A_CORE * (host.cores() - 1)
    try:
        configs = list(itertools.islice(space, most + 1))
    except SpaceTooSparse:
        return []
    random.Random(0).shuffle(configs)
    return list(map(as_sent, configs)) if len(configs) <= most else []
