"""`tvm.testing.plugin`: gives pytest the fixtures `target` and `dev`."""

from typing import Any

import pytest

from tilewright.compat.tvm.runtime import Device, device
from tilewright.compat.tvm.testing.marks import TARGETS, runs_here


@pytest.fixture(params=TARGETS)
def target(request: Any) -> Any:
    if not runs_here(request.param):
        pytest.skip(f"needs {request.param}")
    return request.param


@pytest.fixture
def dev(target: Any) -> Device:
    return device(target)
