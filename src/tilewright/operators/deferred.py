"""Operators that can be made where their device is absent."""

from functools import cached_property

from tilewright.core.signature import Signature
from tilewright.operators.operator import Operator
from tilewright.runtime.device import Device
from tilewright.runtime.registry import open_device


class DeferredOperator(Operator):
    """It opens its device at first use, since it may have been built or tuned for another machine."""

    def __init__(self, signature: Signature, device: str, threads: int | None = None) -> None:
        self._device_name, self._threads = device, threads
        super().__init__(signature, None)

    @cached_property
    def _device(self) -> Device:  # type: ignore[override]
        return open_device(self._device_name, self._threads)

    @property
    def device(self) -> str:
        return self._device_name
