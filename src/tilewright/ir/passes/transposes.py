"""Turns a transposing copy on the CPU into shuffles of whole vectors. Accesses must have been flattened.

A square of n vectors is transposed by log2(n) rounds, each of which interleaves vector i with i + n / 2.
"""

from collections.abc import Callable
from functools import partial

from tilewright.core.integers import floor_pow2
from tilewright.ir.dtypes import ITEM_BYTES
from tilewright.ir.expr import Buffer, Call, Expr, Load, affine, binary, const, constant, substituting
from tilewright.ir.linear import linear
from tilewright.ir.stmt import Allocate, For, Stmt, Store, loop, map_loops, rewrite, seq, store

INTERLEAVES = "interleave_low", "interleave_high"
"""Calls within a vector loop: the first or the second halves of two vectors, an element of each in turn."""
_MIN_SIDE = 4


def transpose_in_registers(stmt: Stmt, vector_bytes: int) -> Stmt:
    return map_loops(stmt, partial(_in_squares, vector_bytes), "serial")


def _in_squares(vector_bytes: int, rows: For) -> Stmt:
    lanes = rows.body
    if not isinstance(lanes, For) or lanes.kind != "vectorized" or not isinstance(lanes.body, Store):
        return rows
    target, source = lanes.body.targets[0], lanes.body.values[0]
    height, width = constant(rows.extent) or 1, constant(lanes.extent) or 1
    if (
        len(lanes.body.values) > 1
        or not isinstance(source, Load)
        or source.dtype not in ("float32", "float64")
    ):
        return rows
    side = floor_pow2(min(height, width, vector_bytes // ITEM_BYTES[source.dtype]))
    is_transpose = (
        linear(target.indices[0]).stride(lanes.var) == linear(source.indices[0]).stride(rows.var) == 1
    )
    if side < _MIN_SIDE or not is_transpose or source.buffer is target.buffer:
        return rows
    rounds = [
        Buffer(f"{target.buffer.name}.square", source.dtype, (const(side * side),), "local")
        for _ in range(side.bit_length())
    ]

    def vector(number: int, body: Callable[[Expr, Expr], Stmt]) -> Stmt:
        return loop(
            "i", number, "unrolled", lambda i: loop("lane", side, "vector", lambda lane: body(i, lane))
        )

    def held(turn: int, i: Expr, lane: Expr) -> Load:
        return Load(rounds[turn], (affine(i, side, lane),))

    def interleaved(turn: int, half: int, i: Expr, lane: Expr) -> Stmt:
        pair = held(turn, i, lane), held(turn, affine(i, 1, side // 2), lane)
        return store(held(turn + 1, affine(i, 2, half), lane), Call(INTERLEAVES[half], pair))

    def square(first_lane: Expr, first_row: Expr) -> Stmt:
        def at(access: Load, row: Expr, lane: Expr) -> Load:
            place = {rows.var: affine(first_row, side, row), lanes.var: affine(first_lane, side, lane)}
            return Load(access.buffer, (substituting(place)(access.indices[0]),))

        return seq(
            vector(side, lambda i, lane: store(held(0, i, lane), at(source, lane, i))),
            *(
                vector(side // 2, partial(interleaved, turn, half))
                for turn in range(len(rounds) - 1)
                for half in (0, 1)
            ),
            vector(side, lambda i, lane: store(at(target, i, lane), held(-1, i, lane))),
        )

    def band(first_lane: Expr) -> Stmt:
        return loop(rows.var.name, height // side, "serial", partial(square, first_lane))

    def one_by_one(own_rows: range, own_lanes: range) -> Stmt:
        def element(row: Expr, lane: Expr) -> Stmt:
            place = {
                rows.var: binary("+", row, own_rows.start),
                lanes.var: binary("+", lane, own_lanes.start),
            }
            return rewrite(lanes.body, substituting(place))

        return loop(
            "row",
            len(own_rows),
            "serial",
            lambda row: loop("lane", len(own_lanes), "serial", partial(element, row)),
        )

    tall, wide = height - height % side, width - width % side
    squares = loop(lanes.var.name, width // side, "serial", band)
    edges = one_by_one(range(tall, height), range(width)), one_by_one(range(tall), range(wide, width))
    return seq(*map(Allocate, rounds), squares, *edges)
