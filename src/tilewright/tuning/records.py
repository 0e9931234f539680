"""What a search leaves behind."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from tilewright.tuning.space import Config

Status = Literal["ok", "pruned", "compile_error", "crash", "timeout", "wrong"]

_ANCHOR_FACTOR = 1.5


@dataclass(frozen=True)
class Trial:
    """One configuration, and what became of it."""

    config: Config
    status: Status
    time: float | None = None
    """Seconds a run; None unless the status is `ok`."""
    error: float | None = None
    """The largest error, as a share of the bound that verification allows."""
    detail: str = ""
    cost: float = 0.0
    """Wall seconds spent to build, verify and time it."""
    score: float | None = None
    """What trials are ranked by: the anchor's score, times this time over the anchor's in the same turns.

    A machine's speed drifts by more than good candidates differ, so times taken apart mislead.
    """
    design: str = ""
    """What the configuration builds, in the family's own notation."""


@dataclass(frozen=True)
class Result:
    """A search, as it stands or as it ended."""

    best: Trial | None
    """None when nothing was measured, so that the heuristic decides."""
    trials: tuple[Trial, ...]
    """Every trial of this problem, those of earlier searches first."""
    new_trials: int
    seconds: float
    interrupted: bool = False
    features: Mapping[str, float] = field(default_factory=dict)
    """Facts about the problem, which with the trials make a training set."""
    title: str = ""
    device: str = ""
    """The model that the times belong to."""
    key: str = ""
    """What the store files the problem under; empty if there was no search."""

    def __repr__(self) -> str:
        from tilewright.tuning.display import as_line

        return as_line(self)

    def _repr_html_(self) -> str:
        from tilewright.tuning.display import as_html

        return as_html(self)


def displaces(score: float, anchor: Trial | None) -> bool:
    """Whether a trial becomes the one that later trials are timed beside.

    Were that always the leader, each lucky score would lower all that follow, and bury the earlier trials.
    """
    return anchor is None or _ANCHOR_FACTOR * score < (anchor.score or 0.0)


def anchor_of(trials: Iterable[Trial]) -> Trial | None:
    """Of trials in the order in which they ran."""
    anchor = None
    for trial in trials:
        if trial.status == "ok" and displaces(trial.score or 0.0, anchor):
            anchor = trial
    return anchor


def attempts(trials: Iterable[Trial]) -> int:
    """How many were run, which is what `trials=` and a search's patience count."""
    return sum(trial.status != "pruned" for trial in trials)


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """The trials that passed, best first."""
    return sorted((trial for trial in trials if trial.status == "ok"), key=lambda trial: trial.score or 0.0)
