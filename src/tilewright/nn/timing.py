"""Times calls of PyTorch's, or of our layers, on a GPU."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from tilewright.core.integers import ceil_div
from tilewright.runtime.device import Clock
from tilewright.runtime.timing import FOREIGN_FLOATS, Timed

Call = Callable[[], object]


def in_graph(calls: Sequence[Call]) -> Timed:
    """Something to time, for `time_in_turn`: functions of no arguments, in turn, in a PyTorch CUDA graph.

    A foreign kernel follows each call, and its own time is subtracted.
    """
    other: Call = partial(torch.zeros(FOREIGN_FLOATS, device="cuda").add_, 1)
    for call in *calls, other:
        call()
    torch.cuda.synchronize()

    def timed(repeats: int) -> Clock:
        steps = list(calls) * ceil_div(repeats, len(calls))
        both = _graph_clock([work for call in steps for work in [call, other]])
        alone = _graph_clock([other] * len(steps))
        least = min(alone() for _ in range(3))
        return lambda: (both() - least) / len(steps)

    return timed


def _graph_clock(works: Sequence[Call]) -> Clock:
    """The seconds that a graph of the works takes, by device events."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for work in works:
            work()
        graph.capture_end()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def sample() -> float:
        # The GPU runs this first replay while the host queues the timed one behind it.
        graph.replay()
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1e3

    return sample
