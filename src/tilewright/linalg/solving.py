"""The host's part of a solve: it starts the loop, and looks in now and then.

    load -> restart -> iterations ... -> finish -> restart -> ... -> store

Only a restart, which computes the true residual, can declare success.
"""

import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from numbers import Integral, Real
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.integers import ceil_div
from tilewright.linalg import fusing
from tilewright.linalg.launches import Vectors
from tilewright.linalg.layout import APART, DIAGONAL, NONE
from tilewright.linalg.matrices import is_hermitian
from tilewright.linalg.methods import BICGSTAB, CG, Method, Product
from tilewright.linalg.persistent import MAX_ROUNDS, Job, Loop, PersistentLoop, persistent_loop
from tilewright.linalg.preconditioner import Preconditioner
from tilewright.linalg.reference import verify_residual
from tilewright.linalg.state import MAX_COUNT, REASONS, Status
from tilewright.linalg.system import System
from tilewright.linalg.workspace import Step, Workspace
from tilewright.operators import looping
from tilewright.operators.binding import MAX_ALIGNMENT, CallShape
from tilewright.operators.dispatch import Run
from tilewright.runtime.arrays import as_array, returned_as, to_host
from tilewright.runtime.device import Device
from tilewright.sparse.operator import SparseOperator
from tilewright.sparse.packing.plan import ONE_VECTOR

# The iterations with no new least residual after which cg's matrix is checked, and bicgstab gives up.
_CG_PATIENCE, _MIN_BICGSTAB_PATIENCE = 200, 1000
_IDLE_PLANS = 2
_DEVICE_BATCH = 4

_idle: weakref.WeakKeyDictionary[Any, deque["_Plan"]] = weakref.WeakKeyDictionary()
"""For each operator, the plans of its last solves."""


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
    idle = (
        _idle.setdefault(system.matrix, deque(maxlen=_IDLE_PLANS))
        if _is_ours(system.matrix, system)
        else deque()
    )
    key = method, preconditioning_of(system), device, restart, loop
    plan = _take(idle, key) or _Plan(key, method, system, device, restart, loop)
    solution = _Solve(plan, system, b, right, observer or Observer()).run(guess, limits)
    idle.append(plan)
    return solution


def _take(idle: deque["_Plan"], key: Hashable) -> "_Plan | None":
    for plan in list(idle):
        if plan.key == key:
            # Another thread may have been quicker.
            with suppress(ValueError):
                idle.remove(plan)
                return plan
    return None


def drop_other_loops(op: SparseOperator, loop: Loop | None) -> None:
    """Frees the plans for loops that were asked for by name and lost, with their copies of the matrix."""
    idle = _idle.get(op, deque())
    for plan in list(idle):
        if plan.loop not in (None, loop):
            _take(idle, plan.key)


def _is_ours(operator: Any, system: System) -> bool:
    return (
        isinstance(operator, SparseOperator | Preconditioner)
        and operator.dtype == system.dtype
        and operator.device == system.device.info.name
    )


def _is_repeated(system: System) -> bool:
    """Whether the matrix is an operator of ours that more solves are likely to follow with."""
    return system.is_kept and _is_ours(system.matrix, system) and system.matrix.nnz > 0


def preconditioning_of(system: System) -> int:
    preconditioner = system.preconditioner
    if preconditioner is None:
        return NONE
    return DIAGONAL if isinstance(preconditioner, Preconditioner) and preconditioner._is_diagonal else APART


def patience_of(method: Method, size: int) -> int:
    return {CG: _CG_PATIENCE, BICGSTAB: max(size, _MIN_BICGSTAB_PATIENCE)}.get(method, 0)


def loops_of(method: Method, system: System, restart: int) -> list[Loop]:
    """Those that may suit, the likeliest first. One solve seldom repays packing a matrix a second time."""
    if not _may_repack(system):
        return ["launches"]
    vectors = Vectors(system.size, system.dtype, system.device.info)
    return Job(method, vectors, restart, system.matrix.nnz).loops()


def _may_repack(system: System) -> bool:
    """A preconditioner with kernels of its own needs the vectors in memory, and in the caller's order."""
    return _is_repeated(system) and preconditioning_of(system) != APART


def in_better_order(system: System) -> SparseOperator | None:
    return system.matrix._in_better_order() if _may_repack(system) else None


def _program_of(operator: SparseOperator | Preconditioner, device: Device) -> Any:
    """For one vector, and the present values."""
    if isinstance(operator, SparseOperator):
        return operator._loaded(ONE_VECTOR, device)
    operator._follow()
    return operator._loaded(None, device)


def _runs(operator: Any, source: Any, target: Any, device: Device) -> Sequence[Run]:
    zero = operator.dtype.type(0).item()
    numbers = [source, target, zero + 1, zero]
    runs: Sequence[Run] = operator._dispatch_for(
        CallShape((), (), numbers, {"k": 1}, MAX_ALIGNMENT, device)
    ).runs
    return runs


class _Plan:
    """A workspace, and its phases joined with the kernels of the operators that it last served."""

    def __init__(
        self, key: Hashable, method: Method, system: System, device: Device, restart: int, loop: Loop | None
    ) -> None:
        self.key, self.method, self.restart, self.loop = key, method, restart, loop
        vectors = Vectors(system.size, system.dtype, system.device.info)
        # A GPU needs thousands of iterations to repay the host's work, so there it is for `solver` to try.
        self._reordered = (
            in_better_order(system) if device.reads_host_memory or loop == "renumbered" else None
        )
        order = None if self._reordered is None else self._reordered._reordering.order
        self.space = Workspace(method, vectors, device, preconditioning_of(system), restart, order)
        self.phases: dict[str, list[Callable[[], object] | Product]] = {}
        """A product that is left is for the host to make."""
        self.many_iterations: Callable[[], object] | None = None
        self._programs: object = None
        self._diagonal: object = None
        self.is_verified = False
        """Whether the host has agreed with one of its successes."""
        self._persistent = (
            self._persistent_loop(system, loop) if device is system.device and order is None else None
        )

    def _persistent_loop(self, system: System, wanted: Loop | None) -> PersistentLoop | None:
        for loop in sorted(loops_of(self.method, system, self.restart), key=lambda each: each != wanted):
            if loop == "launches":
                break
            if made := persistent_loop(loop, self.space.layout, system.matrix):
                return made
        return None

    def link(self, system: System) -> None:
        """New values may have given the operators new programs."""
        space, device, kind = self.space, self.space.device, preconditioning_of(system)
        if kind == DIAGONAL and (diagonal := system.preconditioner._diagonal()) is not self._diagonal:
            space.put("diagonal", diagonal, "M")
            self._diagonal = diagonal
        matrix = system.matrix if self._reordered is None else self._reordered
        operators = {"A": matrix, "M": system.preconditioner if kind == APART else None}
        ours: dict[str, Any] = {name: each for name, each in operators.items() if _is_ours(each, system)}
        programs = {name: _program_of(each, device) for name, each in ours.items()}
        if programs == self._programs:
            return

        def resolved(step: Step) -> Sequence[Step]:
            if isinstance(step, Run) or step.operator not in ours:
                return [step]
            source, target = space.buffers[step.source], space.buffers[step.target]
            return _runs(ours[step.operator], source.handle, target.handle, device)

        for name, listed in space.phases.items():
            if name == "iteration" and self._persistent:
                self.phases[name] = [partial(self._persistent, 1)]
                self.many_iterations = partial(self._persistent, MAX_ROUNDS)
                continue
            if name == "iteration" and self._is_fused(system):
                listed = fusing.fused(listed, space.layout, programs["A"])
            steps: list[Any] = [each for step in listed for each in resolved(step)]
            self.phases[name] = []
            for is_run, group in groupby(steps, lambda step: isinstance(step, Run)):
                together = list(group)
                self.phases[name] += [looping.once(device, together)] if is_run else together
            if name == "iteration":
                is_whole = all(isinstance(step, Run) for step in steps)
                self.many_iterations = (
                    looping.for_a_while(device, steps, space.record, *self._batches(steps, ours))
                    if is_whole
                    else None
                )
        self._programs = programs

    def _is_fused(self, system: System) -> bool:
        """It takes a kernel more to compile, which one solve does not repay."""
        return self.method is CG and _is_repeated(system) and fusing.is_worthwhile(self.space.vectors)

    def _batches(self, steps: Sequence[Any], operators: dict[str, Any]) -> tuple[int, int]:
        """The iterations between looks at the state: by the host, and by a device that can look for itself.

        Past the last iteration only the products still take time, and a cycle of multigrid is many of those.
        """
        launches = sum(len(step.executable.launches) for step in steps)
        batch = self.space.layout.batch(launches, sum(each._bytes for each in operators.values()))
        return batch, ceil_div(batch, _DEVICE_BATCH) if "M" in operators else _DEVICE_BATCH


class _Solve:
    def __init__(self, plan: _Plan, system: System, given: Any, b: Any, observer: Observer) -> None:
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
