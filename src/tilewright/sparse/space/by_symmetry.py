"""Skeletons that store one triangle of a symmetric matrix."""

from tilewright.sparse.graph.design import Graph, Then
from tilewright.sparse.graph.operators import Block, Blocks, Indices, Thread
from tilewright.sparse.packing.triangle import Outline
from tilewright.sparse.space.context import SpaceContext, outgrows_gpu_cache
from tilewright.sparse.space.skeleton import Priority, Skeleton
from tilewright.tuning.space import Config


def _priority(context: SpaceContext, suits: bool) -> Priority:
    """It pays where bandwidth is the limit. Floats save as many bytes, and a single value more."""
    is_best = suits and context.large and context.default_config()["values"] == "plain"
    return Priority.HIGHEST if is_best else Priority.LIKELY


def upper_diagonals(context: SpaceContext) -> Skeleton:
    """Symmetric DIA, for grids."""
    matrix, count = context.matrix, context.triangle.diagonals if context.triangle else 0
    fill = matrix.nnz / ((2 * count - 1) * matrix.rows) if count else 0
    return Skeleton(
        applies=fill > 0.4,
        parameters={"values": ["symmetric"], "gather": [False]},
        graph=lambda config: context.leaf(config, Thread(rows=1), indices=Indices("diagonals")),
        priors=[(_priority(context, fill > 0.8), {} if context.on_cpu else {"interleave": 1})],
    )


def upper_blocks(context: SpaceContext) -> Skeleton:
    """Symmetric block CSR, for meshes with several unknowns at a node."""
    outline = context.triangle or Outline(0)
    if not context.on_cpu:
        return _linked_blocks(context, outline)

    def graph(config: Config) -> Graph:
        block = Block(count=config["threads"] * config["runs"])
        return Then(Blocks(outline.side, outline.side), context.leaf(config, Thread(rows=1), block))

    # Each run hands up to `reach` sums on to the next ones.
    is_narrow = outline.reach * context.device.units <= context.matrix.rows
    fills_vectors = outline.side > 2 and outline.side * context.matrix.value_bytes >= 16
    suits = is_narrow and fills_vectors and outline.block_fill > 0.8
    return Skeleton(
        applies=outline.block_fill > 0.5,
        parameters={"values": ["symmetric"], "gather": [False], "interleave": [1], "runs": [1, 2, 4, 8]},
        graph=graph,
        priors=[(_priority(context, suits), {"runs": 1})],
    )


def _linked_blocks(context: SpaceContext, outline: Outline) -> Skeleton:
    """The GPU's form, in which a node reads its lower blocks from the cache."""
    matrix, side = context.matrix, outline.side

    def graph(config: Config) -> Graph:
        return Then(Blocks(side, side), context.leaf(config, Thread(rows=1)))

    stays_cached = outline.reach * matrix.row_mean * matrix.value_bytes < context.device.cache_bytes / 4
    # A few threads take each node, however many blocks it has.
    is_even = matrix.row_longest <= 8 * matrix.row_mean
    suits = stays_cached and is_even and side**2 * matrix.value_bytes >= 64 and outline.block_fill > 0.8
    threads = [each for each in context.shared_parameters()["block"] if each >= side**2]
    return Skeleton(
        applies=outline.block_fill > 0.5 and outgrows_gpu_cache(matrix) and bool(threads),
        parameters={"values": ["symmetric"], "interleave": [1], "unroll": [3, 4, 6, 10], "block": threads},
        graph=graph,
        priors=[(_priority(context, suits), {"unroll": 6, "block": 128, "keep": 0})],
    )
