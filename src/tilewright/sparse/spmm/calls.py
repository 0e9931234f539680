"""A sparse operator's calls on blocks of vectors: which kernels take each, and in which form."""

import sys
import weakref
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.core.dtypes import DType, dtype_of
from tilewright.core.errors import InputError
from tilewright.operators.binding import WrongDType
from tilewright.operators.tracing import is_tracing, untraced
from tilewright.runtime.arrays import as_array, library_of
from tilewright.runtime.device import Device
from tilewright.sparse.problem import Matrix
from tilewright.sparse.scattering import Mirror
from tilewright.sparse.spmm.library import Library
from tilewright.sparse.spmm.operator import BlockOperator, Form
from tilewright.sparse.spmm.problem import BLOCK_DTYPES, FLOAT32, HALVES, Pattern, Problem
from tilewright.sparse.task import SpmvTask
from tilewright.sparse.vectors import suits_slices

_KEPT_CHOICES = 256


class BlockCalls:
    """The part of `SparseOperator` that deals with its library."""

    dtype: np.dtype[Any]
    _held: Matrix
    _device: Device
    _changing: Any
    _followers: weakref.WeakSet[Any]
    _task: Callable[[Matrix], SpmvTask]
    _mirror: Callable[[Any], Mirror]

    def __init__(self) -> None:
        self._block_operators: dict[Form, BlockOperator] = {}
        self._choices: dict[Hashable, BlockOperator | None] = {}

    @cached_property
    def _library(self) -> Library:
        held = self._held
        return Library(Pattern(held.rows, held.columns, held.indptr, held.indices), self._device)

    @cached_property
    def _values_in_order(self) -> Mirror:
        return self._mirror(np.arange(self._held.nnz, dtype=np.int32))

    def _block_operator(self, form: Form, owner: Any = None) -> BlockOperator:
        with self._changing:
            if owner is None and (known := self._block_operators.get(form)):
                return known
            made = BlockOperator(
                form, self._library, None if form.value_dtype else self._values_in_order, owner
            )
            self._followers.add(made)
            return made if owner is not None else self._block_operators.setdefault(form, made)

    def _product_form(self, x: Any, out: Any, values: Any = None, transposed: bool = False) -> Form | None:
        """None if the call is for the matrix's own packed designs, or needs another dtype."""
        dtype, leading, own = dtype_of(x.dtype), max(len(x.shape) - 2, 0), dtype_of(self.dtype)
        if values is not None:
            given = dtype_of(values.dtype)
            value_dtype = (
                given if given == FLOAT32 and dtype in HALVES else _checked(dtype, "x", "with values=")
            )
            return Form("product", dtype.name, leading, value_dtype.name, len(values.shape) > 1, transposed)
        if leading and "c" in (self.dtype.kind, getattr(dtype.numpy, "kind", "")):
            raise InputError(
                f"x has shape {tuple(x.shape)}, and a complex block takes no leading axes; loop over them"
            )
        is_half = (
            dtype in HALVES and own == FLOAT32 and (out is None or getattr(out, "dtype", None) == x.dtype)
        )
        if is_half or (
            dtype == own and own in BLOCK_DTYPES and (leading or not self._takes_slices(x.shape[-1]))
        ):
            return Form("product", dtype.name, leading, "")
        return None

    def _takes_slices(self, k: int) -> bool:
        problem, task = Problem("product", dtype_of(self.dtype), k), self._task(self._held)
        if k < 2:
            return True
        self._library.recall(problem, task)
        return self._library.sliced[problem] if problem in self._library.sliced else suits_slices(task, k)

    def _product_operator(
        self, x: Any, out: Any, values: Any, transposed: bool = False
    ) -> BlockOperator | None:
        """For arrays of the libraries that we know."""
        shape = x.shape
        key: tuple[Any, ...] = x.dtype, len(shape), shape[-1:], getattr(out, "dtype", None), transposed
        if values is not None:
            key += values.dtype, len(values.shape)
        try:
            return self._choices[key]
        except KeyError:
            return self._choose(key, x, out, values, transposed)

    @untraced
    def _choose(self, key: Hashable, x: Any, out: Any, values: Any, transposed: bool) -> BlockOperator | None:
        if len(self._choices) > _KEPT_CHOICES:
            self._choices = {}
        form = self._product_form(x, out, values, transposed)
        chosen = self._choices[key] = form and self._block_operator(form)
        return chosen

    def _multiply_with_values(self, x: Any, arguments: tuple[Any, ...], values: Any, transposed: bool) -> Any:
        """`arguments` are the caller's own x, out, alpha and beta."""
        chosen: Any = self._product_operator(x, out := arguments[1], values, transposed)
        try:
            return chosen._call((*arguments, values))
        except WrongDType:
            dtypes = [
                dtype_of(as_array(each, "out").dtype) for each in (x, values, x if out is None else out)
            ]
            if dtypes[0] not in HALVES or dtypes[1] not in (dtypes[0], FLOAT32) or dtypes[2] != FLOAT32:
                raise
        x, values = (_as_float32(each) for each in (x, values))
        return self._multiply_with_values(x, (x, *arguments[1:]), values, transposed)

    def _multiply_by_heads(self, x: Any, values: Any, out: Any, transposed: bool) -> None:
        """x and out have the shape (rows, heads, k), and each head has its own values."""
        dtype, value_dtype = (_checked(dtype_of(each.dtype), "x", "in a graph").name for each in (x, values))
        form = Form("product", dtype, 1, value_dtype, True, transposed, is_interleaved=True)
        self._block_operator(form)._call((x, out, 1.0, 0.0, values))

    def _sample_by_heads(self, u: Any, v: Any, out: Any) -> None:
        form = Form("sddmm", dtype_of(u.dtype).name, 1, dtype_of(out.dtype).name, True, is_interleaved=True)
        self._block_operator(form)._call((u, v, out))

    def sddmm(self, U: Any, V: Any, out: Any = None) -> Any:
        """The sampled product: `U[i] . V[j]` for each entry (i, j). The matrix's values play no part.

        Args:
            U, V: Blocks of one real dtype, of the shapes `(..., rows, k)` and `(..., columns, k)`.
            out: For the result. It may be float32 if the blocks are of 16 bits.

        Returns:
            An array of shape `(..., nnz)`, in the order of `op.tocsr().data`.

        Example:
            scores = op.sddmm(queries, keys)
            y = op(x, values=scores)
        """
        if is_tracing() or needs_pytorch(U, V):
            from tilewright.sparse.pytorch import sddmm

            return sddmm(self, U, V, out)
        return self._sample(U, V, out)

    def _sample(self, given: Any, right: Any, out: Any) -> Any:
        left = as_array(given, "U")
        dtype = _checked(dtype_of(left.dtype), "U", "in sddmm")
        is_wider = out is not None and dtype in HALVES and dtype_of(as_array(out, "out").dtype) == FLOAT32
        form = Form(
            "sddmm", dtype.name, max(len(left.shape) - 2, 0), (FLOAT32 if is_wider else dtype).name, True
        )
        return (self._block_operators.get(form) or self._block_operator(form))._call((given, right, out))


def _as_float32(array: Any) -> Any:
    library = library_of(array)
    assert library is not None
    return library.cast(array, FLOAT32)


def _checked(dtype: DType, name: str, when: str) -> DType:
    if dtype not in BLOCK_DTYPES:
        raise InputError(f"{name} is {dtype}, and {when} it must be float16, bfloat16, float32 or float64")
    return dtype


def needs_pytorch(first: Any, second: Any) -> bool:
    """Whether either is a tensor that wants a gradient, or that autocast would convert."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    for each in first, second:
        if isinstance(each, torch.Tensor):
            if each.requires_grad and torch.is_grad_enabled():
                return True
            if each.dtype == torch.float32 and torch.is_autocast_enabled("cuda" if each.is_cuda else "cpu"):
                return True
    return False
