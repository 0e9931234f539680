"""Splits the early fetch of a shared double buffer in two, so that arithmetic hides the latency of loads.

The data goes into registers before the iteration's arithmetic, and on into shared memory after it.
"""

import math
from dataclasses import replace

from tilewright.ir.expr import Buffer, Load, constant
from tilewright.ir.stmt import (
    Allocate,
    For,
    If,
    Produce,
    Stmt,
    Store,
    find,
    items_of,
    map_loops,
    seq,
    store,
    with_parts,
)

MAX_REGISTERS = 64


def fetch_through_registers(stmt: Stmt) -> Stmt:
    def rule(loop: For) -> Stmt:
        halves = [_halves(item) for item in items_of(loop.body)]
        return replace(loop, body=seq(*[early for early, _ in halves], *[late for _, late in halves]))

    return map_loops(stmt, rule)


def _halves(item: Stmt) -> tuple[Stmt, Stmt]:
    stage = item.body if isinstance(item, If) else item
    if not isinstance(stage, Produce) or not (stage.ahead and stage.cooperative and _is_small_copy(stage)):
        return item, seq()
    held: dict[Store, Load] = {}

    def early(node: Stmt, around: tuple[For, ...]) -> Stmt:
        if isinstance(node, Store):
            shape = tuple(loop.extent for loop in around)
            registers = Buffer(f"{stage.name}.next", node.values[0].dtype, shape, "local")
            # A vector body and its tail store the same elements, and so share their registers.
            indices = tuple(loop.var for loop in around)
            earlier = (
                at for other, at in held.items() if (other.targets, at.indices) == (node.targets, indices)
            )
            held[node] = next(earlier, Load(registers, indices))
            return store(held[node], node.values[0])
        inner = (*around, node) if isinstance(node, For) else around
        return _unrolled(with_parts(node, lambda part: early(part, inner)))

    def late(node: Stmt) -> Stmt:
        if isinstance(node, Store):
            return store(node.targets[0], held[node])
        return _unrolled(with_parts(node, late))

    fetch = early(item, ())
    return seq(*map(Allocate, dict.fromkeys(at.buffer for at in held.values())), fetch), late(item)


def _unrolled(node: Stmt) -> Stmt:
    """Registers have no addresses, so their indices must become constants."""
    return replace(node, kind="unrolled") if isinstance(node, For) and node.kind == "serial" else node


def _is_small_copy(stage: Produce) -> bool:
    stores = list(find(stage, Store))
    extents = {loop.var: constant(loop.extent) for loop in find(stage, For)}
    return (
        not any(find(stage, Allocate))
        and len({store.targets for store in stores}) == 1
        and len(stores[0].targets) == 1
        and all(store.targets[0].buffer not in store.values[0].buffers for store in stores)
        and math.prod(extent or MAX_REGISTERS + 1 for extent in extents.values()) <= MAX_REGISTERS
    )
