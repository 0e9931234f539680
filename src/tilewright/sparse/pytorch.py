"""The sparse operator under `torch.compile` and autograd. `operators/pytorch.py` says when to import it."""

from functools import partial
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
        y = _product(key, x, _result(x, rows))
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


def _multiply_with_values(operator: Any, x: Any, values: Any, out: Any, transposed: Any) -> None:
    operator._multiply(x, out, 1.0, 0.0, values, bool(transposed))


def _sample(operator: Any, u: Any, v: Any, out: Any) -> None:
    operator._sample(u, v, out)


_values_step, _sample_step = step(_multiply_with_values), step(_sample)


def _with_values(key: int, x: Any, values: Any, y: Any, transposed: bool = False) -> Any:
    _values_step(key, untracked(x, values), [y], [int(transposed)])
    return y


def _sampled(key: int, u: Any, v: Any, nnz: int, dtype: Any) -> Any:
    scores = allocate(u, (*u.shape[:-2], nnz), dtype)
    _sample_step(key, untracked(u, v), [scores])
    return scores


class _ProductWithValues(Product):
    @staticmethod
    def forward(ctx: Any, x: Any, values: Any, key: int, rows: int, transposed: bool) -> Any:
        y = _with_values(key, x, values, _result(x, rows), transposed)
        Product.remember(ctx, key, y)
        wants_x, wants_values = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if wants_values else None, values if wants_x else None)
        ctx.shapes, ctx.dtype, ctx.transposed = (x.shape, values.shape), values.dtype, transposed
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        Product.require_first_order()
        (x, values), (x_shape, values_shape), of_x, of_values = ctx.saved_tensors, ctx.shapes, None, None
        gradient = gradient.contiguous()
        if values is not None:
            of_x = allocate(gradient, x_shape, gradient.dtype)
            _with_values(ctx.key, gradient, values, of_x, not ctx.transposed)
        if x is not None:
            u, v = (x, gradient) if ctx.transposed else (gradient, x)
            is_shared = len(values_shape) == 1 and x.ndim > 2
            if is_shared:
                # One dot product then goes over the whole batch.
                u, v = (each.movedim(-2, 0).flatten(1) for each in (u, v))
            of_values = _sampled(ctx.key, u, v, values_shape[-1], ctx.dtype)
        return of_x, of_values, None, None, None


class _SampledProduct(Product):
    @staticmethod
    def forward(ctx: Any, u: Any, v: Any, key: int, nnz: int) -> Any:
        scores = _sampled(key, u, v, nnz, u.dtype)
        Product.remember(ctx, key, scores)
        wants_u, wants_v = ctx.needs_input_grad[:2]
        ctx.save_for_backward(u if wants_v else None, v if wants_u else None)
        ctx.shapes = u.shape, v.shape
        return scores

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        Product.require_first_order()
        (u, v), (u_shape, v_shape), gradient = ctx.saved_tensors, ctx.shapes, gradient.contiguous()
        of_u = None if v is None else _with_values(ctx.key, v, gradient, allocate(v, u_shape, v.dtype))
        of_v = None if u is None else _with_values(ctx.key, u, gradient, allocate(u, v_shape, u.dtype), True)
        return of_u, of_v, None, None


@step
def _multiply_by_heads(operator: Any, x: Any, values: Any, out: Any, transposed: Any) -> None:
    operator._multiply_by_heads(x, values, out, bool(transposed))


@step
def _sample_by_heads(operator: Any, u: Any, v: Any, out: Any) -> None:
    operator._sample_by_heads(u, v, out)


class _ProductByHeads(Product):
    @staticmethod
    def forward(ctx: Any, x: Any, values: Any, key: int) -> Any:
        _multiply_by_heads(key, untracked(x, values), [y := allocate(x, x.shape, x.dtype)], [0])
        Product.remember(ctx, key, y)
        ctx.save_for_backward(x, values)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        Product.require_first_order()
        (x, values), gradient, of_x, of_values = ctx.saved_tensors, gradient.contiguous(), None, None
        if ctx.needs_input_grad[0]:
            of_x = allocate(x, x.shape, x.dtype)
            _multiply_by_heads(ctx.key, untracked(gradient, values), [of_x], [1])
        if ctx.needs_input_grad[1]:
            of_values = allocate(values, values.shape, values.dtype)
            _sample_by_heads(ctx.key, untracked(gradient, x), [of_values])
        return of_x, of_values, None


_tracked_with_values, _tracked_sampled = _ProductWithValues.entry(), _SampledProduct.entry()
_tracked_by_heads = _ProductByHeads.entry()


def product_by_heads(operator: Any, x: Any, values: Any) -> Any:
    """For a square matrix: x and the result are (rows, heads, k), and `values` are (heads, entries)."""
    return _tracked_by_heads(screened({"x": x, "values": values}, ["x", "values"]), values, operator._key)


def _result(x: Any, rows: int) -> Any:
    return allocate(x, (*x.shape[:-2], rows, x.shape[-1]) if x.ndim > 1 else (rows,), x.dtype)


def _autocast(block: Any) -> Any:
    kind = block.device.type
    is_cast = block.ndim > 1 and block.dtype == torch.float32 and torch.is_autocast_enabled(kind)
    return block.to(torch.get_autocast_dtype(kind)) if is_cast else block


def sddmm(operator: Any, u: Any, v: Any, out: Any) -> Any:
    if not are_tensors([u, v, out]) and torch.compiler.is_dynamo_compiling():
        return outside_graph(operator.sddmm, u, v, out)
    u = screened({"U": u, "V": v, "out": out}, ["U", "V"] if out is None else [])
    if out is not None:
        _sample_step(operator._key, untracked(u, v), untracked(out))
        return out
    u, v = _autocast(u), _autocast(v)
    if wants_gradient(u, v):
        return _tracked_sampled(u, v, operator._key, operator.nnz)
    return _sampled(operator._key, u, v, operator.nnz, u.dtype)


def _product(key: int, x: Any, y: Any, values: Any = None, transposed: bool = False) -> Any:
    if values is not None:
        return _with_values(key, x, values, y, transposed)
    launch(key, "rwnn", (x, y, 1.0, 0.0))
    return y


def call(
    operator: Any, x: Any, out: Any, alpha: Any, beta: Any, values: Any = None, transposed: bool = False
) -> Any:
    """PyTorch applies the factors, so that they may be tensors on the device. `transposed` needs `values`."""
    if not are_tensors([x, out, values]):
        if torch.compiler.is_dynamo_compiling():
            return outside_graph(partial(operator, values=values), x, out, alpha, beta)
        screened({"x": x, "out": out, "values": values})
    if values is None:
        x, operator = _in_one_dtype(x, operator, out)
    elif out is None and values.dtype != torch.float64:
        x = _autocast(x)
    key, rows = operator._key, operator.shape[int(transposed)]
    alpha, beta = _factor(operator, alpha, 2), _factor(operator, beta, 3)
    if x.dtype == torch.float16 and x.ndim > 1 and not (_equals(alpha, 1) and _equals(beta, 0)):
        # The product might overflow before its factors are applied.
        wide, values = (None if each is None else each.float() for each in (out, values))
        with torch.autocast(x.device.type, enabled=False):
            y = call(operator, x.float(), wide, alpha, beta, values, transposed)
        return y.half() if out is None else out.copy_(y)
    tensors = {name: each for name, each in (("alpha", alpha), ("beta", beta)) if torch.is_tensor(each)}
    arrays = {"x": x, "out": out, "values": values, **tensors}
    # The compiler cannot pass a step the view that `conj` gives.
    x = screened(arrays, ["x", "values"] if out is None else []).resolve_conj()
    if out is None:
        if not _equals(beta, 0):
            raise InputError("beta scales what `out` holds, and there is no `out`; pass one, or beta=0")
        if not wants_gradient(x, values):
            y = _product(key, x, _result(x, rows), values, transposed)
        elif values is None:
            y = _tracked_product(x, key, rows, torch.from_numpy(operator._version))
        else:
            y = _tracked_with_values(x, values, key, rows, transposed)
        return y if _equals(alpha, 1) else alpha * y
    x, target, alpha, beta = untracked(x, out, alpha, beta)
    if _equals(alpha, 1) and _equals(beta, 0):
        _product(key, x, target, values)
    else:
        target.copy_(
            alpha * _product(key, x, allocate(out, out.shape, out.dtype), values) + _scaled(beta, target)
        )
    return out


def _in_one_dtype(x: Any, operator: Any, out: Any) -> tuple[Any, Any]:
    """A float32 operator takes blocks of 16 bits as they are."""
    own = getattr(torch, operator._traced.result_dtype)
    if own == torch.float32 and x.ndim > 1:
        x = _autocast(x) if out is None else x
        if x.dtype in (torch.float16, torch.bfloat16) and (out is None or out.dtype == x.dtype):
            return x, operator
    if x.dtype != own and (name := _widened(index(operator._key), x.dtype)):
        return x.to(getattr(torch, name)), operator._wider.get(name, operator)
    return x, operator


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
