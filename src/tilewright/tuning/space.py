"""Spaces of configurations."""

import inspect
import itertools
import json
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import InputError

Config = dict[str, Any]

_DRAWS_A_SAMPLE = 1000
_NEAREST, _NEAR = 10, 40


def config_key(config: Config) -> str:
    """The same text for equal configurations; also how the store writes one."""
    return json.dumps(config, sort_keys=True)


class Space:
    """Every combination of the parameters' values that `where` accepts.

    `where` is one function or several, each taking by name the parameters it needs.
    Values that stand side by side in a list are taken to behave alike.
    """

    def __init__(
        self,
        parameters: Mapping[str, Sequence[Any]],
        where: Callable[..., bool] | Sequence[Callable[..., bool]] = (),
    ) -> None:
        self.parameters = {name: list(dict.fromkeys(values)) for name, values in parameters.items()}
        for name, values in self.parameters.items():
            if not values:
                raise InputError(f"parameter {name} has no values")
        rules = [where] if callable(where) else where
        self._rules = [(rule, list(inspect.signature(rule).parameters)) for rule in rules]
        for _, names in self._rules:
            if unknown := [name for name in names if name not in self.parameters]:
                raise InputError(f"a constraint takes {unknown[0]}, which is not among {list(parameters)}")

    def _allows(self, config: Config) -> bool:
        return all(rule(**{name: config[name] for name in names}) for rule, names in self._rules)

    def __contains__(self, config: Config) -> bool:
        return (
            config.keys() == self.parameters.keys()
            and all(config[name] in values for name, values in self.parameters.items())
            and self._allows(config)
        )

    def __iter__(self) -> Iterator[Config]:
        combinations = itertools.product(*self.parameters.values())
        return filter(self._allows, (dict(zip(self.parameters, c, strict=True)) for c in combinations))

    def sample(self, rng: random.Random) -> Config | None:
        """A uniform draw that never enumerates the space; None if the constraints refuse many in a row."""
        for _ in range(_DRAWS_A_SAMPLE):
            config = {name: rng.choice(values) for name, values in self.parameters.items()}
            if self._allows(config):
                return config
        return None

    def neighbours(self, config: Config, reach: int | None = None) -> Iterator[Config]:
        """What differs from `config` in one parameter, by at most `reach` places in its list."""
        for name, values in self.parameters.items():
            here = values.index(config[name])
            for place, value in enumerate(values):
                if place != here and (reach is None or abs(place - here) <= reach):
                    moved = {**config, name: value}
                    if self._allows(moved):
                        yield moved


class Listed:
    """Configurations given one by one, for a space whose parameters hang together too closely for `Space`."""

    def __init__(self, configs: Sequence[Config]) -> None:
        self._configs = configs
        self._places = {config_key(config): place for place, config in enumerate(configs)}
        ranks = []
        for name in sorted({name for config in configs for name in config}):
            column: list[Any] = [config.get(name) for config in configs]
            # A parameter that is left out comes before every value.
            order = {value: rank for rank, value in enumerate(sorted(set(column) - {None}), 1)}
            ranks.append([order.get(value, 0) for value in column])
        self._ranks = np.array(ranks).T

    def __contains__(self, config: Config) -> bool:
        return config_key(config) in self._places

    def __iter__(self) -> Iterator[Config]:
        return iter(self._configs)

    def sample(self, rng: random.Random) -> Config:
        return rng.choice(self._configs)

    def neighbours(self, config: Config, reach: int | None = None) -> Iterator[Config]:
        """The nearest few, or more with no `reach`. One long move is nearer than two short ones."""
        moves = np.abs(self._ranks - self._ranks[self._places[config_key(config)]])
        distances = (moves > 0).sum(1) + np.log1p(moves).sum(1) / 4
        nearest = np.argsort(distances, kind="stable")[1 : 1 + (_NEAR if reach is None else _NEAREST * reach)]
        return (self._configs[place] for place in nearest)


@dataclass(frozen=True)
class Union:
    """Spaces side by side, such as one for each storage format, each with its own parameters."""

    members: tuple[Space | Listed, ...]

    def member_of(self, config: Config) -> Space | Listed | None:
        return next((space for space in self.members if config in space), None)

    def __contains__(self, config: Config) -> bool:
        return self.member_of(config) is not None

    def __iter__(self) -> Iterator[Config]:
        return itertools.chain.from_iterable(self.members)

    def sample(self, rng: random.Random) -> Config | None:
        """Each member is as likely as another, so a large one does not crowd out the rest."""
        return rng.choice(self.members).sample(rng)
