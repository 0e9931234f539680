"""Decompression of a stream, which is refused as soon as it passes a limit."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable
from types import SimpleNamespace
from typing import IO, Any

from tilewright.core.errors import InputError
from tilewright.sparse.files.limits import MAX_BYTES_AT_ANY_EXPANSION, check_expansion
from tilewright.sparse.files.messages import expecting

MAX_XZ_MEMORY = 256 << 20
MAX_COMPRESSION_OVERHEAD = 4 << 20
_STEP = 1 << 16


class CountedFile:
    """A binary file that counts the bytes that are read from it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.count = file, 0
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable
        self.check_read: Callable[[int], None] = lambda size: None
        """Is given the size of each read before it is made, and may refuse it."""

    def read(self, size: int = -1) -> bytes:
        self.check_read(size)
        data = self._file.read(size)
        self.count += len(data)
        return data

    def rewind(self) -> None:
        self.count = self.seek(0)


class _Limited(io.RawIOBase):
    """What a decompressor gives, within the limit. `kind` names its format in errors."""

    def __init__(self, stream: Any, kind: str, file: CountedFile, allowance: int) -> None:
        self._stream, self._kind, self._file, self._allowance = stream, kind, file, allowance
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with expecting(self._kind):
            data = self._stream.read(min(len(buffer), 4 * _STEP))
        self.count += len(data)
        check_expansion(self.count, self._file.count, self._allowance)
        buffer[: len(data)] = data
        return len(data)


def unpacked(
    stream: Any, compression: str, file: CountedFile, allowance: int = MAX_BYTES_AT_ANY_EXPANSION
) -> IO[bytes]:
    """Undoes ".gz", ".bz2", ".xz" or "". `stream` reads `file` itself, or a member of it."""
    if not compression:
        return io.BufferedReader(_Limited(stream, "an archive", file, allowance))

    packed = 0

    def read_packed(size: int) -> bytes:
        nonlocal packed
        data: bytes = stream.read(size)
        if (packed := packed + len(data)) > MAX_COMPRESSION_OVERHEAD + 2 * result.count:
            raise InputError(
                f"more than {MAX_COMPRESSION_OVERHEAD >> 20} MiB of it unpack to nothing; compress it again"
            )
        return data

    decompressor = _DECOMPRESSORS[compression](SimpleNamespace(read=read_packed))
    result = _Limited(decompressor, f"a {compression} file", file, allowance)
    return io.BufferedReader(result)


class _XzReader:
    """Like `lzma.open`, which cannot limit the memory that a stream asks for."""

    def __init__(self, packed: IO[bytes]) -> None:
        self._packed = packed
        self._decompressor = lzma.LZMADecompressor(lzma.FORMAT_XZ, MAX_XZ_MEMORY)

    def read(self, size: int) -> bytes:
        while True:
            data = b""
            if self._decompressor.eof:
                # Zeros and further streams may follow.
                data = self._decompressor.unused_data
                while not (data := data.lstrip(b"\0")):
                    if not (data := self._packed.read(_STEP)):
                        return b""
                self._decompressor = lzma.LZMADecompressor(lzma.FORMAT_XZ, MAX_XZ_MEMORY)
            elif self._decompressor.needs_input and not (data := self._packed.read(_STEP)):
                raise EOFError
            try:
                if result := self._decompressor.decompress(data, size):
                    return result
            except lzma.LZMAError as error:
                if "Memory usage limit" not in str(error):
                    raise
                raise InputError(
                    f"its xz dictionary needs more than the limit of {MAX_XZ_MEMORY >> 20} MiB; "
                    "unpack it first"
                ) from error


_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": lambda packed: gzip.GzipFile(fileobj=packed, mode="rb"),
    ".bz2": bz2.open,
    ".xz": _XzReader,
}
