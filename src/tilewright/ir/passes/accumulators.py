"""Register blocking for a vectorized reduction on the CPU. Accesses must have been flattened.

    for k:                          for a chunk of k:
        for row:                        for a few rows:
            for lane:                       load their sums
                sum += term                 for k in the chunk: add their terms
                                            store their sums

On the left each step loads and stores its sum. Every element still gets its terms in the same order.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from tilewright.ir.dtypes import ITEM_BYTES
from tilewright.ir.expr import (
    Buffer,
    Call,
    Expr,
    Load,
    affine,
    binary,
    const,
    constant,
    loads,
    redirecting,
    substituting,
)
from tilewright.ir.passes.cpu_vectors import IN_REGISTER, is_plain
from tilewright.ir.stmt import Allocate, For, Stmt, Store, loop, map_loops, rewrite, seq, store

# Enough sums to keep the multipliers busy, where the registers allow.
MAX_SUMS = 16
# What a chunk reads for one row is read again for the next, and should still be in the L1 cache.
_CHUNK_BYTES = 16 << 10
MIN_TERMS = 4


def block_accumulators(stmt: Stmt, vector_bytes: int) -> Stmt:
    return map_loops(stmt, lambda steps: _blocked(steps, vector_bytes))


def _blocked(steps: For, vector_bytes: int) -> Stmt:
    nest = [steps]
    while isinstance(nest[-1].body, For):
        nest.append(nest[-1].body)
    counts = [constant(each.extent) or 0 for each in nest]
    if len(nest) < 3 or not all(counts) or not _is_row_update(nest):
        return steps
    _, rows, *inner, lanes = nest
    update = lanes.body
    assert isinstance(update, Store)
    [target], width, terms = update.targets, counts[-1], math.prod(counts[2:-1])
    row_bytes = width * ITEM_BYTES[target.dtype]
    vectors = row_bytes // vector_bytes + (row_bytes % vector_bytes).bit_count()
    # A row's worth of registers, and two more, hold the operands.
    free_registers = min((32 if vector_bytes == 64 else 16) - vectors - 2, MAX_SUMS)
    height = min(counts[1], free_registers // vectors)
    chunk = _largest_divisor(counts[0], _CHUNK_BYTES // (row_bytes * terms))
    if height < 1 or chunk < 2 or chunk * terms < MIN_TERMS:
        return steps
    height = math.ceil(counts[1] / math.ceil(counts[1] / height))
    sums = Buffer(f"{target.buffer.name}.sums", target.dtype, (const(height * width),), "local")
    common = {at for at in loads(update.values) if lanes.var in at.variables and rows.var not in at.variables}

    def term(held: Load) -> Stmt:
        def operand(at: Load) -> Expr:
            return held if at is target else Call(IN_REGISTER, (at,)) if at in common else at

        return rewrite(update, redirecting(update.values[0].buffers, operand))

    def block(step_index: Expr, first: Expr, count: int) -> Stmt:
        def each_row(action: Callable[[Load], Stmt]) -> Stmt:
            def one(row: Expr) -> Stmt:
                body = action(Load(sums, (affine(row, width, lanes.var),)))
                return rewrite(replace(lanes, body=body), substituting({rows.var: binary("+", first, row)}))

            return loop(rows.var.name, count, "unrolled", one)

        def step(at: Expr) -> Stmt:
            body = each_row(term)
            for each in reversed(inner):
                body = replace(each, body=body)
            return rewrite(body, substituting({steps.var: affine(step_index, chunk, at)}))

        return seq(
            each_row(lambda held: store(held, target)),
            loop(f"{steps.var.name}.inner", chunk, "serial", step),
            each_row(lambda held: store(target, held)),
        )

    def blocks(step_index: Expr) -> Stmt:
        full, rest = divmod(counts[1], height)
        name = f"{rows.var.name}.outer"
        whole = loop(name, full, "serial", lambda at: block(step_index, affine(at, height, 0), height))
        return seq(whole, block(step_index, const(full * height), rest))

    return seq(Allocate(sums), loop(f"{steps.var.name}.outer", counts[0] // chunk, "serial", blocks))


def _is_row_update(nest: list[For]) -> bool:
    steps, rows, *inner, lanes = nest
    update = lanes.body
    if lanes.kind != "vectorized" or not isinstance(update, Store) or not is_plain(update, lanes.var):
        return False
    [target] = update.targets
    return (
        all(each.kind in ("serial", "unrolled") for each in (steps, rows, *inner))
        and rows.var in target.variables
        and all(each.var not in target.variables for each in (steps, *inner))
        and [read for read in loads(update.values) if read.buffer is target.buffer] == [target]
    )


def _largest_divisor(number: int, most: int) -> int:
    return next((divisor for divisor in range(min(number, most), 0, -1) if number % divisor == 0), 0)
