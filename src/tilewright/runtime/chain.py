"""Programs that take no arguments and have no scratch, run one after another by one call into C."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from tilewright.runtime.cpu import load_library
from tilewright.runtime.device import Device, Executable, Stream, Work
from tilewright.runtime.sources import PRELUDES, read_source

_STREAMS_KEPT = 64


@cache
def _runner() -> Any:
    return load_library(read_source(PRELUDES / "chain.c"), []).run_chain


def chained(device: Device, programs: Sequence[Executable]) -> Work:
    run_chain = _runner()

    @lru_cache(_STREAMS_KEPT)
    def packed(stream: Stream) -> tuple[bytes, object]:
        """The `chain_t` of `chain.c`, and the requests that it points to."""
        natives = [native for program in programs if (native := device.in_c(program, stream))]
        assert len(natives) == len(programs)
        steps = [step for native in natives for step in native.steps]
        requests = [ctypes.create_string_buffer(request) for _, request in steps]
        chain = struct.pack("2N", len(steps), any(native.has_status for native in natives))
        pairs = zip((function for function, _ in steps), map(ctypes.addressof, requests), strict=True)
        return chain + b"".join(struct.pack("2P", *pair) for pair in pairs), requests

    def run(stream: Stream) -> None:
        chain, _requests = packed(stream)
        if status := run_chain(chain):
            raise device.failure(status)

    return run
