"""A search's trials: in sum, and as CSV."""

import csv
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tilewright.core.units import counted, duration
from tilewright.runtime.files import writing
from tilewright.tuning.records import Result

# Why a search ran no trial, for `search_line`.
BY_HEURISTIC = "a heuristic chose the kernel"
NO_TIME = "the budget was too short"


def search_facts(result: Result) -> dict[str, Any]:
    return {
        "tuning_seconds": result.seconds,
        "trials": len(result.trials),
        "new_trials": result.new_trials,
        "statuses": dict(Counter(trial.status for trial in result.trials)),
        "interrupted": result.interrupted,
        "disturbed": result.disturbed,
    }


def search_line(facts: Mapping[str, Any], otherwise: str) -> str:
    """`search_facts` in words. `otherwise` says what decided if there was no trial."""
    spent = duration(facts["tuning_seconds"])
    if facts["interrupted"]:
        spent += ", interrupted"
    if facts["disturbed"]:
        spent += ", disturbed by other programs, so the next run will search again"
    trials, new = facts["trials"], facts["new_trials"]
    if not trials:
        return f"{spent}; no trial was run: {otherwise}"
    if not new:
        return f"none needed: reused {counted(trials, 'stored trial')} in {spent}"
    statuses = ", ".join(f"{count} {status}" for status, count in facts["statuses"].items())
    stored = f" and {trials - new:,} from earlier runs" if trials > new else ""
    return f"{counted(new, 'trial')}{stored} ({statuses}) in {spent}"


def write_csv(path: Path, result: Result, prefix: str = "matrix_") -> None:
    """A training set: a row a trial, with its parameters, its design and the problem's features."""
    parameters = sorted({name for trial in result.trials for name in trial.config})
    features = [prefix + name for name in result.features]
    rows = []
    for number, trial in enumerate(result.trials, 1):
        times = [None if time is None else f"{time * 1e6:.3f}" for time in (trial.time, trial.score)]
        error = None if trial.error is None else f"{trial.error:.3g}"
        cells = [*(trial.config.get(name) for name in parameters), trial.detail, trial.design]
        rows.append([number, trial.status, *times, error, *cells, *result.features.values()])
    header = ["trial", "status", "time_us", "score_us", "error", *parameters, "detail", "design", *features]
    write_table(path, header, rows)


def write_table(path: Path, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    with writing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(_not_a_formula, row) for row in (header, *rows))


def _not_a_formula(cell: object) -> object:
    """Text that a spreadsheet would run as a formula stays text."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
