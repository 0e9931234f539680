"""Warm start: finds similar problems in the store, and maps their trials into this problem's space."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.tuning.records import Trial, ranked
from tilewright.tuning.space import Config, Listed, Space, Union, config_key
from tilewright.tuning.store import ProblemRecord, Store
from tilewright.tuning.strategies.context import SearchContext, SimilarProblem
from tilewright.tuning.strategies.encoding import encode
from tilewright.tuning.strategies.gaussian import Scales

_MAX_SIMILAR = 3
# The distance between a feature of 0 and one of 1. Two sizes are the logarithm of their ratio apart.
_FLAG_DISTANCE = 3
# A similar problem gives this many of its fastest trials, and about as many again spread over the rest.
_FASTEST = 64
# The best trials that are tried first, of the nearest problem, the next, and the third.
_LEADERS = 3, 2, 1


def find_similar(store: Store, problem: ProblemRecord) -> list[SimilarProblem]:
    """Problems with the same kernels and device and a passing trial: the nearest, then the newest, first."""
    comparable = [
        (_distance(problem.features, other.features), other)
        for other in reversed(store.problems())
        if (other.device, other.source) == (problem.device, problem.source)
        and other.key != problem.key
        and other.features.keys() == problem.features.keys()
    ]
    found = []
    for distance, other in sorted(comparable, key=lambda pair: pair[0]):
        if ranked(trials := store.trials(other)):
            found.append(SimilarProblem(distance, trials))
        if len(found) == _MAX_SIMILAR:
            break
    return found


def _distance(one: Mapping[str, float], other: Mapping[str, float]) -> float:
    return math.hypot(*(_scaled(one[name]) - _scaled(other[name]) for name in one))


def _scaled(feature: float) -> float:
    """Sizes are compared by ratio, and shares and flags by difference."""
    size = abs(feature)
    return math.copysign(_FLAG_DISTANCE * min(size, 1) + math.log(max(size, 1)), feature)


def transferred(context: SearchContext) -> list[SimilarProblem]:
    """The similar problems, with each trial moved to the nearest configuration of this space."""
    found = []
    for problem in context.similar():
        # Pruned trials are left out: their reason may not hold for this problem.
        failed = [trial for trial in problem.trials if trial.status not in ("ok", "pruned")]
        order = ranked(problem.trials) + failed
        order = order[:_FASTEST] + order[_FASTEST :: max(1, (len(order) - 1) // _FASTEST)]
        trials: dict[str, Trial] = {}
        for trial, config in zip(order, _counterparts(context.space, [t.config for t in order]), strict=True):
            if config is not None:
                trials.setdefault(config_key(config), replace(trial, config=config))
        if ranked(trials.values()):
            found.append(SimilarProblem(problem.distance, list(trials.values())))
    return found


def starting_points(context: SearchContext, similar: Sequence[SimilarProblem]) -> Iterator[Config]:
    """The first prior, which is safe to fall back on; similar problems' best trials; the other priors."""
    leaders = [ranked(each.trials)[:count] for each, count in zip(similar, _LEADERS, strict=False)]
    in_turn = (trial.config for trials in itertools.zip_longest(*leaders) for trial in trials if trial)
    configs = {config_key(c): c for c in (*context.priors[:1], *in_turn, *context.priors[1:])}
    return (config for key, config in configs.items() if key not in context.trials)


def _counterparts(space: Union, configs: Sequence[Config]) -> list[Config | None]:
    found = [config if config in space else _rounded(space, config) for config in configs]
    listed = [config for member in space.members if isinstance(member, Listed) for config in member]
    if listed and None in found:
        points = Scales().stretch(encode([*listed, *configs]))
        for i, point in enumerate(points[len(listed) :]):
            found[i] = found[i] or listed[np.square(points[: len(listed)] - point).sum(1).argmin()]
    return found


def _rounded(space: Union, config: Config) -> Config | None:
    """The nearest configuration with the same parameters. None if more than half of its values differ."""
    options = []
    for member in space.members:
        if isinstance(member, Space) and member.parameters.keys() == config.keys():
            moved = {name: _nearest(values, config[name]) for name, values in member.parameters.items()}
            if moved in member:
                options.append((sum(moved[name] != config[name] for name in config), moved))
    changes, nearest = min(options, key=lambda option: option[0], default=(0, None))
    return nearest if 2 * changes <= len(config) else None


def _nearest(values: Sequence[Any], target: Any) -> Any:
    if target in values:
        return target
    numbers = [
        value for value in values if isinstance(value, int | float) and isinstance(target, int | float)
    ]
    return min(numbers, key=lambda number: abs(number - target), default=values[0])
