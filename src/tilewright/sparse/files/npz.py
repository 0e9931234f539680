"""What `scipy.sparse.save_npz` writes: a zip archive of NumPy arrays.

`load_npz` is not used, because it unpacks arrays of any size and reads the index 1.5 as 1.
"""

import os
import zipfile
from typing import IO, Any

import scipy.sparse as sp

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.runtime.host import require_memory
from tilewright.runtime.npy import read_npy
from tilewright.sparse.files.archives import open_zip
from tilewright.sparse.files.entries import Contents, checked_csr
from tilewright.sparse.files.limits import check_expansion
from tilewright.sparse.files.messages import shown
from tilewright.sparse.files.unpacking import CountedFile
from tilewright.sparse.files.whole_numbers import as_indices

_ARRAYS = "format", "shape", "data", "indices", "indptr", "offsets", "row", "col", "coords", "_is_array"


def read_npz(file: IO[bytes]) -> Contents:
    packed = file.seek(0, os.SEEK_END)
    archive = open_zip(CountedFile(file))
    members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
    if "format" not in members:
        raise InputError("it holds no sparse matrix; write one with scipy.sparse.save_npz")
    own = {name: members.pop(name) for name in _ARRAYS if name in members}
    size = sum(info.file_size for info in own.values())
    check_expansion(size, packed)
    require_memory(3 * size, "unpacking it")
    arrays = {name: _load(archive, info) for name, info in own.items()}
    # Narrow numbers are about to be widened.
    check_expansion(4 * sum(array.size for array in arrays.values()), packed)
    return Contents(checked_csr(_matrix(arrays)), list(members))


def _load(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Array:
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("NumPy does not compress in this way")
    with archive.open(info) as stream:
        array = read_npy(stream, info.file_size)
        # Reading to the end also checks the checksum.
        if stream.read(1):
            raise ValueError("bytes after the array")
    return array


def _matrix(arrays: dict[str, Array]) -> Any:
    def indices(name: str) -> Array:
        return as_indices(arrays[name], f"numbers in {name}")

    if arrays["shape"].shape != (2,):
        raise InputError(f"a matrix has 2 dimensions, and this has {arrays['shape'].size:,}; reshape it")
    shape, data = tuple(indices("shape").tolist()), arrays["data"]
    match str(arrays["format"].astype("U20").item()):
        case "csr" | "csc" | "bsr" as name:
            parts: Any = data, indices("indices"), indices("indptr")
        case "coo" as name:
            row, column = indices("coords") if "coords" in arrays else (indices("row"), indices("col"))
            parts = data, (row, column)
        case "dia" as name:
            parts = data, indices("offsets")
        case name:
            raise InputError(f"its format is {shown(name)}, and must be csr, csc, bsr, coo or dia")
    return getattr(sp, f"{name}_array")(parts, shape=shape)
