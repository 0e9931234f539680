"""The summary of a search over a user's kernel, or of one that ran elsewhere, as a record and as text."""

from typing import Any

from tilewright.core.units import duration, significant
from tilewright.report.trials import search_facts, search_line
from tilewright.tuning.causes import explained
from tilewright.tuning.records import Result, ranked

_SHOWN = 5


def summary(result: Result, verification: str = "verified") -> dict[str, Any]:
    best, first = result.best, next((trial for trial in result.trials if trial.status == "ok"), None)
    return {
        "title": result.title,
        "hardware": result.device,
        "best": best and {"config": best.config, "design": best.design, "time_us": (best.time or 0.0) * 1e6},
        "gain": best and first and (first.score or 0.0) / (best.score or 1.0),
        "verification": verification,
        **search_facts(result),
    }


def as_text(record: dict[str, Any], result: Result) -> str:
    rows = [("Problem", record["title"]), ("Device", record["hardware"])]
    rows.append(("Search", search_line(record, "no time for one")))
    if best := result.best:
        gain = f", {significant(record['gain'])} times as fast as the first that passed" * (
            record["gain"] > 1
        )
        rows += [("Best", best.design), ("Time", duration(best.time or 0.0) + gain)]
        rows.append(("Checked", record["verification"]))
        others = [trial for trial in ranked(result.trials) if trial.config != best.config][:_SHOWN]
        gaps = [(trial.score or 0.0) / (best.score or 1.0) - 1 for trial in others]
        for place, (trial, gap) in enumerate(zip(others, gaps, strict=True)):
            rows.append(("Next" * (not place), f"{gap:+.1%}  {trial.design}"))
        if any(gap < 0 for gap in gaps):
            rows.append(("", "these gaps are from the search; Best won when the leaders were timed again"))
    for place, line in enumerate(explained(result.trials).splitlines()):
        rows.append(("Failed" * (not place), line.strip()))
    return "\n".join(f"{label:9}{text}" for label, text in rows)
