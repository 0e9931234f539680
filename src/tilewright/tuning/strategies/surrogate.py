"""The cost model: it learns from the trials which configuration to try next."""

import math
from collections.abc import Sequence

import numpy as np
from threadpoolctl import ThreadpoolController

from tilewright.tuning.records import Trial
from tilewright.tuning.space import Config, config_key
from tilewright.tuning.strategies.candidates import CandidatePool
from tilewright.tuning.strategies.context import ESTIMATE, SearchContext, SimilarProblem
from tilewright.tuning.strategies.encoding import Floats, encode
from tilewright.tuning.strategies.gaussian import Process, Scales, fitted

_MAX_LEARNT = 256
# A round lasts until the trials have grown by this share; in a large space, for the fewest choices.
_GROWTH, _FEWEST_CHOICES = 0.25, 4
_LEADERS, _HOPES = 4, 4
# The deviations that are added to a configuration's expected merit.
_BOLDNESS = 2.5
# How firmly a hint keeps the weight that it starts with.
_TRUST = 0.05


def _relative_speeds(trials: Sequence[Trial]) -> Floats:
    """Speed as a share of the best. The slower half, and the failures, all count as the worst.

    The cliffs among them would hide the slopes among the fast.
    """
    speeds = np.array([1 / trial.score if trial.score else 0.0 for trial in trials])
    if not speeds.any():
        return speeds
    # While most fail, whatever works must stand out.
    floor = np.median(speeds[speeds > 0] if np.median(speeds) else speeds)
    return np.asarray(np.maximum(speeds, floor) / speeds.max())


class _Candidates:
    """Configurations as points, with the hints: what the family and each relative expect of them."""

    def __init__(
        self,
        configs: dict[str, Config],
        context: SearchContext,
        similar: Sequence[SimilarProblem],
        scales: list[Scales],
    ) -> None:
        """`scales` are the relatives' own, and are filled in by the first call."""
        self.configs = configs | {config_key(t.config): t.config for each in similar for t in each.trials}
        self.keys = list(self.configs)
        self.places = {key: place for place, key in enumerate(self.keys)}
        rows = [dict(context.coordinates(config)) for config in self.configs.values()]
        estimates = np.array([row.pop(ESTIMATE, math.inf) for row in rows])
        self.points = encode(rows)
        hints = [estimates.min() / estimates] if 0 < estimates.min() < math.inf else []
        trusts = [1.0] * len(hints)
        for i, problem in enumerate(similar):
            given = [self.places[config_key(trial.config)] for trial in problem.trials]
            merits = _relative_speeds(problem.trials)
            if i == len(scales):
                scales.append(fitted(Scales(), self.points[given], merits))
            hints.append(Process(self.points, scales[i], given, 0).predict(merits)[0])
            trusts.append(math.exp(similar[0].distance - problem.distance))
        self._hints = np.reshape(hints, (len(hints), len(rows))).T
        self._weights = np.array(trusts) / (sum(trusts) or 1)

    def trend(self, places: Sequence[int], merits: Floats) -> Floats:
        """For every point, the sum of hints that best explains these merits."""
        seen = self._hints[places] - self._hints[places].mean(0)
        normal = seen.T @ seen + _TRUST * np.eye(len(self._weights))
        weights = np.linalg.solve(normal, seen.T @ merits + _TRUST * self._weights)
        return np.asarray(self._hints @ np.maximum(weights, 0))


class SurrogateSearch:
    """Chooses in rounds, each with its own candidates and fit. Within one, every new trial counts at once."""

    def __init__(self, context: SearchContext, similar: Sequence[SimilarProblem]) -> None:
        self._context, self._similar, self._pool = context, similar, CandidatePool(context)
        self._blas = ThreadpoolController()
        self._scales, self._fitted_at = Scales(), 0
        self._similar_scales: list[Scales] = []
        self._awaited: dict[str, Config] = {}
        self._hopes: list[Config] = []
        self._round: tuple[_Candidates, Process] | None = None
        self._open = np.zeros(0, bool)

    def choose(self) -> Config | None:
        """None once the space is exhausted. A choice still to be measured keeps the next away from it."""
        # Idle BLAS threads spin, on the cores that are being timed.
        with self._blas.limit(limits=1):
            if self._round and not self._round[1].full and (config := self._best(*self._round)) is not None:
                return config
            self._round = self._next_round()
            return self._best(*self._round)

    def _taken(self, key: str) -> bool:
        return key in self._context.trials or key in self._awaited

    def _best(self, candidates: _Candidates, process: Process) -> Config | None:
        trials, given = self._context.trials, np.array(process.given)
        measured = np.array([candidates.keys[place] in trials for place in given])
        places = list(given[measured])
        merits = _relative_speeds([trials[candidates.keys[place]] for place in places])
        trend = candidates.trend(places, merits)
        values = np.full(len(given), np.nan)
        values[measured] = merits - trend[places]
        mean, deviation = process.predict(values)
        promise = trend + mean + _BOLDNESS * deviation
        while self._open.any():
            place = int(np.where(self._open, promise, -np.inf).argmax())
            self._open[place] = False
            if not self._taken(key := candidates.keys[place]):
                process.give(place)
                if not self._pool.whole:
                    hopes = np.argsort(np.where(self._open, -promise, np.inf))[:_HOPES]
                    self._hopes = [candidates.configs[candidates.keys[each]] for each in hopes]
                return self._awaited.setdefault(key, candidates.configs[key])
        return None

    def _next_round(self) -> tuple[_Candidates, Process]:
        context, trials, whole = self._context, self._context.trials, self._pool.whole
        self._awaited = {key: config for key, config in self._awaited.items() if key not in trials}
        order = sorted(trials, key=lambda key: trials[key].score or math.inf)
        learnt = order[: _MAX_LEARNT // 2]
        learnt += context.rng.sample(order[len(learnt) :], min(len(order), _MAX_LEARNT) - len(learnt))
        if whole and self._round and self._round[0].places.keys() >= set(learnt):
            candidates = self._round[0]
        else:
            leaders = [trials[key].config for key in order[:_LEADERS]]
            pool = whole or self._pool.around([*leaders, *self._hopes], self._taken)
            known = {key: trials[key].config for key in learnt} | self._awaited
            configs = {config_key(hope): hope for hope in self._hopes} | pool | known
            candidates = _Candidates(configs, context, self._similar, self._similar_scales)
        self._open = np.ones(len(candidates.keys), bool)
        self._open[[candidates.places[key] for key in trials if key in candidates.places]] = False
        given = [candidates.places[key] for key in learnt]
        choices = max(int(_GROWTH * len(given)), _FEWEST_CHOICES)
        if len(trials) >= self._fitted_at + choices // 2:
            merits = _relative_speeds([trials[key] for key in learnt])
            residues = merits - candidates.trend(given, merits)[given]
            self._scales, self._fitted_at = (
                fitted(self._scales, candidates.points[given], residues),
                len(trials),
            )
        given += [candidates.places[key] for key in self._awaited]
        return candidates, Process(
            candidates.points, self._scales, given, choices if whole else _FEWEST_CHOICES
        )
