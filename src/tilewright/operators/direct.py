"""The short way from two NumPy vectors to a CPU kernel. `direct.c` does the work."""

import struct
import threading
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.runtime.builtin import builtin
from tilewright.runtime.cpu import C_TYPES, CpuProgram, symbol_address


def bound_kernel(program: CpuProgram) -> bytes:
    """A program of one launch as the `bound_kernel_t` of `builtin.h`, over this thread's scratch."""
    [(kernel, _, leading)] = program.steps
    padded = struct.pack(f"{len(leading)}s0P", leading)
    return struct.pack("Pn", symbol_address(kernel), len(padded)) + padded


class Direct(threading.local):
    """`product(x, y, alpha, beta)` is true if it ran. Each thread's has that thread's scratch."""

    def __init__(self, program: CpuProgram, shape: tuple[int, int], dtype: np.dtype[Any]) -> None:
        plan = struct.pack("2n", *shape) + bound_kernel(program)
        self.product = builtin(Path(__file__).with_suffix(".c"), plan, f"-DREAL={C_TYPES[dtype.char]}")
