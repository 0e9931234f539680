"""`cg`, `bicgstab` and `gmres`, with SciPy's signatures."""

import warnings
from collections.abc import Callable
from typing import Any

from tilewright.core.errors import InputError
from tilewright.linalg.methods import BICGSTAB, CG, GMRES, Method
from tilewright.linalg.solving import Limits, Observer, Solution, checked_count, solve
from tilewright.linalg.state import MAX_COUNT, Status
from tilewright.linalg.system import system_of
from tilewright.operators.tracing import untraced

Callback = Callable[[Any], object] | None
_FAILURES = {
    Status.NOT_FINITE: -1,
    Status.INDEFINITE: -2,
    Status.INDEFINITE_PRECONDITIONER: -3,
    Status.UNSYMMETRIC: -4,
    Status.BREAKDOWN: -10,
}


class ConvergenceWarning(RuntimeWarning):
    """A solve has failed for another reason than `maxiter`."""


def cg(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callback = None,
) -> tuple[Any, int]:
    """Solves `A @ x = b` by conjugate gradients, for a symmetric or Hermitian matrix that is definite.

    Args:
        A: A tuned operator, a sparse matrix, or any square `LinearOperator`.
        b: A vector of NumPy, CuPy, PyTorch or PyOpenCL.
        x0: The first guess; by default zeros. It is not changed.
        rtol, atol: Success is `norm(b - A @ x) <= max(rtol * norm(b), atol)`, computed afresh from x.
        maxiter: The most iterations; by default 10 times the size.
        M: A preconditioner, which approximates the inverse of A.
        callback: Called with x after each iteration, for which the host then waits.

    Returns:
        x, of b's kind, and `info`: 0 for success, the count of iterations if the tolerance was not reached,
        or a negative number if the method failed, with a `ConvergenceWarning` that says why.

    Example:
        x, info = tw.linalg.cg(op, b, rtol=1e-8, M=tw.linalg.jacobi(op))
    """
    solution = _short_recurrence(CG, A, b, x0, rtol, atol, maxiter, M, callback)
    return _reported(CG, solution, solution.iterations)


def bicgstab(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callback = None,
) -> tuple[Any, int]:
    """Solves `A @ x = b` by BiCGSTAB, for any square matrix. After a breakdown it starts again.

    Args:
        A, b, x0, rtol, atol, maxiter, M, callback: As for `cg`. An iteration has two products.

    Returns:
        x and `info`, as `cg` does.

    Example:
        x, info = tw.linalg.bicgstab(op, b, rtol=1e-8)
    """
    solution = _short_recurrence(BICGSTAB, A, b, x0, rtol, atol, maxiter, M, callback)
    return _reported(BICGSTAB, solution, solution.iterations)


def gmres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    restart: int | None = None,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callback = None,
    callback_type: str | None = None,
) -> tuple[Any, int]:
    """Solves `A @ x = b` by restarted GMRES, for any square matrix.

    Args:
        A, b, x0, rtol, atol, M: As for `cg`.
        restart: The iterations of a cycle, each of which keeps a vector; by default 20.
        maxiter: The most cycles; by default 10 times the size.
        callback: Called with what `callback_type` names.
        callback_type: `x` after each cycle, or `pr_norm` for the norm of M r over b's after each iteration.
            The default, `legacy`, is `pr_norm`, and with a callback it also makes `maxiter` count iterations.

    Returns:
        x and `info`, as `cg` does. A positive `info` counts what `maxiter` does.

    Example:
        x, info = tw.linalg.gmres(op, b, rtol=1e-8, restart=30)
    """
    if callback_type not in (None, "x", "pr_norm", "legacy"):
        raise InputError(f"callback_type must be 'x', 'pr_norm' or 'legacy', not {callback_type!r}")
    is_legacy = callback is not None and callback_type in (None, "legacy")
    observer = Observer(on_cycle=callback) if callback_type == "x" else Observer(on_residual=callback)

    @untraced
    def run() -> Solution:
        system = system_of(A, b, M)
        most = checked_count(maxiter, "maxiter", 10 * system.size)
        limits = Limits(rtol, atol, most) if is_legacy else Limits(rtol, atol, MAX_COUNT, most)
        columns = min(checked_count(restart, "restart", 20, least=1), system.size)
        return solve(GMRES, system, b, x0, limits, columns, observer)

    solution = run()
    return _reported(GMRES, solution, solution.iterations if is_legacy else solution._cycles)


@untraced
def _short_recurrence(
    method: Method,
    A: Any,
    b: Any,
    x0: Any,
    rtol: float,
    atol: float,
    maxiter: Any,
    M: Any,
    callback: Callback,
) -> Solution:
    system = system_of(A, b, M)
    limits = Limits(rtol, atol, checked_count(maxiter, "maxiter", 10 * system.size))
    return solve(method, system, b, x0, limits, observer=Observer(on_iterate=callback))


def _reported(method: Method, solution: Solution, count: int) -> tuple[Any, int]:
    if solution.converged:
        return solution.x, 0
    if solution._status != Status.OUT_OF_ITERATIONS:
        warnings.warn(f"{method.name} did not converge: {solution.reason}", ConvergenceWarning, stacklevel=3)
    return solution.x, _FAILURES.get(solution._status, max(count, 1))
