"""The outcome of a tuned sparse product."""

import math

from tilewright.core.units import duration, significant
from tilewright.report.outcome import Outcome, Record, comparison_lines, labelled, timing_facts
from tilewright.report.section import Section
from tilewright.report.trials import BY_HEURISTIC, search_facts, search_line


def outcome(section: Section, facts: Record, width: int) -> Outcome:
    """`facts` has the keys that the manual lists and that neither the search nor the times give."""
    record = facts | timing_facts(section) | search_facts(section.result)
    is_gain = section.speedup and section.speedup.is_gain
    saved_us = record["peer_time_us"] - record["time_us"] if is_gain else 0.0
    record["bandwidth_share"] = record["bytes_moved"] / record["time_us"] / 1e3 / record["bandwidth_gbs"]
    record["break_even_products"] = (
        math.ceil(section.result.seconds * 1e6 / saved_us) if saved_us > 0 else None
    )
    return Outcome(record, labelled(lines(record).items(), width=width), section)


def lines(record: Record) -> dict[str, str]:
    """What `tilewright spmv` prints, by label."""
    share = record["bandwidth_share"]
    bandwidth = f"{share:.0%} of the measured memory bandwidth of {significant(record['bandwidth_gbs'])} GB/s"
    speed = f"{significant(record['gflops'])} GFLOP/s"
    found = {
        "Matrix": "{matrix}: {rows:,} x {columns:,}, {nnz:,} nonzeros, {dtype}".format_map(record),
        "Device": record["hardware"],
        "Tuning": search_line(record, "the design was given" if record["given"] else BY_HEURISTIC),
        "Design": record["design"],
        "Error": f"at most {record['error']:.1e} against a float64 product, relative to |A||x|",
        "Bandwidth": f"{bandwidth} (the data stays in cache)" if share > 1 else bandwidth,
        "Time": f"{duration(record['time_us'] / 1e6)} per product, {speed}",
    }
    if not record["peer"]:
        return found | {"Baseline": "none was timed; for cuSPARSE, install Tilewright's extra [peers]"}
    found["Baseline"] = f"{duration(record['peer_time_us'] / 1e6)} per product with {record['peer']}"
    return found | comparison_lines(record, record["break_even_products"], "product")
