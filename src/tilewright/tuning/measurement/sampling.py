"""How long a candidate is timed, and how its samples become its one time.

A machine's speed drifts by more than good candidates differ. So a candidate takes turns with the reference
trial, and its time is corrected by how far that has moved from its own recorded time. The correction is
bounded, and a new reference trial gets none, so no error is passed on from one trial to the next.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.runtime.device import Clock
from tilewright.runtime.samples import DISTURBED_SHARE, QUIET_FACTOR, SAMPLES_A_ROUND, Samples, lost_share
from tilewright.runtime.timing import timing_rounds
from tilewright.tuning.records import Trial, replaces_reference
from tilewright.tuning.task import Timing

SAMPLE_SECONDS = 2.5e-4
"""Far less than a scheduler's time slice, so that on a busy machine some samples are still quiet."""
MAX_CORRECTION = 1.2
# Timing stops when a candidate is behind the best by this share, divided by the rounds that it has had.
_DROP_MARGIN = 0.3
# A candidate that would be the new best gets this many times the rounds, in case it was lucky.
_NEW_BEST_FACTOR = 3
# Past this share of lost time, other work comes in bursts, and only the quiet samples mean anything.
_BURSTY_SHARE = 0.3
# It then takes this many rounds to learn as much as from one.
_BURSTY_FACTOR = 6
# A trial is disturbed if the reference trial never came within this factor of its recorded time.
_DISTURBED_FACTOR = 2.0
# Finalists are timed for at least this share of their time, and until each is known to within `_PRECISION`.
_MIN_FINALS_SHARE, _PRECISION = 0.2, 0.003


class Estimate(NamedTuple):
    seconds: float
    spread: float
    """See `Trial.spread`."""
    disturbed: bool
    bursty: bool = False
    """Whether other work took so much that the quiet samples may have been missed."""


def time_first(clock: Clock, timing: Timing, now: Callable[[], float]) -> Estimate:
    """For a search's first trial, which every later one is held against."""
    start = now()
    for count, (own,) in enumerate(timing_rounds([clock]), 1):
        share = (now() - start) / timing.sampling_seconds
        is_known = count >= timing.rounds and own.lost_share < _BURSTY_SHARE and share > 1 / _NEW_BEST_FACTOR
        if is_known or share > _NEW_BEST_FACTOR:
            break
    return _estimate(own, [own])


def time_candidate(
    clocks: Sequence[Clock],
    reference: Trial,
    best: float,
    timing: Timing,
    now: Callable[[], float],
    was_bursty: bool = False,
) -> Estimate:
    """`clocks` are the candidate's and the reference trial's, and `best` is the best time so far.

    `was_bursty` is of the last trial: one round is too short to tell whether the machine is busy.
    """
    start, recorded, quiet_rounds = now(), reference.seconds, 0
    for own, theirs in timing_rounds(clocks):
        # The reference trial shows in which rounds the candidate had its chance.
        quiet_rounds += min(theirs.seconds[-SAMPLES_A_ROUND:]) <= QUIET_FACTOR * recorded
        estimate, drift = _estimate(own, [own, theirs]), theirs.quiet_median / recorded
        seconds = estimate.seconds
        if not estimate.bursty:
            seconds /= min(max(drift, 1 / MAX_CORRECTION), MAX_CORRECTION)
        patience = _BURSTY_FACTOR if estimate.bursty or was_bursty else 1
        factor, rounds = _NEW_BEST_FACTOR if seconds < best or patience > 1 else 1, quiet_rounds / patience
        if (
            (rounds >= 1 and seconds > (1 + _DROP_MARGIN / rounds) * best)
            or rounds >= factor * timing.rounds
            or now() - start > factor * timing.sampling_seconds
        ):
            break
    if replaces_reference(seconds, reference):
        return estimate
    return estimate._replace(
        seconds=seconds,
        spread=math.hypot(own.uncertainty, theirs.uncertainty),
        disturbed=estimate.disturbed or drift > _DISTURBED_FACTOR,
    )


def time_finalists(clocks: Sequence[Clock], seconds: float, now: Callable[[], float]) -> list[Estimate]:
    """Takes turns for up to `seconds`, until the fastest is clear or the rest cannot be told from it."""
    start = now()
    for count, samples in enumerate(timing_rounds(clocks), 1):
        share = (now() - start) / seconds
        # The statistics take longer than a round, so they are worked out only now and then.
        if share >= 1 or (share >= _MIN_FINALS_SHARE and count % 4 == 0 and _is_decided(samples)):
            break
    return [_estimate(each, samples) for each in samples]


def time_finalists_both_ways(
    clocks: Sequence[Clock], other_clock: Callable[[int], Clock], seconds: float, now: Callable[[], float]
) -> list[Estimate]:
    """`other_clock` makes a clock for the finalist at a place in `clocks`, on other arrays.

    A finalist that is slower there than the first finalist gets the first's time, scaled by that loss.
    """
    start = now()
    estimates = time_finalists(clocks, seconds / 2, now)
    if not (ahead := [place for place, each in enumerate(estimates) if each.seconds < estimates[0].seconds]):
        return estimates
    others = [other_clock(place) for place in (0, *ahead)]
    left = max(seconds - (now() - start), seconds / 4)
    first, *rivals = time_finalists(others, left, now)
    for place, rival in zip(ahead, rivals, strict=True):
        if (loss := rival.seconds / first.seconds) > 1 + math.hypot(first.spread, rival.spread):
            # Were it bursty, the trial's earlier time would stand.
            estimates[place] = estimates[place]._replace(seconds=loss * estimates[0].seconds, bursty=False)
    return estimates


def _is_decided(samples: Sequence[Samples]) -> bool:
    leader, *others = sorted(samples, key=lambda each: each.quiet_median)
    gaps = (each.quiet_median / leader.quiet_median - 1 for each in others)
    doubts = (math.hypot(each.uncertainty, leader.uncertainty) for each in others)
    return lost_share(samples) < _BURSTY_SHARE and all(
        doubt < max(gap / 2, _PRECISION) for gap, doubt in zip(gaps, doubts, strict=True)
    )


def _estimate(own: Samples, rivals: Sequence[Samples]) -> Estimate:
    lost = lost_share(rivals)
    return Estimate(own.quiet_median, own.uncertainty, lost > DISTURBED_SHARE, lost > _BURSTY_SHARE)
