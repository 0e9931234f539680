"""The outcome of a search that has no baseline: over a user's kernel, or for a device that is not here."""

import math

from tilewright.core.units import duration
from tilewright.report import ratios
from tilewright.report.outcome import Outcome, labelled
from tilewright.report.section import Section
from tilewright.report.summary import KernelSummary
from tilewright.report.trials import NO_TIME, search_facts, search_line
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
    rows.append(("Tuning", search_line(record, NO_TIME)))
    if best:
        rows += [("Best", best.design), ("Time", f"{duration(best.time or 0.0)} per call")]
        if gain and gain.is_gain:
            rows.append(("Speed-up", f"{gain} over the first trial that passed"))
        rows.append(("Results", verification))
        rows += _under("Runners-up", _runners_up(result, best))
    rows += _under("Failed", [line.strip() for line in explained(result.trials).splitlines()])
    return Outcome(record, labelled(rows), Section(result, summary or KernelSummary()))


def _runners_up(result: Result, best: Trial) -> list[str]:
    others = [trial for trial in ranked(result.trials) if trial.config != best.config][:_RUNNERS_UP]
    gaps = [_gap(trial, best) for trial in others]
    width = max(map(len, gaps), default=0)
    return [f"{gap:{width}}  {trial.design}" for gap, trial in zip(gaps, others, strict=True)]


def _gap(trial: Trial, best: Trial) -> str:
    spread = math.hypot(trial.spread, best.spread)
    ratio = ratios.supported(trial.seconds, best.seconds, spread, trial.disturbed or best.disturbed)
    if ratio is None:
        return "too noisy to compare"
    gap = f"{abs(ratio.value - 1):.1%} {'slower' if ratio.value >= 1 else 'faster'}"
    return f"{gap} +-{spread:.1%}" if spread else gap


def _under(label: str, lines: list[str]) -> list[tuple[str, str]]:
    return [("" if index else label, line) for index, line in enumerate(lines)]
