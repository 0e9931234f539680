"""Dense products under `torch.compile` and autograd. `operators/pytorch.py` says when to import it."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.gemm.gradients import Role, derived
from tilewright.gemm.kinds import GeluOperator
from tilewright.gemm.lists import ListedOperator
from tilewright.gemm.operator import GemmOperator
from tilewright.operators.pytorch import Product, allocate, screened, step, untracked, wants_gradient

# A backward pass can be replayed after its operator has gone, and still writes to the scratch of these.
_captured: set[GemmOperator] = set()


@step
def gemm_product(operator: GemmOperator, a: Any, b: Any, first: Any, second: Any, out: Any) -> None:
    operator._product(a, b, out, first, second)


@step
def gemm_list(operator: ListedOperator, *matrices: Any) -> None:
    count = len(matrices) // 3
    operator(matrices[:count], matrices[count : 2 * count], matrices[2 * count :])


@step
def gemm_sums(operator: GemmOperator, a: Any, b: Any, out: Any) -> None:
    _derived(operator, "sums", a)._product(a, b, out)


@step
def gemm_gradient_a(operator: GemmOperator, gradient: Any, b: Any, group_ends: Any, out: Any) -> None:
    _derived(operator, "a", gradient)._product(gradient, b.mT, out, group_ends)


@step
def gemm_gradient_b(operator: GemmOperator, a: Any, gradient: Any, out: Any) -> None:
    product = _derived(operator, "b", a)
    # Here m is the depth of the sums, which no kernel can shorten.
    if missing := product.shape[2] - len(a):
        a, gradient = (torch.nn.functional.pad(each, (0, 0, 0, missing)) for each in (a, gradient))
    product._product(a.T, gradient, out)


def _derived(operator: GemmOperator, role: Role, rows: Any) -> GemmOperator:
    product = derived(operator._bucket_of(len(rows)), role, operator._least is not None and role != "b")
    if rows.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured.add(product)
    return product


class _GemmProduct(Product):
    """`first` is a bias if `gelu`, and otherwise the groups' ends or None."""

    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, first: Any, key: int, gelu: bool, *form: Any) -> Any:
        c = allocate(a, *form)
        gemm_product(key, [a, b, first, None], [c])
        Product.remember(ctx, key, c)
        ctx.save_for_backward(a if gelu or ctx.needs_input_grad[1] else None, b, first)
        ctx.gelu = gelu
        return c

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        Product.require_first_order()
        (a, b, first), (for_a, for_b, for_bias, *others) = ctx.saved_tensors, ctx.needs_input_grad
        of_a = of_b = of_bias = None
        if ctx.gelu:
            # The kernel never stores what went into GELU, so it is computed again.
            sums = allocate(a, gradient.shape, torch.float32)
            gemm_sums(ctx.key, [a, b], [sums])
            sums = sums if first is None else sums + first
            gradient = torch.ops.aten.gelu_backward(gradient.float(), sums, approximate="tanh")
            of_bias = gradient.sum(0).to(first.dtype) if for_bias else None
        gradient = gradient.to(b.dtype)
        if for_a:
            of_a = allocate(b, (gradient.shape[0], b.shape[-2]), b.dtype)
            gemm_gradient_a(ctx.key, [gradient, b, None if ctx.gelu else first], [of_a])
        if for_b:
            of_b = torch.empty_like(b)
            gemm_gradient_b(ctx.key, [a, gradient], [of_b])
        return of_a, of_b, of_bias, *[None] * len(others)


_tracked_product = _GemmProduct.entry()


def call(operator: GemmOperator, a: Any, b: Any, out: Any, first: Any, second: Any) -> Any:
    vectors = dict(zip(operator._vector_names, (first, second), strict=False))
    differentiable = operator._differentiable if out is None else ()
    a = screened({"a": a, "b": b, **vectors, "out": out}, differentiable)
    if out is None:
        shape, dtype, by_column = operator._result
        shape = shape if operator._least is None else (*a.shape[:1], shape[1])
        form = shape, getattr(torch, dtype), by_column
        if differentiable and wants_gradient(a, b, first):
            return _tracked_product(a, b, first, operator._key, isinstance(operator, GeluOperator), *form)
        out = allocate(a, *form)
    gemm_product(operator._key, untracked(a, b, first, second), untracked(out))
    return out


def call_list(
    operator: ListedOperator, a: Sequence[Any], b: Sequence[Any], out: Sequence[Any] | None
) -> list[Any]:
    lists = {"a": a, "b": b, "out": () if out is None else out}
    first = screened({f"{name}[{i}]": x for name, each in lists.items() for i, x in enumerate(each)})
    if out is None:
        _, dtype, by_column = operator._result
        shapes = [(*x.shape[:1], *y.shape[1:]) for x, y in zip(a, b, strict=True)]
        out = [allocate(first, shape, getattr(torch, dtype), by_column) for shape in shapes]
    gemm_list(operator._key, untracked(first, *a[1:], *b), untracked(*out))
    return list(out)
