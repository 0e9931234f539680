"""Expands reductions across threads: by shuffles within a warp, and through shared memory beyond it.

Lower threads are always the left operand, so a reducer that prefers its first operand in a tie still does.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir.expr import (
    ZERO,
    Buffer,
    Call,
    Expr,
    Load,
    Var,
    affine,
    binary,
    conjunction,
    const,
    constant,
    product,
)
from tilewright.ir.passes.threads import Axes, extent_of
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import (
    THREADS,
    Allocate,
    AllReduce,
    Barrier,
    If,
    Stmt,
    Store,
    loop,
    seq,
    transform,
)

IN_BLOCK = "in_block"
"""A call that gives an element of shared memory as the cluster's block of some number has it."""
_WARP = 32
_FAN_IN = 8


def expand_all_reduce(kernel: Stmt, axes: Axes, max_threads: int, warps: bool, simplify: Simplifier) -> Stmt:
    block = [axes[name] for name in THREADS if name in axes]
    threads = constant(simplify(product(map(extent_of, block))))

    def rule(node: Stmt) -> Stmt:
        if not isinstance(node, AllReduce):
            return node
        along = [axes[name] for name in THREADS if name in node.axes and name in axes]
        rank, count = _numbered(along, simplify)
        group, _ = _numbered([axis for axis in block if axis not in along], simplify)
        lanes = constant(count) or 0
        # The threads that reduce together must be neighbours, in warps that are all full.
        if warps and along == block[: len(along)] and threads and threads % _WARP == 0:
            if _WARP % lanes == 0:
                return seq(_shuffled(node, lanes), _from_first_lane(node, lanes))
            if lanes % _WARP == 0:
                return seq(_shuffled(node, _WARP), _across_warps(node, rank, lanes // _WARP, group, threads))
        return _through_memory(node, rank, count, group, threads or max_threads)

    return transform(kernel, rule)


def reduce_across_cluster(kernel: Stmt, axes: Axes, simplify: Simplifier) -> Stmt:
    """For a kernel whose threadIdx.z is the block within a cluster. What is left stays within blocks."""
    *own, across = THREADS

    def rule(node: Stmt) -> Stmt:
        if not isinstance(node, AllReduce) or across not in node.axes:
            return node
        along = tuple(name for name in node.axes if name != across)
        rank, _ = _numbered([axes[name] for name in own if name in along], simplify)
        group, groups = _numbered(
            [axes[name] for name in own if name in axes and name not in along], simplify
        )
        buffers, registers = (
            _buffers(node, "block", constant(groups) or 0, "shared"),
            _buffers(node, "peer", 1, "local"),
        )
        mine, other = _at(buffers, group), _at(registers, ZERO)

        def of_block(block: Expr) -> tuple[Expr, ...]:
            return tuple(Call(IN_BLOCK, (each, block)) for each in mine)

        def gather(step_index: Expr) -> Stmt:
            fetch = Store(other, of_block(binary("+", step_index, 1)))
            return seq(fetch, Store(node.slots, node.reducer.combine(node.slots, other)))

        return seq(
            *([replace(node, axes=along)] if along else []),
            *map(Allocate, buffers + registers),
            If(binary("==", rank, 0), Store(mine, node.slots)),
            Barrier(of_cluster=True),
            Store(node.slots, of_block(ZERO)),
            loop("block", simplify(binary("-", extent_of(axes[across]), 1)), "unrolled", gather),
            Barrier(of_cluster=True),
        )

    return transform(kernel, rule)


def _numbered(axes: Sequence[Var], simplify: Simplifier) -> tuple[Expr, Expr]:
    """A thread's linear index along the axes, and the number of threads along them."""
    rank: Expr = ZERO
    for axis in reversed(axes):
        rank = affine(rank, extent_of(axis), axis)
    return simplify(rank), simplify(product(map(extent_of, axes)))


def _buffers(node: AllReduce, suffix: str, count: int, scope: str) -> list[Buffer]:
    return [Buffer(f"{at.buffer.name}.{suffix}", at.dtype, (const(count),), scope) for at in node.slots]


def _at(buffers: Sequence[Buffer], index: Expr) -> tuple[Load, ...]:
    return tuple(Load(buffer, (index,)) for buffer in buffers)


def _shuffled(node: AllReduce, lanes: int) -> Stmt:
    """Leaves the result of each run of `lanes` threads in the first of them."""
    buffers = _buffers(node, "other", 1, "local")
    other = _at(buffers, ZERO)
    steps: list[Stmt] = list(map(Allocate, buffers))
    for level in range(lanes.bit_length() - 1):
        # Stored first: a reducer may read an operand under a condition, and every lane must shuffle.
        steps.append(Store(other, tuple(Call("shuffle_down", (at, const(1 << level))) for at in node.slots)))
        steps.append(Store(node.slots, node.reducer.combine(node.slots, other)))
    return seq(*steps)


def _from_first_lane(node: AllReduce, lanes: int) -> Stmt:
    return Store(node.slots, tuple(Call("shuffle_first", (at, const(lanes))) for at in node.slots))


def _across_warps(node: AllReduce, rank: Expr, warps: int, group: Expr, threads: int) -> Stmt:
    buffers = _buffers(node, "warps", threads // _WARP, "shared")

    def of_warp(warp: Expr) -> tuple[Load, ...]:
        return _at(buffers, affine(group, warps, warp))

    def gather(step_index: Expr) -> Stmt:
        return Store(node.slots, node.reducer.combine(node.slots, of_warp(binary("+", step_index, 1))))

    return seq(
        *map(Allocate, buffers),
        If(binary("==", binary("%", rank, _WARP), 0), Store(of_warp(binary("//", rank, _WARP)), node.slots)),
        Barrier(),
        Store(node.slots, of_warp(ZERO)),
        loop("warp", warps - 1, "unrolled", gather),
        Barrier(),
    )


def _through_memory(node: AllReduce, rank: Expr, count: Expr, group: Expr, threads: int) -> Stmt:
    buffers = _buffers(node, "threads", threads, "shared")

    def of_thread(thread: Expr) -> tuple[Load, ...]:
        return _at(buffers, affine(group, count, thread))

    def level(distance: int) -> Stmt:
        def gather(step_index: Expr) -> Stmt:
            other = affine(binary("+", step_index, 1), distance, rank)
            leads = binary("==", binary("%", rank, distance * _FAN_IN), 0)
            step = Store(of_thread(rank), node.reducer.combine(of_thread(rank), of_thread(other)))
            return If(conjunction([leads, binary("<", other, count)]), step)

        return seq(loop("step", _FAN_IN - 1, "serial", gather), Barrier())

    most = constant(count) or threads
    levels = [level(_FAN_IN**power) for power in range(most.bit_length()) if _FAN_IN**power < most]
    start = Store(of_thread(rank), node.slots)
    return seq(
        *map(Allocate, buffers), start, Barrier(), *levels, Store(node.slots, of_thread(ZERO)), Barrier()
    )
