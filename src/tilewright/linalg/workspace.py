"""A solve's vectors on a device, the passes over them, and the way in and out for the caller's arrays."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from tilewright.core.dtypes import dtype_of
from tilewright.core.program import Array, Buffer, Launch
from tilewright.core.signature import Access, ArrayParameter, Signature
from tilewright.linalg.launches import Vectors, side_by_side
from tilewright.linalg.layout import Layout
from tilewright.linalg.methods import Method, Product
from tilewright.linalg.state import STATE_BYTES, state_dtype
from tilewright.operators.binding import Binding
from tilewright.operators.dispatch import Run
from tilewright.runtime.arrays import library_of
from tilewright.runtime.device import Device

Step = Run | Product


class Workspace:
    def __init__(
        self,
        method: Method,
        vectors: Vectors,
        device: Device,
        preconditioner: int,
        restart: int,
        order: Array | None,
    ) -> None:
        """With an `order`, which is for the CPU, element i of its vectors is the caller's `order[i]`."""
        self._order = order
        self.layout = layout = Layout(method, vectors, preconditioner, restart, device.allocate)
        self.device, self.vectors, self.buffers, self.record = device, vectors, layout.memory, layout.record
        self._state, fields = np.zeros(STATE_BYTES, np.uint8), state_dtype(vectors.real)
        self._fields = self._state[: fields.itemsize].view(fields)[0]
        launches = [step for steps in layout.phases.values() for step in steps if isinstance(step, Launch)]
        self._copy, *loaded = side_by_side(
            device, device.prepare, [[each] for each in (layout.copy, *launches)]
        )
        runs = {launch: Run(program, ()) for launch, program in zip(launches, loaded, strict=True)}
        self.phases: dict[str, list[Step]] = {
            name: [runs[step] if isinstance(step, Launch) else step for step in steps]
            for name, steps in layout.phases.items()
        }

    def state(self) -> Any:
        """Waits for the device. The result is a record, whose changes `write_state` sends back."""
        self.device.read(self.record, self._state)
        return self._fields

    def new_state(self, **fields: float) -> None:
        self._state[:] = 0
        for name, value in fields.items():
            self._fields[name] = value
        self.write_state()

    def write_state(self) -> None:
        self.device.write(self.record, self._state)

    def put(self, vector: str, array: Any, name: str) -> None:
        """Copies one of the caller's arrays in, after the caller's own work on it."""
        if isinstance(array, np.ndarray):
            self.device.write(self.buffers[vector], np.ascontiguousarray(array))
        else:
            self._exchange(array, name, Access.READ, self.buffers[vector])
        if self._order is not None:
            elements = self._elements(vector)
            elements[:] = elements.take(self._order)

    def take(self, vector: str, like: Any) -> Any:
        """A copy, as a new array of that kind. With an order, the vector is of no use afterwards."""
        size, dtype, library = self.vectors.size, self.vectors.dtype, library_of(like)
        if self._order is not None:
            elements = self._elements(vector)
            elements[self._order] = elements.copy()
        if library is None or library.is_staged:
            self.device.read(self.buffers[vector], array := np.empty(size, dtype))
            return array
        array = library.allocator(like, (size,), dtype_of(dtype), False)(like)
        self.device.wait(self.device.stream)
        self._exchange(array, vector, Access.WRITE, self.buffers[vector])
        return array

    def _elements(self, vector: str) -> Array:
        return cast(Array, self.buffers[vector].owner).view(self.vectors.dtype)

    def _exchange(self, array: Any, name: str, access: Access, buffer: Buffer) -> None:
        parameter = ArrayParameter(name, dtype_of(self.vectors.dtype), (self.vectors.size,), access)
        binding = Binding(Signature((parameter,)), [array], self.device, "the solver", {})
        ends: Sequence[Any] = binding.values[0], buffer.handle
        with binding.queueing() as stream:
            self._copy(stream, *(ends if access is Access.READ else ends[::-1]))
        self.device.wait(stream)
