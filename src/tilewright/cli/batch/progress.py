"""Progress on standard error: a live bar on a terminal, else a line now and then."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tilewright.core.units import counted, duration
from tilewright.tuning.records import Result
from tilewright.tuning.settings import Progress

_SECONDS_A_LINE = 10


@contextmanager
def _live(frame: Callable[[], RenderableType]) -> Iterator[bool]:
    """Keeps drawing `frame()` if standard error is a terminal, and yields whether it is."""
    console = Console(stderr=True)
    # Drawing takes a core from the kernel being timed, so it is done seldom.
    live = Live(get_renderable=frame, console=console, transient=True, refresh_per_second=4)
    with live if console.is_terminal else nullcontext():
        yield console.is_terminal


def _bar(done: float, total: float | None, *texts: str) -> Table:
    line = Table.grid(padding=(0, 2))
    line.add_row(ProgressBar(total, done, 30), *texts)
    return line


@contextmanager
def showing_progress(title: str, budget: float, cases: int | None = None) -> Iterator[Progress]:
    """Of a search, with a line for each new best. With no limit of time, the bar counts the `cases`."""
    start, latest = time.monotonic(), Result(None, (), 0, 0.0)

    def status() -> str:
        best = f", best {duration(latest.best.time or 0.0)}" if latest.best else ""
        return counted(len(latest.trials), "trial") + best

    def frame() -> Group:
        elapsed = time.monotonic() - start
        if math.isinf(budget):
            bar = _bar(len(latest.trials), cases, f"{elapsed:.1f} s", status())
        else:
            bar = _bar(elapsed, budget, f"{elapsed:.1f} of {budget:g} s", status())
        return Group(Text(title), bar, Text(latest.best.design if latest.best else "", "dim"))

    def update(result: Result) -> None:
        nonlocal latest
        previous, latest = latest, result
        if not is_live and result.best != previous.best:
            print(f"{result.seconds:6.1f} s  {status()}", file=sys.stderr, flush=True)

    with _live(frame) as is_live:
        if not is_live:
            print(title, file=sys.stderr, flush=True)
        yield update


@contextmanager
def showing_residuals(title: str, goal: float) -> Iterator[list[float]]:
    """Gives a list for a solve to add its relative residuals to. The bar counts their digits."""
    residuals: list[float] = []

    def frame() -> Group:
        latest = residuals[-1] if residuals else 1.0
        digits = -math.log10(latest) if 0 < latest < 1 else 0.0
        status = f"{counted(len(residuals), 'iteration')}, residual {latest:.1e}"
        return Group(Text(title), _bar(digits, -math.log10(goal) if 0 < goal < 1 else None, status))

    with _live(frame) as is_live:
        if not is_live:
            print(title, file=sys.stderr, flush=True)
        yield residuals


@contextmanager
def showing_checks() -> Iterator[Callable[[int, int, int], None]]:
    """Off a terminal, a line now and then keeps a long check from looking stuck."""
    done, total, runs, printed = 0, 0, 0, time.monotonic()

    def status() -> str:
        return f"{done:,} of {counted(total, 'file')}, {counted(runs, 'compilation')}"

    def update(*counts: int) -> None:
        nonlocal done, total, runs, printed
        done, total, runs = counts
        if not is_live and time.monotonic() - printed > _SECONDS_A_LINE:
            printed = time.monotonic()
            print(status(), file=sys.stderr, flush=True)

    with _live(lambda: _bar(done, total or None, status())) as is_live:
        yield update
