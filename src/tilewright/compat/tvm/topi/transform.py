"""`topi.transform`: operators that move elements without changing them."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise, zip_longest
from typing import Any

from tilewright import te
from tilewright.compat.lacking import missing_names, unsupported
from tilewright.compat.tvm.topi import utils
from tilewright.compat.tvm.topi.arguments import axes_of, axis_of, check_equal, integer, items, shape_of
from tilewright.compat.tvm.topi.indexing import inserted, raveled, replaced, unraveled, without
from tilewright.core.errors import InputError
from tilewright.te.tensor.broadcasting import known
from tilewright.te.tensor.expr import expr_of, index_of

__getattr__ = missing_names("tvm.topi.transform")

_TAKE_MODES: dict[str, Callable[[Any, Any], Any]] = {
    "clip": lambda index, extent: te.min(te.max(index, 0), extent - 1),
    "wrap": lambda index, extent: index % extent,
    "fast": lambda index, extent: index,
}


def _moved(name: str, a: Any, shape: Sequence[Any], source: Callable[[list[Any]], Sequence[Any]]) -> Any:
    """The tensor whose element at some indices is that of `a` at `source` of them."""
    # Index arithmetic may divide by an extent of 0.
    empty = any(known(extent) == 0 for extent in shape)
    return te.compute(
        shape, lambda *at: te.const(0, a.dtype) if empty else a(*source(list(at))), f"T_{name}", "injective"
    )


def reshape(a: Any, newshape: Any) -> Any:
    """One extent may be -1, for whatever is left."""
    old, new = shape_of(a, "reshape"), items(newshape)
    if len(free := [axis for axis, extent in enumerate(new) if known(extent) == -1]) == 1:
        new = replaced(new, free, [expr_of(utils.prod(old)) // utils.prod(without(new, free))])
    check_equal(utils.prod(old), utils.prod(new), f"the sizes of {old} and {items(newshape)} in reshape")
    return _moved("reshape", a, new, lambda at: unraveled(raveled(at, new), old))


def transpose(a: Any, axes: Any = None) -> Any:
    shape = shape_of(a, "transpose")
    order = axes_of([] if axes is None else axes, a.ndim, "transpose") or list(range(a.ndim))[::-1]
    check_equal(len(order), a.ndim, "the numbers of axes and of dimensions in transpose")
    return _moved("transpose", a, [shape[axis] for axis in order], lambda at: replaced(at, order, at))


def expand_dims(a: Any, axis: Any, num_newaxis: Any = 1) -> Any:
    shape = shape_of(a, "expand_dims")
    first = axis_of(axis, a.ndim + 1, "expand_dims")
    axes = range(first, first + integer(num_newaxis, "num_newaxis", 0))
    return _moved("expand_dims", a, inserted(shape, axes, [1] * len(axes)), lambda at: without(at, axes))


def squeeze(a: Any, axis: Any = None) -> Any:
    shape = shape_of(a, "squeeze")
    ones = [each for each, extent in enumerate(shape) if known(extent) == 1]
    axes = ones if axis is None else axes_of(axis, a.ndim, "squeeze")
    for each in axes:
        check_equal(shape[each], 1, f"the extent of the axis {each} and 1, for squeeze to drop it,")
    return _moved("squeeze", a, without(shape, axes), lambda at: inserted(at, axes, [0] * len(axes)))


def flip(a: Any, axis: Any = 0) -> Any:
    shape = shape_of(a, "flip")
    axis = axis_of(axis, a.ndim, "flip")
    return _moved("flip", a, shape, lambda at: replaced(at, [axis], [shape[axis] - 1 - at[axis]]))


def tile(a: Any, reps: Any) -> Any:
    shape, counts = shape_of(a, "tile"), [integer(each, "each of tile's reps", 0) for each in items(reps)]
    pairs = list(zip_longest(shape[::-1], counts[::-1], fillvalue=1))[::-1]

    def source(at: list[Any]) -> list[Any]:
        indices = [i if count == 1 else i % extent for i, (extent, count) in zip(at, pairs, strict=True)]
        return indices[len(pairs) - a.ndim :]

    return _moved("tile", a, [extent * count for extent, count in pairs], source)


def repeat(a: Any, repeats: Any, axis: Any) -> Any:
    shape, count = shape_of(a, "repeat"), integer(repeats, "repeats", 1)
    axis = axis_of(axis, a.ndim, "repeat")
    shape[axis] *= count
    return _moved("repeat", a, shape, lambda at: replaced(at, [axis], [at[axis] // count]))


def _common_shape(tensors: Sequence[Any], who: str, but: Sequence[int] = ()) -> list[Any]:
    if not tensors:
        raise InputError(f"{who} needs at least one tensor")
    shape = shape_of(tensors[0], who)
    for tensor in tensors:
        for pair in without(list(zip(shape, shape_of(tensor, who, len(shape)), strict=True)), but):
            check_equal(pair[0], pair[1], f"the extents of {tensors[0].name} and {tensor.name} in {who}")
    return shape


def _chosen(position: Any, ends: Sequence[Any], values: Sequence[Any]) -> Any:
    """The first value whose end is past the position."""
    result = values[-1]
    for end, value in zip(ends[-2::-1], values[-2::-1], strict=True):
        result = te.if_then_else(position < end, value, result)
    return result


def concatenate(a_tuple: Any, axis: Any = 0) -> Any:
    tensors = items(a_tuple)
    axis = axis_of(axis, len(_common_shape(tensors[:1], "concatenate")), "concatenate")
    shape = _common_shape(tensors, "concatenate", [axis])
    tensors = [each for each in tensors if known(each.shape[axis]) != 0] or tensors[:1]
    starts = list(accumulate((each.shape[axis] for each in tensors), initial=0))

    def body(*at: Any) -> Any:
        pairs = zip(tensors, starts, strict=False)
        return _chosen(at[axis], starts[1:], [t(*replaced(at, [axis], [at[axis] - s])) for t, s in pairs])

    return te.compute(replaced(shape, [axis], starts[-1:]), body, "T_concat", "injective")


def stack(a: Any, axis: Any = 0) -> Any:
    tensors = items(a)
    shape = _common_shape(tensors, "stack")
    axis = axis_of(axis, len(shape) + 1, "stack")

    def body(*at: Any) -> Any:
        return _chosen(at[axis], range(1, len(tensors) + 1), [each(*without(at, [axis])) for each in tensors])

    return te.compute(inserted(shape, [axis], [len(tensors)]), body, "T_stack", "injective")


def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    """Into that many equal parts, or before each of the indices."""
    shape = shape_of(ary, "split")
    axis = axis_of(axis, ary.ndim, "split")
    extent, cuts = shape[axis], items(indices_or_sections)
    if cuts and cuts[0] is indices_or_sections:
        count = integer(indices_or_sections, "the number of sections", 1)
        if known(extent % count):
            raise InputError(f"split cannot cut {extent} elements into {count} equal sections")
        *cuts, extent = (extent // count * part for part in range(1, count + 1))
    bounds = list(pairwise([0, *cuts, extent]))
    if any((known(end - start) or 0) < 0 for start, end in bounds):
        raise InputError(f"the indices of split must rise from 0 to {extent}, and are {cuts}")
    return [_sliced("split", ary, {axis: (start, end - start, 1)}) for start, end in bounds]


def _sliced(name: str, a: Any, slices: dict[int, tuple[Any, Any, int]]) -> Any:
    """`slices` has the start, the length and the stride of some axes."""
    return _moved(
        name,
        a,
        replaced(a.shape, slices, [length for _, length, _ in slices.values()]),
        lambda at: replaced(at, slices, [start + at[axis] * by for axis, (start, _, by) in slices.items()]),
    )


def strided_slice(
    a: Any,
    begin: Any,
    end: Any,
    strides: Any = None,
    axes: Any = None,
    slice_mode: str = "end",
    assume_inbound: bool = True,
) -> Any:
    """Python's slices. In the mode "size", `end` has lengths, of which -1 is the rest, and strides are 1."""
    shape = shape_of(a, "strided_slice")
    if any(isinstance(each, te.Tensor) for each in (begin, end, strides)):
        raise unsupported("tvm.topi.strided_slice with bounds in a tensor")
    if slice_mode not in ("end", "size"):
        raise InputError(f"slice_mode must be end or size, not {slice_mode!r}")
    steps = [] if strides is None or slice_mode == "size" else items(strides)
    ranges = list(zip_longest(items(begin), items(end), steps))
    chosen = axes_of(range(len(ranges)) if axes is None or not items(axes) else axes, a.ndim, "strided_slice")
    check_equal(len(chosen), len(ranges), "the numbers of axes and of bounds in strided_slice")
    slices = {}
    for axis, (first, last, step) in zip(chosen, ranges, strict=True):
        if (step := 1 if step is None else integer(step, "each stride")) == 0:
            raise InputError("a stride of strided_slice cannot be 0")
        start = _slice_bound(first, shape[axis], step, step < 0)
        if slice_mode == "size" and last is not None:
            last = None if (known(last) or 0) < 0 else start + last
        stop = _slice_bound(last, shape[axis], step, step > 0)
        slices[axis] = (
            start,
            te.max(te.ceildiv(stop - start if step > 0 else start - stop, abs(step)), 0),
            step,
        )
    return _sliced("strided_slice", a, slices)


def _slice_bound(bound: Any, extent: Any, step: int, upper: bool) -> Any:
    """Clamped as Python does. If it is left out, it is the `upper` or the lower limit."""
    low, high = (0, extent) if step > 0 else (-1, extent - 1)
    if bound is None:
        return high if upper else expr_of(low)
    index_of(bound, "each bound of strided_slice")
    bound = expr_of(bound)
    return utils.simplify(te.if_then_else(bound < 0, te.max(bound + extent, low), te.min(bound, high)))


def take(a: Any, indices: Any, axis: Any = None, batch_dims: Any = 0, mode: str = "clip") -> Any:
    """With no axis, from the flattened tensor. In the mode "fast", a bad index fails a bounds check."""
    shape = shape_of(a, "take")
    if mode not in _TAKE_MODES:
        raise InputError(f"the mode of take must be one of {', '.join(_TAKE_MODES)}, not {mode!r}")
    read, chosen = (indices, indices.shape) if isinstance(indices, te.Tensor) else (lambda: indices, [])

    def position(at: Sequence[Any], extent: Any) -> Any:
        if "int" not in (index := expr_of(read(*at))).dtype:
            raise InputError(f"the indices of take must be integers, and are {index.dtype}")
        return _TAKE_MODES[mode](index, extent)

    if axis is None:
        return _moved("take", a, chosen, lambda at: unraveled(position(at, utils.prod(shape)), shape))
    axis, batch = axis_of(axis, a.ndim, "take"), integer(batch_dims, "batch_dims")
    batch += len(chosen) if batch < 0 else 0
    if not 0 <= batch <= min(axis, len(chosen)):
        raise InputError(f"batch_dims of take must be from 0 to {min(axis, len(chosen))}, not {batch_dims}")
    for first, second in zip(shape[:batch], chosen, strict=False):
        check_equal(first, second, "the batch extents of take")
    after = axis + len(chosen) - batch
    return _moved(
        "take",
        a,
        [*shape[:axis], *chosen[batch:], *shape[axis + 1 :]],
        lambda at: [*at[:axis], position(at[:batch] + at[axis:after], shape[axis]), *at[after:]],
    )
