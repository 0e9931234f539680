"""What runs in a Dask worker. Kernels and compilers run in processes of its own, so they cannot kill it."""

import getpass
import os
import pickle
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.runtime import host, registry
from tilewright.runtime.cache import digest
from tilewright.runtime.device import DeviceInfo
from tilewright.tuning.worker import Crashed, Hung, OutOfTime, Worker


@dataclass(frozen=True)
class Offer:
    """What a Dask worker has of one kind of device."""

    devices: dict[str, DeviceInfo]
    """By their serials."""
    has_nvrtc: bool


@cache
def package_digest() -> str:
    package = Path(__file__).parents[2]
    files = sorted(path for path in package.rglob("*.*") if "__pycache__" not in path.parts)
    return digest(*(path.read_text("utf-8", "replace") for path in files))


def survey(kind: str, threads: int | None) -> Offer:
    devices, has_nvrtc = [], False
    with suppress(Error):
        if kind != "cpu":
            devices = [registry.open_device(name) for name in registry.names(kind)]
        elif (threads or 0) <= host.cores():
            # Not the default count, since Dask sets OMP_NUM_THREADS to 1.
            devices = [registry.open_device(kind, threads or host.cores())]
    with suppress(Error, ImportError):
        has_nvrtc = kind == "cuda" and bool(import_module("tilewright.runtime.nvrtc").version())
    return Offer({device.serial: device.info for device in devices}, has_nvrtc)


class Session:
    """Holds a `Worker` as a task's result, so that it ends when the client lets go or is killed."""

    def __init__(self, opening: bytes = b"", parcel: bytes = b"") -> None:
        self.worker = Worker(_opened, opening, parcel)
        weakref.finalize(self, self.worker.stop)

    def __reduce__(self) -> tuple[Any, ...]:
        """Dask copies results off a worker that it retires. The copy is never called."""
        return Session, ()


def _opened(opening: bytes, parcel: bytes) -> object:
    opener, arguments, folder = pickle.loads(opening)
    with suppress(OSError):
        os.chdir(folder)
    return opener(pickle.loads(parcel), *arguments)


def call(session: Session, request: bytes) -> bytes:
    """`(error, value, opening_seconds)`. Dask would look into anything but bytes."""
    method, arguments, timeout, seconds, claim = pickle.loads(request)
    worker, deadline = session.worker, time.monotonic() + seconds
    try:
        with ExitStack() as stack:
            if claim and claim[1]:
                # A Dask worker may have more devices than threads.
                import_module("distributed").secede()
            if claim:
                stack.enter_context(_holding(deadline, *claim))
            reply = None, worker.call(method, *arguments, timeout=timeout, deadline=deadline)
    except (Error, Crashed, Hung, OutOfTime) as error:
        return pickle.dumps((error, None, worker.opening_seconds))
    return pickle.dumps((*reply, worker.opening_seconds))


@contextmanager
def _holding(deadline: float, serial: str, alone: bool) -> Iterator[None]:
    """Keeps other searches off a device, whichever client or Dask worker they come through."""
    fcntl = import_module("fcntl")
    with open(
        Path(tempfile.gettempdir(), f"tilewright-{digest(getpass.getuser(), serial)}.lock"), "a"
    ) as file:
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(file, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                break
            time.sleep(0.002)
        yield
