"""`tvm.runtime`."""

from functools import partial
from typing import Any

from tilewright.compat.lacking import missing_names
from tilewright.core.errors import InputError
from tilewright.operators import loading
from tilewright.te.ndarray import DEVICE_TYPES, Device, NDArray
from tilewright.te.operator import Module
from tilewright.te.targets import LACKING, device_of
from tilewright.te.tensor.expr import const, expr_of

__all__ = ["Device", "Module", "NDArray", "const"]
__getattr__ = missing_names("tvm.runtime")


def device(dev_type: Any, dev_id: int = 0) -> Device:
    """The device of a target, of a kind's name or of its number."""
    numbered = {number: kind for kind, number in DEVICE_TYPES.items()}
    if (lacking := str(dev_type).partition(" ")[0]) in LACKING:
        # Scripts try each kind in turn, and skip those that do not exist.
        return Device(lacking, dev_id)
    kind, index = device_of(numbered.get(dev_type, dev_type) if isinstance(dev_type, int) else dev_type)
    if not isinstance(dev_id, int) or dev_id < 0:
        raise InputError(f"a device's number must be 0 or more, not {dev_id!r}")
    return Device(kind, 0 if kind == "cpu" else dev_id or index or 0)


def enabled(target: Any) -> bool:
    """Whether this machine can run what is built for the target."""
    return device(target).exist


def load_module(path: Any, fmt: str = "") -> Module:
    module: Module = loading.load_module(path)
    return module


def convert(value: Any) -> Any:
    return [convert(item) for item in value] if isinstance(value, list | tuple) else expr_of(value)


cpu, cuda, opencl = (partial(device, kind) for kind in ("cpu", "cuda", "opencl"))
context, gpu, cl, load = device, cuda, opencl, load_module
