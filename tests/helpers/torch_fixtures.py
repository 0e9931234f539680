"""PyTorch with nothing compiled yet, on each device."""

import pytest

from helpers.support import need_device, need_module
from helpers.torch_cases import compiled


@pytest.fixture
def torch():
    torch = need_module("torch")
    torch.compiler.reset()
    torch.manual_seed(0)
    return torch


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    return need_device(request.param)


@pytest.fixture(params=["uncompiled", "aot_eager"])
def maybe_compiled(request, torch):
    return (lambda f: f) if request.param == "uncompiled" else compiled
