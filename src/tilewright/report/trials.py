"""Trials as CSV."""

import csv
from pathlib import Path

from tilewright.runtime.files import writing
from tilewright.tuning.records import Result


def write_csv(path: Path, result: Result) -> None:
    """A training set: a row a trial, with its parameters, its design and the problem's features."""
    parameters = sorted({name for trial in result.trials for name in trial.config})
    features = [f"matrix_{name}" for name in result.features]
    with writing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(
            ["trial", "status", "time_us", "score_us", "error", *parameters, "detail", "design", *features]
        )
        for number, trial in enumerate(result.trials, 1):
            times = [None if time is None else f"{time * 1e6:.3f}" for time in (trial.time, trial.score)]
            error = None if trial.error is None else f"{trial.error:.3g}"
            cells = [*(trial.config.get(name) for name in parameters), trial.detail, trial.design]
            writer.writerow(
                [number, trial.status, *times, error, *map(_inert, cells), *result.features.values()]
            )


def _inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula stays text."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
