"""The variables of a MAT-file of version 4 to 7.

SciPy's `loadmat` is not used: it follows a damaged size into a segmentation fault, and builds every
variable of any size. Here only the one sparse matrix is unpacked.

After a header of 128 bytes, a file of version 5 to 7 is a list of elements: a type code, a size and that
many bytes. A variable is an array element, perhaps inside a compressed one, and holds elements itself:
flags, dimensions, a name, then its contents.
"""

import os
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import IO, Any

import numpy as np
import scipy.sparse as sp

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.runtime.host import require_memory
from tilewright.sparse.files.limits import check_expansion
from tilewright.sparse.files.whole_numbers import as_indices

MAX_VARIABLES = 50_000
HEADER_BYTES = 128
# Enough for an array's flags, dimensions and name, packed or not.
_HEAD_BYTES = 1024
# Type codes of elements.
_ARRAY, _COMPRESSED = 14, 15
_NUMBERS = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
# Classes of arrays, and flags.
_CELL, _STRUCT, _SPARSE = 1, 2, 5
_COMPLEX_FLAG, _LOGICAL_FLAG = 0x800, 0x200
_VERSION_4_NUMBERS = "f8", "f4", "i4", "i2", "u2", "u1"

_Element = tuple[int, memoryview]


@dataclass(frozen=True)
class Variable:
    """A sparse matrix, or a struct or cell array, which could hold one."""

    name: str
    load: Callable[[], Any] | None = None
    """Of a sparse matrix: gives a SciPy array whose indices are unchecked."""
    fields: Callable[[], list["Variable"]] | None = None
    """Of a struct."""


def check_count(variables: int) -> None:
    if variables > MAX_VARIABLES:
        raise InputError(
            f"it has more than the limit of {MAX_VARIABLES:,} variables or fields; save the matrix alone"
        )


def _require(condition: bool) -> None:
    if not condition:
        raise InputError("it is damaged or truncated (its parts do not fit together); fetch or save it again")


def version_4_variables(stream: IO[bytes]) -> Iterator[Variable]:
    """Each has five 32-bit numbers, a name and a dense array. A sparse one lists its entries as rows."""
    end, start, count = stream.seek(0, os.SEEK_END), 0, 0
    while stream.seek(start) < end:
        check_count(count := count + 1)
        header = stream.read(20)
        order = "<" if int.from_bytes(header[:4], "little") < 5000 else ">"
        code, rows, columns, imaginary, name_length = struct.unpack(f"{order}5I", header)
        if 2000 <= code < 5000:
            raise InputError("its numbers are in a format of the VAX or the Cray; save it again")
        _require(code < 2000 and code % 1000 < 60 and code % 10 <= 2 and 0 < name_length <= _HEAD_BYTES)
        name = stream.read(name_length).rstrip(b"\0").decode("latin-1")
        dtype, is_sparse = np.dtype(order + _VERSION_4_NUMBERS[code % 100 // 10]), code % 10 == 2
        start = stream.tell() + rows * columns * dtype.itemsize * (2 if imaginary and not is_sparse else 1)
        _require(start <= end)
        if is_sparse:
            yield Variable(name, partial(_version_4_matrix, stream, stream.tell(), dtype, rows, columns))


def _version_4_matrix(stream: IO[bytes], start: int, dtype: np.dtype[Any], rows: int, columns: int) -> Any:
    """The columns are the row, the column, the value and any imaginary part. The last row is the shape."""
    _require(rows > 0 and columns in (3, 4))
    require_memory(3 * rows * columns * dtype.itemsize, "reading its matrix")
    stream.seek(start)
    table = np.frombuffer(stream.read(rows * columns * dtype.itemsize), dtype).reshape(columns, rows)
    row, column = as_indices(table[:2], "indices").astype(np.int64, copy=False)
    values = joined_values([part[:-1].astype(np.float64) for part in table[2:]])
    return sp.coo_array((values, (row[:-1] - 1, column[:-1] - 1)), shape=(int(row[-1]), int(column[-1])))


def version_5_variables(stream: IO[bytes], order: str) -> Iterator[Variable]:
    """`order` is the byte order, < or >. Only the start of each variable is read."""
    end, start, count = stream.seek(0, os.SEEK_END), HEADER_BYTES, 0
    while stream.seek(start) < end:
        check_count(count := count + 1)
        code, size = struct.unpack(f"{order}II", stream.read(8))
        _require(code in (_ARRAY, _COMPRESSED) and start + 8 + size <= end)
        head = stream.read(min(size, 4 * _HEAD_BYTES))
        if code == _COMPRESSED:
            head = zlib.decompressobj().decompress(head, _HEAD_BYTES)[8:]
        body = partial(_body, stream, order, start + 8, size, code == _COMPRESSED)
        if variable := _variable(None, memoryview(head), body, order, size):
            yield variable
        start += 8 + size


def _body(stream: IO[bytes], order: str, start: int, size: int, compressed: bool) -> memoryview:
    require_memory(2 * size, "reading one of its variables")
    stream.seek(start)
    data = stream.read(size)
    if not compressed:
        return memoryview(data)
    code, unpacked_size = struct.unpack(f"{order}II", zlib.decompressobj().decompress(data, 8))
    _require(code == _ARRAY)
    check_expansion(unpacked_size, size)
    require_memory(3 * unpacked_size, "unpacking one of its variables")
    unpacker = zlib.decompressobj()
    # Room for the tag and padding, so that the stream reaches its checksum.
    element = unpacker.decompress(data, unpacked_size + 16)
    _require(unpacker.eof and not unpacker.unused_data)
    return memoryview(element)[8 : 8 + unpacked_size]


def _elements(body: memoryview, order: str) -> Iterator[_Element]:
    while body:
        code, size = struct.unpack_from(f"{order}II", body)
        if code >> 16:
            # Up to four bytes fit in the tag itself.
            _require(code >> 16 <= 4)
            yield code & 0xFFFF, body[4 : 4 + (code >> 16)]
            body = body[8:]
        else:
            _require(size <= len(body) - 8)
            yield code, body[8 : 8 + size]
            body = body[8 + size + -size % 8 :]


def _numbers(element: _Element, order: str) -> Array:
    return np.frombuffer(element[1], order + _NUMBERS[element[0]])


def _variable(
    name: str | None, head: memoryview, body: Callable[[], memoryview], order: str, packed: int
) -> Variable | None:
    """A field is given its `name`, and a variable has its own. `packed` is its size in the file."""
    parts = _elements(head, order)
    kind = int(_numbers(next(parts), order)[0]) & 0xFF if head else None
    if kind not in (_CELL, _STRUCT, _SPARSE):
        return None
    if name is None:
        _, (_, letters) = islice(parts, 2)
        name = bytes(letters).decode("latin-1")
    if kind == _SPARSE:
        return Variable(name, load=lambda: _sparse_matrix(body(), order, packed))
    return Variable(name, fields=(lambda: _fields(body(), order, packed)) if kind == _STRUCT else None)


def _fields(body: memoryview, order: str, packed: int) -> list[Variable]:
    """Those of a single struct. An array of structs has none."""
    parts = _elements(body, order)
    _, dimensions, _, length, (_, names) = islice(parts, 5)
    if np.any(_numbers(dimensions, order) != 1):
        return []
    step = int(_numbers(length, order)[0])
    _require(0 < step <= _HEAD_BYTES)
    check_count(len(names) // step)
    found = []
    for start, (code, field) in zip(range(0, len(names), step), parts, strict=True):
        _require(code == _ARRAY)
        name = bytes(names[start : start + step]).partition(b"\0")[0].decode("latin-1")
        found.append(_variable(name, field, field.toreadonly, order, packed))
    return [variable for variable in found if variable]


def _sparse_matrix(body: memoryview, order: str, packed: int) -> Any:
    """CSC arrays, which may have room for more entries than are in use."""
    head, dimensions, _, rows, pointers, *parts = islice(_elements(body, order), 8)
    flags, shape = int(_numbers(head, order)[0]), _numbers(dimensions, order)
    row, indptr = _numbers(rows, order), _numbers(pointers, order)
    # Narrow numbers are about to be widened.
    check_expansion(8 * (len(row) + len(indptr)), packed)
    _require(len(parts) == (2 if flags & _COMPLEX_FLAG else 1) and len(shape) == 2)
    indptr = as_indices(indptr, "column pointers")
    entries = int(indptr[-1])
    _require(0 <= entries <= len(row))
    if flags & _LOGICAL_FLAG and len(parts[0][1]) < 8 * entries:
        # MATLAB writes a byte for each logical value, though the element's type may say double.
        values = [np.frombuffer(parts[0][1], np.uint8, entries)]
    else:
        values = [_numbers(part, order)[:entries] for part in parts]
    arrays = joined_values(values), as_indices(row[:entries], "row indices").copy(), indptr.copy()
    return sp.csc_array(arrays, shape=tuple(as_indices(shape, "sizes").tolist()))


def joined_values(parts: list[Array]) -> Array:
    """From the real part and any imaginary part."""
    if len(parts) == 1:
        return parts[0].astype(parts[0].dtype.newbyteorder("="))
    values = np.empty(len(parts[0]), np.complex128)
    _require(len(parts[1]) == len(values))
    values.real, values.imag = parts
    return values
