"""cuSPARSE at its best: SpMV on preprocessed CSR and on sliced ELL; SpMM and SDDMM on preprocessed CSR."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ctypes import byref, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from tilewright.core.errors import DeviceError
from tilewright.core.program import Array, Buffer
from tilewright.runtime.cuda import CudaDevice
from tilewright.runtime.device import Work
from tilewright.sparse.problem import MAX_SIZE, Matrix

# From cusparse.h and library_types.h.
_INDEX_32I, _BASE_ZERO, _NON_TRANSPOSE, _TRANSPOSE = 2, 0, 0, 1
_ORDER_COL, _ORDER_ROW = 1, 2
_MATRIX_TYPE_NOT_SUPPORTED, _NOT_SUPPORTED = 8, 10
_SPMV_CSR, _SPMV_SELL = {1: 2, 2: 3}, 5
_SPMM_CSR = {"row": {1: 4, 2: 6, 3: 12}, "column": {1: 4}}
_VALUE_TYPES = {"float32": 0, "float64": 1, "float16": 2, "complex64": 4, "complex128": 5, "bfloat16": 14}
_SLICE = 32
# Past this its extra bytes lose to CSR.
_MAX_PADDING = 3


class _UnsupportedError(DeviceError):
    pass


@cache
def library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("cusparse").abs_path)
    except DynamicLibNotFoundError:
        return None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), f"cusparse{name}")(*arguments):
        error = _UnsupportedError if status in (_MATRIX_TYPE_NOT_SUPPORTED, _NOT_SUPPORTED) else DeviceError
        raise error(f"cusparse{name} returned status {status}")


@dataclass(frozen=True)
class _Operand:
    """How to make a descriptor. Its arguments are 64-bit sizes, then pointers, then enumerators."""

    create: str
    destroy: str
    sizes: Sequence[int]
    buffers: Sequence[Buffer]
    enumerators: Sequence[int]


def products(matrix: Matrix, device: CudaDevice, x: Buffer, y: Buffer) -> Iterator[tuple[str, Work]]:
    """Each way that cuSPARSE has to compute y = A x, by name."""
    source, target = (
        _Operand("CreateDnVec", "DestroyDnVec", [size], [buffer], [_VALUE_TYPES[matrix.dtype.name]])
        for size, buffer in ((matrix.columns, x), (matrix.rows, y))
    )
    csr = _csr(matrix, device)
    ways = {f"CSR algorithm {number}": (csr, algorithm) for number, algorithm in _SPMV_CSR.items()}
    if arrays := _sliced_ell(matrix):
        ways["sliced ELL"] = _sparse(matrix, device, "SlicedEll", arrays, len(arrays[1]), _SLICE), _SPMV_SELL
    for name, (a, algorithm) in ways.items():
        with suppress(_UnsupportedError):
            yield name, _Product(device, "SpMV", algorithm, matrix.dtype, [a, source, target])


def block_products(
    matrix: Matrix, device: CudaDevice, x: Buffer, y: Buffer, k: int
) -> Iterator[tuple[str, Literal["row", "column"], Work]]:
    """Each way to compute Y = A X with k columns: its name, how it lays out both X and Y, and the work."""
    csr, value_type = _csr(matrix, device), _VALUE_TYPES[matrix.dtype.name]

    def dense(rows: int, buffer: Buffer, layout: str) -> _Operand:
        leading, order = (k, _ORDER_ROW) if layout == "row" else (rows, _ORDER_COL)
        return _Operand("CreateDnMat", "DestroyDnMat", [rows, k, leading], [buffer], [value_type, order])

    for layout in ("row", "column"):
        operands = [csr, dense(matrix.columns, x, layout), dense(matrix.rows, y, layout)]
        for number, algorithm in _SPMM_CSR[layout].items():
            with suppress(_UnsupportedError):
                product = _Product(device, "SpMM", algorithm, matrix.dtype, operands)
                yield f"CSR algorithm {number}, {layout}-major", layout, product


def sampled_products(
    matrix: Matrix, device: CudaDevice, u: Buffer, v: Buffer, k: int
) -> Iterator[tuple[str, Work, Buffer]]:
    """Each way to compute the SDDMM of two blocks by rows: its name, the work, and where the result goes."""
    value_type = _VALUE_TYPES[matrix.dtype.name]
    left = _Operand("CreateDnMat", "DestroyDnMat", [matrix.rows, k, k], [u], [value_type, _ORDER_ROW])
    ways = {
        "V transposed": ([matrix.columns, k, k], _ORDER_ROW, _TRANSPOSE),
        "V by columns": ([k, matrix.columns, k], _ORDER_COL, _NON_TRANSPOSE),
    }
    csr = _csr(matrix, device)
    for name, (sizes, order, operation) in ways.items():
        right = _Operand("CreateDnMat", "DestroyDnMat", sizes, [v], [value_type, order])
        with suppress(_UnsupportedError):
            yield (
                name,
                _Product(device, "SDDMM", 0, matrix.dtype, [left, right, csr], operation),
                csr.buffers[2],
            )


def _csr(matrix: Matrix, device: CudaDevice) -> _Operand:
    return _sparse(matrix, device, "Csr", (matrix.indptr, matrix.indices, matrix.values))


def _sparse(matrix: Matrix, device: CudaDevice, form: str, arrays: Sequence[Array], *sizes: int) -> _Operand:
    shape = matrix.rows, matrix.columns, matrix.nnz, *sizes
    types = _INDEX_32I, _INDEX_32I, _BASE_ZERO, _VALUE_TYPES[matrix.dtype.name]
    return _Operand(f"Create{form}", "DestroySpMat", shape, [device.upload(array) for array in arrays], types)


class _Product:
    """It has descriptors of its own, because preprocessing ties the matrix's to one workspace."""

    def __init__(
        self,
        device: CudaDevice,
        routine: Literal["SpMV", "SpMM", "SDDMM"],
        algorithm: int,
        dtype: np.dtype[Any],
        operands: Sequence[_Operand],
        of_second: int = _NON_TRANSPOSE,
    ) -> None:
        dtype = np.dtype(np.float32) if dtype.itemsize == 2 else dtype
        self._device, self._routine, self._operands = device, routine, operands
        one, zero = (np.array([value], dtype).ctypes.data_as(c_void_p) for value in (1, 0))
        operations = [_NON_TRANSPOSE] if routine == "SpMV" else [_NON_TRANSPOSE, of_second]
        size = c_size_t()
        with device.current():
            self._handle = self._create(_Operand("Create", "Destroy", [], [], []))
            _call("SetStream", self._handle, c_void_p(device.stream))
            a, x, y = map(self._create, operands)
            job = self._handle, *operations, one, a, x, zero, y, _VALUE_TYPES[dtype.name], algorithm
            _call(f"{routine}_bufferSize", *job, byref(size))
            self._workspace = device.allocate(max(size.value, 1))
            self._job = *job, c_void_p(self._workspace.handle)
            if any(each.create == "CreateCsr" for each in operands):
                # An algorithm with nothing to prepare may still be the fastest.
                with suppress(_UnsupportedError):
                    _call(f"{routine}_preprocess", *self._job)
        # Some combinations are refused only when they run.
        self(device.stream)

    def _create(self, operand: _Operand) -> c_void_p:
        made = c_void_p()
        pointers = (c_void_p(buffer.handle) for buffer in operand.buffers)
        _call(operand.create, byref(made), *map(c_int64, operand.sizes), *pointers, *operand.enumerators)
        self._device.release_with(self, getattr(library(), f"cusparse{operand.destroy}"), made)
        return made

    def __call__(self, stream: int) -> None:
        with self._device.current():
            _call("SetStream", self._handle, c_void_p(stream))
            _call(self._routine, *self._job)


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
