"""What a command reports about one tuned problem."""

import sys
import textwrap
from collections.abc import Iterable
from typing import Any, NamedTuple

from tilewright.report.section import Section

Record = dict[str, Any]
"""Plain data, as `--json` prints it."""


class Outcome(NamedTuple):
    record: Record
    text: str
    section: Section
    """For `--report`."""


def timing_facts(section: Section) -> Record:
    """The finished operator's time beside its peer's, for a record."""
    time_us, peer_time_us = section.summary.seconds * 1e6, section.summary.peer_seconds * 1e6 or None
    return {
        "time_us": time_us,
        "gflops": section.gflops,
        "peer": section.summary.peer or None,
        "peer_time_us": peer_time_us,
        "speedup": section.speedup and section.speedup.value,
        "speedup_spread": section.speedup and section.speedup.spread,
    }


def labelled(rows: Iterable[tuple[str, str]], indent: int = 11, width: int = sys.maxsize) -> str:
    """Two columns: labels, and from `indent` on their texts, which wrap at `width`."""
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(wrapper.fill(label.ljust(indent) + text) for label, text in rows)
