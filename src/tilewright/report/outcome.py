"""What a command reports about one tuned problem."""

import sys
import textwrap
from collections.abc import Iterable
from typing import Any, NamedTuple

from tilewright.core.units import counted
from tilewright.report.ratios import UNSUPPORTED, Ratio
from tilewright.report.section import Section

Record = dict[str, Any]
"""Plain data, as `--json` prints it."""


class Outcome(NamedTuple):
    record: Record
    text: str
    section: Section
    """For `--report`."""


def timing_facts(section: Section) -> Record:
    """The finished operator's time beside the baseline's, for a record."""
    time_us, peer_time_us = section.summary.seconds * 1e6, section.summary.peer_seconds * 1e6 or None
    return {
        "time_us": time_us,
        "gflops": section.gflops,
        "peer": section.summary.peer or None,
        "peer_time_us": peer_time_us,
        "speedup": section.speedup and section.speedup.value,
        "speedup_spread": section.speedup and section.speedup.spread,
    }


def comparison_lines(record: Record, break_even: int | None, noun: str) -> dict[str, str]:
    """The speed-up over a baseline that was timed, and how many of `noun` it takes to repay the tuning."""
    if record["speedup"] is None:
        return {"Speed-up": f"unknown: {UNSUPPORTED}"}
    speedup = Ratio(record["speedup"], record["speedup_spread"])
    if break_even:
        repaid = f"after {counted(break_even, noun)}"
    elif speedup.value < 1 - speedup.spread:
        repaid = "never: the baseline is faster"
    else:
        repaid = "never: the times are equal within the noise"
    return {"Speed-up": str(speedup), "Break-even": repaid}


def labelled(rows: Iterable[tuple[str, str]], indent: int = 12, width: int = sys.maxsize) -> str:
    """Two columns: labels, and from `indent` on their texts, which wrap at `width`."""
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(wrapper.fill(label.ljust(indent) + text) for label, text in rows)
