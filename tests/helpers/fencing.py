"""Arrays that a CPU kernel cannot overrun unseen."""

import ctypes
import mmap

import numpy as np

GUARD = 64


def fenced(matrix, at_end, by_row=True):
    """A flat copy that touches a page which cannot be read."""
    page, inner = mmap.PAGESIZE, -(-matrix.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    memory[:] = 0xFF  # A NaN in every type.
    for start in (0, page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    start = page + (inner - matrix.nbytes) * at_end
    copy = memory[start : start + matrix.nbytes].view(matrix.dtype)
    copy[:] = matrix.ravel("C" if by_row else "F")
    return copy


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))
