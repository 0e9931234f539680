"""Gaussian process regression over a fixed set of points, with a length scale for each facet."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tilewright.tuning.strategies.encoding import Floats, Points

# Log-normal priors: the median weight of each kind of facet, the median noise, and the spread of both.
_WEIGHTS = {"choice": 0.3, "size": 1.0, "level": 0.05, "power of two": 0.35}
_NOISE = 0.02
_SPREAD = 0.6
_STEPS = 12
_MIN_NOISE = 1e-3
# With more parameters than this, the prior weight of each is lowered in proportion.
_USUAL_PARAMETERS = 8


@dataclass(frozen=True)
class Scales:
    """The hyperparameters: the logarithms of the facets' weights and of the noise, less their priors'."""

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
    """Some steps of resilient backpropagation (Rprop) from `start` towards the most probable scales."""
    logs = np.array([*(start.facets.get(facet, 0.0) for facet in points.facets), start.noise])
    steps, before, scales = np.full(len(logs), 0.3), np.zeros(len(logs)), start
    for _ in range(_STEPS):
        signs = np.sign(_gradient(scales, points, values) - logs / _SPREAD**2)
        steps *= np.where(signs * before < 0, 0.5, 1.15)
        logs, before = logs + steps * signs, signs
        scales = Scales(dict(zip(points.facets, logs[:-1], strict=True)), logs[-1])
    return scales


def _gradient(scales: Scales, points: Points, values: Floats) -> Floats:
    """The gradient of the log likelihood, with the mean and the amplitude at their optimal values."""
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


class GaussianProcess:
    """The posterior at every point. There is `room` to observe more, each for one more Cholesky row."""

    def __init__(self, points: Points, scales: Scales, observed: list[int], room: int) -> None:
        self.observed = list(observed)
        self._x, self._noise = scales.stretch(points), scales.variance
        self._squares = np.einsum("ij,ij->i", self._x, self._x)
        count, x = len(observed), self._x[observed].astype(float)
        factor = np.linalg.cholesky(_matern(_distances(x, x)) + self._noise * np.eye(count))
        self._whiten = np.zeros((count + room, count + room))
        self._whiten[:count, :count] = np.linalg.inv(factor)
        self._rows = np.empty((count + room, len(self._x)), np.float32)
        rows = np.matmul(
            self._whiten[:count, :count].astype(np.float32),
            self._covariances(observed),
            out=self._rows[:count],
        )
        self._unexplained = 1 - np.einsum("ij,ij->j", rows, rows)

    @property
    def full(self) -> bool:
        return len(self.observed) == len(self._rows)

    def _covariances(self, rows: list[int]) -> Floats:
        return _matern(_distances(self._x[rows], self._x, self._squares))

    def observe(self, row: int) -> None:
        count = len(self.observed)
        shared = self._rows[:count, row].copy()
        own = math.sqrt(max(self._unexplained[row], 0) + self._noise)
        self._rows[count] = (self._covariances([row])[0] - shared @ self._rows[:count]) / own
        self._whiten[count, :count] = -shared @ self._whiten[:count, :count] / own
        self._whiten[count, count] = 1 / own
        self._unexplained -= self._rows[count] ** 2
        self.observed.append(row)

    def predict(self, values: Floats) -> tuple[Floats, Floats]:
        """Every point's mean and standard deviation. A pending value is NaN, and its mean stands in."""
        count = len(self.observed)
        whiten, pending = self._whiten[:count, :count], np.isnan(values)
        both = np.column_stack([np.where(pending, 0, values), ~pending])
        for row in np.flatnonzero(pending):
            both[row] = -whiten[row, :row] @ both[:row] / whiten[row, row]
        white, ones = (whiten @ both).T
        level = float(ones @ white / (ones @ ones))
        white = white - level * ones
        amplitude = float(white @ white / (~pending).sum()) + 1e-9
        mean = level + white.astype(np.float32) @ self._rows[:count]
        return mean, np.sqrt(amplitude * np.maximum(self._unexplained, 1e-6))
