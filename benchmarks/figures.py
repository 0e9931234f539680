"""The command line of a benchmark that measures figures and holds them to targets."""

import argparse
import statistics
import sys
import timeit
from functools import partial
from typing import NamedTuple

from tilewright.core.integers import ceil_div
from tilewright.runtime import host
from tilewright.runtime.registry import open_device
from tilewright.runtime.timing import FOREIGN_FLOATS


class AtLeast(NamedTuple):
    """A target to reach. A plain number is one to stay under."""

    value: float


def median_seconds(work, number):
    return statistics.median(timeit.repeat(work, number=number, repeat=15)) / number


def in_graph(calls):
    """Something to time, for `time_in_turn`: functions of no arguments, in turn, in a PyTorch CUDA graph.

    A foreign kernel follows each call, and its own time is subtracted.
    """
    import torch

    other = partial(torch.zeros(FOREIGN_FLOATS, device="cuda").add_, 1)
    for call in *calls, other:
        call()
    torch.cuda.synchronize()

    def timed(repeats):
        steps = calls * ceil_div(repeats, len(calls))
        both = _graph_clock([work for call in steps for work in (call, other)])
        alone = _graph_clock([other] * len(steps))
        least = min(alone() for _ in range(3))
        return lambda: (both() - least) / len(steps)

    return timed


def _graph_clock(works):
    """The seconds that a graph of the works takes, by device events."""
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for work in works:
            work()
        graph.capture_end()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def sample():
        # The GPU runs this first replay while the host queues the timed one behind it.
        graph.replay()
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3

    return sample


def verdict(figure, target):
    if target is None:
        return ""
    if isinstance(target, AtLeast):
        return f" (at least {target.value:,.4g}: {'met' if figure >= target.value else 'MISSED'})"
    return f" (at most {target:,.4g}: {'met' if figure <= target else 'MISSED'})"


def parser_for(description, functions):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = ", ".join(part.__name__ for part in functions)
    parser.add_argument("parts", nargs="*", help=f"any of {names}; by default all")
    return parser


def run(parser, functions, given=lambda args: args):
    """Reports the figures of the parts that the command line names."""
    args, parts = parser.parse_args(), {part.__name__: part for part in functions}
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()}")
    print(f"{open_device(args.device).info}; host {host.processor()}, {host.cores()} cores")
    report(figure for part in args.parts or parts for figure in parts[part](given(args)))


def main(description, *functions, devices=("cpu", "cuda")):
    """Each function takes a device's name, and yields (name, figure, target, unit)."""
    parser = parser_for(description, functions)
    parser.add_argument("--device", default="cpu", choices=devices)
    run(parser, functions, lambda args: args.device)


def report(figures):
    """Prints each (name, figure, target, unit), and exits with 1 if a target was missed."""
    missed = False
    for name, figure, target, unit in figures:
        shown = f"{figure:,}" if isinstance(figure, int) else f"{figure:,.4g}"
        print(f"{name}: {shown} {unit}{verdict(figure, target)}", flush=True)
        missed |= "MISSED" in verdict(figure, target)
    sys.exit(int(missed))
