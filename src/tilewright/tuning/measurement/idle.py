"""Worker processes between searches. Starting one, with its context on a GPU, takes a second or more."""

import atexit
import os
import threading

from tilewright.runtime import forks
from tilewright.tuning.measurement.process import Process, surroundings

IDLE_SECONDS = 15.0
"""How long a process waits for the next search. Meanwhile its context holds some of the GPU's memory."""

_waiting: dict[str, tuple[Process, threading.Timer]] = {}
_lock = forks.lock()
_inherited: list[object] = []


def keep(label: str, process: Process) -> None:
    timer = threading.Timer(IDLE_SECONDS, _expire, (label, process))
    timer.daemon = True
    with _lock:
        if is_first := label not in _waiting:
            _waiting[label] = process, timer
            timer.start()
    if not is_first:
        process.kill()


def take(label: str) -> Process | None:
    """The waiting process, if it would be started in the same way today."""
    with _lock:
        if label not in _waiting:
            return None
        process, timer = _waiting.pop(label)
    timer.cancel()
    if process.is_alive and process.surroundings == surroundings():
        return process
    process.kill()
    return None


def _expire(label: str, process: Process) -> None:
    with _lock:
        if label in _waiting and _waiting[label][0] is process:
            _waiting.pop(label)[0].kill()


@atexit.register
def stop_all() -> None:
    with _lock:
        while _waiting:
            _, (process, timer) = _waiting.popitem()
            timer.cancel()
            process.kill()


def _disown() -> None:
    """A forked child closes its ends of their pipes, so that they still end with the parent."""
    for process, _ in _waiting.values():
        process.disown()
        _inherited.append(process)
    _waiting.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
