"""Timing on any device: warm-up, samples of a useful length, and rivals timed in turn."""

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright.runtime.device import Clock, Device, Executable

Timed = Callable[[int], Clock]
"""Something to time: given a number of repeats, its clock."""

_SAMPLE_SECONDS = 1e-3
_MAX_REPEATS = 200


def rotating(device: Device, program: Executable, calls: Sequence[Sequence[Any]]) -> Timed:
    """The program on each call's arguments in turn. A sample goes round them a whole number of times."""

    def timed(repeats: int) -> Clock:
        arguments = itertools.cycle(calls)
        return device.clock(lambda stream: program(stream, *next(arguments)), repeats + -repeats % len(calls))

    return timed


def warm_clock(timed: Timed, warm_up: float) -> Clock:
    """A clock whose samples take about a millisecond, after the work has run for `warm_up` seconds."""
    once = timed(1)
    end = time.perf_counter() + warm_up
    fastest = once()
    while time.perf_counter() < end:
        fastest = min(fastest, once())
    repeats = min(math.ceil(_SAMPLE_SECONDS / max(fastest, 1e-9)), _MAX_REPEATS)
    return once if repeats == 1 else timed(repeats)


def timing_rounds(rivals: Sequence[Timed], warm_up: float) -> Iterator[list[float]]:
    """Each rival's median time so far, after every round of turns, so that drift hits all alike."""
    clocks = [warm_clock(rival, warm_up) for rival in rivals]
    samples: list[list[float]] = [[] for _ in clocks]
    order, rng = list(zip(clocks, samples, strict=True)), random.Random(0)
    while True:
        # A GPU that throttles runs faster after a rival that draws less power.
        rng.shuffle(order)
        for clock, taken in order:
            # Not counted: the last rival's data is in the caches, and our threads may have gone to sleep.
            clock()
            taken += [clock(), clock(), clock()]
        yield [statistics.median(taken) for taken in samples]


def time_in_turn(rivals: Sequence[Timed], seconds: float, warm_up: float = 0.01) -> list[float]:
    """The medians after about `seconds` of turns."""
    rounds = timing_rounds(rivals, warm_up)
    end = time.perf_counter() + seconds
    times = next(rounds)
    while time.perf_counter() < end:
        times = next(rounds)
    return times
