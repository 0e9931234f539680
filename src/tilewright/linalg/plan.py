"""What a solve runs: its vectors and loop, joined with the operators' kernels and kept for the next solve."""

import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from typing import Any

from tilewright.core.integers import ceil_div
from tilewright.linalg import fusing
from tilewright.linalg.launches import Vectors
from tilewright.linalg.layout import APART, DIAGONAL, NONE
from tilewright.linalg.methods import CG, Method, Product
from tilewright.linalg.persistent import MAX_ROUNDS, Job, Loop, PersistentLoop, persistent_loop
from tilewright.linalg.preconditioner import Preconditioner
from tilewright.linalg.system import System
from tilewright.linalg.workspace import Step, Workspace
from tilewright.operators import looping
from tilewright.operators.binding import MAX_ALIGNMENT, CallShape
from tilewright.operators.dispatch import Run
from tilewright.runtime.device import Device
from tilewright.sparse.operator import SparseOperator
from tilewright.sparse.packing.plan import ONE_VECTOR

_IDLE_PLANS = 2
_DEVICE_BATCH = 4

_idle: weakref.WeakKeyDictionary[Any, deque["SolvePlan"]] = weakref.WeakKeyDictionary()
"""For each operator, the plans of its last solves."""


@contextmanager
def plan_for(
    method: Method, system: System, device: Device, restart: int, loop: Loop | None
) -> Iterator["SolvePlan"]:
    """An idle plan or a new one, for one thread's use. It is not kept if the solve raises an error."""
    idle = (
        _idle.setdefault(system.matrix, deque(maxlen=_IDLE_PLANS))
        if _is_ours(system.matrix, system)
        else deque()
    )
    key = method, preconditioning_of(system), device, restart, loop
    plan = _take(idle, key) or SolvePlan(key, method, system, device, restart, loop)
    yield plan
    idle.append(plan)


def _take(idle: deque["SolvePlan"], key: Hashable) -> "SolvePlan | None":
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


class SolvePlan:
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
