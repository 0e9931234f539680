"""TVM's names, from 0.6 to 0.19, for `import tilewright.compat.tvm as tvm`."""

import sys
from contextlib import nullcontext
from typing import Any

import tilewright
from tilewright import te
from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm import contrib, error, nd, runtime, target, testing, tir, transform
from tilewright.compat.tvm.error import TVMError
from tilewright.compat.tvm.runtime import cl, context, convert, cpu, cuda, device, gpu, opencl
from tilewright.te import *  # noqa: F403
from tilewright.te import schedule, tensor
from tilewright.te.lowering.lower import lower
from tilewright.te.module import Module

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
expr, module, ndarray = tir, runtime, nd
sys.modules[f"{__name__}.te"] = te
__getattr__ = missing_names("tvm")


def build(
    inputs: Any,
    args: Any = None,
    target: Any = None,
    target_host: Any = None,
    runtime: Any = None,
    name: str | None = None,
    binds: Any = None,
) -> Module:
    """`tilewright.build`, whose target defaults to that of the `with Target(...)` around it."""
    return tilewright.build(inputs, args, target or _current_target(), target_host, name, binds)


def build_config(**options: Any) -> "nullcontext[None]":
    """What came before `PassContext`. Its options are hints to TVM's passes, and change nothing here."""
    transform.refuse_passes(options)
    return nullcontext()


_current_target = target.Target.current
