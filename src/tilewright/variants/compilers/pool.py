"""Compilations in parallel, each in a worker that may crash or hang."""

import math
import sys
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, Self

from tilewright.core.errors import DeviceError, DeviceMissingError
from tilewright.tuning.measurement.worker import Crashed, Hung, Worker
from tilewright.variants.compilers.base import Compilation, Compiler, Description, Diagnostic, Job

OPENING_SECONDS = 120
MAX_COMPILER_BYTES = 2 << 30
_WORKERS_PER_THREAD = 3


def _limited(compiler: Compiler) -> Compiler:
    """Runs in a new worker, and bounds its memory unless the user has, with `ulimit -d`."""
    if compiler.has_memory_limit and sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_COMPILER_BYTES, hard))
    return compiler


class Pool:
    shares_files = True
    """Whether its compilers can read the user's files."""

    def __init__(self, jobs: int) -> None:
        self.jobs = jobs
        self._threads = ThreadPoolExecutor(jobs)
        # Compilers never share a process: two versions of LLVM would clash.
        self._workers: dict[int, dict[Compiler, Worker]] = {}
        self._descriptions: dict[Compiler, Future[Description]] = {}
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._stop_workers()
        self._threads.shutdown()
        # Again, since a thread may have been starting a worker.
        self._stop_workers()

    def _stop_workers(self) -> None:
        for workers in list(self._workers.values()):
            for worker in list(workers.values()):
                worker.stop()

    def _call(self, compiler: Compiler, method: str, *arguments: object, timeout: float) -> Any:
        workers = self._workers.setdefault(threading.get_ident(), {})
        workers[compiler] = worker = workers.pop(compiler, None) or Worker(_limited, compiler)
        if len(workers) > _WORKERS_PER_THREAD:
            workers.pop(next(iter(workers))).stop()
        if self._is_closed:
            raise CancelledError
        if not worker.is_running:
            # Loading a driver is no part of the time that a compilation is allowed.
            try:
                description = worker.call("describe", timeout=OPENING_SECONDS, deadline=math.inf)
            except (Crashed, Hung) as failure:
                raise DeviceMissingError(f"the compiler could not start: {failure}") from failure
            if method == "describe":
                return description
        return worker.call(method, *arguments, timeout=timeout, deadline=math.inf)

    def describe(self, compiler: Compiler) -> Description:
        if compiler not in self._descriptions:
            self._descriptions[compiler] = self._threads.submit(
                self._call, compiler, "describe", timeout=OPENING_SECONDS
            )
        return self._descriptions[compiler].result()

    def submit(self, compiler: Compiler, job: Job, timeout: float) -> Future[Compilation]:
        return self._threads.submit(self._compile, compiler, job, timeout)

    def _compile(self, compiler: Compiler, job: Job, timeout: float) -> Compilation:
        try:
            done: Compilation = self._call(compiler, "compile", job, timeout=timeout)
        except DeviceMissingError:
            raise
        except (Crashed, DeviceError) as crash:
            return Compilation((Diagnostic(None, None, f"the compiler crashed: {crash}", "crash"),))
        except Hung as hang:
            return Compilation((Diagnostic(None, None, f"the compiler hung: {hang}", "timeout"),))
        return done
