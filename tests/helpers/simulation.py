"""Searches that take no real time: a clock that only the simulated worker moves."""

import math
import random
from collections import defaultdict

from helpers.toy import run
from tilewright.tuning.measurement import sampling
from tilewright.tuning.measurement.pool import WorkerPool
from tilewright.tuning.measurement.worker import OutOfTime, Worker
from tilewright.tuning.records import Trial
from tilewright.tuning.task import Timing

COMPILE_SECONDS, TRIAL_SECONDS = 0.125, 0.2


def quiet(now, seconds):
    return seconds


def drifting(share, period):
    """A machine whose speed swings by so much."""
    return lambda now, seconds: seconds * (1 + share * (1 + math.sin(2 * math.pi * now / period)) / 2)


def jittering(seed):
    rng = random.Random(seed)
    return lambda now, seconds: seconds * rng.uniform(1, 1.3)


def busy(seed, rivals=3, time_slice=0.003):
    """A core that is shared with other processes. In most of our slices a helper thread is missing too."""
    rng, state = random.Random(seed), {"left": time_slice, "alone": False}

    def stretch(now, seconds):
        taken = 0.0
        while seconds > 0:
            slowness = 1.9 if state["alone"] else 1.0
            step = min(seconds * slowness, state["left"])
            seconds, taken, state["left"] = (
                seconds - step / slowness - 1e-15,
                taken + step,
                state["left"] - step,
            )
            if state["left"] <= 0:
                taken += time_slice * rng.randint(rivals - 1, rivals + 1)
                state.update(left=time_slice, alone=rng.random() < 0.7)
        return taken

    return stretch


def stalling(seed, share=0.3, factor=280):
    """Now and then everything takes far longer, for a while."""
    rng = random.Random(seed)
    stalled = defaultdict(lambda: rng.random() < share)
    return lambda now, seconds: seconds * (factor if stalled[int(now / 0.7)] else 1)


class Simulation:
    """Stands in for every worker. A toy candidate's time is its `delay` in microseconds.

    `stretch(now, seconds)` is how long the machine takes over such work, which the real estimators sample.
    """

    def __init__(self, monkeypatch, stretch=quiet):
        self.now, self.stretch = 1000.0, stretch
        self.fastest = defaultdict(lambda: math.inf)
        """The fastest sample of each delay."""
        self._was_bursty = False
        monkeypatch.setattr(Worker, "call", self._call)
        monkeypatch.setattr(WorkerPool, "compilers", 2)

    def run(self, task, **options):
        return run(task, clock=lambda: self.now, **options)

    def _spend(self, seconds, deadline):
        self.now = min(self.now + seconds, max(deadline, self.now))
        if self.now >= deadline:
            raise OutOfTime

    def _clock(self, config):
        delay = config["delay"]
        repeats = max(1, round(sampling.SAMPLE_SECONDS * 1e6 / delay))

        def sample():
            taken = self.stretch(self.now, repeats * delay * 1e-6)
            self.now += taken
            self.fastest[delay] = min(self.fastest[delay], taken / repeats)
            return taken / repeats

        return sample

    def _measure(self, config, reference, best):
        start, timing = self.now, Timing()
        if reference is None:
            estimate = sampling.time_first(self._clock(config), timing, lambda: self.now)
        else:
            clocks = self._clock(config), self._clock(reference.config)
            estimate = sampling.time_candidate(
                clocks, reference, best, timing, lambda: self.now, self._was_bursty
            )
        seconds, spread, disturbed, self._was_bursty = estimate
        cost = TRIAL_SECONDS + self.now - start
        return Trial(config, "ok", seconds, 0.0, cost=cost, spread=spread, disturbed=disturbed)

    def _call(self, method, *arguments, timeout, deadline):
        match method, arguments:
            case "compile", (_, _, seconds):
                self._spend(min(COMPILE_SECONDS, max(seconds, 0)), deadline)
                return seconds >= COMPILE_SECONDS
            case "measure", _:
                self._spend(TRIAL_SECONDS, deadline)
                return self._measure(*arguments)
            case "time_finalists", (finalists, seconds):
                clocks = [self._clock(each.config) for each in finalists]
                return sampling.time_finalists(clocks, seconds, lambda: self.now)
        raise AssertionError(f"{method} is not simulated")
