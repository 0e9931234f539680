"""The command line of a benchmark that measures figures and holds them to targets."""

import argparse
import statistics
import sys
import timeit
from typing import NamedTuple

import recording

from tilewright.runtime import host
from tilewright.runtime.registry import open_device


class AtLeast(NamedTuple):
    """A target to reach. A plain number is one to stay under."""

    value: float


def held(title, ratios, mean, worst=None):
    """The two figures of a set of speed-ups, each with its target if it has one."""
    yield f"{title}, geometric mean", statistics.geometric_mean(ratios), mean and AtLeast(mean), "x"
    yield f"{title}, worst", min(ratios), worst and AtLeast(worst), "x"


def median_seconds(work, number):
    return statistics.median(timeit.repeat(work, number=number, repeat=15)) / number


def in_graph(calls):
    """PyTorch is imported only by the benchmarks that time it."""
    from tilewright.nn import timing

    return timing.in_graph(calls)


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
    recording.add_option(parser)
    return parser


def run(parser, functions, given=lambda args: args):
    """Reports the figures of the parts that the command line names."""
    args, parts = parser.parse_args(), {part.__name__: part for part in functions}
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()}")
    print(f"{open_device(args.device).info}; host {host.processor()}, {host.cores()} cores")
    report((figure for part in args.parts or parts for figure in parts[part](given(args))), args)


def main(description, *functions, devices=("cpu", "cuda")):
    """Each function takes a device's name, and yields (name, figure, target, unit)."""
    parser = parser_for(description, functions)
    parser.add_argument("--device", default="cpu", choices=devices)
    run(parser, functions, lambda args: args.device)


def report(figures, args=None):
    """Prints each (name, figure, target, unit), and exits with 1 if a target was missed.

    If `args` has the option `--record`, it also stores those that the README shows.
    """
    missed, measured = False, []
    for name, figure, target, unit in figures:
        shown = f"{figure:,}" if isinstance(figure, int) else f"{figure:,.4g}"
        print(f"{name}: {shown} {unit}{verdict(figure, target)}", flush=True)
        missed |= "MISSED" in verdict(figure, target)
        measured.append((name, figure, target, unit))
    if args and args.record:
        recording.record(measured, getattr(args, "threads", None))
    sys.exit(int(missed))
