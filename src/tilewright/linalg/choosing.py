"""Picks a method and a preconditioner by the time that a trial solve takes."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.linalg import preconditioners
from tilewright.linalg.chosen import Solver
from tilewright.linalg.matrices import is_hermitian
from tilewright.linalg.methods import METHODS
from tilewright.linalg.persistent import Loop
from tilewright.linalg.plan import drop_other_loops, in_better_order, loops_of
from tilewright.linalg.preconditioner import Preconditioner
from tilewright.linalg.solving import Limits
from tilewright.linalg.state import MAX_COUNT, Status
from tilewright.linalg.system import square_size, system_of
from tilewright.runtime.arrays import to_host
from tilewright.sparse.operator import SparseOperator
from tilewright.sparse.tuning import tune
from tilewright.tuning.records import Result, Trial, ranked
from tilewright.tuning.settings import Progress, Settings

_PRODUCT_SHARE, _MIN_PRODUCT_SECONDS = 0.25, 1.0
# A trial has this share of what is left of the budget, and no longer than the best so far took.
_TRIAL_SHARE = 0.2
_MAX_REPEATS = 3
# A set-up cannot be cut short, so it begins only if there is this much time: at once, and for each entry.
_SET_UP_SECONDS = {
    "amg": (1.0, 6e-7),
    "mixed_amg": (1.0, 6e-7),
    "chebyshev": (0.3, 5e-8),
    "block_jacobi": (0.3, 3e-8),
    "renumbering": (0.5, 1e-7),
}


def solver(
    A: Any,
    device: Any = None,
    *,
    budget: float = 10.0,
    rtol: float | None = None,
    atol: float = 0.0,
    b: Any = None,
    trials: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Solver:
    """Finds the method and the preconditioner that solve `A @ x = b` soonest.

    Args:
        A: A square sparse matrix, whose product is tuned too; or a tuned operator.
        device, threads: As for `tilewright.sparse.tune`, unless A is an operator.
        budget: Wall seconds for the whole call. 0 picks by the matrix's symmetry and diagonal.
        rtol, atol: The tolerance to tune for, and the solver's default. `rtol` is 1e-8, or 1e-5 in
            single precision.
        b: A typical right-hand side for the trials. By default it is A times a random vector.
        trials: The most combinations to try.
        seed: For that random vector, and the product's search.
        progress: Called with the trials so far after each.

    Returns:
        A function of b, whose `description` says what was chosen.

    Example:
        solver = tw.linalg.solver(A, budget=10)
        x = solver(b).x
    """
    settings = Settings(budget, trials, seed, progress=progress)
    square_size(A, "A")
    Limits(rtol or 0.0, atol, 0)
    if isinstance(A, SparseOperator) and (device, threads) != (None, None):
        raise InputError(
            "an operator has its device and threads already; leave them out, or pass its tocsr()"
        )
    share = _PRODUCT_SHARE * budget if settings.allows_search else 0.0
    share = share if share >= _MIN_PRODUCT_SECONDS else 0.0
    op = A if isinstance(A, SparseOperator) else tune(A, device, budget=share, seed=seed, threads=threads)
    if rtol is None:
        rtol = 1e-8 if op.dtype.char in "dD" else 1e-5
    return _Choice(op, settings, rtol, atol).best(b)


class _Choice:
    def __init__(self, op: SparseOperator, settings: Settings, rtol: float, atol: float) -> None:
        self._op, self._settings, self._tolerances = op, settings, (rtol, atol)
        self._trials: list[Trial] = []
        self._solvers: dict[str, Solver] = {}
        self._preconditioner: Callable[[str], Preconditioner | None] = cache(self._new_preconditioner)
        csr = op._matrix.as_scipy()
        diagonal = csr.diagonal()
        with np.errstate(all="ignore"):
            self._has_diagonal = bool(np.all(np.isfinite(diagonal) & np.isfinite(1 / diagonal)))
        has_one_sign = np.all(diagonal.real >= 0) or np.all(diagonal.real <= 0)
        self._may_be_definite = bool(has_one_sign) and is_hermitian(csr)

    def _candidates(self) -> list[tuple[str, str]]:
        """The likeliest first. The very first is the choice when nothing is measured."""
        kinds = ["none"]
        if self._has_diagonal:
            cycles = ["amg", "mixed_amg"] if self._op.dtype.char in "dD" else ["amg"]
            kinds = ["jacobi", *(cycles if find_spec("pyamg") else []), "block_jacobi", "chebyshev", "none"]
        general = [(method, kind) for kind in kinds for method in ("bicgstab", "gmres")]
        return [*(("cg", kind) for kind in kinds if self._may_be_definite), *general]

    def _new_preconditioner(self, kind: str) -> Preconditioner | None:
        if kind == "block_jacobi":
            rows = self._op._task(self._op._matrix).structure.block_rows
            return preconditioners.block_jacobi(self._op, rows if rows > 1 else 4)
        if kind == "mixed_amg":
            wide: Any = self._preconditioner("amg")
            recipe = replace(wide._recipe, mixed_precision=True)
            return Preconditioner(self._op, recipe, self._op._device, coarse=wide._matrices[1:])
        return None if kind == "none" else getattr(preconditioners, kind)(self._op)

    def _solver(self, method: str, kind: str, loop: Loop | None = None) -> Solver:
        return Solver(self._op, method, self._preconditioner(kind), *self._tolerances, loop)

    def best(self, b: Any) -> Solver:
        settings, candidates, interrupted = self._settings, self._candidates(), False
        try:
            if settings.allows_search and self._op.nnz:
                self._search(candidates, b := self._trial_side(b))
                self._search_loops(b)
        except KeyboardInterrupt:
            interrupted = True
        result = self._result(interrupted)
        # If every trial failed, GMRES at least lets no residual grow.
        has_failed = any(trial.config["method"] == "gmres" for trial in result.trials)
        method, kind = "gmres" if has_failed else candidates[0][0], candidates[0][1]
        chosen = self._solvers[result.best.design] if result.best else self._solver(method, kind)
        chosen.tuning = result
        drop_other_loops(self._op, chosen._loop)
        return chosen

    def _trial_side(self, b: Any) -> Any:
        """The default is in the matrix's range, so that a singular system has a solution too."""
        if b is not None:
            return to_host(system_of(self._op, b, None).vector(b, "b"), "b")
        x = np.random.default_rng(self._settings.seed).standard_normal(self._op.shape[0])
        return self._op @ x.astype(self._op.dtype)

    def _search(self, candidates: list[tuple[str, str]], b: Any) -> None:
        settings = self._settings
        for method, kind in candidates:
            # Where cg works, the others take more products and more passes.
            has_cg = method != "cg" and any(t.config["method"] == "cg" and not t.detail for t in self._trials)
            if has_cg or self._is_over():
                return
            start, config = settings.elapsed, {"method": method, "preconditioner": kind}
            is_new = all(t.config["preconditioner"] != kind or t.status == "pruned" for t in self._trials)
            if is_new and not self._has_time_for(kind):
                trial = Trial(config, "pruned", detail="its set-up would not fit in the budget")
            else:
                trial = self._trial(config, b)
            self._add(trial, start)

    def _search_loops(self, b: Any) -> None:
        """The winner has run in the likeliest way. A GPU may have others."""
        if not (best := next(iter(ranked(self._trials)), None)):
            return
        winner = self._solvers[best.design]
        system = system_of(self._op, b, winner.preconditioner)
        for loop in loops_of(METHODS[winner.method], system, winner._restart(winner.method))[1:]:
            if not self._is_over():
                start = self._settings.elapsed
                self._add(self._trial(best.config | {"loop": loop}, b), start)
        if system.device.reads_host_memory or self._is_over() or not self._has_time_for("renumbering"):
            return
        # The operator refers to it weakly, so `reordered` keeps it alive for the trial.
        start, reordered = self._settings.elapsed, in_better_order(system)
        if reordered is not None:
            self._add(self._trial(best.config | {"loop": "renumbered"}, b), start)

    def _has_time_for(self, set_up: str) -> bool:
        fixed, each = _SET_UP_SECONDS.get(set_up, (0.0, 0.0))
        return fixed + each * self._op.nnz <= self._settings.budget - self._settings.elapsed

    def _is_over(self) -> bool:
        settings, attempts = self._settings, sum(trial.status != "pruned" for trial in self._trials)
        return settings.elapsed >= settings.budget or attempts == settings.trials

    def _add(self, trial: Trial, start: float) -> None:
        self._trials.append(replace(trial, cost=self._settings.elapsed - start))
        if self._settings.progress:
            self._settings.progress(self._result())

    def _trial(self, config: dict[str, Any], b: Any) -> Trial:
        """One that is cut short gets the time that its rate of convergence would need, and says so."""
        limits, settings = Limits(*self._tolerances, min(10 * len(b), MAX_COUNT)), self._settings
        try:
            candidate = self._solver(config["method"], config["preconditioner"], config.get("loop"))
            # This finishes the set-up, compiles the kernels, and gives b's norm.
            initial = candidate._by(candidate.method, b, None, replace(limits, iterations=0)).residual
        except InputError as error:
            return Trial(config, "pruned", detail=str(error))
        self._solvers[design := candidate.description] = candidate
        allowed = _TRIAL_SHARE * max(settings.budget - settings.elapsed, 0)
        limits = replace(limits, seconds=min([allowed, *(each.seconds for each in ranked(self._trials))]))
        times: list[float] = []
        while not times or (len(times) < _MAX_REPEATS and sum(times) + times[0] < limits.seconds):
            start = time.perf_counter()
            solution = candidate._by(candidate.method, b, None, limits)
            times.append(time.perf_counter() - start)
        if solution.converged:
            return Trial(config, "ok", min(times), design=design)
        if solution._status != Status.OUT_OF_TIME:
            return Trial(config, "wrong", detail=solution.reason, design=design)
        if not solution.residual < initial:
            return Trial(config, "timeout", detail="the residual had not fallen yet", design=design)
        target = max(limits.rtol * initial, limits.atol, np.finfo(self._op.dtype).eps * initial)
        # Convergence seldom keeps its first pace.
        seconds = (
            min(times) * max(1.0, math.log(target / initial) / math.log(solution.residual / initial)) * 1.5
        )
        return Trial(config, "ok", seconds, detail="estimated from the first iterations", design=design)

    def _result(self, interrupted: bool = False) -> Result:
        trials, op = tuple(self._trials), self._op
        best, title = next(iter(ranked(trials)), None), f"solving {op._held}"
        seconds = self._settings.elapsed
        return Result(
            best, trials, len(trials), seconds, interrupted, title=title, device=op._device.info.identity
        )
