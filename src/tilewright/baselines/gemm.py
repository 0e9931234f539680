"""Measures a GEMM operator afresh, beside the vendor library: same process, same inputs, in turn."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilewright.baselines.gemm_pieces import pieces_of, unblocked
from tilewright.baselines.timing import Times, time_beside
from tilewright.core.errors import Error, TuningError
from tilewright.core.program import Array
from tilewright.core.units import counted
from tilewright.gemm import reference
from tilewright.gemm.operand import Operand
from tilewright.gemm.operator import GemmOperator
from tilewright.gemm.problem import Form, KernelArguments, Problem
from tilewright.gemm.signature import signature_of
from tilewright.gemm.task import copies_to_rotate
from tilewright.runtime.arrays.library import swapped
from tilewright.runtime.cpu import host_clock
from tilewright.runtime.device import Executable
from tilewright.runtime.host import off_line_array
from tilewright.runtime.timing import Timed
from tilewright.tuning.verify import Verifier, WrongResult


def compare(
    op: GemmOperator,
    seconds: float = 0.5,
    others: Mapping[str, Executable] | None = None,
    with_peers: bool = True,
) -> Times:
    """On CUDA beside cuBLAS and any `others`, which are called as our programs are; else beside NumPy."""
    problem, device, program = op._problem, op._device, op._buckets[-1].program
    verifier = _verifier(op, problem)
    verifier.run(program, verifier.checks)
    if device.info.kind == "cuda" or not with_peers:
        peers = _cublas(op, verifier) if with_peers else {}
        peers |= {name: _checked(name, other, verifier) for name, other in (others or {}).items()}
        return time_beside(verifier.timed(program), peers, seconds)

    call, plain, on_cpu = (
        KernelArguments._make(verifier.checks[0]),
        unblocked(problem),
        device.info.kind == "cpu",
    )
    given = call if plain == problem else _check(plain)
    c = off_line_array(given.c.size, plain.c.numpy)
    c.fill(given.c.initial)
    peer, wide = _numpy(plain, given, c), _wide(plain)
    with _blas_threads(device.info.units if on_cpu else None) as threads:
        through = "" if wide == plain.a.numpy else f" through {wide}"
        name = f"NumPy {np.__version__}{through}, {threads}"
        peer()
        with _checking(name):
            _lenient(given).c.compare(c)
        timed = partial(host_clock, _as_called(op, call)) if on_cpu else verifier.timed(program)
        return time_beside(timed, {name: partial(host_clock, peer)}, seconds, apart=True)


def compare_if_possible(op: GemmOperator) -> Times:
    """If the vendor library fails, says so on standard error and times the operator alone."""
    try:
        return compare(op)
    except (Error, MemoryError) as error:
        # If the fault is the operator's, this raises it again.
        times = compare(op, with_peers=False)
        print(f"the vendor library was not timed: {str(error) or 'out of memory'}", file=sys.stderr)
        return times


def _check(problem: Problem) -> KernelArguments:
    """Problems that differ only in their layouts get the same numbers."""
    return reference.check(problem, np.random.default_rng(1))


def _verifier(op: GemmOperator, problem: Problem) -> Verifier:
    return Verifier(op._device, [_check(problem)], copies_to_rotate(problem, op._device.info))


def _lenient(call: KernelArguments) -> KernelArguments:
    """A peer may round partial sums to the output's type."""
    slack = 0.0 if call.c.dtype.kind == "i" else 2.0**-6 * np.abs(call.c.expected).max()
    return call._replace(c=replace(call.c, bound=call.c.bound + slack))


def _checked(name: str, program: Executable, verifier: Verifier) -> Timed:
    with _checking(name):
        verifier.run(program, [_lenient(KernelArguments._make(verifier.checks[0]))])
    return verifier.timed(program)


def _cublas(op: GemmOperator, verifier: Verifier) -> dict[str, Timed]:
    """It has no epilogue, blocks or u8, so it gets the nearest problem that it can do."""
    from tilewright.baselines import cublas

    if not cublas.library():
        return {}
    problem = op._problem
    a, b, c = unblocked(problem).operands
    if problem.integer:
        a, b, c = Operand("int8", a.layout), Operand("int8", b.layout), Operand("int32", c.layout)
    nearest = replace(problem, a=a, b=b, c=c, form=problem.form if problem.grouped else Form.PLAIN)
    verifier = verifier if nearest == problem else _verifier(op, nearest)
    name = "cuBLAS, a call a group" if problem.grouped else "cuBLAS"
    if nearest.form != problem.form:
        name += ", the product alone"
    device: Any = op._device
    gemm = cublas.Gemm(nearest, pieces_of(nearest, KernelArguments._make(verifier.checks[0])), device)
    return {name: _checked(name, gemm, verifier)}


def _wide(problem: Problem) -> np.dtype[Any]:
    """NumPy uses BLAS for neither 16-bit floats nor integers, so it is at its best in this type."""
    exact_in_float32 = not problem.integer or problem.k * 255 * 255 <= 1 << 24
    return np.dtype(np.float32 if exact_in_float32 else np.float64)


def _numpy(problem: Problem, call: KernelArguments, c: Array) -> Callable[[], None]:
    """What a user would write."""
    products = [
        tuple(piece.matrices(problem.operands, (call.a, call.b, c))) for piece in pieces_of(problem, call)
    ]
    direct = problem.a.dtype == "fp32" and problem.form != Form.GELU
    product = np.matmul if direct else partial(_widened, problem, call)

    def run() -> None:
        for matrices in products:
            product(*matrices)

    return partial(product, *products[0]) if len(products) == 1 else run


def _widened(problem: Problem, call: KernelArguments, a: Array, b: Array, c: Array) -> None:
    sums = a.astype(wide := _wide(problem), copy=False) @ b.astype(wide, copy=False)
    if problem.c.dtype == "int32":
        sums = sums.astype(np.int64).astype(np.int32)
    if problem.form == Form.SCALED:
        sums = sums.astype(np.float32) * call.first * call.second[:, None]
    c[...] = reference.gelu(sums + call.first) if problem.form == Form.GELU else sums


def _as_called(op: Any, call: KernelArguments) -> Callable[[], object]:
    """The operator with the arrays that a user would give it."""
    problem = op._problem
    stored = call.a, call.b, off_line_array(call.c.size, problem.c.numpy)
    if problem.form == Form.LISTED:
        products = (piece.matrices(problem.operands, stored) for piece in pieces_of(problem, call))
        return partial(op, *zip(*products, strict=True))
    parameters: Any = signature_of(problem, None, op._device.info).parameters
    of_a, of_b, *vectors, of_c = parameters
    a, b, c = (
        array.reshape(swapped(each.shape)).mT if each.transposed else array.reshape(each.shape)
        for array, each in zip(stored, (of_a, of_b, of_c), strict=True)
    )
    return partial(op, a, b, *(call.first, call.second)[: len(vectors)], c)


@contextmanager
def _blas_threads(count: int | None) -> Iterator[str]:
    """Limits them, and says how many there are."""
    if count is None:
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
