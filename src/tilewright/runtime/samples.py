"""What timing samples say: a time, how well it is known, and whether other work disturbed it.

Other work only ever makes a sample longer. So the samples near the fastest are the *quiet* ones, and
whatever the rest took beyond them was lost to that work.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

QUIET_FACTOR = 1.25
"""A sample is quiet if it took at most this many times as long as the fastest."""
DISTURBED_SHARE = 0.6
"""Timing counts as disturbed if it lost more than this share of its time."""
SAMPLES_A_ROUND = 3


@dataclass
class Samples:
    """The seconds per run in each sample of one piece of work, in the order taken."""

    seconds: list[float] = field(default_factory=list)

    @property
    def _quiet(self) -> list[float]:
        limit = QUIET_FACTOR * min(self.seconds)
        return [each for each in self.seconds if each <= limit]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def quiet_median(self) -> float:
        """The time on a machine that does nothing else. On such a machine it is the median."""
        return statistics.median(self._quiet)

    @property
    def uncertainty(self) -> float:
        """Half the width of a 95% interval for `quiet_median`, as a share of it.

        It is the notch of a box plot. The samples of one round are much alike, so they count as one.
        """
        if len(quiet := self._quiet) < SAMPLES_A_ROUND:
            return QUIET_FACTOR - 1
        return 1.58 * _interquartile_share(quiet) / math.sqrt(len(quiet) / SAMPLES_A_ROUND)

    @property
    def spread(self) -> float:
        """Half the range of the middle half of all the samples, as a share of their median."""
        return _interquartile_share(self.seconds) / 2 if len(self.seconds) > 1 else QUIET_FACTOR - 1

    @property
    def lost_share(self) -> float:
        """The share of the samples' time that went to other work."""
        return max(0.0, 1 - self.quiet_median / statistics.fmean(self.seconds))


def lost_share(rivals: Sequence[Samples]) -> float:
    """Of rivals that were timed in turn. A burst hits only one of them, so their losses are pooled."""
    return 1 - 1 / statistics.fmean(1 / (1 - each.lost_share) for each in rivals)


def _interquartile_share(values: Sequence[float]) -> float:
    lower, median, upper = statistics.quantiles(values, method="inclusive")
    return (upper - lower) / median
