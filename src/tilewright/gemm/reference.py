"""Inputs whose product is known in float64, for a small part of what the product costs.

Each row of A is drawn from a pool of random rows, and each column of B from a pool of random columns.
So every element of C is an element of the pools' product, and every one is checked. A bias or a scale goes
with the row or column of the pool. Each group rotates the pool of columns by a different offset.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tilewright.core.program import Array
from tilewright.gemm.operand import EXTREMES, Operand
from tilewright.gemm.packing import pack
from tilewright.gemm.pooled_output import Lines, PooledOutput, limits
from tilewright.gemm.problem import TYPE_CODES, Form, KernelArguments, Problem
from tilewright.gemm.table import Table
from tilewright.runtime import affinity, host

_POOL_ELEMENTS = 1 << 20
_BYTES_A_THREAD = 1 << 24
_MIN_POOL, _MAX_POOL = 7, 251
_INTEGER_POISON = -0x5A5A5A5B


class _Pool(NamedTuple):
    vectors: Array
    which: Array
    """The vector of each row of A or column of B."""


def checks(problem: Problem, seed: int) -> list[KernelArguments]:
    """The timed check has normal random numbers. The other has signs: exact sums show one lost term."""
    rng = np.random.default_rng(seed)
    return [check(problem, rng, exact) for exact in (False, True)]


def check(
    problem: Problem, rng: np.random.Generator, exact: bool = False, ends: Array | None = None
) -> KernelArguments:
    """A kernel's arguments as they lie in memory, with the expected output in place of C."""
    if problem.form == Form.LISTED:
        return _listed(problem, rng, exact)
    rows = _pool(problem.m, problem.a, problem, rng, exact)
    columns = _pool(problem.n, problem.b, problem, rng, exact)
    [sums], [error] = _products(problem, rows, columns, [problem.k], exact)
    sums, error, by_column, by_row = _after_epilogue(problem, sums, error, rng, exact)
    first = None if by_column is None else by_column[columns.which]
    second = None if by_row is None else by_row[rows.which]

    rotations, width = rng.integers(0, len(columns.vectors), problem.groups), len(columns.vectors)
    if problem.form == Form.SLICED:
        first = _ends(problem, rng, exact) if ends is None else ends
        group = np.searchsorted(np.maximum.accumulate(first), np.arange(problem.m), "right")
        # The rows of no group have a row of zeros.
        sums, error = (np.pad(np.tile(table, 2), ((0, 1), (0, 0))) for table in (sums, error))
        row = np.where(group < problem.groups, rows.which, len(rows.vectors))
        pooled = row * 2 * width + np.append(rotations, 0)[group]
    else:
        rotations[:], pooled = 0, rows.which * width
    a = _stored(rows.vectors, rows.which[None], problem.a)
    b = _stored(columns.vectors, (columns.which + rotations[:, None]) % width, problem.b.transposed)

    c = problem.c
    pooled, places = (pooled, columns.which) if c.by_row or c.blocked else (columns.which, pooled)
    lines = Lines(np.arange(pooled.size) * places.size, np.full(pooled.size, places.size), pooled)
    output = _output(problem, sums, error, lines, places, problem.storages[2].size)
    codes = sum(
        TYPE_CODES[each.dtype.name] << 4 * i for i, each in enumerate((first, second)) if each is not None
    )
    return KernelArguments(
        a, b, output, 0 if first is None else first, 0 if second is None else second, codes, problem.m
    )


def gelu(x: Array) -> Array:
    result: Array = 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return result


def _listed(problem: Problem, rng: np.random.Generator, exact: bool) -> KernelArguments:
    """A list of products. Each uses the first k elements of the pools' vectors."""
    table = Table.end_to_end(problem, problem.products)
    depths = sorted({k for *_, k in problem.products})
    most = math.isqrt(_POOL_ELEMENTS // len(depths))
    rows = _pool(problem.m, problem.a, problem, rng, exact, most)
    columns = _pool(problem.n, problem.b, problem, rng, exact, most)
    sums, error = (np.tile(each, 2) for each in _products(problem, rows, columns, depths, exact))
    _, height, width = sums.shape

    a, b = (host.off_line_array(table.elements[i], problem.operands[i].numpy) for i in (0, 1))
    rotations = rng.integers(0, width // 2, problem.groups)
    firsts = np.searchsorted(depths, table.sizes[:, 2]) * height * width + rotations
    for (m, n, k), (a_at, b_at, _), rotation in zip(
        problem.products, table.starts.tolist(), rotations, strict=True
    ):
        left = rows.vectors[rows.which[:m], :k]
        right = columns.vectors[(columns.which[:n] + rotation) % (width // 2), :k]
        a[a_at : a_at + m * k] = (left if problem.a.by_row else left.T).ravel()
        b[b_at : b_at + k * n] = (right.T if problem.b.by_row else right).ravel()

    step = 1 if problem.c.by_row else -1
    (counts, lengths), (pooled, places) = (
        table.sizes.T[:2][::step],
        (rows.which * width, columns.which)[::step],
    )
    product = np.repeat(np.arange(problem.groups), counts)
    line = np.arange(product.size) - (np.cumsum(counts) - counts)[product]
    lines = Lines(
        table.starts[product, 2] + line * lengths[product], lengths[product], firsts[product] + pooled[line]
    )
    output = _output(problem, sums, error, lines, places, table.elements[2])
    return KernelArguments(a, b, output, table.entries, 0, 0, problem.groups)


def _pool(
    count: int,
    operand: Operand,
    problem: Problem,
    rng: np.random.Generator,
    exact: bool,
    most: int = _MAX_POOL,
) -> _Pool:
    depth = max(k for *_, k in problem.products)
    size = max(_MIN_POOL, min(_POOL_ELEMENTS // depth, most, _MAX_POOL))
    # Even with one column, groups must differ.
    size = min(size, max(count, problem.groups))
    if problem.integer:
        vectors = rng.integers(0, 256, (size, depth), np.uint8).view(operand.numpy)
        if exact and depth > problem.max_int32_terms:
            # Random terms mostly cancel. The largest sum that there can be shows an overflow.
            vectors[0] = EXTREMES[operand.dtype]
    else:
        # So that GELU meets sums near its bend. A power of two keeps signs exact.
        unit = 2.0 ** -(depth.bit_length() // 4) if problem.form == Form.GELU else 1.0
        if exact:
            vectors = np.array([-unit, unit], operand.numpy)[rng.integers(0, 2, (size, depth), np.uint8)]
        else:
            vectors = (rng.standard_normal((size, depth), np.float32) * unit).astype(operand.numpy)
    return _Pool(vectors, rng.permutation(count).astype(np.int32) % size)


def _products(
    problem: Problem, rows: _Pool, columns: _Pool, depths: list[int], exact: bool
) -> tuple[Array, Array]:
    """The pools' product over the first k elements, for each k of the rising `depths`; and error bounds."""
    sums, sizes = np.zeros((2, len(depths), len(rows.vectors), len(columns.vectors)))
    exact, most = exact or problem.integer, _POOL_ELEMENTS // _MIN_POOL
    for i, (done, depth) in enumerate(zip([0, *depths], depths, strict=False)):
        for start in range(done, depth, most):
            part = slice(start, min(start + most, depth))
            left, right = (pool.vectors[:, part].astype(np.float64) for pool in (rows, columns))
            sums[i] += left @ right.T
            sizes[i] += 0 if exact else np.abs(left) @ np.abs(right).T
    sums = sums.cumsum(0)
    if problem.c.dtype == "int32":
        sums = sums.astype(np.int64).astype(np.int32).astype(np.float64)
    # Tensor cores cut their sums off where others round them, so the error grows faster than Sum|a||b| does.
    return sums, 2.0**-23 * (4 + np.sqrt(depths) / 4)[:, None, None] * sizes.cumsum(0)


def _after_epilogue(
    problem: Problem, sums: Array, error: Array, rng: np.random.Generator, exact: bool
) -> tuple[Array, Array, Array | None, Array | None]:
    """The sums and their error after the epilogue, and its vectors along the pools' columns and rows."""
    height, width = sums.shape
    if problem.form == Form.GELU:
        bias = None if exact else np.array(rng.standard_normal(width), problem.c.numpy)
        x = sums if bias is None else sums + bias.astype(np.float64)
        # Its slope is at most 1.13. Then some roundings in float32, and a floor on how small it gets.
        return gelu(x), 1.13 * error + 2.0**-20 * np.abs(x) + 1e-12, bias, None
    if problem.form == Form.SCALED:
        # About 1 comes out. Scales of C's type are checked beside those of float32.
        unit, dtype = (74**2 * math.sqrt(problem.k)) ** -0.5, problem.c.numpy if exact else np.float32
        by_column, by_row = (np.array(rng.uniform(0.5, 2, size) * unit, dtype) for size in (width, height))
        scaled = sums * by_column.astype(np.float64) * by_row.astype(np.float64)[:, None]
        return scaled, 2.0**-22 * np.abs(scaled), by_column, by_row
    return sums, error, None, None


def _ends(problem: Problem, rng: np.random.Generator, exact: bool) -> Array:
    """Where the groups end. Routers give equal groups or a few busy ones, so the timed check has both.

    The exact check has empty groups, and some rows in no group.
    """
    if not exact:
        equal = np.full(problem.groups // 2, problem.m // problem.groups)
        shares = rng.permutation(1 / np.arange(1, 1 + problem.groups - equal.size))
        return np.cumsum(
            [*equal, *rng.multinomial(problem.m - equal.sum(), shares / shares.sum())], dtype=np.int32
        )
    ends = np.sort(rng.integers(0, problem.m - problem.m // 8, problem.groups, endpoint=True))
    ends[1::3] = ends[:-1:3]
    ends[-1] = problem.m - problem.m // 8
    return ends


def _output(
    problem: Problem, sums: Array, error: Array, lines: Lines, places: Array, size: int
) -> PooledOutput:
    c, poison = problem.c, float(_INTEGER_POISON)
    if c.dtype != "int32":
        most, poison = limits(c.numpy), np.nan
        sums = sums.clip(-float(most.max), float(most.max))
        error = error + (np.abs(sums) + error) * float(most.eps) / 2 + float(most.smallest_subnormal)
    blocks = (c, problem.shapes[2]) if c.blocked else None
    return PooledOutput(
        c.numpy, poison, sums.ravel(), error.ravel(), lines=lines, places=places, elements=size, blocks=blocks
    )


def _stored(vectors: Array, which: Array, operand: Operand) -> Array:
    """One matrix after another, each with the rows that a row of `which` names."""
    storage = operand.storage((which.shape[1], vectors.shape[1]))
    stored = host.off_line_array((len(which), *storage.shape), operand.numpy)
    bits, target = (each.view(f"u{vectors.itemsize}") for each in (vectors, stored))
    if operand.blocked:
        # A kernel must not count on what the padding holds.
        padding = (
            pack(np.ones((which.shape[1], vectors.shape[1]), operand.numpy), operand.layout, operand.block)
            == 0
        )
        for matrix, rows in zip(stored, which, strict=True):
            matrix[...] = pack(vectors[rows], operand.layout, operand.block)
        target[:, padding] = np.iinfo(target.dtype).max
    else:
        pool, axis = (bits, 0) if operand.by_row else (np.ascontiguousarray(bits.T), 1)
        # Touching the new pages is the slow part. With the default mode, NumPy would fill a copy first.
        count = min(host.default_threads(), 1 + stored.nbytes // _BYTES_A_THREAD)
        with ThreadPoolExecutor(count, initializer=affinity.unpin) as threads:
            list(threads.map(lambda matrix, rows: pool.take(rows, axis, matrix, "clip"), target, which))
    return stored[0] if len(which) == 1 else stored
