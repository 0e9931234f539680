"""Skeletons that depend only on the rows' lengths: how rows are divided among blocks, warps and threads."""

import math
from collections.abc import Sequence

from tilewright.sparse.graph.design import Graph
from tilewright.sparse.graph.operators import WARP, Block, Pad, Thread, Warp
from tilewright.sparse.space.context import ALL_ROWS, Parameters, SpaceContext, up_to
from tilewright.sparse.space.skeleton import Priority, Skeleton
from tilewright.tuning.space import Config

DEPTHS = [1, 2, 4, 6, 8, 12, 16, 32, 64, 128, 1024]
_THREAD_CHUNKS = [2, 4, 8, 16, 32]
_WARP_CHUNKS = [64, 128, 256, 512, 1024, 2048, 8192]
_EVEN_STEPS = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16]
_EVEN_WARPS = 12
_MIN_EVEN_ENTRIES, _FEW_ENTRIES, _MANY_UNEVEN_ENTRIES = 20_000, 300_000, 1_000_000
_ROWS = [1 << bit for bit in range(12)]


def _uneven(context: SpaceContext) -> bool:
    return context.matrix.row_deviation > context.matrix.row_mean


def _thread_chunks(context: SpaceContext) -> Parameters:
    chunks = up_to(_THREAD_CHUNKS, context.matrix.row_longest)
    return {"chunk": chunks, "indices": [32, 16], **context.long_row_parameters()}


def _warp_chunks(context: SpaceContext) -> Parameters:
    return {"chunk": up_to(_WARP_CHUNKS, context.matrix.row_longest), "indices": [32, 16]}


def _default_warp_chunk(context: SpaceContext) -> int:
    return 8192 if context.on_cpu else 1024 if context.large else 256


def _across_blocks(config: Config) -> str:
    return "atomic" if config["atomic"] else "pass"


def ell(context: SpaceContext) -> Skeleton:
    """ELLPACK: a thread for each row, and every row padded to the longest."""
    longest = context.matrix.row_longest
    return Skeleton(
        applies=longest <= min(1.5 * context.matrix.row_mean, 256),
        parameters={"indices": context.index_forms},
        graph=lambda config: context.leaf(config, Thread(rows=1), pad=Pad("longest")),
        priors=[(Priority.LIKELY, {"unroll": min(longest, 4 if context.large else 8)})],
    )


def sliced(context: SpaceContext) -> Skeleton:
    """Sliced ELL (SELL-C-sigma): rows sorted within a window, each padded to the longest in its warp."""

    def graph(config: Config) -> Graph:
        return context.with_long_rows(config, context.with_sort(config, context.leaf(config, Thread(rows=1))))

    applies = context.matrix.row_mean <= (1024 if context.on_cpu else 32)
    parameters: Parameters = {"window": context.windows, "indices": context.index_forms}
    parameters |= context.long_row_parameters()
    prior = {"window": 32768 if _uneven(context) else 256, "longest": 1024 if context.on_cpu else 64}
    return Skeleton(applies, parameters, graph, [(Priority.LIKELY, prior)])


def rows_threads(context: SpaceContext) -> Skeleton:
    """A block takes a fixed number of rows, and each thread a chunk of one."""

    def graph(config: Config) -> Graph:
        leaf = context.leaf(config, Thread(chunk=config["chunk"]), Block(rows=config["rows"]))
        return context.with_long_rows(config, leaf)

    mean = context.matrix.row_mean
    chunk = 8 if mean > 16 else 4
    applies = 4 <= mean <= 256 and not _uneven(context)
    prior = {"chunk": chunk, "unroll": 4, "rows": 128 * chunk / (mean + chunk / 2)}
    return Skeleton(applies, {"rows": _ROWS, **_thread_chunks(context)}, graph, [(Priority.POSSIBLE, prior)])


def nonzeros_threads(context: SpaceContext) -> Skeleton:
    """A block takes whole rows up to a number of nonzeros, and each thread a chunk of one."""

    def graph(config: Config) -> Graph:
        block = Block(nonzeros=config["chunk"] * context.slots(config) * context.warps(config))
        return context.with_long_rows(config, context.leaf(config, Thread(chunk=config["chunk"]), block))

    mean = context.matrix.row_mean
    chunk = 8 if mean > 16 else 4
    priority = Priority.POSSIBLE if context.large else Priority.LIKELY
    prior = {"chunk": chunk, "unroll": 4 if context.large else chunk}
    return Skeleton(2 <= mean <= 256, _thread_chunks(context), graph, [(priority, prior)])


def warp_chunks(context: SpaceContext) -> Skeleton:
    """Each warp takes a chunk of one row, wherever its block is."""

    def graph(config: Config) -> Graph:
        return context.leaf(config, Warp(chunk=config["chunk"]), sums=("warp", _across_blocks(config)))

    parameters = {**_warp_chunks(context), "atomic": context.atomic_choices}
    prior = {"chunk": 2 * _default_warp_chunk(context), "interleave": 4 if context.on_cpu else 1}
    return Skeleton(context.matrix.row_mean >= 32, parameters, graph, [(Priority.LIKELY, prior)])


def rows_warps(context: SpaceContext) -> Skeleton:
    """A block takes a fixed number of rows, and each warp a chunk of one."""
    mean, chunk = context.matrix.row_mean, _default_warp_chunk(context) // 2
    return Skeleton(
        applies=mean >= 64 and not _uneven(context),
        parameters={"rows": _ROWS[:6], **_warp_chunks(context)},
        graph=lambda config: context.leaf(config, Warp(chunk=config["chunk"]), Block(rows=config["rows"])),
        priors=[(Priority.POSSIBLE, {"chunk": chunk, "rows": 4 * chunk / (mean + chunk / 2)})],
    )


def nonzeros_warps(context: SpaceContext) -> Skeleton:
    """A block takes rows up to a number of nonzeros, and each warp a chunk of one."""

    def graph(config: Config) -> Graph:
        block = Block(nonzeros=config["chunk"] * context.warps(config))
        return context.leaf(config, Warp(chunk=config["chunk"]), block, sums=("warp", "shared", "pass"))

    prior = {"chunk": _default_warp_chunk(context)}
    return Skeleton(context.matrix.row_mean >= 64, _warp_chunks(context), graph, [(Priority.POSSIBLE, prior)])


def long_rows(context: SpaceContext) -> Skeleton:
    """Each block takes a piece of one row, and its warps divide that."""

    def graph(config: Config) -> Graph:
        warp, block = Warp(chunk=config["chunk"]), Block(chunk=config["chunk"] * context.warps(config))
        return context.leaf(config, warp, block, sums=("warp", "shared", _across_blocks(config)))

    parameters = {**_warp_chunks(context), "atomic": context.atomic_choices}
    prior = {"chunk": _default_warp_chunk(context)}
    return Skeleton(context.matrix.row_mean >= 1024, parameters, graph, [(Priority.LIKELY, prior)])


def equal_nonzeros(context: SpaceContext) -> Skeleton:
    """As CSR5 does: every thread takes the same number of nonzeros, and a segmented sum joins the rows."""

    def graph(config: Config) -> Graph:
        return context.with_long_rows(config, context.leaf(config, Thread(nonzeros=config["nonzeros"])))

    applies = context.matrix.row_mean <= (4 if context.on_cpu else 128)
    counts = [8, 16] if context.on_cpu else [4, 8, 16]
    parameters = {"nonzeros": counts, "indices": [32, 16], **context.long_row_parameters()}
    priority = Priority.LIKELY if context.large else Priority.POSSIBLE
    # From memory, rows of a few entries lose much to padding, and to the table that sorting them needs.
    is_short = (
        1 <= context.matrix.row_mean < 5 and 0.1 < context.matrix.row_deviation / context.matrix.row_mean < 1
    )
    if context.large and is_short and context.device.capability:
        priority = Priority.HIGHEST
    prior = {"nonzeros": 8, "interleave": 4, "unroll": 2, "longest": 256}
    return Skeleton(applies, parameters, graph, [(priority, prior)])


def even(context: SpaceContext) -> Skeleton:
    """As `fitted`, with all slices padded to one depth. A warp then finds its slice without a table."""

    def graph(config: Config) -> Graph:
        nonzeros = config["steps"] * context.slots(config)
        leaf = context.leaf(config, Warp(nonzeros=nonzeros), pad=Pad("longest"))
        return context.with_long_rows(config | {"longest": nonzeros}, context.with_sort(config, leaf))

    parameters: Parameters = {
        "steps": up_to(_EVEN_STEPS, context.matrix.row_longest),
        "window": context.windows[:4],
        "indices": [form for form in context.index_forms if form in (32, 16, "hot")],
        "interleave": [1, 2],
        **context.long_row_parameters(),
        "unroll": [],
        "longest": [],
    }
    matrix = context.matrix
    applies = not context.on_cpu and not context.large and matrix.nnz > _MIN_EVEN_ENTRIES
    best, *others = _even_steps(context, parameters["steps"])
    first: Config = {"steps": best, "window": 1, "block": 128 if matrix.nnz < _FEW_ENTRIES else 256}
    changes: list[Config] = [{"block": 512}, {"block": first["block"] // 2}, {"window": 256}]
    changes += [{"steps": steps} for steps in others[:3]] + [{"interleave": 2, "steps": min(best, 8)}]
    if context.value_forms[-1] == "dictionary":
        changes.append({"values": "dictionary"})
    # Very uneven rows fill few of a slice's slots, which costs more than the table once there are many.
    is_best = not _uneven(context) or matrix.nnz < _MANY_UNEVEN_ENTRIES
    priors = [(Priority.HIGHEST if is_best and context.device.capability else Priority.LIKELY, first)]
    return Skeleton(
        applies, parameters, graph, priors + [(Priority.LIKELY, first | each) for each in changes]
    )


def _even_steps(context: SpaceContext, available: Sequence[int]) -> list[int]:
    """The depths that suit, the likeliest first.

    Each just holds a longish row in 1, 2, 4... lanes. The best leaves a dozen warps on each multiprocessor.
    """
    matrix = context.matrix
    longish = min(matrix.row_longest, matrix.row_mean + matrix.row_deviation)
    aim = min(max(matrix.rows * longish / (WARP * _EVEN_WARPS * context.device.units), 6), 12)
    fitting = {up_to(available, longish / (1 << bit))[-1] for bit in range(6)}
    if _uneven(context):
        fitting, aim = set(available), 12
    return sorted(fitting, key=lambda steps: abs(math.log(steps / aim))) + list(available[:-3:-1])


def fitted(context: SpaceContext) -> Skeleton:
    """Sliced ELL whose slices give each row as many lanes as its length needs."""
    depth = 64 if context.on_cpu else 16 if context.large else 8
    changes: list[Config] = [{"depth": 2 * depth if context.large else depth, "window": 1}]
    if context.on_cpu:
        changes.append({"gather": not context.default_config()["gather"]})
    elif context.large:
        changes.append({"window": 4096, "interleave": 4, "unroll": 2, "block": 128})
    else:
        changes += [{"depth": 4, "unroll": 4}, {"interleave": 2, "piece": 4096}]
    first: Config = {"depth": depth}
    if "hot" in context.index_forms and context.large:
        # Decoding them costs a CPU more than their bytes save.
        first["indices"], other = (16, "hot") if context.on_cpu else ("hot", 16)
        changes.insert(0, {"indices": other})
    if _uneven(context):
        changes.append({"depth": 4 * depth if context.large else depth, "window": ALL_ROWS})
    parameters: Parameters = {
        "window": context.windows,
        "depth": up_to(DEPTHS, context.matrix.row_longest),
        "indices": context.index_forms,
        **context.long_row_parameters(),
    }
    priors = [(Priority.DEFAULT, first)]
    priors += [(Priority.LIKELY, first | change) for change in changes]
    return Skeleton(True, parameters, context.general, priors)
