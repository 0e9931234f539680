"""`time_evaluator`'s measurements."""

import math
import statistics
from dataclasses import dataclass

from tilewright.te.calling import Call

# A CUDA clock captures all its calls in one graph.
_MOST_IN_A_SAMPLE = 1000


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


def measure(call: Call, number: int, repeat: int, least_seconds: float) -> BenchmarkResult:
    def work(stream: object) -> None:
        call.program(stream, *call.values)

    work(call.stream)
    # A caller's own OpenCL queue is not one that the device knows of.
    getattr(call.stream, "finish", call.device.synchronize)()
    if call.status:
        call.status.after_call(call.stream)
        call.status.wait(earlier=False)
    batch = min(number, _MOST_IN_A_SAMPLE)
    clock = call.device.clock(work, batch)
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
