"""The sparse operator under `torch.compile` and autograd. `operators/pytorch.py` says when to import it."""

from operator import index
from typing import Any

import torch

from tilewright.core.dtypes import dtype_of
from tilewright.core.errors import InputError
from tilewright.operators.pytorch import (
    Product,
    allocate,
    are_tensors,
    launch,
    outside_graph,
    screened,
    step,
    untracked,
    wants_gradient,
)
from tilewright.operators.scalars import checked_number
from tilewright.operators.tracing import enrolled


def _sparse_gradient(operator: Any, gradient: Any, version: Any, out: Any) -> None:
    if version.item() != operator._version.item():
        raise InputError(
            "update_values has changed the operator since this product, so its gradient would be wrong; "
            "run the backward pass first"
        )
    # On a real tensor, both conjugates cost nothing.
    operator.T(gradient.conj_physical(), out).conj_physical_()


_gradient_step = step(_sparse_gradient, on_host=True)


class _SparseProduct(Product):
    @staticmethod
    def forward(ctx: Any, x: Any, key: int, rows: int, version: Any) -> Any:
        y = _product(key, x, allocate(x, (rows, *x.shape[1:]), x.dtype))
        Product.remember(ctx, key, y)
        ctx.save_for_backward(version)
        ctx.shape = x.shape
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        Product.require_first_order()
        of_x = allocate(gradient, ctx.shape, gradient.dtype)
        _gradient_step(ctx.key, [gradient.resolve_conj(), *ctx.saved_tensors], [of_x])
        return of_x, None, None, None


_tracked_product = _SparseProduct.entry()


def _product(key: int, x: Any, y: Any) -> Any:
    launch(key, "rwnn", (x, y, 1.0, 0.0))
    return y


def call(operator: Any, x: Any, out: Any, alpha: Any, beta: Any) -> Any:
    """PyTorch applies the factors, so that they may be tensors on the device."""
    if not are_tensors([x, out]) and torch.compiler.is_dynamo_compiling():
        return outside_graph(operator, x, out, alpha, beta)
    if x.dtype != getattr(torch, operator._traced.result_dtype) and (
        name := _widened(index(operator._key), x.dtype)
    ):
        x, operator = x.to(getattr(torch, name)), operator._wider.get(name, operator)
    key, rows = operator._key, operator.shape[0]
    alpha, beta = _factor(operator, alpha, 2), _factor(operator, beta, 3)
    tensors = {name: each for name, each in (("alpha", alpha), ("beta", beta)) if torch.is_tensor(each)}
    # The compiler cannot pass a step the view that `conj` gives.
    x = screened({"x": x, "out": out, **tensors}, ["x"] if out is None else []).resolve_conj()
    if out is None:
        if not _equals(beta, 0):
            raise InputError("beta scales what `out` holds, and there is no `out`; pass one, or beta=0")
        if wants_gradient(x):
            y = _tracked_product(x, key, rows, torch.from_numpy(operator._version))
        else:
            y = _product(key, x, allocate(x, (rows, *x.shape[1:]), x.dtype))
        return y if _equals(alpha, 1) else alpha * y
    x, target, alpha, beta = untracked(x, out, alpha, beta)
    if _equals(alpha, 1) and _equals(beta, 0):
        _product(key, x, target)
    else:
        target.copy_(alpha * _product(key, x, allocate(out, out.shape, out.dtype)) + _scaled(beta, target))
    return out


def _factor(operator: Any, number: Any, position: int) -> Any:
    """A Python number, or a tensor of no axes. The compiler treats NumPy's scalars as tensors."""
    if isinstance(number, (int, float)):
        return number
    if hasattr(number, "shape"):
        tensor = torch.as_tensor(number)
        if tensor.numel() == 1 and (operator.dtype.kind == "c" or not tensor.is_complex()):
            return tensor.reshape(())
    if isinstance(number, complex) and operator.dtype.kind == "c":
        return number
    return checked_number(operator._signature.parameters[position], number)


def _equals(factor: Any, number: int) -> bool:
    return not torch.is_tensor(factor) and factor == number


def _scaled(beta: Any, out: Any) -> Any:
    """A beta of 0 hides NaNs."""
    if torch.is_tensor(beta):
        return torch.where(beta == 0, 0, beta * out)
    return 0 if beta == 0 else beta * out


# The compiler runs these two at once, where it would trace other functions.


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def make_transpose(key: int) -> None:
    _ = enrolled(key).T


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _widened(key: int, dtype: Any) -> str:
    """The name of the dtype in which the product is done, once there is an operator for it; or nothing."""
    wider = enrolled(key)._widened(dtype_of(dtype))
    return "" if wider is None else str(wider.dtype.name)
