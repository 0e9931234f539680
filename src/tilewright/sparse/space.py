"""The designs worth trying for a matrix on a device, as flat configurations, and where to start."""

from collections.abc import Sequence
from typing import Any

from tilewright.runtime.device import DeviceInfo
from tilewright.sparse.design import (
    ALL_ROWS,
    WARP,
    Csr,
    Design,
    EqualNonzeros,
    EqualRows,
    FittedLanes,
    Natural,
    Reduction,
    Simt,
    Sliced,
    Sorted,
    Vector,
)
from tilewright.sparse.matrix import Matrix
from tilewright.tuning.space import Config, Space, Union

_LANES = [1, 2, 4, 8, 16, 32]
_CPU_TILE = 512
_CPU_PIECE = 4096
_CPU_DEPTH = 1024
# Below this many entries, waking other threads takes longer than the product.
_WORTH_THREADS = 4000
# Past this many, the matrix is unlikely to stay in the caches.
_CACHED_ENTRIES = 500_000
_RESIDENT_THREADS = 2048


def design_of(config: Config) -> Design:
    c = config
    window = c.get("window", 1)
    arrangement = Natural() if window == 1 else Sorted(window)
    reduction = Reduction(c.get("lanes", 1), c["longest"], c.get("piece", _CPU_PIECE))
    execution = (
        Vector(c["threads"], c["stealing"], c["gather"], c["prefetch"])
        if "threads" in c
        else Simt(c["block"], c["unroll"], c["streaming"])
    )
    if c["format"] == "sliced":
        storage = Sliced(c["short_columns"], c.get("width", WARP), c.get("stack", 1))
        return Design(arrangement, storage, FittedLanes(c["depth"]), reduction, execution)
    split: EqualRows | EqualNonzeros = EqualRows()
    if c["format"] == "csr_nonzeros":
        split = EqualNonzeros(_CPU_TILE if "threads" in c else c["block"] * c["unroll"])
    return Design(arrangement, Csr(c["short_columns"]), split, reduction, execution)


def space_and_priors(matrix: Matrix, device: DeviceInfo) -> tuple[Union, list[Config]]:
    """The last prior pads nothing, so the padding bound never prunes them all."""
    members, wishes = (_cpu if device.kind == "cpu" else _simt)(matrix, device)
    by_format = {space.parameters["format"][0]: space for space in members}
    priors = [_nearest(by_format[wish["format"]], wish) for wish in wishes]
    return Union(members), [prior for i, prior in enumerate(priors) if prior not in priors[:i]]


def _until(values: Sequence[int], enough: int) -> list[int]:
    """Up to the first value that reaches `enough`: larger ones would give the same kernel and layout."""
    return list(values[: sum(value < enough for value in values) + 1])


def _nearest(space: Space, wish: Config) -> Config:
    """Each parameter at its first value that reaches the wish, or its last."""
    return {
        name: next((value for value in values if value >= wish[name]), values[-1])
        for name, values in space.parameters.items()
    }


def _cpu(matrix: Matrix, device: DeviceInfo) -> tuple[tuple[Space, ...], list[Config]]:
    units, native = device.units, device.vector_bytes // matrix.dtype.itemsize
    shared: dict[str, Sequence[Any]] = {
        "short_columns": [False, True],
        "longest": _until([64, 256, 1024, 4096], matrix.longest_row),
        "threads": sorted({1, -(-units // 4), -(-units // 2), units}),
        "stealing": [False, True],
        "gather": [False, True][: 1 + (device.vector_bytes >= 32)],
        "prefetch": [0, 2048, 8192],
    }
    gathered = 32 // matrix.dtype.itemsize
    alone = [lambda threads, stealing: threads > 1 or not stealing]
    sliced = Space(
        {
            "format": ["sliced"],
            "width": [4, 8, 16, 32],
            "window": _until([1, 64, 256, 1024, 4096, 32768, ALL_ROWS], matrix.rows),
            "depth": _until([16, 64, _CPU_DEPTH], matrix.longest_row),
            **shared,
        },
        [*alone, lambda gather, width: not gather or width >= gathered],
    )
    csr = Space(
        {"format": ["csr_nonzeros"], "lanes": _LANES, **shared},
        [*alone, lambda gather, lanes: not gather or lanes >= gathered],
    )
    mean = matrix.nnz / max(matrix.rows, 1)
    threads = min(units, 1 + matrix.nnz // _WORTH_THREADS)
    common = {
        "short_columns": True,
        "longest": 1024,
        "threads": threads,
        "stealing": threads > 1 and matrix.nnz > 8 * _WORTH_THREADS * threads,
        "gather": device.vector_bytes == 64,
        "prefetch": 8192 if matrix.nnz > _CACHED_ENTRIES else 0,
    }
    slices = {**common, "format": "sliced", "width": max(16, native), "depth": 64}
    lanes = 1 if mean < 8 else 4 if mean < 32 else 16
    wishes: list[Config] = [
        {**slices, "window": 1024},
        {**slices, "window": 1},
        {**slices, "window": 1024, "gather": not common["gather"]},
        {**slices, "window": 32768, "depth": _CPU_DEPTH},
        {
            **common,
            "format": "csr_nonzeros",
            "lanes": lanes,
            "gather": common["gather"] and lanes >= gathered,
        },
    ]
    return (sliced, csr), wishes


def _simt(matrix: Matrix, device: DeviceInfo) -> tuple[tuple[Space, ...], list[Config]]:
    longest_row = matrix.longest_row
    pieces = _until([512, 1024, 2048, 4096, 8192, 32768], longest_row)
    shared: dict[str, Sequence[Any]] = {
        "short_columns": [False, True],
        "longest": _until([32, 64, 128, 256, 512, 1024, 2048, 4096], longest_row),
        "piece": pieces,
        "block": [block for block in (32, 64, 128, 256, 512, 1024) if block <= max(device.block_threads, 32)],
        "streaming": [False, True][: 1 + (device.kind == "cuda")],
    }
    sliced = Space(
        {
            "format": ["sliced"],
            "stack": [1, 2, 4],
            "window": _until([1, 256, 1024, 4096, 32768, ALL_ROWS], matrix.rows),
            "depth": _until([1, 2, 4, 6, 8, 12, 16, 32, 64, 128], longest_row),
            "unroll": [1, 2, 4, 8, 16],
            **shared,
        },
        lambda stack, unroll: stack * unroll <= 16,
    )
    rows = Space({"format": ["csr_rows"], "lanes": _LANES, "unroll": [1, 2, 4, 8], **shared})
    nonzeros = Space(
        {"format": ["csr_nonzeros"], "unroll": [2, 4, 8, 16], **shared},
        lambda block, unroll, longest: longest <= block * unroll,
    )

    mean = matrix.nnz / max(matrix.rows, 1)
    # Entries a thread when the whole GPU is busy. A small matrix is bound by latency, not bytes:
    # it wants every thread in use and few steps for each.
    load = matrix.nnz / (device.units * _RESIDENT_THREADS)
    large = load > 16
    depth = 16 if large else max(8, load)
    block = min(256, device.block_threads)
    common = {
        "short_columns": True,
        "longest": 1024 if large else 256,
        "piece": 8192 if large else 2048,
        "block": block,
        "streaming": large,
        "unroll": 4,
    }
    slices = {**common, "format": "sliced", "stack": 1, "depth": depth, "unroll": 4 if large else 8}
    lanes = mean / (8 if large else 4)
    wishes: list[Config] = [
        {**slices, "window": 1024, "stack": 2 if large else 1},
        {**slices, "window": 1, "stack": 2 if large else 1, "depth": 2 * depth if large else depth},
        {**slices, "window": ALL_ROWS, "depth": 4 * depth if large else depth},
        {**slices, "window": 1024, "depth": 2 * depth if large else 4, "unroll": 4},
        {**slices, "window": 1, "depth": depth if large else 4, "unroll": 4},
        {**common, "format": "csr_nonzeros", "longest": min(256, 4 * block)},
        {**common, "format": "csr_rows", "lanes": 2 * lanes, "longest": 64 * lanes},
        {**common, "format": "csr_rows", "lanes": lanes, "longest": 64 * lanes},
    ]
    return (sliced, rows, nonzeros), wishes
