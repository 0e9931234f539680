"""The saved operator: a zip of .npy arrays and one JSON header. No pickle, no code."""

import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.errors import DeviceMissingError, FileError
from tilewright.runtime import registry
from tilewright.runtime.device import Device
from tilewright.runtime.files import user_path, writing
from tilewright.runtime.host import require_memory
from tilewright.runtime.kernel import Array

FORMAT_VERSION = 3
"""The newest of any family. Each writes the version in which its own contents last changed."""
LIBRARY = "library"
"""The family of what `export_library` writes, which alone holds source code. `load` refuses it."""
_HEADER = "operator.json"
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

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Blames the file for what goes wrong in making sense of its contents."""
        try:
            yield
        except DAMAGE as error:
            raise _damaged(self.path, error) from error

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


def _damaged(path: Path, error: Exception) -> FileError:
    return FileError(f"cannot load {path}: it is damaged, or is not a saved operator or library ({error})")


def write(path: str | os.PathLike[str], saved: Saved) -> None:
    header = {"format": saved.version, "family": saved.family, "arrays": list(saved.arrays), **saved.facts}
    with writing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr(_HEADER, json.dumps(header, indent=1))
        for name, array in saved.arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read(path: str | os.PathLike[str]) -> Saved:
    path = user_path(path)
    try:
        file = path.open("rb")
    except OSError as error:
        raise FileError(f"cannot load {path}: {error.strerror}") from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            require_memory(sum(member.file_size for member in archive.infolist()), "unpacking it")
            # Every checksum first, so that NumPy never parses a damaged header.
            if bad := archive.testzip():
                raise ValueError(f"{bad} fails its checksum")
            header = json.loads(archive.read(_HEADER))
            version, family = header["format"], str(header["family"])
            if version <= FORMAT_VERSION:
                arrays = {
                    name: np.lib.format.read_array(archive.open(f"{name}.npy")) for name in header["arrays"]
                }
                return Saved(family, header, arrays, path, version)
    except DAMAGE as error:
        raise _damaged(path, error) from error
    raise FileError(
        f"{path} has format {version}, and this Tilewright reads up to {FORMAT_VERSION}; upgrade it"
    )
