"""The end of a search: which trials are timed again, what that makes of their times, and which wins.

The lowest of many noisy times is partly luck. The *incumbent* is the trial of the heuristic's choice, or
else the first that passed, and it gives way only to one that is clearly faster.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.tuning.measurement.sampling import MAX_CORRECTION, Estimate
from tilewright.tuning.records import Trial, is_faster, ranked

# Finalists are within this factor of the best.
_FINALIST_FACTOR = 1.15
# An incumbent further behind than this has lost, unless its trial was disturbed or it is quick to time again.
_BEATEN_FACTOR, _QUICK_SECONDS = 2.0, 1e-3
_JUST_AHEAD = 0.999


def is_close(trial: Trial, leader: Trial) -> bool:
    return trial.seconds <= _FINALIST_FACTOR * leader.seconds


def finalists(trials: Sequence[Trial], incumbent: Trial | None, most: int) -> list[Trial]:
    """The incumbent goes first, so that it wins a tie."""
    leaders = ranked(trials)
    if incumbent is None or not leaders:
        return []
    best = leaders[0].seconds
    chosen = (
        [incumbent]
        if incumbent.disturbed or incumbent.seconds <= max(_BEATEN_FACTOR * best, _QUICK_SECONDS)
        else []
    )
    close = (each for each in leaders if is_close(each, leaders[0]) and each not in chosen)
    return [*chosen, *close][:most]


def retimed(finalists: Sequence[Trial], estimates: Sequence[Estimate], best_of_rest: float) -> list[Trial]:
    """The finalists with their new times. `best_of_rest` is the lowest time of any other trial."""
    # If the machine has slowed, the times are scaled back as far as keeps the winner ahead of the rest.
    scale = min(1.0, _JUST_AHEAD * best_of_rest / min(each.seconds for each in estimates))
    # One factor for all, so that their order stays the new one.
    pairs = list(zip(finalists, estimates, strict=True))
    scale = max(scale, min(1 / MAX_CORRECTION, max(trial.seconds / new.seconds for trial, new in pairs)))
    updated = []
    for trial, new in pairs:
        seconds = scale * new.seconds
        if new.bursty:
            seconds = min(trial.seconds, new.seconds)
        updated.append(
            replace(trial, time=seconds, score=seconds, spread=new.spread, disturbed=new.disturbed)
        )
    return updated


def with_ties_resolved(trials: Sequence[Trial], incumbent: Trial, is_confirmed: bool) -> list[Trial]:
    """One that cannot be told from the incumbent gets its time, so that the ranking names the winner.

    Unless they were timed again together, a lead may be all due to the correction for drift.
    """
    margin = 1.0 if is_confirmed else MAX_CORRECTION
    return [
        replace(each, time=incumbent.time, score=incumbent.time)
        if each.seconds < incumbent.seconds
        and not is_faster(replace(each, time=margin * each.seconds), incumbent)
        else each
        for each in trials
    ]


def winner(trials: Sequence[Trial], incumbent: Trial | None) -> Trial | None:
    if incumbent is None:
        return None
    return next((each for each in ranked(trials) if is_faster(each, incumbent)), incumbent)
