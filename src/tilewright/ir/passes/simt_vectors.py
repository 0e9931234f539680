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
    redirecting,
    substituting,
)
from tilewright.ir.passes.cpu_vectors import contiguous
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import Allocate, For, If, Stmt, Store, iteration, loop, map_loops, rewrite, seq, store

WIDEST_BYTES = 16
MAX_LANES = 16


def simt_vectors(stmt: Stmt, simplify: Simplifier) -> Stmt:
    return map_loops(stmt, lambda whole: _in_pieces(whole, simplify), "vectorized")


def _in_pieces(whole: For, simplify: Simplifier) -> Stmt:
    total = constant(whole.extent) or 0
    lanes = math.gcd(total, MAX_LANES)

    def piece(step_index: Expr) -> Stmt:
        def lane(at: Expr) -> Stmt:
            return rewrite(iteration(whole, affine(step_index, lanes, at)), simplify)

        return _widened(loop(whole.var.name, lanes, "unrolled", lane), lanes)

    kind = "unrolled" if total <= 4 * MAX_LANES else "serial"
    return loop(f"{whole.var.name}.outer", total // lanes, kind, piece)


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

    in_registers = redirecting((access.buffer for access in held), lambda access: held.get(access, access))
    return seq(
        *[Allocate(at.buffer) for at in held.values()],
        *[copy(held[read], read, read) for read in reads],
        rewrite(whole, in_registers),
        *[copy(write, held[write], write) for write in writes],
    )
