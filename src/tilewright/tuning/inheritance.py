"""Carries the trials of a problem's relatives over to its own space, which may have other values."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.tuning.encoding import encode
from tilewright.tuning.gaussian import Scales
from tilewright.tuning.ground import Ground, Relative
from tilewright.tuning.records import Trial, ranked
from tilewright.tuning.space import Config, Listed, Space, Union, config_key

# Of each relative: its fastest trials, and as many again spread over the rest.
_FASTEST = 64
_LEADERS = 3, 2, 1


def inherited(ground: Ground) -> list[Relative]:
    """The relatives, each trial as its nearest configuration in this space, the fastest first."""
    found = []
    for relative in ground.relatives():
        # The reason to prune belongs to the other problem.
        failed = [trial for trial in relative.trials if trial.status not in ("ok", "pruned")]
        order = ranked(relative.trials) + failed
        order = order[:_FASTEST] + order[_FASTEST :: max(1, (len(order) - 1) // _FASTEST)]
        trials: dict[str, Trial] = {}
        for trial, config in zip(order, _counterparts(ground.space, [t.config for t in order]), strict=True):
            if config is not None:
                trials.setdefault(config_key(config), replace(trial, config=config))
        if ranked(trials.values()):
            found.append(Relative(relative.distance, list(trials.values())))
    return found


def starts(ground: Ground, relatives: Sequence[Relative]) -> Iterator[Config]:
    """The first prior, which is safe to fall back on; the relatives' leaders; the other priors."""
    leaders = [ranked(each.trials)[:count] for each, count in zip(relatives, _LEADERS, strict=False)]
    in_turn = (trial.config for trials in itertools.zip_longest(*leaders) for trial in trials if trial)
    configs = {config_key(c): c for c in (*ground.priors[:1], *in_turn, *ground.priors[1:])}
    return (config for key, config in configs.items() if key not in ground.trials)


def _counterparts(space: Union, configs: Sequence[Config]) -> list[Config | None]:
    found = [config if config in space else _rounded(space, config) for config in configs]
    listed = [config for member in space.members if isinstance(member, Listed) for config in member]
    if listed and None in found:
        points = Scales().stretch(encode([*listed, *configs]))
        for i, point in enumerate(points[len(listed) :]):
            found[i] = found[i] or listed[np.square(points[: len(listed)] - point).sum(1).argmin()]
    return found


def _rounded(space: Union, config: Config) -> Config | None:
    """In the member with the same parameters where the fewest must change, if no more than half must."""
    options = []
    for member in space.members:
        if isinstance(member, Space) and member.parameters.keys() == config.keys():
            moved = {name: _nearest(values, config[name]) for name, values in member.parameters.items()}
            if moved in member:
                options.append((sum(moved[name] != config[name] for name in config), moved))
    changes, nearest = min(options, key=lambda option: option[0], default=(0, None))
    return nearest if 2 * changes <= len(config) else None


def _nearest(values: Sequence[Any], wish: Any) -> Any:
    if wish in values:
        return wish
    numbers = [value for value in values if isinstance(value, int | float) and isinstance(wish, int | float)]
    return min(numbers, key=lambda number: abs(number - wish), default=values[0])
