"""The variables of a MAT-file of version 7.3, which is HDF5."""

import math
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from tilewright.core.errors import InputError
from tilewright.sparse.files.entries import check_header
from tilewright.sparse.files.limits import check_expansion
from tilewright.sparse.files.matlab_variables import Variable, check_count, joined_values
from tilewright.sparse.files.whole_numbers import as_indices


def hdf5_variables(group: Any, file_size: int) -> list[Variable]:
    """Those of the file or of a struct. MATLAB's own groups have names such as #refs#."""
    check_count(len(group))
    found = []
    for name in group:
        if name.startswith("#"):
            continue
        member = _member(group, name)
        if "MATLAB_sparse" in member.attrs:
            found.append(Variable(name, load=partial(_sparse_matrix, member, file_size)))
        elif hasattr(member, "keys"):
            found.append(Variable(name, fields=partial(hdf5_variables, member, file_size)))
        elif member.dtype.kind == "O":
            found.append(Variable(name))
    return found


def _member(group: Any, name: str) -> Any:
    """HDF5 can refer to any other file, which MATLAB never does."""
    if not hasattr(group.get(name, getlink=True), "path"):
        member = group[name]
        if hasattr(member, "keys") or not (member.external or member.is_virtual):
            return member
    raise InputError("it has a link to data elsewhere; save the matrix itself")


def _sparse_matrix(group: Any, file_size: int) -> Any:
    """CSC arrays: pointers `jc`, then rows `ir` and `data`, which a matrix of no entries lacks."""
    arrays = {name: _member(group, name) for name in ("jc", "ir", "data") if name in group}
    # A chunk is unpacked whole, and may be larger than its array. Narrow numbers are widened.
    sizes = (
        max(each.size, math.prod(each.chunks or ())) * max(each.dtype.itemsize, 8) for each in arrays.values()
    )
    check_expansion(sum(sizes), file_size)
    rows = as_indices(np.asarray(group.attrs["MATLAB_sparse"]).reshape(1), "sizes")
    shape = int(rows[0]), arrays["jc"].size - 1
    entries = int(as_indices(arrays["jc"][-1:], "column pointers").item())
    check_header(shape, entries, pointers=shape[1])
    row = as_indices(arrays["ir"][:entries] if entries else np.empty(0), "row indices")
    values: Any = arrays["data"][:entries] if entries else np.empty(0)
    if values.dtype.names:
        values = joined_values([values["real"], values["imag"]])
    return sp.csc_array((values, row, as_indices(arrays["jc"][:], "column pointers")), shape=shape)
