"""`tilewright.ragged.RaggedArray`."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import astuple
from functools import cached_property
from typing import Any, overload

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.core.units import counted
from tilewright.ragged.foreign import FLOAT32, FLOAT64, FLOATS, INDICES, dtype_named, on_host
from tilewright.ragged.items import LINE_BYTES, Items, described, packed, pairs, require_within
from tilewright.ragged.memory import Memory, borrowed, chosen_device, uploaded
from tilewright.runtime import host
from tilewright.runtime.arrays import is_array

_ORDERS = {"c": False, "row": False, "f": True, "column": True}
# Items this close are fetched by one copy.
_GAP = 1 << 14


class NoSuchItem(InputError, IndexError):
    """An index is past the items of a ragged array."""


class RaggedArray:
    """Vectors and matrices of any sizes, copied into one flat buffer on a device.

    Args:
        arrays: Vectors and matrices of NumPy, PyTorch, CuPy or PyOpenCL, or nested lists.
        device: `cpu`, `cuda[:N]` or `opencl[:N]`. By default the queue's; else CUDA, or else the CPU.
        dtype: What to convert them to. By default theirs, or if they differ float32 or float64.
        order: `C` or `row`, `F` or `column`. By default each matrix keeps its own.
        queue: A caller's in-order `pyopencl.CommandQueue`.

    Example:
        X = tw.ragged.RaggedArray([np.zeros(3), np.zeros(5)], device="cpu")
        X[0] = [1, 2, 3]
        first, second = X.to_host()
    """

    _memory: Memory
    _items: Items

    def __init__(
        self,
        arrays: Iterable[Any],
        device: Any = None,
        *,
        dtype: Any = None,
        order: str | None = None,
        queue: Any = None,
    ) -> None:
        """Copies the arrays into a new buffer. `from_buffer` copies nothing."""
        target = chosen_device(device, queue)
        if is_array(arrays) and not isinstance(arrays, np.ndarray):
            arrays = on_host(arrays, "arrays")
        if not np.iterable(arrays):
            raise InputError(f"arrays must be a list of vectors and matrices, not a {type(arrays).__name__}")
        given = [on_host(array, f"item {i}") for i, array in enumerate(arrays)]
        kind = _common_dtype(given) if dtype is None else dtype_named(dtype)
        if order is None:
            by_column = np.array([a.ndim == 2 and abs(a.strides[0]) < abs(a.strides[1]) for a in given], bool)
            by_column &= np.array([a.shape[:1] != (1,) for a in given], bool)
        else:
            by_column = np.full(len(given), _by_column(order))
        items, length = packed(*pairs([array.shape for array in given], "shapes"), by_column, kind.itemsize)
        # The spare line lets a kernel's last vector pass the last item.
        nbytes = length * kind.itemsize + LINE_BYTES
        host.require_memory(nbytes, "this ragged array")
        flat = host.aligned_bytes(nbytes, np.zeros).view(kind)
        layouts = zip(given, items.starts.tolist(), (items.steps * kind.itemsize).tolist(), strict=True)
        for i, (array, start, steps) in enumerate(layouts):
            _assign(np.ndarray(array.shape, kind, flat, start * kind.itemsize, steps[: array.ndim]), array, i)
        self._memory, self._items = uploaded(target, flat, length), items

    @classmethod
    def from_buffer(
        cls,
        buffer: Any,
        starts: Any = None,
        shapes: Any = None,
        strides: Any = None,
        *,
        order: str = "C",
        queue: Any = None,
    ) -> "RaggedArray":
        """Items in an existing array, with no copy. They may overlap.

        Args:
            buffer: An array of NumPy, PyTorch, CuPy or PyOpenCL, or the `buffer` of another ragged array.
            starts: Where each item starts, in elements. By default they lie end to end.
            shapes: A length or (rows, columns) for each. With none, item i is `buffer[i]`.
            strides: In elements, one for each axis of each item. By default they are dense, in `order`.
            order: `C` or `row`, `F` or `column`.
            queue: For a PyOpenCL array; by default its own.

        Returns:
            A ragged array that shares the buffer's memory.

        Example:
            X = tw.ragged.RaggedArray.from_buffer(np.zeros(8), shapes=[3, 5])
        """
        by_column = _by_column(order)
        memory, start, shape, steps = borrowed(buffer, queue)
        if shapes is not None:
            if not _is_contiguous(shape, steps):
                raise InputError("with shapes, the buffer must be contiguous by rows; pass a flat array")
            items = described(starts, shapes, strides, by_column)
        elif starts is not None or strides is not None:
            raise InputError("starts and strides need shapes too")
        elif len(shape) not in (2, 3):
            raise InputError(f"a buffer of shape {shape} is no stack of vectors or matrices; pass shapes=")
        else:
            shapes, strides = (np.tile(np.array(part[1:]), (shape[0], 1)) for part in (shape, steps))
            items = described(start + np.arange(shape[0]) * steps[0] * all(shape), shapes, strides, False)
        require_within(items, memory.length)
        return cls._over(memory, items)

    @classmethod
    def _over(cls, memory: Memory, items: Items) -> "RaggedArray":
        array = object.__new__(cls)
        array._memory, array._items = memory, items
        return array

    @property
    def buffer(self) -> Any:
        """The memory that the items are in: the caller's array, or a flat one of the device's kind."""
        return self._memory.exported

    @property
    def device(self) -> str:
        """The name of the device that holds it, such as `cuda:0`."""
        return self._memory.device.info.name

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of every element."""
        return self._memory.dtype

    @cached_property
    def starts(self) -> list[int]:
        """Where each item starts in `buffer`, in elements."""
        return list(self._items.starts.tolist())

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each item."""
        return self._tuples(self._items.shapes)

    @cached_property
    def strides(self) -> list[tuple[int, ...]]:
        """The strides of each item, in elements."""
        return self._tuples(self._items.strides)

    def _tuples(self, table: Array) -> list[tuple[int, ...]]:
        return [
            tuple(row[:rank]) for row, rank in zip(table.tolist(), self._items.ranks.tolist(), strict=True)
        ]

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"<RaggedArray of {counted(len(self), f'{self.dtype} item')} on {self.device}>"

    def __reduce__(self) -> Any:
        """A pickle or a copy has the whole buffer. Views that are pickled together still share it."""
        return _unpickle, (self._memory, *astuple(self._items))

    def __copy__(self) -> "RaggedArray":
        return deepcopy(self)

    def __iter__(self) -> Iterator[Array]:
        return map(_read_only, self.to_host())

    @overload
    def __getitem__(self, key: int) -> Array: ...
    @overload
    def __getitem__(self, key: slice | Sequence[int]) -> "RaggedArray": ...
    def __getitem__(self, key: Any) -> Any:
        """A number gives a read-only copy of that item. A slice or a list gives a view of those items."""
        view = self._over(self._memory, self._items[self._chosen(key)])
        return _read_only(view.to_host()[0]) if _is_number(key) else view

    def __setitem__(self, key: Any, value: Any) -> None:
        """One item takes an array or a number; a slice or a list takes one of those for each item."""
        memory, chosen = self._memory, self._chosen(key).tolist()
        if not memory.writable:
            raise InputError("the buffer is read-only")
        values = [value] * len(chosen) if _is_number(key) or not np.iterable(value) else list(value)
        if len(values) != len(chosen):
            raise InputError(f"there are {len(values)} values for {len(chosen)} items")
        # All are checked before any is stored.
        news = [np.empty(self._items.shape(i), self.dtype) for i in chosen]
        for i, new, given in zip(chosen, news, values, strict=True):
            _assign(new, on_host(given, f"the value for item {i}"), i)
        # Other items may lie in the gaps.
        stretches, views = _fetched(memory, self._items[np.array(chosen, int)], LINE_BYTES)
        for view, new in zip(views, news, strict=True):
            view[...] = new
        for start, flat in stretches:
            memory.write(start, flat)

    def _chosen(self, key: Any) -> Array:
        try:
            if isinstance(key, slice):
                return np.arange(*key.indices(len(self)))
            chosen = np.array([operator.index(key)]) if _is_number(key) else on_host(key, "the index")
        except (TypeError, ValueError) as error:
            raise InputError(f"cannot take the items {key!r}: {error}") from error
        if chosen.ndim != 1 or isinstance(key, tuple) or (chosen.size and chosen.dtype.kind not in "iuO"):
            raise InputError(f"an index is a whole number, a slice or a list of whole numbers, not {key!r}")
        if (outside := chosen[(chosen < -len(self)) | (chosen >= len(self))]).size:
            raise NoSuchItem(f"there is no item {outside[0]} among {len(self)}")
        return chosen.astype(np.int64) % max(len(self), 1)

    def to_host(self) -> list[Array]:
        """A NumPy copy of each item, once the work that is queued on the device has ended."""
        return [view.copy("K") for view in _fetched(self._memory, self._items, _GAP)[1]]


def _fetched(memory: Memory, items: Items, gap: int) -> tuple[list[tuple[int, Array]], list[Array]]:
    """Copies of the stretches that hold the items, with their starts; and each item as a view of those."""
    starts, ends, homes = items.stretches(gap)
    flats, size = list(map(memory.read, starts.tolist(), ends.tolist())), memory.dtype.itemsize
    columns = homes, (items.starts - starts[homes]) * size, items.shapes, items.steps * size, items.ranks
    views = [
        np.ndarray(shape[:rank], memory.dtype, flats[home], offset, steps[:rank])
        for home, offset, shape, steps, rank in zip(*(each.tolist() for each in columns), strict=True)
    ]
    return list(zip(starts.tolist(), flats, strict=True)), views


def _unpickle(memory: Memory, starts: Array, shapes: Array, strides: Array, ranks: Array) -> RaggedArray:
    """Users' pickles name this function, so it must keep its name, its module and its parameters."""
    return RaggedArray._over(memory, Items(starts, shapes, strides, ranks))


def _is_number(key: Any) -> bool:
    return hasattr(key, "__index__") and not getattr(key, "ndim", 0)


def _is_contiguous(shape: tuple[int, ...], steps: tuple[int, ...]) -> bool:
    dense = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return not all(shape) or all(n == 1 or p == q for n, p, q in zip(shape, steps, dense, strict=True))


def _read_only(array: Array) -> Array:
    """A change to a copy would be lost."""
    array.flags.writeable = False
    return array


def _by_column(order: object) -> bool:
    if (by_column := _ORDERS.get(str(order).strip().lower())) is None:
        raise InputError(f"unknown order {order!r}; use C or row, or F or column")
    return by_column


def _common_dtype(arrays: Sequence[Array]) -> np.dtype[Any]:
    """An empty list has no type of its own."""
    kinds = {a.dtype for a in arrays if a.size} or {a.dtype for a in arrays} or {FLOAT32}
    floats = {dtype_named(kind.newbyteorder("=")) for kind in kinds if kind.kind not in "biu"}
    if not floats:
        return INDICES[kinds != {INDICES[0]}]
    return FLOAT64 if FLOAT64 in floats else FLOAT32 if len(kinds) > 1 else floats.pop()


def _assign(target: Array, value: Array, index: int) -> None:
    """A number fills it, and a vector stands for a single row or column."""
    if value.shape != target.shape and value.ndim:
        if min(value.ndim, target.ndim) != 1 or value.squeeze().shape != target.squeeze().shape:
            raise InputError(f"item {index} has shape {target.shape}, and its new value {value.shape}")
        value = value.reshape(target.shape)
    target[...] = value
    if value.dtype != target.dtype and target.dtype not in FLOATS.values() and (target != value).any():
        raise InputError(f"item {index} has numbers that {target.dtype} cannot hold")
