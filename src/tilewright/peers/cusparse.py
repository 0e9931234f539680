"""cuSPARSE's SpMV at its best: preprocessed CSR with both algorithms, and sliced ELL."""

import ctypes
from collections.abc import Iterator
from ctypes import byref, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from tilewright.errors import DeviceError
from tilewright.runtime.cuda import CudaDevice
from tilewright.runtime.device import Buffer, Work
from tilewright.runtime.kernel import Array
from tilewright.sparse.matrix import MAX_SIZE, Matrix

# From cusparse.h and library_types.h.
_INDEX_32I, _BASE_ZERO, _NON_TRANSPOSE = 2, 0, 0
_CSR_ALG1, _CSR_ALG2, _SELL_ALG1 = 2, 3, 5
_VALUE_TYPES = {"f": 0, "d": 1}
_SLICE = 32
# Past this its extra bytes lose to CSR.
_MAX_PADDING = 3


@cache
def library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("cusparse").abs_path)
    except DynamicLibNotFoundError:
        return None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), f"cusparse{name}")(*arguments):
        raise DeviceError(f"cusparse{name} returned status {status}")


def products(matrix: Matrix, device: CudaDevice, x: Buffer, y: Buffer) -> Iterator[tuple[str, Work]]:
    """Each way that cuSPARSE has to compute y = A x, by name."""
    shape = [c_int64(size) for size in (matrix.rows, matrix.columns, matrix.nnz)]
    types = _INDEX_32I, _INDEX_32I, _BASE_ZERO, _VALUE_TYPES[matrix.dtype.char]
    csr = [device.upload(array) for array in (matrix.indptr, matrix.indices, matrix.values)]
    for name, algorithm in (("CSR algorithm 1", _CSR_ALG1), ("CSR algorithm 2", _CSR_ALG2)):
        arguments = *shape, *(c_void_p(buffer.handle) for buffer in csr), *types
        yield name, _Product(matrix, device, x, y, "CreateCsr", arguments, csr, algorithm)
    if arrays := _sliced_ell(matrix):
        sell = [device.upload(array) for array in arrays]
        sizes = c_int64(len(arrays[1])), c_int64(_SLICE)
        arguments = *shape, *sizes, *(c_void_p(buffer.handle) for buffer in sell), *types
        yield "sliced ELL", _Product(matrix, device, x, y, "CreateSlicedEll", arguments, sell, _SELL_ALG1)


class _Product:
    def __init__(
        self,
        matrix: Matrix,
        device: CudaDevice,
        x: Buffer,
        y: Buffer,
        create: str,
        arguments: tuple[Any, ...],
        buffers: list[Buffer],
        algorithm: int,
    ) -> None:
        value_type = _VALUE_TYPES[matrix.dtype.char]
        scalar = ctypes.c_float if matrix.dtype == np.float32 else ctypes.c_double
        self._device = device
        self._handle, a, source, target, size = c_void_p(), c_void_p(), c_void_p(), c_void_p(), c_size_t()
        with device.current():
            _call("Create", byref(self._handle))
            _call("SetStream", self._handle, c_void_p(device.stream))
            _call(create, byref(a), *arguments)
            _call("CreateDnVec", byref(source), c_int64(matrix.columns), c_void_p(x.handle), value_type)
            _call("CreateDnVec", byref(target), c_int64(matrix.rows), c_void_p(y.handle), value_type)
            one, zero = byref(scalar(1)), byref(scalar(0))
            job = self._handle, _NON_TRANSPOSE, one, a, source, zero, target, value_type, algorithm
            _call("SpMV_bufferSize", *job, byref(size))
            workspace = device.allocate(max(size.value, 1))
            self._job = *job, c_void_p(workspace.handle)
            if algorithm != _SELL_ALG1:
                _call("SpMV_preprocess", *self._job)
        self._buffers = [*buffers, x, y, workspace]
        owned = {"DestroySpMat": [a], "DestroyDnVec": [source, target], "Destroy": [self._handle]}
        for destroy, handles in owned.items():
            for handle in handles:
                device.release_with(self, getattr(library(), f"cusparse{destroy}"), handle)

    def __call__(self, stream: int) -> None:
        with self._device.current():
            _call("SetStream", self._handle, c_void_p(stream))
            _call("SpMV", *self._job)


def _sliced_ell(matrix: Matrix) -> tuple[Array, Array, Array] | None:
    """Slice offsets, columns (-1 for padding) and values, column by column within a slice."""
    lengths = np.diff(matrix.indptr)
    depths = np.pad(lengths, (0, -matrix.rows % _SLICE)).reshape(-1, _SLICE).max(axis=1)
    offsets = np.r_[0, np.cumsum(depths, dtype=np.int64) * _SLICE]
    if offsets[-1] > min(_MAX_PADDING * matrix.nnz, MAX_SIZE):
        return None
    rows = np.arange(matrix.rows)
    # Entry e of row r goes to the row's first slot plus (e - indptr[r]) slices' widths.
    shift = offsets[rows // _SLICE] + rows % _SLICE - matrix.indptr[:-1].astype(np.int64) * _SLICE
    slots = np.repeat(shift, lengths)
    slots += np.arange(0, matrix.nnz * _SLICE, _SLICE)
    columns, values = np.full(offsets[-1], -1, np.int32), np.zeros(offsets[-1], matrix.dtype)
    columns[slots], values[slots] = matrix.indices, matrix.values
    return offsets.astype(np.int32), columns, values
