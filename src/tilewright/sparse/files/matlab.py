"""MATLAB's .mat: SuiteSparse's struct `Problem`, or the file's only sparse matrix.

SciPy reads versions 4 to 7. Version 7.3 is HDF5, and needs h5py.
"""

import importlib
import io
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.sparse as sp

from tilewright.errors import InputError
from tilewright.runtime.kernel import Array
from tilewright.sparse.files.entries import assemble, check_header, checked_csr
from tilewright.sparse.files.matlab_variables import HEADER_BYTES, candidates

# A header's last four bytes give the version and the byte order.
_BYTE_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}
_HDF5_MARKS = (b"\0\2IM", b"\2\0MI")
_SAVE_ALONE = "save('A.mat', 'A', '-v7')"


def read_matlab(file: Path) -> "sp.csr_array[Any]":
    with open(file, "rb") as stream:
        header = stream.read(HEADER_BYTES)
        if header[-4:] in _HDF5_MARKS:
            matrix, zeros = _read_hdf5(file)
        elif header[-4:] in _BYTE_ORDERS:
            matrix, zeros = _read_version_5(stream, header)
        elif 0 in header[:4]:
            # Version 4 has no header, and starts with a small 32-bit number.
            matrix, zeros = _read_version_4(stream), None
        else:
            raise InputError(
                "it is truncated, or is not a binary MAT-file (Octave saves text by default); "
                f"write one with {_SAVE_ALONE}"
            )
    result = _as_numbers(matrix)
    return result if zeros is None else _with_zeros(result, _as_numbers(zeros))


def _only(sparse_names: Iterable[str]) -> str:
    names = list(sparse_names)
    if not names:
        raise InputError(
            "it holds no sparse matrix, as a variable or as Problem.A; "
            f"make one with A = sparse(...), then {_SAVE_ALONE}"
        )
    if len(names) > 1:
        listing = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
        raise InputError(
            f"it holds {len(names)} sparse matrices ({listing}); save one alone, "
            f"or pick it with scipy.io.loadmat(path)[{names[0]!r}]"
        )
    return names[0]


def _load(stream: Any) -> dict[str, Any]:
    # Imported late, because only this format needs it.
    from scipy.io.matlab import MatReadError, loadmat

    try:
        return dict(loadmat(stream, spmatrix=False, chars_as_strings=False))
    except (MatReadError, Warning) as error:
        raise ValueError(error) from error


def _read_version_4(stream: IO[bytes]) -> Any:
    # SciPy only warns of VAX numbers and of indices that overflow, and then misreads them.
    with warnings.catch_warnings(action="error"):
        found = _load(stream)
    return found[_only(name for name in found if sp.issparse(found[name]))]


def _read_version_5(stream: IO[bytes], header: bytes) -> tuple[Any, Any]:
    names, element = [], b""
    for variable in candidates(stream, _BYTE_ORDERS[header[-4:]]):
        if variable.sparse:
            names.append(variable.name)
            element = variable.element
            continue
        problem = _load(io.BytesIO(header + variable.element))["Problem"]
        fields = {name: problem[name].item() for name in problem.dtype.names or () if problem.size == 1}
        if sp.issparse(fields.get("A")):
            return fields["A"], fields["Zeros"] if sp.issparse(fields.get("Zeros")) else None
    name = _only(names)
    return _load(io.BytesIO(header + element))[name], None


def _read_hdf5(file: Path) -> tuple[Any, Any]:
    try:
        h5py = importlib.import_module("h5py")
    except ImportError:
        raise InputError(
            f"it is a version 7.3 MAT-file, which is HDF5; "
            f"run pip install h5py, or write it with {_SAVE_ALONE}"
        ) from None
    with h5py.File(file, "r") as root:

        def is_sparse(name: str) -> bool:
            return name in root and "MATLAB_sparse" in root[name].attrs

        if is_sparse("Problem/A"):
            zeros = _from_group(root["Problem/Zeros"]) if is_sparse("Problem/Zeros") else None
            return _from_group(root["Problem/A"]), zeros
        return _from_group(root[_only(filter(is_sparse, root))]), None


def _from_group(group: Any) -> Any:
    """CSC arrays: pointers `jc`, then rows `ir` and `data`, which a matrix of no entries lacks."""
    shape = int(np.asarray(group.attrs["MATLAB_sparse"]).item()), group["jc"].size - 1
    entries = int(group["jc"][-1])
    check_header(shape, entries, pointers=shape[1])
    row: Array = group["ir"][:entries] if entries else np.empty(0)
    values: Any = group["data"][:entries] if entries else np.empty(0)
    if values.dtype.names:
        parts, values = values, np.empty(len(values), np.complex128)
        values.real, values.imag = parts["real"], parts["imag"]
    return sp.csc_array((values, row.astype(np.int64), group["jc"][:].astype(np.int64)), shape=shape)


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
