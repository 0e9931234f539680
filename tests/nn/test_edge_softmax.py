"""The kernels of graph attention's weights."""

from unittest import mock

import pytest
from helpers.support import H100, need_device, need_module, oclgrind, sanitize

from tilewright.core.dtypes import DTYPES
from tilewright.runtime.registry import open_device


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("seed", range(12))
def test_weights_and_gradients_match_numpy_on_awkward_graphs(torch, device, seed):
    from fuzz.edge_softmax import run

    run(seed, open_device(device))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "is_backward"), [("float32", False), ("float64", True)])
def test_they_compile_for_cuda(torch, dtype, is_backward):
    from tilewright.nn.softmax_operator import Sizes, SoftmaxOperator

    nvrtc = need_module("tilewright.runtime.nvrtc", "nvrtc")
    operator = SoftmaxOperator(mock.Mock(info=H100), DTYPES[dtype], is_backward)
    for launch in operator._build(Sizes(100, 1000, 4, 1, 1)).launches:
        assert b"edge_softmax" in nvrtc.cubin(launch.kernel, "sm_90")


@pytest.mark.slow
def test_oclgrind_finds_no_race_and_no_access_out_of_bounds(torch):
    assert oclgrind("from fuzz.edge_softmax import *; run(2, open_device('opencl'))") == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(torch, tool):
    need_device("cuda")
    sanitize(tool, "fuzz.edge_softmax", "cuda")
