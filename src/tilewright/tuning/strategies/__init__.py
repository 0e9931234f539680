"""Search strategies: generators of configurations."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence

from tilewright.tuning.records import Trial, attempts, ranked
from tilewright.tuning.space import Config, Union, config_key
from tilewright.tuning.strategies.candidates import draws
from tilewright.tuning.strategies.context import Proposals, SearchContext
from tilewright.tuning.strategies.warm_start import starting_points, transferred

Strategy = Callable[[SearchContext], Proposals]

_REPEATS_BEFORE_ENUMERATING = 200
# The surrogate model is first fitted to this many trials. Random draws make up the number.
_INITIAL_TRIALS = 8
# A search stops after this many trials in a row that gain less than this share.
_PATIENCE = 40
_GAIN = 0.015
# Local search climbs from any trial that is within this factor of the best.
_CLIMB_FACTOR = 1.25


def exhaustive(context: SearchContext) -> Proposals:
    """Every configuration. The priors go first, in case the budget runs out."""
    return itertools.chain(context.priors, context.space)


def random_draws(context: SearchContext) -> Proposals:
    drawn: set[str] = set()
    repeats = 0
    for config in draws(context.space, context.rng):
        if (key := config_key(config)) not in drawn:
            repeats = 0
            drawn.add(key)
            yield config
        elif (repeats := repeats + 1) == _REPEATS_BEFORE_ENUMERATING:
            break
    yield from context.space


def local(context: SearchContext) -> Proposals:
    """The starting points, then one-parameter moves from the fastest so far, until nothing improves."""
    yield from starting_points(context, transferred(context))
    yield None
    yield from _while_gaining(context, _climb(context))


def model(context: SearchContext) -> Proposals:
    """The starting points, then whatever a model of the trials so far finds most promising."""
    from tilewright.tuning.strategies.surrogate import SurrogateSearch

    similar = transferred(context)
    yield from starting_points(context, similar)
    yield None
    fresh = (c for c in random_draws(context) if c is not None and config_key(c) not in context.trials)
    yield from itertools.islice(fresh, max(_INITIAL_TRIALS - len(context.trials), 0))
    yield None
    if context.trials:
        choices = iter(SurrogateSearch(context, similar).choose, None)
        yield from _while_gaining(context, choices) if context.stops_early else choices


def _while_gaining(context: SearchContext, proposals: Proposals) -> Proposals:
    """Early stopping: passes the proposals on until the best time has stopped improving."""
    record, since = math.inf, attempts(context.trials.values())
    for config in proposals:
        measured = attempts(context.trials.values())
        leader = next(
            (trial for trial in ranked(context.trials.values()) if trial.config in context.space), None
        )
        if leader and (fastest := leader.seconds) < record * (1 - _GAIN):
            record, since = fastest, measured
        if measured - since >= _PATIENCE:
            return
        yield config


def _climb(context: SearchContext) -> Proposals:
    space, trials = context.space, context.trials
    fresh = random_draws(context)
    proposed: set[str] = set()
    while True:
        leaders = [trial for trial in ranked(trials.values()) if trial.config in space]
        for config in itertools.chain(_moves(space, leaders, context.rng), fresh):
            if config is not None and (key := config_key(config)) not in trials and key not in proposed:
                proposed.add(key)
                yield config
                break
        else:
            return


def _moves(space: Union, leaders: Sequence[Trial], rng: random.Random) -> Iterator[Config]:
    """Small moves from each subspace's best, any move from the very best, then small ones from the rest."""
    if not leaders:
        return
    limit = _CLIMB_FACTOR * leaders[0].seconds
    close = [(space.member_of(t.config), t.config) for t in leaders if t.seconds <= limit]
    heads = dict(reversed(close))
    origins = [(member, config, 1) for member, config in close if heads[member] is config]
    for member, config, reach in [*origins, (*close[0], None), *((*start, 1) for start in close)]:
        assert member is not None
        moves = list(member.neighbours(config, reach))
        rng.shuffle(moves)
        yield from moves


STRATEGIES: dict[str, Strategy] = {
    "model": model,
    "local": local,
    "random": random_draws,
    "exhaustive": exhaustive,
}
