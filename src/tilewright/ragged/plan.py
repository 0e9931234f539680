"""What `plan_gemv` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tilewright.core.errors import InputError
from tilewright.ragged.engines.engine import Engine
from tilewright.ragged.operands import Operands
from tilewright.ragged.routing import Router
from tilewright.ragged.space.classes import Class
from tilewright.ragged.space.design import Design
from tilewright.ragged.streams import Place
from tilewright.ragged.summary import summarize
from tilewright.ragged.synthetic_inputs import arguments_of, compacted
from tilewright.ragged.task import RaggedTask
from tilewright.report.summary import KernelSummary
from tilewright.runtime import forks
from tilewright.runtime.chain import chained
from tilewright.runtime.device import Device
from tilewright.runtime.timing import time_in_turn
from tilewright.tuning.records import Result
from tilewright.tuning.verify import Verifier

_TIMING_SECONDS = 0.05


@dataclass(frozen=True)
class OutputClass:
    """Outputs of like geometry, which share a design."""

    shapes: str
    outputs: int
    design: str


class Plan:
    """Call it to compute Y from what A, X and Y_in hold then."""

    tuning: Result | None = None
    """The search that chose its design."""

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
        a, x, y, y_in = memories = [operands.memories[name] for name in ("A", "X", "Y", "Y_in")]
        self._place = Place(device, [a, x, y_in], [y])
        tables = engine.tables(design, operands.problem, classes)
        self._tables, self._places = device.upload(tables.records), tables.places
        launches = []
        if classes:
            launch = engine.launch(design, tables, (a.size, x.size))
            buffers = [memory.buffer for memory in memories[: 3 if operands.problem.y_in is None else 4]]
            launches.append(replace(launch, args=(*launch.args, self._tables, *buffers)))
        self._program = device.prepare(launches)
        self._call = self._place.caller(chained(device, [self._program]))
        self._lock = forks.lock()

    def __call__(self) -> None:
        self._call()

    def update_indices(self, A_js: Any = None, X_js: Any = None, *, skip: int | None = None) -> None:
        """Gives the terms other matrices or vectors of the same shapes, for the calls after this.

        Args:
            A_js, X_js: As in `plan_gemv`, or an array of any shape with an index for each term, in order. One
                that is left out stays as it is. On a GPU an int32 or int64 array in its memory is read there,
                with no wait; a bad index then makes its output NaN, and `check_indices` names it. Any other
                is checked at once, and changes nothing if it is bad.
            skip: An index that stands for no term, such as -1.
        """
        with self._lock:
            self._router.update(A_js, X_js, skip)

    def check_indices(self) -> None:
        """Waits for the device, and raises `InputError` if the plan now has a bad index."""
        with self._lock:
            self._router.check()

    @cached_property
    def _router(self) -> Router:
        return Router(self._operands, self._place, self._tables, self._places)

    @property
    def device(self) -> str:
        return self._place.device.info.name

    @property
    def design(self) -> str:
        """Text that `plan_gemv` takes as `design=`."""
        return str(self._design)

    @property
    def classes(self) -> list[OutputClass]:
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
        device = self._place.device
        task = RaggedTask(compacted(self._operands.problem), self._classes, self._engine, 0)
        verifier = Verifier(device, [arguments_of(task.problem)], task.timing.copies)
        program = device.prepare(task.launches(self._design))
        return time_in_turn([verifier.timed(program)], _TIMING_SECONDS)[0]

    def __reduce__(self) -> Any:
        raise InputError(
            "a plan belongs to its arrays' memory, and cannot be copied; plan again with its design="
        )

    def _summary(self) -> KernelSummary:
        return summarize(
            self._operands.problem, self._engine, self._design, self.tag, self._place.device.info
        )

    def _repr_html_(self) -> str:
        from tilewright.report.html import card

        return card(self._summary(), self.tuning)

    def __repr__(self) -> str:
        tag = "" if self.tag is None else f" {self.tag!r}"
        return (
            f"<ragged GEMV{tag} of {len(self._operands.problem.y):,} outputs on {self.device}: {self.design}>"
        )
