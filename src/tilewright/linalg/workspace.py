"""A solve's vectors on a device, the passes over them, and the way in and out for the caller's arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.core.dtypes import dtype_of
from tilewright.core.integers import ceil_div, round_up
from tilewright.core.program import Buffer, Launch
from tilewright.core.signature import Access, ArrayParameter, Signature
from tilewright.linalg.launches import MAX_SUMS, Vectors, side_by_side
from tilewright.linalg.methods import LOAD, STORE, Method, Pass, Phase, Product
from tilewright.linalg.state import STATE_BYTES, state_dtype
from tilewright.operators.binding import Binding
from tilewright.operators.dispatch import Run
from tilewright.runtime import host
from tilewright.runtime.arrays import library_of
from tilewright.runtime.device import Device

NONE, DIAGONAL, APART = range(3)
"""How a preconditioner is applied, as in `state.h`."""
_VECTORS = "b", "x", "r", "p", "q", "y", "z", "t", "shadow", "diagonal", "basis", "small"
# Columns of the basis start on whole cache lines, and an odd number of lines apart, so not all in one set.
_LINE = 16

Step = Run | Product


class Workspace:
    def __init__(
        self, method: Method, vectors: Vectors, device: Device, preconditioner: int, restart: int
    ) -> None:
        self.device, self.vectors, self._preconditioner = device, vectors, preconditioner
        self._stride, self._groups = round_up(vectors.size, _LINE) | _LINE, ceil_div(restart, MAX_SUMS)
        self.buffers = self._allocated(method, restart)
        partials = max(self._groups, 1) * MAX_SUMS * vectors.blocks * vectors.scalar_bytes
        self.record = device.zeros(STATE_BYTES)
        """The state between phases."""
        self._records = [device.zeros(STATE_BYTES + partials) for _ in range(2)]
        self._state = np.zeros(STATE_BYTES, np.uint8)

        phases = {"load": LOAD, "store": STORE}
        phases |= {"restart": method.restart, "iteration": method.iteration, "finish": method.finish}
        listed = {name: self._steps(phase) for name, phase in phases.items()}
        launches = [step for steps in listed.values() for step in steps if isinstance(step, Launch)]
        copy = vectors.elementwise("copy", (*[self.record] * 4, 0.0, 0.0))
        self._copy, *loaded = side_by_side(device, device.prepare, [[each] for each in (copy, *launches)])
        runs = {launch: Run(program, ()) for launch, program in zip(launches, loaded, strict=True)}
        self.phases: dict[str, list[Step]] = {
            name: [runs[step] if isinstance(step, Launch) else step for step in steps]
            for name, steps in listed.items()
        }

    def _allocated(self, method: Method, restart: int) -> dict[str, Buffer]:
        vectors, names = self.vectors, ["b", "x", "r", "p", "q", *method.vectors]
        if self._preconditioner == APART or (self._preconditioner == DIAGONAL and method.stores_scaled):
            names += method.preconditioned
        if self._preconditioner == DIAGONAL:
            names.append("diagonal")
        sizes = dict.fromkeys(names, vectors.nbytes)
        if "basis" in sizes:
            sizes["basis"] = restart * self._stride * vectors.dtype.itemsize
            sizes["small"] = (restart + 4) * (restart + MAX_SUMS) * vectors.scalar_bytes
        if self.device.reads_host_memory:
            host.require_memory(sum(sizes.values()), f"the vectors of {method.name}")
        buffers = {name: self.device.allocate(nbytes) for name, nbytes in sizes.items()}
        return {name: buffers[plain] for name, plain in method.preconditioned.items()} | buffers

    def _steps(self, phase: Phase) -> list[Launch | Product]:
        """The passes hand their records on in a chain, which starts and ends at `record`."""
        is_apart = self._preconditioner == APART
        kept = [
            each
            for each in phase
            if is_apart or not (each.only_apart if isinstance(each, Pass) else each.operator == "M")
        ]
        count = sum(isinstance(each, Pass) for each in kept)
        records = [self.record, *(self._records[k % 2] for k in range(count - 1)), self.record]
        vectors = *(self.buffers.get(name, self.record) for name in _VECTORS), self._stride
        steps, reads = list[Launch | Product](), 0
        for each in kept:
            if isinstance(each, Product):
                steps.append(each)
                continue
            # The common passes are the same for every preconditioner, and so are compiled once.
            preconditioner = NONE if each in (*LOAD, *STORE) else self._preconditioner
            steps.append(
                self.vectors.of_pass(each, reads, preconditioner, self._groups, records[:2], vectors)
            )
            records, reads = records[1:], each.sums
        return steps

    def state(self) -> Any:
        """Waits for the device. The result is a record, whose changes `write_state` sends back."""
        self.device.read(self.record, self._state)
        return self._fields()

    def new_state(self, **fields: float) -> None:
        self._state[:] = 0
        state = self._fields()
        for name, value in fields.items():
            state[name] = value
        self.write_state()

    def write_state(self) -> None:
        self.device.write(self.record, self._state)

    def _fields(self) -> Any:
        dtype = state_dtype(self.vectors.real)
        return self._state[: dtype.itemsize].view(dtype)[0]

    def put(self, vector: str, array: Any, name: str) -> None:
        """Copies one of the caller's arrays in, after the caller's own work on it."""
        if isinstance(array, np.ndarray):
            self.device.write(self.buffers[vector], np.ascontiguousarray(array))
        else:
            self._exchange(array, name, Access.READ, self.buffers[vector])

    def take(self, vector: str, like: Any) -> Any:
        """A copy, as a new array of that kind."""
        size, dtype, library = self.vectors.size, self.vectors.dtype, library_of(like)
        if library is None or library.is_staged:
            self.device.read(self.buffers[vector], array := np.empty(size, dtype))
            return array
        array = library.allocator(like, (size,), dtype_of(dtype), False)(like)
        self.device.wait(self.device.stream)
        self._exchange(array, vector, Access.WRITE, self.buffers[vector])
        return array

    def _exchange(self, array: Any, name: str, access: Access, buffer: Buffer) -> None:
        parameter = ArrayParameter(name, dtype_of(self.vectors.dtype), (self.vectors.size,), access)
        binding = Binding(Signature((parameter,)), [array], self.device, "the solver", {})
        ends: Sequence[Any] = binding.values[0], buffer.handle
        with binding.queueing() as stream:
            self._copy(stream, *(ends if access is Access.READ else ends[::-1]))
        self.device.wait(stream)
