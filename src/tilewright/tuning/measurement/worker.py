"""A worker process as its parent sees it: calls that may crash or hang without harming the parent."""

import json
import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tilewright.core.errors import TuningError
from tilewright.runtime import affinity
from tilewright.tuning.measurement.serve import GREETING

_log = logging.getLogger(__name__)
# A new interpreter that never imports the caller's __main__, as multiprocessing would.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from tilewright.tuning.measurement.serve import serve; serve(sys.argv[2])"
)


class Crashed(Exception):
    """The worker died."""


class Hung(Exception):
    """A call passed its own time limit."""


class Lost(Exception):
    """The worker's machine has left the cluster, which says nothing about the candidate."""


class OutOfTime(Exception):
    """The search's deadline came first, which says nothing about the candidate."""


class Worker:
    """One long-lived process, started at the first call and again after it is lost.

    It serves the methods of `opener(*arguments)`, such as a `TrialRunner`.
    """

    def __init__(self, opener: Callable[..., object], *arguments: object) -> None:
        self._opening = opener, *arguments
        self._process: _Process | None = None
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
                self._process = process = _Process()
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


class _Process:
    def __init__(self) -> None:
        # Also the worker's TMPDIR, so that a compiler killed half-way leaves no files.
        self._folder = tempfile.TemporaryDirectory(prefix="tilewright-", ignore_cleanup_errors=True)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        paths = json.dumps([str(entry) for entry in sys.path])
        with affinity.unpinned():
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, paths, self._folder.name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                # Idle BLAS threads spin, on the cores that are being timed.
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "TMPDIR": self._folder.name},
                # Its own group: Ctrl-C reaches only the parent, and one signal ends the compilers too.
                start_new_session=True,
            )
        _log.info("started worker process %d", self._child.pid)
        self._requests: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # Pipes block, and the caller must stay free to meet its deadline and to hear Ctrl-C.
        self._pipe_thread = threading.Thread(target=self._exchange, daemon=True)
        self._pipe_thread.start()

    def _exchange(self) -> None:
        requests, replies = self._child.stdin, self._child.stdout
        assert requests is not None
        assert replies is not None
        try:
            for line in replies:
                if line.endswith(GREETING):
                    break
            while (request := self._requests.get()) is not None:
                # Protocol 5 writes large arrays straight to the pipe, with no copy.
                pickle.dump(request, requests, protocol=5)
                requests.flush()
                self._replies.put(pickle.load(replies))
        except (OSError, EOFError, pickle.UnpicklingError):
            self._replies.put(None)

    def send(self, method: str, arguments: tuple[object, ...]) -> None:
        # Pickled in this thread, before the caller can change anything. Arrays are not copied.
        arrays: list[pickle.PickleBuffer] = []
        self._requests.put((pickle.dumps((method, arguments), 5, buffer_callback=arrays.append), arrays))

    def receive(self, timeout: float, deadline: float) -> Any:
        left = deadline - time.monotonic()
        try:
            reply = self._replies.get(timeout=max(0.0, min(timeout, left, threading.TIMEOUT_MAX)))
        except queue.Empty:
            raise Hung(f"no result after {timeout:g} s") if timeout < left else OutOfTime from None
        if reply is None:
            raise Crashed(self._cause_of_death())
        error, value, messages = reply
        for name, level, message in messages:
            logging.getLogger(name).log(level, "%s", message)
        if error is not None:
            raise error
        return value

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(1)
        code = self._child.returncode or 0
        last_words = []
        # The log is closed if another thread has stopped the worker.
        with suppress(ValueError):
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([str(signal.strsignal(-code)) if code < 0 else f"exit status {code}", *last_words])

    def kill(self) -> None:
        if hasattr(os, "killpg"):
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
        self._child.kill()
        self._requests.put(None)
        self._child.wait()
        self._pipe_thread.join()
        self._replies.put((Crashed("it was stopped"), None, []))
        for stream in (self._child.stdin, self._child.stdout, self._log):
            with suppress(OSError):
                assert stream is not None
                stream.close()
        self._folder.cleanup()
