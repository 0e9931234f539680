"""What `tune` returns for a sparse tensor that requires grad."""

import sys
from typing import Any

from tilewright.core.errors import InputError
from tilewright.operators.tracing import untraced
from tilewright.runtime.arrays import is_of
from tilewright.runtime.device import DeviceInfo
from tilewright.sparse.operator import SparseOperator
from tilewright.sparse.updating import Order


class LearnedOperator:
    """It keeps the tensor, and multiplies by the values that it has at each call. They get a gradient.

    It has no use for a copy of them, so whatever needs one is left to `detach()`.
    """

    __array_ufunc__ = None

    def __init__(
        self, operator: SparseOperator, tensor: Any, structure: Any = None, is_transposed: bool = False
    ) -> None:
        self._operator, self._tensor, self._is_transposed = operator, tensor, is_transposed
        self._structure = structure or [each.clone() for each in _structure_of(tensor)]
        self.shape = operator.shape[::-1] if is_transposed else operator.shape
        self.dtype, self.nnz, self.device, self.tuning = (
            operator.dtype,
            operator.nnz,
            operator.device,
            operator.tuning,
        )

    def _values(self) -> Any:
        """A checkpoint may have given the tensor other entries, which cannot be seen during a capture."""
        tensor = self._tensor.coalesce() if self._tensor.is_sparse else self._tensor
        is_captured = tensor.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing()
        pairs = zip(_structure_of(tensor), self._structure, strict=True)
        if not is_captured and not all(now.equal(then) for now, then in pairs):
            raise InputError("the tensor no longer has the entries that it was tuned with; tune it again")
        return tensor.values()

    @untraced
    def __call__(self, x: Any) -> Any:
        """`A @ x`, for a tensor x."""
        from tilewright.sparse.pytorch import call

        return call(self._operator, x, None, 1.0, 0.0, self._values(), self._is_transposed)

    __matmul__ = __call__

    def __rmatmul__(self, x: Any) -> Any:
        return self.T(x) if x.ndim == 1 else self.T(x.swapaxes(-1, -2)).mT

    @property
    def T(self) -> "LearnedOperator":
        return LearnedOperator(self._operator, self._tensor, self._structure, not self._is_transposed)

    def sddmm(self, U: Any, V: Any) -> Any:
        return (self._operator.T if self._is_transposed else self._operator).sddmm(U, V)

    def detach(self) -> SparseOperator:
        """An ordinary operator, with a copy of the present values."""
        copied = self._operator.__copy__()
        copied.update_values(self._values().detach())
        return copied.T if self._is_transposed else copied

    def __repr__(self) -> str:
        return f"<tilewright sparse operator with learned values, of shape {self.shape}, on {self.device}>"


def needs_gradient(matrix: Any) -> bool:
    return (
        is_of(matrix, "torch", "Tensor") and matrix.requires_grad and sys.modules["torch"].is_grad_enabled()
    )


def require_learnable(tensor: Any, order: Order | None, device: DeviceInfo) -> None:
    if order != Order() or (tensor.is_sparse and not tensor.is_coalesced()) or tensor.is_complex():
        raise InputError(
            "A requires grad, and so must be a real CSR tensor with sorted rows, or a coalesced COO tensor; "
            "convert it, or pass A.detach()"
        )
    if str(tensor.device) != device.name:
        raise InputError(
            f"A requires grad and is on {tensor.device}, so the operator must be too; pass that device"
        )


def _structure_of(tensor: Any) -> tuple[Any, ...]:
    tensor = tensor.detach()
    return (tensor._indices(),) if tensor.is_sparse else (tensor.crow_indices(), tensor.col_indices())
