"""Skeletons that go by the rows' lengths alone: how rows are dealt to blocks, warps and threads."""

from tilewright.sparse.graph.operators import Block, Pad, Thread, Warp
from tilewright.sparse.space.context import ALL_ROWS, Parameters, SpaceContext, until
from tilewright.sparse.space.skeleton import Promise, Skeleton
from tilewright.tuning.space import Config

DEPTHS = [1, 2, 4, 6, 8, 12, 16, 32, 64, 128, 1024]
_THREAD_CHUNKS = [2, 4, 8, 16, 32]
_WARP_CHUNKS = [64, 128, 256, 512, 1024, 2048, 8192]
_ROWS = [1 << bit for bit in range(12)]


def _uneven(s: SpaceContext) -> bool:
    return s.matrix.row_deviation > s.matrix.row_mean


def _thread_chunks(s: SpaceContext) -> Parameters:
    return {
        "chunk": until(_THREAD_CHUNKS, s.matrix.row_longest),
        "indices": [32, 16],
        **s.long_row_parameters(),
    }


def _warp_chunks(s: SpaceContext) -> Parameters:
    return {"chunk": until(_WARP_CHUNKS, s.matrix.row_longest), "indices": [32, 16]}


def _warp_chunk(s: SpaceContext) -> int:
    return 8192 if s.on_cpu else 1024 if s.large else 256


def _across_blocks(c: Config) -> str:
    return "atomic" if c["atomic"] else "pass"


def ell(s: SpaceContext) -> Skeleton:
    return Skeleton(
        s.matrix.row_longest <= min(1.5 * s.matrix.row_mean, 256),
        {"indices": s.index_forms},
        lambda c: s.leaf(c, Thread(rows=1), pad=Pad("longest")),
        [(Promise.LIKELY, {"unroll": min(s.matrix.row_longest, 4 if s.large else 8)})],
    )


def sliced(s: SpaceContext) -> Skeleton:
    return Skeleton(
        s.matrix.row_mean <= (1024 if s.on_cpu else 32),
        {"window": s.windows, "indices": s.index_forms, **s.long_row_parameters()},
        lambda c: s.banded(c, s.sorting(c, s.leaf(c, Thread(rows=1)))),
        [(Promise.LIKELY, {"window": 32768 if _uneven(s) else 256, "longest": 1024 if s.on_cpu else 64})],
    )


def rows_threads(s: SpaceContext) -> Skeleton:
    chunk = 8 if s.matrix.row_mean > 16 else 4
    return Skeleton(
        4 <= s.matrix.row_mean <= 256 and not _uneven(s),
        {"rows": _ROWS, **_thread_chunks(s)},
        lambda c: s.banded(c, s.leaf(c, Thread(chunk=c["chunk"]), Block(rows=c["rows"]))),
        [
            (
                Promise.POSSIBLE,
                {"chunk": chunk, "unroll": 4, "rows": 128 * chunk / (s.matrix.row_mean + chunk / 2)},
            )
        ],
    )


def nonzeros_threads(s: SpaceContext) -> Skeleton:
    chunk = 8 if s.matrix.row_mean > 16 else 4
    return Skeleton(
        2 <= s.matrix.row_mean <= 256,
        _thread_chunks(s),
        lambda c: s.banded(
            c, s.leaf(c, Thread(chunk=c["chunk"]), Block(nonzeros=c["chunk"] * s.slots(c) * s.warps(c)))
        ),
        [
            (
                Promise.POSSIBLE if s.large else Promise.LIKELY,
                {"chunk": chunk, "unroll": 4 if s.large else chunk},
            )
        ],
    )


def warp_chunks(s: SpaceContext) -> Skeleton:
    return Skeleton(
        s.matrix.row_mean >= 32,
        {**_warp_chunks(s), "atomic": s.atomic_choices},
        lambda c: s.leaf(c, Warp(chunk=c["chunk"]), sums=("warp", _across_blocks(c))),
        [(Promise.LIKELY, {"chunk": 2 * _warp_chunk(s), "interleave": 4 if s.on_cpu else 1})],
    )


def rows_warps(s: SpaceContext) -> Skeleton:
    chunk = _warp_chunk(s) // 2
    return Skeleton(
        s.matrix.row_mean >= 64 and not _uneven(s),
        {"rows": _ROWS[:6], **_warp_chunks(s)},
        lambda c: s.leaf(c, Warp(chunk=c["chunk"]), Block(rows=c["rows"])),
        [(Promise.POSSIBLE, {"chunk": chunk, "rows": 4 * chunk / (s.matrix.row_mean + chunk / 2)})],
    )


def nonzeros_warps(s: SpaceContext) -> Skeleton:
    return Skeleton(
        s.matrix.row_mean >= 64,
        _warp_chunks(s),
        lambda c: s.leaf(
            c,
            Warp(chunk=c["chunk"]),
            Block(nonzeros=c["chunk"] * s.warps(c)),
            sums=("warp", "shared", "pass"),
        ),
        [(Promise.POSSIBLE, {"chunk": _warp_chunk(s)})],
    )


def long_rows(s: SpaceContext) -> Skeleton:
    return Skeleton(
        s.matrix.row_mean >= 1024,
        {**_warp_chunks(s), "atomic": s.atomic_choices},
        lambda c: s.leaf(
            c,
            Warp(chunk=c["chunk"]),
            Block(chunk=c["chunk"] * s.warps(c)),
            sums=("warp", "shared", _across_blocks(c)),
        ),
        [(Promise.LIKELY, {"chunk": _warp_chunk(s)})],
    )


def equal_nonzeros(s: SpaceContext) -> Skeleton:
    start = {"nonzeros": 8, "interleave": 4, "unroll": 2, "longest": 256}
    return Skeleton(
        s.matrix.row_mean <= (4 if s.on_cpu else 128),
        {"nonzeros": [8, 16] if s.on_cpu else [4, 8, 16], "indices": [32, 16], **s.long_row_parameters()},
        lambda c: s.banded(c, s.leaf(c, Thread(nonzeros=c["nonzeros"]))),
        [(Promise.LIKELY if s.large else Promise.POSSIBLE, start)],
    )


def fitted(s: SpaceContext) -> Skeleton:
    """Sliced ELL whose slices give each row as many lanes as its length needs."""
    depth = 64 if s.on_cpu else 16 if s.large else 8
    changes: list[Config] = [{"depth": 2 * depth if s.large else depth, "window": 1}]
    if s.on_cpu:
        changes.append({"gather": not s.usual()["gather"]})
    elif s.large:
        changes.append({"window": 4096, "interleave": 4, "unroll": 2, "block": 128})
    else:
        changes += [{"depth": 4, "unroll": 4}, {"interleave": 2, "piece": 4096}]
    if "hot" in s.index_forms and s.large:
        changes.insert(0, {"indices": "hot"})
    if _uneven(s):
        changes.append({"depth": 4 * depth if s.large else depth, "window": ALL_ROWS})
    return Skeleton(
        True,
        {
            "window": s.windows,
            "depth": until(DEPTHS, s.matrix.row_longest),
            "indices": s.index_forms,
            **s.long_row_parameters(),
        },
        lambda c: s.banded(c, s.sorting(c, s.fitted(c))),
        [(Promise.USUAL, {"depth": depth}), *((Promise.LIKELY, {"depth": depth} | each) for each in changes)],
    )
