"""Skeletons that go by where the entries lie, to store fewer indices or to make reading x cheap."""

from tilewright.sparse.graph.design import Fork, Graph, Then
from tilewright.sparse.graph.operators import Block, Blocks, ByColumn, Indices, Panels, Split, Stage, Thread
from tilewright.sparse.space.by_lengths import DEPTHS
from tilewright.sparse.space.context import ALL_ROWS, Parameters, SpaceContext, until
from tilewright.sparse.space.skeleton import Promise, Skeleton
from tilewright.tuning.space import Config

MAX_SLOTS = 65_000
# A GPU's L1 cache holds an x of this size, so that reading it at random is cheap already.
_CACHED_X = 128 << 10
# Shared memory comes out of the L1 cache, which also holds the loads in flight.
_USUAL_SHARED = 160 << 10


def _in_panels(c: Config, graph: Graph) -> Graph:
    return (
        graph if c["panels"] == 1 else Then(Panels(count=c["panels"], atomic=c.get("atomic", False)), graph)
    )


def _many_panels(s: SpaceContext) -> list[int]:
    """Counts that divide the blocks evenly, and whose partial sums are few beside the entries."""
    units = s.device.units
    counts = [4, 8, 16, 32, 64] if s.on_cpu else [units // 4, units // 2, units]
    return [count for count in counts if count > 1 and 4 * count * s.matrix.rows <= s.matrix.nnz]


def _block_counts(s: SpaceContext) -> list[int]:
    return [waves * s.device.units for waves in ((1, 8, 32) if s.on_cpu else (1, 2, 4))]


def diagonals(s: SpaceContext) -> Skeleton:
    clear = s.matrix.diagonal_fill > 0.8 and (s.large or s.on_cpu or s.matrix.row_mean <= 8)
    start = {"interleave": 16 // s.matrix.value_bytes} if s.large and not s.on_cpu else {}
    return Skeleton(
        s.matrix.diagonal_fill > 0.5 and s.matrix.row_mean <= 256,
        s.long_row_parameters(),
        lambda c: s.banded(c, s.leaf(c, Thread(rows=1), indices=Indices("diagonals"))),
        [(Promise.CLEAR if clear else Promise.LIKELY, start)],
    )


def blocks(s: SpaceContext) -> Skeleton:
    shape = Blocks(s.matrix.block_rows, s.matrix.block_columns)
    size, depth = shape.rows * shape.columns, 64 if s.on_cpu else 16 if s.large else 2
    start = {"depth": depth, "interleave": 2 if s.on_cpu else 1, "unroll": 2 if size > 4 else 4}
    # With no values to store, single entries are smaller than blocks.
    clear = s.matrix.block_fill > 0.9 and size > 2 and (s.on_cpu or (s.large and len(s.value_forms) == 1))
    registers: Parameters = {
        "interleave": [1, 2, 4][: 2 + (size <= 4)],
        "unroll": [] if s.on_cpu else [1, 2, 4],
    }
    return Skeleton(
        size > 1,
        {
            "values": ["plain"],
            "window": s.windows,
            "depth": until(DEPTHS, s.matrix.row_longest / shape.columns),
            **registers,
            **s.long_row_parameters(),
        },
        lambda c: Then(shape, s.banded(c, s.sorting(c, s.fitted(c)))),
        [(Promise.CLEAR if clear else Promise.LIKELY, start)],
    )


def by_column(s: SpaceContext) -> Skeleton:
    matrix, size = s.matrix, s.matrix.value_bytes
    rooms = {min(kilobytes << 10, s.shared_bytes) for kilobytes in (48, 80, 112, 160, 220)}
    many = _many_panels(s)
    panels = sorted({1, *(count for count in (2, 3, 4) if 2 * count * matrix.rows <= matrix.nnz), *many})
    slots = min(_USUAL_SHARED, s.shared_bytes) // size
    # Two panels halve what a block reads of x, if twice the rows fit and x is read all over.
    twice = matrix.scatter > 0.9 and s.large and 2 * matrix.rows < 0.8 * slots * s.device.units
    likeliest = many[0] if many else 1 + twice
    # Long rows take further slots, about two for each entry of a batch.
    start = {"block": 1024 if slots > 16384 else 512, "interleave": 16 // size, "slots": slots}
    start |= {"count": s.device.units, "panels": likeliest}
    clear = s.large and matrix.scatter > 0.45 and s.x_bytes > 4 * _CACHED_X and not s.on_cpu
    starts = [(Promise.CLEAR if clear else Promise.POSSIBLE, start)]
    if clear:
        starts.append(
            (Promise.LIKELY, start | {"block": 512, "count": 2 * s.device.units, "slots": slots // 2})
        )
        starts.append((Promise.LIKELY, start | {"block": 1024, "panels": likeliest + twice, "keep": 0}))
    wide = [block for block in (256, 512, 1024) if block <= s.device.block_threads] or [32]
    own: Parameters = (
        {"interleave": [1], "gather": [False], "prefetch": [0]} if s.on_cpu else {"unroll": [], "block": wide}
    )
    return Skeleton(
        matrix.scatter > 0.3
        and s.x_bytes > (s.shared_bytes if s.on_cpu else _CACHED_X // 2)
        and matrix.nnz > 200_000,
        {
            "panels": panels,
            "count": _block_counts(s),
            "slots": sorted({min(room // size, MAX_SLOTS) for room in rooms}),
            "atomic": s.atomic_choices,
            **own,
        },
        lambda c: _in_panels(c, s.leaf(c, ByColumn(c["slots"], c["atomic"]), Block(count=c["count"]))),
        starts,
    )


def staged(s: SpaceContext) -> Skeleton:
    """x, or a panel of it, in shared memory. On the CPU this is cache blocking."""
    matrix, room = s.matrix, 0.9 * s.shared_bytes
    whole = s.x_bytes <= room and not s.on_cpu and s.device.units * matrix.columns <= 16 * matrix.nnz
    panels = [1] * whole + [count for count in _many_panels(s) if s.x_bytes / count < room < s.x_bytes]
    deltas = whole and s.large and "deltas" in s.index_forms
    start: Config = {
        "panels": 1 if whole else s.x_bytes / (32 << 10) if s.on_cpu else s.device.units,
        "count": s.device.units,
        "block": 1024,
        "window": 1 if matrix.row_deviation < matrix.row_mean / 8 else ALL_ROWS,
        "chunked": not s.large and not s.on_cpu,
        "depth": 64 if s.on_cpu or deltas else 16 if s.large or matrix.row_mean > 32 else 8,
    }
    if deltas:
        start |= {"indices": "deltas", "interleave": 4, "unroll": 16 // matrix.value_bytes}
    # No row may be much more than a warp's share of its block.
    even = 16 * s.device.units * matrix.row_longest < matrix.nnz * max(panels, default=1)

    def graph(c: Config) -> Graph:
        block = Block(count=c["count"])
        if c["chunked"]:
            return _in_panels(c, s.leaf(c, Thread(chunk=c["depth"]), block, stage=Stage()))
        return _in_panels(c, s.sorting(c, s.fitted(c, block, stage=Stage())))

    return Skeleton(
        bool(panels) and matrix.scatter > 0.1 and matrix.nnz > 100_000,
        {
            "panels": panels,
            "count": _block_counts(s),
            "window": sorted({1, s.windows[-1]}),
            "chunked": [False, True][: 2 - s.on_cpu],
            "depth": until(DEPTHS[2:-1], matrix.row_longest),
            "indices": [16, *["deltas"] * deltas],
        },
        graph,
        [(Promise.CLEAR if s.large and even and not s.on_cpu else Promise.LIKELY, start)],
    )


def hot_columns(s: SpaceContext) -> Skeleton:
    counts = [
        count for count in (1024, 4096, 16384, 32768) if count * s.matrix.value_bytes < 0.9 * s.shared_bytes
    ]

    def graph(c: Config) -> Graph:
        hot = s.sorting(c, s.fitted(c, Block(count=c["count"]), stage=Stage()))
        return Fork(Split(hot=c["hot"]), hot, s.banded(c, s.sorting(c, s.fitted(c))))

    return Skeleton(
        s.matrix.hot_share > 0.4 and s.x_bytes > s.shared_bytes and bool(counts),
        {
            "hot": counts,
            "count": _block_counts(s),
            "window": s.windows,
            "depth": DEPTHS[2:],
            **s.long_row_parameters(),
        },
        graph,
        [
            (
                Promise.POSSIBLE,
                {"hot": 16384, "count": s.device.units, "block": 1024, "depth": 32, "window": 4096},
            )
        ],
    )


def regular_and_rest(s: SpaceContext) -> Skeleton:
    """The fullest diagonals with no indices, and then what is left."""

    def graph(c: Config) -> Graph:
        regular = s.leaf(c, Thread(rows=1), indices=Indices("diagonals"))
        return Fork(Split(diagonals=c["fill"]), regular, s.banded(c, s.sorting(c, s.fitted(c))))

    return Skeleton(
        s.matrix.diagonal_share > 0.5 and s.matrix.diagonal_fill < 0.8,
        {"fill": [30, 60, 90], "window": s.windows, "depth": DEPTHS[2:], **s.long_row_parameters()},
        graph,
        [(Promise.LIKELY, {"fill": 60, "depth": 16})],
    )
