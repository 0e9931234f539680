"""The worker process's side of the pipe."""

import os
import pickle
import queue
import shutil
import signal
import threading
import traceback
from typing import Any, BinaryIO

from tilewright.core.errors import Error, TuningError

GREETING = b"tilewright worker ready\n"
"""Ends whatever the interpreter printed as it started."""


def serve(folder: str) -> None:
    """Answers `(method, arguments)` with `(error, value)`. The method `open` makes what has the others."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # A kernel or a driver that prints or reads must not reach the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    replies.write(GREETING)
    replies.flush()
    inbox: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox, folder), daemon=True).start()
    served = None
    while True:
        method, arguments = inbox.get()
        reply: tuple[Error | None, object] = None, None
        try:
            if method == "open":
                served = arguments[0](*arguments[1:])
                reply = None, getattr(served, "opening_seconds", 0.0)
            else:
                reply = None, getattr(served, method)(*arguments)
        except Error as error:
            reply = error, None
        except Exception:
            reply = TuningError(f"the worker failed:\n{traceback.format_exc()}"), None
        pickle.dump(reply, replies)
        replies.flush()


def _listen(requests: BinaryIO, inbox: queue.SimpleQueue[tuple[str, tuple[Any, ...]]], folder: str) -> None:
    """The pipe closes however the parent ends, and this thread sees that even while a kernel hangs."""
    try:
        while True:
            request, arrays = pickle.load(requests)
            inbox.put(pickle.loads(request, buffers=arrays))
    except Exception:
        traceback.print_exc()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if hasattr(os, "killpg"):
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)
