"""Compiling a kernel that reads files, such as a user's headers, so that no cached binary is stale.

Such a kernel's source does not say what will be compiled. Its fingerprint does: it is a digest of the
compiler's own account, which is the preprocessed text or, failing that, the compiled code. The fingerprint is
part of the binary's key, and a binary is kept only if the files still give that fingerprint once it is built.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from tilewright.core.errors import CompileError, InputError
from tilewright.core.program import Kernel

REFUSED = "refused"
"""The fingerprint of a kernel that the compiler does not get through, as when a header is missing."""
# Holds a script whole, and a program's build ID.
_IDENTIFYING_BYTES = 1 << 20


class SourceChanged(InputError):
    """A file that a kernel reads is no longer as it was when tuning began."""

    @classmethod
    def of(cls, entry: str) -> "SourceChanged":
        return cls(
            f"a header or another file that {entry} is compiled from has changed since its tuning began; "
            "tune it again"
        )


def of_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def of_file(path: str | Path) -> str | None:
    """None if it cannot be read."""
    try:
        return of_bytes(Path(path).read_bytes())
    except OSError:
        return None


def stamps(paths: Iterable[str]) -> list[list[str | int]]:
    """Each file's path, size and time, as JSON. They change when the file is written or replaced."""
    found: list[list[str | int]] = []
    for path in paths:
        with suppress(OSError):
            facts = os.stat(path)
            found.append([path, facts.st_size, facts.st_mtime_ns])
    return found


def of_program(path: str) -> str:
    """Tells one build of a compiler from another, and is the same wherever that build is installed."""
    facts = Path(path).stat()
    return _of_program(path, facts.st_size, facts.st_mtime_ns, facts.st_ino)


@lru_cache(64)
def _of_program(path: str, size: int, *changes: int) -> str:
    try:
        with open(path, "rb") as file:
            return of_bytes(b"%d %b" % (size, file.read(_IDENTIFYING_BYTES)))
    except PermissionError:
        return f"{size} {changes}"


def build_unchanged(
    kernel: Kernel, build: Callable[[], bytes], fingerprint: Callable[[Kernel], str]
) -> bytes:
    """What `build` returns or raises, unless the kernel's files have changed, which would explain either."""

    def require_unchanged() -> None:
        if kernel.fingerprint and fingerprint(kernel) != kernel.fingerprint:
            raise SourceChanged.of(kernel.entry)

    try:
        binary = build()
    except CompileError:
        require_unchanged()
        raise
    require_unchanged()
    return binary
