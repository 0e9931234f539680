"""Graph attention's kernels on awkward graphs, beside NumPy: `python -m fuzz.edge_softmax cuda 0 50`."""

import sys

import numpy as np
import scipy.sparse as sp

from tilewright.core.dtypes import DTYPES
from tilewright.nn.softmax_operator import MAX_DEGREE, Adjacency, SoftmaxOperator
from tilewright.runtime.registry import open_device
from tilewright.sparse.spmm.problem import Pattern


def awkward_graph(rng):
    """With a loop at each node, and often hubs on both sides of the least degree that makes one."""
    nodes = int(rng.choice([1, 33, 300]))
    is_edge = rng.random((nodes, nodes)) < rng.choice([0.0, 0.05])
    for degree in MAX_DEGREE - 1, MAX_DEGREE, MAX_DEGREE + 1, nodes:
        is_edge[rng.integers(nodes), :degree] = is_edge[:degree, rng.integers(nodes)] = True
    return sp.csr_array(is_edge | np.eye(nodes, dtype=bool))


def run(seed, device):
    rng = np.random.default_rng(seed)
    graph, dtype, heads = awkward_graph(rng), DTYPES[["float32", "float64"][seed % 2]], [8, 6, 1, 3][seed % 4]
    adjacency = Adjacency.of(Pattern(*graph.shape, graph.indptr, graph.indices))
    nodes, slope = graph.shape[0], rng.uniform(-1, 1)
    rows, columns = graph.tocoo().coords
    counts = rng.integers(1, 4, graph.nnz).astype(np.float32) if seed % 3 else None
    # Far from zero, so that a maximum that is wrong overflows.
    ends = (rng.normal(size=(nodes, 2, heads)) + 200 * rng.integers(-1, 2)).astype(dtype.numpy)
    gradient = rng.normal(size=(heads, graph.nnz)).astype(dtype.numpy)

    def by_rows(function, each):
        return function.reduceat(each, graph.indptr[:-1], axis=1)[:, rows]

    added = (ends[rows, 0].astype(float) + ends[columns, 1]).T
    scores = np.where(added > 0, added, slope * added)
    powers = np.exp(scores - by_rows(np.maximum, scores)) * (1 if counts is None else counts)
    expected = powers / by_rows(np.add, powers)
    of_scores = expected * (gradient - by_rows(np.add, expected * gradient)) * np.where(added > 0, 1, slope)
    of_ends = np.zeros(ends.shape)
    np.add.at(of_ends, (rows, 0), of_scores.T)
    np.add.at(of_ends, (columns, 1), of_scores.T)

    # Scores of up to 400 carry that many times the rounding error into their powers.
    tolerance = 4000 * np.finfo(dtype.numpy).eps
    weights, *results = (
        np.full(shape, np.nan, dtype.numpy) for shape in (gradient.shape, gradient.T.shape, ends.shape)
    )
    SoftmaxOperator(device, dtype, False, counts is not None)(*adjacency, ends, slope, counts, weights)
    np.testing.assert_allclose(weights, expected, rtol=tolerance)
    SoftmaxOperator(device, dtype, True)(*adjacency, ends, slope, weights, gradient, *results)
    np.testing.assert_allclose(results[1], of_ends, rtol=tolerance, atol=tolerance)


if __name__ == "__main__":
    device = open_device(sys.argv[1])
    for seed in range(*map(int, sys.argv[2:] or (0, 6))):
        run(seed, device)
