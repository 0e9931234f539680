"""Import hooks: one gives our modules under TVM's names, and one lets those that we lack be imported."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tilewright.compat.lacking import lacking, unsupported

_HOME = "tilewright.compat."
# TVM's submodules whose functions we keep in the package. Many share a name with one of those functions.
_MERGED = {
    "tvm.target": "target",
    "tvm.testing": "utils",
    "tvm.tir": "op",
    "tvm.topi.nn": "batch_matmul conv1d conv2d conv3d dense depthwise_conv2d dilate elemwise flatten pad "
    "softmax",
    "tvm.topi.testing": "conv2d_nchw_python",
}


class LackingModules(MetaPathFinder, Loader):
    """Goes last among the finders, and so answers for whatever has no file under `compat/tvm`."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname.startswith(f"{_HOME}tvm.") else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = _resolved(module.__name__, module.__name__.removeprefix(_HOME))


class Aliases(MetaPathFinder, Loader):
    """Finds `tvm.x` and `topi.x` among our own modules."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname.startswith(("tvm.", "topi.")) else None

    def exec_module(self, module: ModuleType) -> None:
        """Puts our own module in the place of the new one, so that there is one copy of each class."""
        name = module.__name__
        title = name if name.startswith("tvm.") else f"tvm.{name}"
        package, _, child = name.rpartition(".")
        parent = sys.modules[package]
        if child not in vars(parent) and parent.__name__.startswith(_HOME):
            import_module(f"{parent.__name__}.{child}")
        sys.modules[name] = found = _resolved(name, title)
        # Were Python to load these itself, it would put each in the place of the function of that name.
        sys.modules.update({f"{name}.{each}": found for each in _MERGED.get(title, "").split()})


def _resolved(name: str, title: str) -> ModuleType:
    """The module that the package of `name` already has under that name, or else a lacking one."""
    package, _, child = name.rpartition(".")
    parent = sys.modules[package]
    found = vars(parent).get(child, lacking(title))
    if not isinstance(found, ModuleType):
        raise unsupported(title)
    return found
