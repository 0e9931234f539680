"""Spaces of configurations."""

import inspect
import itertools
import json
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import InputError

Config = dict[str, Any]

_DRAWS_A_SAMPLE = 1000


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


@dataclass(frozen=True)
class Union:
    """Spaces side by side, such as one for each storage format, each with its own parameters."""

    members: tuple[Space, ...]

    def member_of(self, config: Config) -> Space | None:
        return next((space for space in self.members if config in space), None)

    def __contains__(self, config: Config) -> bool:
        return self.member_of(config) is not None

    def __iter__(self) -> Iterator[Config]:
        return itertools.chain.from_iterable(self.members)

    def sample(self, rng: random.Random) -> Config | None:
        """Each member is as likely as another, so a large one does not crowd out the rest."""
        return rng.choice(self.members).sample(rng)
