"""Bayesian optimisation: a surrogate model of the trials so far chooses the configuration to try next.

The model predicts speed as a linear trend plus a Gaussian process. The trend is a weighted sum of hints:
the family's own estimate, and a prediction from each similar problem. The next choice is the
configuration with the highest upper confidence bound.
"""

import math
from collections.abc import Sequence

import numpy as np
from threadpoolctl import ThreadpoolController

from tilewright.tuning.records import Trial
from tilewright.tuning.space import Config, config_key
from tilewright.tuning.strategies.candidates import CandidatePool
from tilewright.tuning.strategies.context import ESTIMATE, SearchContext, SimilarProblem
from tilewright.tuning.strategies.encoding import Floats, encode
from tilewright.tuning.strategies.gaussian import GaussianProcess, Scales, fitted

_MAX_TRAINING_TRIALS = 256
# The model is refitted when the trials have grown by this share; in a large space, after the minimum.
_REFIT_GROWTH, _MIN_CHOICES = 0.25, 4
# In a large space, candidates are the neighbours of this many best trials, and of as many runners-up.
_CENTRES = 4
# The standard deviations that the upper confidence bound adds to the predicted speed.
_EXPLORATION = 2.5
# The ridge penalty that pulls the hints' weights towards their initial values.
_RIDGE = 0.05


def _relative_speeds(trials: Sequence[Trial]) -> Floats:
    """Speed as a share of the best. The slower half, and the failures, all count as the worst.

    Otherwise the large differences among slow trials would hide the small ones among the fast.
    """
    speeds = np.array([1 / trial.time if trial.time else 0.0 for trial in trials])
    if not speeds.any():
        return speeds
    # While most fail, whatever works must stand out.
    floor = np.median(speeds[speeds > 0] if np.median(speeds) else speeds)
    return np.asarray(np.maximum(speeds, floor) / speeds.max())


class _Candidates:
    """Configurations as points, with the hints: the speeds that the family and similar problems predict."""

    def __init__(
        self,
        configs: dict[str, Config],
        context: SearchContext,
        similar: Sequence[SimilarProblem],
        scales: list[Scales],
    ) -> None:
        """`scales` keeps each similar problem's fitted hyperparameters. The first call fills it."""
        self.configs = configs | {config_key(t.config): t.config for each in similar for t in each.trials}
        self.keys = list(self.configs)
        self.indices = {key: row for row, key in enumerate(self.keys)}
        rows = [dict(context.coordinates(config)) for config in self.configs.values()]
        estimates = np.array([row.pop(ESTIMATE, math.inf) for row in rows])
        self.points = encode(rows)
        hints = [estimates.min() / estimates] if 0 < estimates.min() < math.inf else []
        weights = [1.0] * len(hints)
        for i, problem in enumerate(similar):
            observed = [self.indices[config_key(trial.config)] for trial in problem.trials]
            speeds = _relative_speeds(problem.trials)
            if i == len(scales):
                scales.append(fitted(Scales(), self.points[observed], speeds))
            hints.append(GaussianProcess(self.points, scales[i], observed, 0).predict(speeds)[0])
            weights.append(math.exp(similar[0].distance - problem.distance))
        self._hints = np.reshape(hints, (len(hints), len(rows))).T
        self._weights = np.array(weights) / (sum(weights) or 1)

    def trend(self, rows: Sequence[int], speeds: Floats) -> Floats:
        """For every point, the weighted sum of hints that best explains the speeds at these rows."""
        seen = self._hints[rows] - self._hints[rows].mean(0)
        normal = seen.T @ seen + _RIDGE * np.eye(len(self._weights))
        weights = np.linalg.solve(normal, seen.T @ speeds + _RIDGE * self._weights)
        return np.asarray(self._hints @ np.maximum(weights, 0))


class SurrogateSearch:
    """Chooses in rounds, each with its own candidates and fit. Within a round, new trials count at once."""

    def __init__(self, context: SearchContext, similar: Sequence[SimilarProblem]) -> None:
        self._context, self._similar, self._pool = context, similar, CandidatePool(context)
        self._blas = ThreadpoolController()
        self._scales, self._fitted_at = Scales(), 0
        self._similar_scales: list[Scales] = []
        self._pending: dict[str, Config] = {}
        self._runners_up: list[Config] = []
        self._round: tuple[_Candidates, GaussianProcess] | None = None
        self._is_available = np.zeros(0, bool)

    def choose(self) -> Config | None:
        """None once the space is exhausted. A pending choice steers the next ones away from itself."""
        # Idle BLAS threads spin, on the cores that are being timed.
        with self._blas.limit(limits=1):
            if self._round and not self._round[1].full and (config := self._best(*self._round)) is not None:
                return config
            self._round = self._next_round()
            return self._best(*self._round)

    def _taken(self, key: str) -> bool:
        return key in self._context.trials or key in self._pending

    def _best(self, candidates: _Candidates, process: GaussianProcess) -> Config | None:
        trials, observed = self._context.trials, np.array(process.observed)
        measured = np.array([candidates.keys[row] in trials for row in observed])
        rows = list(observed[measured])
        speeds = _relative_speeds([trials[candidates.keys[row]] for row in rows])
        trend = candidates.trend(rows, speeds)
        values = np.full(len(observed), np.nan)
        values[measured] = speeds - trend[rows]
        mean, deviation = process.predict(values)
        upper_bound = trend + mean + _EXPLORATION * deviation
        while self._is_available.any():
            row = int(np.where(self._is_available, upper_bound, -np.inf).argmax())
            self._is_available[row] = False
            if not self._taken(key := candidates.keys[row]):
                process.observe(row)
                if not self._pool.all_configs:
                    runners_up = np.argsort(np.where(self._is_available, -upper_bound, np.inf))[:_CENTRES]
                    self._runners_up = [candidates.configs[candidates.keys[each]] for each in runners_up]
                return self._pending.setdefault(key, candidates.configs[key])
        return None

    def _next_round(self) -> tuple[_Candidates, GaussianProcess]:
        context, trials, all_configs = self._context, self._context.trials, self._pool.all_configs
        self._pending = {key: config for key, config in self._pending.items() if key not in trials}
        order = sorted(trials, key=lambda key: trials[key].seconds)
        training = order[: _MAX_TRAINING_TRIALS // 2]
        slower = order[len(training) :]
        training += context.rng.sample(slower, min(len(slower), _MAX_TRAINING_TRIALS - len(training)))
        if all_configs and self._round and self._round[0].indices.keys() >= set(training):
            candidates = self._round[0]
        else:
            leaders = [trials[key].config for key in order[:_CENTRES]]
            pool = all_configs or self._pool.around([*leaders, *self._runners_up], self._taken)
            known = {key: trials[key].config for key in training} | self._pending
            configs = {config_key(each): each for each in self._runners_up} | pool | known
            candidates = _Candidates(configs, context, self._similar, self._similar_scales)
        self._is_available = np.ones(len(candidates.keys), bool)
        self._is_available[[candidates.indices[key] for key in trials if key in candidates.indices]] = False
        observed = [candidates.indices[key] for key in training]
        choices = max(int(_REFIT_GROWTH * len(observed)), _MIN_CHOICES)
        if len(trials) >= self._fitted_at + choices // 2:
            speeds = _relative_speeds([trials[key] for key in training])
            residuals = speeds - candidates.trend(observed, speeds)[observed]
            self._scales = fitted(self._scales, candidates.points[observed], residuals)
            self._fitted_at = len(trials)
        observed += [candidates.indices[key] for key in self._pending]
        room = choices if all_configs else _MIN_CHOICES
        return candidates, GaussianProcess(candidates.points, self._scales, observed, room)
