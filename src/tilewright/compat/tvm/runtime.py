"""`tvm.runtime`."""

from typing import Any

from tilewright.compat.lacking import missing_names
from tilewright.errors import InputError, UnsupportedError
from tilewright.te.building import load_module
from tilewright.te.expr import const, expr_of
from tilewright.te.module import Module
from tilewright.te.ndarray import DEVICE_TYPES, Device, NDArray
from tilewright.te.targets import device_of

__all__ = ["Device", "Module", "NDArray", "const", "load_module"]
__getattr__ = missing_names("tvm.runtime")


def device(dev_type: Any, dev_id: int = 0) -> Device:
    """The device of a target, of a kind's name or of its number."""
    numbered = {number: kind for kind, number in DEVICE_TYPES.items()}
    kind, index = device_of(numbered.get(dev_type, dev_type) if isinstance(dev_type, int) else dev_type)
    if not isinstance(dev_id, int) or dev_id < 0:
        raise InputError(f"a device's number must be 0 or more, not {dev_id!r}")
    return Device(kind, 0 if kind == "cpu" else dev_id or index)


def cpu(dev_id: int = 0) -> Device:
    return device("cpu", dev_id)


def cuda(dev_id: int = 0) -> Device:
    return device("cuda", dev_id)


def opencl(dev_id: int = 0) -> Device:
    return device("opencl", dev_id)


def enabled(target: Any) -> bool:
    """Whether this machine can run what is built for the target."""
    try:
        return device(target).exist
    except UnsupportedError:
        return False


def convert(value: Any) -> Any:
    return [convert(item) for item in value] if isinstance(value, list | tuple) else expr_of(value)


context, gpu, cl, load = device, cuda, opencl, load_module
