"""Search strategies.

A strategy is a generator of configurations. It reads `trials`, which grows as they are measured;
the search skips what was already tried. Yielding None asks for the proposals so far to be measured first.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence

from tilewright.tuning.records import Trial, attempts, ranked
from tilewright.tuning.space import Config, Union, config_key

Proposals = Iterator[Config | None]
Strategy = Callable[[Union, Sequence[Config], Mapping[str, Trial], random.Random], Proposals]

_REPEATS_BEFORE_ENUMERATING = 200
# Local search stops after this many trials in a row that gain less than this share.
_PATIENCE = 40
_GAIN = 0.015
# The leader of another member of the union is worth climbing from while within this factor.
_CONTENDER = 1.25


def exhaustive(
    space: Union, priors: Sequence[Config], trials: Mapping[str, Trial], rng: random.Random
) -> Proposals:
    """Everything, the priors first in case the budget ends the walk."""
    return itertools.chain(priors, space)


def random_draws(
    space: Union, priors: Sequence[Config], trials: Mapping[str, Trial], rng: random.Random
) -> Proposals:
    drawn: set[str] = set()
    repeats = 0
    while repeats < _REPEATS_BEFORE_ENUMERATING:
        config = space.sample(rng)
        if config is None or config_key(config) in drawn:
            repeats += 1
            continue
        repeats = 0
        drawn.add(config_key(config))
        yield config
    yield from space


def local(
    space: Union, priors: Sequence[Config], trials: Mapping[str, Trial], rng: random.Random
) -> Proposals:
    """The priors, then one-parameter moves from the fastest so far, until nothing improves."""
    yield from priors
    yield None
    draws = random_draws(space, priors, trials, rng)
    proposed: set[str] = set()
    record, since = float("inf"), attempts(trials.values())
    while True:
        leaders = [trial for trial in ranked(trials.values()) if trial.config in space]
        measured = attempts(trials.values())
        if leaders and (fastest := leaders[0].score or 0.0) < record * (1 - _GAIN):
            record, since = fastest, measured
        if measured - since >= _PATIENCE:
            return
        for config in itertools.chain(_moves(space, leaders, rng), draws):
            if config is not None and (key := config_key(config)) not in trials and key not in proposed:
                proposed.add(key)
                yield config
                break
        else:
            return


def _moves(space: Union, leaders: Sequence[Trial], rng: random.Random) -> Iterator[Config]:
    """Small moves from each format's leader, any move from the best, then small moves from the rest."""
    if not leaders:
        return
    limit = _CONTENDER * (leaders[0].score or 0.0)
    close = [(space.member_of(t.config), t.config) for t in leaders if (t.score or 0.0) <= limit]
    heads = dict(reversed(close))
    starts = [(member, config, 1) for member, config in close if heads[member] is config]
    for member, config, reach in [*starts, (*close[0], None), *((*start, 1) for start in close)]:
        assert member is not None
        moves = list(member.neighbours(config, reach))
        rng.shuffle(moves)
        yield from moves


STRATEGIES: dict[str, Strategy] = {"local": local, "random": random_draws, "exhaustive": exhaustive}
