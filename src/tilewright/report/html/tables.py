"""Sortable tables. A cell is its value's rank in its column, so the script compares integers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.core.units import duration, significant
from tilewright.report.outcome import Record
from tilewright.report.section import Section
from tilewright.report.values import ABSENT, in_order, time_of
from tilewright.tuning.causes import headline

_COVERAGE = {"pairs": "every branch, all pairs", "random": "random sample", "partial": "a branch was missed"}


@dataclass(frozen=True)
class Column:
    name: str
    texts: list[str]
    cells: list[int]
    """Indices into `texts`, or -1 for an empty cell."""
    style: str
    """The cells' CSS class. `link` leads to a section of the page, and `text` wraps."""


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    order: list[int]
    """Of the rows, until a heading is clicked."""
    marked: int = -1

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "columns": list(map(vars, self.columns))}


def _column(name: str, values: Sequence[Any], text: Callable[[Any], str] = str, style: str = "") -> Column:
    distinct, places = in_order(values)
    if distinct and distinct[-1] is ABSENT:
        distinct.pop()
    if not style and all(isinstance(value, int | float) for value in distinct):
        style = "number"
    cells = [place if place < len(distinct) else -1 for place in places]
    return Column(name, list(map(text, distinct)), cells, style)


def of_trials(section: Section) -> Table:
    trials = section.result.trials
    times = [trial.time or ABSENT for trial in trials]
    names = dict.fromkeys(name for trial in trials for name in trial.config)
    parameters = [_column(name, [trial.config.get(name, ABSENT) for trial in trials]) for name in names]
    # Named choices go before numbers, and parameters that some trials lack go last.
    parameters.sort(key=lambda column: (-1 in column.cells, column.style))
    columns = [
        _column("Trial", range(1, len(trials) + 1)),
        _column("Status", [trial.status for trial in trials], style="status"),
        _column("Time", times, duration),
        _column("Spread", [trial.spread or ABSENT for trial in trials], "{:.1%}".format),
        _column("Design", [trial.design or ABSENT for trial in trials], style="text"),
        *(each for each in parameters if len(set(each.cells)) > 1 or len(trials) == 1),
        _column("Detail", [headline(trial) or ABSENT for trial in trials], style="text"),
    ]
    order = sorted(range(len(trials)), key=lambda row: (not time_of(trials[row]), time_of(trials[row])))
    marked = next((row for row, trial in enumerate(trials) if trial is section.chosen), -1)
    return Table([column for column in columns if column.texts], order, marked)


def constants(section: Section) -> dict[str, Any]:
    """The parameters that `of_trials` leaves out, since every trial has the same."""
    first, *rest = (trial.config for trial in section.result.trials)
    return {
        name: value
        for name, value in first.items()
        if rest and all(each.get(name, ABSENT) == value for each in rest)
    }


def of_sections(sections: Sequence[Section]) -> Table:
    columns = [
        _column("Problem", [each.title for each in sections], style="link"),
        _column("Time per call", [each.seconds or ABSENT for each in sections], duration),
        _column("GFLOP/s", [each.gflops or ABSENT for each in sections], significant),
        _column(
            "Speed-up over baseline",
            [(each.speedup and each.speedup.value) or ABSENT for each in sections],
            "{:.2f}x".format,
        ),
        _column("Trials", [len(each.result.trials) for each in sections], "{:,}".format),
    ]
    return Table([column for column in columns if column.texts], list(range(len(sections))))


def of_files(record: Record) -> Table:
    files = record["files"]
    counts = {"Failures": "failures", "Variants": "variants", "Rejected": "rejected", "Distinct": "compiled"}
    columns = [
        _column("File", [file["file"] for file in files], style="text"),
        _column("Compiler", [file["compiler"] for file in files], style="text"),
        *(_column(name, [file[key] for file in files], "{:,}".format) for name, key in counts.items()),
        _column(
            "Coverage",
            [
                "given up" if file["abandoned"] else _COVERAGE.get(file["coverage"], file["coverage"])
                for file in files
            ],
        ),
        _column("Macros", [", ".join(file["macros"]) or ABSENT for file in files], style="text"),
    ]
    return Table(columns, sorted(range(len(files)), key=lambda row: -files[row]["failures"]))
