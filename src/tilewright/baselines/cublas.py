"""cuBLAS's GEMM, with float32 or int32 sums and, for float32 inputs, no TF32."""

import ctypes
from collections.abc import Iterable
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from tilewright.baselines.gemm_pieces import Piece
from tilewright.core.errors import DeviceError
from tilewright.gemm.problem import Problem
from tilewright.runtime.cuda import CudaDevice

# From cublas_api.h and library_types.h.
_TYPES = {"fp32": 0, "fp16": 2, "bf16": 14, "int8": 3, "int32": 10}
_COMPUTE_32F, _COMPUTE_32I, _DEFAULT_ALGORITHM = 68, 72, -1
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
    """A program that is called as a tuned one is. It makes one call for each of the pieces."""

    def __init__(self, problem: Problem, pieces: Iterable[Piece], device: CudaDevice) -> None:
        self._problem, self._device = problem, device
        self._pieces = [piece for piece in pieces if all(piece.sizes[:2])]
        self._handle = c_void_p()
        self._workspace = device.allocate(_WORKSPACE_BYTES)
        with device.current():
            _call("Create_v2", byref(self._handle))
        device.release_with(self, lambda handle: _call("Destroy_v2", handle), self._handle)

    def __call__(self, stream: int, a: int, b: int, c: int, *unused: int) -> None:
        with self._device.current():
            _call("SetStream_v2", self._handle, c_void_p(stream))
            # Setting the stream forgets the workspace.
            _call(
                "SetWorkspace_v2", self._handle, c_void_p(self._workspace.handle), c_size_t(_WORKSPACE_BYTES)
            )
            for piece in self._pieces:
                self._multiply(piece, (a, b, c))

    def _multiply(self, piece: Piece, pointers: tuple[int, int, int]) -> None:
        problem, (m, n, k) = self._problem, piece.sizes
        left, right, result = (
            (c_void_p(pointer + start * operand.itemsize), _TYPES[operand.dtype], max(pitch, 1))
            for pointer, operand, start, pitch in zip(
                pointers, problem.operands, piece.starts, piece.pitches, strict=True
            )
        )
        # It writes C by columns.
        if problem.c.by_row:
            problem, left, right, m, n = problem.transposed, right, left, n, m
        number, compute = (c_int, _COMPUTE_32I) if problem.integer else (c_float, _COMPUTE_32F)
        shape, one, zero = (problem.a.by_row, problem.b.by_row, m, n, k), byref(number(1)), byref(number(0))
        _call("GemmEx", self._handle, *shape, one, *left, *right, zero, *result, compute, _DEFAULT_ALGORITHM)
