"""From a name such as `cuda:1` to a device."""

import re
import warnings
from functools import cache
from importlib import import_module
from numbers import Integral
from types import ModuleType

from tilewright.core.errors import DeviceMissingError, InputError
from tilewright.runtime.cpu import CpuDevice
from tilewright.runtime.device import Device, DeviceTooOld

MAX_THREADS = 1024
# Kind: its class in the module of that name, and the package it needs.
_ACCELERATORS = {"cuda": ("CudaDevice", "cuda-bindings"), "opencl": ("OpenclDevice", "PyOpenCL")}
KINDS = ("cpu", *_ACCELERATORS)


def backend(kind: str) -> ModuleType:
    try:
        return import_module(f"tilewright.runtime.{kind}")
    except ImportError as error:
        raise DeviceMissingError(
            f"cannot use {kind}: {_ACCELERATORS[kind][1]} is not installed; "
            f"install Tilewright with its extra [{kind}]"
        ) from error


def names(kind: str) -> list[str]:
    """The devices of one kind. Where there are none, the error says how to get one."""
    return ["cpu"] if kind == "cpu" else [f"{kind}:{i}" for i in range(backend(kind).count())]


@cache
def _accelerator(kind: str, index: int) -> Device:
    present = names(kind)
    if index >= len(present):
        raise DeviceMissingError(f"there is no {kind}:{index}; this machine has {', '.join(present)}")
    device: Device = getattr(backend(kind), _ACCELERATORS[kind][0])(index)
    return device


def parse_name(name: object) -> tuple[str, int | None]:
    """The kind, and the index if it has one. It goes by the text, so that a torch.device is a name too."""
    match = re.fullmatch(r"cpu|(cuda|opencl)(?::([0-9]{1,9}))?", str(name).strip().lower())
    if not match:
        raise InputError(f"unknown device {name!r}; use cpu, cuda, cuda:N, opencl or opencl:N")
    return match[1] or "cpu", int(match[2]) if match[2] else None


def open_device(name: object = None, threads: int | None = None) -> Device:
    """The named device. With no name: the CPU if `threads` is given or there is no CUDA, else CUDA.

    `cuda` is the caller's current GPU, and `opencl` is the first device.
    """
    if threads is not None and not (isinstance(threads, Integral) and 1 <= threads <= MAX_THREADS):
        raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    if name is None:
        return _default() if threads is None else CpuDevice(int(threads))
    kind, index = parse_name(name)
    if kind == "cpu":
        return CpuDevice(threads and int(threads))
    if threads is not None:
        raise InputError(f"threads applies to the CPU alone, and the device is {name}; leave it out")
    if index is None:
        index = backend(kind).current_index() if kind == "cuda" else 0
    return _accelerator(kind, index)


def _default() -> Device:
    try:
        return open_device("cuda")
    except DeviceTooOld as reason:
        warnings.warn(f"using the CPU: {reason}", stacklevel=4)
    except DeviceMissingError:
        pass
    return CpuDevice()
