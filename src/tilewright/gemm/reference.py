"""Inputs whose product is known in float64, for a small part of what the product costs.

Each row of A is drawn from a pool of random rows, and each column of B from a pool of random columns.
So every element of C is an element of the pools' product, and every one is checked. An extra's elements go
with the rows and columns of the pools. Groups rotate the pools by different offsets.
"""

import math
from typing import Any

import numpy as np

from tilewright.core.program import Array
from tilewright.gemm.epilogues.checking import random_extras, results_of
from tilewright.gemm.epilogues.epilogue import Extra
from tilewright.gemm.pooled_output import Lines, PooledOutput, limits
from tilewright.gemm.pools import (
    MAX_POOL,
    MIN_POOL,
    POOL_ELEMENTS,
    Pool,
    pool_of,
    stored_matrices,
    stored_weights,
)
from tilewright.gemm.problem import TYPE_CODES, KernelArguments, Problem, Scheduler
from tilewright.gemm.table import Table
from tilewright.runtime import host

_INTEGER_POISON = -0x5A5A5A5B
# Groups take turns among so many rotations, each of which has its own table of results.
_ROTATIONS, _MAX_GROUPED_POOL = 13, 127
# Hopper cuts FP8's products and sums to 14 bits, over up to 128 terms at a time.
_FP8_ERROR = 2.0**-10


def checks(problem: Problem, seed: int) -> list[KernelArguments]:
    """The timed check has normal random numbers. The other has signs: exact sums show one lost term."""
    rng = np.random.default_rng(seed)
    return [check(problem, rng, exact) for exact in (False, True)]


def check(
    problem: Problem, rng: np.random.Generator, exact: bool = False, ends: Array | None = None
) -> KernelArguments:
    """A kernel's arguments as they lie in memory, with the expected output in place of C."""
    if problem.scheduler == Scheduler.LISTED:
        return _listed(problem, rng, exact)
    most = _MAX_GROUPED_POOL if problem.grouped else MAX_POOL
    rows, columns = (pool_of(side, problem, rng, exact, most) for side in (0, 1))
    [sums], [error] = _products(problem, rows, columns, [problem.k], exact)
    (height, width), pair, count = sums.shape, 1 + problem.gated, min(problem.groups, _ROTATIONS)
    rotation = np.arange(problem.groups) % count
    across = np.resize(rng.permutation(width // pair), count) * pair
    down = np.resize(rng.permutation(height), count) * (problem.batch > 1)
    sums, error = (
        np.stack([np.roll(each, (-i, -j), (0, 1)) for i, j in zip(down, across, strict=True)])
        for each in (sums, error)
    )
    sums, error, extras = _after_epilogue(problem, sums, error, rows.which, columns.which, rng, exact)

    of_a = (rows.which + down[rotation[: problem.batch], None]) % height
    a = stored_matrices(rows.given[0] if problem.activations else rows.vectors, of_a, problem.given[0])
    of_b = (columns.which + across[rotation, None]) % width
    if problem.weights:
        b = stored_weights(columns, of_b, problem.weights)
    else:
        b = stored_matrices(columns.vectors, of_b, problem.b.transposed)

    table, width = None, width // pair
    fronts, pooled = rotation[: problem.batch] * height * width, rows.which * width
    if problem.scheduler == Scheduler.SLICED:
        table = _ends(problem, rng, exact) if ends is None else ends
        group = np.searchsorted(np.maximum.accumulate(table), np.arange(problem.m), "right")
        # The rows of no group have a table of zeros.
        sums, error = (np.pad(each, ((0, 1), (0, 0), (0, 0))) for each in (sums, error))
        pooled = pooled + np.append(rotation, count)[group] * height * width
    places, c = columns.which[::pair] // pair, problem.c
    pooled, places = (pooled, places) if c.by_row or c.blocked else (places, pooled)
    pooled = (fronts[:, None] + pooled).ravel()
    lines = Lines(np.arange(pooled.size) * places.size, np.full(pooled.size, places.size), pooled)
    output = _output(problem, sums, error, lines, places, problem.batch * problem.storages[2].size)
    arrays = table, *extras
    codes = sum(TYPE_CODES[each.dtype.name] << 4 * i for i, each in enumerate(arrays) if each is not None)
    first, *others = (0 if each is None else each for each in arrays)
    return KernelArguments(a, b, output, first, codes, problem.m, tuple(others))


def _listed(problem: Problem, rng: np.random.Generator, exact: bool) -> KernelArguments:
    """A list of products. Each uses the first k elements of the pools' vectors."""
    table = Table.end_to_end(problem, problem.products)
    depths = sorted({k for *_, k in problem.products})
    most = math.isqrt(POOL_ELEMENTS // len(depths))
    rows, columns = (pool_of(side, problem, rng, exact, min(most, MAX_POOL)) for side in (0, 1))
    sums, error = _products(problem, rows, columns, depths, exact)
    if problem.epilogue:
        sums, error = results_of(problem.epilogue, sums, error, ())
    sums, error = np.tile(sums, 2), np.tile(error, 2)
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
    return KernelArguments(a, b, output, table.entries, 0, problem.groups)


def _products(
    problem: Problem, rows: Pool, columns: Pool, depths: list[int], exact: bool
) -> tuple[Array, Array]:
    """The pools' product over the first k elements, for each k of the rising `depths`; and error bounds."""
    sums, sizes = np.zeros((2, len(depths), len(rows.vectors), len(columns.vectors)))
    # Signs that are quantized to FP8 are 448, whose sums need more bits.
    exact, most = (exact and not problem.activations) or problem.integer, POOL_ELEMENTS // MIN_POOL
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
    share = 2.0**-23 * (4 + np.sqrt(depths) / 4) + (_FP8_ERROR if problem.a.dtype == "fp8" else 0)
    error = share[:, None, None] * sizes.cumsum(0)
    if problem.activations:
        # A scale is a quotient, which OpenCL may get wrong by 2.5 units in the last place.
        scales = rows.given[1]
        return sums * scales, (error + 2.0**-21 * np.abs(sums)) * scales
    return sums, error


def _after_epilogue(
    problem: Problem,
    sums: Array,
    error: Array,
    rows: Array,
    columns: Array,
    rng: np.random.Generator,
    exact: bool,
) -> tuple[Array, Array, list[Array | None]]:
    """The results, their error, and the extras. The sums are by rotation, and pooled row and column."""
    if not (epilogue := problem.epilogue):
        return sums, error, []
    (count, height, width), pair = sums.shape, 1 + problem.gated
    own = count if problem.scheduler == Scheduler.BATCHED else 1
    shapes = {
        "m": (own, height, 1),
        "n": (1, 1, width),
        "mn": (own, height, width // pair),
        "gn": (count, 1, width),
    }
    # Between them, the two checks give each extra in C's type and in float32.
    dtypes = (problem.c.numpy, np.float32)[:: 1 if exact else -1]
    typical = float(np.sqrt(np.mean(sums**2))) or 1
    drawn = random_extras(epilogue, [shapes[each.axes] for each in epilogue.extras], typical, dtypes, rng)
    pooled = [
        None if exact and extra.absent == 0 else each
        for extra, each in zip(epilogue.extras, drawn, strict=True)
    ]

    def spread(extra: Extra, table: Array) -> Array:
        groups = np.arange(
            problem.groups if extra.axes == "gn" else 1 if extra.axes == "n" else problem.batch
        )
        along: Any = {"m": [0], "mn": columns[::pair] // pair}.get(extra.axes, columns)
        whole: Array = table[groups % len(table)].take(along, 2).take(rows if "m" in extra.axes else [0], 1)
        return whole.reshape(problem.shape_of(extra, problem.m))

    extras = [
        None if each is None else spread(extra, each)
        for extra, each in zip(epilogue.extras, pooled, strict=True)
    ]
    return *results_of(epilogue, sums, error, pooled), extras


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
