"""Trials' values, as statistics and tables need them: a parameter may be of any type, or be left out."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.tuning.records import Trial


class _Absent:
    def __repr__(self) -> str:
        return "not set"


ABSENT = _Absent()


def time_of(trial: Trial) -> float:
    """The seconds by which it is ranked, or 0 if it has none."""
    time = trial.time or 0.0
    return time if trial.status == "ok" and 0 < time < math.inf else 0.0


def in_order(column: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """The distinct values, numbers before the rest, and for each item of the column its index among them."""
    keys = [
        (0, value)
        if isinstance(value, int | float) and value == value
        else (1 + (value is ABSENT), str(value))
        for value in column
    ]
    distinct = dict(sorted(dict(zip(keys, column, strict=True)).items()))
    places = {key: place for place, key in enumerate(distinct)}
    return list(distinct.values()), [places[key] for key in keys]
