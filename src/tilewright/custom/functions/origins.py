"""Tells a user's own modules, which may be edited at any time, from installed libraries."""

import sys
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path

# Libraries even where they are installed from a checkout.
_LIBRARIES = "tilewright", "cupy", "jax", "numba", "numpy", "scipy", "torch", "triton"


def is_library(module: str | None) -> bool:
    package = (module or "__main__").partition(".")[0]
    if package in _LIBRARIES or package in sys.builtin_module_names:
        return True
    if package == "__main__" or (location := _location(package)) is None:
        return False
    return _holds_libraries(location.parent)


def version_of(module: str) -> str:
    """Of an imported library."""
    return str(getattr(sys.modules.get(module.partition(".")[0]), "__version__", ""))


def _location(package: str) -> Path | None:
    """A package's folder, or a module's file."""
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    if spec.origin == "frozen":
        return Path(sysconfig.get_path("stdlib"), package)
    location = next(iter(spec.submodule_search_locations or ()), spec.origin)
    return Path(location) if location else None


@cache
def _holds_libraries(folder: Path) -> bool:
    standard = [Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib")]
    return (
        folder in standard
        or folder.name in ("site-packages", "dist-packages", "lib-dynload")
        or any(folder.glob("*.dist-info"))
    )
