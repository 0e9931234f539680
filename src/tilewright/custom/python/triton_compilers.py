"""Compiles Triton's kernels ahead of their trials, in processes that fill Triton's own disk cache.

The callable is run only as far as its first Triton launch, which tells what to compile. This uses a private
method of Triton's. Where that is missing, or anything else fails, the trial compiles the kernel itself.
"""

import math
import os
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

from tilewright.custom.functions.pickling import dumps
from tilewright.runtime import host
from tilewright.tuning.measurement.pool import COMPILE_SECONDS
from tilewright.tuning.measurement.worker import Worker

_MAX_PROCESSES = 32
_BYTES_A_PROCESS = 2 << 30
_IDLE_SECONDS = 30.0
_recording = threading.local()


class _Launched(BaseException):
    """Ends the callable at its first launch. It is not an Exception, which the callable might catch."""


@cache
def _intercept_launches() -> None:
    """In a thread that is recording, a launch notes what it would compile, and raises."""
    triton = import_module("triton")
    kernel_class = triton.JITFunction
    run, do_compile = kernel_class.run, kernel_class._do_compile

    def recorded_run(kernel: Any, *args: Any, **named: Any) -> Any:
        if getattr(_recording, "jobs", None) is None:
            return run(kernel, *args, **named)
        run(kernel, *args, **named | {"warmup": True})
        raise _Launched

    def recorded_compile(kernel: Any, *args: Any) -> Any:
        if getattr(_recording, "jobs", None) is None:
            return do_compile(kernel, *args)
        _, signature, _, constants, options, attributes, _ = args
        source = kernel.ASTSource, kernel, signature, constants, attributes
        _recording.jobs.append(
            dumps((source, triton.runtime.driver.active.get_current_target(), vars(options)))
        )
        raise _Launched

    kernel_class.run, kernel_class._do_compile = recorded_run, recorded_compile


def job_of(call: Callable[[], object]) -> bytes | None:
    """What the call's first Triton launch would compile. None if that is not known, or is compiled."""
    jobs: list[bytes] = []
    with suppress(Exception, _Launched):
        _intercept_launches()
        _recording.jobs = jobs
        call()
    _recording.jobs = None
    return jobs[0] if jobs else None


def _digest_triton() -> None:
    """Triton does this before its first look in its cache, and takes most of a second over it."""
    with suppress(Exception):
        import_module("triton.runtime.cache").triton_key()


class _Compiler:
    """Served by each process, which needs no GPU."""

    def __init__(self) -> None:
        if hasattr(os, "nice"):
            # The worker's own work comes first.
            os.nice(10)

    def warm_up(self) -> None:
        _digest_triton()

    def compile(self, job: bytes) -> None:
        # The trial meets the error again, and reports it.
        with suppress(Exception):
            (kind, *source), target, options = pickle.loads(job)
            import_module("triton").compile(kind(*source), target=target, options=options)


class TritonCompilers:
    """The processes end when this one does, since their pipes close."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: dict[str, bytes] = {}
        self._urgent: dict[str, None] = {}
        self._running: set[str] = set()
        self._threads = 0
        self._max_threads = max(
            1, min(host.cores() - 1, host.total_memory() // _BYTES_A_PROCESS, _MAX_PROCESSES)
        )

    def start(self, count: int) -> None:
        """Starts so many processes now, which get ready while the worker imports the user's libraries."""
        with self._changed:
            while self._threads < min(count, self._max_threads):
                self._threads += 1
                threading.Thread(target=self._serve, daemon=True).start()

    @staticmethod
    def warm_up_here() -> None:
        threading.Thread(target=_digest_triton, daemon=True).start()

    def add(self, key: str, job: bytes) -> None:
        with self._changed:
            self._waiting[key] = job
            self._changed.notify_all()
            self.start(len(self._waiting) + len(self._running))

    def hurry(self, key: str) -> None:
        """Puts a job ahead of those that may never be needed."""
        with self._changed:
            self._urgent[key] = None

    def wait(self, key: str) -> None:
        """Returns when the job is done, or at once if it has not started: the caller then compiles it."""
        with self._changed:
            self._waiting.pop(key, None)
            self._changed.wait_for(lambda: key not in self._running)

    def _serve(self) -> None:
        """Feeds one process, and stops it once it has been idle for a while."""
        worker = Worker(_Compiler)
        with suppress(Exception):
            worker.call("warm_up", timeout=COMPILE_SECONDS, deadline=math.inf)
        while (next_job := self._take()) is not None:
            with suppress(Exception):
                worker.call("compile", next_job[1], timeout=COMPILE_SECONDS, deadline=math.inf)
            with self._changed:
                self._running.discard(next_job[0])
                self._changed.notify_all()
        worker.stop()

    def _take(self) -> tuple[str, bytes] | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS):
                self._threads -= 1
                return None
            key = next((each for each in self._urgent if each in self._waiting), next(iter(self._waiting)))
            self._urgent.pop(key, None)
            self._running.add(key)
            return key, self._waiting.pop(key)
