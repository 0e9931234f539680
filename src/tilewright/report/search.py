"""The outcome of a search that has no peer: over a user's kernel, or for a device that is not here."""

import math

from tilewright.core.units import duration
from tilewright.report import ratios
from tilewright.report.outcome import Outcome, labelled
from tilewright.report.section import Section
from tilewright.report.summary import KernelSummary
from tilewright.report.trials import search_facts, search_line
from tilewright.tuning.causes import explained
from tilewright.tuning.records import Result, Trial, ranked

_RUNNERS_UP = 5


def outcome(result: Result, summary: KernelSummary | None = None, verification: str = "verified") -> Outcome:
    best, gain = result.best, ratios.gain(result.best, result.trials)
    record = {
        "title": result.title,
        "hardware": result.device,
        "best": best and {"config": best.config, "design": best.design, "time_us": (best.time or 0.0) * 1e6},
        "gain": gain and gain.value,
        "gain_spread": gain and gain.spread,
        "verification": verification,
        **search_facts(result),
    }
    rows = [("Problem", result.title), ("Device", result.device)]
    rows.append(("Search", search_line(record, "there was no time for one")))
    if best:
        time = duration(best.time or 0.0)
        if gain and gain.is_gain:
            time += f", {gain} the speed of the first that passed"
        rows += [("Best", best.design), ("Time", time), ("Checked", verification)]
        rows += _under("Next", _runners_up(result, best))
    rows += _under("Failed", [line.strip() for line in explained(result.trials).splitlines()])
    return Outcome(record, labelled(rows, indent=9), Section(result, summary or KernelSummary()))


def _runners_up(result: Result, best: Trial) -> list[str]:
    others = [trial for trial in ranked(result.trials) if trial.config != best.config][:_RUNNERS_UP]
    return [f"{_gap(trial, best)}  {trial.design}" for trial in others]


def _gap(trial: Trial, best: Trial) -> str:
    spread = math.hypot(trial.spread, best.spread)
    ratio = ratios.supported(trial.seconds, best.seconds, spread, trial.disturbed or best.disturbed)
    if ratio is None:
        return "unsteady"
    return f"{ratio.value - 1:+.1%} +-{spread:.1%}" if spread else f"{ratio.value - 1:+.1%}"


def _under(label: str, lines: list[str]) -> list[tuple[str, str]]:
    return [("" if index else label, line) for index, line in enumerate(lines)]
