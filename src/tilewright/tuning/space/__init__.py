"""Spaces of configurations."""

import copy
import itertools
import json
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.tuning.space.constraints import Constraints
from tilewright.tuning.space.formulas import Formula, formula

Config = dict[str, Any]

MAX_PARAMETERS = 256
MAX_CONSTRAINTS = 1000
MAX_VALUES = 1 << 20
# Rejections by the constraints before giving up: in a row while enumerating, and while building one draw.
MAX_REFUSALS, MAX_TRIES = 500_000, 200_000
# Constraints that cost more steps than this get fewer tries, so that giving up takes the same time.
_USUAL_COST = 300
_UNIFORM_DRAWS = 60
# A bound on a product or a sum is met near one end of the lists, so restarts skew draws towards an end.
_MAX_SKEW = 24
_MAX_REACH = 500
# The neighbours of a listed configuration: for each unit of `reach`, and with no `reach`.
_NEAREST, _NEAR = 10, 40


def config_key(config: Config) -> str:
    """The same text for equal configurations; also how the store writes one."""
    return json.dumps(config, sort_keys=True)


def config_text(config: Config, separator: str = ", ") -> str:
    return separator.join(f"{name}={value}" for name, value in config.items())


def config_of(key: str) -> Config:
    return {name: plain(value) for name, value in json.loads(key).items()}


class SpaceTooSparse(InputError):
    """The constraints reject so many configurations in a row that enumerating the space would never end."""


class Space:
    """A search space: every combination of the parameters' values that `where` accepts.

    Args:
        parameters: Each parameter's name, and its values: numbers, strings or tuples. The search assumes that
            neighbouring values behave alike, so list them in order.
        where: One constraint or a list. Each is a function that takes the parameters it needs by name, or an
            expression in a string.

    Example:
        space = tw.Space({"TILE": [16, 32, 64], "LANES": [4, 8]}, where="TILE >= 4 * LANES")
        configs = list(space)
    """

    def __init__(
        self,
        parameters: Mapping[str, Iterable[Any]],
        where: Callable[..., bool] | str | Sequence[Callable[..., bool] | str] | None = (),
    ) -> None:
        if not isinstance(parameters, Mapping) or not all(isinstance(name, str) for name in parameters):
            raise InputError(f"a space maps each parameter's name to its values, unlike {parameters!r:.60}")
        if len(parameters) > MAX_PARAMETERS:
            raise InputError(
                f"a space may have {MAX_PARAMETERS} parameters, and this has {len(parameters):,}"
            )
        self._indices = {name: _indices(name, values) for name, values in parameters.items()}
        self.parameters = {name: list(indices) for name, indices in self._indices.items()}
        if where is None:
            where = ()
        rules = where if isinstance(where, list | tuple) else [where]
        if len(rules) > MAX_CONSTRAINTS:
            raise InputError(f"a space may have {MAX_CONSTRAINTS:,} constraints, and this has {len(rules):,}")
        formulas = [formula(rule, "a constraint", self.parameters) for rule in rules]
        if listed := next((each for each in formulas if each.is_list), None):
            raise InputError(f"{listed.what} is a list, which is always true; join its parts with and")
        self._formulas, self._constraints = formulas, Constraints(formulas, self.parameters)
        cost = max(len(parameters) + sum(each.cost for each in formulas), _USUAL_COST)
        self._max_refusals, self._max_tries = (
            most * _USUAL_COST // cost for most in (MAX_REFUSALS, MAX_TRIES)
        )

    def narrowed(self, rules: Sequence[Formula]) -> "Space":
        """With further constraints."""
        space = copy.copy(self)
        space._formulas = [*self._formulas, *rules]
        space._constraints = Constraints(space._formulas, self.parameters)
        return space

    def __repr__(self) -> str:
        counts = " x ".join(f"{len(values)} {name}" for name, values in self.parameters.items())
        return f"Space({counts})"

    def __contains__(self, config: Config) -> bool:
        return (
            config.keys() == self.parameters.keys()
            and all(_is_among(plain(config[name]), indices) for name, indices in self._indices.items())
            and self._constraints.allow(config)
        )

    def own(self, config: Config) -> Config:
        """An equal configuration made of the user's own objects, which may be tuples with methods."""
        return {name: values[self._indices[name][config[name]]] for name, values in self.parameters.items()}

    def __iter__(self) -> Iterator[Config]:
        """In the order of the lists, the last parameter changing fastest."""
        names, refused = list(self.parameters), 0

        def completions(chosen: Config) -> Iterator[Config]:
            nonlocal refused
            name, last = names[len(chosen)], len(chosen) + 1 == len(names)
            for value in self.parameters[name]:
                config = {**chosen, name: value}
                if not (
                    self._constraints.allow(config) if last else self._constraints.may_allow(config, name)
                ):
                    if (refused := refused + 1) > self._max_refusals:
                        raise SpaceTooSparse(
                            f"the constraints refuse over {self._max_refusals:,} configurations in a row"
                        )
                elif last:
                    refused = 0
                    yield config
                else:
                    yield from completions(config)

        return completions({}) if names else filter(self._constraints.allow, [{}])

    def sample(self, rng: random.Random) -> Config | None:
        """A draw that never enumerates the space; None if the constraints refuse too much.

        It is uniform, unless they accept so little that it must be built up a parameter at a time.
        """
        for _ in range(_UNIFORM_DRAWS):
            config = {name: rng.choice(values) for name, values in self.parameters.items()}
            if self._constraints.allow(config):
                return config
        built: Config = {}
        for names in self._constraints.groups:
            if (part := self._built_up(names, rng)) is None:
                return None
            built |= part
        return {name: built[name] for name in self.parameters} if self._constraints.allow(built) else None

    def _built_up(self, names: Sequence[str], rng: random.Random) -> Config | None:
        """Chooses the parameters one by one, and restarts when no value fits those already chosen."""
        chosen: Config = {}
        tries, restarts, skew = 0, 0, 1.0
        while len(chosen) < len(names):
            values = self.parameters[name := names[len(chosen)]]
            index = int(len(values) * rng.random() ** abs(skew))
            for value in itertools.chain([values[index if skew > 0 else ~index]], _shuffled(values, rng)):
                chosen[name] = value
                if (tries := tries + 1) > self._max_tries:
                    return None
                if self._constraints.may_allow(chosen, name):
                    break
            else:
                chosen, restarts = {}, restarts + 1
                skew = rng.choice((1, -1)) * rng.uniform(1, min(1 + restarts / 8, _MAX_SKEW))
        return chosen

    def neighbours(self, config: Config, reach: int | None = None) -> Iterator[Config]:
        """What differs from `config` in one parameter, by at most `reach` places in its list."""
        reach = _MAX_REACH if reach is None else reach
        for name, values in self.parameters.items():
            here = self._indices[name][config[name]]
            for value in values[max(here - reach, 0) : here] + values[here + 1 : here + 1 + reach]:
                if self._constraints.allow(moved := {**config, name: value}):
                    yield moved


def _is_among(value: Any, indices: Mapping[Any, int]) -> bool:
    try:
        return value in indices
    except TypeError:
        return False


def _shuffled(values: Sequence[Any], rng: random.Random) -> Iterator[Any]:
    """A lazy Fisher-Yates shuffle, since the first value is usually enough."""
    moved: dict[int, int] = {}
    for left in range(len(values), 0, -1):
        index = rng.randrange(left)
        yield values[moved.get(index, index)]
        moved[index] = moved.get(left - 1, left - 1)


def plain(value: Any) -> Any:
    """A value as it comes back from the store: Python's own numbers, and tuples for sequences."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    return tuple(map(plain, value)) if isinstance(value, list) or type(value) is tuple else value


def _indices(name: str, values: Iterable[Any]) -> dict[Any, int]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"parameter {name} must have a list of values, such as [{values!r:.40}]")
    listed = [plain(value) for value in itertools.islice(values, MAX_VALUES + 1)]
    if not listed:
        raise InputError(f"parameter {name} has no values")
    if len(listed) > MAX_VALUES:
        raise InputError(f"parameter {name} has over {MAX_VALUES:,} values; make it several parameters")
    try:
        json.dumps(listed, allow_nan=False)
        distinct = dict.fromkeys(sorted(listed, key=repr) if isinstance(values, Set) else listed)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the values of {name} must be numbers, strings or tuples of them: {error}"
        ) from None
    return {value: index for index, value in enumerate(distinct)}


class Listed:
    """Configurations given one by one, for a space whose parameters hang together too closely for `Space`."""

    def __init__(self, configs: Sequence[Config]) -> None:
        self._configs = configs
        self._indices = {config_key(config): index for index, config in enumerate(configs)}
        ranks = []
        for name in sorted({name for config in configs for name in config}):
            column: list[Any] = [config.get(name) for config in configs]
            # A parameter that is left out comes before every value.
            order = {value: rank for rank, value in enumerate(sorted(set(column) - {None}), 1)}
            ranks.append([order.get(value, 0) for value in column])
        self._ranks = np.array(ranks).T

    def __contains__(self, config: Config) -> bool:
        return config_key(config) in self._indices

    def __iter__(self) -> Iterator[Config]:
        return iter(self._configs)

    def sample(self, rng: random.Random) -> Config:
        return rng.choice(self._configs)

    def neighbours(self, config: Config, reach: int | None = None) -> Iterator[Config]:
        """The nearest few, or more with no `reach`. One long move is nearer than two short ones."""
        moves = np.abs(self._ranks - self._ranks[self._indices[config_key(config)]])
        distances = (moves > 0).sum(1) + np.log1p(moves).sum(1) / 4
        nearest = np.argsort(distances, kind="stable")[1 : 1 + (_NEAR if reach is None else _NEAREST * reach)]
        return (self._configs[index] for index in nearest)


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
