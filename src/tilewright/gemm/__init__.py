"""Dense matrix products, tuned for one shape."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewright.gemm.spaces import register, tile_shapes
    from tilewright.gemm.tuning import tune

__all__ = ["register", "tile_shapes", "tune"]
_HOMES = {"register": "spaces", "tile_shapes": "spaces", "tune": "tuning"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
