"""Products of matrices and tensors: `topi.matmul` and `tensordot`, and those of `topi.nn`."""

from typing import Any

from tilewright import te
from tilewright.compat.lacking import unsupported
from tilewright.compat.tvm.topi.arguments import axes_of, check_equal, integer, items, shape_of
from tilewright.compat.tvm.topi.indexing import inserted, without
from tilewright.core.errors import InputError
from tilewright.te.tensor.broadcasting import broadcast_indices, common_shape


def refuse_rewritten_layout(layout: Any, original_shape: Any) -> None:
    """TVM's schedulers may repack a weight, and tell its operator so by these arguments."""
    if layout or original_shape:
        raise unsupported("tvm.topi.nn with a rewritten layout")


def _product(who: str, a: Any, b: Any, transposed: tuple[bool, bool], dtype: Any, name: str) -> Any:
    """Of the last two dimensions. The others broadcast."""
    if min(len(shape_of(a, who)), len(shape_of(b, who))) < 2:
        raise InputError(f"{who} needs 2 dimensions or more, and was given {a.ndim} and {b.ndim}")
    a_order, b_order = (-1 if each else 1 for each in transposed)
    (rows, inner), (b_inner, columns) = a.shape[-2:][::a_order], b.shape[-2:][::b_order]
    check_equal(inner, b_inner, f"the inner extents of {a.name} and {b.name} in {who}")
    batch, k = common_shape([a.shape[:-2], b.shape[:-2]], who), te.reduce_axis((0, inner), "k")

    def body(*at: Any) -> Any:
        left = a(*broadcast_indices(a.shape[:-2], at[:-2]), *(at[-2], k)[::a_order])
        right = b(*broadcast_indices(b.shape[:-2], at[:-2]), *(k, at[-1])[::b_order])
        return te.sum(left.astype(dtype) * right.astype(dtype) if dtype else left * right, axis=k)

    names = ["b" if len(batch) == 1 else f"b{axis}" for axis in range(len(batch))]
    return te.compute([*batch, rows, columns], body, name, who, varargs_names=[*names, "i", "j"])


def _letters(*transposed: bool) -> str:
    return "".join("T" if each else "N" for each in transposed)


def matmul(a: Any, b: Any, transp_a: bool = False, transp_b: bool = False) -> Any:
    return _product("matmul", a, b, (transp_a, transp_b), None, "T_matmul")


def biased_matmul(
    tensor_a: Any,
    tensor_b: Any,
    bias: Any = None,
    out_dtype: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    auto_scheduler_rewritten_layout: str = "",
    meta_schedule_original_shape: Any = None,
) -> Any:
    """`topi.nn.matmul`."""
    refuse_rewritten_layout(auto_scheduler_rewritten_layout, meta_schedule_original_shape)
    letters = _letters(transpose_a, transpose_b)
    who = "dense" if letters == "NT" else "matmul"
    shape_of(tensor_a, who)
    dtype = out_dtype or tensor_a.dtype
    result = _product(who, tensor_a, tensor_b, (transpose_a, transpose_b), dtype, f"T_matmul_{letters}")
    if bias is None:
        return result
    check_equal(
        shape_of(bias, f"the bias of {who}", 1)[0], result.shape[-1], "the bias's and a row's lengths"
    )
    return te.compute(
        result.shape, lambda *at: result(*at) + bias(at[-1]).astype(dtype), "T_add", "broadcast"
    )


def dense(
    data: Any,
    weight: Any,
    bias: Any = None,
    out_dtype: Any = None,
    auto_scheduler_rewritten_layout: str = "",
    meta_schedule_original_shape: Any = None,
) -> Any:
    """`data @ weight.T + bias`."""
    refuse_rewritten_layout(auto_scheduler_rewritten_layout, meta_schedule_original_shape)
    return biased_matmul(data, weight, bias, out_dtype, transpose_b=True)


def batch_matmul(
    tensor_a: Any,
    tensor_b: Any,
    oshape: Any = None,
    out_dtype: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = True,
    auto_scheduler_rewritten_layout: str = "",
    meta_schedule_original_shape: Any = None,
) -> Any:
    refuse_rewritten_layout(auto_scheduler_rewritten_layout, meta_schedule_original_shape)
    for tensor in tensor_a, tensor_b:
        shape_of(tensor, "batch_matmul", 3)
    transposed, dtype = (transpose_a, transpose_b), out_dtype or tensor_a.dtype
    name = f"T_batch_matmul_{_letters(*transposed)}"
    result = _product("batch_matmul", tensor_a, tensor_b, transposed, dtype, name)
    for extent, stated in zip(result.shape, () if oshape is None else oshape, strict=False):
        check_equal(extent, stated, "an extent of batch_matmul's result and that in oshape")
    return result


def tensordot(a: Any, b: Any, axes: Any) -> Any:
    """`axes` is a pair of the axes to sum over, or a count of the last of `a` and the first of `b`."""
    a_shape, b_shape = shape_of(a, "tensordot"), shape_of(b, "tensordot")
    if len(pair := items(axes)) != 2:
        count = integer(axes, "the axes of tensordot, unless they are a pair,", 0)
        pair = [range(-count, 0), range(count)]
    a_axes, b_axes = axes_of(pair[0], a.ndim, "tensordot"), axes_of(pair[1], b.ndim, "tensordot")
    check_equal(len(a_axes), len(b_axes), "the numbers of axes in tensordot")
    for first, second in zip(a_axes, b_axes, strict=True):
        check_equal(a_shape[first], b_shape[second], "the extents that tensordot sums over")
    loops = [te.reduce_axis((0, a_shape[axis]), f"k{number}") for number, axis in enumerate(a_axes)]
    kept = a.ndim - len(loops)

    def body(*at: Any) -> Any:
        term = a(*inserted(at[:kept], a_axes, loops)) * b(*inserted(at[kept:], b_axes, loops))
        return te.sum(term, axis=loops) if loops else term

    return te.compute([*without(a_shape, a_axes), *without(b_shape, b_axes)], body, "T_tensordot", "matmul")
