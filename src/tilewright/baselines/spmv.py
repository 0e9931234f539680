"""Measures a sparse operator afresh, beside its peers: same process, same inputs, in turn."""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy

from tilewright.baselines import mkl as intel
from tilewright.baselines.checking import POISON, Reference, random_values
from tilewright.baselines.timing import Times, time_beside
from tilewright.core.program import Array
from tilewright.report import spmv as spmv_report
from tilewright.report.outcome import Outcome
from tilewright.report.section import Section
from tilewright.runtime.bandwidth import read_bandwidth
from tilewright.runtime.cpu import host_clock
from tilewright.runtime.device import Work
from tilewright.runtime.timing import Timed, among_others
from tilewright.sparse.operator import SparseOperator

SCIPY = f"SciPy {scipy.__version__} CSR, 1 CPU thread"


@dataclass(frozen=True)
class Comparison(Times):
    bytes: int
    """What one product must move: the packed matrix, x and y, once each."""
    error: float
    """The largest |y - float64 result| of any row, over that row of |A||x|."""
    mkl: "Comparison | None" = None
    """MKL's routines beside `op(x, out=y)`, timed separately; None unless MKL ran."""


def compare(op: SparseOperator, seconds: float = 0.5, *, mkl: bool = False) -> Comparison:
    """On the CPU the time is that of the Python call; on a GPU, of the launches it makes.

    With `mkl`, an operator on the CPU is also timed beside MKL on as many threads, if MKL is installed.
    """
    matrix, device = op._matrix, op._device
    csr, x = matrix.as_scipy(), random_values(matrix.columns, op.dtype)
    y = np.full(matrix.rows, np.nan, op.dtype)
    reference = Reference(csr, x)
    error = reference.error(op(x, out=y))
    peers: dict[str, Timed] = {}
    if device.info.kind == "cpu":
        # As a user writes it, and as the peer does, making a new result on each call.
        ours: Timed = partial(host_clock, lambda: op @ x)
    else:
        source, target = device.upload(x), device.upload(y)
        ours = among_others(device, op._on_buffers(source.handle, target.handle).queue)
    if device.info.kind != "cuda":
        peers[SCIPY] = partial(host_clock, lambda: csr @ x)
    elif matrix.nnz:
        for name, work in _cusparse(op, source, target):
            y.fill(POISON)
            device.write(target, y)
            work(device.stream)
            device.read(target, y)
            reference.check(f"the peer, cuSPARSE {name},", y)
            peers[f"cuSPARSE {name}"] = among_others(device, work)
    times = time_beside(ours, peers, seconds)
    beside_mkl = None
    if mkl and device.info.kind == "cpu" and matrix.nnz and intel.library():
        beside_mkl = _compare_with_mkl(op, x, y, reference, seconds)
    return Comparison(**vars(times), bytes=op._bytes, error=error, mkl=beside_mkl)


def _compare_with_mkl(
    op: SparseOperator, x: Array, y: Array, reference: Reference, seconds: float
) -> Comparison:
    error = reference.error(op(x, out=y))
    peers: dict[str, Timed] = {}
    with intel.using_threads(op._device.info.units):
        for way, product in intel.products(op._matrix, x, y):
            name = f"MKL {intel.version()} {way}"
            y.fill(POISON)
            product()
            reference.check(f"the peer, {name},", y)
            peers[name] = partial(host_clock, product)
        ours = partial(host_clock, lambda: op(x, out=y))
        times = time_beside(ours, peers, seconds, apart=True)
    return Comparison(**vars(times), bytes=op._bytes, error=error)


def outcome(
    op: SparseOperator, name: str, comparison: Comparison, *, given: bool = False, width: int = 120
) -> Outcome:
    """What `tilewright spmv` reports. `given` says that the user gave the design."""
    assert op.tuning is not None
    summary = comparison.added_to(op._summary())
    facts = {
        "matrix": name,
        "rows": op.shape[0],
        "columns": op.shape[1],
        "nnz": op.nnz,
        "dtype": op.dtype.name,
        "device": op.device,
        "hardware": str(op._device.info),
        "design": op.design.line,
        "skeleton": op.tuning.best.config["skeleton"] if op.tuning.best else None,
        "given": given,
        "bytes_moved": comparison.bytes,
        "bandwidth_gbs": read_bandwidth(op._device) / 1e9,
        "error": comparison.error,
    }
    title = f"{os.path.basename(name)}: {summary.title}"
    return spmv_report.outcome(Section(op.tuning, replace(summary, title=title)), facts, width)


def _cusparse(op: SparseOperator, x: Any, y: Any) -> list[tuple[str, Work]]:
    from tilewright.baselines import cusparse

    device: Any = op._device
    return list(cusparse.products(op._matrix, device, x, y)) if cusparse.library() else []
