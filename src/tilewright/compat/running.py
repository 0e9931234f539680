"""Runs a script so that its `import tvm` finds ours."""

import importlib
import runpy
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from tilewright.compat.lacking import unsupported

_HOME = "tilewright.compat"


class Aliases(MetaPathFinder, Loader):
    """Finds `tvm.x` among our own modules."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname.startswith("tvm.") else None

    def exec_module(self, module: ModuleType) -> None:
        """Puts our own module in the place of the new one, so that there is one copy of each class."""
        found: Any = importlib.import_module(f"{_HOME}.tvm")
        for part in module.__name__.split(".")[1:]:
            found = getattr(found, part, None)
        if not isinstance(found, ModuleType):
            raise unsupported(module.__name__)
        sys.modules[module.__name__] = found


def run_script(path: Path, arguments: Sequence[str]) -> None:
    """As `python path arguments` would."""
    sys.argv = [str(path), *arguments]
    sys.path[:0] = str(Path(__file__).with_name("path")), str(path.resolve().parent)
    runpy.run_path(str(path), run_name="__main__")
