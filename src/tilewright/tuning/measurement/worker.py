"""A worker process as its parent sees it: calls that may crash or hang without harming the parent."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from tilewright.core.errors import Error, TuningError
from tilewright.tuning.measurement import idle
from tilewright.tuning.measurement.process import Crashed as Crashed
from tilewright.tuning.measurement.process import Hung as Hung
from tilewright.tuning.measurement.process import Lost as Lost
from tilewright.tuning.measurement.process import OutOfTime as OutOfTime
from tilewright.tuning.measurement.process import Process

_log = logging.getLogger(__name__)
_RELEASE_SECONDS = 2.0


class Worker:
    """One long-lived process, started at the first call and again after it is lost.

    It serves the methods of `opener(*arguments)`, such as a `TrialRunner`. `label` names the device, and
    lets it take over a process that an earlier worker has released.
    """

    def __init__(self, opener: Callable[..., object], *arguments: object, label: str = "") -> None:
        self._opening = opener, *arguments
        self._label = label
        self._process: Process | None = None
        self.opening_seconds = 0.0
        """How long the worker took to get a context on the device."""

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def call(self, method: str, *arguments: object, timeout: float, deadline: float) -> Any:
        """Raises `Hung` after `timeout` seconds, or `OutOfTime` at `deadline`, on `time.monotonic`."""
        if time.monotonic() >= deadline:
            raise OutOfTime
        try:
            # A local name, since another thread may call `stop` meanwhile.
            if (process := self._process) is None:
                self._process = process = idle.take(self._label) or Process()
                process.send("open", self._opening)
                try:
                    self.opening_seconds = process.receive(float("inf"), deadline)
                except Crashed as crash:
                    raise TuningError(f"the worker could not start: {crash}") from None
            process.send(method, arguments)
            return process.receive(timeout, deadline)
        except BaseException as error:
            if isinstance(error, Crashed | Hung):
                _log.info("lost a worker process during %s: %s", method, error)
            self.stop()
            raise

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()

    def release(self) -> None:
        """Has the process drop what it serves, and leaves it for the next worker with the same label."""
        process, self._process = self._process, None
        if process is None:
            return
        try:
            process.send("release", ())
            process.receive(_RELEASE_SECONDS, math.inf)
        except BaseException as error:
            process.kill()
            if not isinstance(error, Crashed | Hung | Error):
                raise
        else:
            idle.keep(self._label, process)
