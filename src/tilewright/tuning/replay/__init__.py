"""A search over a recorded space, where a trial is a look-up."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence

from tilewright.tuning.records import Result, Trial, ranked
from tilewright.tuning.replay.recorded import Recording
from tilewright.tuning.settings import Settings
from tilewright.tuning.space import Listed, Union, config_key
from tilewright.tuning.strategies import STRATEGIES
from tilewright.tuning.strategies.context import SearchContext, SimilarProblem


def space_of(recording: Recording) -> Union:
    """The recorded configurations, in a subspace for each set of parameter names and types."""
    members = defaultdict(list)
    for entry in recording.entries.values():
        kinds = ((name, isinstance(v, str), isinstance(v, tuple)) for name, v in entry.config.items())
        members[frozenset(kinds)].append(entry.config)
    return Union(tuple(map(Listed, members.values())))


def replay(
    recording: Recording, space: Union, settings: Settings, similar: Sequence[SimilarProblem] = ()
) -> Result:
    """The strategy sees the configurations, and the times of those that it proposes. Failures count."""
    trials: dict[str, Trial] = {}
    context = SearchContext(
        space, (), trials, random.Random(settings.seed), settings.trials is None, similar=lambda: similar
    )
    proposals = STRATEGIES["model" if settings.strategy == "auto" else settings.strategy](context)
    most = math.inf if settings.trials is None else settings.trials
    for config in proposals if most else ():
        if config is not None:
            trials[config_key(config)] = recording.entries[config_key(config)].trial
        if len(trials) >= most:
            break
    best, tried = next(iter(ranked(trials.values())), None), tuple(trials.values())
    return Result(best, tried, len(tried), settings.elapsed, title=recording.title, device=recording.device)
