"""Inputs on which a problem's kernels are verified and timed, where the user has given none."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from tilewright.core.program import Array
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import BOOL, FLOATS, HALVES, LIMITS
from tilewright.ir.error_bounds import Grid
from tilewright.te.auto.problem import Problem
from tilewright.te.tensor.operations import ComputeOp, PlaceholderOp

# Large arrays repeat with a prime period, which is many times quicker than drawing all of them.
_PERIOD = 262_139
# Few bits, so that sums of products are exact and one missing term shows.
_SIGNED, _FRACTIONS, _INTEGERS = Grid(1 / 16, 4), Grid(1 / 64, 1), Grid(1, 8)
_SIGNS, _EXACT_TERMS = Grid(1, 1), 128
_PARTIAL_FUNCTIONS = "log", "log2", "log10", "log1p", "sqrt", "pow", "asin", "acos", "atanh"


class Inputs:
    def __init__(self, problem: Problem, seed: int) -> None:
        self._problem, self._rng = problem, np.random.default_rng(seed)
        self._ops = [op for op in problem.ops if isinstance(op, ComputeOp)]
        self._nodes = list(ir.nodes(expr for op in self._ops for expr in op.expressions))
        self.grids: dict[ir.Buffer, Grid] = {}
        """What is known of the numbers that are made up."""
        inputs = (each.buffer for each in problem.tensors if isinstance(each.op, PlaceholderOp))
        self._periods = {each: self._period(each) for each in inputs if each not in problem.examples}

    @cached_property
    def _density(self) -> float:
        """The share of elements that are not 0. A long sum in 16 bits is exact only if most terms are 0."""
        if any(isinstance(node, ir.Binary) and node.op == "/" and node.b.buffers for node in self._nodes):
            return 1
        shares = [1.0]
        for op in self._ops:
            if op.fold and op.fold.operator == "+" and op.buffers[0].dtype in HALVES:
                terms = math.prod(map(self._problem.size, op.fold.extents))
                shares.append((_EXACT_TERMS / max(terms, 1)) ** (1 / max(len(ir.loads(op.values)), 1)))
        return min(shares)

    def arrays(self) -> dict[ir.Buffer, Array]:
        made: dict[ir.Buffer, Array] = {
            buffer: np.resize(period.astype(buffer.dtype), self._problem.shape(buffer))
            for buffer, period in self._periods.items()
        }
        return {**self._problem.examples, **made}

    def _period(self, buffer: ir.Buffer) -> Array:
        problem, rng = self._problem, self._rng
        count = min(problem.count(buffer), _PERIOD)
        if buffer.dtype == BOOL:
            return rng.integers(0, 2, count)
        if buffer.dtype not in FLOATS:
            most = LIMITS[buffer.dtype][1]
            if size := min(_ranged(problem, self._ops, buffer), default=0):
                return np.sort(rng.integers(0, min(size + 1, most), problem.count(buffer)))
            if size := min(_indexed(problem, self._nodes, buffer), default=0):
                return rng.integers(0, min(size, most), count)
            self.grids[buffer] = _INTEGERS
            return rng.integers(0 if buffer.dtype[0] == "u" else -8, 9, count)
        if any(isinstance(node, ir.Call) and node.name in _PARTIAL_FUNCTIONS for node in self._nodes):
            self.grids[buffer] = _FRACTIONS
            return rng.integers(1, 64, count) * _FRACTIONS.step
        if (density := self._density) < 1:
            self.grids[buffer] = _SIGNS
            return np.where(rng.random(count) < density, rng.choice([-1, 1, 1], count), 0)
        # Their mean is not 0, so that a long sum is large beside its bound. None is 0, for divisors.
        self.grids[buffer], steps = _SIGNED, np.clip(np.rint(rng.normal(4, 16, count)), -64, 64)
        return np.where(steps, steps, 1) * _SIGNED.step


def _indexed(problem: Problem, nodes: list[ir.Expr], buffer: ir.Buffer) -> Iterator[int]:
    """The sizes of the dimensions that the buffer's elements index."""
    for load in (node for node in nodes if isinstance(node, ir.Load)):
        for index, size in zip(load.indices, problem.shape(load.buffer), strict=True):
            if any(each.buffer is buffer for each in _outermost_loads(index)):
                yield size


def _outermost_loads(index: ir.Expr) -> Iterator[ir.Load]:
    found = ir.nodes([index], lambda node: () if isinstance(node, ir.Load) else node.children)
    return (node for node in found if isinstance(node, ir.Load))


def _ranged(problem: Problem, ops: list[ComputeOp], buffer: ir.Buffer) -> Iterator[int]:
    """The sizes of the dimensions that run over a range which the buffer gives, as a sparse row's is."""
    for op in ops:
        axes = {axis.node for axis, start, extent in op.ranges if buffer in start.buffers | extent.buffers}
        for load in ir.loads(op.values) if axes else ():
            pairs = zip(load.indices, problem.shape(load.buffer), strict=True)
            yield from (size for index, size in pairs if index.variables & axes and not index.buffers)
