"""The limits that keep a small file from costing gigabytes, which users may lift for their own files.

Both grow with the file. One bounds the bytes that it unpacks to: matrices compress 3 to 150 times, and a
run of one byte 1,000 times or more. The other bounds the matrix, whose empty rows take no room in a file.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tilewright.core.errors import InputError

MAX_EXPANSION = 250
MAX_BYTES_AT_ANY_EXPANSION = 128 << 20
# Lower, because parsing takes longer than copying or skipping.
MAX_TEXT_AT_ANY_EXPANSION = 32 << 20
MAX_SIZE_IN_ANY_FILE = 4_000_000
MAX_SIZE_PER_BYTE_OR_ENTRY = 48

_WAY_OUT = "if the file is your own, use tw.sparse.read(path, limits=False) or spmv --no-limits"
_file_bytes: ContextVar[float | None] = ContextVar("file_bytes")


@contextmanager
def limited_by(file_bytes: float | None) -> Iterator[None]:
    """Surrounds the reading of one file. A pipe's length is infinite, and None lifts the limits."""
    token = _file_bytes.set(file_bytes)
    try:
        yield
    finally:
        _file_bytes.reset(token)


def check_expansion(size: int, packed: int, allowance: int = MAX_BYTES_AT_ANY_EXPANSION) -> None:
    if _file_bytes.get() is not None and size > allowance + MAX_EXPANSION * packed:
        raise InputError(
            f"{packed:,} of its bytes unpack to {size:,}, and the limit is {MAX_EXPANSION} times as many "
            f"plus {allowance >> 20} MiB; {_WAY_OUT}"
        )


def check_size(rows: int, columns: int, entries: int, has_pointers: bool = False) -> None:
    """`entries` includes mirrored ones. A column costs a quarter of a row, unless its pointer is read."""
    if (file_bytes := _file_bytes.get()) is None:
        return
    limit = MAX_SIZE_IN_ANY_FILE + MAX_SIZE_PER_BYTE_OR_ENTRY * min(file_bytes, entries)
    if rows + entries + (columns if has_pointers else columns // 4) > limit:
        cause = "so few entries" if entries <= file_bytes else "so short a file, which may be truncated,"
        raise InputError(
            f"it has {rows:,} rows, {columns:,} columns and {entries:,} entries, and for {cause} "
            f"the limit on rows + entries + columns{'' if has_pointers else ' / 4'} is {limit:,}; {_WAY_OUT}"
        )
