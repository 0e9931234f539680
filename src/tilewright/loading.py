"""`tilewright.load`, which finds a saved file's family."""

import os
from typing import Any

from tilewright.errors import FileError
from tilewright.operators import saving
from tilewright.sparse import operator as sparse
from tilewright.sparse.restoring import restore

_FAMILIES = {sparse.FAMILY: restore}


def load(
    path: str | os.PathLike[str], device: Any = None, *, threads: int | None = None
) -> sparse.SparseOperator:
    """The operator that `save` wrote, compiled and verified for this machine. Nothing is searched.

    It runs on the device it was tuned for, unless `device` or `threads` says otherwise.
    """
    saved = saving.read(path)
    if saved.family == saving.LIBRARY:
        raise FileError(f"{path} is an exported library, which holds code; if you trust it, use load_module")
    if saved.family not in _FAMILIES:
        raise FileError(
            f"{path} holds an operator of the unknown family {saved.family!r}; upgrade Tilewright"
        )
    return _FAMILIES[saved.family](saved, device, threads)
