"""Measures a GEMM operator afresh, beside the vendor library: same process, same inputs, in turn."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from tilewright.errors import TuningError
from tilewright.gemm import reference
from tilewright.gemm.operator import GemmOperator
from tilewright.gemm.task import copies_to_rotate
from tilewright.peers.turns import Times, time_apart
from tilewright.report.units import counted
from tilewright.runtime.cpu import host_clock
from tilewright.runtime.device import Program
from tilewright.runtime.host import off_line_array
from tilewright.runtime.kernel import Array
from tilewright.runtime.timing import time_in_turn
from tilewright.tuning.verify import Verifier, WrongResult


def compare(
    op: GemmOperator,
    seconds: float = 0.5,
    others: Mapping[str, Program] | None = None,
    with_peers: bool = True,
) -> Times:
    """On CUDA beside cuBLAS and any `others`, which are programs that take A, B and C; else beside NumPy."""
    problem, device = op._problem, op._device
    a, b, output = reference.check(problem, np.random.default_rng(1))
    # A peer may round partial sums to the output's type.
    lenient = replace(output, bound=output.bound + 2.0**-6 * np.abs(output.expected).max())
    verifier = Verifier(device, [(a, b, output)], copies_to_rotate(problem, device.info))
    verifier.run(op._program, verifier.checks)
    if device.info.kind == "cuda" or not with_peers:
        programs = _cublas(op) | dict(others or {}) if with_peers else {}
        for name, program in programs.items():
            with _checking(name):
                verifier.run(program, [(a, b, lenient)])
        ours, *times = time_in_turn(
            [verifier.timed(each) for each in (op._program, *programs.values())], seconds
        )
        return Times(ours, dict(zip(programs, times, strict=True)))

    stored = off_line_array(problem.stored_shapes[2], problem.c.numpy)
    stored.fill(np.nan)
    left, right, c = (
        array if operand.by_row else array.T
        for array, operand in zip((a, b, stored), problem.operands, strict=True)
    )
    on_cpu = device.info.kind == "cpu"
    with _blas_threads(device.info.units if on_cpu else None) as threads:
        name = f"NumPy {np.__version__}{' through float32' * (problem.a.itemsize == 2)}, {threads}"
        peer = (
            partial(np.matmul, left, right, out=c)
            if problem.a.itemsize == 4
            else partial(_widened, left, right, c)
        )
        peer()
        with _checking(name):
            lenient.compare(stored)
        timed = partial(host_clock, partial(op, left, right, c)) if on_cpu else verifier.timed(op._program)
        ours, time = time_apart([[timed], [partial(host_clock, peer)]], seconds)
    return Times(ours, {name: time})


def _cublas(op: GemmOperator) -> dict[str, Program]:
    from tilewright.peers import cublas

    device: Any = op._device
    return {"cuBLAS": cublas.Gemm(op._problem, device)} if cublas.library() else {}


def _widened(a: Array, b: Array, c: Array) -> None:
    """NumPy's own 16-bit product does not use BLAS, so this is NumPy at its best."""
    c[...] = a.astype(np.float32) @ b.astype(np.float32)


@contextmanager
def _blas_threads(count: int | None) -> Iterator[str]:
    """Limits them if that can be done, and says how many there are."""
    if count is None or not find_spec("threadpoolctl"):
        yield "its default CPU threads"
        return
    from threadpoolctl import threadpool_limits

    with threadpool_limits(count, "blas"):
        yield counted(count, "CPU thread")


@contextmanager
def _checking(name: str) -> Iterator[None]:
    try:
        yield
    except WrongResult as error:
        raise TuningError(
            f"the peer, {name}, gives a wrong result, so its time would mean nothing"
        ) from error
