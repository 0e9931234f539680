"""When a search must end: at its budget, when the calls cannot repay more, or near the device's limits."""

import math
from collections.abc import Iterable

from tilewright.tuning.records import Trial, ranked
from tilewright.tuning.settings import Settings
from tilewright.tuning.task import Task

EXPECTED_GAIN = 0.2
"""The share of each call's time that a search is taken to save."""
MIN_SEARCH_SECONDS = 1.0
"""About what a search takes to start its worker and try a second candidate."""
# A leader that takes this share less time than the last one is a gain.
_GAIN = 0.015
# A leader with more than this share of its time above the floor is not near it.
_FAR = 0.5
# These few are under way from the start, and cost little more than one.
_MIN_TRIALS = 4


class Budget:
    def __init__(self, task: Task, settings: Settings) -> None:
        self._task, self._settings = task, settings
        self._record, self._gained_at = math.inf, math.inf

    def seconds(self, incumbent: Trial | None) -> float:
        """What the whole call may take. `incumbent` is the trial of the heuristic's choice, if it has run."""
        budget, calls = self._settings.budget, self._settings.calls
        if calls is None:
            return budget
        per_call = incumbent.seconds if incumbent else self._task.expected_time()
        repaid = calls and calls * per_call * EXPECTED_GAIN
        return min(budget, repaid if repaid >= MIN_SEARCH_SECONDS else 0.0)

    def is_near_floor(self, trials: Iterable[Trial]) -> bool:
        """Whether the leader has stood for as long as the little that is left to gain is worth.

        That is 1% of the budget at 90% of the floor's speed, 6% at 80%, and all of it at half.
        """
        now = self._settings.clock()
        if not (leaders := ranked(trials)):
            return False
        leader = leaders[0]
        if leader.seconds < (1 - _GAIN) * self._record:
            self._record, self._gained_at = leader.seconds, now
        headroom = max(0.0, 1 - self._task.floor(leader.config) / leader.seconds)
        return (
            len(leaders) >= _MIN_TRIALS
            and headroom < _FAR
            and now - self._gained_at > self._settings.budget * (headroom / _FAR) ** 3
        )
