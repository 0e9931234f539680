"""cuBLAS's GEMM, with float32 sums and, for float32 inputs, no TF32."""

import ctypes
from ctypes import byref, c_float, c_size_t, c_void_p
from functools import cache
from typing import Any

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from tilewright.errors import DeviceError
from tilewright.gemm.problem import Problem
from tilewright.runtime.cuda import CudaDevice

# From cublas_api.h and library_types.h.
_TYPES = {"fp32": 0, "fp16": 2, "bf16": 14}
_COMPUTE_32F, _DEFAULT_ALGORITHM = 68, -1
# What its manual recommends for Hopper.
_WORKSPACE_BYTES = 32 << 20


@cache
def library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except DynamicLibNotFoundError:
        return None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), f"cublas{name}")(*arguments):
        raise DeviceError(f"cublas{name} returned status {status}")


class Gemm:
    """A program that takes A, B and C, as a tuned one does."""

    def __init__(self, problem: Problem, device: CudaDevice) -> None:
        self._problem, self._device = problem, device
        self._handle = c_void_p()
        self._workspace = device.allocate(_WORKSPACE_BYTES)
        with device.current():
            _call("Create_v2", byref(self._handle))
        device.release_with(self, lambda handle: _call("Destroy_v2", handle), self._handle)

    def __call__(self, stream: int, a: int, b: int, c: int) -> None:
        # It writes C by columns.
        problem, pointers = (
            (self._problem.transposed, (b, a, c)) if self._problem.c.by_row else (self._problem, (a, b, c))
        )
        left, right, result = (
            (c_void_p(pointer), _TYPES[operand.dtype], length)
            for pointer, operand, (_, length) in zip(
                pointers, problem.operands, problem.stored_shapes, strict=True
            )
        )
        shape = problem.a.by_row, problem.b.by_row, problem.m, problem.n, problem.k
        one, zero, how = byref(c_float(1)), byref(c_float(0)), (_COMPUTE_32F, _DEFAULT_ALGORITHM)
        with self._device.current():
            _call("SetStream_v2", self._handle, c_void_p(stream))
            # Setting the stream forgets the workspace.
            _call(
                "SetWorkspace_v2", self._handle, c_void_p(self._workspace.handle), c_size_t(_WORKSPACE_BYTES)
            )
            _call("GemmEx", self._handle, *shape, one, *left, *right, zero, *result, *how)
