"""Random valid graphs on random awkward matrices, against SciPy.

PYTHONPATH=tests python -m fuzz.sparse FIRST_SEED END_SEED DEVICE...
"""

import random
import sys
from contextlib import suppress

import numpy as np
import scipy.sparse as sp
from helpers.support import assert_product, vector, with_lengths

import tilewright as tw
from tilewright.runtime.registry import open_device
from tilewright.sparse import program
from tilewright.sparse.graph import operators as g
from tilewright.sparse.graph.design import Design, Fork, Leaf, Then
from tilewright.sparse.graph.syntax import parse
from tilewright.sparse.intake import as_matrix
from tilewright.sparse.packing.plan import ONE_VECTOR, Planner
from tilewright.sparse.vectors import vectors_for
from tilewright.tuning.task import Pruned

LENGTHS = [0, 0, 1, 2, 3, 5, 31, 32, 33, 64, 65, 129, 513, 1100]


def awkward_matrix(rng, dtype):
    """Uneven rows, diagonals with holes, or blocks with holes; with few or many distinct values."""
    seed, rows = rng.randrange(1000), rng.choice([1, 7, 150, 700, 4001])
    draws = np.random.default_rng(seed)
    match rng.choice(["uneven", "uneven", "even", "diagonals", "blocks"]):
        case "uneven":
            lengths = rng.choices(LENGTHS[: rng.randint(1, len(LENGTHS) if rows < 1000 else 8)], k=rows)
            lengths[rng.randrange(rows)] = rng.choice(LENGTHS)
            columns = rng.choice([1100, 1103, 65_535, 65_537, 200_000])
            matrix = with_lengths(lengths, columns, seed, spread=rng.choice([None, 300, 2000]))
        case "even":
            matrix = with_lengths([rng.choice([1, 4, 9])] * rows, rng.choice([9, 500, 70_000]), seed)
        case "diagonals":
            offsets = rng.sample([-40, -3, -1, 0, 1, 2, 50, 66_000], rng.randint(1, 6))
            shape = max(rows, 41), rng.choice([rows + 51, 75_000])
            offsets = [offset for offset in offsets if offset < shape[1]] or [0]
            matrix = sp.diags_array([1.0] * len(offsets), offsets=offsets, shape=shape, format="csr")
        case "blocks":
            outline = with_lengths(rng.choices(LENGTHS[:7], k=rows // 3 + 1), rng.choice([40, 30_000]), seed)
            matrix = sp.csr_array(sp.kron(outline, np.ones((rng.randint(1, 3), rng.randint(1, 3)))))
    if rng.random() < 0.3:
        full = rng.sample(range(matrix.shape[1]), min(3, matrix.shape[1]))
        border = (
            np.repeat(np.arange(matrix.shape[0]), len(full)),
            np.resize(full, len(full) * matrix.shape[0]),
        )
        matrix = matrix + sp.csr_array((np.full(len(border[0]), 9.0), border), shape=matrix.shape)
    if rng.random() < 0.3:
        matrix.data[draws.random(matrix.nnz) < 0.1] = 0
        matrix.eliminate_zeros()
    values = vector(matrix.nnz, dtype, seed)
    if dtype == np.float64 and seed % 3 == 0:
        values = values.astype(np.float32).astype(dtype)
    few = np.array(rng.choice([[-1.5], [0.0, -0.0, 2.0], list(range(255))]), dtype)
    matrix.data = draws.choice(few, matrix.nnz) if rng.random() < 0.4 else values
    return matrix


def random_leaf(rng, values):
    def maybe(operator, chance):
        return operator if rng.random() < chance else None

    block = rng.choice(
        [
            g.Block(rows=rng.choice([1, 5, 64, 300])),
            g.Block(nonzeros=rng.choice([40, 512, 5000])),
            g.Block(count=rng.choice([1, 3, 50])),
            g.Block(chunk=rng.choice([50, 256, 1024])),
        ]
    )
    shared = {"interleave": g.Interleave(rng.choice([1, 2, 4, 8])), "values": g.Values(rng.choice(values))}
    if rng.random() < 0.08:
        return Leaf(g.ByColumn(rng.choice([8, 100, 1000]), rng.random() < 0.3), block, **shared)
    unit = rng.choice(
        [
            g.Thread(rows=1),
            g.Thread(chunk=rng.choice([1, 3, 8])),
            g.Thread(nonzeros=rng.choice([1, 4, 8, 16])),
            g.Warp(rows=rng.choice([1, 2, 8, 32, 128])),
            g.Warp(nonzeros=rng.choice([32, 100, 1024])),
            g.Warp(chunk=rng.choice([20, 64, 256])),
        ]
    )
    sums = ["warp"] * isinstance(unit, g.Warp) + ["segmented"] * (
        isinstance(unit, g.Thread) and unit.nonzeros > 0
    )
    sums += rng.choice([[], [], ["shared"], ["pass"], ["atomic"], ["shared", "pass"], ["shared", "atomic"]])
    return Leaf(
        unit,
        maybe(block, 0.6),
        maybe(g.Stage(), 0.3),
        maybe(g.Pad(rng.choice([2, 3, "longest"])), 0.2),
        indices=g.Indices(rng.choice([16, 16, 32, "hot", "deltas", "diagonals"])),
        sums=tuple(sums),
        **shared,
    )


def valid(make):
    while True:
        with suppress(tw.InputError):
            return make()


def random_graph(rng, values, depth=0):
    def below():
        return random_graph(rng, values, depth + 1)

    choice = rng.random() if depth < 3 else 1
    if choice < 0.2 and not depth:
        return Then(g.Blocks(rng.randint(1, 4), rng.randint(1, 3)), below())
    if choice < 0.3:
        return Then(g.Sort(rng.choice([0, 5, 64]), rng.choice([0, 0, 3])), below())
    if choice < 0.42:
        size = {"count": rng.choice([1, 2, 9])} if rng.random() < 0.5 else {"width": rng.choice([300, 3000])}
        return Then(g.Panels(**size, atomic=rng.random() < 0.3), below())
    if choice < 0.54:
        return Fork(g.Bands(rng.choice([0, 2, 32, 200])), below(), below())
    if choice < 0.66:
        split = rng.choice([g.Split(width=2), g.Split(diagonals=50), g.Split(hot=rng.choice([3, 500]))])
        return Fork(split, below(), below())
    return valid(lambda: random_leaf(rng, values))


def random_execution(rng, info):
    if info.kind == "cpu":
        return g.Cpu(rng.choice([1, 2, 5]), rng.random() < 0.5, rng.random() < 0.5, rng.choice([0, 2048]))
    return g.Gpu(rng.choice([32, 64, 256]), rng.choice([1, 2, 3, 4]), rng.choice([0, 64]), rng.random() < 0.8)


def case(seed, info):
    """A matrix, a count of vectors, and the design and plan of the first random graph that suits them."""
    rng = random.Random(seed)
    dtype = np.dtype(rng.choice("fffdddFD"))
    matrix, count = awkward_matrix(rng, dtype), rng.choice([1] * 20 + [2, 3, 8, 20, 32])
    planner = Planner(as_matrix(matrix), 2, max_padding=50)
    forms = list(filter(planner.can_store, ["plain", "float32", "dictionary", "single"]))
    while True:
        graph = lambda: random_graph(rng, forms)  # noqa: E731
        design = valid(lambda: Design(random_execution(rng, info), graph()))  # noqa: B023
        if count > 1 and ("stage" in design.line or "by_column" in design.line):
            continue
        with suppress(Pruned):
            plan = planner.plan(design, info, vectors_for(count, dtype, info) if count > 1 else ONE_VECTOR)
            return matrix, count, design, program.launches(plan)


def check(matrix, count, launches, device):
    """Plain and scaled products, then an x with infinities and NaNs."""
    prepared, is_complex = device.prepare(launches), matrix.dtype.kind == "c"

    def product(x, y, alpha, beta):
        source, target = device.upload(x), device.upload(y.copy())
        factors = (alpha.real, alpha.imag, beta.real, beta.imag) if is_complex else (alpha, beta)
        prepared(device.stream, source.handle, target.handle, *factors, *(count, 0) * (count > 1))
        result = np.empty_like(y)
        device.read(target, result)
        return result

    x, old = (vector((size, count)[: 1 + (count > 1)], matrix.dtype, size) for size in matrix.shape[::-1])
    alpha, beta = (-2 + 1j, 0.5j) if is_complex else (-2.0, 0.5)
    assert_product(product(x, np.full_like(old, np.nan), 1.0, 0.0), matrix, x)
    assert_product(product(x, old, alpha, beta), matrix, x, alpha, beta, old)
    x[::97], x[1::389] = np.inf, np.nan
    assert_product(product(x, old, 1.0, 0.0), matrix, x)


def run(seed, device):
    matrix, count, design, launches = case(seed, device.info)
    assert parse(str(design), g.Gpu()) == design
    try:
        check(matrix, count, launches, device)
    except BaseException as error:
        error.add_note(f"seed {seed}: {matrix!r} by {count} on {device.info}\n{design}")
        raise


if __name__ == "__main__":
    failures = 0
    for name in sys.argv[3:]:
        for seed in range(int(sys.argv[1]), int(sys.argv[2])):
            try:
                run(seed, open_device(name, 5 if name == "cpu" else None))
            except (AssertionError, tw.Error) as error:
                failures += 1
                print(*error.__notes__, str(error)[:600], sep="\n", flush=True)
    sys.exit(int(failures > 0))
