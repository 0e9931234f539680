"""Which parameters matter.

A search's trials are few and not a fair sample: parameters move together, and some exist only beside others.
So the logarithm of the time is fitted by least squares, as a sum of one effect for each parameter's value.
Parameters are chosen by forward selection with a permutation test: the next joins the fit only if it explains
the residuals better than the best remaining parameter explains nearly any shuffle of them.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.program import Array
from tilewright.report.values import ABSENT, in_order, time_of
from tilewright.tuning.records import Trial

_SHUFFLES = 199
_SIGNIFICANCE = 0.05
_MAX_LEVELS = 32
_ROUNDING = 1e-9


class Level(NamedTuple):
    value: str
    trials: int
    factor: float
    """Its time over that of the reference value, with the other parameters that matter held equal."""


@dataclass(frozen=True)
class Effect:
    name: str
    share: float
    """Of the variance: what the fit loses without it."""
    levels: tuple[Level, ...]
    """Empty if its values are so tied to other parameters' that they cannot all be compared."""
    rivals: tuple[str, ...]
    """Parameters that would explain the same trials about as well in its place."""


@dataclass(frozen=True)
class Importance:
    trials: int
    effects: tuple[Effect, ...]
    explained: float
    """The share of the variance that the effects explain together."""
    undecided: tuple[str, ...]
    """Parameters that varied, and showed no effect beyond chance."""


def importance(trials: Sequence[Trial], chosen: Trial | None = None) -> Importance:
    """A parameter's reference value is that of the chosen trial, or else its commonest."""
    timed = [trial for trial in trials if time_of(trial)]
    names = sorted({name for trial in timed for name in trial.config})
    columns = {name: [trial.config.get(name, ABSENT) for trial in timed] for name in names}
    factors = _factors(columns)
    if not factors:
        return Importance(len(timed), (), 0.0, ())
    fit = _Fit(factors, np.log([time_of(trial) for trial in timed]))
    thresholds = fit.select()
    row = next((row for row, trial in enumerate(timed) if trial is chosen), None)
    effects = [
        fit.effect(name, [each for each in thresholds if each != name], thresholds[name], row)
        for name in thresholds
    ]
    named = {name for effect in effects for name in (effect.name, *effect.rivals)}
    return Importance(
        len(timed),
        tuple(sorted(effects, key=lambda effect: -effect.share)),
        fit.explained(list(thresholds)),
        tuple(name for name in factors if name not in named),
    )


def fastest_with(trials: Sequence[Trial], names: Sequence[str]) -> dict[str, list[Level]]:
    """For each value, its fastest trial's time over the fastest of all. The widest range comes first."""
    timed = [trial for trial in trials if time_of(trial)]
    times, found = np.array(list(map(time_of, timed))), {}
    for name in names:
        labels, codes = _factor([trial.config.get(name, ABSENT) for trial in timed])
        groups = (times[codes == code] / times.min() for code in range(len(labels)))
        found[name] = [Level(label, len(g), float(g.min())) for label, g in zip(labels, groups, strict=True)]
    return dict(sorted(found.items(), key=lambda item: -max(level.factor for level in item[1])))


class _Factor(NamedTuple):
    labels: list[str]
    codes: Array
    """Each trial's index among the labels, or -1 where the parameter does not apply."""

    def columns(self) -> Array:
        """Centred where it applies and 0 elsewhere, so that it gets no credit for where it applies."""
        applies = self.codes >= 0
        marks = self.codes[:, None] == np.arange(1, len(self.labels))
        centred: Array = (marks - marks[applies].mean(0)) * applies[:, None]
        return centred


def _factors(columns: dict[str, list[Any]]) -> dict[str, _Factor]:
    """The parameters that vary.

    Being unset counts as one more value, unless another parameter's value decides whether this one is set.
    """
    plain = {name: _factor(column) for name, column in columns.items()}
    absences = {name: np.array([value is ABSENT for value in column]) for name, column in columns.items()}
    parents = [plain[name].codes for name, absent in absences.items() if not absent.any()]
    factors = {}
    for name, absent in absences.items():
        factor = plain[name]
        if absent.any() and any(not np.isin(codes[absent], codes[~absent]).any() for codes in parents):
            inner = _factor([each for each in columns[name] if each is not ABSENT])
            codes = np.full(len(absent), -1)
            codes[~absent] = inner.codes
            factor = _Factor(inner.labels, codes)
        if len(factor.labels) > 1:
            factors[name] = factor
    return factors


def _factor(column: list[Any]) -> _Factor:
    """With too many values, numbers are binned, and otherwise the rarest values become one level."""
    values, places = in_order(column)
    labels, codes = list(map(str, values)), np.array(places)
    if len(values) <= _MAX_LEVELS:
        return _Factor(labels, codes)
    if all(isinstance(value, int | float) for value in values):
        groups = np.arange(len(values)) * _MAX_LEVELS // len(values)
        runs = (np.flatnonzero(groups == group) for group in range(_MAX_LEVELS))
        spans = [" to ".join(dict.fromkeys((labels[run[0]], labels[run[-1]]))) for run in runs]
        return _Factor(spans, groups[codes])
    common = sorted(place for place, _ in Counter(places).most_common(_MAX_LEVELS - 1))
    groups = np.full(len(values), len(common))
    groups[common] = np.arange(len(common))
    return _Factor([*(labels[place] for place in common), "others"], groups[codes])


class _Solution(NamedTuple):
    """With a column for each response."""

    coefficients: Array
    unexplained: Array
    rank: int


class _Responses(NamedTuple):
    """All that least squares needs of some centred responses."""

    moments: Array
    squares: Array


class _Fit:
    def __init__(self, factors: dict[str, _Factor], times: Array) -> None:
        self._factors, self._y = factors, times - times.mean()
        self._x = np.hstack([factor.columns() for factor in factors.values()])
        self._owners = np.repeat(list(factors), [len(factor.labels) - 1 for factor in factors.values()])
        self._gram = self._x.T @ self._x
        self._observed = self._responses(self._y[:, None])
        self._total = float(self._observed.squares[0])

    def select(self) -> dict[str, float]:
        """The parameters that matter, each with the threshold of evidence that it had to pass."""
        thresholds: dict[str, float] = {}
        rng, count = np.random.default_rng(0), len(self._y)
        shuffles = rng.permuted(np.tile(np.arange(count), (_SHUFFLES, 1)), axis=1).T
        while left := [name for name in self._factors if name not in thresholds]:
            chosen = list(thresholds)
            solution = self._solve(chosen, self._observed)
            if solution.unexplained[0] <= _ROUNDING * max(self._total, 1):
                break
            residuals = self._y - self._x @ solution.coefficients[:, 0]
            shuffled = self._responses(residuals[shuffles])
            by_chance = np.max([self._evidence(name, chosen, shuffled) for name in left], axis=0)
            threshold = max(float(np.quantile(by_chance, 1 - _SIGNIFICANCE, method="higher")), 0.0) + 1e-6
            evidence, best = max((self._evidence(name, chosen, self._observed)[0], name) for name in left)
            if evidence <= threshold:
                break
            thresholds[best] = threshold
        # Backward elimination: an early choice may only have been a proxy for later ones.
        for name in list(thresholds):
            if not self._is_significant(
                name, [each for each in thresholds if each != name], thresholds[name]
            ):
                del thresholds[name]
        return thresholds

    def explained(self, names: list[str]) -> float:
        return 1 - float(self._solve(names, self._observed).unexplained[0]) / self._total if names else 0.0

    def effect(self, name: str, others: list[str], threshold: float, row: int | None) -> Effect:
        factor = self._factors[name]
        without, whole = (self._solve(names, self._observed) for names in (others, [*others, name]))
        levels: tuple[Level, ...] = ()
        if whole.rank - without.rank == len(factor.labels) - 1:
            logs = np.append(0, whole.coefficients[self._owners == name, 0])
            counts = np.bincount(factor.codes[factor.codes >= 0])
            reference = counts.argmax() if row is None or factor.codes[row] < 0 else factor.codes[row]
            levels = tuple(
                map(Level, factor.labels, counts.tolist(), np.exp(logs - logs[reference]).tolist())
            )
        rivals = (
            rival
            for rival in self._factors
            if rival not in (name, *others)
            and self._is_significant(rival, others, threshold)
            and not self._is_significant(name, [*others, rival], threshold)
        )
        share = float(without.unexplained[0] - whole.unexplained[0]) / self._total
        return Effect(name, share, levels, tuple(rivals))

    def _is_significant(self, name: str, given: list[str], threshold: float) -> bool:
        return bool(self._evidence(name, given, self._observed)[0] > threshold)

    def _evidence(self, name: str, given: list[str], responses: _Responses) -> Array:
        """A likelihood ratio in standard units, so that a parameter gains nothing by having many values."""
        before, after = self._solve(given, responses), self._solve([*given, name], responses)
        added, spare = after.rank - before.rank, len(self._y) - 1 - after.rank
        if added < 1 or spare < 1:
            return np.zeros_like(responses.squares)
        ratio = (spare + added / 2) * np.log(before.unexplained / after.unexplained)
        return np.asarray((ratio - added) / math.sqrt(2 * added))

    def _responses(self, columns: Array) -> _Responses:
        return _Responses(self._x.T @ columns, np.square(columns).sum(0))

    def _solve(self, names: list[str], responses: _Responses) -> _Solution:
        used = np.flatnonzero(np.isin(self._owners, names))
        scales, axes = np.linalg.eigh(self._gram[np.ix_(used, used)])
        kept = scales > _ROUNDING * len(self._y)
        coefficients = np.zeros_like(responses.moments)
        coefficients[used] = axes[:, kept] / scales[kept] @ (axes[:, kept].T @ responses.moments[used])
        unexplained = responses.squares - (coefficients * responses.moments).sum(0)
        return _Solution(
            coefficients, np.maximum(unexplained, _ROUNDING * responses.squares), int(kept.sum())
        )
