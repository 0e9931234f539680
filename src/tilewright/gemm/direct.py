"""The short way from NumPy arrays to a CPU kernel. `direct.c` does the work."""

import struct
import threading
from pathlib import Path

from tilewright.gemm.arguments import matrices
from tilewright.gemm.problem import Problem
from tilewright.operators.direct import bound_kernel
from tilewright.runtime.builtin import builtin
from tilewright.runtime.cpu import CpuProgram


class Direct(threading.local):
    """`product(a, b, c, first, second, m)` is true if it ran. Each thread's has that thread's scratch.

    A stack of matrices by columns must be given with its last two axes swapped.
    """

    def __init__(self, program: CpuProgram, problem: Problem, ranged: bool) -> None:
        forms = [
            _form(matrix.shape, operand.numpy.char, matrix.turned)
            if len(matrix.shape) == 2
            else _form(matrix.stored, operand.numpy.char)
            for matrix, operand in zip(
                matrices(problem, 0 if ranged else problem.m), problem.operands, strict=True
            )
        ]
        forms += [
            _form((problem.groups,), "il") if problem.grouped else _form((problem.n,), "fe"),
            _form((0,), "fe"),
        ]
        plan = b"".join([*forms, struct.pack("P", id(None)), bound_kernel(program)])
        self.product = builtin(Path(__file__).with_suffix(".c"), plan)


def _form(shape: tuple[int, ...], formats: str, turned: bool = False) -> bytes:
    return struct.pack("7n8s", len(shape), turned, *shape, *[0] * (5 - len(shape)), formats.encode())
