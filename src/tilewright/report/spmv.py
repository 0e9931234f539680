"""The outcome of a tuned sparse product."""

import math

from tilewright.core.units import counted, duration, significant
from tilewright.report.outcome import Outcome, Record, labelled, timing_facts
from tilewright.report.ratios import UNSUPPORTED, Ratio
from tilewright.report.section import Section
from tilewright.report.trials import search_facts, search_line


def outcome(section: Section, facts: Record, width: int) -> Outcome:
    """`facts` has the keys that the manual lists and that neither the search nor the times give."""
    record = facts | timing_facts(section) | search_facts(section.result)
    is_gain = section.speedup and section.speedup.is_gain
    saved_us = record["peer_time_us"] - record["time_us"] if is_gain else 0.0
    record["bandwidth_share"] = record["bytes_moved"] / record["time_us"] / 1e3 / record["bandwidth_gbs"]
    record["break_even_products"] = (
        math.ceil(section.result.seconds * 1e6 / saved_us) if saved_us > 0 else None
    )
    return Outcome(record, labelled(_lines(record, section.speedup).items(), width=width), section)


def _lines(record: Record, speedup: Ratio | None) -> dict[str, str]:
    share, products = record["bandwidth_share"], record["break_even_products"]
    lines = {
        "Matrix": "{matrix}: {rows:,} x {columns:,}, {nnz:,} nonzeros, {dtype}".format_map(record),
        "Device": record["hardware"],
        "Search": search_line(record, "the design was given" if record["given"] else "chosen by heuristic"),
        "Design": record["design"],
        "Time": f"{duration(record['time_us'] / 1e6)} a product, {significant(record['gflops'])} GFLOP/s",
        "Bandwidth": f"{share:.0%} of the {significant(record['bandwidth_gbs'])} GB/s measured",
        "Speed-up": "unknown: no peer was run (cuSPARSE comes with the extra [peers])",
        "Error": f"{record['error']:.1e} against float64, relative to |A||x|, in the worst row",
    }
    if share > 1:
        lines["Bandwidth"] += " (the data stays in cache)"
    if record["peer"]:
        peer = f"{record['peer']} ({duration(record['peer_time_us'] / 1e6)})"
        lines["Speed-up"] = f"{speedup} over {peer}" if speedup else f"unknown, over {peer}: {UNSUPPORTED}"
    if speedup:
        never = "never: the peer is faster" if speedup.value < 1 - speedup.spread else "never: it is a tie"
        lines["Pays off"] = f"after {counted(products, 'product')}" if products else never
    return lines
