"""From the arrays of a call to what a program takes."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.errors import InputError
from tilewright.gemm.operand import DTYPES, FLOATS, Operand, Shape
from tilewright.gemm.problem import TYPE_CODES, Form, Problem
from tilewright.runtime.arrays import Library, OpenclArrays, library_of
from tilewright.runtime.device import DeviceInfo, Stream

# What the GPU kernels' widest loads and stores ask of an address.
ALIGNED = 16


class Matrix(NamedTuple):
    """What an argument must be."""

    name: str
    shape: tuple[int, ...]
    stored: tuple[int, ...]
    """Its shape in memory."""
    turned: bool
    """Whether its last two axes change places between the two."""
    packed_as: str
    """Its layout, if that has blocks."""
    nbytes: int

    @classmethod
    def of(cls, name: str, operand: Operand, shape: Shape, front: tuple[int, ...] = ()) -> "Matrix":
        stored = *front, *operand.storage(shape).shape
        nbytes = math.prod(stored) * operand.itemsize
        if operand.blocked:
            return cls(name, stored, stored, False, str(operand).partition(":")[2], nbytes)
        return cls(name, (*front, *shape), stored, not operand.by_row, "", nbytes)


def matrices(problem: Problem, m: int) -> tuple[Matrix, Matrix, Matrix]:
    groups = (problem.groups,) * (problem.form == Form.SLICED)
    return (
        Matrix.of("a", problem.a, (m, problem.k)),
        Matrix.of("b", problem.b, (problem.k, problem.n), groups),
        Matrix.of("out", problem.c, (m, problem.n)),
    )


class Libraries(NamedTuple):
    """One kind of array, in each of the dtypes that an operator takes."""

    a: Library
    b: Library
    c: Library
    vectors: Mapping[Any, tuple[Library, int]]
    """By the library's own name for a dtype, with its code."""
    alignment: int

    @classmethod
    def of(cls, array: Any, problem: Problem, device: DeviceInfo) -> "Libraries | None":
        floats = [DTYPES[name] for name in FLOATS]
        of_vectors: list[np.dtype[Any]] = (
            [np.dtype(np.int32), np.dtype(np.int64)] if problem.grouped else floats
        )
        dtypes = [operand.numpy for operand in problem.operands] + of_vectors
        found = [library for dtype in dtypes if (library := library_of(array, device, dtype))]
        if not found:
            return None
        a, b, c, *others = found
        vectors = {
            library.dtype: (library, TYPE_CODES[dtype.name])
            for library, dtype in zip(others, of_vectors, strict=True)
        }
        return cls(a, b, c, vectors, ALIGNED * (device.kind == "cuda" and a.kind is not np.ndarray))

    def of_place(self, place: int) -> Library:
        return (self.a, self.b, self.c)[place]

    def vector(self, array: Any, name: str, length: int) -> tuple[Any, Any, int]:
        """The array or a copy of it that the kernel can read, its address, and its type's code."""
        if array.ndim != 1:
            raise InputError(f"{name} has shape {tuple(array.shape)}, and the operator needs ({length},)")
        if array.dtype not in self.vectors:
            raise InputError(f"{name} is {array.dtype}; convert it to {' or '.join(map(str, self.vectors))}")
        library, code = self.vectors[array.dtype]
        if (at := library.locate(array, name, (length,))) is None:
            array = library.dense(array)
            at = library.locate(array, name, (length,))
        return array, at, code

    def stream(self, inputs: Sequence[Any], output: Any) -> Stream:
        if type(self.a) is OpenclArrays:
            for each in inputs[1:]:
                self.a.stream(each, output)
        return self.a.stream(inputs[0], output)


def locate(library: Library, array: Any, matrix: Matrix, written: bool = False) -> tuple[Any, Any]:
    """The array as it should lie in memory, and its address if it does."""
    name, shape, stored, turned, packed_as, _ = matrix
    if turned:
        if array.shape != shape:
            raise library.refuse(array, name, shape)
        # A sparse tensor has no transpose, and `locate` says what is wrong with it.
        with suppress(NotImplementedError, RuntimeError):
            array = array.T if len(shape) == 2 else getattr(array, "permute", array.transpose)((0, 2, 1))
    elif packed_as and array.shape != shape and array.shape != (stored := (math.prod(stored),)):
        raise InputError(
            f"{name} has shape {tuple(array.shape)}, and the operator needs {shape}; "
            f"tilewright.gemm.pack(matrix, {packed_as!r}) gives that"
        )
    return array, library.locate(array, name, stored, written)


def reach(library: Library, array: Any, matrix: Matrix, alignment: int) -> tuple[Any, Any]:
    """An input or a copy of it that the kernel can read, and its address."""
    array, at = locate(library, array, matrix)
    if at is None or (alignment and at % alignment):
        array = library.dense(array)
        at = library.locate(array, matrix.name, array.shape)
    return array, at


def target_for(library: Library, out: Any, matrix: Matrix, alignment: int) -> tuple[Any, Any, Any]:
    """`out` as it should lie in memory; that or a new array for the kernel to write; and its address."""
    view, at = locate(library, out, matrix, True)
    if at is not None and not (alignment and at % alignment):
        return view, view, at
    library.refuse_broadcast(view, matrix.name)
    return view, *library.empty(out, tuple(view.shape))
