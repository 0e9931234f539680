"""`tilewright.gemm.pack` and `unpack`."""

import math
import sys
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.gemm.operand import Operand, Storage, two_sizes
from tilewright.gemm.spelling import dtype_named, operand_named
from tilewright.runtime.arrays import adopt, is_array


def pack(matrix: Any, layout: str, block: tuple[int, int] | None = None) -> Any:
    """Copies a matrix into the layout in which an operator takes it.

    Args:
        matrix: An array of NumPy, PyTorch or CuPy. Axes in front of its last two, such as a grouped
            product's, are kept.
        layout: `row` or `column`; or a blocked layout: `zN`, `zZ`, `nZ`, `nN`, `padding_row_major` or
            `padding_column_major`.
        block: A block's rows and columns, for the two padding layouts. By default 64 x 64.

    Returns:
        A new array of the matrix's kind and device. In a blocked layout it is padded with zeros and has four
        axes, of which the last two are a block's.

    Example:
        packed = tw.gemm.pack(np.ones((100, 70), np.float16), "zN")
    """
    matrix = _array(matrix, "the matrix")
    if matrix.ndim < 2:
        raise InputError(f"the matrix has shape {tuple(matrix.shape)}; it needs at least two axes")
    operand = _operand(matrix, layout, block)
    *front, rows, columns = matrix.shape
    storage = operand.storage((rows, columns))
    padded = _zeros(matrix, (*front, *_padded(operand, storage)))
    padded[..., : storage.lines, : storage.length] = _lines(matrix, operand)
    if not operand.blocked:
        return _lines(padded, operand)
    groups, pieces = padded.shape[-2] // storage.group, padded.shape[-1] // storage.piece
    blocks = padded.reshape(*front, groups, storage.group, pieces, storage.piece).swapaxes(-3, -2)
    return _copy(blocks.swapaxes(-4, -3) if operand.pieces_first else blocks)


def unpack(packed: Any, layout: str, shape: tuple[int, ...], block: tuple[int, int] | None = None) -> Any:
    """Copies a matrix out of a layout, which undoes `pack`.

    Args:
        packed: An array as `pack` gives it, or the same flattened.
        layout, block: As they were given to `pack`.
        shape: The matrix's shape, without its padding.

    Returns:
        A new array of that shape, by rows.

    Example:
        matrix = tw.gemm.unpack(packed, "zN", (100, 70))
    """
    packed = _array(packed, "the packed matrix")
    operand = _operand(packed, layout, block)
    sizes = two_sizes(shape[-2:] if isinstance(shape, tuple | list) else shape, "the shape", least=0)
    storage = operand.storage(sizes)
    own = storage.shape if operand.blocked else sizes
    front = tuple(shape[:-2] or packed.shape[: -len(own)])
    if tuple(packed.shape) not in ((*front, *own), (math.prod(front) * storage.size,)):
        raise InputError(
            f"the packed matrix has shape {tuple(packed.shape)}, and {tuple(shape)} as {operand} "
            f"has {(*front, *own)}"
        )
    blocks = packed.reshape(*front, *(storage.shape if packed.ndim == 1 else own))
    if not operand.blocked:
        return _copy(_lines(blocks, operand) if packed.ndim == 1 else blocks)
    blocks = blocks.swapaxes(-4, -3) if operand.pieces_first else blocks
    padded = blocks.swapaxes(-3, -2).reshape(*front, *_padded(operand, storage))
    return _copy(_lines(padded[..., : storage.lines, : storage.length], operand))


def _array(array: Any, name: str) -> Any:
    if not is_array(array):
        return adopt(array, name)
    if "sparse" in str(getattr(array, "layout", "")):
        raise InputError(f"{name} must be a dense tensor")
    if not hasattr(array, "swapaxes"):
        raise InputError(f"{name} is a PyOpenCL array; use its copy on the host")
    return np.asarray(array) if isinstance(array, np.ndarray) else array


def _operand(array: Any, layout: str, block: object) -> Operand:
    operand = operand_named(dtype_named(str(array.dtype).removeprefix("torch.")), layout, block)
    if block is not None and operand.block != two_sizes(block, "a block"):
        raise InputError(f"the layout {layout} has its own block; leave out block=")
    return operand


def _padded(operand: Operand, storage: Storage) -> tuple[int, int]:
    """The count of lines and their length, in whole blocks."""
    if not operand.blocked:
        return storage.lines, storage.length
    groups, pieces = storage.shape[1::-1] if operand.pieces_first else storage.shape[:2]
    return groups * storage.group, pieces * storage.piece


def _lines(array: Any, operand: Operand) -> Any:
    return array if operand.by_row else array.swapaxes(-2, -1)


def _zeros(like: Any, shape: tuple[int, ...]) -> Any:
    if hasattr(like, "new_zeros"):
        return like.new_zeros(shape)
    if isinstance(like, np.ndarray):
        return np.zeros(shape, like.dtype)
    with like.device:
        return sys.modules["cupy"].zeros(shape, like.dtype)


def _copy(view: Any) -> Any:
    copy = _zeros(view, tuple(view.shape))
    copy[...] = view
    return copy
