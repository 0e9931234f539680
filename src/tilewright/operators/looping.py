"""Runs that repeat until their kernels set a flag, with no return to Python for each round."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from tilewright.core.program import Buffer
from tilewright.operators.dispatch import Dispatch, Run
from tilewright.operators.sequence import as_one, in_one_call, native_steps
from tilewright.runtime.cpu import load_library
from tilewright.runtime.device import Device
from tilewright.runtime.sources import PRELUDES, read_source

# Python hears Ctrl-C when the call into C returns.
_SLICE_SECONDS = 0.05


@cache
def _repeat() -> Any:
    function = load_library(read_source(PRELUDES / "repeat.c"), []).repeat
    function.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p, ctypes.c_double
    return function


def once(device: Device, runs: Sequence[Run]) -> Callable[[], object]:
    """Queues the runs on the device's own stream, as one graph or one call into C."""
    return partial(as_one(device, runs, Dispatch(runs).queue), device.stream)


def for_a_while(
    device: Device, runs: Sequence[Run], flag: Buffer, rounds: int, rounds_a_test: int
) -> Callable[[], object]:
    """Repeats the runs for a short time, after which the caller looks at the flag.

    The CPU stops as soon as the int at the start of `flag` is not 0, and CUDA tests it after every
    `rounds_a_test`. Any other device queues so many `rounds`. So on a GPU the runs must do no harm once the
    flag is set.
    """
    if not device.reads_host_memory:
        body = list(runs) * rounds_a_test
        loop = device.as_loop(in_one_call(device, body, Dispatch(body).queue), flag, _SLICE_SECONDS)
        return partial(loop, device.stream) if loop else once(device, list(runs) * rounds)
    steps = native_steps(runs)(None)
    requests = [np.frombuffer(step.request, np.uint8) for step in steps]
    table = np.array([(s.function, r.ctypes.data) for s, r in zip(steps, requests, strict=True)], np.uintp)
    repeat = _repeat()
    return lambda: repeat(table.ctypes.data, len(steps), flag.handle, _SLICE_SECONDS)
