"""A few products that stand for all those of a call, so that a model need not visit every group."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from tilewright.gemm.engines.case import Tile
from tilewright.gemm.problem import Problem, Scheduler

MAX_SAMPLES = 5
# Typical sizes of a mixture-of-experts router's groups, as multiples of their mean.
_SPREAD = 0.45, 0.85, 1.1, 1.6


class Sample(NamedTuple):
    copies: float
    sizes: Tile


def samples_of(problem: Problem) -> tuple[Sample, ...]:
    """Representative products, from the smallest to the largest, each with how many it stands for."""
    m, n, k = problem.m, problem.n, problem.k
    if problem.scheduler == Scheduler.LISTED:
        return _of_list(problem)
    if problem.groups == problem.batch:
        return (Sample(problem.batch, Tile(m, n, k)),)
    busy = max(1, -problem.groups * math.expm1(-m / problem.groups))
    rows = Counter(min(m, max(1, round(share * m / busy))) for share in _SPREAD)
    return tuple(Sample(count * busy / len(_SPREAD), Tile(each, n, k)) for each, count in rows.items())


def _of_list(problem: Problem) -> tuple[Sample, ...]:
    """Each sample stands for an equal share of the list's work."""
    sizes = np.array(problem.products, np.int64).clip(1)
    work = (sizes + 16.0).prod(1)
    order, share = work.argsort(), work.sum() / MAX_SAMPLES
    middles = np.searchsorted(work[order].cumsum(), (np.arange(MAX_SAMPLES) + 0.5) * share)
    copies: dict[Tile, float] = {}
    for i in order[middles]:
        tile = Tile(*sizes[i].tolist())
        copies[tile] = copies.get(tile, 0) + float(share / work[i])
    return tuple(Sample(count, tile) for tile, count in copies.items())
