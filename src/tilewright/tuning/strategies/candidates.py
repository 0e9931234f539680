"""The configurations among which the surrogate model chooses, and random draws from a space."""

import itertools
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from tilewright.tuning.space import Config, Space, SpaceTooSparse, Union, config_key
from tilewright.tuning.strategies.context import SearchContext

_MAX_LISTED = 20_000
# Constraints may leave little of a large product, but finding that out takes a walk over it.
_MAX_WALKED = 100_000
_DRAWS = 150
# A limit on the draws' time, which only very tight constraints reach.
_DRAWING_SECONDS = 0.25
_MOVES, _MIN_MOVES = 300, 60
_REACH = 16


class CandidatePool:
    """All of a small space. Of a large one, random draws and the neighbours of some configurations."""

    def __init__(self, context: SearchContext) -> None:
        self._space, self._rng = context.space, context.rng
        self._draws, self._rest = draws(context.space, context.rng), _walk(context.space)
        self._walked: dict[str, Config] = {}
        self.all_configs = _listing(context.space)
        """By `config_key`; empty if the space is large."""

    def around(self, centres: Sequence[Config], taken: Callable[[str], bool]) -> dict[str, Config]:
        """Candidates by `config_key`; none only if the whole space is taken. Earlier centres get more."""
        end, drawn = time.monotonic() + _DRAWING_SECONDS, itertools.islice(self._draws, _DRAWS)
        found = list(itertools.takewhile(lambda _: time.monotonic() < end, drawn))
        for rank, centre in enumerate(centres, 1):
            if member := self._space.member_of(centre):
                reach = None if rank == 1 and isinstance(member, Space) else _REACH
                moves = list(member.neighbours(centre, reach))
                found += self._rng.sample(moves, min(len(moves), max(_MOVES // rank, _MIN_MOVES)))
        pool = {key: config for key, config in _keyed(found).items() if not taken(key)}
        if pool:
            return pool
        # Fall back on enumerating the space. Its last find is offered again until it is taken.
        rest = itertools.chain(self._walked.values(), self._rest)
        self._walked = _keyed(itertools.islice((c for c in rest if not taken(config_key(c))), 1))
        return self._walked


def draws(space: Union, rng: random.Random) -> Iterator[Config]:
    """Random draws, with repeats. Subspaces are equally likely, so a large one cannot crowd out the rest.

    A subspace whose draw fails is left out from then on, since each failure takes long.
    """
    members = list(space.members)
    while members:
        member = rng.choice(members)
        if (config := member.sample(rng)) is None:
            members.remove(member)
        else:
            yield config


def _walk(space: Union) -> Iterator[Config]:
    for member in space.members:
        with suppress(SpaceTooSparse):
            yield from member


def _listing(space: Union) -> dict[str, Config]:
    products = (member.parameters.values() for member in space.members if isinstance(member, Space))
    if sum(math.prod(map(len, lists)) for lists in products) > _MAX_WALKED:
        return {}
    configs = list(itertools.islice(space, _MAX_LISTED + 1))
    return _keyed(configs) if len(configs) <= _MAX_LISTED else {}


def _keyed(configs: Iterable[Config]) -> dict[str, Config]:
    return {config_key(config): config for config in configs}
