"""A time limit on a callable's first call, which does not count the time that compilers take."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_LOOK_SECONDS = 0.05
# A thread is compiling or importing while it is inside a module whose name starts so.
_COMPILERS = (
    *("importlib._bootstrap", "triton.compiler", "triton.runtime.build", "triton.runtime.cache"),
    *("numba.core.compiler", "numba.cuda.compiler", "numba.cuda.codegen", "numba.cuda.core.compiler"),
    *("cupy.cuda.compiler", "torch._dynamo.convert_frame", "torch.utils.cpp_extension", "jax._src.compiler"),
    "tilewright.runtime.cache",
)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Ends this process with SIGALRM after so long outside a compiler, which its parent takes for a hang.

    The signal's default action needs no Python, so it ends native code that holds the interpreter's lock too.
    """
    if not hasattr(signal, "setitimer"):
        yield
        return
    thread, ended = threading.get_ident(), threading.Event()

    def watch() -> None:
        while not ended.wait(_LOOK_SECONDS):
            if _is_compiling(sys._current_frames().get(thread)):
                signal.setitimer(signal.ITIMER_REAL, seconds)

    watcher = threading.Thread(target=watch, daemon=True)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        signal.setitimer(signal.ITIMER_REAL, 0)


def _is_compiling(frame: FrameType | None) -> bool:
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_COMPILERS):
            return True
        frame = frame.f_back
    return False
