"""Searches that take no real time: a clock that only the simulated worker moves."""

from helpers.toy import run
from tilewright.tuning.measurement.worker import OutOfTime, Worker
from tilewright.tuning.records import Trial

COMPILE_SECONDS, TRIAL_SECONDS, COMPARISON_SECONDS = 0.125, 0.25, 0.125


class Simulation:
    """Stands in for every worker. A toy candidate's time is its `delay` in microseconds, times `noise()`."""

    def __init__(self, monkeypatch, noise=lambda: 1.0):
        self.now, self._noise = 1000.0, noise
        monkeypatch.setattr(Worker, "call", self._call)

    def run(self, task, **options):
        return run(task, clock=lambda: self.now, **options)

    def _spend(self, seconds, deadline):
        self.now = min(self.now + seconds, max(deadline, self.now))
        if self.now >= deadline:
            raise OutOfTime

    def _call(self, method, *arguments, timeout, deadline):
        match method, arguments:
            case "compile", _:
                return self._spend(COMPILE_SECONDS, deadline)
            case "measure", (config, reference, _):
                self._spend(TRIAL_SECONDS, deadline)
                seconds = config["delay"] * 1e-6
                score = reference.score * seconds / reference.time * self._noise() if reference else seconds
                return Trial(config, "ok", seconds, 0.0, cost=TRIAL_SECONDS, score=score)
            case "faster_of", pair:
                self._spend(COMPARISON_SECONDS, deadline)
                return min(pair, key=lambda config: config["delay"])
        raise AssertionError(f"{method} is not simulated")
