"""What a search strategy is given."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.tuning.records import Trial
from tilewright.tuning.space import Config, Union

Proposals = Iterator[Config | None]
"""Configurations to try. None asks for those so far to be measured first."""

ESTIMATE = "estimated seconds"
"""The coordinate for a family's own estimate of the time, which the surrogate model then only corrects."""


@dataclass(frozen=True)
class SimilarProblem:
    """A problem like this one that was tuned before, on the same model of device."""

    distance: float
    trials: Sequence[Trial]


@dataclass(frozen=True)
class SearchContext:
    space: Union
    priors: Sequence[Config]
    trials: Mapping[str, Trial]
    """By `config_key`. It grows as proposals are measured, and the search skips what is in it."""
    rng: random.Random
    stops_early: bool = True
    """Whether to stop once trials gain nothing. False when the caller asked for a number of trials."""
    coordinates: Callable[[Config], Mapping[str, Any]] = dict
    """What the surrogate model learns from: see `Task.coordinates`."""
    similar: Callable[[], Sequence[SimilarProblem]] = tuple
    """Finds problems to start from, the nearest first."""
