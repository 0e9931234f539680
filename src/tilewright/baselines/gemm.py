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
from tilewright.gemm.epilogues.epilogue import Epilogue
from tilewright.gemm.operand import Operand
from tilewright.gemm.operator import GemmOperator
from tilewright.gemm.problem import KernelArguments, Problem, Scheduler
from tilewright.gemm.signature import signature_of
from tilewright.gemm.task import copies_to_rotate
from tilewright.ir.on_arrays import evaluate_on_arrays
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
    call = _check(problem)
    verifier = _verifier(op, problem, call)
    verifier.run(program, verifier.checks)
    if device.info.kind == "cuda" or not with_peers:
        peers = _cublas(op, verifier, call) if with_peers else {}
        peers |= {name: _checked(name, other, verifier, call) for name, other in (others or {}).items()}
        return time_beside(verifier.timed(program), peers, seconds)

    plain, on_cpu = unblocked(problem), device.info.kind == "cpu"
    given = call if plain == problem else _check(plain)
    c = off_line_array(given.c.size, plain.c.numpy)
    c.fill(given.c.initial)
    peer, wide = _numpy(plain, given, c), _wide(plain)
    with _blas_threads(device.info.units if on_cpu else None) as threads:
        through = "" if wide == plain.a.numpy else f" through {wide}"
        name = f"NumPy {np.__version__}{through}, {threads}"
        name += ", with no quantizing" if problem.weights or problem.activations else ""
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


def _verifier(op: GemmOperator, problem: Problem, call: KernelArguments) -> Verifier:
    return Verifier(op._device, [call.flat], copies_to_rotate(problem, op._device.info))


def _lenient(call: KernelArguments) -> KernelArguments:
    """A peer may round partial sums to the output's type."""
    slack = 0.0 if call.c.dtype.kind == "i" else 2.0**-6 * np.abs(call.c.expected).max()
    return call._replace(c=replace(call.c, bound=call.c.bound + slack))


def _checked(name: str, program: Executable, verifier: Verifier, call: KernelArguments) -> Timed:
    with _checking(name):
        verifier.run(program, [_lenient(call).flat])
    return verifier.timed(program)


def _cublas(op: GemmOperator, verifier: Verifier, call: KernelArguments) -> dict[str, Timed]:
    """It has no epilogue, blocks, u8 or quantizing, so it gets the nearest problem that it can do."""
    from tilewright.baselines import cublas

    if not cublas.library():
        return {}
    problem = op._problem
    a, b, c = unblocked(problem).operands
    if problem.integer:
        a, b, c = Operand("int8", a.layout), Operand("int8", b.layout), Operand("int32", c.layout)
    elif problem.is_8_bit:
        a, b, c = (Operand("bf16", each.layout) for each in (a, b, c))
    nearest = replace(problem, a=a, b=b, c=c, epilogue=None, weights=None, activations="")
    if nearest != problem:
        call = _check(nearest)
        verifier = _verifier(op, nearest, call)
    name = "cuBLAS, a call a group" if problem.grouped else "cuBLAS"
    if problem.weights or problem.a.dtype == "fp8":
        name += f", in {a.dtype}"
    if problem.whole_epilogue:
        name += ", the product alone"
    device: Any = op._device
    gemm = cublas.Gemm(nearest, pieces_of(nearest, call), device)
    return {name: _checked(name, gemm, verifier, call)}


def _wide(problem: Problem) -> np.dtype[Any]:
    """NumPy uses BLAS for neither 16-bit floats nor integers, so it is at its best in this type."""
    exact_in_float32 = not problem.integer or problem.k * 255 * 255 <= 1 << 24
    return np.dtype(np.float32 if exact_in_float32 else np.float64)


def _numpy(problem: Problem, call: KernelArguments, c: Array) -> Callable[[], None]:
    """What a user would write."""
    wide, epilogue = _wide(problem), problem.epilogue
    # An epilogue takes all the sums at once.
    sums = np.zeros(c.size * (1 + problem.gated), np.float32) if epilogue else c
    products = [
        tuple(piece.matrices(problem.operands, (call.a, call.b, sums))) for piece in pieces_of(problem, call)
    ]

    def run() -> None:
        for a, b, out in products:
            if a.dtype == out.dtype == wide:
                np.matmul(a, b, out)
                continue
            result = a.astype(wide, copy=False) @ b.astype(wide, copy=False)
            out[...] = result.astype(np.int64).astype(np.int32) if problem.c.dtype == "int32" else result
        if epilogue:
            _finish(problem, epilogue, call, sums, c)

    return (
        partial(np.matmul, *products[0])
        if len(products) == 1 and problem.a.dtype == "fp32" and not epilogue
        else run
    )


def _finish(problem: Problem, epilogue: Epilogue, call: KernelArguments, sums: Array, c: Array) -> None:
    if problem.scheduler != Scheduler.LISTED:
        front, order = (problem.batch, problem.m, -1), (problem.batch, -1, problem.m)
        sums, c = (each.reshape(front) if problem.c.by_row else each.reshape(order).mT for each in (sums, c))
    values = {each: sums[..., half :: len(epilogue.sums)] for half, each in enumerate(epilogue.sums)}
    for position, (extra, array) in enumerate(zip(epilogue.extras, call.extras, strict=True)):
        if extra.axes == "gn":
            is_sliced = problem.scheduler == Scheduler.SLICED
            array = array.repeat(np.diff(call.table, prepend=0), 0) if is_sliced else array[:, None]
        array, pair = array[..., None] if extra.axes == "m" else array, epilogue.variables_of(position)
        values |= {each: array[..., half :: len(pair)] for half, each in enumerate(pair)}
    [c[...]] = evaluate_on_arrays([epilogue.expression], values)


def _as_called(op: Any, call: KernelArguments) -> Callable[[], object]:
    """The operator with the arrays that a user would give it."""
    problem = op._problem
    stored = call.a, call.b, off_line_array(call.c.size, problem.c.numpy)
    if problem.scheduler == Scheduler.LISTED:
        products = (piece.matrices(problem.operands, stored) for piece in pieces_of(problem, call))
        return partial(op, *zip(*products, strict=True))
    parameters: Any = signature_of(problem, None, op._device.info).parameters
    of_a, of_b, *_, of_c = parameters
    a, b, c = (
        array.reshape(swapped(each.shape)).mT if each.transposed else array.reshape(each.shape)
        for array, each in zip(stored, (of_a, of_b, of_c), strict=True)
    )
    return partial(
        op, a, b, *([call.table] if problem.scheduler == Scheduler.SLICED else []), *call.extras, c
    )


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
