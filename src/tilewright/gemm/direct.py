"""The short way from three NumPy matrices to a CPU kernel. `direct.c` does the work."""

import struct
import threading
from pathlib import Path

from tilewright.gemm.problem import Problem
from tilewright.operators.direct import bound_kernel
from tilewright.runtime.builtin import builtin
from tilewright.runtime.cpu import CpuProgram


class Direct(threading.local):
    """`product(a, b, c)` is true if it ran. Each thread's has that thread's scratch."""

    def __init__(self, program: CpuProgram, problem: Problem) -> None:
        forms = [
            struct.pack("4n", *shape, ord(operand.numpy.char), operand.by_row)
            for shape, operand in zip(problem.shapes, problem.operands, strict=True)
        ]
        self.product = builtin(Path(__file__).with_suffix(".c"), b"".join([*forms, bound_kernel(program)]))
