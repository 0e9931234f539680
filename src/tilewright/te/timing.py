"""`time_evaluator`'s measurements."""

import math
import statistics
from dataclasses import dataclass

from tilewright.operators.dispatch import Dispatch
from tilewright.runtime.device import Device, Stream

# A CUDA clock captures all its calls in one graph.
MAX_CALLS_PER_SAMPLE = 1000


@dataclass(frozen=True)
class BenchmarkResult:
    """Seconds a call. `results` has one mean for each repeat."""

    mean: float
    median: float
    min: float
    max: float
    std: float
    results: tuple[float, ...]

    def __str__(self) -> str:
        names = "mean", "median", "max", "min", "std"
        head = "".join(f"{f'{name} (ms)':>13}" for name in names)
        return f"Execution time summary:\n{head}\n" + "".join(
            f"{getattr(self, name) * 1e3:13.4f}" for name in names
        )


def measure(
    work: Dispatch, device: Device, stream: Stream, number: int, repeat: int, least_seconds: float
) -> BenchmarkResult:
    """A first run, on the caller's stream, warms up and may fail a bounds check."""
    work.queue(stream)
    device.wait(stream)
    if work.monitor:
        work.monitor.after_call(stream)
        work.monitor.wait(earlier=False)
    batch = min(number, MAX_CALLS_PER_SAMPLE)
    clock = device.clock(work.queue, batch)
    results = []
    for _ in range(repeat):
        samples = [clock() for _ in range(math.ceil(number / batch))]
        total = sum(samples)
        while total * batch < least_seconds:
            samples.append(clock())
            total += samples[-1]
        results.append(statistics.fmean(samples))
    mean, median, spread = statistics.fmean(results), statistics.median(results), statistics.pstdev(results)
    return BenchmarkResult(mean, median, min(results), max(results), spread, tuple(results))
