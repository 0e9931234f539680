"""Notices when the reference configuration, not the candidates that differ from it, may be the wrong one.

This matters only where no results are expected, so that candidates are compared with the user's default.
"""

import math
from collections.abc import Callable, Sequence

from tilewright.core.errors import TuningError
from tilewright.tuning.causes import explained
from tilewright.tuning.records import Trial
from tilewright.tuning.space import Config, config_text

WRITES_SKIPPED_ELEMENTS = "it differs only in writing elements that the default configuration never writes"
"""Ends the detail of such a trial. One casts doubt, since many tile sizes may skip the same remainder."""

# A search steers towards what passes, so only its first trials are a fair sample of a large space.
_FAIR_SAMPLE = 16
# The most wrong candidates that all the others are compared with, in looking for a group that agrees.
_MAX_GROUPS = 8


class ReferenceFailed(TuningError):
    """The configuration that the others are compared with does not work."""


def writer_of_skipped_elements(trials: Sequence[Trial]) -> Trial | None:
    return next((trial for trial in trials if trial.detail.endswith(WRITES_SKIPPED_ELEMENTS)), None)


def is_disputed(trials: Sequence[Trial], whole_space: bool) -> bool:
    """Whether the default is in doubt until the wrong candidates have been compared with each other."""
    return writer_of_skipped_elements(trials) is not None or _votes_needed(trials, whole_space) < math.inf


def _votes_needed(trials: Sequence[Trial], whole_space: bool) -> float:
    """How many candidates must agree against the default to outvote it. Infinite if too few were wrong."""
    needed = math.inf
    judged = [trial.status for trial in trials if trial.status in ("ok", "wrong")]
    for sample in [judged] if whole_space else [judged, judged[:_FAIR_SAMPLE]]:
        if sample.count("wrong") >= (votes := max(sample.count("ok"), 2)):
            needed = min(needed, votes)
    return needed


def require_undisputed(
    reference: Config, trials: Sequence[Trial], whole_space: bool, agree: Callable[[Config, Config], bool]
) -> None:
    """Raises if the trials suggest that the reference is wrong. `agree` compares two candidates' results."""
    wrong = [trial for trial in trials if trial.status == "wrong"]
    if example := writer_of_skipped_elements(trials):
        cause = f"({config_text(example.config)}) writes elements that it leaves as they were"
    elif group := _agreeing(wrong, _votes_needed(trials, whole_space), agree):
        example, cause = group[0], f"at least {len(group)} others agree with each other and not with it"
    else:
        return
    raise ReferenceFailed(
        f"the default configuration ({config_text(reference)}) may be the wrong one: {cause}:\n"
        f"{explained([example])}\ngive the expected results, or name a default that you trust; "
        "if they differ only by rounding, raise rtol or atol"
    )


def _agreeing(trials: Sequence[Trial], needed: float, agree: Callable[[Config, Config], bool]) -> list[Trial]:
    """`needed` trials that all give the same results; empty if there are not so many."""
    rest = list(trials)
    for _ in range(_MAX_GROUPS):
        if len(rest) < needed:
            break
        group, others = rest[:1], []
        for trial in rest[1:]:
            if agree(group[0].config, trial.config):
                group.append(trial)
            else:
                others.append(trial)
            if len(group) == needed:
                return group
        rest = others
    return []
