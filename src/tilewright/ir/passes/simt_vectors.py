"""Gives vectorized loops wide loads and stores, which are a GPU's only vector operations.

The arithmetic between them is done lane by lane, in registers. Accesses must have been flattened.
"""

import math
from dataclasses import replace

from tilewright.ir.dtypes import ITEM_BYTES
from tilewright.ir.expr import (
    ZERO,
    Buffer,
    Expr,
    Load,
    affine,
    binary,
    const,
    constant,
    eager_children,
    loads,
    nodes,
    rewriter,
    substituting,
)
from tilewright.ir.passes.cpu_vectors import contiguous
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import Allocate, For, If, Stmt, Store, iteration, loop, rewrite, seq, store, transform

WIDEST_BYTES = 16
MAX_LANES = 16


def simt_vectors(stmt: Stmt, simplify: Simplifier) -> Stmt:
    def rule(node: Stmt) -> Stmt:
        if not isinstance(node, For) or node.kind != "vectorized":
            return node
        total = constant(node.extent) or 0
        lanes = math.gcd(total, MAX_LANES)

        def piece(step_index: Expr) -> Stmt:
            def lane(at: Expr) -> Stmt:
                return rewrite(iteration(node, affine(step_index, lanes, at)), simplify)

            return _widened(loop(node.var.name, lanes, "unrolled", lane), lanes)

        kind = "unrolled" if total <= 4 * MAX_LANES else "serial"
        return loop(f"{node.var.name}.outer", total // lanes, kind, piece)

    return transform(stmt, rule)


def _widened(whole: For, lanes: int) -> Stmt:
    body, lane = whole.body, whole.var
    if not isinstance(body, Store) or lanes == 1:
        return whole

    def wide(node: Expr) -> bool:
        return isinstance(node, Load) and node.buffer.scope != "local" and contiguous(node, lane)

    reads = [node for node in nodes(body.values, eager_children) if isinstance(node, Load) and wide(node)]
    writes = [target for target in body.targets if wide(target)]
    # Also load a target that its reducer reads only under a condition; being stored, it is in bounds.
    reads += [at for at in writes if at not in reads and at in loads(body.values)]
    held = {
        access: Load(Buffer(f"{access.buffer.name}.lanes", access.dtype, (const(lanes),), "local"), (lane,))
        for access in reads + writes
    }

    def copy(target: Load, source: Load, memory: Load) -> Stmt:
        width = min(lanes, WIDEST_BYTES // ITEM_BYTES[memory.dtype])
        scalar = replace(whole, body=store(target, source))

        def vector(step_index: Expr) -> Stmt:
            return loop(
                lane.name, width, "vector", lambda at: iteration(scalar, affine(step_index, width, at))
            )

        aligned = binary("==", binary("%", substituting({lane: ZERO})(memory.indices[0]), width), 0)
        return If(aligned, loop(lane.name, lanes // width, "unrolled", vector), scalar)

    in_registers = rewriter(
        lambda node: held.get(node, node) if isinstance(node, Load) else node, lambda node: node.buffers
    )
    return seq(
        *[Allocate(at.buffer) for at in held.values()],
        *[copy(held[read], read, read) for read in reads],
        rewrite(whole, in_registers),
        *[copy(write, held[write], write) for write in writes],
    )
