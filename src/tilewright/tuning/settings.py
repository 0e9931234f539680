"""The options that every family's `tune` shares."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real

from tilewright.core.errors import InputError
from tilewright.tuning.records import Result
from tilewright.tuning.strategies import STRATEGIES

Progress = Callable[[Result], object]


@dataclass(frozen=True)
class Settings:
    """The budget runs from the moment that this is made, so a `tune` makes it before anything else."""

    budget: float
    trials: int | None = None
    seed: int = 0
    strategy: str = "auto"
    progress: Progress | None = None
    devices: object = None
    """The local devices to share the trials among: a list of names, or `all`."""
    cluster: object = None
    calls: float | None = None
    """How often the operator will be called. The search spends no more than those calls can repay."""
    clock: Callable[[], float] = time.monotonic
    """Measures the budget. Real workers use `time.monotonic`, so any other clock needs simulated workers."""
    started: float = math.nan
    """When the budget began, on `clock`. By default, now."""

    def __post_init__(self) -> None:
        if math.isnan(self.started):
            object.__setattr__(self, "started", self.clock())
        if not isinstance(self.budget, Real) or math.isnan(self.budget) or self.budget < 0:
            raise InputError(f"budget must be a number of seconds, 0 or more, not {self.budget!r}")
        if self.trials is not None and not (isinstance(self.trials, Integral) and 0 <= self.trials < 2**63):
            raise InputError(f"trials must be a whole number, 0 or more, not {self.trials!r}")
        if self.calls is not None and not (isinstance(self.calls, Real) and 0 <= self.calls < 2**1000):
            raise InputError(f"calls must be a count of calls, 0 or more, not {self.calls!r}")
        if not isinstance(self.seed, Integral) or self.seed < 0:
            raise InputError(f"seed must be a whole number, 0 or more, not {self.seed!r}")
        if self.strategy not in ["auto", *STRATEGIES]:
            raise InputError(f"unknown strategy {self.strategy!r}; use auto, {', '.join(STRATEGIES)}")
        if self.progress is not None and not callable(self.progress):
            raise InputError(f"progress must be a function of one argument, not {self.progress!r}")

    @property
    def allows_search(self) -> bool:
        return self.budget != 0 and self.trials != 0

    @property
    def elapsed(self) -> float:
        return self.clock() - self.started
