"""Reads a .npy file without trusting the sizes in its header."""

import io
import math
import tokenize
from typing import IO

import numpy as np

from tilewright.core.program import Array
from tilewright.runtime.host import require_memory

# NumPy's own limit is 10,000 characters, but it reads a header of any length before it applies that.
MAX_HEADER_BYTES = 1 << 14


def read_npy(stream: IO[bytes], nbytes: int) -> Array:
    """The array in a stream of `nbytes` bytes. Raises `ValueError` if the stream holds no such array."""
    head = io.BytesIO(stream.read(MAX_HEADER_BYTES))
    try:
        first_version = np.lib.format.read_magic(head) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(head)
    except (
        ValueError,
        TypeError,
        LookupError,
        SyntaxError,
        RecursionError,
        MemoryError,
        tokenize.TokenError,
    ):
        raise ValueError("it does not start with a header such as numpy.save writes") from None
    if dtype.hasobject or not dtype.itemsize:
        raise ValueError(f"its elements are of the type {dtype}, and must be numbers")
    if not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise ValueError("the shape in its header is not one that an array can have")
    if math.prod(shape) * dtype.itemsize > nbytes - head.tell():
        raise ValueError(f"it is cut short: {nbytes:,} bytes cannot hold an array of shape {shape}")
    require_memory(nbytes, f"an array of shape {shape}")
    stream.seek(0)
    return np.lib.format.read_array(stream, allow_pickle=False)
