"""The host's part of a solve: it starts the loop, and looks in now and then.

    load -> restart -> iterations ... -> finish -> restart -> ... -> store

Only a restart, which computes the true residual, can declare success.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.linalg.layout import APART
from tilewright.linalg.matrices import is_hermitian
from tilewright.linalg.methods import BICGSTAB, CG, Method, Product
from tilewright.linalg.persistent import Loop
from tilewright.linalg.plan import SolvePlan, plan_for
from tilewright.linalg.reference import verify_residual
from tilewright.linalg.state import MAX_COUNT, REASONS, Status
from tilewright.linalg.system import System
from tilewright.runtime.arrays import as_array, returned_as, to_host
from tilewright.sparse.operator import SparseOperator

# The iterations with no new least residual after which cg's matrix is checked, and bicgstab gives up.
_CG_PATIENCE, _MIN_BICGSTAB_PATIENCE = 200, 1000


@dataclass(frozen=True)
class Solution:
    """What a solver returns. Check `converged` before you use `x`."""

    x: Any
    """The last estimate of the solution, in an array of the same library as b."""
    converged: bool
    """Whether `residual` meets the tolerance."""
    iterations: int
    """How many iterations ran."""
    residual: float
    """The norm of b - A x, computed afresh from x."""
    reason: str
    """Why the solve ended."""
    _status: Status
    _cycles: int


@dataclass(frozen=True)
class Limits:
    rtol: float
    atol: float
    iterations: int
    cycles: int = MAX_COUNT
    seconds: float = math.inf

    def __post_init__(self) -> None:
        for name in "rtol", "atol":
            if not isinstance(value := getattr(self, name), Real) or not 0 <= float(value) < math.inf:
                raise InputError(f"{name} must be a number, 0 or more, not {value!r}")


@dataclass(frozen=True)
class Observer:
    """What a caller wants to hear. Unless it is only `on_cycle`, the host then waits for every iteration."""

    on_iterate: Callable[[Any], object] | None = None
    on_residual: Callable[[float], object] | None = None
    """It gets the estimate of the residual's norm, over b's."""
    on_cycle: Callable[[Any], object] | None = None

    def __post_init__(self) -> None:
        for each in vars(self).values():
            if each is not None and not callable(each):
                raise InputError(f"callback must be a function of one argument, not {each!r:.60}")


def checked_count(count: Any, name: str, default: int, least: int = 0) -> int:
    """As in SciPy, 1e4 is a count."""
    count = default if count is None else count
    is_whole = isinstance(count, Integral) or (isinstance(count, Real) and float(count).is_integer())
    if not is_whole or int(count) < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {count!r}")
    return min(int(count), MAX_COUNT)


def solve(
    method: Method,
    system: System,
    b: Any,
    x0: Any,
    limits: Limits,
    restart: int = 0,
    observer: Observer | None = None,
    loop: Loop | None = None,
) -> Solution:
    """With no `loop`, or one that cannot run here, it takes the likeliest."""
    right = system.vector(b, "b")
    if not system.size:
        return Solution(returned_as(b, right), True, 0, 0.0, REASONS[Status.CONVERGED], Status.CONVERGED, 0)
    if isinstance(x0, str) and x0 == "Mb":
        x0 = right if system.preconditioner is None else system.preconditioner @ right
    guess = None if x0 is None else system.vector(x0, "x0")
    device = system.reached_by(right)
    with plan_for(method, system, device, restart, loop) as plan:
        return _Solve(plan, system, b, right, observer or Observer()).run(guess, limits)


def patience_of(method: Method, size: int) -> int:
    return {CG: _CG_PATIENCE, BICGSTAB: max(size, _MIN_BICGSTAB_PATIENCE)}.get(method, 0)


class _Solve:
    def __init__(self, plan: SolvePlan, system: System, given: Any, b: Any, observer: Observer) -> None:
        self._plan, self._space, self._system, self._observer = plan, plan.space, system, observer
        self._given, self._b = given, b

    def run(self, guess: Any, limits: Limits) -> Solution:
        plan, space, size = self._plan, self._space, self._system.size
        end = time.monotonic() + limits.seconds
        plan.link(self._system)
        space.put("b", self._b, "b")
        if guess is not None:
            space.put("x", guess, "x0")
        largest = float(np.finfo(space.vectors.real).max)
        space.new_state(
            status=Status.STARTING,
            max_iterations=limits.iterations,
            max_cycles=limits.cycles,
            has_guess=guess is not None,
            restart=plan.restart,
            patience=patience_of(plan.method, size),
            rtol=min(float(limits.rtol), largest),
            atol=min(float(limits.atol), largest),
        )
        self._queue("load")
        self._queue("restart")
        self._queue("begin")
        while (state := space.state())["status"] == Status.RUNNING:
            if state["cycles"] and time.monotonic() > end:
                state["status"] = Status.OUT_OF_TIME
                space.write_state()
                break
            self._iterate(end)
            self._queue("finish")
            if self._observer.on_cycle:
                self._observer.on_cycle(self._x())
            self._queue("restart")
            # Looking costs less than a preconditioner that has kernels of its own.
            is_costly = space.layout.preconditioner == APART and plan.phases["begin"]
            if not is_costly or space.state()["status"] < Status.STALLED:
                self._queue("begin")
        x, state = self._x(), space.state()
        status = Status(state["status"])
        is_suspect = status in (Status.STAGNATED, Status.INDEFINITE, Status.INDEFINITE_PRECONDITIONER)
        if is_suspect and self._is_unsymmetric():
            status = Status.UNSYMMETRIC
        counts = int(state["iterations"]), float(state["residual"]) / float(state["scale"])
        matrix = self._system.matrix
        if (
            status == Status.CONVERGED
            and counts[0]
            and not plan.is_verified
            and isinstance(matrix, SparseOperator)
        ):
            verify_residual(matrix._matrix, to_host(as_array(x, "x"), "x"), to_host(self._b, "b"), counts[1])
            plan.is_verified = True
        return Solution(x, status == Status.CONVERGED, *counts, REASONS[status], status, int(state["cycles"]))

    def _iterate(self, end: float) -> None:
        """Until the loop pauses."""
        space, observer = self._space, self._observer
        many = None if observer.on_iterate or observer.on_residual else self._plan.many_iterations
        done = 0 if many else int(space.state()["iterations"])
        while True:
            many() if many else self._queue("iteration")
            state = space.state()
            if not many and state["iterations"] > done:
                done = int(state["iterations"])
                if observer.on_residual:
                    observer.on_residual(float(state["residual"]) / float(state["b_norm"]))
                if observer.on_iterate:
                    observer.on_iterate(self._x())
            if state["status"] == Status.STALLED:
                state["status"], state["patience"] = self._after_stalling(), 0
                space.write_state()
            elif state["status"] == Status.RUNNING and time.monotonic() > end:
                state["status"] = Status.OUT_OF_TIME
                space.write_state()
            if state["status"] != Status.RUNNING:
                return

    def _after_stalling(self) -> Status:
        """On a definite matrix cg is still on its way, however long its residual stays up."""
        if self._plan.method is not CG:
            return Status.STAGNATED
        return Status.UNSYMMETRIC if self._is_unsymmetric() else Status.RUNNING

    def _is_unsymmetric(self) -> bool:
        matrix = self._system.matrix
        return (
            self._plan.method is CG
            and isinstance(matrix, SparseOperator)
            and not is_hermitian(matrix._matrix.as_scipy())
        )

    def _x(self) -> Any:
        self._queue("store")
        return returned_as(self._given, self._space.take("q", self._b))

    def _queue(self, phase: str) -> None:
        for step in self._plan.phases[phase]:
            self._on_host(step) if isinstance(step, Product) else step()

    def _on_host(self, product: Product) -> None:
        system, name = self._system, f"{product.operator} @ x"
        operator = system.matrix if product.operator == "A" else system.preconditioner
        # A NumPy array cannot take another library's vectors.
        like = np.empty(0) if isinstance(operator, np.ndarray) else self._b
        result = as_array(operator @ self._space.take(product.source, like), name)
        self._space.put(product.target, system.vector(result, name), name)
