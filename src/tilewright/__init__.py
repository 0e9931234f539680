"""Tilewright finds the fastest correct kernel for your problem on your hardware.

The names in `__all__` and what they return are public, and so is `nn`, which needs PyTorch. Every other
module is private.
"""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tilewright.core.errors import (
    CompileError,
    DeviceError,
    DeviceMissingError,
    Error,
    FileError,
    InputError,
    ScheduleError,
    StoreError,
    TuningError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from tilewright import gemm, linalg, ragged, sparse, te, variants
    from tilewright import nn as nn
    from tilewright.compiling.compiling import compile
    from tilewright.custom.python.kernel import PythonKernel
    from tilewright.custom.source import SourceKernel
    from tilewright.custom.tuning import tune
    from tilewright.operators.loading import load, load_module
    from tilewright.operators.sequence import sequence
    from tilewright.te.building import build
    from tilewright.te.lowering.lower import lower
    from tilewright.tuning.space import Space

__version__ = "0.1.0"
__all__ = [
    "CompileError",
    "DeviceError",
    "DeviceMissingError",
    "Error",
    "FileError",
    "InputError",
    "PythonKernel",
    "ScheduleError",
    "SourceKernel",
    "Space",
    "StoreError",
    "TuningError",
    "UnsupportedError",
    "build",
    "compile",
    "gemm",
    "linalg",
    "load",
    "load_module",
    "lower",
    "ragged",
    "sequence",
    "sparse",
    "te",
    "tune",
    "variants",
]
_HOMES = {
    "PythonKernel": "custom.python.kernel",
    "SourceKernel": "custom.source",
    "Space": "tuning.space",
    "tune": "custom.tuning",
    "load": "operators.loading",
    "build": "te.building",
    "compile": "compiling.compiling",
    "load_module": "operators.loading",
    "sequence": "operators.sequence",
    "lower": "te.lowering.lower",
}

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    # NumPy and SciPy are imported at first use, so that `import tilewright` and `--help` are instant.
    if name in ("gemm", "linalg", "nn", "ragged", "sparse", "te", "variants"):
        return import_module(f"tilewright.{name}")
    if name in _HOMES:
        return getattr(import_module(f"tilewright.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'tilewright' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
