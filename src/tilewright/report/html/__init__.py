"""Self-contained pages, and the cards that a notebook shows."""

import os
from collections.abc import Sequence

from tilewright.report import check, solving
from tilewright.report.html.rendering import render
from tilewright.report.outcome import Record
from tilewright.report.section import Section
from tilewright.report.summary import KernelSummary
from tilewright.runtime.files import write_file
from tilewright.tuning.records import Result


def write_page(path: str | os.PathLike[str], sections: Sequence[Section]) -> None:
    """Measures the roofs of each device that this machine has, which takes about a second."""
    write_file(path, render("tuning.html.j2", sections=sections))


def write_check_page(path: str | os.PathLike[str], record: Record) -> None:
    write_file(path, render("check.html.j2", record=record, check=check))


def write_solve_page(path: str | os.PathLike[str], record: Record, residuals: Sequence[float]) -> None:
    lines = solving.lines(record).items()
    write_file(path, render("solve.html.j2", record=record, lines=lines, residuals=residuals))


def card(summary: KernelSummary, result: Result | None) -> str:
    """An operator's `_repr_html_`. It measures nothing."""
    return render("card.html.j2", section=Section(result or Result(None, (), 0, 0.0), summary))
