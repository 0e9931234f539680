"""`topi.nn.pooling`. A `pool_type` is "max" or "avg"."""

from collections.abc import Callable
from typing import Any

from tilewright import te
from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.topi.arguments import layout_order, per_axis, shape_of
from tilewright.compat.tvm.topi.indexing import replaced
from tilewright.compat.tvm.topi.nn.windows import Slide, Window
from tilewright.compat.tvm.topi.utils import prod
from tilewright.core.errors import InputError
from tilewright.te.tensor.broadcasting import known

__getattr__ = missing_names("tvm.topi.nn.pooling")


def _image_axes(who: str, data: Any, layout: str, rank: int, pool_type: str) -> list[int]:
    if pool_type not in ("max", "avg"):
        raise InputError(f'the pool_type of {who} must be "max" or "avg", not {pool_type!r}')
    return layout_order(layout, "DHW"[-rank:], len(shape_of(data, who)), who)[:rank]


def _pooled(
    name: str, pool_type: str, shape: Any, terms: Callable[..., tuple[Any, Any]], count: Callable[..., Any]
) -> Any:
    """At the indices of a result, `terms` gives an element and its reduce axes, and `count` the divisor."""
    reducer, first = (te.max, f"{name}_max") if pool_type == "max" else (te.sum, f"{name}_sum")
    reduced = te.compute(shape, lambda *at: reducer(*terms(at)), first, first)
    if pool_type == "max":
        return reduced
    return te.compute(shape, lambda *at: te.div(reduced(*at), count(at)), f"{name}_avg", "elemwise")


def _counted(slide: Slide, position: Any, include_pad: bool) -> Any:
    """The elements of a window that an average counts, along one axis. An overhang never does."""
    if not slide.overhang and (include_pad or known(slide.before + slide.after) == 0):
        return slide.size
    end = slide.before + slide.extent
    return slide.taps_within(position, *((0, end + slide.after) if include_pad else (slide.before, end)))


def _sliding_pool(default_layout: str) -> Callable[..., Any]:
    rank = len(default_layout) - 2
    who = f"pool{rank}d"

    def function(
        data: Any,
        kernel: Any,
        stride: Any,
        dilation: Any,
        padding: Any,
        pool_type: str,
        ceil_mode: bool = False,
        layout: str = default_layout,
        count_include_pad: bool = True,
    ) -> Any:
        axes = _image_axes(who, data, layout, rank, pool_type)
        sizes = per_axis(kernel, rank, f"the kernel of {who}")
        window = Window(who, data, axes, sizes, stride, padding, dilation, ceil_mode)
        source = window.padded("pad_temp", te.min_value(data.dtype) if pool_type == "max" else 0)
        taps = window.loops(["rv0", "rv1", "rv2"])
        return _pooled(
            "pool",
            pool_type,
            window.shape,
            lambda at: (source(*window.indices(at, taps)), taps),
            lambda at: te.max(prod(_counted(s, at[s.axis], count_include_pad) for s in window.slides), 1),
        )

    return function


pool1d, pool2d, pool3d = map(_sliding_pool, ["NCW", "NCHW", "NCDHW"])


def pool(
    data: Any,
    kernel: Any,
    stride: Any,
    padding: Any,
    pool_type: str,
    ceil_mode: bool = False,
    layout: str = "NCHW",
    count_include_pad: bool = True,
) -> Any:
    """What came before `pool2d`, with no dilation."""
    return pool2d(data, kernel, stride, 1, padding, pool_type, ceil_mode, layout, count_include_pad)


def _bin(position: Any, extent: Any, bins: int) -> tuple[Any, Any]:
    """The start and the length of one of the bins that cover an axis. Uneven ones overlap."""
    if bins == 1 or known(extent % bins) == 0:
        return position * (extent // bins), extent // bins
    start = position * extent // bins
    return start, te.ceildiv((position + 1) * extent, bins) - start


def adaptive_pool(data: Any, output_size: Any, pool_type: str, layout: str = "NCHW") -> Any:
    axes = _image_axes("adaptive_pool", data, layout, 2, pool_type)
    counts = per_axis(output_size, 2, "the output_size of adaptive_pool")

    def bins(at: Any) -> list[tuple[Any, Any]]:
        return [_bin(at[axis], data.shape[axis], count) for axis, count in zip(axes, counts, strict=True)]

    def terms(at: Any) -> tuple[Any, Any]:
        loops = [te.reduce_axis((0, length), f"rv{number}") for number, (_, length) in enumerate(bins(at))]
        indices = [start + loop for (start, _), loop in zip(bins(at), loops, strict=True)]
        return data(*replaced(at, axes, indices)), loops

    shape = replaced(data.shape, axes, counts)
    return _pooled("adaptive_pool", pool_type, shape, terms, lambda at: prod(size for _, size in bins(at)))


def global_pool(data: Any, pool_type: str, layout: str = "NCHW") -> Any:
    return adaptive_pool(data, 1, pool_type, layout)
