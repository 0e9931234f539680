"""Stages that compute whole tiles, even past the ends of their tensors. Nothing uses what lies there."""

from collections.abc import Collection

from tilewright.ir import expr as ir
from tilewright.te.lowering.graph import Graph
from tilewright.te.tensor.operations import ComputeOp


def can_be_padded(op: ComputeOp) -> bool:
    """Filler must not fail a bounds check, nor give a loop its range."""
    ranges = (*op.fold.starts, *op.fold.extents) if op.fold else ()
    return all(ir.STATUS not in each.buffers for each in op.expressions) and all(e.fixed for e in ranges)


def padded_buffers(graph: Graph, arguments: Collection[ir.Buffer]) -> frozenset[ir.Buffer]:
    """Of the stages that ask for it, those that have memory of their own for each tile."""
    return frozenset(
        buffer
        for stage, op in graph.ops.items()
        if stage.padding is not None
        and stage in graph.sites
        and isinstance(op, ComputeOp)
        and can_be_padded(op)
        if not any(each in arguments or each in graph.aliases for each in op.buffers)
        for buffer in op.buffers
    )


def with_safe_reads(op: ComputeOp, padded: Collection[ir.Buffer]) -> ComputeOp:
    """The op, with reads that are in bounds whatever its axes are. A padded buffer grows to hold them.

    An index is clamped, which a loop over the others need not repeat. The last is tested instead, since
    clamping would keep its neighbours from being one vector.
    """

    def safe(load: ir.Load) -> ir.Expr:
        indices, tests = list(load.indices), list[ir.Expr]()
        for dimension, (index, size) in enumerate(zip(load.indices, load.buffer.shape, strict=True)):
            if dimension < len(indices) - 1 and ir.constant(size):
                indices[dimension] = ir.binary("max", ir.binary("min", index, ir.binary("-", size, 1)), 0)
            else:
                tests += [ir.binary("<=", 0, index), ir.binary("<", index, size)]
        return ir.Select(ir.conjunction(tests), ir.Load(load.buffer, tuple(indices)), ir.const(0, load.dtype))

    read = {buffer for each in op.expressions for buffer in each.buffers}
    return op.rewritten(ir.redirecting(read.difference(padded), safe))
