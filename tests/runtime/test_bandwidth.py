"""The kernel behind the cache roof."""

import numpy as np
import pytest
from helpers.support import H100, need_module

from tilewright.runtime import host
from tilewright.runtime.bandwidth import rereading
from tilewright.runtime.registry import open_device


@pytest.mark.parametrize("asked", [1, 3_000_000])
def test_rereading_reaches_all_the_bytes_that_are_counted_and_no_others(device, asked):
    target = open_device(device)
    launch, nbytes, _ = rereading(target.info, asked)
    assert asked == 1 or 0.98 * asked < nbytes <= asked
    program, count = target.prepare([launch]), nbytes // 4

    def is_read(word):
        data, found = host.aligned_bytes(nbytes + 4, np.zeros).view(np.uint32), np.zeros(1, np.uint32)
        data[word] = 7
        buffers = target.upload(data), target.zeros(4)
        program(target.stream, *(each.handle for each in buffers), 7)
        target.read(buffers[1], found)
        return bool(found[0])

    assert all(map(is_read, [0, count // 3, count // 2 + 17, count - 1]))
    assert not is_read(count)


def test_rereading_compiles_for_an_h100():
    nvrtc = need_module("tilewright.runtime.nvrtc")
    assert b"reread" in nvrtc.cubin(rereading(H100, 1 << 23).launch.kernel, "sm_90a")
