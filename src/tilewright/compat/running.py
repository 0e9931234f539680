"""Runs a script or a module so that its `import tvm` finds ours."""

import runpy
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from tilewright.core.errors import InputError


def _prepare(program: str, arguments: Sequence[str], folder: Path) -> None:
    sys.argv = [program, *arguments]
    sys.path[:0] = str(Path(__file__).with_name("path")), str(folder)


def run_script(path: Path, arguments: Sequence[str]) -> None:
    """As `python path arguments` would."""
    _prepare(str(path), arguments, path.resolve().parent)
    runpy.run_path(str(path), run_name="__main__")


def run_module(name: str, arguments: Sequence[str]) -> None:
    """As `python -m name arguments` would."""
    _prepare("-m", arguments, Path.cwd())
    _check_runnable(name)
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _check_runnable(name: str) -> None:
    parts = name.split(".")
    # Each package is looked for before it is imported, so that an ImportError is the program's own.
    for count in range(1, len(parts) + 1):
        spec = find_spec(".".join(parts[:count])) if all(parts) and parts[0] != "__main__" else None
        if spec is None or (spec.origin is None and spec.submodule_search_locations is None):
            raise InputError(f"cannot run -m {name}: there is no such module to run; a file needs no -m")
        is_package = spec.submodule_search_locations is not None
        if count < len(parts) and not is_package:
            raise InputError(f"cannot run -m {name}: {spec.name} is not a package; a file needs no -m")
    if is_package and not find_spec(f"{name}.__main__"):
        raise InputError(f"cannot run -m {name}: it is a package with no __main__.py")
