"""Sparse matrix-vector products, tuned for one matrix."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewright.sparse.files import read
    from tilewright.sparse.tuning import tune

__all__ = ["read", "tune"]
_HOMES = {"read": "files", "tune": "tuning"}


def __getattr__(name: str) -> Any:
    # The tuning worker imports this package too, and has no use for SciPy.
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
