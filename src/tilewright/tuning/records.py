"""What a search leaves behind: its trials and its result, which shows itself as text and as HTML."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from html import escape
from typing import Literal

from tilewright.core.units import counted, duration
from tilewright.tuning.space import Config, config_text

Status = Literal["ok", "pruned", "compile_error", "crash", "timeout", "wrong"]

# A trial replaces the reference trial only if it is this many times as fast.
_REFERENCE_FACTOR = 1.5
_MAX_HTML_ROWS = 10


@dataclass(frozen=True)
class Trial:
    """One configuration, and what became of it."""

    config: Config
    """The value of each parameter."""
    status: Status
    """`ok`, `pruned`, `compile_error`, `crash`, `timeout` or `wrong`."""
    time: float | None = None
    """Seconds a run, by which trials are ranked; None unless the status is `ok`."""
    error: float | None = None
    """The largest error, as a share of the bound that verification allows."""
    detail: str = ""
    """Why it failed, or was pruned."""
    cost: float = 0.0
    """Wall seconds spent to build, verify and time it."""
    score: float | None = None
    """The same as `time`, except in trials that were stored in format 3 or earlier."""
    design: str = ""
    """What the configuration builds, in the family's own notation."""
    spread: float = 0.0
    """How far `time` may be off, as a share of it: half a 95% interval. 0 if that was not recorded."""
    disturbed: bool = False
    """Whether other work on the machine took most of the time while it was timed."""

    def __post_init__(self) -> None:
        if self.score is None:
            object.__setattr__(self, "score", self.time)

    @property
    def seconds(self) -> float:
        """`time`, which for a trial that failed is infinite."""
        return math.inf if self.time is None else self.time


@dataclass(frozen=True)
class Result:
    """A search, as it stands or as it ended."""

    best: Trial | None
    """The fastest correct trial. None when nothing was measured, so that the heuristic decides."""
    trials: tuple[Trial, ...]
    """Every trial of this problem, those of earlier searches first."""
    new_trials: int
    """How many trials this search added."""
    seconds: float
    """The wall time of this search."""
    interrupted: bool = False
    """Whether Ctrl-C ended it."""
    features: Mapping[str, float] = field(default_factory=dict)
    """Facts about the problem, which with the trials make a training set."""
    title: str = ""
    device: str = ""
    """The model that the times belong to."""
    key: str = ""
    """What the store files the problem under; empty if there was no search."""
    disturbed: bool = False
    """Whether other work spoilt the timing, so that the next `tune` will search again."""

    def __repr__(self) -> str:
        subject = f" of {self.title}" if self.title else ""
        chosen = ""
        if best := self.best:
            chosen = f"; best {duration(best.time or 0.0)} with {best.design or config_text(best.config)}"
        return f"<tilewright result{subject}: {status_summary(self)}{chosen}>"

    def _repr_html_(self) -> str:
        return _as_html(self)


def replaces_reference(seconds: float, reference: Trial | None) -> bool:
    """Whether a trial becomes the reference trial, against which later trials are timed.

    If the best trial always did, each lucky time would lower all later ones, and bury the earlier trials.
    """
    return reference is None or _REFERENCE_FACTOR * seconds < reference.seconds


def reference_trial(trials: Iterable[Trial]) -> Trial | None:
    """The current reference trial, given the trials in the order in which they ran."""
    reference = None
    for trial in trials:
        if trial.status == "ok" and replaces_reference(trial.seconds, reference):
            reference = trial
    return reference


def attempts(trials: Iterable[Trial]) -> int:
    """How many trials were run rather than pruned. `trials=` and early stopping count these."""
    return sum(trial.status != "pruned" for trial in trials)


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """The trials that passed, best first."""
    return sorted((trial for trial in trials if trial.status == "ok"), key=lambda trial: trial.seconds)


def is_faster(one: Trial, other: Trial) -> bool:
    """By more than their times may be off."""
    return one.seconds * (1 + math.hypot(one.spread, other.spread)) < other.seconds


def status_summary(result: Result) -> str:
    """Such as `12 trials (10 ok, 2 wrong)`."""
    counts = Counter(trial.status for trial in result.trials).most_common()
    statuses = f" ({', '.join(f'{count:,} {status}' for status, count in counts)})" if counts else ""
    text = counted(len(result.trials), "trial") + statuses if result.trials else "no trial was run"
    if result.disturbed:
        text += ", disturbed by other work"
    return f"{text}, interrupted" if result.interrupted else text


def _as_html(result: Result) -> str:
    """The chosen trial and the next few. The notebook's own style for tables applies."""
    head = " on ".join(filter(None, (result.title, result.device)))
    summary = f"<p><strong>{escape(head or 'Search')}</strong><br>{escape(status_summary(result))}</p>"
    if result.best is None:
        return summary
    others = [trial for trial in ranked(result.trials) if trial != result.best]
    shown = [result.best, *others[: _MAX_HTML_ROWS - 1]]
    names = list(dict.fromkeys(name for trial in shown for name in trial.config))
    rows = [_row("th", ["", "time", *names])]
    for trial in shown:
        values = (trial.config.get(name, "") for name in names)
        rows.append(_row("td", ["chosen" if trial is result.best else "", duration(trial.seconds), *values]))
    table = f"<table><thead>{rows[0]}</thead><tbody>{''.join(rows[1:])}</tbody></table>"
    return f'{summary}<div style="overflow-x: auto">{table}</div>'


def _row(tag: str, cells: Iterable[object]) -> str:
    style = "padding: 0.2em 0.6em; text-align: right; white-space: nowrap"
    return "<tr>" + "".join(f'<{tag} style="{style}">{escape(str(cell))}</{tag}>' for cell in cells) + "</tr>"
