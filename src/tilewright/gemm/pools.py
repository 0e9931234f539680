"""Pools of random rows of A and columns of B, and the matrices that are made of them."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tilewright.core.integers import round_up
from tilewright.core.program import Array
from tilewright.gemm.operand import DTYPES, EXTREMES, Operand
from tilewright.gemm.packing import pack
from tilewright.gemm.problem import Problem
from tilewright.gemm.weights import BLOCK_COLUMNS, BLOCK_K, WeightFormat
from tilewright.runtime import affinity, host

POOL_ELEMENTS = 1 << 20
MIN_POOL, MAX_POOL = 7, 251
_BYTES_A_THREAD = 1 << 24
_LARGEST = {"int8": 127, "fp8": 448}


class Pool(NamedTuple):
    vectors: Array
    """As they are multiplied."""
    which: Array
    """The vector of each row of A or column of B."""
    given: tuple[Array, ...] = ()
    """The floats and the scales of quantized activations, or the words and the factors of weights."""


def pool_of(side: int, problem: Problem, rng: np.random.Generator, exact: bool, most: int) -> Pool:
    """Of A if `side` is 0, and of B if it is 1. A gated pair of columns is a pair of vectors."""
    depth, pair = max(k for *_, k in problem.products), 1 + (side and problem.gated)
    count, operand = (problem.m, problem.n // pair)[side], problem.operands[side]
    size = max(MIN_POOL, min(POOL_ELEMENTS // depth, most) // pair)
    # Even with one column, groups must differ.
    size = min(size, max(count, problem.groups))
    which = (rng.permutation(count)[:, None] % size * pair + np.arange(pair)).astype(np.int32).ravel()
    shape = size * pair, depth
    # So that an epilogue meets sums near its bends. A power of two keeps signs exact.
    unit = 2.0 ** -(depth.bit_length() // 4) if problem.epilogue and not problem.is_8_bit else 1.0
    if side and problem.weights:
        return _weights(problem.weights, shape, unit, which, rng)
    if not side and problem.activations:
        return _activations(problem, shape, which, rng, exact)
    if problem.integer:
        vectors = rng.integers(0, 256, shape, np.uint8).view(operand.numpy)
        if exact and depth > problem.max_int32_terms:
            # Random terms mostly cancel. The largest sum that there can be shows an overflow.
            vectors[0] = EXTREMES[operand.dtype]
    elif exact and problem.weights:
        # Each element of A B is then one weight, to the last bit.
        vectors = np.zeros(shape, operand.numpy)
        vectors[np.arange(size), rng.integers(0, depth, size)] = 1
    elif exact:
        vectors = np.array([-unit, unit], operand.numpy)[rng.integers(0, 2, shape, np.uint8)]
    else:
        vectors = (rng.standard_normal(shape, np.float32) * unit).astype(operand.numpy)
    return Pool(vectors, which)


def _weights(
    format: WeightFormat, shape: tuple[int, int], unit: float, which: Array, rng: np.random.Generator
) -> Pool:
    half, length = 1 << format.bits - 1, round_up(shape[1], BLOCK_K)
    codes, groups = (
        rng.integers(-half, half, (shape[0], length), np.int16),
        (shape[0], length // format.group),
    )
    both = rng.uniform(0.5, 2, groups) * unit / half, rng.integers(-half, half, groups)
    factors = np.stack(both[: 1 + format.has_zeros], 2).astype(DTYPES[format.dtype])
    return Pool(format.values(codes, factors, np)[:, : shape[1]], which, (format.words_of(codes), factors))


def _activations(
    problem: Problem, shape: tuple[int, int], which: Array, rng: np.random.Generator, exact: bool
) -> Pool:
    floats = np.sign(rng.standard_normal(shape)) if exact else rng.standard_normal(shape)
    if exact and problem.needs_wide_sums:
        floats[0] = -1
    given = (floats * rng.uniform(0.25, 4, (shape[0], 1))).astype(DTYPES[problem.activations])
    scales = np.abs(given.astype(np.float64)).max(1, keepdims=True) / _LARGEST[problem.a.dtype]
    steps = given.astype(np.float64) / scales
    below, above = (steps * (1 + share) for share in (-1e-5, 1e-5))
    below, above = (
        (np.rint(each) if problem.integer else each).astype(problem.a.numpy) for each in (below, above)
    )
    # A number so near a tie could be rounded either way.
    is_tied = below != above
    given[is_tied] = below[is_tied] = 0
    return Pool(below, which, (given, scales))


def stored_weights(pool: Pool, which: Array, format: WeightFormat) -> Array:
    """One matrix after another, each with the columns that a row of `which` names."""
    columns = np.pad(which, ((0, 0), (0, -which.shape[1] % BLOCK_COLUMNS))).ravel()
    words, factors = pool.given
    packed: Array = format.pack(words[columns], factors[columns], np)
    return packed


def stored_matrices(vectors: Array, which: Array, operand: Operand) -> Array:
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
