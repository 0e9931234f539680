"""New gather indices for a plan. `kernels/route.h` does the work, on the plan's device."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.integers import ceil_div
from tilewright.core.program import Array, Buffer, Launch
from tilewright.operators.ordering import StreamOrder, Use
from tilewright.ragged.array import RaggedArray
from tilewright.ragged.engines.engine import KERNELS, Macros
from tilewright.ragged.engines.tables import records
from tilewright.ragged.foreign import INDICES, device_name
from tilewright.ragged.indices import flattened
from tilewright.ragged.items import Items, unrolled
from tilewright.ragged.memory import Memory
from tilewright.ragged.operands import Operands
from tilewright.ragged.problem import refusal, require_counts, require_in_range
from tilewright.runtime.arrays import is_array, is_of, library_of
from tilewright.runtime.device import Device
from tilewright.runtime.sources import read_kernel

_THREADS = 128
# As in route.h.
_BAD, SKIPPED, _LISTED, _SLOT_INDICES = -1, -2, -1, 3


@dataclass(frozen=True, eq=False)
class _Side:
    """A or X."""

    name: str
    items: Items
    outputs_under: Array
    shapes: Array
    """What each term needs."""
    staging: Buffer

    def table(self) -> Array:
        rows = np.where(self.outputs_under < 0, self.items.heights, -1)
        return records([self.items.starts], [rows, self.items.widths, *self.items.steps.T])

    def require_fit(self, flat: Array, counts: Array, skipped: Array) -> None:
        chosen = np.where(skipped, 0, flat)
        require_in_range(chosen, counts, self.name, len(self.items))
        unlike = (self.items.shapes[chosen] != self.shapes).any(1)
        if (bad := np.flatnonzero((unlike | (self.outputs_under[chosen] >= 0)) & ~skipped)).size:
            term, index = bad[0], flat[bad[0]]
            needed = tuple(self.shapes[term].tolist()[: 2 if self.name == "A" else 1])
            cause = (
                f"has shape {self.items.shape(index)}, and the plan was made for {needed}"
                if unlike[term]
                else f"overlaps output {self.outputs_under[index]}"
            )
            raise refusal(counts, term, f"{self.name}[{index}] {cause}")


class Router:
    def __init__(self, operands: Operands, device: Device, tables: Buffer, places: Array) -> None:
        problem = operands.problem
        self._uses = [Use(Memory._tilewright_library, operands.memories["Y"], False)]
        self._device, self._counts, self._size = device, problem.counts, len(places)
        self._sides = []
        for name, used in (("A", problem.a), ("X", problem.x)):
            items, memory = operands.items[name], operands.memories[name]
            under = operands.footprint.outputs_under(items, memory)
            self._sides.append(_Side(name, items, under, used.shapes, device.allocate(8 * len(places))))
        self._slots = device.upload(
            np.column_stack([places, problem.a.shapes, *operands.indices]).astype(np.int32)
        )
        info = device.info
        overlap = info.can_overlap
        macros: Macros = {"THREADS": _THREADS, "CAPABILITY": info.capability, "OVERLAP": int(overlap)}
        file = KERNELS / ("route.c" if info.kind == "cpu" else "route.cu")
        kernel = read_kernel(file, "route", "PPPPiii" + "PPqi" * 2 + "qi", macros)
        sizes = len(places), *(len(side.items) for side in self._sides)
        args: tuple[Any, ...] = self._slots, tables, *(side.table() for side in self._sides), *sizes
        blocks = ceil_div(len(places), _THREADS)
        self._program = device.prepare([Launch(kernel, args, blocks, _THREADS, overlap=overlap)])
        # Never dropped, since a graph may point to one.
        self._layouts: dict[bytes, Buffer] = {}

    def update(self, a_js: Any, x_js: Any, skip: int | None) -> None:
        if skip is not None and not (isinstance(skip, Integral) and -(1 << 63) <= skip < 1 << 63):
            raise InputError(f"skip must be a whole number, not {skip!r}")
        device, unused = self._device, self._slots.handle
        arguments: list[Any] = []
        staged, uses = [], list(self._uses)
        for side, given in zip(self._sides, (a_js, x_js), strict=True):
            if given is None:
                arguments += unused, unused, 0, 0
            elif self._is_on_gpu(given) and isinstance(given, RaggedArray):
                arguments += self._in_items(given, f"{side.name}_js", uses)
            elif self._is_on_gpu(given):
                arguments += unused, *self._in_place(given, f"{side.name}_js", uses)
            else:
                staged.append((side.staging, self._checked(given, side, skip)))
                arguments += unused, side.staging.handle, 0, 8
        if staged:
            # The last update may not have read its own yet.
            device.synchronize()
        for staging, flat in staged:
            device.write(staging, flat)
        order = StreamOrder(device, uses)
        streams = order.begin()
        self._program(streams[0], *arguments, skip or 0, skip is not None)
        order.end(streams)

    def _is_on_gpu(self, given: Any) -> bool:
        """Whether it is memory that only a kernel can read at once."""
        if isinstance(given, RaggedArray):
            return given.device == self._device.info.name != "cpu"
        if self._device.info.kind == "opencl":
            return is_of(given, "pyopencl.array", "Array")
        return self._device.info.kind == "cuda" and is_array(given) and device_name(given) != "cpu"

    def _checked(self, given: Any, side: _Side, skip: int | None) -> Array:
        indices, name = flattened(given, f"{side.name}_js"), f"{side.name}_js"
        if indices.grouped:
            require_counts(indices.counts, name, self._counts, "the plan")
        self._require_size(len(indices.flat), name)
        skipped = np.zeros(len(indices.flat), bool) if skip is None else indices.flat == skip
        side.require_fit(indices.flat, self._counts, skipped)
        return indices.flat

    def _require_size(self, size: int, name: str) -> None:
        if size != self._size:
            raise InputError(f"{name} has {size} indices, and the plan has {self._size} terms")

    def _in_items(self, given: RaggedArray, name: str, uses: list[Use]) -> tuple[Any, Any, int, int]:
        """As `_in_place`, after a table of where each index is."""
        device, memory, items = self._device, given._memory, given._items
        if memory.dtype not in INDICES:
            raise InputError(f"{name} is {memory.dtype}; indices in device memory must be int32 or int64")
        require_counts(items.sizes, name, self._counts, "the plan")
        memory.require_unmoved()
        uses.append(Use(Memory._tilewright_library, memory, False))
        owners, numbers = unrolled(items.sizes)
        row, column = np.divmod(numbers, items.widths[owners])
        down, across = items.steps[owners].T
        places = memory.origin + items.starts[owners] + row * down + column * across
        if (key := places.tobytes()) not in self._layouts:
            self._layouts[key] = device.upload(places)
        return self._layouts[key].handle, memory.buffer.handle, _LISTED, memory.dtype.itemsize

    def _in_place(self, given: Any, name: str, uses: list[Use]) -> tuple[Any, int, int]:
        """Its handle, its first element there, and the bytes of an index.

        It joins `uses`, or its copy does.
        """
        library, info = library_of(given), self._device.info
        assert library is not None
        view = library.view(given, name)
        if view.place not in (info.name, info.kind):
            raise InputError(f"{name} is on {view.place}, and the plan is on {info.name}; move it there")
        if view.dtype.name not in ("int32", "int64"):
            raise InputError(f"{name} is {view.dtype}; indices in device memory must be int32 or int64")
        self._require_size(math.prod(view.shape), name)
        if view.handle is None or not view.is_contiguous():
            dense = library.allocator(given, view.shape, view.dtype, False)(given)
            library.assign(dense, given)
            given, view = dense, library.view(dense, name)
        uses.append(Use(library, given, False))
        return view.handle, 0, view.dtype.itemsize

    def check(self) -> Array:
        """Returns the present indices of A and X, a row for each term."""
        device = self._device
        slots = np.empty((self._size, _SLOT_INDICES + 2), np.int32)
        device.synchronize()
        device.read(self._slots, slots)
        current = slots[:, _SLOT_INDICES:]
        skipped = (current == SKIPPED).any(1)
        for side, flat in zip(self._sides, current.T, strict=True):
            if (outside := np.flatnonzero((flat == _BAD) & ~skipped)).size:
                cause = f"the index in {side.name}_js is not among the {len(side.items)} items of {side.name}"
                raise refusal(self._counts, outside[0], cause)
            side.require_fit(flat, self._counts, skipped)
        return np.where(skipped[:, None] & (current < 0), SKIPPED, current)
