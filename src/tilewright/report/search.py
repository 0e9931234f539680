"""The outcome of a search that has no peer: over a user's kernel, or for a device that is not here."""

from tilewright.core.units import duration, significant
from tilewright.report.outcome import Outcome, labelled
from tilewright.report.section import Section
from tilewright.report.summary import KernelSummary
from tilewright.report.trials import search_facts, search_line
from tilewright.tuning.causes import explained
from tilewright.tuning.records import Result, Trial, ranked

_RUNNERS_UP = 5


def outcome(result: Result, summary: KernelSummary | None = None, verification: str = "verified") -> Outcome:
    best, first = result.best, next((trial for trial in result.trials if trial.status == "ok"), None)
    gain = best and first and (first.score or 0.0) / (best.score or 1.0)
    record = {
        "title": result.title,
        "hardware": result.device,
        "best": best and {"config": best.config, "design": best.design, "time_us": (best.time or 0.0) * 1e6},
        "gain": gain,
        "verification": verification,
        **search_facts(result),
    }
    rows = [("Problem", result.title), ("Device", result.device)]
    rows.append(("Search", search_line(record, "no time for one")))
    if best:
        time = duration(best.time or 0.0)
        if gain and gain > 1:
            time += f", {significant(gain)} times as fast as the first that passed"
        rows += [("Best", best.design), ("Time", time), ("Checked", verification)]
        rows += _under("Next", _runners_up(result, best))
    rows += _under("Failed", [line.strip() for line in explained(result.trials).splitlines()])
    return Outcome(record, labelled(rows, indent=9), Section(result, summary or KernelSummary()))


def _runners_up(result: Result, best: Trial) -> list[str]:
    others = [trial for trial in ranked(result.trials) if trial.config != best.config][:_RUNNERS_UP]
    gaps = [(trial.score or 0.0) / (best.score or 1.0) - 1 for trial in others]
    lines = [f"{gap:+.1%}  {trial.design}" for trial, gap in zip(others, gaps, strict=True)]
    if any(gap < 0 for gap in gaps):
        lines.append("these gaps are from the search; Best won when the leaders were timed again")
    return lines


def _under(label: str, lines: list[str]) -> list[tuple[str, str]]:
    return [("" if index else label, line) for index, line in enumerate(lines)]
