"""What an operator needs from any library of arrays."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.runtime.device import DeviceInfo, Stream

Shape = tuple[int, ...]


class Library(ABC):
    """One library's arrays, of one dtype, on one device. Its methods are on the path of every call."""

    kind: Any
    owner, remedy = "operator", "tune"
    """What the messages call the thing that takes the arrays, and the way to get another."""

    def __init__(self, device: DeviceInfo, dtype: np.dtype[Any]) -> None:
        self.device = device
        self.dtype: Any = dtype
        self.index = int(device.name.partition(":")[2] or -1)

    @abstractmethod
    def locate(self, array: Any, name: str, shape: Shape, written: bool = False) -> Any:
        """Checks an argument. Returns its address or buffer, or None if it must go through `dense`."""

    @abstractmethod
    def dense(self, array: Any) -> Any:
        """A contiguous copy."""

    @abstractmethod
    def empty(self, like: Any, shape: Shape) -> tuple[Any, Any]:
        """A new array, and its address or buffer."""

    @abstractmethod
    def span(self, array: Any) -> tuple[int, Shape]:
        """An array's first address, and its strides in bytes."""

    def stream(self, source: Any, target: Any) -> Stream:
        """Where the caller expects the work to be queued."""
        return None

    def assign(self, target: Any, source: Any) -> None:
        target[...] = source

    def facts(self, arrays: Sequence[Any]) -> object:
        """All that `locate` and `stream` go by: arrays with equal facts need no second check."""
        return None

    def handles(self, arrays: Sequence[Any], outputs: Sequence[int]) -> Sequence[Any]:
        """The addresses of arrays that need no check, or the arrays themselves if C can read those."""
        return arrays

    def survey(self, arrays: Sequence[Any], turned: bool, written: bool) -> Array | None:
        """The address, rows and columns of many matrices, of which the first has passed `locate`.

        None unless all would, and are contiguous: by rows, or if `turned` by columns.
        """
        return None

    def address(self, handle: Any) -> int:
        """Where what `locate` returned starts, in a space in which no two allocations meet."""
        return int(handle)

    def overlap(self, a: Any, b: Any) -> bool:
        """Whether two arrays share an element. Interleaved ones, such as two columns, do not."""

        def outline(array: Any) -> Any:
            """A view for the arithmetic of addresses alone: its memory is never read."""
            start, strides = self.span(array)
            layout = {
                "shape": tuple(array.shape),
                "strides": strides,
                "typestr": f"|V{array.dtype.itemsize}",
            }
            return np.asarray(
                SimpleNamespace(__array_interface__={"data": (start, True), "version": 3, **layout})
            )

        return bool(np.shares_memory(outline(a), outline(b)))

    def refuse(self, array: Any, name: str, shape: Shape) -> InputError:
        if array.dtype != self.dtype:
            return InputError(
                f"{name} is {array.dtype}, and the {self.owner} is {self.dtype}; "
                f"convert it, or {self.remedy} with the dtype you need"
            )
        return InputError(f"{name} has shape {tuple(array.shape)}, and the {self.owner} needs {shape}")

    def refuse_broadcast(self, array: Any, name: str) -> None:
        if any(size > 1 and not step for size, step in zip(array.shape, self.span(array)[1], strict=True)):
            raise InputError(f"{name} repeats one element, as a broadcast array does; use a real array")

    def elsewhere(self, name: str, place: object) -> InputError:
        return InputError(
            f"{name} is on {place}, and the {self.owner} is on {self.device.name}; "
            f"move it, or {self.remedy} there"
        )


def alike(arrays: Sequence[Any], *attributes: str) -> bool:
    return len(set(map(attrgetter(*attributes), arrays))) == 1


def if_contiguous(outlines: list[tuple[int, ...]], turned: bool, unit: int) -> Array | None:
    """From each matrix's address, shape and strides, where one element's stride is `unit`."""
    table = np.array(outlines, np.int64)
    address, lines, length, pitch, step = table.T[[0, 2, 1, 4, 3]] if turned else table.T
    fit = ((step == unit) | (length == 1)) & ((pitch == length * unit) | (lines == 1)) & (address != 0)
    return table[:, :3] if (fit | (lines * length == 0)).all() else None
