"""`tilewright.load`, which finds a saved file's family."""

import os
from importlib import import_module
from typing import Any

from tilewright.core.errors import FileError
from tilewright.operators import saving

# Each is a package with a module `restoring`.
_FAMILIES = ("sparse", "gemm")


def load(
    path: str | os.PathLike[str], device: Any = None, *, threads: int | None = None, limits: bool = True
) -> Any:
    """The operator that `save` wrote, compiled and verified for this machine. Nothing is searched.

    It runs on the device it was tuned for, unless `device` or `threads` says otherwise. A small file can
    describe a product that takes gigabytes or minutes to verify; `limits=False` loads such a one too.
    """
    saved = saving.read(path)
    if saved.family == saving.LIBRARY:
        raise FileError(f"{path} is an exported library, which holds code; if you trust it, use load_module")
    if saved.family not in _FAMILIES:
        raise FileError(
            f"{path} holds an operator of the unknown family {saved.family!r}; upgrade Tilewright"
        )
    return import_module(f"tilewright.{saved.family}.restoring").restore(saved, device, threads, limits)
