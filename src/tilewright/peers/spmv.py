"""Measures a sparse operator afresh, beside its peer: same process, same inputs, in turn."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy
import scipy.sparse as sp

from tilewright.errors import TuningError
from tilewright.report.spmv import SpmvSummary
from tilewright.runtime.bandwidth import read_bandwidth
from tilewright.runtime.cpu import host_clock
from tilewright.runtime.device import Work
from tilewright.runtime.kernel import Array
from tilewright.runtime.timing import Timed, time_in_turn
from tilewright.sparse.operator import SparseOperator


@dataclass(frozen=True)
class Comparison:
    seconds: float
    bytes: int
    """What one product must move: the packed matrix, x and y, once each."""
    error: float
    """The largest |y - float64 result| of any row, over that row of |A||x|."""
    peers: dict[str, float]
    """Seconds by name; empty if no peer is installed."""

    @property
    def best_peer(self) -> tuple[str, float] | None:
        return min(self.peers.items(), key=lambda peer: peer[1], default=None)


def compare(op: SparseOperator, seconds: float = 0.5) -> Comparison:
    """On the CPU the time is that of the Python call; on a GPU, of the launches it makes."""
    matrix, device = op._matrix, op._device
    csr: Any = sp.csr_array((matrix.values, matrix.indices, matrix.indptr), shape=op.shape)
    x = np.random.default_rng(1).uniform(-1, 1, matrix.columns).astype(op.dtype)
    y = np.full(matrix.rows, np.nan, op.dtype)
    wide = sp.csr_array((csr.data.astype(np.float64, copy=False), csr.indices, csr.indptr), shape=op.shape)
    exact, scale = wide @ x.astype(np.float64), abs(wide) @ np.abs(x, dtype=np.float64)
    del wide

    def error_of(result: Array) -> float:
        rows = (scale > 0) & (scale < np.finfo(op.dtype).max)
        return float(np.max(np.abs(result[rows] - exact[rows]) / scale[rows], initial=0))

    error = error_of(op(x, out=y))
    peers: dict[str, Timed] = {}
    if device.info.kind == "cpu":
        # As a user writes it, and as the peer does, making a new result on each call.
        ours: Timed = partial(host_clock, lambda: op @ x)
    else:
        source, target = device.upload(x), device.upload(y)
        ours = partial(
            device.clock, lambda stream: op._program(stream, source.handle, target.handle, 1.0, 0.0)
        )
    if device.info.kind != "cuda":
        peers[f"SciPy {scipy.__version__} CSR, 1 CPU thread"] = partial(host_clock, lambda: csr @ x)
    elif matrix.nnz:
        for name, work in _cusparse(op, source, target):
            # A peer that was set up wrongly could be fast for the wrong reason.
            device.write(target, np.full_like(y, 1e30))
            work(device.stream)
            device.read(target, y)
            if error_of(y) > 1000 * np.finfo(op.dtype).eps ** 0.75:
                raise TuningError(f"the peer, cuSPARSE {name}, gives a wrong result on this matrix")
            peers[f"cuSPARSE {name}"] = partial(device.clock, work)
    time, *peer_times = time_in_turn([ours, *peers.values()], seconds)
    return Comparison(time, op._bytes, error, dict(zip(peers, peer_times, strict=True)))


def summarise(op: SparseOperator, name: str) -> SpmvSummary:
    assert op.tuning is not None
    comparison = compare(op)
    peer, peer_seconds = comparison.best_peer or (None, None)
    return SpmvSummary(
        matrix=name,
        rows=op.shape[0],
        columns=op.shape[1],
        nnz=op.nnz,
        dtype=op.dtype.name,
        device=op.device,
        hardware=str(op._device.info),
        design=op.design.describe(op._matrix.longest_row),
        time_us=comparison.seconds * 1e6,
        bytes_moved=comparison.bytes,
        bandwidth_gbs=read_bandwidth(op._device) / 1e9,
        error=comparison.error,
        peer=peer,
        peer_time_us=peer_seconds and peer_seconds * 1e6,
        **SpmvSummary.search_facts(op.tuning),
    )


def _cusparse(op: SparseOperator, x: Any, y: Any) -> list[tuple[str, Work]]:
    from tilewright.peers import cusparse

    device: Any = op._device
    return list(cusparse.products(op._matrix, device, x, y)) if cusparse.library() else []
