"""The files in a tar or zip archive. Nothing is written to the disk."""

import copy
import re
import tarfile
import zipfile
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

from tilewright.core.errors import InputError
from tilewright.core.integers import round_up
from tilewright.sparse.files.messages import expecting
from tilewright.sparse.files.unpacking import CountedFile, unpacked

MAX_MEMBERS = 50_000
MAX_NAME_LENGTH = 4096
MAX_TAR_HEADER = 1 << 20
MAX_ZIP_DIRECTORY = 8 << 20

_TAR = "a tar archive"
_PAX_RECORD = re.compile(rb"^\d{1,9} (path|size)=(.*)$", re.MULTILINE)
_EXTENDED_HEADERS = tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE
_GNU_FOLDER_LISTING = b"D"
_ZIP_ENCRYPTED = 1
_ZIP_LZMA_STEP = 4096


class Member(NamedTuple):
    name: str
    open: Callable[[], Any] | None
    """None for a link or a special file."""


def _check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"the archive has more than the limit of {limit:,} {what}; unpack the matrix first")


def tar_members(file: CountedFile, compression: str) -> list[Member]:
    """Walks the headers itself, because `tarfile.open` reads long names and pax headers of any size."""
    stream, offset, headers = unpacked(file, compression, file), 0, 0
    # A later member replaces one of the same name, as it does when the archive is unpacked.
    members: dict[str, Member] = {}
    extended: dict[bytes, bytes] = {}
    with expecting(_TAR):
        while (block := stream.read(tarfile.BLOCKSIZE)) != bytes(tarfile.BLOCKSIZE) and (block or not offset):
            _check_limit(headers := headers + 1, MAX_MEMBERS, "headers")
            info = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
            offset += tarfile.BLOCKSIZE
            if info.type in _EXTENDED_HEADERS:
                size = info.size
                extended |= _extended_header(stream, info)
            else:
                # Where POSIX has the start of a long name, GNU's incremental archives have times.
                is_gnu = block.startswith(tarfile.GNU_MAGIC, 257)
                short_name = block[:100].partition(b"\0")[0] if is_gnu else info.name.encode()
                name = extended.pop(b"path", short_name).decode(errors="replace")
                has_data = info.isreg() or info.type not in tarfile.SUPPORTED_TYPES
                size = int(extended.pop(b"size", info.size)) if has_data else 0
                _check_limit(len(name), MAX_NAME_LENGTH, "characters in a name")
                if info.isreg() and info.type != tarfile.GNUTYPE_SPARSE:
                    members[name] = Member(name, partial(_open_tar, file, compression, offset, size))
                elif info.type not in (tarfile.DIRTYPE, _GNU_FOLDER_LISTING):
                    members[name] = Member(name, None)
                _skip(stream, size)
            padded = round_up(size, tarfile.BLOCKSIZE)
            _skip(stream, padded - size)
            offset += padded
    # The checksum of a compressed stream is at its end.
    while compression and stream.read(1 << 20):
        pass
    return list(members.values())


def _extended_header(stream: IO[bytes], info: tarfile.TarInfo) -> dict[bytes, bytes]:
    """The next member's path and size, where they did not fit in its own header."""
    _check_limit(info.size, MAX_TAR_HEADER, "bytes in a long name or pax header")
    data = _Section(stream, info.size).read(info.size)
    if info.type == tarfile.GNUTYPE_LONGNAME:
        return {b"path": data.rstrip(b"\0")}
    return dict(_PAX_RECORD.findall(data)) if info.type == tarfile.XHDTYPE else {}


class _Section:
    """The next bytes of a stream, which must all be there."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        if size < 0:
            raise ValueError("a negative size")
        self._stream, self._left = stream, size

    def read(self, size: int) -> bytes:
        size = min(size, self._left)
        data = self._stream.read(size)
        if len(data) < size:
            raise EOFError
        self._left -= size
        return data


def _skip(stream: IO[bytes], size: int) -> None:
    section = _Section(stream, size)
    while section.read(1 << 20):
        pass


def _open_tar(file: CountedFile, compression: str, offset: int, size: int) -> Any:
    file.rewind()
    stream = unpacked(file, compression, file)
    _skip(stream, offset)
    return _Section(stream, size)


def open_zip(file: CountedFile) -> zipfile.ZipFile:
    # zipfile reads its whole list of members in one call.
    file.check_read = partial(_check_limit, limit=MAX_ZIP_DIRECTORY, what="bytes in its list of members")
    archive = zipfile.ZipFile(file)
    file.check_read = lambda size: None
    _check_limit(len(archive.infolist()), MAX_MEMBERS, "members")
    return archive


def zip_members(file: CountedFile) -> list[Member]:
    archive = open_zip(file)
    # Some Windows programs separate folders with backslashes.
    named = ((info.filename.replace("\\", "/"), info) for info in archive.infolist())
    return [
        Member(name, partial(_open_zip_member, file, archive, info))
        for name, info in named
        if not name.endswith("/")
    ]


def _open_zip_member(file: CountedFile, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Any:
    if info.flag_bits & _ZIP_ENCRYPTED:
        raise InputError("it is encrypted; unpack the archive first")
    if info.compress_type == zipfile.ZIP_BZIP2:
        # zipfile would unpack gigabytes in one step. Take the bytes as stored; bzip2 has its own checksum.
        stored: Any = copy.copy(info)
        stored.compress_type, stored.file_size, stored.CRC = zipfile.ZIP_STORED, info.compress_size, None
        return unpacked(archive.open(stored), ".bz2", file)
    try:
        member = archive.open(info)
    except NotImplementedError:
        raise InputError("its method of compression is unsupported; unpack the archive first") from None
    if info.compress_type == zipfile.ZIP_LZMA:
        # zipfile unpacks as many bytes as it is asked to give, and they may grow 7,000 times.
        return SimpleNamespace(read=lambda size: member.read(min(size, _ZIP_LZMA_STEP)))
    return member
