"""A matrix with the method and the preconditioner that were chosen for it."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.linalg.matrices import adjoint_of, is_hermitian
from tilewright.linalg.methods import GMRES, METHODS
from tilewright.linalg.persistent import Loop
from tilewright.linalg.preconditioner import Preconditioner, described, saved_recipe
from tilewright.linalg.solving import Limits, Observer, Solution, checked_count, solve
from tilewright.linalg.state import Status
from tilewright.linalg.system import system_of
from tilewright.operators import saving
from tilewright.operators.tracing import untraced
from tilewright.runtime.arrays import is_of
from tilewright.sparse.operator import SparseOperator
from tilewright.sparse.tuning import tune
from tilewright.tuning.records import Result

FORMAT_VERSION = 1
RESTART = 30
# Failures of the method, which GMRES may not share.
_UNSUITED = Status.BREAKDOWN, Status.INDEFINITE, Status.INDEFINITE_PRECONDITIONER, Status.UNSYMMETRIC

_LOOPS = {
    "launches": "as a launch for each pass",
    "renumbered": "as a launch for each pass, with the unknowns renumbered",
    "block": "as a persistent kernel of one block",
    "cluster": "as a persistent kernel of one cluster",
    "grid": "as a persistent kernel on the whole GPU",
}


class Solver:
    """Call it on b. Made by `tilewright.linalg.solver` and `tilewright.load`."""

    tuning: Result | None = None
    """The trials of methods and preconditioners; None once saved and loaded."""

    def __init__(
        self,
        operator: SparseOperator,
        method: str,
        preconditioner: Preconditioner | None,
        rtol: float,
        atol: float,
        loop: Loop | None = None,
    ) -> None:
        self.operator, self.method, self.preconditioner = operator, method, preconditioner
        self.rtol, self.atol, self._loop = rtol, atol, loop
        self._adjoint: tuple[object, Solver] | None = None

    @property
    def description(self) -> str:
        """What was chosen, such as `cg with jacobi`."""
        return f"{self._methods}, {_LOOPS[self._loop]}" if self._loop else self._methods

    @property
    def _methods(self) -> str:
        method = f"gmres({RESTART})" if self.method == "gmres" else self.method
        preconditioner = self.preconditioner
        return f"{method} with {described(preconditioner._recipe) if preconditioner else 'no preconditioner'}"

    @untraced
    def __call__(
        self,
        b: Any,
        x0: Any = None,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        maxiter: int | None = None,
        callback: Callable[[float], object] | None = None,
    ) -> Solution:
        """Solves `A @ x = b`. If the method proves not to suit the matrix, GMRES takes over.

        Args:
            b: A vector. If it is a tensor that requires grad, so does x.
            x0: The first guess; by default zeros.
            rtol, atol: By default those that the solver was made with.
            maxiter: The most iterations; by default 10 times the size.
            callback: Called after each iteration with the method's estimate of the relative residual.

        Returns:
            An object with `x`, `converged`, `iterations`, `residual` and `reason`.

        Example:
            result = solver(b)
            assert result.converged, result.reason
        """
        tolerances = self.rtol if rtol is None else rtol, self.atol if atol is None else atol
        limits = Limits(*tolerances, checked_count(maxiter, "maxiter", 10 * self.operator.shape[0]))
        if is_of(b, "torch", "Tensor") and b.requires_grad:
            from tilewright.linalg.pytorch import with_gradient

            return with_gradient(self, b, x0, limits, Observer(on_residual=callback))
        return self._solve(b, x0, limits, Observer(on_residual=callback))

    def _solve(self, b: Any, x0: Any, limits: Limits, observer: Observer | None = None) -> Solution:
        first = self._by(self.method, b, x0, limits, observer)
        if first._status not in _UNSUITED or self.method == GMRES.name:
            return first
        rest = replace(limits, iterations=limits.iterations - first.iterations)
        second = self._by(GMRES.name, b, x0, rest, observer)
        return replace(second, iterations=first.iterations + second.iterations)

    def _by(self, method: str, b: Any, x0: Any, limits: Limits, observer: Observer | None = None) -> Solution:
        system = system_of(self.operator, b, self.preconditioner)
        return solve(METHODS[method], system, b, x0, limits, self._restart(method), observer, self._loop)

    def _restart(self, method: str) -> int:
        return min(RESTART, self.operator.shape[0]) if method == GMRES.name else 0

    def _of_adjoint(self) -> "Solver":
        """For the matrix's present values."""
        op = self.operator
        if self._adjoint is None or self._adjoint[0] is not op._version:
            preconditioner = self.preconditioner
            if not is_hermitian(csr := op._matrix.as_scipy()):
                threads = op._device.info.threads
                adjoint = tune(adjoint_of(csr), op.device, budget=0, threads=threads)
                op, preconditioner = adjoint, preconditioner and preconditioner._present_adjoint()
            self._adjoint = (
                self.operator._version,
                Solver(op, self.method, preconditioner, self.rtol, self.atol),
            )
        return self._adjoint[1]

    def _choices(self) -> tuple[dict[str, Any], dict[str, Array]]:
        facts: dict[str, Any] = {"method": self.method, "rtol": float(self.rtol), "atol": float(self.atol)}
        arrays: dict[str, Array] = {}
        if self._loop:
            facts["loop"] = self._loop
        if self.preconditioner:
            facts["preconditioner"], arrays = saved_recipe(self.preconditioner._recipe)
        return facts, arrays

    def _saved(self) -> saving.Saved:
        matrix, (facts, arrays) = self.operator._saved(), self._choices()
        facts |= {"matrix": matrix.facts, "matrix_version": matrix.version}
        return saving.Saved("solver", facts, {**matrix.arrays, **arrays}, version=FORMAT_VERSION)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file for `tilewright.load`, with any multigrid hierarchy, which then needs no PyAMG."""
        saving.write(path, self._saved())

    def export(self, folder: str | os.PathLike[str], name: str = "solver") -> None:
        """Writes it as C or CUDA that needs no Python: `name`.h, sources, data, an example and a Makefile."""
        from tilewright.linalg import exporting
        from tilewright.operators import export

        op = self.operator
        export.check(folder, name, op._device.info)
        if not op.nnz:
            raise InputError("cannot export a solver for a matrix with no entries")
        system, size = system_of(op, np.zeros(op.shape[0], op.dtype), self.preconditioner), op.shape[0]
        limits = Limits(self.rtol, self.atol, checked_count(None, "maxiter", 10 * size))
        # An exported solver is always launches.
        restart, title = self._restart(self.method), f"{self._methods} on {op._held}"
        solve = partial(self._by, self.method, x0=None, limits=limits)
        export.write(
            folder, name, exporting.package(title, METHODS[self.method], system, restart, limits, solve)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """One that is pickled along with its operator still solves with that."""
        facts, arrays = self._choices()
        return saving.Saved(
            "solver", facts | {"operator": self.operator}, arrays, version=FORMAT_VERSION
        ).reduced()

    def __copy__(self) -> Any:
        return self._saved().restore(None, None, False)

    def __repr__(self) -> str:
        return f"<tilewright solver: {self.description}, on {self.operator.device}>"
