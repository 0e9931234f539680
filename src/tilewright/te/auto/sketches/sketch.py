"""The interface of a sketch, and the search of its model for promising parameters."""

import heapq
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar

from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.grouping import Group
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.trace import Recorder
from tilewright.tuning.space import Config

_EXPANSIONS, _PRIORS = 12, 12
# A prior is left out if the model takes it to be this much slower than the first.
_PRIOR_SLACK, _SWITCH_SLACK = 1.5, 1.8

_Values = tuple[Any, ...]


class Sketch(ABC):
    kind: ClassVar[str]
    parameters: dict[str, list[Any]]

    def __init__(self, group: Group, problem: Problem, device: DeviceInfo) -> None:
        self.root, self.members, self.problem, self.device = group.root, group.members, problem, device
        self.shape = [max(size, 1) for size in problem.shape(group.root.op.buffers[0])]
        self._estimates: dict[_Values, float] = {}

    @abstractmethod
    def _seconds(self, config: Config) -> float:
        """The model. It need only rank the configurations, and is infinite for one that cannot run."""

    @abstractmethod
    def apply(self, recorder: Recorder, config: Config) -> None: ...

    def starts(self) -> list[Config]:
        """Where the search of the model starts, besides the first value of every parameter, which can run."""
        return []

    def seconds(self, config: Config) -> float:
        return self._estimate(tuple(config[name] for name in self.parameters))

    def _estimate(self, values: _Values) -> float:
        if values not in self._estimates:
            self._estimates[values] = self._seconds(self._config(values))
        return self._estimates[values]

    def _config(self, values: _Values) -> Config:
        return dict(zip(self.parameters, values, strict=True))

    def neighbours(self, config: Config) -> list[Config]:
        """Those that can run, the most promising first."""
        near = sorted(set(self._moves(tuple(config[name] for name in self.parameters))))
        return [
            self._config(each) for each in sorted(near, key=self._estimate) if self._estimate(each) < math.inf
        ]

    def _moves(self, values: _Values) -> Iterator[_Values]:
        """One parameter takes any value, or two trade a factor of two."""
        lists = list(self.parameters.values())
        for i, choices in enumerate(lists):
            yield from ((*values[:i], each, *values[i + 1 :]) for each in choices if each != values[i])
        for up, down in itertools.permutations(range(len(lists)), 2):
            moved = list(values)
            moved[up], moved[down] = 2 * values[up], values[down] / 2
            if moved[up] in lists[up] and moved[down] in lists[down] and values[up] and values[down]:
                moved[down] = int(moved[down])
                yield tuple(moved)

    @cached_property
    def priors(self) -> list[Config]:
        """The model's best, by a best-first search, and no two of them much alike."""
        first = {name: choices[0] for name, choices in self.parameters.items()}
        seen: dict[_Values, None] = {}
        for start in self.starts() or [{}]:
            values = tuple((first | start).values())
            frontier, left = [(self._estimate(values), values)], _EXPANSIONS
            record = frontier[0][0]
            seen[values] = None
            while frontier and left:
                seconds, values = heapq.heappop(frontier)
                record, left = min(record, seconds), left - (seconds > 0.98 * record)
                for each in (each for each in self._moves(values) if each not in seen):
                    seen[each] = None
                    heapq.heappush(frontier, (self._estimate(each), each))
        best, *rest = sorted([*seen, tuple(first.values())], key=self._estimate)
        chosen = [best]
        # The model is least sure of what a switch does, so both of its sides get a trial.
        for i in (
            i
            for i, choices in enumerate(self.parameters.values())
            if choices[-1] is True and len(choices) > 1
        ):
            other = next((each for each in rest if each[i] != best[i]), best)
            if other not in chosen and self._estimate(other) < _SWITCH_SLACK * self._estimate(best):
                chosen.append(other)
        for values in itertools.takewhile(
            lambda e: self._estimate(e) < _PRIOR_SLACK * self._estimate(best), rest
        ):
            if len(chosen) < _PRIORS and all(sum(map(_differs, values, each)) > 1 for each in chosen):
                chosen.append(values)
        return list(map(self._config, chosen))


def _differs(one: Any, other: Any) -> bool:
    return bool(one != other)


def overlapped(*times: float) -> float:
    """The time of activities that mostly hide behind the longest."""
    return math.pow(sum(time**3 for time in times), 1 / 3)
