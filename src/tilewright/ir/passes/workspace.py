"""Takes allocations out of a flattened program, for the caller to provide."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir.dtypes import ITEM_BYTES
from tilewright.ir.expr import Buffer, Expr, Load, Var, affine, binary, ceil_div, constant, redirecting
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import (
    NOTHING,
    Allocate,
    For,
    Stmt,
    expressions,
    items_of,
    rewrite,
    with_parts,
)

TEAM = Var("threads")
"""How many threads share a parallel loop."""
MEMBER = Var("member", loop=True)
"""Which of them this one is."""

_CACHE_LINE = 64


def nbytes(buffer: Buffer) -> int | None:
    count = constant(buffer.shape[0])
    return None if count is None else count * ITEM_BYTES[buffer.dtype]


def move_to_workspace(
    stmt: Stmt, chosen: Sequence[Buffer], simplify: Simplifier
) -> tuple[Stmt, list[Buffer]]:
    """The statement without the chosen allocations, and the buffers that it needs in their place.

    Under a parallel loop each thread has its own slice. Buffers that are never live together share memory.
    """
    starts: dict[Buffer, Expr] = {}
    counts = {buffer: buffer.shape[0] for buffer in chosen}

    def strip(node: Stmt, parallel: bool) -> Stmt:
        if isinstance(node, Allocate) and node.buffer in counts:
            if parallel:
                padded = binary("*", ceil_div(node.buffer.shape[0], _CACHE_LINE), _CACHE_LINE)
                starts[node.buffer], counts[node.buffer] = padded, binary("*", padded, TEAM)
            return NOTHING
        parallel |= isinstance(node, For) and node.kind == "parallel"
        return with_parts(node, lambda part: strip(part, parallel))

    stmt = strip(stmt, False)
    replacements: dict[Buffer, Buffer] = {}
    for group in _sharing_groups(stmt, counts):
        count = counts[group[0]]
        for buffer in group[1:]:
            count = simplify(binary("max", count, counts[buffer]))
        replacements |= dict.fromkeys(group, replace(group[0], shape=(simplify(count),), scope="global"))

    def moved(load: Load) -> Load:
        [at] = load.indices
        return Load(
            replacements[load.buffer],
            (affine(MEMBER, starts[load.buffer], at) if load.buffer in starts else at,),
        )

    return rewrite(stmt, redirecting(replacements, moved)), list(dict.fromkeys(replacements.values()))


def _sharing_groups(stmt: Stmt, chosen: dict[Buffer, Expr]) -> list[list[Buffer]]:
    """Groups of buffers of one type whose live ranges, in top-level statements, do not overlap."""
    uses: dict[Buffer, list[int]] = {}
    for position, item in enumerate(items_of(stmt)):
        for buffer in {buffer for expr in expressions(item) for buffer in expr.buffers}:
            uses.setdefault(buffer, []).append(position)
    groups: list[list[Buffer]] = []
    for buffer in sorted((buffer for buffer in chosen if buffer in uses), key=lambda buffer: uses[buffer][0]):
        free = (g for g in groups if g[0].dtype == buffer.dtype and uses[g[-1]][-1] < uses[buffer][0])
        if group := next(free, None):
            group.append(buffer)
        else:
            groups.append([buffer])
    return groups
