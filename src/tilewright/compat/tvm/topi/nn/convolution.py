"""Convolutions: a stage that pads, if there is any padding, and then a plain sum."""

from collections.abc import Callable
from typing import Any

from tilewright import te
from tilewright.compat.tvm.topi.arguments import check_equal, integer, layout_order, shape_of
from tilewright.compat.tvm.topi.indexing import replaced
from tilewright.compat.tvm.topi.nn.windows import Window
from tilewright.compat.tvm.topi.products import refuse_rewritten_layout
from tilewright.core.errors import InputError
from tilewright.te.tensor.broadcasting import known


def conv(
    inp: Any,
    filt: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    data_layout: str,
    kernel_layout: str = "",
    out_dtype: Any = None,
) -> Any:
    """Of 1 to 3 dimensions. By default a filter is OIHW if channels come before the image, or else HWIO."""
    rank, groups = len(shape_of(inp, "a convolution")) - 2, integer(groups, "groups", 1)
    if not 1 <= rank <= 3:
        raise InputError(f"a convolution needs 3 to 5 dimensions, and {inp.name} has {inp.ndim}")
    who = f"{'group_' if groups > 1 else ''}conv{rank}d_{str(data_layout).lower()}"
    _, channel, *image = order = layout_order(data_layout, "NC", inp.ndim, who)
    default = f"OI{'DHW'[-rank:]}" if channel < image[0] else f"{'DHW'[-rank:]}IO"
    filter_shape = shape_of(filt, who, inp.ndim)
    filter_order = layout_order(kernel_layout or default, "OI", inp.ndim, who)
    filters, depth, *sizes = (filter_shape[axis] for axis in filter_order)
    check_equal(inp.shape[channel], depth * groups, f"the channels of {inp.name} and {filt.name} in {who}")
    if known(filters % groups):
        raise InputError(f"{who} cannot divide {filters} filters among {groups} groups")
    window = Window(who, inp, image, sizes, stride, padding, dilation)
    source, dtype = window.padded("pad_temp"), out_dtype or inp.dtype
    rc, taps = te.reduce_axis((0, inp.shape[channel] // groups), "rc"), window.loops(["ry", "rx", "rz"])
    # The reduce axes are in the data's order, which schedules rely on when they unpack them.
    loops = [loop for _, loop in sorted(zip(order[1:], [rc, *taps], strict=True), key=lambda pair: pair[0])]

    def body(*at: Any) -> Any:
        read = rc if groups == 1 else at[channel] // (filters // groups) * depth + rc
        value = source(*replaced(window.indices(at, taps), [channel], [read]))
        weight = filt(*replaced(at, filter_order, [at[channel], rc, *taps]))
        return te.sum(value.astype(dtype) * weight.astype(dtype), axis=loops)

    names = replaced(order, order, ["nn", "ff", "yy", "xx", "zz"][: inp.ndim])
    return te.compute(replaced(window.shape, [channel], [filters]), body, who, who, varargs_names=names)


def conv2d(
    input: Any,
    filter: Any,
    strides: Any,
    padding: Any,
    dilation: Any = 1,
    data_layout: str = "NCHW",
    kernel_layout: str = "",
    out_dtype: Any = None,
    *,
    layout: str | None = None,
) -> Any:
    """`layout` is the older name of `data_layout`."""
    return conv(input, filter, strides, padding, dilation, 1, layout or data_layout, kernel_layout, out_dtype)


def _in_layouts(data_layout: str, kernel_layout: str) -> Callable[..., Any]:
    return lambda Input, Filter, stride, padding, dilation=1, out_dtype=None: conv(
        Input, Filter, stride, padding, dilation, 1, data_layout, kernel_layout, out_dtype
    )


conv2d_nchw, conv2d_hwcn = _in_layouts("NCHW", "OIHW"), _in_layouts("HWCN", "HWIO")


def conv2d_nhwc(
    Input: Any,
    Filter: Any,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
    out_dtype: Any = "float32",
    auto_scheduler_rewritten_layout: str = "",
    meta_schedule_original_shape: Any = None,
) -> Any:
    refuse_rewritten_layout(auto_scheduler_rewritten_layout, meta_schedule_original_shape)
    return conv(Input, Filter, stride, padding, dilation, 1, "NHWC", "HWIO", out_dtype)


def group_conv2d_nchw(
    Input: Any, Filter: Any, stride: Any, padding: Any, dilation: Any, groups: Any, out_dtype: Any = None
) -> Any:
    return conv(Input, Filter, stride, padding, dilation, groups, "NCHW", "OIHW", out_dtype)


def _depthwise(
    data: Any, filt: Any, geometry: tuple[Any, Any, Any], layout: str, kernel_layout: str, out_dtype: Any
) -> Any:
    """A filter's O is the data's channel, and its I counts the results of each channel."""
    who = f"depthwise_conv2d_{layout.lower()}"
    shape, filter_shape = shape_of(data, who, 4), shape_of(filt, who, 4)
    _, channel, *image = layout_order(layout, "NC", 4, who)
    filter_order = layout_order(kernel_layout, "OI", 4, who)
    channels, multiplier, *sizes = (filter_shape[axis] for axis in filter_order)
    check_equal(shape[channel], channels, f"the channels of {data.name} and {filt.name} in {who}")
    window = Window(who, data, image, sizes, *geometry)
    source, taps, dtype = window.padded("PaddedInput"), window.loops(["di", "dj"]), out_dtype or data.dtype

    def body(*at: Any) -> Any:
        c = at[channel]
        read, copy = (c, 0) if known(multiplier) == 1 else (c // multiplier, c % multiplier)
        value = source(*replaced(window.indices(at, taps), [channel], [read]))
        weight = filt(*replaced(at, filter_order, [read, copy, *taps]))
        return te.sum(value.astype(dtype) * weight.astype(dtype), axis=taps)

    result = replaced(window.shape, [channel], [shape[channel] * multiplier])
    names = ["bcij"["NCHW".index(letter)] for letter in layout]
    return te.compute(result, body, "DepthwiseConv2d", who, varargs_names=names)


def depthwise_conv2d_nchw(
    Input: Any, Filter: Any, stride: Any, padding: Any, dilation: Any = 1, out_dtype: Any = None
) -> Any:
    return _depthwise(Input, Filter, (stride, padding, dilation), "NCHW", "OIHW", out_dtype)


def depthwise_conv2d_nhwc(
    Input: Any,
    Filter: Any,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
    kernel_layout: str = "HWOI",
    out_dtype: Any = None,
) -> Any:
    return _depthwise(Input, Filter, (stride, padding, dilation), "NHWC", kernel_layout, out_dtype)
