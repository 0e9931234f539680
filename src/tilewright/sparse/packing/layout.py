"""Puts a design's runs and slices into one stream of bytes."""

from dataclasses import dataclass

import numpy as np

from tilewright.runtime.host import aligned_bytes, require_memory
from tilewright.runtime.kernel import Array
from tilewright.sparse.design import Csr, Design, EqualNonzeros, EqualRows, Simt, Sliced
from tilewright.sparse.matrix import MAX_SIZE, Matrix
from tilewright.sparse.packing import native
from tilewright.sparse.packing.runs import piece_runs, row_runs
from tilewright.sparse.packing.sliced import cut_slices, move_dtype
from tilewright.tuning.task import Pruned

UNIT = 32
_NOTHING = np.zeros(0, np.int32)


@dataclass(frozen=True, eq=False)
class Layout:
    stream: Array
    tiles: Array
    """Slices, or runs of whole rows."""
    tile_entries: Array
    """What each tile stores, padding included."""
    pieces: Array
    row_data: Array
    """For slices the moves, if rows are sorted; for runs, indptr."""

    @property
    def nbytes(self) -> int:
        """What one product reads of it."""
        return sum(array.nbytes for array in (self.stream, self.tiles, self.pieces, self.row_data))


def pack(matrix: Matrix, design: Design, threads: int, max_padding: float = float("inf")) -> Layout:
    """Raises `Pruned`, before any entry is copied, past `max_padding` stored entries a real one."""
    storage, reduction = design.storage, design.reduction
    pieces = piece_runs(matrix, reduction.longest, reduction.piece)
    runs = [pieces]
    if isinstance(storage, Sliced):
        slices = cut_slices(matrix, design, threads)
        tiles = slices.table
        tile_entries = tiles["depth"].astype(np.int64) * (storage.width * storage.stack)
        stored = int(tile_entries.sum() + pieces["entries"].sum())
        if stored > max_padding * max(matrix.nnz, 1):
            raise Pruned(f"padding stores {stored / matrix.nnz:.2f}x the entries, over {max_padding:.3g}x")
        native.call("span_slices", matrix, threads, slices.moves, storage.short_columns, tiles, len(tiles))
    else:
        tiles = row_runs(matrix, *_run_limits(design), reduction.longest)
        tile_entries = tiles["entries"].astype(np.int64)
        runs.append(tiles)
    for table in runs:
        native.call("span_runs", matrix, threads, storage.short_columns, table, len(table))

    end = _place(pieces, pieces["entries"].astype(np.int64), matrix, 0)
    end = _place(tiles, tile_entries, matrix, end)
    require_memory(end * UNIT, "the packed matrix")
    stream = aligned_bytes(end * UNIT)
    for table in runs:
        native.call("fill_runs", matrix, threads, table, len(table), stream)
    if isinstance(storage, Csr):
        return Layout(stream, tiles, tile_entries, pieces, matrix.indptr)
    padding_column = -1 if isinstance(design.execution, Simt) else 0
    shape = storage.width, storage.stack, padding_column
    native.call("fill_slices", matrix, threads, slices.moves, *shape, tiles, len(tiles), stream)
    moves = _NOTHING if slices.moves is None else slices.moves.astype(move_dtype(matrix, design), copy=False)
    return Layout(stream, tiles, tile_entries, pieces, moves)


def _run_limits(design: Design) -> tuple[int, int]:
    match design.split, design.execution:
        case EqualRows(), Simt(block):
            return block // design.reduction.lanes, MAX_SIZE
        case EqualNonzeros(count), _:
            return count, count
    raise AssertionError(design)


def _place(table: Array, entries: Array, matrix: Matrix, start: int) -> int:
    """Gives each tile its offset, from `start` on, and returns where the next would go."""
    value_units = -(-entries * matrix.dtype.itemsize // UNIT)
    column_units = -(-entries * np.where(table["base"] < 0, 4, 2) // UNIT)
    # A GPU reads 128-byte lines, so the tiles that follow the pieces start on one.
    start += -start % 4
    ends = start + np.cumsum(value_units + column_units)
    end = int(ends[-1]) if len(ends) else start
    if end >= 1 << 32:
        raise Pruned(f"the packed matrix would pass {(UNIT << 32) >> 30} GiB")
    table["offset"] = ends - value_units - column_units
    return end
