"""What a kernel family gives the tuner: a task, with its timing options."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.core.program import Kernel, Launch
from tilewright.runtime.device import Device, DeviceInfo, Executable
from tilewright.runtime.registry import open_device
from tilewright.tuning.records import Trial
from tilewright.tuning.space import Config, Union
from tilewright.tuning.verify import Check, Verifier


class Pruned(Exception):
    """Raised by `Task.kernels` or `Task.build` on finding that a configuration is not worth running."""


@dataclass(frozen=True)
class Timing:
    """How a task's candidates are timed, and what a search must reserve from its budget. In seconds."""

    timeout: float = 10.0
    """The limit on one trial: building, verifying and timing a candidate."""
    run_limit: float | None = None
    """The limit on one run of a kernel. To enforce it, each candidate is first run once by itself."""
    min_run_limit: float = 1.0
    """The lowest to which a short budget may reduce `run_limit`."""
    rounds: int = 3
    """Maximum timing rounds against the reference trial; tripled for a new best."""
    sampling_seconds: float = 0.1
    """No round starts after this long; tripled for a new best."""
    comparison_seconds: float = 0.05
    """The most for each finalist, when they are timed again."""
    max_finalists: int = 6
    """They are all in memory at once, and during the search so are as many candidates."""
    copies: int = 1
    """Sets of arguments that timed calls rotate through, so that none finds its data in a cache."""
    varies_alignment: bool = False
    """Whether callers' arrays may or may not start on a cache line. A CPU then times finalists both ways."""
    cold_build: float = 0.0
    """The time to compile one candidate. It is reserved for the heuristic's choice until a trial passes."""
    handover: float = 0.0
    """Reserved for making the operator after the search, besides building the winner once."""
    has_slow_sources: bool = False
    """Whether `Task.kernels` is slow, and safe to call from any thread. It then runs beside the trials."""
    max_compilers: int | None = None
    """Parallel compilations, where memory limits them; else one a core. A batch is twice as large."""


class Task(ABC):
    """How to search for one problem's kernel on one kind of device. It is pickled to the worker."""

    title: str
    """Names the problem in messages, reports and listings of the store."""
    timing: Timing = Timing()
    strategy: str = "local"
    """What the strategy `auto` stands for."""
    stops_early: bool = True
    """Whether a search may end when trials stop gaining, with budget and configurations left."""
    reference_config: Config | None = None
    """Where the true results are unknown, the configuration that others must match. It is tried first."""
    keeps_worker: bool = False
    """Whether its worker may serve a later search. Users' code could leave it in any state."""

    @abstractmethod
    def identity(self) -> tuple[str, str]:
        """Digests of the problem and of the kernels' source. Stored trials are reused while both match."""

    @abstractmethod
    def space(self) -> Union: ...

    @abstractmethod
    def priors(self) -> Sequence[Config]:
        """Promising configurations, the most promising first."""

    @abstractmethod
    def build(self, config: Config) -> Sequence[Launch]:
        """The candidate: its launches, with their packed data."""

    @abstractmethod
    def checks(self) -> Sequence[Check]:
        """Calls with known results. The first is the one that is timed."""

    def kernels(self, config: Config) -> Sequence[Kernel]:
        """What `build` needs compiled. Override it if that can be found without packing any data."""
        return [launch.kernel for launch in self.build(config)]

    def load(self, config: Config, device: Device) -> Executable:
        """The candidate, ready to run. Override it for one that is not made of our launches."""
        return device.prepare(self.build(config))

    def heuristic(self) -> Config | None:
        """The choice when nothing was measured. With None, one trial is run whatever the budget."""
        return self.priors()[0]

    def prune_reason(self, config: Config) -> str | None:
        """Why a configuration is not worth compiling, if that is cheap to tell."""
        return None

    def least_time(self, config: Config) -> float:
        """A lower bound on a configuration's time. It is pruned if the best so far is faster."""
        return 0.0

    def floor(self, config: Config) -> float:
        """Its bytes' or its arithmetic's time at the device's limits. A leader near it ends the search."""
        return 0.0

    def expected_time(self) -> float:
        """A rough time for the heuristic's choice, before any trial. `calls` is weighed against it."""
        return math.inf

    def scope(self) -> str:
        """A digest of a space that users can change. A finished search counts only for the same one."""
        return ""

    def features(self) -> dict[str, float]:
        """Facts about the problem, stored beside its trials, by which similar problems are found."""
        return {}

    def coordinates(self, config: Config) -> Mapping[str, Any]:
        """The numbers and names from which the surrogate model learns a configuration's time."""
        return config

    def describe(self, config: Config) -> str:
        """What a configuration builds, in the family's notation. It is stored as its trial's `design`."""
        return ""

    def check_trial(self, trial: Trial) -> None:  # noqa: B027
        """Called before a trial is stored. Raises if it may have run other code than `describe` says."""

    def admits(self, config: Config) -> bool:
        """Whether a stored configuration is valid here: some depend on more than `identity` covers."""
        return True

    def is_covered_by(self, trials: Sequence[Trial]) -> bool:
        """Whether a finished search with these trials can stand, for the same reason."""
        return True

    def trusts(self, trial: Trial) -> bool:
        """Whether a stored trial need not be repeated, given that some candidate has worked.

        Compile errors and reasons to prune are cheap to meet again, and may no longer hold.
        """
        return trial.status not in ("compile_error", "pruned")

    def for_worker(self, config: Config) -> Config:
        """What is sent to the worker for a configuration. Users' code, which cannot be sent, runs here."""
        return config

    def close(self) -> None:  # noqa: B027
        """Called in the worker once no more candidates are to be compiled."""

    def verifier(self, device: Device) -> Verifier:
        return Verifier(device, self.checks(), self.timing.copies)

    def verify(self, config: Config, info: DeviceInfo) -> None:
        """Checks a configuration on this machine's device. Raises a `TuningError` if it fails."""
        device = open_device(info.name, info.threads)
        verifier = self.verifier(device)
        verifier.run(self.load(config, device), verifier.checks)
