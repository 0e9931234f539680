"""The stored problems that are most like a new one."""

import math
from collections.abc import Mapping

from tilewright.tuning.ground import Relative
from tilewright.tuning.records import ranked
from tilewright.tuning.store import Problem, Store

_MOST = 3
# A share of 0 is as far from one of 1 as two sizes are whose ratio has this logarithm.
_FLAG = 3


def relatives(store: Store, problem: Problem) -> list[Relative]:
    """Those of the same kernels and device where something worked, the nearest and then the newest first."""
    kin = [
        (_distance(problem.features, other.features), other)
        for other in reversed(store.problems())
        if (other.device, other.source) == (problem.device, problem.source)
        and other.key != problem.key
        and other.features.keys() == problem.features.keys()
    ]
    found = []
    for distance, other in sorted(kin, key=lambda pair: pair[0]):
        if ranked(trials := store.trials(other)):
            found.append(Relative(distance, trials))
        if len(found) == _MOST:
            break
    return found


def _distance(one: Mapping[str, float], other: Mapping[str, float]) -> float:
    return math.hypot(*(_place(one[name]) - _place(other[name]) for name in one))


def _place(feature: float) -> float:
    """Sizes are compared by ratio, and shares and flags by difference."""
    size = abs(feature)
    return math.copysign(_FLAG * min(size, 1) + math.log(max(size, 1)), feature)
