"""Ten seeded sparse matrices, each shaped like one family of real problems.

At scale 1 each holds 11 to 35 million nonzeros, more than an H100's L2 cache.
Values are random, so only the structure can be exploited.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.spatial import KDTree

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.runtime.host import require_memory

Rng = np.random.Generator

_SMALLEST, _LARGEST = 0.001, 50
_BYTES_AT_SCALE_1 = 2e9


def _pattern(rows: Array, cols: Array, shape: tuple[int, int]) -> Any:
    return sp.csr_array((np.ones(len(rows), np.float32), (rows, cols)), shape=shape)


def _path(n: int) -> Any:
    return sp.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(n, n))


def _mesh(points: int, dimensions: int, neighbours: int, rng: Rng) -> Any:
    """Nearest-neighbour graph of random points, numbered as a mesher would."""
    xyz = rng.random((points, dimensions))
    near = KDTree(xyz).query(xyz, neighbours + 1, workers=-1)[1]
    graph = _pattern(np.repeat(np.arange(points), neighbours + 1), near.ravel(), (points, points))
    graph = graph + graph.T
    order = reverse_cuthill_mckee(graph, symmetric_mode=True)
    return graph[order][:, order]


def stencil7(scale: float, rng: Rng) -> Any:
    line = _path(round(160 * scale ** (1 / 3)))
    return sp.kronsum(sp.kronsum(line, line), line)


def stencil27(scale: float, rng: Rng) -> Any:
    line = _path(round(100 * scale ** (1 / 3)))
    return sp.kron(sp.kron(line, line, "csr"), line, "csr")


def elasticity(scale: float, rng: Rng) -> Any:
    """Unstructured 3-D mesh with three unknowns a node."""
    return sp.kron(_mesh(int(200_000 * scale), 3, 14, rng), np.ones((3, 3)), "csr")


def road(scale: float, rng: Rng) -> Any:
    return _mesh(int(4_000_000 * scale), 2, 2, rng)


def social(scale: float, rng: Rng) -> Any:
    """R-MAT graph with the Graph500 probabilities."""
    levels = round(20 + np.log2(scale))
    rows, cols = np.zeros((2, 16 << levels), np.int32)
    for _ in range(levels):
        draw = rng.random(len(rows), np.float32)
        rows = 2 * rows + (draw > 0.76)
        cols = 2 * cols + (((draw > 0.57) & (draw <= 0.76)) | (draw > 0.95))
    return _pattern(rows, cols, (1 << levels, 1 << levels))


def circuit(scale: float, rng: Rng) -> Any:
    """Short local rows, and a few supply nets that touch a tenth of all nodes."""
    n = int(2_000_000 * scale)
    rows = np.repeat(np.arange(n), rng.integers(1, 6, n))
    cols = np.clip(rows + rng.normal(0, 300, len(rows)).astype(int), 0, n - 1)
    nets = np.repeat(rng.integers(0, n, 12), n // 10)
    half = _pattern(np.r_[rows, nets], np.r_[cols, rng.integers(0, n, len(nets))], (n, n))
    return half + half.T + sp.eye_array(n)


def linear_program(scale: float, rng: Rng) -> Any:
    """Set-cover constraints: few rows, very long and uneven."""
    m, n = 4000, int(1_100_000 * scale)
    weight = rng.lognormal(0, 1.2, m)
    cols = np.repeat(np.arange(n), 11)
    return _pattern(rng.choice(m, len(cols), p=weight / weight.sum()), cols, (m, n))


def uniform(scale: float, rng: Rng) -> Any:
    n = int(1_000_000 * scale)
    return _pattern(rng.integers(0, n, 16 * n), rng.integers(0, n, 16 * n), (n, n))


def pruned_layer(scale: float, rng: Rng) -> Any:
    """A transformer's weight with nine tenths removed."""
    m, n = int(28672 * scale), 8192
    count = m * n // 10
    return _pattern(rng.integers(0, m, count), rng.integers(0, n, count), (m, n))


def documents(scale: float, rng: Rng) -> Any:
    """Bag of words: log-normal lengths, Zipf vocabulary, some empty rows."""
    m, n = int(400_000 * scale), 200_000
    lengths = rng.lognormal(3.5, 1.0, m).astype(int) * (rng.random(m) > 0.05)
    rows = np.repeat(np.arange(m), lengths)
    return _pattern(rows, (n ** rng.random(len(rows))).astype(int) - 1, (m, n))


FAMILIES: dict[str, Callable[[float, Rng], Any]] = {
    family.__name__: family
    for family in (
        stencil7,
        stencil27,
        elasticity,
        road,
        social,
        circuit,
        linear_program,
        uniform,
        pruned_layer,
        documents,
    )
}


def generate(name: str, scale: float = 1.0, seed: int = 0) -> Any:
    """The named family as float64 CSR with sorted 32-bit indices."""
    if name not in FAMILIES:
        raise InputError(f"the gallery has no matrix {name!r}; it has {', '.join(FAMILIES)}")
    if not _SMALLEST <= scale <= _LARGEST:
        raise InputError(f"a gallery matrix's scale is from {_SMALLEST} to {_LARGEST}, not {scale}")
    require_memory(int(scale * _BYTES_AT_SCALE_1), f"generating {name} at scale {scale}")
    rng = np.random.default_rng(seed)
    shape = sp.csr_array(FAMILIES[name](scale, rng))
    shape.sum_duplicates()
    parts = rng.uniform(-1, 1, shape.nnz), shape.indices.astype(np.int32), shape.indptr.astype(np.int32)
    return sp.csr_array(parts, shape=shape.shape)
