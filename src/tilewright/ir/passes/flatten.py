"""Gives every access one index, and every allocation one dimension."""

from dataclasses import replace

from tilewright.ir.expr import ONE, ZERO, Expr, Load, affine, binary, rewriter, strides
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import Allocate, Stmt, find, with_buffers


def flatten(stmt: Stmt, simplify: Simplifier) -> Stmt:
    """Arguments keep their buffers, shape and all. What is flat already stays as it is."""
    flat = {}
    for node in find(stmt, Allocate):
        old = node.buffer
        count = binary("*", strides(old)[0], old.shape[0]) if old.shape else ONE
        flat[old] = replace(old, shape=(simplify(count),), alignments=())

    def address(load: Expr) -> Expr:
        if not isinstance(load, Load) or len(load.indices) != len(load.buffer.shape):
            return load
        buffer = load.buffer
        at: Expr = ZERO
        for index, extent, stride in zip(load.indices, buffer.shape, strides(buffer), strict=True):
            # Horner's form lets the simplifier undo a fuse, one dimension at a time.
            at = affine(index, stride, at) if buffer.alignments else affine(at, extent, index)
        return Load(flat.get(buffer, buffer), (simplify(at),))

    return with_buffers(stmt, flat, rewriter(address, lambda node: node.buffers))
