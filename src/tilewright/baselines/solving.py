"""A solve beside SciPy's or, on CUDA, CuPy's: the same method, and Jacobi if we have a preconditioner."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from tilewright.core.program import Array
from tilewright.linalg.chosen import RESTART, Solver
from tilewright.runtime.samples import Samples

_SAMPLES, _SAMPLING_SECONDS = 7, 1.0
# The peer is stopped after this many times our time, or after so many seconds if that is longer.
_PEER_FACTOR, _PEER_SECONDS = 20, 10.0


class Comparison(NamedTuple):
    ours: Samples
    peer: str
    theirs: Samples | None
    """None if the peer did not reach the tolerance."""
    peer_seconds: float
    """How long its first solve ran."""


class _TooLong(Exception):
    pass


def compare(solver: Solver, b: Array) -> Comparison:
    on_gpu = solver.operator.device.startswith("cuda") and find_spec("cupy") is not None
    with import_module("cupy").cuda.Device(solver.operator._device.index) if on_gpu else nullcontext():
        return _compare(solver, b, on_gpu)


def _compare(solver: Solver, b: Array, on_gpu: bool) -> Comparison:
    arrays, sparse = map(
        import_module, ("cupy", "cupyx.scipy.sparse") if on_gpu else ("numpy", "scipy.sparse")
    )
    linalg, csr = import_module(f"{sparse.__name__}.linalg"), solver.operator.tocsr()
    dtype = np.result_type(csr.dtype, b.dtype)
    matrix, side = sparse.csr_matrix(sp.csr_matrix(csr.astype(dtype))), arrays.asarray(b, dtype)
    method = solver.method if hasattr(linalg, solver.method) else "gmres"
    options: dict[str, Any] = {"rtol": solver.rtol, "atol": solver.atol}
    if method == "gmres":
        options["restart"] = RESTART
    if solver.preconditioner:
        options["M"] = sparse.diags(1 / matrix.diagonal(), format="csr")
    peer = f"{'CuPy' if on_gpu else 'SciPy'}'s {method}{' with Jacobi' if solver.preconditioner else ''}"

    ours = _sampled(lambda: solver(side))
    start = time.perf_counter()

    def watch(_: object) -> None:
        if time.perf_counter() - start > max(_PEER_FACTOR * ours.median, _PEER_SECONDS):
            raise _TooLong

    try:
        kind = {"callback_type": "pr_norm"} if method == "gmres" else {}
        with np.errstate(all="ignore"):
            has_converged = not getattr(linalg, method)(matrix, side, callback=watch, **options, **kind)[1]
    except (_TooLong, MemoryError, np.linalg.LinAlgError):
        has_converged = False
    seconds = time.perf_counter() - start
    theirs = None
    if has_converged:
        again = seconds < _PEER_SECONDS / 2
        theirs = (
            _sampled(lambda: getattr(linalg, method)(matrix, side, **options))
            if again
            else Samples([seconds])
        )
    return Comparison(ours, peer, theirs, seconds)


def _sampled(work: Callable[[], object]) -> Samples:
    """Both sides wait for their last residual, so the wall clock serves."""
    seconds: list[float] = []
    while len(seconds) < _SAMPLES and (len(seconds) < 2 or sum(seconds) < _SAMPLING_SECONDS):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return Samples(seconds)
