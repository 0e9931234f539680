"""TVM's names, from 0.6 to 0.19, for `import tilewright.compat.tvm as tvm`."""

import sys
from contextlib import nullcontext
from importlib import import_module
from typing import Any

from tilewright import te
from tilewright.compat.importing import LackingModules
from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm import contrib, error, nd, runtime, target, testing, tir, transform
from tilewright.compat.tvm.error import TVMError
from tilewright.compat.tvm.lowering import lower
from tilewright.compat.tvm.runtime import cl, context, convert, cpu, cuda, device, gpu, opencl
from tilewright.te import *  # noqa: F403
from tilewright.te import building, schedule, tensor
from tilewright.te.operator import Module

__version__ = "0.19.0"
__all__ = [
    "TVMError",
    "build",
    "build_config",
    "cl",
    "context",
    "contrib",
    "convert",
    "cpu",
    "cuda",
    "device",
    "error",
    "expr",
    "gpu",
    "lower",
    "module",
    "nd",
    "ndarray",
    "opencl",
    "runtime",
    "schedule",
    "target",
    "te",
    "tensor",
    "testing",
    "tir",
    "transform",
]

# Where these were before 0.7.
expr, intrin, make, module, ndarray, select = tir, tir, tir, runtime, nd, te.if_then_else
float32, int32 = "float32", "int32"

driver = sys.modules[__name__]
# Imported by these paths, they would otherwise be loaded again, with a second copy of each class.
sys.modules.update(
    {f"{__name__}.te": te, f"{__name__}.te.schedule": schedule, f"{__name__}.te.tensor": tensor}
)
sys.meta_path.append(LackingModules())
# Loaded on first use, since they are large.
_LAZY = ("auto_scheduler", "autotvm", "topi")
_lacking = missing_names("tvm")


def __getattr__(name: str) -> Any:
    return import_module(f"{__name__}.{name}") if name in _LAZY else _lacking(name)


def build(
    inputs: Any = None,
    args: Any = None,
    target: Any = None,
    target_host: Any = None,
    runtime: Any = None,
    name: str | None = None,
    binds: Any = None,
    sch: Any = None,
) -> Module:
    """`tilewright.build`, whose target defaults to that of the `with Target(...)` around it."""
    return building.build(inputs or sch, args, target or _current_target(), target_host, name, binds)


def build_config(**options: Any) -> "nullcontext[None]":
    """What came before `PassContext`. Its options are hints to TVM's passes, and change nothing here."""
    transform.refuse_passes(options)
    return nullcontext()


_current_target = target.Target.current
