"""A worker's process, and the pipes to it."""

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
from contextlib import suppress
from typing import Any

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


def surroundings() -> object:
    """What a process that is started now inherits."""
    folder = None
    with suppress(OSError):
        folder = os.getcwd()
    return dict(os.environ), list(sys.path), folder, affinity.usable_cores()


def _enlarge(pipe: Any) -> None:
    """A matrix passes through a larger pipe several times as fast. Only Linux has the means."""
    with suppress(ImportError, AttributeError, OSError):
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)


class Process:
    def __init__(self) -> None:
        # Also the worker's TMPDIR, so that a compiler killed half-way leaves no files.
        self._folder = tempfile.TemporaryDirectory(prefix="tilewright-", ignore_cleanup_errors=True)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.surroundings = surroundings()
        self.is_warming_up = False
        """Whether its next reply is to `warm_up`, which an earlier search may have sent."""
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
        _enlarge(self._child.stdin)
        _log.info("started worker process %d", self._child.pid)
        self._requests: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # Pipes block, and the caller must stay free to meet its deadline and to hear Ctrl-C.
        self._pipe_thread = threading.Thread(target=self._exchange, daemon=True)
        self._pipe_thread.start()

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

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
                del request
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
            cause = self._cause_of_death()
            # A task may set an alarm, for a limit that only the worker can judge.
            if hasattr(signal, "SIGALRM") and self._child.returncode == -signal.SIGALRM:
                raise Hung("no result within the limit on its first call")
            raise Crashed(cause)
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

    def disown(self) -> None:
        """In a forked child: lets go of the pipes, and leaves the process and its folder to the parent."""
        self._folder._finalizer.detach()  # type: ignore[attr-defined]
        with open(os.devnull, "rb") as nothing:
            for pipe in filter(None, (self._child.stdin, self._child.stdout)):
                os.dup2(nothing.fileno(), pipe.fileno(), inheritable=False)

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
