"""Gaussian process regression over a fixed set of points, with a weight for each facet."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tilewright.tuning.strategies.encoding import Floats, Points

# What is believed before any trial: logarithms that are normal about these, with the spread below.
_WEIGHTS = {"choice": 0.3, "size": 1.0, "level": 0.05, "power of two": 0.35}
_NOISE = 0.02
_SPREAD = 0.6
_STEPS = 12
_MIN_NOISE = 1e-3
# Beyond this many, each is believed to matter less.
_USUAL_PARAMETERS = 8


@dataclass(frozen=True)
class Scales:
    """How far the fit has moved the logarithms of the facets' weights, and of the noise, from the beliefs."""

    facets: Mapping[tuple[str, str], float] = field(default_factory=dict)
    noise: float = 0.0

    def weights(self, points: Points) -> Floats:
        share = min(1.0, _USUAL_PARAMETERS / max(len({name for name, _ in points.facets}), 1))
        return np.array([share * _WEIGHTS[f[1]] * math.exp(self.facets.get(f, 0.0)) for f in points.facets])

    def stretch(self, points: Points) -> Floats:
        return np.asarray(
            points.matrix * np.sqrt(3 * self.weights(points), dtype=np.float32)[points.facet_of]
        )

    @property
    def variance(self) -> float:
        return _MIN_NOISE + _NOISE * math.exp(self.noise)


def _distances(one: Floats, other: Floats, squares: Floats | None = None) -> Floats:
    found = -2 * one @ other.T
    found += np.einsum("ij,ij->i", one, one)[:, None]
    found += np.einsum("ij,ij->i", other, other) if squares is None else squares
    return np.sqrt(np.abs(found, out=found), out=found)


def _matern(distances: Floats) -> Floats:
    return (1 + distances) * np.exp(-distances)


def fitted(start: Scales, points: Points, values: Floats) -> Scales:
    """Some steps towards the likeliest scales, each as long as the gradient's sign has been steady."""
    logs = np.array([*(start.facets.get(facet, 0.0) for facet in points.facets), start.noise])
    steps, before, scales = np.full(len(logs), 0.3), np.zeros(len(logs)), start
    for _ in range(_STEPS):
        signs = np.sign(_gradient(scales, points, values) - logs / _SPREAD**2)
        steps *= np.where(signs * before < 0, 0.5, 1.15)
        logs, before = logs + steps * signs, signs
        scales = Scales(dict(zip(points.facets, logs[:-1], strict=True)), logs[-1])
    return scales


def _gradient(scales: Scales, points: Points, values: Floats) -> Floats:
    """Of the log likelihood, with the mean and the amplitude at their best."""
    x = scales.stretch(points).astype(float)
    distances = _distances(x, x)
    inverse = np.linalg.inv(_matern(distances) + scales.variance * np.eye(len(x)))
    centred = values - inverse.sum(0) @ values / inverse.sum()
    pull = inverse @ centred
    slope = np.outer(pull, pull) * (len(x) / (pull @ centred + 1e-12)) - inverse
    pairs = slope * np.exp(-distances)
    columns = (np.einsum("ij,ij->j", x, pairs @ x) - pairs.sum(0) @ x**2) / 2
    noise = np.trace(slope) * (scales.variance - _MIN_NOISE) / 2
    return np.append(np.bincount(points.facet_of, columns, len(points.facets)), noise)


class Process:
    """Beliefs about every point, given some of them. One more costs a row of the Cholesky factor."""

    def __init__(self, points: Points, scales: Scales, given: list[int], room: int) -> None:
        self.given = list(given)
        self._x, self._noise = scales.stretch(points), scales.variance
        self._squares = np.einsum("ij,ij->i", self._x, self._x)
        count, x = len(given), self._x[given].astype(float)
        factor = np.linalg.cholesky(_matern(_distances(x, x)) + self._noise * np.eye(count))
        self._whiten = np.zeros((count + room, count + room))
        self._whiten[:count, :count] = np.linalg.inv(factor)
        self._rows = np.empty((count + room, len(self._x)), np.float32)
        rows = np.matmul(
            self._whiten[:count, :count].astype(np.float32), self._covariances(given), out=self._rows[:count]
        )
        self._unexplained = 1 - np.einsum("ij,ij->j", rows, rows)

    @property
    def full(self) -> bool:
        return len(self.given) == len(self._rows)

    def _covariances(self, places: list[int]) -> Floats:
        return _matern(_distances(self._x[places], self._x, self._squares))

    def give(self, place: int) -> None:
        count = len(self.given)
        shared = self._rows[:count, place].copy()
        own = math.sqrt(max(self._unexplained[place], 0) + self._noise)
        self._rows[count] = (self._covariances([place])[0] - shared @ self._rows[:count]) / own
        self._whiten[count, :count] = -shared @ self._whiten[:count, :count] / own
        self._whiten[count, count] = 1 / own
        self._unexplained -= self._rows[count] ** 2
        self.given.append(place)

    def predict(self, values: Floats) -> tuple[Floats, Floats]:
        """Every point's mean and deviation. A given point whose value is NaN is taken to be as expected."""
        count = len(self.given)
        whiten, awaited = self._whiten[:count, :count], np.isnan(values)
        both = np.column_stack([np.where(awaited, 0, values), ~awaited])
        for row in np.flatnonzero(awaited):
            both[row] = -whiten[row, :row] @ both[:row] / whiten[row, row]
        white, ones = (whiten @ both).T
        level = float(ones @ white / (ones @ ones))
        white = white - level * ones
        amplitude = float(white @ white / (~awaited).sum()) + 1e-9
        mean = level + white.astype(np.float32) @ self._rows[:count]
        return mean, np.sqrt(amplitude * np.maximum(self._unexplained, 1e-6))
