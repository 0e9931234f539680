"""`tilewright.load` and `tilewright.load_module`."""

import os
from typing import Any

from tilewright.core.errors import FileError
from tilewright.operators import saving


def load(
    path: str | os.PathLike[str], device: Any = None, *, threads: int | None = None, limits: bool = True
) -> Any:
    """Opens what an operator's `save` wrote, and compiles and verifies it here. Nothing is searched.

    Args:
        path: The file. It holds no code, so it need not be trusted.
        device, threads: By default those that it was tuned for.
        limits: False also loads a small file whose product takes gigabytes or minutes to verify.

    Returns:
        The operator.

    Example:
        op = tw.load("A.twk", device="cpu")
    """
    saved = saving.read(path)
    if saved.family in saving.WITH_CODE:
        raise FileError(f"{path} is an exported library, which holds code; if you trust it, use load_module")
    return saved.restore(device, threads, limits)


def load_module(path: str | os.PathLike[str], device: Any = None, *, threads: int | None = None) -> Any:
    """Compiles a built schedule or a kernel of your own that was saved. Load only a file that you trust.

    Args:
        path: What `save` or `export_library` wrote. It holds code.
        device: One of the kind that it was built for.
        threads: For a schedule on the CPU, the most that its `parallel` loops use.

    Returns:
        The function.

    Example:
        f = tw.load_module("add.twk")
    """
    saved = saving.read(path)
    if saved.family not in saving.WITH_CODE:
        raise FileError(f"{path} is a saved operator, and not an exported library; use tilewright.load")
    return saved.restore(device, threads, False)
