"""Timing on any device: among other kernels, after a warm-up, and with rivals in turn."""

import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

from tilewright.core.program import Launch, Scratch
from tilewright.runtime.device import Clock, Device, Executable, Stream, Work
from tilewright.runtime.samples import SAMPLES_A_ROUND, Samples
from tilewright.runtime.sources import PRELUDES, read_kernel

Timed = Callable[[int], Clock]
"""Something to time: given a number of repeats, its clock."""

FOREIGN_FLOATS = 4096
_SAMPLE_SECONDS = 1e-3
# Nothing is quicker than this, and times are divided by.
_MIN_SECONDS = 1e-9
# A sample has no more repeats than it would of work that takes this long.
_BRIEF_SECONDS = 5e-6


class _ForeignKernel:
    """A small kernel that stands for the rest of a program, and its own time."""

    def __init__(self, device: Device) -> None:
        kernel = read_kernel(PRELUDES / "foreign.cu", "foreign", "P", {"REAL": "float", "REAL_BYTES": 4})
        self.work = device.prepare(
            [Launch(kernel, (Scratch(4 * FOREIGN_FLOATS),), FOREIGN_FLOATS // 512, 128)]
        )
        self._clock = cache(partial(device.clock, self.work))
        self.fastest: dict[int, float] = {}
        """By count of repeats, the least that it has ever taken, so subtracting it flatters nothing."""

    def sample(self, repeats: int) -> None:
        clock = self._clock(repeats)
        self.fastest[repeats] = min(clock(), clock(), self.fastest.get(repeats, math.inf))


_foreign_kernel = cache(_ForeignKernel)


def among_others(device: Device, work: Work) -> Timed:
    """The work as a program would run it: on CUDA, a foreign kernel follows each run.

    That kernel's own time is subtracted. Back to back, one launch could start while the last one ends.
    """
    if device.info.kind != "cuda":
        return partial(device.clock, work)
    foreign = _foreign_kernel(device)

    def both(stream: Stream) -> None:
        work(stream)
        foreign.work(stream)

    def timed(repeats: int) -> Clock:
        clock = device.clock(both, repeats)
        foreign.sample(repeats)
        return lambda: max(clock() - foreign.fastest[repeats], _MIN_SECONDS)

    return timed


def rotating(device: Device, program: Executable, calls: Sequence[Sequence[Any]]) -> Timed:
    """The program on each call's arguments in turn. A sample goes round them a whole number of times."""
    arguments = itertools.cycle(calls)
    timed = cache(among_others(device, lambda stream: program(stream, *next(arguments))))
    return lambda repeats: timed(repeats + -repeats % len(calls))


def warm_clock(
    timed: Timed,
    warm_up: float,
    sample_seconds: float = _SAMPLE_SECONDS,
    now: Callable[[], float] = time.perf_counter,
) -> Clock:
    """A clock whose samples take about `sample_seconds`, after the work has run for `warm_up` seconds."""
    once = timed(1)
    end = now() + warm_up
    fastest = once()
    while now() < end:
        fastest = min(fastest, once())
    # A power of two, so that close rivals have the same count.
    repeats = 1 << max(0, round(math.log2(sample_seconds / max(fastest, _BRIEF_SECONDS))))
    return once if repeats == 1 else timed(repeats)


def timing_rounds(clocks: Sequence[Clock]) -> Iterator[list[Samples]]:
    """Each rival's samples so far, after every round of turns, so that drift hits all alike."""
    samples = [Samples() for _ in clocks]
    order, rng = list(zip(clocks, samples, strict=True)), random.Random(0)
    while True:
        # A GPU that throttles runs faster after a rival that draws less power.
        rng.shuffle(order)
        for clock, taken in order:
            # Not counted: the last rival's data is in the caches, and our threads may have gone to sleep.
            clock()
            taken.seconds += [max(clock(), _MIN_SECONDS) for _ in range(SAMPLES_A_ROUND)]
        yield samples


def sample_in_turn(rivals: Sequence[Timed], seconds: float, warm_up: float = 0.01) -> list[Samples]:
    """Each rival's samples after about `seconds` of turns."""
    rounds = timing_rounds([warm_clock(rival, warm_up) for rival in rivals])
    end = time.perf_counter() + seconds
    samples = next(rounds)
    while time.perf_counter() < end:
        next(rounds)
    return samples


def time_in_turn(rivals: Sequence[Timed], seconds: float, warm_up: float = 0.01) -> list[float]:
    """The medians after about `seconds` of turns."""
    return [each.median for each in sample_in_turn(rivals, seconds, warm_up)]
