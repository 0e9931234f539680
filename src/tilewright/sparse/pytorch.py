"""The sparse operator under `torch.compile` and autograd. `operators/pytorch.py` says when to import it."""

from typing import Any

import torch

from tilewright.core.errors import InputError
from tilewright.operators.pytorch import (
    Product,
    allocate,
    host_step,
    screened,
    step,
    untracked,
    wants_gradient,
)
from tilewright.operators.tracing import enrolled
from tilewright.sparse.operator import SparseOperator


@step
def sparse_product(operator: SparseOperator, x: Any, out: Any) -> None:
    operator(x, out)


@host_step
def sparse_gradient(operator: SparseOperator, gradient: Any, edition: Any, out: Any) -> None:
    if edition.item() != operator._edition.item():
        raise InputError(
            "update_values has changed the operator since this product, so its gradient would be wrong; "
            "run the backward pass first"
        )
    # On a real tensor, both conjugates cost nothing.
    operator.T(gradient.conj_physical(), out).conj_physical_()


class _SparseProduct(Product):
    @staticmethod
    def forward(ctx: Any, x: Any, key: int, rows: int, edition: Any) -> Any:
        y = _product(key, rows, x)
        Product.remember(ctx, key, y)
        ctx.save_for_backward(edition)
        ctx.shape = x.shape
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        Product.require_first_order()
        of_x = allocate(gradient, ctx.shape, gradient.dtype)
        sparse_gradient(ctx.key, [gradient.resolve_conj(), *ctx.saved_tensors], [of_x])
        return of_x, None, None, None


_tracked_product = _SparseProduct.entry()


def _product(key: int, rows: int, x: Any) -> Any:
    y = allocate(x, (rows, *x.shape[1:]), x.dtype)
    sparse_product(key, [x], [y])
    return y


def call(operator: SparseOperator, x: Any, out: Any, alpha: Any, beta: Any) -> Any:
    """PyTorch applies the factors, since a step would be compiled again for each value of theirs."""
    key, rows = operator._key, operator.shape[0]
    alpha, beta = _factor(operator, alpha, "alpha"), _factor(operator, beta, "beta")
    tensors = {name: each for name, each in (("alpha", alpha), ("beta", beta)) if torch.is_tensor(each)}
    # The compiler cannot pass a step the view that `conj` gives.
    x = screened({"x": x, "out": out, **tensors}, ["x"] if out is None else []).resolve_conj()
    if out is None:
        if not _equals(beta, 0):
            raise InputError("beta scales what `out` holds, and there is no `out`; pass one, or beta=0")
        if wants_gradient(x):
            y = _tracked_product(x, key, rows, torch.from_numpy(operator._edition))
        else:
            y = _product(key, rows, x)
        return y if _equals(alpha, 1) else alpha * y
    x, target, alpha, beta = untracked(x, out, alpha, beta)
    y = target if _equals(alpha, 1) and _equals(beta, 0) else allocate(out, out.shape, out.dtype)
    sparse_product(key, [x], [y])
    if y is not target:
        target.copy_(alpha * y + _scaled(beta, target))
    return out


def _factor(operator: SparseOperator, number: Any, name: str) -> Any:
    """A Python number, or a tensor of no axes. The compiler treats NumPy's scalars as tensors."""
    if isinstance(number, (int, float)):
        return number
    if hasattr(number, "shape"):
        tensor = torch.as_tensor(number)
        if tensor.numel() == 1 and (operator.dtype.kind == "c" or not tensor.is_complex()):
            return tensor.reshape(())
    return operator._factor(number, name)


def _equals(factor: Any, number: int) -> bool:
    return not torch.is_tensor(factor) and factor == number


def _scaled(beta: Any, out: Any) -> Any:
    """A beta of 0 hides NaNs."""
    if torch.is_tensor(beta):
        return torch.where(beta == 0, 0, beta * out)
    return 0 if beta == 0 else beta * out


def _make_transpose(key: int) -> None:
    _ = enrolled(key).T


make_transpose = torch.compiler.assume_constant_result(_make_transpose)
"""The compiler runs this at once, where it would trace another function."""
