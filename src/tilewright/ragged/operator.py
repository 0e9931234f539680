"""What `plan_gemv` returns."""

import os
import weakref
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from tilewright.core.dtypes import dtype_of
from tilewright.core.errors import InputError
from tilewright.core.program import Array, Program
from tilewright.core.signature import Access, ArrayParameter, Signature
from tilewright.operators import saving
from tilewright.operators.operator import Operator
from tilewright.operators.sequence import BoundCall, CallSequence
from tilewright.operators.tracing import is_tracing
from tilewright.ragged.engines.engine import Engine
from tilewright.ragged.memory import Memory
from tilewright.ragged.operands import ARRAY_NAMES, Operands
from tilewright.ragged.problem import FACTORS
from tilewright.ragged.routing import Router
from tilewright.ragged.space.classes import Class
from tilewright.ragged.space.design import Design
from tilewright.ragged.summary import summarize
from tilewright.ragged.synthetic_inputs import arguments_of, compacted
from tilewright.ragged.task import RaggedTask
from tilewright.report.summary import KernelSummary
from tilewright.runtime.device import Device
from tilewright.runtime.timing import time_in_turn
from tilewright.tuning.verify import Verifier

_TIMING_SECONDS = 0.05


@dataclass(frozen=True)
class OutputClass:
    """Outputs of like geometry, which share a design."""

    shapes: str
    outputs: int
    design: str


class Plan(Operator):
    """What `plan_gemv` returns. Call it with no arguments to compute Y from what A, X and Y_in hold then."""

    # It is an operator whose parameters are those arrays' flat buffers, and which comes bound to them.

    _noun = "the plan"

    def __init__(
        self,
        operands: Operands,
        classes: Sequence[Class],
        engine: Engine,
        design: Design,
        device: Device,
        tag: Any,
    ) -> None:
        self.tag = tag
        self._operands, self._classes, self._engine, self._design = operands, classes, engine, design
        self.A, self.X, self.Y, self.Y_in = (operands.arrays[name] for name in ARRAY_NAMES)
        names = ARRAY_NAMES[:3] if operands.problem.y_in is None else ARRAY_NAMES
        self._memories = a, x, *_ = tuple(operands.memories[name] for name in names)
        parameters = (
            ArrayParameter(
                name, dtype_of(each.dtype), (each.size,), Access.UPDATE if name == "Y" else Access.READ
            )
            for name, each in zip(names, self._memories, strict=True)
        )
        super().__init__(Signature(tuple(parameters), interleaved=True), device)
        for memory in self._memories:
            memory.plans.add(self)
        tables = engine.tables(design, operands.problem, classes)
        self._tables, self._places = device.upload(tables.records), tables.places
        self._launches = []
        if classes:
            launch = engine.launch(design, tables, (a.size, x.size))
            self._launches.append(replace(launch, args=(*launch.args, self._tables)))
        # Weak, so that device memory goes as soon as the user drops the plan.
        self._step = CallSequence([(weakref.proxy(self), self._memories)])

    def __call__(self) -> None:
        if is_tracing():
            self._in_pytorch(self._memories)
        else:
            self._step()

    def bind(self) -> CallSequence:
        """A plan has its arrays already, and can join a sequence as it is."""
        return CallSequence([self._bound_call()])

    def _bound_call(self) -> BoundCall:
        return self, self._memories

    def _build(self, key: None) -> Program:
        return Program(self._signature, self._launches)

    def _in_pytorch(self, arguments: tuple[Any, ...]) -> None:
        from tilewright.ragged.pytorch import call

        call(self, arguments)

    def update_indices(self, A_js: Any = None, X_js: Any = None, *, skip: int | None = None) -> None:
        """Gives the terms other matrices or vectors of the same shapes, for the calls after this.

        Args:
            A_js, X_js: As in `plan_gemv`, or an array of any shape with an index for each term, in order. One
                that is left out stays as it is. On a GPU an int32 or int64 array in its memory is read there,
                with no wait; a bad index then makes its output NaN, and `check_indices` names it. Any other
                is checked at once, and changes nothing if it is bad.
            skip: An index that stands for no term, such as -1.

        Example:
            plan.update_indices(chosen_experts, skip=-1)
        """
        with self._lock:
            self._router.update(A_js, X_js, skip)

    def check_indices(self) -> None:
        """Waits for the device, and raises `InputError` if the plan now has a bad index."""
        with self._lock:
            self._router.check()

    @cached_property
    def _router(self) -> Router:
        return Router(self._operands, self._device, self._tables, self._places)

    @property
    def design(self) -> str:
        """Text that `plan_gemv` takes as `design=`."""
        return str(self._design)

    @property
    def classes(self) -> list[OutputClass]:
        """The groups of outputs with a similar geometry, each of which has its own design."""
        pairs = zip(self._engine.geometries, self._design.tilings, strict=True)
        return [OutputClass(str(geometry), geometry.outputs, str(tiling)) for geometry, tiling in pairs]

    @property
    def bytes(self) -> int:
        """The least that a call with the first indices moves: each distinct matrix and vector once."""
        return self._operands.problem.nbytes

    @property
    def flops(self) -> int:
        """Two for each element of each term's matrix."""
        return self._operands.problem.flops

    @cached_property
    def time(self) -> float:
        """Seconds a call, measured when it is first asked for, on arrays of our own."""
        if not self._classes:
            return 0.0
        device = self._device
        task = RaggedTask(compacted(self._operands.problem), self._classes, self._engine, 0)
        verifier = Verifier(device, [arguments_of(task.problem)], task.timing.copies)
        program = device.prepare(task.launches(self._design))
        return time_in_turn([verifier.timed(program)], _TIMING_SECONDS)[0]

    def _saved(self) -> saving.Saved:
        """With what its arrays hold now."""
        saved, buffers, memories = self._without_arrays(), {}, list[Memory]()
        y, y_in = self.Y._memory, self.Y_in._memory
        if self._operands.problem.y_in is not None and y.meets(y_in) and not y.is_same(y_in):
            raise InputError(
                "Y and Y_in are in buffers that partly overlap; make both over one buffer to save the plan"
            )
        arrays = dict(saved.arrays)
        for name, array in self._ragged_arrays().items():
            memory, items = array._memory, array._items
            buffers[name] = next(
                (i for i, each in enumerate(memories) if each.is_same(memory)), len(memories)
            )
            if buffers[name] == len(memories):
                memories.append(memory)
                arrays[f"buffer{buffers[name]}"] = memory.read(0, memory.length).view(np.uint8)
            arrays[f"{name}_items"] = np.column_stack(
                [items.starts, items.ranks, items.shapes, items.strides]
            )
        tag = self.tag if isinstance(self.tag, str | int | None) else str(self.tag)
        facts = {
            **saved.facts,
            "tag": tag,
            "buffers": buffers,
            "dtypes": [each.dtype.name for each in memories],
        }
        return saving.Saved("ragged", facts, arrays)

    def _ragged_arrays(self) -> dict[str, Any]:
        y_in = self.Y if self._operands.problem.y_in is None else self.Y_in
        return {"A": self.A, "X": self.X, "Y": self.Y, "Y_in": y_in}

    def _without_arrays(self) -> saving.Saved:
        problem, (a_js, x_js) = self._operands.problem, self._operands.indices
        arrays: dict[str, Array] = {"counts": problem.counts, "A_js": a_js, "X_js": x_js}
        arrays |= {name: np.asarray(factor) for name, factor in zip(FACTORS, problem.factors, strict=True)}
        if "_router" in vars(self):
            with self._lock:
                arrays["current_indices"] = self._router.check()
        return saving.Saved("ragged", {"design": self.design, **saving.device_facts(self._device)}, arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        """Arrays that are pickled or deeply copied along with it are those of the new plan."""
        saved = self._without_arrays()
        return replace(
            saved, facts={**saved.facts, "tag": self.tag, "ragged_arrays": self._ragged_arrays()}
        ).reduced()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        restore, arguments = self.__reduce__()
        other: Self = restore(*deepcopy(arguments, memo))
        other.tuning = self.tuning
        return other

    def __copy__(self) -> Self:
        return deepcopy(self)

    def export(self, folder: str | os.PathLike[str], name: str = "gemv") -> None:  # type: ignore[override]
        """Writes it as C or CUDA, with its present indices.

        The call takes flat buffers, laid out as the arrays' are.
        """
        # In a saved plan every buffer starts with its first element.
        Operator.export(self._saved().restore(None, None, False), folder, name)

    def _summary(self) -> KernelSummary:
        return summarize(self._operands.problem, self._engine, self._design, self.tag, self._device.info)

    def __repr__(self) -> str:
        tag = "" if self.tag is None else f" {self.tag!r}"
        return (
            f"<ragged GEMV{tag} of {len(self._operands.problem.y):,} outputs on {self.device}: {self.design}>"
        )
