"""One configuration of a Python kernel as an executable, inside the worker."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from threadpoolctl import threadpool_limits

from tilewright.core.errors import CompileError, DeviceError
from tilewright.custom.functions import Packed
from tilewright.custom.python.arrays import ArrayKind, made_current
from tilewright.custom.python.watchdog import time_limit
from tilewright.runtime.device import Device, Stream
from tilewright.tuning.space import Config, config_key

_MAX_DETAIL = 4000


@dataclass(frozen=True)
class CallPlan:
    """What a worker needs to call a Python kernel."""

    packed: Packed
    """The callable, and its arguments with None for each array."""
    kinds: Sequence[ArrayKind | None]
    """For each argument; None if it is not an array."""
    first_call_seconds: float
    graph: bool
    blas_threads: int
    """As in the user's process. A worker starts with one."""


class Launcher:
    """The user's callable, with what its configurations' first calls have shown."""

    def __init__(self, plan: CallPlan, device: Device) -> None:
        self.plan, self.device = plan, device
        self.launch, self._constants = plan.packed.open()
        self.first_calls: dict[str, str] = {}
        """By configuration: what the call raised, or nothing."""
        self._arrays: dict[tuple[int, ArrayKind], Any] = {}
        if device.reads_host_memory and plan.blas_threads > 1:
            threadpool_limits(plan.blas_threads, "blas")

    def arguments(self, values: Sequence[Any]) -> list[Any]:
        """As the callable takes them, from the addresses that an executable is given."""
        found = list(self._constants)
        for position, (kind, address) in enumerate(zip(self.plan.kinds, values, strict=True)):
            if kind is not None:
                if (address, kind) not in self._arrays:
                    self._arrays[address, kind] = kind.at(address, self.device)
                found[position] = self._arrays[address, kind]
        return found


class Candidate:
    def __init__(self, launcher: Launcher, config: Config) -> None:
        self._launcher, self._config, self._key = launcher, dict(config), config_key(config)
        self._values: Sequence[Any] = ()
        self._arguments: list[Any] = []
        self.returned: Any = None
        """What its latest call returned."""
        self.can_be_captured: bool | None = None
        """Whether a CUDA graph holds all its work, once that is known."""

    @property
    def is_compiled(self) -> bool:
        return self._launcher.first_calls.get(self._key) == ""

    def compile(self, values: Sequence[Any]) -> None:
        """Makes the first call. One that raises is a `CompileError`, after which the worker is still fit."""
        launcher, device = self._launcher, self._launcher.device
        if self._key not in launcher.first_calls:
            launcher.arguments(values)
            failure = ""
            with time_limit(launcher.plan.first_call_seconds):
                try:
                    self(device.stream, *values)
                except DeviceError as error:
                    failure = str(error)
                device.synchronize()
            launcher.first_calls[self._key] = failure
        if failure := launcher.first_calls[self._key]:
            raise CompileError(failure)

    def __call__(self, stream: Stream, *values: Any) -> None:
        launcher = self._launcher
        if values != self._values:
            self._values, self._arguments = values, launcher.arguments(values)
        self.returned = None
        try:
            if stream is None:
                self.returned = launcher.launch(*self._arguments, **self._config)
            else:
                with made_current(launcher.device, stream):
                    self.returned = launcher.launch(*self._arguments, **self._config)
        except (Exception, SystemExit) as error:
            raise DeviceError(explained(error)) from None


def explained(error: BaseException) -> str:
    """A line that names the exception, and then its traceback from the user's own frame on."""
    cause = error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    # Triton's messages start with the source, and keep their point in this attribute.
    message = str(getattr(cause, "error_message", None) or cause).strip().partition("\n")[0]
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    trace = "".join(traceback.format_exception(type(error), error, frames))
    return f"{type(cause).__name__}{': ' if message else ''}{message}\n{trace[-_MAX_DETAIL:].rstrip()}"
