"""Gradients of dense products, and lists of them under `torch.compile`. See `operators/pytorch.py`."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.ir.derivatives import derivative
from tilewright.ir.on_arrays import evaluate_on_arrays
from tilewright.operators import pytorch
from tilewright.operators.pytorch import Product, allocate, launch, screened, step, untracked


@step
def gemm_list(operator: Any, *matrices: Any) -> None:
    count = len(matrices) // 3
    operator(matrices[:count], matrices[count : 2 * count], matrices[2 * count :])


@step
def gemm_epilogue_gradients(operator: Any, gradient: Any, a: Any, b: Any, *arrays: Any) -> None:
    """`arrays` are the extras, the gradient of A B, and the extras' own, each empty if not wanted."""
    problem, count = operator._problem, len(arrays) // 2
    epilogue, extras, results = problem.epilogue, arrays[:count], arrays[count:]
    pairs = [epilogue.sums, *map(epilogue.variables_of, range(count))]
    slopes = {
        each: derivative(epilogue.expression, each)
        for pair, result in zip(pairs, results, strict=True)
        for each in pair
        if result.numel()
    }
    gradient, shape = gradient.float(), results[0].shape
    # The kernel never stores what went into its epilogue, so that is computed again if a slope needs it.
    needs_sums = any(not slope.variables.isdisjoint(epilogue.sums) for slope in slopes.values())
    sums = (
        operator._derived("sums", shape[-2])(a, b)
        if needs_sums and gradient.numel()
        else gradient.new_zeros(()).expand(shape)
    )
    axes = ["mn", *(extra.axes for extra in problem.extras)]
    given = [
        gradient.new_full((), extra.absent).expand(problem.shape_of(extra, shape[-2]))
        if array is None
        else array
        for extra, array in zip(problem.extras, extras, strict=True)
    ]
    values: dict[Any, Any] = {}
    for pair, array, own in zip(pairs, [sums, *given], axes, strict=True):
        values |= {each: _along(array, own)[..., half :: len(pair)].float() for half, each in enumerate(pair)}
    found = dict(zip(slopes, evaluate_on_arrays(list(slopes.values()), values, torch), strict=True))
    for pair, result, own in zip(pairs, results, axes, strict=True):
        for half, each in enumerate(pair if result.numel() else ()):
            part = _along(result, own)[..., half :: len(pair)]
            part.copy_((gradient * found[each]).sum_to_size(part.shape))


def _along(array: Any, axes: str) -> Any:
    """A view that broadcasts against C."""
    return array if axes == "mn" else array.unsqueeze(-1 if axes == "m" else -2)


@step
def gemm_gradient_a(operator: Any, gradient: Any, b: Any, group_ends: Any, out: Any) -> None:
    vectors = () if group_ends is None else (group_ends,)
    operator._derived("a", gradient.shape[-2])(gradient, b.mT, *vectors, out)


@step
def gemm_gradient_b(operator: Any, a: Any, gradient: Any, out: Any) -> None:
    product = operator._derived("b", a.shape[-2])
    # Here m is the depth of the sums, which no kernel can shorten.
    if missing := product.shape[2] - a.shape[-2]:
        a, gradient = (torch.nn.functional.pad(each, (0, 0, 0, missing)) for each in (a, gradient))
    product(a.mT, gradient, out)


class _GemmProduct(Product):
    """`arrays` are the extras if it has an epilogue, and otherwise any groups' ends."""

    @staticmethod
    def forward(ctx: Any, key: int, has_epilogue: bool, layout: Any, a: Any, b: Any, *arrays: Any) -> Any:
        c = allocate(a, *layout)
        launch(key, "rr" + "r" * len(arrays) + "w", [a, b, *arrays, c])
        Product.remember(ctx, key, c)
        ctx.save_for_backward(a if has_epilogue or ctx.needs_input_grad[4] else None, b, *arrays)
        ctx.has_epilogue = has_epilogue
        return c

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        Product.require_first_order()
        (a, b, *arrays), (for_a, for_b, *for_arrays) = ctx.saved_tensors, ctx.needs_input_grad[3:]
        of_a = of_b = None
        of_arrays, rows = [None] * len(arrays), gradient.shape[:-1]
        if ctx.has_epilogue:
            of_sums = allocate(b, (*rows, b.shape[-1]), b.dtype)
            of_arrays = [
                allocate(b, each.shape, each.dtype) if wanted else b.new_empty(0)
                for each, wanted in zip(arrays, for_arrays, strict=True)
            ]
            gemm_epilogue_gradients(ctx.key, [gradient, a, b, *arrays], [of_sums, *of_arrays])
            gradient, arrays = of_sums, []
        gradient = gradient.to(b.dtype)
        if for_a:
            of_a = allocate(b, (*rows, b.shape[-2]), b.dtype)
            gemm_gradient_a(ctx.key, [gradient, b, arrays[0] if arrays else None], [of_a])
        if for_b:
            of_b = torch.empty_like(b)
            gemm_gradient_b(ctx.key, [a, gradient], [of_b])
        return (
            None,
            None,
            None,
            of_a,
            of_b,
            *(each if wanted else None for each, wanted in zip(of_arrays, for_arrays, strict=True)),
        )


_tracked_product = _GemmProduct.entry()


def call(operator: Any, arguments: Sequence[Any]) -> Any:
    def tracked(layout: Sequence[Any], *arrays: Any) -> Any:
        # The last is `out`, which is None.
        return _tracked_product(operator._key, operator._has_epilogue, tuple(layout), *arrays[:-1])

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
