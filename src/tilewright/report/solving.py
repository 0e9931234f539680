"""What `tilewright solve` prints."""

from tilewright.core.units import counted, duration
from tilewright.report.outcome import Record, comparison_lines


def lines(record: Record) -> dict[str, str]:
    """The texts, by label."""
    tried = sum(trial["status"] != "pruned" for trial in record["trials"])
    how = f"after {counted(tried, 'trial')}" if tried else "by heuristic"
    iterations = counted(record["iterations"], "iteration")
    found = {
        "Matrix": "{matrix}: {rows:,} x {rows:,}, {nnz:,} nonzeros, {dtype}".format_map(record),
        "Device": record["hardware"],
        "Solver": f"{record['solver']}, chosen {how}",
        "Set-up": f"{duration(record['tuning_seconds'])} to tune the product and choose the solver",
        "Result": f"converged in {iterations}"
        if record["converged"]
        else f"DID NOT CONVERGE in {iterations}: {record['reason']}",
    }
    if record["residual"] is not None:
        found["Residual"] = f"|b - Ax| / |b| = {record['residual']:.2e}; the tolerance is {record['rtol']:g}"
    if not record["seconds"]:
        return found
    found |= {"Time": f"{duration(record['seconds'])} per solve", "Baseline": _baseline(record)}
    if not record["peer_converged"]:
        return found | {"Speed-up": "unknown, since the baseline did not converge"}
    return found | comparison_lines(record, record["break_even_solves"], "solve")


def _baseline(record: Record) -> str:
    peer, time = record["peer"], duration(record["peer_seconds"])
    if record["peer_converged"]:
        text = f"{time} per solve with {peer}"
    else:
        text = f"{peer} had not converged after {time}"
    if not peer.startswith("SciPy"):
        return text
    text += " (products on 1 CPU thread)"
    return f"{text}; CuPy is not installed" if record["device"].startswith("cuda") else text
