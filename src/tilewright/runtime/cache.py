"""The cache directory, and the compiled binaries in it."""

import hashlib
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tilewright.core.errors import StoreError
from tilewright.core.units import duration
from tilewright.runtime.files import cache_directory, replacing

_log = logging.getLogger(__name__)
_SEAL_BYTES = hashlib.sha256().digest_size

Entry = tuple[Sequence[object], bytes]
_used: ContextVar[list[Entry] | None] = ContextVar("used", default=None)
_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


def digest(*parts: object) -> str:
    """A short name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


@contextmanager
def explaining_failure() -> Iterator[None]:
    """Turns a failure of the file system under the cache directory into a `StoreError`."""
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"cannot use the cache directory {cache_directory()}: {error.strerror or error}; "
            "set TILEWRIGHT_CACHE_DIR to a writable folder with free space"
        ) from error


def _path(key: Sequence[object]) -> Path:
    return cache_directory() / "binaries" / f"{digest(*key)}.bin"


def recall(key: Sequence[object]) -> bytes | None:
    """What was kept under `key`, if it is sound.

    A file ends in the SHA-256 of what precedes it. Loaders ignore that tail, and a damaged
    binary is rebuilt instead of run.
    """
    with suppress(OSError):
        stored = _path(key).read_bytes()
        binary, seal = stored[:-_SEAL_BYTES], stored[-_SEAL_BYTES:]
        if hashlib.sha256(binary).digest() == seal:
            return binary
    return None


def keep(key: Sequence[object], binary: bytes) -> None:
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        return
    path = _path(key)
    with explaining_failure():
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(binary + hashlib.sha256(binary).digest())


def compiled(
    key: Sequence[object],
    build: Callable[[], bytes],
    is_current: Callable[[bytes], bool] = lambda _: True,
    name: str = "an entry",
) -> tuple[Path, bytes]:
    """The binary for `key` and the file that holds it, built unless a sound and current copy is there.

    `name` is for the log.
    """
    if (binary := recall(key)) is None or not is_current(binary):
        start = time.perf_counter()
        keep(key, binary := build())
        _log.debug("cache miss: built %s in %s", name, duration(time.perf_counter() - start))
    else:
        _log.debug("cache hit: %s", name)
    if (used := _used.get()) is not None:
        used.append((key, binary))
    return _path(key), binary


def keep_if_possible(key: Sequence[object], data: bytes) -> None:
    """For what is merely slow to work out again, so that a read-only cache still serves its binaries."""
    with suppress(StoreError):
        keep(key, data)


def remembered(key: Sequence[object], compute: Callable[[], Any]) -> Any:
    """The JSON value that `compute` gave under `key` in any process, or else gives now."""
    if (stored := recall(key)) is None:
        keep_if_possible(key, stored := json.dumps(compute()).encode())
    return json.loads(stored)


@contextmanager
def recording() -> Iterator[list[Entry]]:
    """What this thread compiles or finds compiled, for `keep` on another machine."""
    token = _used.set(used := list[Entry]())
    try:
        yield used
    finally:
        _used.reset(token)


def write_until(abandoned: threading.Event) -> None:
    """From when the event is set, nothing that this thread compiles is kept."""
    _abandoned.set(abandoned)


def binaries() -> list[Path]:
    return sorted((cache_directory() / "binaries").glob("*.bin"))


def clear_binaries() -> int:
    """Removes the compiled binaries and returns how many there were."""
    with explaining_failure():
        paths = binaries()
        for path in paths:
            path.unlink(missing_ok=True)
    return len(paths)
