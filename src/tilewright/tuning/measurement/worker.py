"""A worker process as its parent sees it: calls that may crash or hang without harming the parent."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.core.errors import Error, TuningError
from tilewright.tuning.measurement import idle
from tilewright.tuning.measurement.process import Crashed as Crashed
from tilewright.tuning.measurement.process import Hung as Hung
from tilewright.tuning.measurement.process import Lost as Lost
from tilewright.tuning.measurement.process import OutOfTime as OutOfTime
from tilewright.tuning.measurement.process import Process

_log = logging.getLogger(__name__)
_RELEASE_SECONDS = 2.0


class WarmUp(NamedTuple):
    """What a new process does first. A deadline leaves it to finish that, for the next search.

    Otherwise a run of budgets that are shorter than a cold start would never get a trial.
    """

    function: Callable[[], object]
    opening_seconds: float
    """About what opening takes after it. With less time left, that is not begun."""


class Worker:
    """One long-lived process, started at the first call and again after it is lost.

    It serves the methods of `opener(*arguments)`, such as a `TrialRunner`. `label` names the device, and
    lets it take over a process that an earlier worker has released.
    """

    def __init__(
        self,
        opener: Callable[..., object],
        *arguments: object,
        label: str = "",
        warm_up: WarmUp | None = None,
    ) -> None:
        self._opening = opener, *arguments
        self._label, self._warm_up = label, warm_up
        self._process: Process | None = None
        self._is_open = False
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
                self._is_open = False
                self._process = process = idle.take(self._label) or self._new_process()
            if not self._is_open:
                self._open(process, deadline)
            process.send(method, arguments)
            return process.receive(timeout, deadline)
        except BaseException as error:
            if isinstance(error, Crashed | Hung):
                _log.info("lost a worker process during %s: %s", method, error)
            if self._is_open or not isinstance(error, OutOfTime):
                self.stop()
            raise

    def _new_process(self) -> Process:
        process = Process()
        if self._warm_up:
            process.send("warm_up", (self._warm_up.function,))
            process.is_warming_up = True
        return process

    def _open(self, process: Process, deadline: float) -> None:
        try:
            if process.is_warming_up:
                process.receive(math.inf, deadline)
                process.is_warming_up = False
            if self._warm_up and time.monotonic() + self._warm_up.opening_seconds > deadline:
                raise OutOfTime
            self._is_open = True
            process.send("open", self._opening)
            self.opening_seconds = process.receive(math.inf, deadline)
        except Crashed as crash:
            raise TuningError(f"the worker could not start: {crash}") from None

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
            if self._is_open:
                process.send("release", ())
                process.receive(_RELEASE_SECONDS, math.inf)
        except BaseException as error:
            process.kill()
            if not isinstance(error, Crashed | Hung | Error):
                raise
        else:
            idle.keep(self._label, process)
