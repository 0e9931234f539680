"""Progress on standard error: a live bar on a terminal, else a line now and then."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tilewright.core.units import counted, duration
from tilewright.tuning.records import Result
from tilewright.tuning.settings import Progress

_SECONDS_A_LINE = 10


@contextmanager
def showing_progress(title: str, budget: float, cases: int | None = None) -> Iterator[Progress]:
    """Of a search, with a line for each new best. With no limit of time, the bar counts the `cases`."""
    console = Console(stderr=True)
    start = time.monotonic()
    latest = Result(None, (), 0, 0.0)

    def standing() -> str:
        best = f", best {duration(latest.best.time or 0.0)}" if latest.best else ""
        return counted(len(latest.trials), "trial") + best

    def frame() -> Group:
        elapsed = time.monotonic() - start
        line = Table.grid(padding=(0, 2))
        if math.isinf(budget):
            line.add_row(ProgressBar(cases, len(latest.trials), 30), f"{elapsed:.1f} s", standing())
        else:
            line.add_row(ProgressBar(budget, elapsed, 30), f"{elapsed:.1f} of {budget:g} s", standing())
        return Group(Text(title), line, Text(latest.best.design if latest.best else "", "dim"))

    def update(result: Result) -> None:
        nonlocal latest
        previous, latest = latest, result
        if not console.is_terminal and result.best != previous.best:
            print(f"{result.seconds:6.1f} s  {standing()}", file=sys.stderr, flush=True)

    if console.is_terminal:
        # Drawing takes a core from the kernel being timed, so it is done seldom.
        with Live(get_renderable=frame, console=console, transient=True, refresh_per_second=4):
            yield update
    else:
        print(title, file=sys.stderr, flush=True)
        yield update


@contextmanager
def showing_checks() -> Iterator[Callable[[int, int, int], None]]:
    """Off a terminal, a line now and then keeps a long check from looking stuck."""
    console = Console(stderr=True)
    counts, printed = (0, 0, 0), time.monotonic()

    def standing() -> str:
        return f"{counts[0]:,} of {counted(counts[1], 'file')}, {counted(counts[2], 'compilation')}"

    def frame() -> Table:
        line = Table.grid(padding=(0, 2))
        line.add_row(ProgressBar(counts[1] or None, counts[0], 30), standing())
        return line

    def update(done: int, total: int, runs: int) -> None:
        nonlocal counts, printed
        counts = done, total, runs
        if not console.is_terminal and time.monotonic() - printed > _SECONDS_A_LINE:
            printed = time.monotonic()
            print(standing(), file=sys.stderr, flush=True)

    with (
        Live(get_renderable=frame, console=console, transient=True) if console.is_terminal else nullcontext()
    ):
        yield update
