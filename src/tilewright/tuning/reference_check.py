"""With no expected results, noticing that the default configuration may be the one that is wrong."""

import math
from collections.abc import Callable, Sequence

from tilewright.tuning.records import Trial
from tilewright.tuning.space import Config

WRITES_SKIPPED_ELEMENTS = "it differs only in writing elements that the default configuration never writes"
"""Ends the detail of such a trial. One is enough for doubt: many tile sizes may skip the same remainder."""

# A search steers towards what passes, so only its first trials are a fair sample of a large space.
_FAIR_SAMPLE = 16
# Groups are gathered round at most this many candidates.
_MAX_GROUPS = 8


def writer_of_skipped_elements(trials: Sequence[Trial]) -> Trial | None:
    return next((trial for trial in trials if trial.detail.endswith(WRITES_SKIPPED_ELEMENTS)), None)


def is_disputed(trials: Sequence[Trial], whole_space: bool) -> bool:
    """Whether the default is in doubt until the wrong candidates have been compared with each other."""
    return writer_of_skipped_elements(trials) is not None or votes_needed(trials, whole_space) < math.inf


def votes_needed(trials: Sequence[Trial], whole_space: bool) -> float:
    """How many candidates must agree against the default to outvote it. Infinite if too few were wrong."""
    needed = math.inf
    judged = [trial.status for trial in trials if trial.status in ("ok", "wrong")]
    for sample in [judged] if whole_space else [judged, judged[:_FAIR_SAMPLE]]:
        if sample.count("wrong") >= (votes := max(sample.count("ok"), 2)):
            needed = min(needed, votes)
    return needed


def agreeing(
    configs: Sequence[Config], needed: int, agree: Callable[[Config, Config], bool]
) -> list[Config] | None:
    """`needed` of the configurations that all give the results of the first of them, if there are so many."""
    rest = list(configs)
    for _ in range(_MAX_GROUPS):
        if len(rest) < needed:
            break
        group, others = rest[:1], list[Config]()
        for config in rest[1:]:
            (group if agree(group[0], config) else others).append(config)
            if len(group) == needed:
                return group
        rest = others
    return None
