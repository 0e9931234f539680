"""Gradients of dense products, and lists of them under `torch.compile`. See `operators/pytorch.py`."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.operators import pytorch
from tilewright.operators.pytorch import Product, allocate, launch, screened, step, untracked


@step
def gemm_list(operator: Any, *matrices: Any) -> None:
    count = len(matrices) // 3
    operator(matrices[:count], matrices[count : 2 * count], matrices[2 * count :])


@step
def gemm_sums(operator: Any, a: Any, b: Any, out: Any) -> None:
    operator._derived("sums", len(a))(a, b, out)


@step
def gemm_gradient_a(operator: Any, gradient: Any, b: Any, group_ends: Any, out: Any) -> None:
    vectors = () if group_ends is None else (group_ends,)
    operator._derived("a", len(gradient))(gradient, b.mT, *vectors, out)


@step
def gemm_gradient_b(operator: Any, a: Any, gradient: Any, out: Any) -> None:
    product = operator._derived("b", len(a))
    # Here m is the depth of the sums, which no kernel can shorten.
    if missing := product.shape[2] - len(a):
        a, gradient = (torch.nn.functional.pad(each, (0, 0, 0, missing)) for each in (a, gradient))
    product(a.T, gradient, out)


class _GemmProduct(Product):
    """`first` is a bias if `gelu`, and otherwise the groups' ends or None."""

    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, first: Any, key: int, gelu: bool, *layout: Any) -> Any:
        c = allocate(a, *layout)
        inputs = [a, b, first] if gelu or first is not None else [a, b]
        launch(key, "r" * len(inputs) + "w", [*inputs, c])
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


def call(operator: Any, arguments: Sequence[Any]) -> Any:
    def tracked(layout: Sequence[Any], a: Any, b: Any, *rest: Any) -> Any:
        # `rest` ends with `out`, which is None.
        return _tracked_product(a, b, rest[0], operator._key, "bias" in operator._differentiable, *layout)

    return pytorch.call(operator, arguments, tracked)


def call_list(operator: Any, a: Sequence[Any], b: Sequence[Any], out: Sequence[Any] | None) -> list[Any]:
    if not pytorch.are_tensors([*a, *b, *(out or ())]):
        return list(pytorch.outside_graph(operator, a, b, out))
    lists = {"a": a, "b": b, "out": () if out is None else out}
    first = screened({f"{name}[{i}]": x for name, each in lists.items() for i, x in enumerate(each)})
    if out is None:
        dtype, transposed = getattr(torch, operator._traced.result_dtype), operator._traced.result_transposed
        shapes = [(*x.shape[:1], *y.shape[1:]) for x, y in zip(a, b, strict=True)]
        out = [allocate(first, shape, dtype, transposed and len(shape) > 1) for shape in shapes]
    gemm_list(operator._key, untracked(first, *a[1:], *b), untracked(*out))
    return list(out)
