"""A solve's vectors on a device, the passes over them, and the way in and out for the caller's arrays."""

from typing import Any

import numpy as np

from tilewright.core.dtypes import dtype_of
from tilewright.core.program import Array, Launch
from tilewright.core.signature import Access
from tilewright.linalg.launches import Vectors, side_by_side
from tilewright.linalg.layout import Layout
from tilewright.linalg.methods import Method, Product
from tilewright.linalg.state import STATE_BYTES, state_dtype
from tilewright.linalg.transfer import Transfer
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
        """With an `order`, element i of its vectors is the caller's `order[i]`."""
        self._order = None if order is None else device.upload(order)
        self._transfers: dict[tuple[str, Access], Transfer] = {}
        self.layout = layout = Layout(method, vectors, preconditioner, restart, device.allocate)
        self.device, self.vectors, self.buffers, self.record = device, vectors, layout.memory, layout.record
        self._state, fields = np.zeros(STATE_BYTES, np.uint8), state_dtype(vectors.real)
        self._fields = self._state[: fields.itemsize].view(fields)[0]
        launches = [step for steps in layout.phases.values() for step in steps if isinstance(step, Launch)]
        # The copy is compiled among the others, and stays loaded for the transfers.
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
        if isinstance(array, np.ndarray) and self._order is None:
            self.device.write(self.buffers[vector], np.ascontiguousarray(array))
        else:
            self._transfer(vector, name, Access.READ)(array)

    def take(self, vector: str, like: Any) -> Any:
        """A copy, as a new array of that kind."""
        size, dtype, library = self.vectors.size, self.vectors.dtype, library_of(like)
        if library is not None and not library.is_staged:
            array = library.allocator(like, (size,), dtype_of(dtype), False)(like)
        else:
            array = np.empty(size, dtype)
        if isinstance(array, np.ndarray) and self._order is None:
            self.device.read(self.buffers[vector], array)
        else:
            self.device.wait(self.device.stream)
            self._transfer(vector, vector, Access.WRITE)(array)
        return array

    def _transfer(self, vector: str, name: str, access: Access) -> Transfer:
        if (key := (vector, access)) not in self._transfers:
            buffer = self.buffers[vector]
            self._transfers[key] = Transfer(name, access, buffer, self.vectors, self._order, self.device)
        return self._transfers[key]
