"""`tvm.testing`."""

from typing import Any

import numpy as np

from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.runtime import Device, device, enabled

__getattr__ = missing_names("tvm.testing")

device_enabled = enabled


def assert_allclose(actual: Any, desired: Any, rtol: float = 1e-7, atol: float = 1e-7) -> None:
    """NumPy's, except that arrays must have one shape and `atol` is not 0."""
    actual, desired = np.asarray(actual), np.asarray(desired)
    if desired.ndim:
        np.testing.assert_equal(actual.shape, desired.shape, "the shapes differ")
    np.testing.assert_allclose(actual, desired, rtol=rtol, atol=atol)


def enabled_targets() -> list[tuple[str, Device]]:
    return [(target, device(target)) for target in ("llvm", "cuda", "opencl") if enabled(target)]
