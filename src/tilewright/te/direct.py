"""The short way to repeat a call on arrays like the last ones. `direct.c` does the work."""

import struct
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tilewright.runtime.builtin import builtin
from tilewright.runtime.device import Native, Stream
from tilewright.te.status import Status


class Last(threading.local):
    """Each thread has its own, because a CPU call points into that thread's temporaries."""

    facts: object = None
    program: object = None
    """Keeps alive what `call` points into."""

    @staticmethod
    def call(*arrays: Any) -> bool:
        return False


def checked_call(call: Callable[..., bool], status: Status, stream: Stream) -> Callable[..., bool]:
    """A direct call of kernels that have bounds checks."""

    def checked(*arrays: Any) -> bool:
        status.before_call()
        if ran := call(*arrays):
            status.after_call(stream)
        return ran

    return checked


def direct_call(
    native: Native, sizes: Sequence[int], arrays: Sequence[tuple[Any, bool, int]], alignment: int
) -> Callable[..., bool]:
    """`arrays` has each one's NumPy array or else None, whether it is written, and its bytes.

    `sizes` are all the 64-bit arguments before the arrays.
    """
    words = [alignment, len(native.steps), native.has_status]
    for array, written, nbytes in arrays:
        described = (0, 0) if array is None else (ord(array.dtype.char), array.ndim, *array.shape)
        words += described[0], written, nbytes, *described[1:]
    plan = struct.pack(f"{len(words)}n", *words)
    for function, leading in native.steps:
        packed = leading + struct.pack(f"{len(sizes)}q", *sizes)
        plan += struct.pack("Pn", function, len(packed) // struct.calcsize("n")) + packed
    return builtin(Path(__file__).with_suffix(".c"), plan)
