"""`tvm.testing`."""

from typing import Any

import numpy as np

from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.runtime import enabled
from tilewright.compat.tvm.testing import marks
from tilewright.compat.tvm.testing.marks import (
    enabled_targets,
    exclude_targets,
    fixture,
    known_failing_targets,
    parameter,
    parametrize_targets,
    requires_package,
)
from tilewright.compat.tvm.testing.runner import main

__all__ = [
    "assert_allclose",
    "device_enabled",
    "enabled_targets",
    "exclude_targets",
    "fixture",
    "known_failing_targets",
    "main",
    "parameter",
    "parametrize_targets",
    "requires_package",
]
__getattr__ = missing_names("tvm.testing")

globals().update(marks.REQUIREMENTS)
device_enabled = enabled


def assert_allclose(actual: Any, desired: Any, rtol: float = 1e-7, atol: float = 1e-7) -> None:
    """NumPy's, except that arrays must have one shape and `atol` is not 0."""
    actual, desired = np.asarray(actual), np.asarray(desired)
    if desired.ndim:
        np.testing.assert_equal(actual.shape, desired.shape, "the shapes differ")
    np.testing.assert_allclose(actual, desired, rtol=rtol, atol=atol)
