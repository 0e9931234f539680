"""`tilewright.gemm.quantize`."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from tilewright.core.dtypes import BY_SHORT_NAME, dtype_of
from tilewright.core.errors import InputError
from tilewright.core.integers import round_up
from tilewright.gemm.operand import FLOATS, WEIGHT_GROUPS
from tilewright.gemm.spelling import dtype_named
from tilewright.gemm.weights import BLOCK_COLUMNS, BLOCK_K, WeightFormat, cast
from tilewright.ir.dtypes import float_limits
from tilewright.runtime.arrays import is_of, to_host

# So many elements are worked on at a time: what stays in a processor's cache, or keeps a GPU busy.
_HOST_ELEMENTS, _GPU_ELEMENTS = 1 << 18, 1 << 25


@dataclass(frozen=True, eq=False)
class QuantizedWeights:
    """What `quantize` gives, and an operator takes as B."""

    data: Any
    """The packed bytes. An operator takes these alone too."""
    shape: tuple[int, ...]
    format: WeightFormat

    @property
    def operand(self) -> str:
        """The `b` to give `tune`."""
        return str(self.format.operand)

    def dequantize(self) -> Any:
        """The weights that operators multiply by, in their shape and type."""
        (*front, k, n), data = self.shape, _known(self.data, "the weights")
        library = _library(data)
        dtype = _dtype_in(library, self.format.dtype)
        matrices = data.reshape(-1, *data.shape[-3:])
        result = library.empty((len(matrices), n, k), dtype=dtype, device=data.device)
        for matrix, packed in zip(result, matrices, strict=True):
            for columns in column_runs(n, k, data):
                part = packed[columns.start // BLOCK_COLUMNS : columns.stop // BLOCK_COLUMNS]
                values = self.format.values(*self.format.unpack(part, dtype, library), library)
                matrix[columns] = values[: n - columns.start, :k]
        return _like(self.data, result.reshape(*front, n, k).mT)


def quantize(
    matrix: Any,
    weights: str = "int4",
    *,
    group_size: int | None = 128,
    zero_point: bool = False,
    dtype: Any = None,
) -> QuantizedWeights:
    """Rounds weights to a few bits each, with a scale for each group along k, and packs them for any device.

    Args:
        matrix: B, of shape (k, n), or (groups, k, n) for `grouped_matmul_slice_m`. A layer's is `weight.T`.
        weights: `int4` or `int8`.
        group_size: 32, 64 or a multiple of 128; or None, for one scale in each column.
        zero_point: Whether each group also has an offset, so that its codes span only its own range.
        dtype: That of A, in which the weights are multiplied. By default the matrix's.

    Returns:
        The packed weights, in an array of the matrix's kind and device.

    Example:
        w = tw.gemm.quantize(weight.T, "int4")
        mm = tw.gemm.tune((1, 64), n, k, a="bf16:row", b=w.operand)
        y = mm(x, w)
    """
    given = _known(matrix, "the matrix")
    if given.ndim not in (2, 3) or 0 in given.shape:
        raise InputError(f"the matrix has shape {tuple(given.shape)}, and must be (k, n) or (groups, k, n)")
    name = dtype_of(given.dtype).name if dtype is None else str(getattr(dtype, "__name__", dtype))
    own = BY_SHORT_NAME["fp64"].name != (name := name.removeprefix("torch.")) and dtype_named(name)
    if not own or own not in FLOATS or "float" not in dtype_of(given.dtype).name:
        raise InputError(
            f"quantize takes floats, and a dtype of fp16, bf16 or fp32, not {given.dtype} and {name}"
        )
    if weights not in ("int4", "int8"):
        raise InputError(f"weights must be int4 or int8, not {weights!r:.60}")
    (*front, k, n), library = given.shape, _library(given)
    group = group_of(group_size, k)
    format = WeightFormat(int(weights[3:]), min(group, BLOCK_K), bool(zero_point), own)
    data = library.empty((math.prod(front), *format.shape((k, n))), dtype=library.uint8, device=given.device)
    for packed, whole in zip(data, given if front else [given], strict=True):
        for columns in column_runs(n, k, given):
            part = _packed(whole.T[columns], group, format, library)
            packed[columns.start // BLOCK_COLUMNS :][: len(part)] = part
    return QuantizedWeights(_like(matrix, data if front else data[0]), tuple(given.shape), format)


def group_of(size: Any, k: int) -> int:
    if size is None:
        return round_up(k, BLOCK_K)
    if not isinstance(size, Integral) or not (
        size in WEIGHT_GROUPS or (int(size) > 0 and size % BLOCK_K == 0)
    ):
        raise InputError(f"group_size must be 32, 64, a multiple of 128 or None, not {size!r:.60}")
    return min(int(size), round_up(k, BLOCK_K))


def _packed(columns: Any, group: int, format: WeightFormat, library: Any) -> Any:
    """Each weight goes to the nearest of evenly spaced values, among which is 0."""
    count, k = columns.shape
    shape = round_up(count, BLOCK_COLUMNS), round_up(k, max(group, BLOCK_K))
    padded = library.zeros(shape, dtype=library.float32, device=columns.device)
    padded[:count, :k] = columns
    groups, half = padded.reshape(len(padded), -1, group), 1 << format.bits - 1
    low, high = (each(groups, -1)[..., None] for each in (library.amin, library.amax))
    low, high = library.clip(low, None, 0), library.clip(high, 0, None)
    limits = float_limits(BY_SHORT_NAME[format.dtype].name)
    reach = library.maximum(high, -low)
    if not bool((reach <= float(limits.max) / 2).all()):
        raise InputError(
            f"the matrix has a NaN, an infinity, or a weight too large to quantize for {format.dtype}"
        )
    step = (high - low) / (2 * half - 1) if format.has_zeros else reach / (half - 0.5)
    # Rounded up, so that the codes still reach every weight.
    step = step * (1 + float(limits.eps) / 2) + max(float(limits.smallest_subnormal), 2.0**-126)
    factors = [cast(step, _dtype_in(library, format.dtype))]
    scale = cast(factors[0], library.float32)
    codes = library.round(groups / scale)
    if format.has_zeros:
        zero = library.round(-low / scale) - half
        codes += zero
        factors.append(cast(zero, factors[0].dtype))
    length = round_up(k, BLOCK_K)
    codes = cast(library.clip(codes, -half, half - 1), library.int16).reshape(shape)[:, :length]
    repeated = library.stack([library.concatenate(factors, 2)] * (group // format.group), 2)
    return format.pack(
        format.words_of(codes),
        repeated.reshape(shape[0], -1, len(factors))[:, : length // format.group],
        library,
    )


def column_runs(n: int, k: int, like: Any) -> Iterator[slice]:
    most = _HOST_ELEMENTS if str(like.device) == "cpu" else _GPU_ELEMENTS
    step = round_up(1 + most // k, BLOCK_COLUMNS)
    return (slice(start, start + step) for start in range(0, n, step))


def _known(array: Any, name: str) -> Any:
    """A tensor stays where it is, and any other array comes to the host."""
    if not is_of(array, "torch", "Tensor"):
        return to_host(array, name)
    if array.is_meta or "strided" not in str(array.layout):
        raise InputError(f"{name} must be a dense tensor with data")
    return array.detach()


def _like(original: Any, result: Any) -> Any:
    if not is_of(original, "cupy", "ndarray"):
        return result
    with original.device:
        return sys.modules["cupy"].asarray(result)


def _library(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def _dtype_in(library: Any, name: str) -> Any:
    dtype = BY_SHORT_NAME[name]
    return dtype.numpy if library is np else getattr(library, dtype.name)
