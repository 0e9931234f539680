"""Built schedules and matrix products that run in turn, as one operator."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright.core.dtypes import DTYPES
from tilewright.core.program import Launch, Passed, Program, Scratch
from tilewright.core.signature import Access, ArrayParameter, Signature
from tilewright.operators import saving
from tilewright.operators.binding import MAX_ALIGNMENT, CallShape
from tilewright.operators.dispatch import values_of
from tilewright.operators.operator import Operator
from tilewright.te.runtime_module import RuntimeModule

_FAMILIES = "library", "gemm"


class Slot(NamedTuple):
    """An argument of the pipeline, or a tensor between its parts."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class Part(NamedTuple):
    operator: Operator
    slots: tuple[int, ...]
    """For each of its parameters."""


class Pipeline(RuntimeModule):
    """A function of the first `count` slots, outputs among them. It returns nothing."""

    schedule = ""
    """For each part, the Python that makes it."""

    def __init__(self, slots: Sequence[Slot], count: int, parts: Sequence[Part], name: str) -> None:
        self._slots, self._count, self._parts = slots, count, parts
        written = {
            slot
            for operator, own in parts
            for slot, parameter in zip(own, operator._signature.parameters, strict=True)
            if isinstance(parameter, ArrayParameter) and parameter.is_output
        }
        parameters = (
            ArrayParameter(
                own_name,
                DTYPES[dtype],
                shape,
                Access.WRITE if i in written else Access.READ,
                alignment=MAX_ALIGNMENT,
            )
            for i, (own_name, dtype, shape) in enumerate(slots[:count])
        )
        super().__init__(Signature(tuple(parameters)), parts[0].operator._device)
        self._set_name(name, self._device.info.kind)
        self._launches = list(self._joined())

    def _joined(self) -> Iterator[Launch]:
        places = [
            Passed(i) if i < self._count else Scratch(math.prod(shape) * DTYPES[dtype].itemsize)
            for i, (_, dtype, shape) in enumerate(self._slots)
        ]
        for operator, own in self._parts:
            shapes, dtypes, sizes = (
                [self._slots[i].shape for i in own],
                [DTYPES[self._slots[i].dtype] for i in own],
                dict[str, Any](),
            )
            for parameter, shape, dtype in zip(operator._signature.parameters, shapes, dtypes, strict=True):
                if not isinstance(parameter, ArrayParameter) or parameter.dtype != dtype:
                    raise ValueError(f"its part takes another type for {parameter.name}")
                # A matrix that a product takes by columns is the transpose of its tensor.
                operator._signature.match(
                    parameter, shape[::-1] if parameter.transposed else shape, sizes, self._noun
                )
            given = [places[i] for i in own]
            key, runs, _, _ = operator._specialize(
                CallShape(shapes, dtypes, given, sizes, MAX_ALIGNMENT, self._device)
            )
            for run in runs:
                for launch in operator._build(key).launches:
                    takes_more = len(launch.args) < len(launch.kernel.codes)
                    yield replace(
                        launch, args=(*launch.args, *(values_of(run, given, None) if takes_more else ()))
                    )

    def _build(self, key: None) -> Program:
        return Program(self._signature, self._launches)

    def synchronize(self) -> None:
        """Waits for the calls on a GPU."""
        self._device.synchronize()

    def _saved(self) -> saving.Saved:
        saved = [(operator._saved(), own) for operator, own in self._parts]
        parts = [[each.family, each.version, each.facts, own] for each, own in saved]
        facts = {
            "slots": self._slots,
            "count": self._count,
            "name": self.name,
            "parts": parts,
            **saving.device_facts(self._device),
        }
        return saving.Saved("pipeline", facts, {})

    def __repr__(self) -> str:
        return f"<pipeline of {len(self._parts)} on {self.device}>"


def restore(saved: saving.Saved, device: Any, threads: int | None, limits: bool) -> Pipeline:
    info = saved.open_device(device, threads).info
    with saved.parsing():
        slots = [
            Slot(str(name), str(dtype), tuple(map(int, shape))) for name, dtype, shape in saved.facts["slots"]
        ]
        listed = [
            (saving.Saved(family, facts, {}, saved.path, version), tuple(own))
            for family, version, facts, own in saved.facts["parts"]
        ]
        if any(each.family not in _FAMILIES or min(own) < 0 for each, own in listed):
            raise ValueError("one of its parts is not a schedule or a product")
    parts = [Part(each.restore(info.name, info.threads, limits), own) for each, own in listed]
    with saved.parsing():
        return Pipeline(
            slots, int(saved.facts["count"]), parts, str(saved.facts.get("name", "default_function"))
        )
