"""Skeletons that depend on where the entries lie, to store fewer indices or to make reading x cheap."""

from tilewright.sparse.graph.design import CODED_FORMS, Fork, Graph, Then
from tilewright.sparse.graph.operators import (
    Block,
    Blocks,
    ByColumn,
    Indices,
    Panels,
    Split,
    Stage,
    Thread,
)
from tilewright.sparse.space.by_lengths import DEPTHS
from tilewright.sparse.space.context import ALL_ROWS, Parameters, SpaceContext, up_to
from tilewright.sparse.space.skeleton import Priority, Skeleton
from tilewright.tuning.space import Config

MAX_SLOTS = 65_000
# An x of this size stays in a GPU's L1 cache, so random reads of it are cheap already.
_CACHED_X_BYTES = 128 << 10
# Less than the maximum: shared memory is taken from the L1 cache, which also holds the loads in flight.
_DEFAULT_SHARED_BYTES = 160 << 10
# Fewer panels make fewer partial sums.
_PANEL_BYTES = 128 << 10


def _in_panels(config: Config, graph: Graph) -> Graph:
    count = config["panels"]
    return graph if count == 1 else Then(Panels(count=count, atomic=config.get("atomic", False)), graph)


def _many_panels(context: SpaceContext) -> list[int]:
    """Panel counts that divide the blocks evenly, and whose partial sums are few beside the entries."""
    units = context.device.units
    counts = [4, 8, 16, 32, 64] if context.on_cpu else [units // 4, units // 2, units]
    return [count for count in counts if count > 1 and 4 * count * context.matrix.rows <= context.matrix.nnz]


def _block_counts(context: SpaceContext) -> list[int]:
    return [waves * context.device.units for waves in ((1, 8, 32) if context.on_cpu else (1, 2, 4))]


def _on_diagonals(context: SpaceContext, config: Config) -> Graph:
    return context.leaf(config, Thread(rows=1), indices=Indices("diagonals"))


def diagonals(context: SpaceContext) -> Skeleton:
    """DIA within each slice: one offset for a diagonal, and no index for an entry."""
    matrix = context.matrix
    is_best = matrix.diagonal_fill > 0.8 and (context.large or context.on_cpu)
    prior = {"interleave": 16 // matrix.value_bytes} if context.large and not context.on_cpu else {}
    if prior and matrix.row_longest * prior["interleave"] <= 16:
        # All of a row is then in flight at once.
        prior |= {"unroll": matrix.row_longest, "block": 128}
    if context.on_cpu:
        # Few slices need one, and the code that stands in for it slows the others.
        prior = {"gather": context.device.vector_bytes == 64}
    return Skeleton(
        applies=matrix.diagonal_fill > 0.5 and matrix.row_mean <= 256,
        parameters=context.long_row_parameters(),
        graph=lambda config: context.with_long_rows(config, _on_diagonals(context, config)),
        priors=[(Priority.HIGHEST if is_best else Priority.LIKELY, prior)],
    )


def blocks(context: SpaceContext) -> Skeleton:
    """Block CSR: small dense blocks with one index each."""
    matrix, on_cpu, large = context.matrix, context.on_cpu, context.large
    shape = Blocks(matrix.block_rows, matrix.block_columns)
    size, depth = shape.rows * shape.columns, 64 if on_cpu else 16 if large else 2
    parameters: Parameters = {
        "values": context.uncoded_forms,
        "window": context.windows,
        "depth": up_to(DEPTHS, matrix.row_longest / shape.columns),
        # Large blocks leave fewer registers for loads in flight.
        "interleave": [1, 2, 4] if size <= 4 else [1, 2],
        "unroll": [] if on_cpu else [1, 2, 4],
        **context.long_row_parameters(),
    }
    prior = {
        "values": context.uncoded_forms[-1],
        "depth": depth,
        "interleave": context.default_config()["interleave"] // 2 if on_cpu else 1,
        "unroll": 2 if size > 4 else 4,
    }
    # Blocks take no codes. Where values can be coded, single entries take fewer bytes.
    if on_cpu:
        is_best = size > 2 and matrix.block_fill > (0.8 if size >= 8 else 0.9)
    else:
        is_best = (
            size > 2 and matrix.block_fill > 0.9 and large and context.value_forms[-1] not in CODED_FORMS
        )
    priors = [(Priority.HIGHEST if is_best else Priority.LIKELY, prior)]
    return Skeleton(size > 1, parameters, lambda config: Then(shape, context.general(config)), priors)


def by_column(context: SpaceContext) -> Skeleton:
    """A block keeps its rows' sums in shared memory, and takes its entries in order of column."""
    matrix, size, units = context.matrix, context.matrix.value_bytes, context.device.units
    few, many = [count for count in (2, 3, 4) if 2 * count * matrix.rows <= matrix.nnz], _many_panels(context)
    shared_sizes = {min(kilobytes << 10, context.shared_bytes) for kilobytes in (48, 80, 112, 160, 220)}
    parameters: Parameters = {
        "panels": sorted({1, *few, *many}),
        "count": _block_counts(context),
        "slots": sorted({min(nbytes // size, MAX_SLOTS) for nbytes in shared_sizes}),
        "atomic": context.atomic_choices,
    }
    if context.on_cpu:
        parameters |= {"interleave": [1], "gather": [False], "prefetch": [0]}
    else:
        wide = [block for block in (256, 512, 1024) if block <= context.device.block_threads]
        parameters |= {"unroll": [], "block": wide or [32]}

    slots = min(_DEFAULT_SHARED_BYTES, context.shared_bytes) // size
    # Two panels halve what a block reads of a scattered x, but give it twice the rows, which must fit.
    halves = matrix.scatter > 0.9 and context.large and 2 * matrix.rows < 0.8 * slots * units
    panels = many[0] if many else 2 if halves else 1
    # Long rows take further slots, about two for each entry of a batch, so a large block needs many slots.
    prior = {"block": 1024 if slots > 16384 else 512, "interleave": 16 // size, "slots": slots}
    prior |= {"count": units, "panels": panels}
    priors = [(Priority.POSSIBLE, prior)]
    if (
        context.large
        and matrix.scatter > 0.45
        and context.x_bytes > 4 * _CACHED_X_BYTES
        and not context.on_cpu
    ):
        priors = [
            (Priority.HIGHEST, prior),
            (Priority.LIKELY, prior | {"block": 512, "count": 2 * units, "slots": slots // 2}),
            (Priority.LIKELY, prior | {"block": 1024, "panels": panels + 1 if halves else panels, "keep": 0}),
        ]

    def graph(config: Config) -> Graph:
        unit = ByColumn(config["slots"], config["atomic"])
        return _in_panels(config, context.leaf(config, unit, Block(count=config["count"])))

    x_is_large = context.x_bytes > (context.shared_bytes if context.on_cpu else _CACHED_X_BYTES // 2)
    return Skeleton(matrix.scatter > 0.3 and x_is_large and matrix.nnz > 200_000, parameters, graph, priors)


def staged(context: SpaceContext) -> Skeleton:
    """x, or a panel of it, in shared memory. On the CPU this is cache blocking."""
    matrix, units, on_cpu, large = context.matrix, context.device.units, context.on_cpu, context.large
    x_bytes, capacity = context.x_bytes, 0.9 * context.shared_bytes
    whole_x = x_bytes <= capacity and not on_cpu and units * matrix.columns <= 16 * matrix.nnz
    panels = [1] if whole_x else [n for n in _many_panels(context) if x_bytes / n < capacity < x_bytes]
    deltas = whole_x and large and "deltas" in context.index_forms
    parameters: Parameters = {
        "panels": panels,
        "count": _block_counts(context),
        "window": sorted({1, context.windows[-1]}),
        "chunked": [False] if on_cpu else [False, True],
        "depth": up_to(DEPTHS[2:-1], matrix.row_longest),
        "indices": [16, "deltas"] if deltas else [16],
    }
    prior: Config = {
        "panels": 1 if whole_x else x_bytes / ((32 << 10) if on_cpu else _PANEL_BYTES),
        "count": units,
        "block": 1024,
        "window": 1 if matrix.row_deviation < matrix.row_mean / (8 if on_cpu else 64) else ALL_ROWS,
        "chunked": not large and not on_cpu,
        "depth": 64 if on_cpu or deltas else 16 if large or matrix.row_mean > 32 else 8,
    }
    if deltas:
        prior |= {"indices": "deltas", "interleave": 4, "unroll": 16 // matrix.value_bytes}
    # The work is balanced if no row is much longer than a warp's share of its block.
    is_balanced = 16 * units * matrix.row_longest < matrix.nnz * max(panels, default=1)
    # In the cache, a copy for each block pays if scattered reads would fetch far more in sectors of 32 bytes.
    copies_pay = whole_x and matrix.scatter > 0.6 and 32 * matrix.scatter * matrix.nnz > 1.5 * units * x_bytes
    is_best = not on_cpu and (
        is_balanced if large else copies_pay and units * matrix.row_longest < matrix.nnz
    )
    priority = Priority.HIGHEST if is_best else Priority.LIKELY

    def graph(config: Config) -> Graph:
        block = Block(count=config["count"])
        if config["chunked"]:
            return _in_panels(
                config, context.leaf(config, Thread(chunk=config["depth"]), block, stage=Stage())
            )
        return _in_panels(config, context.with_sort(config, context.fitted(config, block, stage=Stage())))

    applies = bool(panels) and matrix.scatter > 0.1 and matrix.nnz > 100_000
    return Skeleton(applies, parameters, graph, [(priority, prior)])


def _general_parameters(context: SpaceContext) -> Parameters:
    return {"window": context.windows, "depth": DEPTHS[2:], **context.long_row_parameters()}


def hot_columns(context: SpaceContext) -> Skeleton:
    """The fullest columns, with their part of x in shared memory; and then the other entries."""

    def graph(config: Config) -> Graph:
        hot = context.with_sort(config, context.fitted(config, Block(count=config["count"]), stage=Stage()))
        return Fork(Split(hot=config["hot"]), hot, context.general(config))

    capacity = 0.9 * context.shared_bytes
    counts = [count for count in (1024, 4096, 16384, 32768) if count * context.matrix.value_bytes < capacity]
    applies = context.matrix.hot_share > 0.4 and context.x_bytes > context.shared_bytes and bool(counts)
    parameters = {"hot": counts, "count": _block_counts(context), **_general_parameters(context)}
    prior = {"hot": 16384, "count": context.device.units, "block": 1024, "depth": 32, "window": 4096}
    return Skeleton(applies, parameters, graph, [(Priority.POSSIBLE, prior)])


def regular_and_rest(context: SpaceContext) -> Skeleton:
    """The fullest diagonals, with no indices; and then the other entries."""

    def graph(config: Config) -> Graph:
        return Fork(Split(diagonals=config["fill"]), _on_diagonals(context, config), context.general(config))

    applies = context.matrix.diagonal_share > 0.5 and context.matrix.diagonal_fill < 0.8
    parameters = {"fill": [30, 60, 90], **_general_parameters(context)}
    return Skeleton(applies, parameters, graph, [(Priority.LIKELY, {"fill": 60, "depth": 16})])
