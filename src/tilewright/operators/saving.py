"""The saved operator: a zip of .npy arrays and one JSON header. No pickle, no code."""

import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from tilewright.core.errors import DeviceMissingError, FileError
from tilewright.core.program import Array
from tilewright.runtime import registry
from tilewright.runtime.device import Device
from tilewright.runtime.files import reading, user_path, writing
from tilewright.runtime.host import require_memory
from tilewright.runtime.npy import read_npy

FORMAT_VERSION = 4
"""The newest of any family. Each writes the version in which its own contents last changed."""
RESTORERS: dict[str, str | Callable[..., Any]] = {
    "sparse": "tilewright.sparse.restoring",
    "gemm": "tilewright.gemm.restoring",
    "ragged": "tilewright.ragged.restoring",
    "preconditioner": "tilewright.linalg.restoring",
    "solver": "tilewright.linalg.restoring",
    "library": "tilewright.te.building",
    "kernel": "tilewright.custom.operator",
    "sizes": "tilewright.custom.sizes",
    "pipeline": "tilewright.compiling.pipeline",
}
"""For each family, `restore(saved, device, threads, limits)`, or the module that has it."""
WITH_CODE = "library", "kernel", "sizes", "pipeline"
"""The families whose files hold source code, which `load` refuses."""
MAX_MEMBERS = 64
MAX_HEADER_BYTES = 16 << 20
MAX_HEADER_VALUES = 1 << 20
# `write` does not compress. A file zipped again may unpack to this much, plus a multiple of its size.
MAX_UNPACKED_BYTES, MAX_EXPANSION = 4 << 20, 20

_HEADER = "operator.json"
_PIECE_BYTES = 1 << 20
# What zipfile, NumPy and json raise on bytes that are not what they should be.
DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    MemoryError,
    OSError,
    ArithmeticError,
    AttributeError,
    RuntimeError,
    TypeError,
    ValueError,
)


@dataclass(frozen=True)
class Saved:
    family: str
    facts: Mapping[str, Any]
    arrays: Mapping[str, Array]
    path: Path = Path()
    version: int = 1

    def parsing(self) -> AbstractContextManager[None]:
        """Blames the file for what goes wrong in making sense of its contents."""
        return _parsing(self.path)

    def restore(self, device: Any, threads: int | None, limits: bool) -> Any:
        if (restore := RESTORERS.get(self.family)) is None:
            raise FileError(
                f"{self.path} holds an operator of the unknown family {self.family!r}; upgrade Tilewright"
            )
        return (import_module(restore).restore if isinstance(restore, str) else restore)(
            self, device, threads, limits
        )

    def reduced(self, device: str | None = None, threads: int | None = None) -> tuple[Any, ...]:
        """As `__reduce__` gives it. A pickle has what a file would, so it opens in later releases too."""
        return unpickle, (self.family, self.version, self.facts, self.arrays, device, threads)

    def open_device(self, name: Any, threads: int | None) -> Device:
        """By default the device it was tuned for, with as many of its threads as there are here."""
        with self.parsing():
            own, own_threads = str(self.facts["device"]), int(self.facts["threads"] or 0)
            registry.parse_name(own)
        if name is None and threads is None:
            try:
                device = registry.open_device(own)
            except DeviceMissingError as error:
                raise DeviceMissingError(f"{error}; or load it with device='cpu'") from error
        else:
            device = registry.open_device(name, threads)
        if device.info.kind == "cpu" and threads is None and own_threads:
            return registry.open_device("cpu", max(1, min(own_threads, device.info.units)))
        return device


def device_facts(device: Device) -> dict[str, Any]:
    """What `Saved.open_device` goes by."""
    return {"device": device.info.name, "threads": device.info.threads}


def unpickle(
    family: str, version: int, facts: Any, arrays: Any, device: str | None, threads: int | None
) -> Any:
    """Users' pickles name this function, so it must keep its name, its module and its parameters."""
    return Saved(family, facts, arrays, Path("the pickle"), version).restore(device, threads, False)


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except DAMAGE as error:
        raise FileError(
            f"cannot load {path}: it is damaged, or is not a saved operator or library ({error!s:.300})"
        ) from error


def write(path: str | os.PathLike[str], saved: Saved) -> None:
    header = {"format": saved.version, "family": saved.family, "arrays": list(saved.arrays), **saved.facts}
    with writing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr(_HEADER, json.dumps(header, indent=1))
        for name, array in saved.arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read(path: str | os.PathLike[str]) -> Saved:
    path = user_path(path)
    with reading(path) as file, _parsing(path), _archive(file, path) as archive:
        header = _header(archive, path)
        version, family = header["format"], str(header["family"])
        if version > FORMAT_VERSION:
            raise FileError(
                f"{path} has format {version}, and this Tilewright reads up to {FORMAT_VERSION}; upgrade it"
            )
        members = {name: archive.getinfo(f"{name}.npy") for name in header["arrays"]}
        arrays = {name: read_npy(archive.open(member), member.file_size) for name, member in members.items()}
    return Saved(family, header, arrays, path, version)


def past_limit(path: Path, cause: str) -> FileError:
    return FileError(f"cannot load {path}: {cause}")


class _ShortReads:
    """A file that refuses one long read.

    zipfile reads a whole table of contents at once, and makes objects of ten times its size. Everything
    else is read in small pieces.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int = -1) -> bytes:
        if size > 4 * _PIECE_BYTES:
            raise ValueError(f"its table of contents is far too long for {MAX_MEMBERS} members")
        return self._file.read(_PIECE_BYTES if size < 0 else size)


def _archive(file: IO[bytes], path: Path) -> zipfile.ZipFile:
    """Within the limits, and with every checksum right, so that nothing damaged is ever parsed."""
    max_unpacked = MAX_UNPACKED_BYTES + MAX_EXPANSION * file.seek(0, os.SEEK_END)
    archive = zipfile.ZipFile(cast(IO[bytes], _ShortReads(file)))
    members = archive.infolist()
    if len(members) > MAX_MEMBERS:
        raise past_limit(path, f"it has {len(members):,} members, and the limit is {MAX_MEMBERS}")
    # zipfile unpacks the other methods with no bound, whatever size a member declares.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise past_limit(
            path, "it is compressed by a method other than deflate; use the file as it was saved"
        )
    if (unpacked := sum(member.file_size for member in members)) > max_unpacked:
        raise past_limit(
            path,
            f"it unpacks to {unpacked:,} bytes, and the limit for a file of its size is {max_unpacked:,}; "
            "use the file as it was saved, with no compression",
        )
    require_memory(unpacked, "unpacking it")
    if bad := archive.testzip():
        raise ValueError(f"{bad} fails its checksum")
    return archive


def _header(archive: zipfile.ZipFile, path: Path) -> Any:
    if archive.getinfo(_HEADER).file_size > MAX_HEADER_BYTES:
        raise past_limit(path, f"its {_HEADER} has more than {MAX_HEADER_BYTES:,} bytes")
    with archive.open(_HEADER) as member:
        text = b"".join(iter(lambda: member.read(_PIECE_BYTES), b""))
    # Every JSON value but the first follows one of these, and may take 30 times its bytes in memory.
    if sum(map(text.count, b",:[")) > MAX_HEADER_VALUES:
        raise past_limit(path, f"its {_HEADER} has more than {MAX_HEADER_VALUES:,} values")
    return json.loads(text)
