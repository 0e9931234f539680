"""Running and timing a solve, for `tilewright solve` and `tilewright demo`."""

import math
from typing import Any

from scipy.linalg import norm
from threadpoolctl import threadpool_limits

from tilewright.baselines.solving import Comparison, compare
from tilewright.cli.batch.progress import showing_residuals
from tilewright.linalg.chosen import Solver
from tilewright.linalg.solving import Solution
from tilewright.report.outcome import Record
from tilewright.report.ratios import supported

_TIMING_KEYS = (
    "seconds",
    "peer",
    "peer_seconds",
    "peer_converged",
    "speedup",
    "speedup_spread",
    "break_even_solves",
)


def solve_with_progress(solver: Solver, b: Any, maxiter: int | None = None) -> tuple[Solution, list[float]]:
    """The solution, and the relative residual after each iteration."""
    with showing_residuals(f"Solving: {solver.description}", solver.rtol) as residuals:
        return solver(b, maxiter=maxiter, callback=residuals.append), residuals


def compare_with_best_baseline(solver: Solver, b: Any) -> Comparison:
    """SciPy is timed with one BLAS thread and with all, and the faster counts.

    When another program holds a core, BLAS's threads wait for each other in every dot product. That can
    make SciPy's solve twenty times slower, which would flatter ours.
    """
    with threadpool_limits(1, "blas"):
        single = compare(solver, b)
    if single.theirs is None or not single.peer.startswith("SciPy"):
        return single
    threaded = compare(solver, b)
    return threaded if threaded.theirs and threaded.theirs.median < single.theirs.median else single


def timed_record(
    matrix: str, solver: Solver, solution: Solution, b: Any, earlier_set_up_seconds: float = 0.0
) -> Record:
    """What `--json` prints. A solve that converged is timed again beside the baseline.

    `earlier_set_up_seconds` is the tuning time of an operator that the solver was given ready-made.
    """
    op, tuning = solver.operator, solver.tuning
    assert tuning is not None
    set_up_seconds = earlier_set_up_seconds + tuning.seconds
    relative = solution.residual and solution.residual / float(norm(b, check_finite=False))
    record: Record = {"matrix": matrix, "rows": op.shape[0], "nnz": op.nnz, "dtype": op.dtype.name}
    record |= {"device": op.device, "hardware": str(op._device.info), "solver": solver.description}
    record["trials"] = [
        {**each.config, "status": each.status, "seconds": each.time, "detail": each.detail}
        for each in tuning.trials
    ]
    record |= {"tuning_seconds": set_up_seconds, "rtol": solver.rtol, "converged": solution.converged}
    record |= {"reason": solution.reason, "iterations": solution.iterations}
    record["residual"] = relative if math.isfinite(relative) else None
    record |= dict.fromkeys(_TIMING_KEYS)
    if not solution.converged or not solution.iterations:
        return record
    ours, peer, theirs, peer_seconds = compare_with_best_baseline(solver, b)
    record |= {"seconds": ours.median, "peer": peer, "peer_converged": theirs is not None}
    record["peer_seconds"] = theirs.median if theirs else peer_seconds
    spread = math.hypot(ours.spread, theirs.spread if theirs and len(theirs.seconds) > 1 else 0)
    if theirs and (ratio := supported(theirs.median, ours.median, spread, False)):
        record |= {"speedup": ratio.value, "speedup_spread": ratio.spread}
        if ratio.is_gain:
            record["break_even_solves"] = math.ceil(set_up_seconds / (theirs.median - ours.median))
    return record
