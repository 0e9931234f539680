"""The one thing a kernel family gives the tuner."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.core.program import Kernel, Launch
from tilewright.runtime.device import Device
from tilewright.tuning.records import Trial
from tilewright.tuning.space import Config, Union
from tilewright.tuning.verify import Check, Verifier


class Pruned(Exception):
    """Raised by `Task.kernels` or `Task.build` on finding that a configuration is not worth running."""


class Task(ABC):
    """A problem on one kind of device. It is pickled to the worker, which builds and checks it."""

    title: str
    """For people, in listings of the store."""
    strategy: str = "local"
    """What `auto` stands for."""
    timeout: float = 10.0
    """Seconds that one trial may take."""
    compilers: int | None = None
    """The most kernels to compile at once, if memory matters; else one a core. A batch has twice as many."""
    cold_build: float = 0.0
    """Seconds to compile one candidate: what a search with no result yet must leave for the heuristic."""
    handover: float = 0.0
    """Seconds that the family needs after the search, besides building the winner once."""
    rounds: int = 3
    """The most turns that a candidate takes with the anchor, unless it leads."""
    sampling_seconds: float = 0.1
    """No turn starts after this long."""
    comparison_seconds: float = 0.1
    """How long two finalists take turns."""
    run_limit: float | None = None
    """Seconds that one run may take. To hold that, each candidate first runs once by itself."""
    least_run_limit: float = 1.0
    """What a short budget may cut that down to."""
    reference_config: Config | None = None
    """The configuration whose results the others must match, if no others are known. It is tried first."""
    stops_early: bool = True
    """Whether a search may end before its budget and its space do."""
    copies: int = 1
    """Sets of arguments that timed calls go through, so that none finds its data in a cache."""

    @abstractmethod
    def identity(self) -> tuple[str, str]:
        """Digests of the problem and of the kernels' source. Trials are reused while both hold."""

    @abstractmethod
    def space(self) -> Union: ...

    @abstractmethod
    def priors(self) -> Sequence[Config]:
        """Promising configurations, the likeliest first."""

    def scope(self) -> str:
        """Names a space that users can change. Trials carry over to another; a finished search does not."""
        return ""

    def features(self) -> dict[str, float]:
        """Facts about the problem, stored beside its trials."""
        return {}

    def coordinates(self, config: Config) -> Mapping[str, Any]:
        """The numbers and names from which a cost model learns a configuration's time."""
        return config

    def describe(self, config: Config) -> str:
        """What a configuration builds, stored with its trial."""
        return ""

    def check_trial(self, trial: Trial) -> None:  # noqa: B027
        """Raises if a trial that has just ended may be of other code than `describe` says."""

    def admits(self, config: Config) -> bool:
        """Whether a stored configuration serves here: some may depend on more than `identity` covers."""
        return True

    def trusts(self, trial: Trial) -> bool:
        """Whether a stored trial stands, in a search in which something has worked.

        A compile error is cheap to meet again, as is a reason to prune, which may no longer hold.
        """
        return trial.status not in ("compile_error", "pruned")

    def for_worker(self, config: Config) -> Config:
        """What the worker gets for a configuration. It runs in the caller's process, as users' code must."""
        return config

    def verifier(self, device: Device) -> Verifier:
        return Verifier(device, self.checks(), self.copies)

    def least_time(self, config: Config) -> float:
        """Seconds that a configuration cannot beat. It is pruned if the leader is faster."""
        return 0.0

    def prune_reason(self, config: Config) -> str | None:
        """A cheap reason not to compile a configuration."""
        return None

    @abstractmethod
    def kernels(self, config: Config) -> Sequence[Kernel]:
        """What `build` will need compiled, found without packing any data."""

    @abstractmethod
    def build(self, config: Config) -> Sequence[Launch]:
        """The candidate: its launches, with their packed data."""

    @abstractmethod
    def checks(self) -> Sequence[Check]:
        """Calls with known results. The first is the one that is timed."""
