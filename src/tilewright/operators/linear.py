"""Calling a program as y = alpha A x + beta y, on the arrays of any library."""

import threading
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy import empty, ndarray

from tilewright.errors import InputError
from tilewright.operators.direct import Direct
from tilewright.operators.routes import queue_program, staged_program
from tilewright.runtime.arrays import Library, NumpyArrays, OpenclArrays, adopt, library_of
from tilewright.runtime.cpu import CpuProgram
from tilewright.runtime.device import Device, Program


class LinearOperator(ABC):
    """It has what SciPy's solvers ask of a linear operator: `shape`, `dtype` and `matvec`."""

    # So that `array @ op` is a plain TypeError, and not NumPy's attempt to make an array of us.
    __array_ufunc__ = None

    def __init__(
        self, device: Device, program: Program, shape: tuple[int, int], dtype: np.dtype[Any]
    ) -> None:
        self._device, self._program, self._dtype = device, program, dtype
        self._y_shape, self._x_shape = shape[:1], shape[1:]
        self._y_bytes, self._x_bytes = (size * dtype.itemsize for size in shape)
        self._routes: dict[type, tuple[Library, Program]] = {}
        self._lock = threading.Lock()
        self._direct = Direct(program, shape, dtype) if isinstance(program, CpuProgram) else None

    @abstractmethod
    def _prepare(self, device: Device) -> Program:
        """The same program in another context of the device."""

    @property
    def shape(self) -> tuple[int, int]:
        return self._y_shape[0], self._x_shape[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def device(self) -> str:
        """Its name, such as `cuda:0`."""
        return self._device.info.name

    def __call__(self, x: Any, out: Any = None, alpha: float = 1.0, beta: float = 0.0) -> Any:
        """Returns `alpha * A @ x + beta * out`: in `out` if given, else in a new array of x's kind.

        With `beta=0`, what `out` held is ignored, NaNs included.
        """
        if type(alpha) is not float or type(beta) is not float:
            alpha, beta = _real(alpha, "alpha"), _real(beta, "beta")
        if out is None and beta != 0:
            raise InputError("beta scales what `out` holds, and there is no `out`; pass one, or beta=0")
        if (direct := self._direct) is not None and type(x) is ndarray:
            y = empty(self._y_shape, self._dtype) if out is None else out
            if type(y) is ndarray and direct.product(x, y, alpha, beta):
                return y

        route = self._routes.get(type(x)) or self._route(x)
        if route is None:
            view, restore = adopt(x, "x")
            result = self(view, out, alpha, beta)
            return restore(result) if out is None else out
        library, program = route
        source, x_at = x, library.locate(x, "x", self._x_shape)
        if out is None:
            target, y_at = library.empty(x, self._y_shape)
            out = target
        else:
            if type(out) is not type(x) and not self._same_library(library, out):
                if self._route(out):
                    raise InputError(f"x is a {_kind(x)} and out is a {_kind(out)}; use one kind for both")
                self(x, adopt(out, "out", written=True)[0], alpha, beta)
                return out
            target, y_at = out, library.locate(out, "out", self._y_shape, True)
            apart = type(x_at) is type(y_at) is int and not -self._x_bytes < x_at - y_at < self._y_bytes
            if not apart and self._x_bytes and self._y_bytes and library.overlap(x, out):
                raise InputError(
                    "out overlaps x, which would be overwritten while it is read; use another array"
                )
            if y_at is None:
                if library.span(out)[1] == 0:
                    raise InputError("out repeats one element, as a broadcast array does; use a real array")
                target = library.dense(out)
                y_at = library.locate(target, "out", self._y_shape)
        if x_at is None:
            source = library.dense(x)
            x_at = library.locate(source, "x", self._x_shape)
        program(library.stream(source, target), x_at, y_at, alpha, beta)
        if target is not out:
            library.assign(out, target)
        return out

    __matmul__ = __call__

    def matvec(self, x: Any) -> Any:
        """`A @ x`, for a vector or for one column, as SciPy passes it."""
        if getattr(x, "ndim", 1) == 2 and x.shape[1] == 1:
            return self((np.asarray(x) if isinstance(x, np.matrix) else x)[:, 0])[:, None]
        return self(x)

    def _same_library(self, library: Library, array: Any) -> bool:
        route = self._routes.get(type(array)) or self._route(array)
        return route is not None and type(route[0]) is type(library)

    def _route(self, array: Any) -> tuple[Library, Program] | None:
        library = library_of(array, self._device.info, self._dtype)
        if library is None:
            return None
        with self._lock:
            # Subclasses share their library's route, and with it its buffers.
            route = self._routes.get(library.kind) or (library, self._program_for(library))
            self._routes[library.kind] = self._routes[type(array)] = route
        return route

    def _program_for(self, library: Library) -> Program:
        if isinstance(library, NumpyArrays) and self._device.info.kind != "cpu":
            return staged_program(self._device, self._program, self._x_bytes, self._y_bytes)
        if isinstance(library, OpenclArrays):
            return queue_program(self._device, self._prepare)
        return self._program


def _real(number: Any, name: str) -> float:
    try:
        if not isinstance(number, str | bytes | np.complexfloating):
            return float(number)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise InputError(f"{name} must be a real number, not {number!r}")


def _kind(array: Any) -> str:
    return f"{type(array).__module__}.{type(array).__name__}"
