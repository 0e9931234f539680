"""New gather indices for a plan. `kernels/route.h` does the work, on the plan's device."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array, Buffer, Launch
from tilewright.ragged.array import RaggedArray
from tilewright.ragged.engines.engine import KERNELS, Macros
from tilewright.ragged.engines.tables import records
from tilewright.ragged.foreign import INDICES, device_name
from tilewright.ragged.indices import flattened
from tilewright.ragged.items import Items, unrolled
from tilewright.ragged.operands import Operands
from tilewright.ragged.problem import refusal, require_counts, require_in_range
from tilewright.ragged.streams import Place, follow
from tilewright.runtime.arrays import Library, is_array, is_of, library_of
from tilewright.runtime.device import Stream
from tilewright.runtime.sources import read_kernel

_THREADS = 128
# As in route.h.
_BAD, _SKIPPED, _LISTED, _SLOT_INDICES = -1, -2, -1, 3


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


def _queue_of(array: Any) -> Any:
    return array._memory.device.stream if isinstance(array, RaggedArray) else array.queue


def _follow_array(stream: Any, queue: Any, name: str) -> None:
    if queue.context != stream.context:
        raise InputError(f"{name} is of another OpenCL context than the plan")
    if queue != stream:
        follow(stream, queue)


class Router:
    def __init__(self, operands: Operands, place: Place, tables: Buffer, places: Array) -> None:
        problem, device = operands.problem, place.device
        self._place, self._counts, self._size = place, problem.counts, len(places)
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
        self._program = device.prepare(
            [Launch(kernel, args, -(-len(places) // _THREADS), _THREADS, 0, overlap)]
        )
        # Never dropped, since a graph may point to one.
        self._layouts: dict[bytes, Buffer] = {}
        self._libraries: dict[tuple[type, Any], Library] = {}

    def update(self, a_js: Any, x_js: Any, skip: int | None) -> None:
        if skip is not None and not (isinstance(skip, Integral) and -(1 << 63) <= skip < 1 << 63):
            raise InputError(f"skip must be a whole number, not {skip!r}")
        device, stream = self._place.device, self._place.stream()
        arguments: list[Any] = []
        # Copies of the caller's indices, which must outlive the queueing of the launch.
        kept: list[Any] = []
        staged, unused = [], self._slots.handle
        for side, given in zip(self._sides, (a_js, x_js), strict=True):
            if given is None:
                arguments += unused, unused, 0, 0
            elif self._is_on_gpu(given) and isinstance(given, RaggedArray):
                arguments += self._in_items(given, f"{side.name}_js", stream)
            elif self._is_on_gpu(given):
                arguments += unused, *self._in_place(given, f"{side.name}_js", stream, kept)
            else:
                staged.append((side.staging, self._checked(given, side, skip)))
                arguments += unused, side.staging.handle, 0, 8
        if staged:
            # The last update may not have read its own yet.
            device.synchronize()
        for staging, flat in staged:
            device.write(staging, flat)
        self._program(stream, *arguments, skip or 0, skip is not None)
        if device.info.kind == "opencl":
            for queue in {_queue_of(given) for given in (a_js, x_js) if self._is_on_gpu(given)} - {stream}:
                follow(queue, stream)

    def _is_on_gpu(self, given: Any) -> bool:
        """Whether it is memory that only a kernel can read at once."""
        if isinstance(given, RaggedArray):
            return given.device == self._place.device.info.name != "cpu"
        if self._place.device.info.kind == "opencl":
            return is_of(given, "pyopencl.array", "Array")
        return self._place.device.info.kind == "cuda" and is_array(given) and device_name(given) != "cpu"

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

    def _in_items(self, given: RaggedArray, name: str, stream: Stream) -> tuple[Any, Any, int, int]:
        """As `_in_place`, after a table of where each index is."""
        device, memory, items = self._place.device, given._memory, given._items
        if memory.dtype not in INDICES:
            raise InputError(f"{name} is {memory.dtype}; indices in device memory must be int32 or int64")
        require_counts(items.sizes, name, self._counts, "the plan")
        memory.require_unmoved()
        if device.info.kind == "opencl":
            _follow_array(stream, _queue_of(given), name)
        owners, numbers = unrolled(items.sizes)
        row, column = np.divmod(numbers, items.widths[owners])
        places = (
            memory.origin
            + items.starts[owners]
            + row * items.steps[owners, 0]
            + column * items.steps[owners, 1]
        )
        if (key := places.tobytes()) not in self._layouts:
            self._layouts[key] = device.upload(places)
        return self._layouts[key].handle, memory.buffer.handle, _LISTED, memory.dtype.itemsize

    def _in_place(self, given: Any, name: str, stream: Stream, kept: list[Any]) -> tuple[Any, int, int]:
        """Its handle, its first element there, and the bytes of an index."""
        device, key = self._place.device, (type(given), given.dtype)
        if (library := self._libraries.get(key)) is None:
            kinds = [kind for kind in INDICES if str(given.dtype).removeprefix("torch.") == kind.name]
            if not kinds:
                raise InputError(f"{name} is {given.dtype}; indices in device memory must be int32 or int64")
            library = library_of(given, device.info, kinds[0])
            assert library is not None
            library.owner, library.remedy = "plan", "plan"
            self._libraries[key] = library
        self._require_size(math.prod(given.shape), name)
        handle = library.locate(given, name, given.shape)
        if device.info.kind == "opencl":
            _follow_array(stream, given.queue, name)
            return given.base_data or handle, given.offset // given.dtype.itemsize, given.dtype.itemsize
        if handle is None:
            kept.append(library.dense(given))
            handle = library.span(kept[-1])[0]
        if library.stream(None, None) != stream:
            raise InputError(f"{name} is of another library than the plan's buffers, and on another stream")
        return handle, 0, given.dtype.itemsize

    def check(self) -> None:
        device = self._place.device
        slots = np.empty((self._size, _SLOT_INDICES + 2), np.int32)
        device.synchronize()
        device.read(self._slots, slots)
        current = slots[:, _SLOT_INDICES:]
        skipped = (current == _SKIPPED).any(1)
        for side, flat in zip(self._sides, current.T, strict=True):
            if (outside := np.flatnonzero((flat == _BAD) & ~skipped)).size:
                cause = f"the index in {side.name}_js is not among the {len(side.items)} items of {side.name}"
                raise refusal(self._counts, outside[0], cause)
            side.require_fit(flat, self._counts, skipped)
