"""The main loop of a worker process: it reads calls from its parent's pipe, and writes the replies."""

import gc
import logging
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
"""Sent before the first reply, so that the parent can skip whatever the interpreter printed on starting."""


class _Messages(logging.Handler):
    """Collects what the package logs in this process, for the parent to log."""

    def __init__(self) -> None:
        super().__init__()
        self.pending: list[tuple[str, int, str]] = []
        logger = logging.getLogger("tilewright")
        logger.setLevel(logging.DEBUG)
        logger.addHandler(self)
        logger.propagate = False

    def emit(self, record: logging.LogRecord) -> None:
        self.pending.append((record.name, record.levelno, record.getMessage()))


def serve(folder: str) -> None:
    """Answers each `(method, arguments)` with `(error, value, log messages)`.

    `warm_up` calls a function. `open` makes the object whose methods the later requests call.
    `release` drops that object, after which another may be opened.
    `folder` holds this process's temporary files, and is removed when the parent ends.
    """
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # A kernel or a driver that prints or reads must not reach the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    replies.write(GREETING)
    replies.flush()
    inbox: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox, folder), daemon=True).start()
    served, messages = None, _Messages()
    while True:
        method, arguments = inbox.get()
        reply: tuple[Error | None, object] = None, None
        try:
            if method == "warm_up":
                arguments[0]()
            elif method == "open":
                served = arguments[0](*arguments[1:])
                reply = None, getattr(served, "opening_seconds", 0.0)
            elif method == "release":
                getattr(served, "close", lambda: None)()
                served = None
                gc.collect()
            else:
                reply = None, getattr(served, method)(*arguments)
        except Error as error:
            reply = error, None
        except Exception:
            reply = TuningError(f"the worker failed:\n{traceback.format_exc()}"), None
        del arguments
        pickle.dump((*reply, messages.pending), replies)
        messages.pending.clear()
        replies.flush()


def _listen(requests: BinaryIO, inbox: queue.SimpleQueue[tuple[str, tuple[Any, ...]]], folder: str) -> None:
    """Queues the requests, and ends the process when the parent does, even if a kernel is hanging."""
    try:
        while True:
            request, arrays = pickle.load(requests)
            inbox.put(pickle.loads(request, buffers=arrays))
            del request, arrays
    except Exception:
        traceback.print_exc()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if hasattr(os, "killpg"):
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)
