"""Measures an operator's block product Y = A X beside its peers: cuSPARSE on CUDA, SciPy elsewhere."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from tilewright.baselines.checking import POISON, Reference, random_values
from tilewright.baselines.spmv import SCIPY, Comparison
from tilewright.baselines.timing import time_beside
from tilewright.core.program import Array, Buffer
from tilewright.runtime.cpu import host_clock
from tilewright.runtime.device import Work
from tilewright.runtime.timing import Timed, among_others
from tilewright.sparse.operator import SparseOperator
from tilewright.sparse.problem import Matrix

_SAMPLE_ROWS, _SAMPLE_ENTRIES, _SAMPLE_RUNS = 20_000, 500_000, 20
# X repeats after this many values. It is prime, so that no mistaken stride finds the same value.
_PERIOD = 1_000_003
_OURS = "our block product"


def compare_block(op: SparseOperator, k: int, seconds: float = 0.3) -> Comparison:
    """As `compare`, for an X of k columns. Results are checked, and the error taken, on a sample of rows."""
    rows, columns = op.shape
    values = random_values(min(columns * k, _PERIOD), op.dtype)
    x = np.resize(values, (columns, k))
    set_up = _beside_cusparse if op._device.info.kind == "cuda" else _beside_scipy
    error, ours, peers = set_up(op, x, _Sample(op._matrix))
    times = time_beside(ours, peers, seconds)
    moved = op._bytes + (k - 1) * (rows + columns) * op.dtype.itemsize
    return Comparison(**vars(times), bytes=moved, error=error)


class _Sample:
    """Rows to check. They come in runs, so that a few small copies bring them back from a GPU."""

    def __init__(self, matrix: Matrix) -> None:
        count = min(_SAMPLE_ROWS, _SAMPLE_ENTRIES * matrix.rows // max(matrix.nnz, 1))
        if matrix.rows <= max(count, _SAMPLE_RUNS):
            self.runs = [range(matrix.rows)]
        else:
            length = max(count // _SAMPLE_RUNS, 1)
            starts = np.linspace(0, matrix.rows - length, _SAMPLE_RUNS, dtype=int)
            self.runs = [range(start, start + length) for start in starts]
            # Kernels often have a separate path for long rows.
            longest = int(np.diff(matrix.indptr).argmax())
            self.runs.append(range(longest, longest + 1))
        self.rows = np.concatenate([np.arange(run.start, run.stop) for run in self.runs])
        part = matrix.as_scipy()[self.rows]
        # Only the rows of X that the sample reads are widened.
        self._columns, indices = np.unique(part.indices, return_inverse=True)
        self._csr = sp.csr_array((part.data, indices, part.indptr), (len(self.rows), len(self._columns)))

    def reference(self, x: Array) -> Reference:
        return Reference(self._csr, x[self._columns])


def _beside_scipy(op: SparseOperator, x: Array, sample: _Sample) -> tuple[float, Timed, dict[str, Timed]]:
    device, csr, reference = op._device, op._matrix.as_scipy(), sample.reference(x)
    reference.check(f"the peer, {SCIPY},", (csr @ x)[sample.rows])
    y = np.empty((op.shape[0], x.shape[1]), op.dtype)
    y[sample.rows] = np.nan
    error = reference.check(_OURS, op(x, out=y)[sample.rows])
    if device.info.kind == "cpu":
        # As the peer does, making a new result on each call.
        ours: Timed = partial(host_clock, lambda: op @ x)
    else:
        ours = among_others(device, _our_work(op, x.shape[1], device.upload(x), device.allocate(y.nbytes)))
    return error, ours, {SCIPY: partial(host_clock, lambda: csr @ x)}


def _beside_cusparse(op: SparseOperator, x: Array, sample: _Sample) -> tuple[float, Timed, dict[str, Timed]]:
    from tilewright.baselines import cusparse

    device: Any = op._device
    (rows, columns), k, item = op.shape, x.shape[1], op.dtype.itemsize
    source, target = device.upload(x), device.allocate(rows * k * item)
    # Column-major ways read the same buffer as another random X, which spares a transposed copy.
    references = {"row": sample.reference(x), "column": sample.reference(x.reshape(k, columns).T)}

    def pieces(result: Array, layout: str) -> Iterator[tuple[Buffer, Array]]:
        """Each contiguous stretch of the sample: on the device, and in `result`."""
        done = 0
        for run in sample.runs:
            part = result[done : done + len(run)]
            done += len(run)
            if layout == "row":
                yield Buffer(target.handle + run.start * k * item, part.nbytes), part
            else:
                for j, column in enumerate(part.T):
                    yield Buffer(target.handle + (j * rows + run.start) * item, column.nbytes), column

    def check(who: str, work: Work, layout: str, poison: float) -> float:
        result = np.full((len(sample.rows), k), poison, op.dtype, order="C" if layout == "row" else "F")
        for piece in pieces(result, layout):
            device.write(*piece)
        work(device.stream)
        for piece in pieces(result, layout):
            device.read(*piece)
        return references[layout].check(who, result)

    ours = _our_work(op, k, source, target)
    error = check(_OURS, ours, "row", np.nan)
    peers: dict[str, Timed] = {}
    if op.nnz and cusparse.library():
        for name, layout, work in cusparse.block_products(op._matrix, device, source, target, k):
            check(f"the peer, cuSPARSE {name},", work, layout, POISON)
            peers[f"cuSPARSE {name}"] = among_others(device, work)
    return error, among_others(device, ours), peers


def _our_work(op: SparseOperator, k: int, x: Buffer, y: Buffer) -> Work:
    work = op._on_buffers(x.handle, y.handle, k)
    # The default argument keeps the buffers alive.
    return lambda stream, kept=(x, y): work.queue(stream)  # type: ignore[misc]
