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
# An incumbent further behind than this has lost, unless its trial was disturbed.
_BEATEN_FACTOR = 2.0
_JUST_AHEAD = 0.999


def is_close(trial: Trial, leader: Trial) -> bool:
    return trial.seconds <= _FINALIST_FACTOR * leader.seconds


def finalists(trials: Sequence[Trial], incumbent: Trial | None, most: int) -> list[Trial]:
    """The incumbent goes first, so that it wins a tie."""
    leaders = ranked(trials)
    if incumbent is None or not leaders:
        return []
    best = leaders[0].seconds
    chosen = [incumbent] if incumbent.disturbed or incumbent.seconds <= _BEATEN_FACTOR * best else []
    close = (each for each in leaders if is_close(each, leaders[0]) and each not in chosen)
    return [*chosen, *close][:most]


def retimed(finalists: Sequence[Trial], estimates: Sequence[Estimate], best_of_rest: float) -> list[Trial]:
    """The finalists with their new times. `best_of_rest` is the lowest time of any other trial."""
    # If the machine has slowed, the times are scaled back as far as keeps the winner ahead of the rest.
    scale = min(1.0, _JUST_AHEAD * best_of_rest / min(each.seconds for each in estimates))
    updated = []
    for trial, new in zip(finalists, estimates, strict=True):
        seconds = max(scale * new.seconds, min(trial.seconds, new.seconds / MAX_CORRECTION))
        if new.bursty:
            seconds = min(trial.seconds, new.seconds)
        updated.append(
            replace(trial, time=seconds, score=seconds, spread=new.spread, disturbed=new.disturbed)
        )
    return updated


def with_ties_resolved(finalists: Sequence[Trial], incumbent: Trial) -> list[Trial]:
    """One that cannot be told from the incumbent gets its time, so that the ranking names the winner."""
    return [
        replace(each, time=incumbent.time, score=incumbent.time)
        if each.seconds < incumbent.seconds and not is_faster(each, incumbent)
        else each
        for each in finalists
    ]


def winner(trials: Sequence[Trial], incumbent: Trial | None) -> Trial | None:
    if incumbent is None:
        return None
    return next((each for each in ranked(trials) if is_faster(each, incumbent)), incumbent)
