"""Padding, dilation and flattening."""

from typing import Any

from tilewright import te
from tilewright.compat.tvm.topi import transform
from tilewright.compat.tvm.topi.arguments import check_equal, items, per_axis, shape_of
from tilewright.compat.tvm.topi.utils import prod
from tilewright.core.errors import InputError
from tilewright.te.tensor.broadcasting import known
from tilewright.te.tensor.expr import Operand


def _or_filler(conditions: list[Any], value: Any, filler: Any) -> Any:
    filler = filler.astype(value.dtype) if isinstance(filler, Operand) else te.const(filler, value.dtype)
    return te.if_then_else(te.all(*conditions), value, filler) if conditions else value


def pad(
    data: Any,
    pad_before: Any,
    pad_after: Any = None,
    pad_value: Any = 0.0,
    name: str = "PadInput",
    attrs: Any = None,
) -> Any:
    shape, before = shape_of(data, "pad"), items(pad_before)
    after = before if pad_after is None else items(pad_after) or before
    for side in before, after:
        check_equal(len(side), data.ndim, f"the length of the padding and the dimensions of {data.name}")
    axes = list(zip(shape, before, after, strict=True))

    def body(*at: Any) -> Any:
        inside, indices = [], []
        for index, (extent, head, tail) in zip(at, axes, strict=True):
            if known(head) != 0:
                inside.append(index >= head)
            if known(tail) != 0:
                inside.append(index < extent + head)
            indices.append(index - head)
        return _or_filler(inside, data(*indices), pad_value)

    return te.compute(
        [extent + head + tail for extent, head, tail in axes], body, name, "injective,pad", attrs
    )


def dilate(data: Any, strides: Any, dilation_value: Any = 0.0, name: str = "DilatedInput") -> Any:
    shape = shape_of(data, "dilate")
    steps = per_axis(strides, data.ndim, "the strides of dilate")

    def body(*at: Any) -> Any:
        pairs = list(zip(at, steps, strict=True))
        on_grid = [(index % step).equal(0) for index, step in pairs if step > 1]
        return _or_filler(on_grid, data(*[index // step for index, step in pairs]), dilation_value)

    extents = [(extent - 1) * step + 1 for extent, step in zip(shape, steps, strict=True)]
    return te.compute(extents, body, name, "injective,dilate")


def flatten(data: Any) -> Any:
    """Keeps the first dimension, and joins the others."""
    if not (shape := shape_of(data, "flatten")):
        raise InputError(f"flatten needs at least one dimension, and {data.name} has none")
    return transform.reshape(data, [shape[0], prod(shape[1:])])
