"""The variables of a MAT-file of version 5 to 7, checked so that SciPy can be trusted with them.

`loadmat` follows a damaged type code or size into a segmentation fault. After a header of 128 bytes,
a file is a list of elements: a type code, a size and that many bytes. A variable is an array element,
perhaps inside a compressed one, and holds elements itself: flags, dimensions, a name, then its contents.
"""

import math
import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO

from tilewright.errors import InputError
from tilewright.runtime.host import require_memory

HEADER_BYTES = 128
# Type codes of elements.
_ARRAY, _COMPRESSED = 14, 15
_INTEGERS = {1: 1, 2: 1, 3: 2, 4: 2, 5: 4, 6: 4, 12: 8, 13: 8}  # With their sizes in bytes.
_PLAIN = {*_INTEGERS, 7, 9, 16, 17, 18}
# Classes of arrays. Those from 6 to 15 are dense numbers, and those past them are objects.
_CELL, _STRUCT, _TEXT, _SPARSE, _LAST_NUMERIC, _LAST_CLASS = 1, 2, 4, 5, 15, 18
_COMPLEX_FLAG = 0x800


@dataclass(frozen=True)
class Variable:
    name: str
    sparse: bool
    element: bytes


def candidates(stream: IO[bytes], order: str) -> Iterator[Variable]:
    """The sparse variables and the struct `Problem`, unpacked. `order` is the byte order, < or >."""
    end = stream.seek(0, os.SEEK_END)
    stream.seek(HEADER_BYTES)
    while tag := stream.read(8):
        _require(len(tag) == 8)
        code, size = struct.unpack(f"{order}II", tag)
        _require(code in (_ARRAY, _COMPRESSED) and size <= end - stream.tell())
        require_memory(2 * size, "reading one of its variables")
        element = _unpacked(stream.read(size), order) if code == _COMPRESSED else tag + stream.read(size)
        body = memoryview(element)[8:]
        head = list(islice(_elements(body, order), 3))
        kind = _flags(head, order) & 0xFF
        name = bytes(head[2][1]).decode("latin-1")
        if kind == _SPARSE or (kind == _STRUCT and name == "Problem"):
            _check_array(body, order)
            yield Variable(name, kind == _SPARSE, element)


def _require(condition: bool) -> None:
    if not condition:
        raise InputError("it is damaged or truncated (its parts do not fit together); fetch or save it again")


def _unpacked(packed: bytes, order: str) -> bytes:
    tag = zlib.decompressobj().decompress(packed, 8)
    _require(len(tag) == 8)
    code, size = struct.unpack(f"{order}II", tag)
    _require(code == _ARRAY)
    require_memory(3 * size, "unpacking one of its variables")
    unpacker = zlib.decompressobj()
    # Room for the tag and padding, so that the stream reaches its checksum.
    element = unpacker.decompress(packed, size + 16)
    _require(unpacker.eof and not unpacker.unused_data)
    return element


def _elements(body: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    while body:
        _require(len(body) >= 8)
        code, size = struct.unpack_from(f"{order}II", body)
        if code >> 16:
            # Up to four bytes fit in the tag itself.
            _require(code >> 16 <= 4 and code & 0xFFFF != _ARRAY)
            yield code & 0xFFFF, body[4 : 4 + (code >> 16)]
            body = body[8:]
        else:
            _require(size <= len(body) - 8)
            yield code, body[8 : 8 + size]
            body = body[8 + size + -size % 8 :]


def _flags(parts: list[tuple[int, memoryview]], order: str) -> int:
    _require(len(parts) >= 3 and len(parts[0][1]) == 8)
    flags: int = struct.unpack_from(f"{order}I", parts[0][1])[0]
    _require(_CELL <= flags & 0xFF <= _LAST_CLASS)
    return flags


def _integers(data: memoryview, order: str) -> tuple[int, ...]:
    _require(4 <= len(data) <= 128)
    return struct.unpack_from(f"{order}{len(data) // 4}I", data)


def _check_array(body: memoryview, order: str) -> None:
    """An array must have just the parts that SciPy will look for, each of a type that it knows."""
    parts = list(_elements(body, order))
    flags = _flags(parts, order)
    kind, contents = flags & 0xFF, parts[3:]
    if not (kind in (_CELL, _STRUCT) or _TEXT <= kind <= _LAST_NUMERIC):
        raise InputError("its struct Problem holds a MATLAB object; save the matrix alone in a new file")
    dimensions = _integers(parts[1][1], order)
    _require(len(dimensions) >= 2)
    count = math.prod(dimensions)
    if kind == _STRUCT:
        _require(len(contents) >= 2)
        fields = len(contents[1][1]) // max(_integers(contents[0][1], order)[0], 1)
        _require(fields > 0 or count <= len(body))
        count, contents = count * fields, contents[2:]
    if kind in (_CELL, _STRUCT):
        _require(len(contents) == count and all(code == _ARRAY for code, _ in contents))
        for _, child in contents:
            if child:
                _check_array(child, order)
        return
    indices = 2 if kind == _SPARSE else 0
    _require(len(contents) == indices + 1 + (kind != _TEXT and flags & _COMPLEX_FLAG != 0))
    _require(all(code in (_INTEGERS if i < indices else _PLAIN) for i, (code, _) in enumerate(contents)))
    if kind == _SPARSE:
        # SciPy would drop the columns past a damaged count.
        _require(len(contents[1][1]) // _INTEGERS[contents[1][0]] == dimensions[1] + 1)
    else:
        _require(count <= len(body))
