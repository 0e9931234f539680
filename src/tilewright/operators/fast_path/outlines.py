"""The outlines of arrays: their types, dtypes, devices, shapes, strides and alignment, as C sees them."""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.core.program import Array
from tilewright.operators.fast_path.native import builtin
from tilewright.runtime.arrays import Library
from tilewright.runtime.arrays.library import Reader
from tilewright.runtime.device import Device

# Its type, dtype, device, alignment and count of axes; two extents; two strides.
_MATRIX_WORDS = 9


class Outlines:
    """Describes arrays in C, many times faster than `Library.view`."""

    def __init__(self) -> None:
        self._readers: dict[type, Reader] = {}

    @cached_property
    def of(self) -> Callable[[tuple[Any, ...]], bytes | None]:
        """Gives words: the arguments' addresses, and then their outline, which ends with the stream."""
        return builtin("outline", (self._readers, None))

    def learn(self, library: Library, device: Device, kinds: set[type], is_complex: bool) -> bool:
        """Whether C can describe arrays of those types."""
        for kind in kinds - self._readers.keys():
            if not (reader := library.reader(kind, device, is_complex)):
                return False
            self._readers[kind] = reader
        return True

    def survey(self, library: Library, device: Device, matrices: Sequence[Any]) -> Array | None:
        """A row for each: address, shape and strides.

        None unless all have the first's type, dtype and device.
        """
        count = len(matrices)
        if not self.learn(library, device, {type(matrices[0])}, False) or not (
            words := self.of(tuple(matrices))
        ):
            return None
        addresses, outline = np.split(np.frombuffer(words, np.int64)[:-1], [count])
        if outline.size != count * _MATRIX_WORDS:
            return None
        rows = outline.reshape(count, _MATRIX_WORDS)
        alike = (rows[:, :3] == rows[0, :3]).all() and (rows[:, 4] == 2).all()
        return np.column_stack([addresses, rows[:, 5:]]) if alike else None

    def watch(self, library: Library, device: Device, arrays: Sequence[Any]) -> Callable[[], int | None]:
        """A function that gives the arrays' current stream, or None once they have moved or changed shape."""
        describe, arrays = self.of, tuple(arrays)
        first = describe(arrays) if self.learn(library, device, set(map(type, arrays)), False) else None
        if first is None:
            return lambda: None
        fixed, size, first_stream = first[:-8], len(first), _last_word(first)

        def stream() -> int | None:
            if (words := describe(arrays)) == first:
                return first_stream
            return _last_word(words) if words and len(words) == size and words.startswith(fixed) else None

        return stream


def _last_word(words: bytes) -> int:
    return int.from_bytes(words[-8:], sys.byteorder)
