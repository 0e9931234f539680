"""Any kind of product as the plain ones that a vendor library would be called for."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from numpy.lib.stride_tricks import as_strided

from tilewright.core.program import Array
from tilewright.gemm.operand import Operand, Operands
from tilewright.gemm.problem import KernelArguments, Problem, Scheduler, Sizes, shapes_of


class Piece(NamedTuple):
    sizes: Sizes
    starts: tuple[int, ...]
    """Of its A, B and C, in elements of the call's."""
    pitches: tuple[int, ...]
    """Their leading dimensions, in elements."""

    def matrices(self, operands: Operands, arrays: tuple[Array, ...]) -> Iterator[Array]:
        for operand, array, shape, start, pitch in zip(
            operands, arrays, shapes_of(self.sizes), self.starts, self.pitches, strict=True
        ):
            line, item = pitch * array.itemsize, array.itemsize
            strides = (line, item) if operand.by_row else (item, line)
            bits = array.ravel()[start:].view(f"u{array.itemsize}")
            yield as_strided(bits, shape, strides).view(array.dtype)


def unblocked(problem: Problem) -> Problem:
    """Also with nothing to unpack or quantize."""
    a, b, c = (Operand(each.dtype, "row" if each.by_row else "column") for each in problem.operands)
    return replace(problem, a=a, b=b, c=c, weights=None, activations="")


def pieces_of(problem: Problem, call: KernelArguments) -> Iterator[Piece]:
    """The problem has no blocks, and a slice's ends rise to m."""
    if problem.scheduler == Scheduler.LISTED:
        for *offsets, m, n, k in call.table.tolist():
            starts = (at // each.itemsize for at, each in zip(offsets, problem.operands, strict=True))
            lines = zip(shapes_of((m, n, k)), problem.operands, strict=True)
            yield Piece((m, n, k), tuple(starts), tuple(shape[each.by_row] for shape, each in lines))
        return
    sizes = problem.m, problem.n, problem.k
    pitches = tuple(
        shape[each.by_row] for shape, each in zip(shapes_of(sizes), problem.operands, strict=True)
    )
    if problem.scheduler == Scheduler.BATCHED:
        for group in range(problem.groups):
            yield Piece(sizes, tuple(group * rows * columns for rows, columns in shapes_of(sizes)), pitches)
        return
    a_row, c_row = (pitches[i] if problem.operands[i].by_row else 1 for i in (0, 2))
    ends = call.table.tolist() if problem.scheduler == Scheduler.SLICED else [problem.m]
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if start < end:
            starts_of_slice = start * a_row, group * problem.n * problem.k, start * c_row
            yield Piece((end - start, problem.n, problem.k), starts_of_slice, pitches)
