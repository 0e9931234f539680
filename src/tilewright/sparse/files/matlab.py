"""MATLAB's .mat: SuiteSparse's struct `Problem`, or the file's only sparse matrix."""

import importlib
import os
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
import scipy.sparse as sp

from tilewright.core.errors import InputError
from tilewright.sparse.files.entries import Contents, assemble, check_header, checked_csr
from tilewright.sparse.files.matlab_hdf5 import hdf5_variables
from tilewright.sparse.files.matlab_variables import (
    HEADER_BYTES,
    Variable,
    version_4_variables,
    version_5_variables,
)
from tilewright.sparse.files.messages import listing, printable

# A header's last four bytes give the version and the byte order.
_BYTE_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}
_HDF5_MARKS = (b"\0\2IM", b"\2\0MI")
_SAVE_ALONE = "save('A.mat', 'A', '-v7')"


def read_matlab(file: IO[bytes]) -> Contents:
    header = file.read(HEADER_BYTES)
    if header[-4:] in _HDF5_MARKS:
        with _h5py().File(file.name, "r") as root:
            return _choose(hdf5_variables(root, file.seek(0, os.SEEK_END)))
    if header[-4:] in _BYTE_ORDERS:
        return _choose(version_5_variables(file, _BYTE_ORDERS[header[-4:]]))
    # Version 4 has no header, and starts with a small 32-bit number.
    if b"\0\0" in (header[:2], header[2:4]):
        return _choose(version_4_variables(file))
    raise InputError(
        "it is truncated, or is not a binary MAT-file (Octave saves text by default); "
        f"write one with {_SAVE_ALONE}"
    )


def _h5py() -> Any:
    try:
        return importlib.import_module("h5py")
    except ImportError:
        raise InputError(
            f"it is a version 7.3 MAT-file, which is HDF5; "
            f"run pip install h5py, or write it with {_SAVE_ALONE}"
        ) from None


def _choose(variables: Iterable[Variable]) -> Contents:
    found = list(variables)
    problem = next((each for each in found if each.name == "Problem"), None)
    fields = problem.fields() if problem and problem.fields else []
    sparse_fields = {field.name: field.load for field in fields if field.load}
    if "A" in sparse_fields:
        matrix = _as_numbers(sparse_fields["A"]())
        if "Zeros" in sparse_fields:
            matrix = _with_zeros(matrix, _as_numbers(sparse_fields["Zeros"]()))
        others = [f"Problem.{field.name}" for field in fields if field.name not in ("A", "Zeros")]
        return Contents(matrix, others + [each.name for each in found if each is not problem])
    matrices = [(each.name, each.load) for each in found if each.load]
    if not matrices:
        raise InputError(
            "it holds no sparse matrix, as a variable or as Problem.A; "
            f"make one with A = sparse(...), then {_SAVE_ALONE}"
        )
    name, load = matrices[0]
    if len(matrices) > 1:
        raise InputError(
            f"it holds {len(matrices)} sparse matrices ({listing([name for name, _ in matrices])}); "
            f"save one alone, or pick it with scipy.io.loadmat(path)['{printable(name)}']"
        )
    return Contents(_as_numbers(load()), [each.name for each in found if not each.load])


def _as_numbers(matrix: Any) -> "sp.csr_array[Any]":
    """MATLAB may store doubles as narrow integers. Logical values become 1.0, as a pattern's do."""
    narrow = matrix.dtype.kind in "biu" and matrix.dtype.itemsize < 8
    # Not matrix.astype, which would follow the indices before they are checked.
    matrix.data = matrix.data.astype(np.float64 if narrow else matrix.dtype.newbyteorder("="), copy=False)
    return checked_csr(matrix)


def _with_zeros(matrix: "sp.csr_array[Any]", zeros: "sp.csr_array[Any]") -> "sp.csr_array[Any]":
    """MATLAB drops explicit zeros, so SuiteSparse lists their places in a second matrix."""
    if zeros.shape != matrix.shape:
        raise InputError(
            f"Problem.Zeros has shape {zeros.shape} and Problem.A has {matrix.shape}; correct or remove Zeros"
        )
    shape = matrix.shape[0], matrix.shape[1]
    check_header(shape, matrix.nnz + zeros.nnz)
    row, column = (np.r_[pair] for pair in zip(matrix.tocoo().coords, zeros.tocoo().coords, strict=True))
    return assemble(row, column, np.r_[matrix.data, np.zeros(zeros.nnz, matrix.dtype)], shape, "general")
