"""Tilewright finds the fastest correct kernel for your problem on your hardware.

The names in `__all__` and what they return are public; every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tilewright.errors import (
    CompileError,
    DeviceError,
    DeviceMissingError,
    Error,
    FileError,
    InputError,
    StoreError,
    TuningError,
)

if TYPE_CHECKING:
    from tilewright import sparse
    from tilewright.loading import load

__version__ = "0.1.0"
__all__ = [
    "CompileError",
    "DeviceError",
    "DeviceMissingError",
    "Error",
    "FileError",
    "InputError",
    "StoreError",
    "TuningError",
    "load",
    "sparse",
]


def __getattr__(name: str) -> Any:
    # NumPy and SciPy are imported at first use, so that `import tilewright` and `--help` are instant.
    if name == "sparse":
        return import_module("tilewright.sparse")
    if name == "load":
        return import_module("tilewright.loading").load
    raise AttributeError(f"module 'tilewright' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
