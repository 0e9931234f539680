"""`tilewright.PythonKernel`."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from tilewright.core.errors import InputError


class PythonKernel:
    """A callable whose parameters arrive as keywords: `launch(*args, **config)`.

    Args:
        launch: It gets arrays of the library that `args` are of, and writes or returns its results.
        warm_up: Seconds that a configuration's first call may take beyond `timeout`. Time spent in imports
            and in the compilers of Triton, Numba, CuPy and PyTorch does not count.
        graph: False times GPU work on the host's clock, with its launch overhead, and never in a CUDA graph.

    Example:
        kernel = tw.PythonKernel(lambda y, x, BLOCK: scale[(len(x) // BLOCK,)](y, x, BLOCK))
        result = tw.tune(kernel, {"BLOCK": [256, 1024]}, args=[y, x], expected={0: 2 * x})
    """

    def __init__(self, launch: Callable[..., Any], *, warm_up: float = 5.0, graph: bool = True) -> None:
        if not callable(launch):
            raise InputError(f"PythonKernel takes a function launch(*args, **config), not {launch!r:.60}")
        if not isinstance(warm_up, Real) or not 0 <= float(warm_up) < math.inf:
            raise InputError(f"warm_up must be a number of seconds, 0 or more, not {warm_up!r}")
        self.launch: Callable[..., Any] = launch
        self.warm_up: float = float(warm_up)
        self.graph: bool = bool(graph)
        self.name: str = str(getattr(getattr(launch, "func", launch), "__name__", type(launch).__name__))

    def __repr__(self) -> str:
        return f"PythonKernel({self.name})"
