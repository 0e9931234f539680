"""Random configurations of the block kernels on awkward patterns: `python -m fuzz.spmm cuda 0 500`."""

import sys

import numpy as np
import scipy.sparse as sp

from tilewright.runtime.registry import open_device
from tilewright.sparse.spmm.problem import BLOCK_DTYPES, Pattern, Problem, Variant
from tilewright.sparse.spmm.program import Builder, planner_of
from tilewright.sparse.spmm.space import priors_of, space_of
from tilewright.tuning.verify import Output, Verifier

WIDTHS = [1, 2, 3, 7, 8, 16, 24, 33, 47, 64, 100, 128, 260]


def awkward_pattern(rng):
    """With empty rows, rows of very different lengths, and often one giant."""
    rows = int(rng.choice([1, 5, 70, 300]))
    columns = int(rng.choice([rows, rows, 1, 200, 5000]))
    lengths = np.minimum(rng.pareto(1, rows) * rng.choice([1, 5, 40]), columns).astype(int)
    if rng.random() < 0.6:
        lengths[rng.integers(rows)] = columns
    lengths[0] = max(lengths[0], 1)
    indices = np.concatenate([np.sort(rng.permutation(columns)[:each]) for each in lengths])
    return Pattern(rows, columns, np.append(0, lengths.cumsum()).astype(np.int32), indices.astype(np.int32))


def case(seed, info):
    rng = np.random.default_rng(seed)
    pattern = awkward_pattern(rng)
    operation = "sddmm" if seed % 3 == 2 else "product"
    problem = Problem(operation, BLOCK_DTYPES[seed % 4], int(rng.choice(WIDTHS)))
    flags = rng.random(3) < 0.5
    alignment = max(int(rng.choice([16, 16, 4])), problem.dtype.itemsize)
    value_dtype, batch = problem.real if flags[0] else problem.dtype, int(rng.choice([1, 3]))
    variant = Variant(value_dtype, batch, flags[1], alignment, flags[2], seed % 5 < 2)
    space = space_of(pattern, problem, info)
    config = priors_of(pattern, problem, info, space)[0]
    for name, values in [*space.parameters.items()] * 2:
        if (changed := config | {name: values[rng.integers(len(values))]}) in space:
            config = changed
    return pattern, Builder(problem, variant, info, config), rng


def run(seed, device):
    """Small whole numbers make every sum exact, so the only error allowed is the rounding of the result."""
    pattern, builder, rng = case(seed, device.info)
    problem, variant = builder.problem, builder.variant
    left, right = (
        rng.integers(-2, 3, (variant.batch, size, problem.k)) for size in (pattern.rows, pattern.columns)
    )

    def laid_out(blocks):
        return np.ascontiguousarray(blocks.swapaxes(0, 1)) if variant.is_interleaved else blocks

    arrays = [laid_out(each).astype(problem.dtype.numpy) for each in (left, right)]
    sources = rng.permutation(pattern.nnz).astype(np.int32)

    def output(exact, dtype, initial=np.nan):
        return Output(dtype.numpy, initial, exact.astype(dtype.numpy).astype(float), np.zeros(exact.shape))

    if problem.operation == "sddmm":
        exact = (left @ right.mT)[:, np.arange(pattern.rows).repeat(pattern.lengths), pattern.indices]
        checks = [(*arrays, output(exact, variant.value_dtype))]
    else:
        values = rng.integers(-2, 3, (variant.batch if variant.has_own_values else 1, pattern.nnz))
        shape, own = (pattern.rows, pattern.columns), values[:, sources] if variant.is_indirect else values
        exact = (
            np.array([sp.csr_array((each, pattern.indices, pattern.indptr), shape).toarray() for each in own])
            @ right
        )
        inputs = values.astype(variant.value_dtype.numpy), arrays[1]
        checks = [
            (*inputs, output(laid_out(exact), problem.dtype), 1.0, 0.0),
            (*inputs, output(laid_out(2 * exact - 3 * left), problem.dtype, arrays[0]), 2.0, -3.0),
        ]
    plan = planner_of(problem, device.info, builder.config).plan(pattern)
    Verifier(device, checks).run(device.prepare(builder.launches(pattern, plan, sources)), checks)


if __name__ == "__main__":
    device = open_device(sys.argv[1])
    for seed in range(*map(int, sys.argv[2:] or (0, 12))):
        run(seed, device)
