"""From a design to its kernels, and from a packed matrix to their launches."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tilewright.runtime import cache
from tilewright.runtime.cpu import C_TYPES
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.kernel import Array, Kernel, Launch, Scratch, read_source
from tilewright.sparse.design import WARP, Design, EqualRows, Simt, Sliced, Vector
from tilewright.sparse.matrix import Matrix
from tilewright.sparse.packing.layout import Layout
from tilewright.sparse.packing.sliced import move_dtype

_KERNELS = Path(__file__).parent / "kernels"
_STEALABLE_CHUNKS = 8
# What finishing a row costs a CPU thread, in entries.
_SLICED_ROW_COST, _CSR_ROW_COST = 2, 6


def source_digest() -> str:
    return cache.digest(*(read_source(path) for path in sorted(_KERNELS.glob("*.c*"))))


def kernels(matrix: Matrix, design: Design, device: DeviceInfo) -> list[Kernel]:
    """The main kernel, and on OpenCL the one that finishes long rows. No size is compiled in."""
    storage, execution = design.storage, design.execution
    call = "PP" + 2 * matrix.dtype.char
    macros: dict[str, int | str] = {"REAL": C_TYPES[matrix.dtype.char]}
    if isinstance(storage, Sliced):
        moves = move_dtype(matrix, design)
        macros |= {"SORTED": int(moves is not None), "MOVE": "int" if moves is np.int32 else "short"}

    if isinstance(execution, Vector):
        name, key, lanes = ("csr.c", "LANES", design.reduction.lanes)
        if isinstance(storage, Sliced):
            name, key, lanes = "sliced.c", "WIDTH", storage.width
        size = matrix.dtype.itemsize
        vector = min(lanes, device.vector_bytes // size)
        gather = int(execution.gather and vector * size >= 32)
        macros |= {key: lanes, "VECTOR": vector, "REAL_BYTES": size, "GATHER": gather}
        macros["PREFETCH"] = execution.prefetch
        return [Kernel.from_file(_KERNELS / name, "spmv", "PPPPPPPiii" + call, macros)]

    macros |= {"BLOCK": execution.block, "UNROLL": execution.unroll, "STREAMING": int(execution.streaming)}
    macros["PIECES"] = int(matrix.longest_row > design.reduction.longest)
    if isinstance(storage, Sliced):
        name, macros["STACK"] = "sliced.cu", storage.stack
    elif isinstance(design.split, EqualRows):
        name, macros["LANES"] = "csr_rows.cu", design.reduction.lanes
    else:
        name = "csr_nonzeros.cu"
    main = Kernel.from_file(_KERNELS / name, "spmv", "PPPPPPii" + call, macros)
    if device.kind == "opencl" and matrix.longest_row > max(design.reduction.longest, design.reduction.piece):
        return [main, replace(main, entry="finish", signature="PPP" + call)]
    return [main]


def launches(matrix: Matrix, design: Design, layout: Layout, device: DeviceInfo) -> list[Launch]:
    """Each call adds x, y, alpha and beta."""
    main, *finish = kernels(matrix, design, device)
    tiles, pieces = layout.tiles, layout.pieces
    tables = layout.stream, tiles, layout.row_data, pieces
    match design.execution:
        case Vector(threads, stealing):
            chunks = _STEALABLE_CHUNKS if stealing else 1
            partials = Scratch(len(pieces) * matrix.dtype.itemsize)
            shares = _shares(design, layout, threads * chunks)
            return [Launch(main, (*tables, partials, matrix.indptr, shares, len(pieces), threads, chunks))]
        case Simt(block):
            # Rows of several pieces come first, and only they need scratch.
            cut = pieces[pieces["pieces"] > 1]
            partials, arrivals = Scratch(len(cut) * matrix.dtype.itemsize), Scratch(len(cut) * 4)
            tiles_a_block = block // WARP if isinstance(design.storage, Sliced) else 1
            blocks = len(pieces) + -(-len(tiles) // tiles_a_block)
            firsts = np.unique(cut["first_piece"])
            return [
                Launch(main, (*tables, partials, arrivals, len(tiles), len(pieces)), blocks, block),
                *(Launch(kernel, (pieces, firsts, partials), len(firsts), WARP) for kernel in finish),
            ]


def _shares(design: Design, layout: Layout, count: int) -> Array:
    """Where each of `count` shares starts. Pieces and tiles differ in speed, so each is shared out alone."""
    row_cost = _SLICED_ROW_COST if isinstance(design.storage, Sliced) else _CSR_ROW_COST
    tile_costs = layout.tile_entries + row_cost * layout.tiles["rows"].astype(np.int64)
    starts = []
    for costs in (layout.pieces["entries"], tile_costs):
        middles = np.cumsum(costs, dtype=np.int64) - costs / 2
        starts.append(np.searchsorted(middles, np.linspace(0, costs.sum(), count + 1)))
    return np.column_stack(starts).astype(np.int32)
