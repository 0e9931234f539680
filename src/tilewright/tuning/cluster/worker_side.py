"""What runs in a Dask worker. Kernels and compilers run in processes of its own, so they cannot kill it."""

import getpass
import os
import pickle
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from tilewright.core.errors import Error, InputError
from tilewright.runtime import host, registry
from tilewright.runtime.cache import digest
from tilewright.runtime.device import DeviceInfo
from tilewright.tuning.measurement.worker import Crashed, Hung, Lost, OutOfTime, Worker
from tilewright.tuning.versions import code_digest

SAME_VERSION_ADVICE = "install the same Tilewright on the scheduler and on every worker, and restart them"
_POLL_SECONDS = 0.05

_sessions: dict[str, Worker] = {}
"""By the key of the Dask task that opened each. They cannot be its result, which Dask may spill or move."""


@dataclass(frozen=True)
class Capabilities:
    """What a Dask worker has of one kind of device."""

    devices: dict[str, DeviceInfo]
    """By their serials."""
    has_nvrtc: bool


def find_capabilities(kind: str, threads: int | None) -> Capabilities:
    devices, has_nvrtc = [], False
    with suppress(Error):
        if kind != "cpu":
            devices = [registry.open_device(name) for name in registry.names(kind)]
        elif (threads or 0) <= host.cores():
            # Not the default count, since Dask sets OMP_NUM_THREADS to 1.
            devices = [registry.open_device(kind, threads or host.cores())]
    with suppress(Error, ImportError):
        has_nvrtc = kind == "cuda" and bool(import_module("tilewright.runtime.nvrtc").version())
    return Capabilities({device.serial: device.info for device in devices}, has_nvrtc)


def open_session(key: str, client_digest: str, opening: bytes, shared: bytes) -> str:
    """Makes a `Worker` that lives as long as this Dask worker holds the task's result.

    `key` is the task's own, and is also its result. Dask drops that when the client lets go or is killed.
    """
    dask_worker = import_module("distributed").get_worker()
    _sessions[key] = worker = Worker(_opened, client_digest, opening, shared)

    def is_held() -> bool:
        # Dask remembers a task that it has released for as long as it holds the reply to any call.
        task = dask_worker.state.tasks.get(key)
        return task is not None and task.state in ("executing", "memory")

    def stop_when_dropped() -> None:
        while is_held() and dask_worker.status.name not in ("closed", "failed"):
            time.sleep(_POLL_SECONDS)
        _sessions.pop(key, None)
        worker.stop()

    threading.Thread(target=stop_when_dropped, daemon=True).start()
    return key


def _opened(client_digest: str, opening: bytes, shared: bytes) -> object:
    # This new process has read the package from disk, where it may have been replaced meanwhile.
    if code_digest() != client_digest:
        raise InputError(f"a worker now runs another Tilewright; {SAME_VERSION_ADVICE}")
    opener, arguments, folder = pickle.loads(opening)
    with suppress(OSError):
        os.chdir(folder)
    return opener(pickle.loads(shared), *arguments)


def call(session: str, request: bytes) -> bytes:
    """Returns `(error, value, opening_seconds)`, pickled, since Dask would inspect anything but bytes.

    Raises `Lost` if the session has ended, which is no fault of the candidate.
    """
    if (worker := _sessions.get(session)) is None:
        raise Lost
    method, arguments, timeout, seconds, claim = pickle.loads(request)
    deadline = time.monotonic() + seconds
    reply: tuple[Exception | None, object]
    try:
        with ExitStack() as stack:
            if claim and claim[1]:
                # A Dask worker may have more devices than threads.
                import_module("distributed").secede()
            if claim:
                stack.enter_context(_device_lock(deadline, *claim))
            reply = None, worker.call(method, *arguments, timeout=timeout, deadline=deadline)
    except (Error, Crashed, Hung, OutOfTime) as error:
        reply = error, None
    if session not in _sessions:
        worker.stop()
        raise Lost
    return pickle.dumps((*reply, worker.opening_seconds))


@contextmanager
def _device_lock(deadline: float, serial: str, exclusive: bool) -> Iterator[None]:
    """Keeps other searches off a device, whichever client or Dask worker they come through."""
    fcntl = import_module("fcntl")
    with open(
        Path(tempfile.gettempdir(), f"tilewright-{digest(getpass.getuser(), serial)}.lock"), "a"
    ) as file:
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                break
            time.sleep(0.002)
        yield
