"""A search's result at the prompt and in a notebook."""

from collections import Counter
from collections.abc import Iterable
from html import escape

from tilewright.core.units import counted, duration
from tilewright.tuning.records import Result, ranked
from tilewright.tuning.space import config_text

_SHOWN = 10


def census(result: Result) -> str:
    counts = Counter(trial.status for trial in result.trials).most_common()
    statuses = f" ({', '.join(f'{count:,} {status}' for status, count in counts)})" if counts else ""
    return counted(len(result.trials), "trial") + statuses + ", interrupted" * result.interrupted


def as_line(result: Result) -> str:
    best = result.best
    chosen = (
        f"; best {duration(best.time or 0.0)} with {best.design or config_text(best.config)}" if best else ""
    )
    return f"<tilewright result{f' of {result.title}' if result.title else ''}: {census(result)}{chosen}>"


def as_html(result: Result) -> str:
    """The chosen trial and the next few. The notebook's own style for tables applies."""
    head = " on ".join(filter(None, (result.title, result.device)))
    summary = f"<p><strong>{escape(head or 'Search')}</strong><br>{escape(census(result))}</p>"
    if result.best is None:
        return summary
    others = [trial for trial in ranked(result.trials) if trial != result.best]
    shown = [result.best, *others[: _SHOWN - 1]]
    names = list(dict.fromkeys(name for trial in shown for name in trial.config))
    rows = [_row("th", ["", "time", "score", *names])]
    for trial in shown:
        times = (duration(seconds) if seconds else "" for seconds in (trial.time, trial.score))
        rows.append(
            _row(
                "td",
                ["chosen" * (trial is result.best), *times, *(trial.config.get(name, "") for name in names)],
            )
        )
    table = f"<table><thead>{rows[0]}</thead><tbody>{''.join(rows[1:])}</tbody></table>"
    return f'{summary}<div style="overflow-x: auto">{table}</div>'


def _row(tag: str, cells: Iterable[object]) -> str:
    style = "padding: 0.2em 0.6em; text-align: right; white-space: nowrap"
    return "<tr>" + "".join(f'<{tag} style="{style}">{escape(str(cell))}</{tag}>' for cell in cells) + "</tr>"
