"""Calling a program as y = alpha A x + beta y, on the arrays of any library."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import numpy as np
from numpy import empty, ndarray

from tilewright.core.errors import InputError
from tilewright.operators.direct import Direct
from tilewright.operators.routes import adapted_program, queue_program, staged_program
from tilewright.operators.tracing import is_imported, is_tracing
from tilewright.runtime import forks
from tilewright.runtime.arrays import (
    GradientNeeded,
    Library,
    NumpyArrays,
    OpenclArrays,
    Shape,
    adopt,
    kind_of,
    library_of,
    require_untracked,
)
from tilewright.runtime.cpu import CpuProgram
from tilewright.runtime.device import Device, Executable

MOST_VECTORS = 32
"""The columns of a block that one pass over the matrix takes."""
_MOST_COLUMNS = 1 << 27
_ALIGNED = 16


class LinearOperator(ABC):
    """It has what SciPy's solvers ask of a linear operator: `shape`, `dtype` and `matvec`."""

    # So that `array @ op` is a plain TypeError, and not NumPy's attempt to make an array of us.
    __array_ufunc__ = None

    def __init__(self, device: Device, shape: tuple[int, int], dtype: np.dtype[Any]) -> None:
        """It is ready for calls after `_install`."""
        self._device, self._dtype = device, dtype
        self._y_shape: Shape = shape[:1]
        self._x_shape: Shape = shape[1:]
        self._vector_bytes = self._sizes(1)
        self._prepared: dict[Any, Executable] = {}
        self._lock = forks.reentrant_lock()

    @abstractmethod
    def _holding(self, count: int, alignment: int) -> Any:
        """Names the kernel for `count` vectors at addresses that are multiples of `alignment`."""

    @abstractmethod
    def _prepare(self, device: Device, holding: Any) -> Executable:
        """That kernel's program, on the operator's device or in another context of it."""

    @abstractmethod
    def _in_pytorch(self, x: Any, out: Any, alpha: Any, beta: Any) -> Any:
        """The call as PyTorch can follow it, for a tensor that is traced or wants a gradient."""

    def _install(self, programs: dict[Any, Executable]) -> None:
        """Replaces every program. They are keyed by `_holding`, and include the one for one vector."""
        with self._lock:
            self._prepared = programs
            self._on_queues: dict[Any, Executable] = {}
            self._program = program = self._block_program(1)
            self._routes: dict[type, tuple[Library, Executable]] = {}
            self._direct = (
                Direct(program, self.shape, self._dtype) if isinstance(program, CpuProgram) else None
            )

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

    def __call__(self, x: Any, out: Any = None, alpha: Any = 1.0, beta: Any = 0.0) -> Any:
        """Returns `alpha * A @ x + beta * out`: in `out` if given, else in a new array of x's kind.

        x is a vector, or a 2-D block with a vector in each column. With `beta=0`, what `out` held is
        ignored, NaNs included.
        """
        if type(x) is not ndarray and is_tracing():
            return self._in_pytorch(x, out, alpha, beta)
        if type(alpha) is not float or type(beta) is not float:
            alpha, beta = self._factor(alpha, "alpha"), self._factor(beta, "beta")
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
        x_shape, y_shape = self._x_shape, self._y_shape
        if is_block := x.ndim == 2:
            x_shape, y_shape = (*x_shape, x.shape[1]), (*y_shape, x.shape[1])
        try:
            source, x_at = x, library.locate(x, "x", x_shape)
        except GradientNeeded:
            if out is not None:
                raise
            return self._in_pytorch(x, out, alpha, beta)
        if out is None:
            target, y_at = library.empty(x, y_shape)
            out = target
        else:
            if type(out) is not type(x) and not self._same_library(library, out):
                if self._route(out):
                    raise InputError(
                        f"x is a {kind_of(x)} and out is a {kind_of(out)}; use one kind for both"
                    )
                self(x, adopt(out, "out", written=True)[0], alpha, beta)
                return out
            target, y_at = out, library.locate(out, "out", y_shape, True)
            x_bytes, y_bytes = self._sizes(x_shape[1]) if is_block else self._vector_bytes
            apart = type(x_at) is type(y_at) is int and not -x_bytes < x_at - y_at < y_bytes
            if not apart and x_bytes and y_bytes and library.overlap(x, out):
                raise InputError(
                    "out overlaps x, which would be overwritten while it is read; use another array"
                )
            if y_at is None:
                library.refuse_broadcast(out, "out")
                target = library.dense(out)
                y_at = library.locate(target, "out", y_shape)
        if x_at is None:
            source = library.dense(x)
            x_at = library.locate(source, "x", x_shape)
        if is_block and x_shape[1] != 1:
            if not x_shape[1]:
                return out
            in_place = self._device.info.kind == "cuda" and not isinstance(library, NumpyArrays)
            program = self._program_for(
                library, x_shape[1], math.gcd(x_at, y_at, _ALIGNED) if in_place else _ALIGNED
            )
        program(library.stream(source, target), x_at, y_at, alpha, beta)
        if target is not out:
            library.assign(out, target)
        return out

    __matmul__ = __call__

    @property
    def __torch_function__(self) -> Any:
        """Where torch.compile looks for the meaning of `op @ x`. Asking must not import PyTorch."""
        if not is_imported("torch._dynamo"):
            raise AttributeError("__torch_function__")
        from tilewright.operators.pytorch import reflected_matmul

        return reflected_matmul

    def matvec(self, x: Any) -> Any:
        """`A @ x`, as SciPy's solvers call it."""
        return self(np.asarray(x) if isinstance(x, np.matrix) else x)

    matmat = matvec

    def _factor(self, number: Any, name: str) -> complex:
        if type(number) is not float and type(number) is not int:
            require_untracked(number, name)
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            if self._dtype.kind == "c" and not isinstance(number, str):
                return complex(number)
            if not isinstance(number, str | bytes | np.complexfloating):
                return float(number)
        raise InputError(
            f"{name} must be a {'' if self._dtype.kind == 'c' else 'real '}number, not {number!r}"
        )

    def _sizes(self, count: int) -> tuple[int, int]:
        """The bytes of x and y."""
        row_bytes = count * self._dtype.itemsize
        return self._x_shape[0] * row_bytes, self._y_shape[0] * row_bytes

    def _same_library(self, library: Library, array: Any) -> bool:
        route = self._routes.get(type(array)) or self._route(array)
        return route is not None and type(route[0]) is type(library)

    def _route(self, array: Any) -> tuple[Library, Executable] | None:
        library = library_of(array, self._device.info, self._dtype)
        if library is None:
            return None
        with self._lock:
            # Subclasses share their library's route, and with it its buffers.
            route = self._routes.get(library.kind) or (library, self._program_for(library))
            self._routes[library.kind] = self._routes[type(array)] = route
        return route

    def _block_program(self, count: int, alignment: int = _ALIGNED) -> Executable:
        """For `count` vectors in the device's own memory."""
        if count > _MOST_COLUMNS:
            raise InputError(f"x has {count:,} columns, and the limit is {_MOST_COLUMNS:,}")
        holding = self._holding(count, alignment)
        with self._lock:
            if holding not in self._prepared:
                self._prepared[holding] = self._prepare(self._device, holding)
            return adapted_program(self._prepared[holding], self._dtype.kind == "c", count, MOST_VECTORS)

    def _program_for(self, library: Library, count: int = 1, alignment: int = _ALIGNED) -> Executable:
        if isinstance(library, OpenclArrays):
            holding = self._holding(count, alignment)
            with self._lock:
                program = self._on_queues.setdefault(
                    holding, queue_program(self._device, self._prepare, holding)
                )
            return adapted_program(program, self._dtype.kind == "c", count, MOST_VECTORS)
        program = self._block_program(count, alignment)
        if isinstance(library, NumpyArrays) and self._device.info.kind != "cpu":
            return staged_program(self._device, program, *self._sizes(count))
        return program
