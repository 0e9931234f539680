"""Finds the stages that are plain products of 16-bit or 8-bit matrices, and cuts a program at them.

The GEMM family has tensor cores and dot-product instructions for those. In float32 a schedule is as fast as
its kernels are, and can fuse the neighbouring stages.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.core.dtypes import DTYPES
from tilewright.core.program import Array
from tilewright.ir import expr as ir
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.reads import plain_axes
from tilewright.te.schedule.rewrites import value_at
from tilewright.te.tensor.operations import ComputeOp, Operation, PlaceholderOp, Storage, Tensor, new_compute

# The types of the results, by those of the two operands.
_RESULTS: dict[tuple[str, str], tuple[str, ...]] = {
    (each, each): (each, "float32") for each in ("float16", "bfloat16")
}
_RESULTS |= {(a, b): ("int32",) for a in ("int8", "uint8") for b in ("int8", "uint8")}
# A smaller product gains less than the launch that it no longer shares.
_MIN_MULTIPLICATIONS, _MIN_SIDE = 1 << 20, 8


@dataclass(frozen=True)
class Product:
    """`tensors` are A, B and C."""

    tensors: tuple[Tensor, Tensor, Tensor]
    sizes: tuple[int, int, int]
    layouts: tuple[str, str, str]
    """As `gemm.tune` takes them."""


@dataclass(frozen=True)
class Expressions:
    """The stages between products, as a problem of their own. `tensors` are its arguments in the whole."""

    tensors: tuple[Tensor, ...]
    problem: Problem


def cut_at_products(problem: Problem) -> list[Product | Expressions]:
    """The parts in the order in which they run, or none if there is no such product.

    A program that has vars or scans is not cut.
    """
    if problem.values or not all(isinstance(op, ComputeOp | PlaceholderOp) for op in problem.ops):
        return []
    ready = {each.buffer for each in problem.tensors if isinstance(each.op, PlaceholderOp)}
    parts: list[Product | Expressions] = []

    def compute(tensors: Sequence[Tensor]) -> None:
        if missing := [each for each in dict.fromkeys(tensors) if each.buffer not in ready]:
            parts.append(_apart(problem, missing, ready))
            ready.update(each.buffer for each in missing)

    for product in filter(None, (_product_of(problem, op) for op in problem.ops)):
        compute(product.tensors[:2])
        parts.append(product)
        ready.add(product.tensors[2].buffer)
    if parts:
        compute(problem.outputs)
    return parts


def _product_of(problem: Problem, op: Operation) -> Product | None:
    if not isinstance(op, ComputeOp) or not (fold := op.fold) or (len(op.axis), len(fold.axes)) != (2, 1):
        return None
    is_sum = fold.operator == "+" and not fold.init and fold.where is ir.TRUE
    term, (i, j), [k], result = op.values[0], op.axis, fold.axes, op.output(0)
    if not is_sum or fold.starts[0] is not ir.ZERO or not isinstance(term, ir.Binary) or term.op != "*":
        return None
    extents = {axis: extent for axis, _, extent in op.ranges}
    found: dict[int, tuple[Tensor, str]] = {}
    for load in filter(None, map(_matrix_read, term.children)):
        axes = plain_axes(load, [i, j, k])
        for side, (first, second) in enumerate([(i, k), (k, j)]):
            for layout, order in ("row", [first, second]), ("column", [second, first]):
                is_whole = load.buffer.shape == tuple(extents[each] for each in order)
                if is_whole and list(map(id, axes)) == list(map(id, order)):
                    assert isinstance(load.buffer, Storage)
                    found[side] = load.buffer.tensor, f"{DTYPES[load.dtype].short_name}:{layout}"
    if len(found) < 2 or result.dtype not in _RESULTS.get((found[0][0].dtype, found[1][0].dtype), ()):
        return None
    m, n, depth = map(problem.size, extents.values())
    if m * n * depth < _MIN_MULTIPLICATIONS or min(n, depth) < _MIN_SIDE:
        return None
    (a, a_layout), (b, b_layout) = found[0], found[1]
    return Product(
        (a, b, result), (m, n, depth), (a_layout, b_layout, f"{DTYPES[result.dtype].short_name}:row")
    )


def _matrix_read(factor: ir.Expr) -> ir.Load | None:
    """The read that a factor is, behind any stages that only transpose, and casts to the type of the sum."""
    if isinstance(factor, ir.Cast) and factor.dtype in ("float32", "int32"):
        inner = _matrix_read(factor.value)
        return inner if inner and ("float" in inner.dtype) == ("float" in factor.dtype) else None
    if not isinstance(factor, ir.Load) or not isinstance(factor.buffer, Storage) or len(factor.indices) != 2:
        return None
    op = factor.buffer.tensor.op
    if isinstance(op, ComputeOp) and not op.fold and (inner := _matrix_read(value_at(op, factor))):
        pairs = (set(zip(each.indices, each.buffer.shape, strict=True)) for each in (inner, factor))
        return inner if next(pairs) == next(pairs) else factor
    return factor


def _apart(problem: Problem, wanted: Sequence[Tensor], ready: set[Storage]) -> Expressions:
    """Their stages again, reading placeholders where a tensor is ready."""
    inputs: dict[Tensor, Tensor] = {}
    twins: dict[ir.Buffer, Tensor] = {}

    def sources(op: Operation) -> Iterator[Operation]:
        for tensor in op.input_tensors:
            if tensor.buffer not in ready:
                yield tensor.op
            elif tensor not in inputs:
                inputs[tensor] = twins[tensor.buffer] = _placeholder_like(tensor.buffer)

    for op in ir.post_order([each.op for each in wanted], lambda op: list(sources(op))):
        assert isinstance(op, ComputeOp)
        moved = op.rewritten(_reading(twins))
        twins |= zip(op.buffers, new_compute(op.name, op.axis, moved.values, moved.fold).outputs, strict=True)
    examples: dict[ir.Buffer, Array] = {
        twin.buffer: problem.examples[own.buffer]
        for own, twin in inputs.items()
        if own.buffer in problem.examples
    }
    args = *inputs.values(), *(twins[each.buffer] for each in wanted)
    return Expressions((*inputs, *wanted), replace(problem, args=args, examples=examples))


def _placeholder_like(buffer: Storage) -> Tensor:
    return PlaceholderOp(buffer.name, [Storage(buffer.name, buffer.dtype, buffer.shape)]).output(0)


def _reading(twins: Mapping[ir.Buffer, Tensor]) -> ir.Rewriter:
    return ir.redirecting(twins, lambda load: ir.Load(twins[load.buffer].buffer, load.indices))
