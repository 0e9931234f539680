"""Trials as CSV."""

import csv
from collections.abc import Sequence
from pathlib import Path

from tilewright.runtime.files import writing
from tilewright.tuning.records import Trial


def write_csv(path: Path, trials: Sequence[Trial]) -> None:
    """A row a trial and a column a parameter. A trial that failed has no time."""
    parameters = sorted({name for trial in trials for name in trial.config})
    with writing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["trial", "status", "time_us", "score_us", "error", *parameters, "detail"])
        for number, trial in enumerate(trials, 1):
            times = [None if time is None else f"{time * 1e6:.3f}" for time in (trial.time, trial.score)]
            error = None if trial.error is None else f"{trial.error:.3g}"
            cells = [*(trial.config.get(name) for name in parameters), trial.detail]
            writer.writerow([number, trial.status, *times, error, *map(_inert, cells)])


def _inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula stays text."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
