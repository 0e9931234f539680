"""What `tilewright solve` prints."""

from tilewright.core.units import counted, duration
from tilewright.report.outcome import Record
from tilewright.report.ratios import UNSUPPORTED, Ratio


def lines(record: Record) -> list[tuple[str, str]]:
    """Labels and their texts."""
    matrix = "{matrix}: {rows:,} rows, {nnz:,} nonzeros, {dtype}".format_map(record)
    tried = sum(trial["status"] != "pruned" for trial in record["trials"])
    how = f"after {counted(tried, 'trial')}" if tried else "by heuristic"
    ending = "converged" if record["converged"] else f"DID NOT CONVERGE: {record['reason']}"
    found = [
        ("Matrix", matrix),
        ("Device", record["hardware"]),
        ("Solver", f"{record['solver']}, chosen {how} in {duration(record['tuning_seconds'])}"),
        ("Result", f"{ending}, after {counted(record['iterations'], 'iteration')}"),
    ]
    if record["residual"] is not None:
        found.append(
            ("Residual", f"{record['residual']:.2e} of b's norm, for a tolerance of {record['rtol']:g}")
        )
    if record["seconds"]:
        found.append(("Time", f"{duration(record['seconds'])} a solve"))
        found += _comparison(record)
    return found


def _comparison(record: Record) -> list[tuple[str, str]]:
    peer = f"{record['peer']} ({duration(record['peer_seconds'])})"
    if not record["peer_converged"]:
        return [
            (
                "Speed-up",
                f"unknown: {record['peer']} had not converged after {duration(record['peer_seconds'])}",
            )
        ]
    if record["speedup"] is None:
        return [("Speed-up", f"unknown, over {peer}: {UNSUPPORTED}")]
    found = [("Speed-up", f"{Ratio(record['speedup'], record['speedup_spread'])} over {peer}")]
    solves = record["break_even_solves"]
    return [
        *found,
        ("Pays off", f"after {counted(solves, 'solve')}" if solves else "never: we are no faster"),
    ]
