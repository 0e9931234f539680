"""What `tilewright demo` prints: the main lines of `tilewright spmv` and of `tilewright solve`."""

from collections.abc import Iterable

from tilewright.report import solving, spmv
from tilewright.report.outcome import Record, labelled

_COMPARISON = "Tilewright", "Baseline", "Speed-up"
_NEXT_STEPS = {
    "tilewright spmv FILE --report spmv.html": "tune your own matrix, with a report",
    "tilewright solve FILE --output x.txt": "solve your own system",
    "tilewright gemm --m=512 --n=512 --k=512": "tune a dense product",
    "op = tilewright.sparse.tune(A)": "in Python; then y = op @ x",
}


def product_text(record: Record, width: int) -> str:
    """For a product that has passed its check."""
    lines = spmv.lines(record)
    lines |= {"Tilewright": lines["Time"], "Set-up": lines["Tuning"], "Verified": f"error {lines['Error']}"}
    subject = _selected(lines, ["Matrix", "Device"], width)
    figures = _selected(lines, [*_COMPARISON, "Verified", "Set-up", "Break-even"], width)
    return f"{subject}\n\nSparse product, y = Ax\n{figures}"


def solve_text(record: Record, width: int) -> str:
    lines = solving.lines(record)
    if record["seconds"]:
        lines |= {"Tilewright": lines["Time"], "Verified": lines["Residual"]}
    labels = ["Solver", "Result", *_COMPARISON, "Verified", "Set-up", "Break-even"]
    return f"Whole solve, Ax = b\n{_selected(lines, labels, width)}"


def next_steps(width: int) -> str:
    indent = max(map(len, _NEXT_STEPS)) + 2
    return f"Try next\n{labelled(_NEXT_STEPS.items(), indent, width)}"


def _selected(lines: dict[str, str], labels: Iterable[str], width: int) -> str:
    return labelled(((label, lines[label]) for label in labels if label in lines), width=width)
