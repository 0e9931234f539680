"""The files that a check looked at, so that it can tell later whether any has changed."""

import hashlib
import os
import stat
from collections.abc import Mapping

from tilewright.core.errors import FileError
from tilewright.variants.preprocessor.limits import MAX_FILE_BYTES, MAX_TOTAL_BYTES, TooLarge

_Stamp = tuple[int, ...]


def _stamp(path: str) -> _Stamp | None:
    """Metadata that changes with every write, even of the same bytes. None if there is no file to read."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if stat.S_ISDIR(status.st_mode) or os.path.samestat(status, os.stat(os.devnull)):
        return None
    if not stat.S_ISREG(status.st_mode):
        raise FileError(f"cannot read {path}: it is a pipe or a device, not a file")
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Snapshot:
    """Each path is read once, so that a whole check sees the same bytes."""

    def __init__(self) -> None:
        self.digests: dict[str, str | None] = {}
        """For each path, a digest of its real path and its bytes, or None if no file is there."""
        self._data: dict[str, bytes] = {}
        self._stamps: dict[str, _Stamp | None] = {}
        self._size = 0

    @property
    def looked_at(self) -> list[str]:
        """The paths that have a file, even one that could not be read."""
        return [path for path, stamp in self._stamps.items() if stamp]

    def has(self, path: str) -> bool:
        if path not in self.digests:
            stamp = self._stamps[path] = _stamp(path)
            self.digests[path] = None if stamp is None else self._load(path)
        return self.digests[path] is not None

    def read(self, path: str) -> bytes:
        if not self.has(path):
            raise FileError(f"cannot read {path}: there is no such file")
        return self._data[path]

    def _load(self, path: str) -> str:
        try:
            # Some files under /proc look regular, and never answer.
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
                data = file.read(MAX_FILE_BYTES + 1) or b""
        except OSError as error:
            raise FileError(f"cannot read {path}: {error.strerror}") from error
        if len(data) > MAX_FILE_BYTES:
            raise TooLarge(f"cannot read {path}: it is larger than {MAX_FILE_BYTES >> 20} MiB")
        self._size += len(data)
        if self._size > MAX_TOTAL_BYTES:
            raise TooLarge(f"it is larger than {MAX_TOTAL_BYTES >> 20} MiB with what it includes")
        self._data[path] = data
        return hashlib.sha256(os.fsencode(os.path.realpath(path)) + b"\0" + data).hexdigest()

    @property
    def is_current(self) -> bool:
        """Whether no file has been written, made or removed since it was looked at."""
        try:
            is_untouched = all(_stamp(path) == stamp for path, stamp in self._stamps.items())
        except FileError:
            return False
        # Two writes in one tick of the file system's clock leave the same stamp.
        return is_untouched and are_unchanged(self.digests)


def are_unchanged(digests: Mapping[str, str | None]) -> bool:
    """Whether the files are as they were for the snapshot that had these digests."""
    now = Snapshot()
    try:
        for path in digests:
            now.has(path)
    except FileError:
        return False
    return now.digests == digests
