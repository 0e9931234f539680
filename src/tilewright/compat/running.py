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


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package = fullname.partition(".")[0]
        if package == "topi":
            raise unsupported(f"tvm.{fullname}")
        return ModuleSpec(fullname, self) if package == "tvm" else None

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
    sys.meta_path.insert(0, _Aliases())
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    runpy.run_path(str(path), run_name="__main__")
