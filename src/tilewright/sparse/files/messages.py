"""Wording for errors, so that no message quotes a file's raw bytes."""

import lzma
import struct
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewright.core.errors import InputError
from tilewright.operators.saving import DAMAGE

_MAX_NAMES_LISTED = 20


def shown(line: str) -> str:
    """The start of a line of text, in quotes."""
    if "\ufffd" in line or not "".join(line.split()).isprintable():
        return "binary data, or text that is not UTF-8"
    return repr(line.strip()[:60])


def printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in name[:1000])


def listing(names: Sequence[str]) -> str:
    more = len(names) - _MAX_NAMES_LISTED
    return ", ".join(map(printable, names[:_MAX_NAMES_LISTED])) + (f" and {more:,} more" if more > 0 else "")


@contextmanager
def expecting(kind: str) -> Iterator[None]:
    """Replaces a library's error, which may quote raw bytes, with a plain one. `kind` is "a .zip file"."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (*DAMAGE, lzma.LZMAError, struct.error, tarfile.TarError) as error:
        raise InputError(
            f"it is damaged or truncated, or is not {kind} as its name says; "
            "fetch it again, or give it the ending of its format"
        ) from error
