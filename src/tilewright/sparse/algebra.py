"""A sparse operator as SciPy's `LinearOperator`: products from either side, adjoints, multiples and sums.

SciPy's own combinations turn every array into NumPy's. These keep a tensor a tensor, and leave it on its
device.
"""

from collections.abc import Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from tilewright.core.errors import InputError
from tilewright.operators.tracing import is_imported, is_tracing
from tilewright.runtime.arrays import adopt, is_array, returned_as

_SPARSE = sp.sparray, sp.spmatrix
_NOT_ARRAYS: tuple[Any, ...] = LinearOperator, *_SPARSE
_Base: Any = LinearOperator


class MatrixAlgebra(_Base):  # type: ignore[misc]
    """A subclass has `__call__`, `_is_complex`, `_transpose` and `tocsr`."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, int]) -> None:
        _Base.__init__(self, dtype, shape)

    def __matmul__(self, x: Any) -> Any:
        if not isinstance(x, _NOT_ARRAYS):
            # By name, which saves a tenth of a small product's time.
            return self.__call__(x)
        _require_chained(self, x)
        return self.tocsr() @ x if isinstance(x, _SPARSE) else super().dot(x)

    def __rmatmul__(self, x: Any) -> Any:
        """`x @ A`, for a vector or a block with a vector in each row."""
        if isinstance(x, _NOT_ARRAYS):
            _require_chained(x, self)
            return x @ self.tocsr() if isinstance(x, _SPARSE) else LinearOperator.dot(x, self)
        if not hasattr(type(x), "T"):
            return returned_as(x, adopt(x, "x") @ self)
        if x.ndim not in (1, 2) or x.shape[-1] != self.shape[0]:
            raise InputError(f"x has shape {tuple(x.shape)}, and x @ op needs a last axis of {self.shape[0]}")
        return self.T(x) if x.ndim == 1 else self.T(x.T).T

    def matvec(self, x: Any) -> Any:
        """`A @ x`, as SciPy's solvers call it."""
        return self @ x

    def rmatvec(self, x: Any) -> Any:
        """`A^H @ x`, as SciPy's `lsqr`, `bicg` and `svds` need it."""
        return _conjugated_product(self.T, x)

    matmat = _matvec = _matmat = matvec
    rmatmat = _rmatvec = _rmatmat = rmatvec

    def dot(self, x: Any) -> Any:
        """`A @ x`, or for a number a multiple of A."""
        return self._times(x) if isinstance(x, Number) else self @ x

    __mul__ = dot

    def __rmul__(self, x: Any) -> Any:
        return self._times(x) if isinstance(x, Number) else self.__rmatmul__(x)

    def __truediv__(self, number: Any) -> Any:
        return self._times(1 / number) if isinstance(number, Number) else NotImplemented  # type: ignore[operator]

    def __neg__(self) -> Any:
        return self._times(-1)

    def __add__(self, other: Any) -> Any:
        if not (isinstance(other, _NOT_ARRAYS) or type(other) is np.ndarray):
            return NotImplemented
        if other.shape != self.shape:
            raise InputError(f"cannot add operators of the shapes {self.shape} and {other.shape}")
        if isinstance(other, MatrixAlgebra):
            return Combination([*self._terms(), *other._terms()])
        return super().__add__(aslinearoperator(other))

    __radd__ = __add__

    def __rsub__(self, other: Any) -> Any:
        return (-self).__add__(other)

    def _adjoint(self) -> Any:
        if not self._is_complex:
            return self.T
        return Combination(
            [Term(factor.conjugate(), of.T, not conjugated) for factor, of, conjugated in self._terms()]
        )

    def diagonal(self, k: int = 0) -> Any:
        """The k-th diagonal, as a NumPy array."""
        return self.tocsr().diagonal(k)

    def _terms(self) -> Sequence["Term"]:
        return [Term(1, self)]

    def _times(self, number: Any) -> "Combination":
        # A Python number leaves the dtype as it is, and suits every library's arrays.
        factor = number.item() if isinstance(number, np.generic) else number
        return Combination(
            [Term(factor * own, of, is_conjugated) for own, of, is_conjugated in self._terms()]
        )

    @property
    def __torch_function__(self) -> Any:
        """Where torch.compile looks for the meaning of `op @ x`. Asking must not import PyTorch."""
        if not is_imported("torch._dynamo"):
            raise AttributeError("__torch_function__")
        from tilewright.operators.pytorch import reflected_matmul

        return reflected_matmul


class Term(NamedTuple):
    factor: Any
    operator: Any
    is_conjugated: bool = False


class Combination(MatrixAlgebra):
    """A sum of multiples of tuned operators, which it calls in turn. It follows their new values."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self._own_terms, self.shape = terms, terms[0].operator.shape
        # torch.compile cannot follow NumPy's rules, and needs no dtype.
        if not is_tracing():
            super().__init__(
                np.result_type(*(each for term in terms for each in (term.operator.dtype, term.factor))),
                self.shape,
            )

    @property
    def _is_complex(self) -> bool:
        return any(isinstance(term.factor, complex) or term.operator._is_complex for term in self._own_terms)

    def __reduce__(self) -> tuple[Any, ...]:
        return Combination, (self._own_terms,)

    def _terms(self) -> Sequence[Term]:
        return self._own_terms

    def __call__(self, x: Any) -> Any:
        if not hasattr(x, "conj"):
            return returned_as(x, self(adopt(x, "x")))
        total = None
        for factor, operator, is_conjugated in self._own_terms:
            if x.ndim > 1 and not is_conjugated and isinstance(factor, int | float):
                # A block of 16 bits could overflow before the factor.
                product = operator(x, alpha=factor)
            else:
                product = _conjugated_product(operator, x) if is_conjugated else operator(x)
                product = product if factor == 1 else factor * product
            total = product if total is None else total + product
        return total

    def _transpose(self) -> "Combination":
        return Combination(
            [Term(factor, of.T, is_conjugated) for factor, of, is_conjugated in self._own_terms]
        )

    def tocsr(self) -> Any:
        first, *others = (
            factor * (operator.tocsr().conj() if is_conjugated else operator.tocsr())
            for factor, operator, is_conjugated in self._own_terms
        )
        return sum(others, first)


def _require_chained(left: Any, right: Any) -> None:
    if left.shape[-1] != right.shape[0]:
        raise InputError(f"cannot multiply the shapes {left.shape} and {right.shape}")


def _conjugated_product(operator: Any, x: Any) -> Any:
    """`conj(A) @ x`."""
    if not operator._is_complex:
        return operator @ x
    if hasattr(x, "conj") or is_array(x):
        return (operator @ x.conj()).conj()
    return returned_as(x, _conjugated_product(operator, adopt(x, "x")))
