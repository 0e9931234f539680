"""A sparse operator as a report shows it. A large matrix is sampled, so that this is always quick."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from tilewright.core.integers import ceil_div
from tilewright.core.program import Array, Kernel
from tilewright.report.summary import SHADES, Bin, KernelSummary, Node, of_kernels
from tilewright.runtime.device import DeviceInfo
from tilewright.sparse.graph.design import Design, Fork, Graph, Leaf, Then
from tilewright.sparse.problem import Matrix

_CELLS = 160
_SAMPLE = 1 << 19
_MAX_BINS = 16
# A sample would miss the few long rows that decide a design, so rows of this length are all found.
_LONG = 1024


def summarize(
    matrix: Matrix, design: Design, kernels: Iterable[Kernel], nbytes: int, device: DeviceInfo
) -> KernelSummary:
    graph = _node(design.graph)
    return replace(
        of_kernels(kernels, device),
        title=f"spmv {matrix}",
        design=design.line,
        flops=(8 if matrix.dtype.kind == "c" else 2) * matrix.nnz,
        nbytes=nbytes,
        arithmetic=np.finfo(matrix.dtype).dtype.name,
        shape=(matrix.rows, matrix.columns),
        pattern=_pattern(matrix) if matrix.nnz else "",
        pattern_sampled=matrix.nnz > _SAMPLE,
        row_lengths=_row_lengths(matrix) if matrix.nnz else (),
        row_lengths_sampled=matrix.rows > _SAMPLE,
        graph=Node((str(design.execution), *graph.steps), graph.branches),
    )


def flag_place(design: Design, constants: Sequence[Array]) -> int | None:
    """Which packed array starts with the flag of `format.h`, if the design has one."""
    if not design.takes_any_values or design.value_forms == {"plain"}:
        return None
    if "symmetric" in design.value_forms:
        return 1
    return next((place for place, each in enumerate(constants) if each.dtype == np.float32), None)


def bytes_moved(matrix: Matrix, design: Design, constants: Sequence[Array], is_full: bool = False) -> int:
    """By one product. A GPU that stores its values in two forms reads the plain ones if `is_full`."""
    moved = sum(each.nbytes for each in constants) + (matrix.rows + matrix.columns) * matrix.dtype.itemsize
    if flag_place(design, constants) is None:
        return moved
    if "symmetric" in design.value_forms:
        return moved if is_full else moved - constants[0].nbytes // 2
    plain = moved - sum(each.nbytes for each in constants if each.dtype == np.float32)
    return plain if is_full else plain - 4 * matrix.nnz


def _sample(count: int) -> Array:
    """A stratified sample of the indices below `count`, ascending. A fixed stride aliases with stencils."""
    if count <= _SAMPLE:
        return np.arange(count)
    indices = (np.arange(_SAMPLE) + np.random.default_rng(0).random(_SAMPLE)) * (count / _SAMPLE)
    return np.minimum(indices.astype(np.int64), count - 1)


def _pattern(matrix: Matrix) -> str:
    """Shades go by the logarithm of a cell's entries."""
    # Cells of unequal sizes would show as stripes.
    tall, wide = ceil_div(matrix.rows, _CELLS), ceil_div(matrix.columns, _CELLS)
    height, width = ceil_div(matrix.rows, tall), ceil_div(matrix.columns, wide)
    indices = _sample(matrix.nnz)
    first_rows = np.minimum(np.arange(height + 1) * tall, matrix.rows)
    bands = np.repeat(np.arange(height), np.diff(np.searchsorted(indices, matrix.indptr[first_rows])))
    cells = bands * width + matrix.indices[indices] // wide
    counts = np.bincount(cells, minlength=height * width).reshape(height, width)
    shades = np.ceil(SHADES * (np.log1p(counts) / np.log1p(counts).max())).astype(np.uint8)
    return "\n".join(line.tobytes().decode() for line in shades + ord("0"))


def _row_lengths(matrix: Matrix) -> tuple[Bin, ...]:
    indptr, rows = matrix.indptr, _sample(matrix.rows)
    short = indptr[rows + 1] - indptr[rows]
    # A long row holds one of these entries.
    probed = np.unique(np.searchsorted(indptr, np.arange(0, matrix.nnz, _LONG, dtype=np.int32), "right"))
    long = indptr[probed] - indptr[probed - 1]
    counts, long = np.bincount(short[short < _LONG]), long[long >= _LONG]
    seen = np.flatnonzero(counts)
    lengths = np.concatenate([seen, long])
    weights = np.concatenate([counts[seen] * (matrix.rows / len(rows)), np.ones(len(long))])
    least, most = int(lengths.min()), int(lengths.max())
    if most - least < _MAX_BINS:
        edges = np.arange(least, most + 2)
    else:
        edges = (1 << np.arange(least.bit_length(), most.bit_length() + 2)) // 2
    bins = np.searchsorted(edges, lengths, "right") - 1
    table = edges[:-1], edges[1:] - 1, np.bincount(bins, weights), np.bincount(bins, weights * lengths)
    return tuple(Bin(*line) for line in np.rint(table).astype(np.int64).T.tolist())


def _node(graph: Graph) -> Node:
    match graph:
        case Leaf():
            return Node(tuple(str(graph).split(" > ")))
        case Then(operator, rest):
            steps, branches = _node(rest)
            return Node((str(operator), *steps), branches)
        case Fork(operator, first, second):
            return Node((str(operator),), (_node(first), _node(second)))
