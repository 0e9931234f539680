"""How many times as fast one thing is as another, and whether the samples support saying so."""

import math
from typing import NamedTuple

from tilewright.tuning.records import Trial

MAX_SPREAD = 0.25
UNSUPPORTED = "the times are too noisy to compare; is the machine busy?"


class Ratio(NamedTuple):
    value: float
    spread: float
    """How far it may be off, as a share of it; 0 if that was not recorded."""

    @property
    def is_gain(self) -> bool:
        return self.value > 1 + self.spread

    def __str__(self) -> str:
        spread = f" +-{max(self.spread, 0.001):.{1 if self.spread < 0.01 else 0}%}" if self.spread else ""
        return f"{self.value:.2f}x{spread}"


def supported(slower: float, faster: float, spread: float, disturbed: bool) -> Ratio | None:
    """None if either time is missing, or the samples are too scattered."""
    is_known = 0 < slower < math.inf and 0 < faster < math.inf
    return Ratio(slower / faster, spread) if is_known and spread <= MAX_SPREAD and not disturbed else None


def gain(chosen: Trial | None, trials: tuple[Trial, ...]) -> Ratio | None:
    """Of the chosen trial over the first that passed."""
    first = next((trial for trial in trials if trial.status == "ok"), None)
    if chosen is None or first is None:
        return None
    spread = math.hypot(first.spread, chosen.spread) if first is not chosen else 0.0
    return supported(first.seconds, chosen.seconds, spread, first.disturbed or chosen.disturbed)
