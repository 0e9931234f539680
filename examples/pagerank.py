"""PageRank of a generated web graph by power iteration, timed end to end, tuning included.

    python examples/pagerank.py --size 500000 --solves 10
    python examples/pagerank.py --size 2000000 --solves 100 --device cuda

Dividing the ranks by each page's links, and not the matrix, leaves it all ones, so the operator stores
no values. With `cuda` it needs CuPy.
"""

import numpy as np
import scipy.sparse as sp
from racing import options, race

DAMPING = 0.85


def follow(links, share, rank):
    spread = DAMPING * (links @ (rank * share))
    # The rest, with what pages with no links held, goes to all alike.
    return spread + (1 - spread.sum()) / len(rank)


def pagerank(links, share, tolerance=1e-10):
    rank = 0 * share + 1 / len(share)
    while True:
        rank, before = follow(links, share, rank), rank
        if float(abs(rank - before).sum()) < tolerance:
            return rank


args = options(__doc__, size=20_000)
rng = np.random.default_rng(0)
sources = np.repeat(np.arange(args.size), rng.geometric(1 / 16, args.size) - 1)
# Half the pages link to their neighbours, and half to popular pages.
near = (sources + rng.integers(-50, 50, len(sources))) % args.size
popular = rng.permutation(args.size)[(args.size * rng.random(len(sources)) ** 3).astype(int)]
targets = np.where(rng.random(args.size)[sources] < 0.5, near, popular)
links = sp.csr_array((np.ones(len(sources)), (targets, sources)), shape=(args.size, args.size))
links.data[:] = 1
share = 1 / np.maximum(links.sum(axis=0), 1)
race(args, links, share, pagerank, lambda rank: abs(follow(links, share, rank) - rank).sum())
