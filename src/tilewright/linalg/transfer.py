"""Copies between a caller's array and one of a solve's vectors."""

from typing import Any, NoReturn

from tilewright.core.dtypes import dtype_of
from tilewright.core.program import Buffer, Program
from tilewright.core.signature import Access, ArrayParameter, Signature
from tilewright.linalg.launches import Vectors
from tilewright.operators.binding import CallShape
from tilewright.operators.dispatch import Argument, Specialization
from tilewright.operators.operator import Operator
from tilewright.operators.ordering import StreamOrder, Use
from tilewright.runtime.arrays import library_of
from tilewright.runtime.device import Device


class Transfer(Operator):
    """It runs after the caller's own work on the array, and waits until the copy is done."""

    _noun = "the solver"

    def __init__(
        self,
        name: str,
        access: Access,
        buffer: Buffer,
        vectors: Vectors,
        order: Buffer | None,
        device: Device,
    ) -> None:
        """`name` and `access` are the array's. With an `order`, element i of the vector is its `order[i]`."""
        super().__init__(
            Signature((ArrayParameter(name, dtype_of(vectors.dtype), (vectors.size,), access),)), device
        )
        self._buffer, self._vectors, self._order = buffer, vectors, order
        self._is_inward = access is Access.READ

    def _build(self, key: None) -> Program:
        element = "copy" if self._order is None else "gather" if self._is_inward else "scatter"
        # Of the four vectors that every element takes, these read at most the first.
        vectors = [self._order or self._buffer] * 4
        return Program(self._signature, [self._vectors.elementwise(element, (*vectors, 0.0, 0.0))])

    def _specialize(self, shape: CallShape) -> Specialization:
        ends = [Argument(0), self._buffer.handle]
        return Specialization(None, [ends if self._is_inward else ends[::-1]])

    def __call__(self, array: Any) -> None:
        self._call((array,))
        if not self._device.reads_host_memory and (library := library_of(array)):
            self._device.wait(StreamOrder(self._device, [Use(library, array, False)]).streams()[0])

    def _saved(self) -> NoReturn:
        raise TypeError("a transfer belongs to its solve, and is not saved")
