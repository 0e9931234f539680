"""`tvm.target`."""

import re
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, Self

from tilewright.compat.lacking import missing_names
from tilewright.core.errors import InputError
from tilewright.te.ndarray import DEVICE_TYPES
from tilewright.te.targets import device_of, target_text

__getattr__ = missing_names("tvm.target")

_entered: ContextVar[tuple["Target", ...]] = ContextVar("entered", default=())


class Target:
    def __init__(self, target: Any, host: Any = None) -> None:
        self._text = target_text(target)
        self._device = device_of(self._text)[0]
        self.target_name = self._text.split()[0].partition(":")[0]
        self.kind = SimpleNamespace(name=self.target_name)
        self.keys = ["cpu"] if self._device == "cpu" else [self._device, "gpu"]
        self.max_num_threads = {"cpu": 1, "cuda": 1024, "opencl": 256}[self._device]
        self.thread_warp_size = 32 if self._device == "cuda" else 1
        self.mcpu = next(iter(re.findall(r"-mcpu=(\S+)", self._text)), "")
        self.host = None if host is None else Target(host)

    def get_target_device_type(self) -> int:
        return DEVICE_TYPES[self._device]

    @staticmethod
    def current(allow_none: bool = True) -> "Target | None":
        if not _entered.get() and not allow_none:
            raise InputError("there is no current target; enter one with `with tvm.target.Target(...)`")
        return next(reversed(_entered.get()), None)

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *details: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __repr__(self) -> str:
        return self._text


def cuda(model: str = "unknown", arch: Any = None, options: Any = None) -> Target:
    return Target("cuda")


create, current_target = Target, Target.current
