"""Whole solves beside SciPy's, CuPy's and PyAMG's, in float64. It exits with 1 if a figure misses its target.

    python benchmarks/solvers.py --device cpu --threads 2
    python benchmarks/solvers.py --device cuda

real, large   an iteration of cg, on real matrices and on the gallery's. Most are made into Laplacians
unsymmetric   an iteration of bicgstab and of gmres(30)
multigrid     a 100^3 Poisson problem, to 1e-8
updates       new values; and new values with ten iterations of cg, as a time step has them
symmetric     one product, beside that of the same matrix with one value changed, which no triangle can hold
floats        one product with values that are exact in float32, beside that with values that are not
renumbered    on a GPU, an iteration of cg on shuffled systems, with and without renumbering

The time of an iteration is the difference between a longer solve's and a shorter one's, by the wall clock, so
it leaves out what every call costs once. Unset OPENBLAS_CORETYPE and OPENBLAS_L2_SIZE for the CPU.
"""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg
import solver_peers
from figures import AtLeast, held, parser_for, run
from spmv import MATRICES, load_cases

import tilewright as tw
from tilewright.baselines.timing import time_apart
from tilewright.linalg.chosen import Solver
from tilewright.runtime import host
from tilewright.runtime.cpu import host_clock

DEFINITE = ["bcsstk16", "s3rmt3m3"]
REAL_GRAPHS = ["wave", "mdual", "ct2010", "email-Enron"]
LARGE = ["stencil7", "stencil27", "elasticity", "road"]
UNSYMMETRIC = ["bayer10", "cage11", "ex40", "wang4"]


class Side:
    """The peer's library on the device."""

    def __init__(self, args):
        self.args, self.on_gpu = args, args.device != "cpu"
        self.array, self.matrix, self.linalg, self.wait = np.asarray, sp.csr_array, scipy.sparse.linalg, tuple
        if self.on_gpu:
            import cupy
            import cupyx.scipy.sparse.linalg

            self.array, self.wait = cupy.asarray, cupy.cuda.runtime.deviceSynchronize
            self.matrix, self.linalg = cupyx.scipy.sparse.csr_matrix, cupyx.scipy.sparse.linalg

    def tuned(self, matrix):
        args = self.args
        return tw.sparse.tune(matrix, args.device, budget=args.budget, threads=args.threads, dtype="float64")

    def vector(self, size):
        return self.array(np.random.default_rng(1).standard_normal(size))

    def times(self, *sides):
        """The seconds of each function of each side."""

        def timed(work):
            return partial(host_clock, lambda: (work(), self.wait()))

        return time_apart([[timed(work) for work in side] for side in sides], self.args.seconds)

    def iterations(self, solves, count):
        """The seconds of an iteration, for functions that take how many to run."""
        times = self.times(*([partial(solve, each) for each in (count, 2 * count)] for solve in solves))
        return [(longer - shorter) / count for shorter, longer in zip(times[::2], times[1::2], strict=True)]


def laplacian(matrix):
    """Of the matrix's graph with random weights, shifted by 1e-6."""
    upper = sp.triu(abs(matrix) + abs(matrix.T), 1, format="csr").astype(np.float64)
    upper.data = np.random.default_rng(0).uniform(0.5, 1.5, upper.nnz)
    weights = upper + upper.T
    return sp.csr_array(sp.diags_array(weights.sum(axis=1) + 1e-6) - weights)


@cache
def system(name, folder):
    [(_, _, matrix)] = load_cases([name], folder)
    matrix = sp.csr_array(matrix)
    return matrix.astype(np.float64) if name in DEFINITE + UNSYMMETRIC else laplacian(matrix)


def systems(names, args):
    """Each name with a copy of its matrix. All are ready before any is timed."""
    with ThreadPoolExecutor(max(1, host.cores() // 2)) as pool:
        made = list(pool.map(partial(system, folder=args.matrices), names))
    return ((name, matrix.copy()) for name, matrix in zip(names, made, strict=True))


def exactly(solve, matrix, b, count, per=1, **options):
    """So many iterations, where `maxiter` counts `per` of them."""
    _, info = solve(matrix, b, rtol=0, maxiter=count // per, **options)
    if info not in (count, count // per):
        raise SystemExit(f"{solve.__module__}.{solve.__name__} ended with {info}, before {count} iterations")


def conjugate_gradients(args, names, count, over_cupy, over_graph):
    side, rows = Side(args), []
    for name, matrix in systems(names, args):
        op, b = side.tuned(matrix), side.vector(matrix.shape[0])
        solves = [
            partial(exactly, tw.linalg.cg, op, b),
            partial(exactly, side.linalg.cg, side.matrix(matrix), b),
        ]
        solves += [solver_peers.graph_cg(op, b, count)] if side.on_gpu else []
        ours, *peers = side.iterations(solves, count)
        rows.append([peer / ours for peer in peers])
        print(f"{name}: {ours * 1e6:.1f} us;", *(f"{each:.2f}x" for each in rows[-1]), flush=True)
    over_library, *over_others = zip(*rows, strict=True)
    if not side.on_gpu:
        yield from held("cg over SciPy's", over_library, 3.5, 2)
        return
    yield from held("cg over CuPy's", over_library, over_cupy)
    yield from held("cg over cuSPARSE and torch.compile in a graph", over_others[0], *over_graph)


def real(args):
    return conjugate_gradients(args, DEFINITE + REAL_GRAPHS, 64, 25, (2, 1.4))


def large(args):
    return conjugate_gradients(args, LARGE, 32 if args.device != "cpu" else 8, 3, (1.5, 1.25))


def unsymmetric(args):
    """The matrices are scaled and shifted, so that neither side converges or breaks down meanwhile."""
    side, ratios = Side(args), {"bicgstab": [], "gmres(30)": []}
    bicgstab = solver_peers.cupy_bicgstab if side.on_gpu else side.linalg.bicgstab
    for name, given in systems(UNSYMMETRIC, args):
        weights = abs(given - sp.diags_array(given.diagonal()))
        weights.data = np.random.default_rng(0).uniform(0.5, 1.5, weights.nnz)
        spread = np.geomspace(1, 1e4, given.shape[0])
        matrix = sp.csr_array(sp.diags_array(spread) @ (sp.diags_array(weights.sum(axis=1) + 1e-2) - weights))
        op, theirs, b = side.tuned(matrix), side.matrix(matrix), side.vector(matrix.shape[0])
        solves = {
            "bicgstab": [partial(exactly, tw.linalg.bicgstab, op, b), partial(exactly, bicgstab, theirs, b)],
            "gmres(30)": [
                partial(exactly, tw.linalg.gmres, op, b, per=30, restart=30),
                # CuPy's maxiter counts iterations.
                partial(exactly, side.linalg.gmres, theirs, b, per=1 if side.on_gpu else 30, restart=30),
            ],
        }
        for method, pair in solves.items():
            ours, peer = side.iterations(pair, 30)
            ratios[method].append(peer / ours)
            print(f"{name}, {method}: {ours * 1e6:.1f} us; {peer / ours:.2f}x", flush=True)
    for method, each in ratios.items():
        yield f"{method}, geometric mean", geometric_mean(each), AtLeast(10) if side.on_gpu else None, "x"


def multigrid(args):
    import pyamg

    side, matrix = Side(args), pyamg.gallery.poisson((100, 100, 100), format="csr")
    on_host = np.random.default_rng(1).random(matrix.shape[0])
    start = time.perf_counter()
    hierarchy, b = pyamg.smoothed_aggregation_solver(matrix), side.array(on_host)
    yield "PyAMG's set-up", time.perf_counter() - start, None, "s"
    for title in "compiling and making operators", "making operators, with kernels compiled":
        start = time.perf_counter()
        op = tw.sparse.tune(matrix, args.device, budget=0, threads=args.threads)
        solve = partial(tw.linalg.cg, op, b, rtol=1e-8, M=tw.linalg.amg(hierarchy))
        solve(maxiter=0)
        yield title, time.perf_counter() - start, 0.7 if side.on_gpu and "with" in title else None, "s"
    yield "a solve of no iterations", 1e3 * side.times([partial(solve, maxiter=0)])[0], None, "ms"
    mixed = partial(solve, M=tw.linalg.amg(hierarchy, mixed_precision=True))
    peers = [] if side.on_gpu else [[partial(hierarchy.solve, on_host, tol=1e-8, accel="cg")]]
    for kind, each in ("a solve", solve), ("a solve in mixed precision", mixed):
        steps = []
        x, info = each(callback=steps.append)
        x = x.get() if side.on_gpu else x
        if info or np.linalg.norm(on_host - matrix @ x) > 1e-8 * np.linalg.norm(on_host):
            raise SystemExit("the solution is wrong")
        title, (ours, *peer) = f"{kind}, {len(steps)} iterations", side.times([each], *peers)
        yield title, 1e3 * ours, 3.5 if side.on_gpu else None, "ms"
        if peer:
            yield f"{kind}, over PyAMG's", peer[0] / ours, AtLeast(4), "x"


def updates(args):
    side, costs, gains = Side(args), [], []
    for name, matrix in systems(DEFINITE + REAL_GRAPHS + LARGE[:1], args):
        op, theirs, b = side.tuned(matrix), side.matrix(matrix), side.vector(matrix.shape[0])
        values, y = side.array(1.5 * matrix.data), 0 * b
        # The first may give up a design that depends on the values, and the second finds the route.
        for _ in range(2):
            op.update_values(values)
        update, product = side.times([partial(op.update_values, values), partial(op, b, out=y)])

        def our_step(op=op, values=values, b=b):
            op.update_values(values)
            exactly(tw.linalg.cg, op, b, 10)

        def their_step(theirs=theirs, values=values, b=b):
            theirs.data[:] = values
            exactly(side.linalg.cg, theirs, b, 10)

        ours, peer = side.times([our_step], [their_step])
        costs.append(update / product)
        gains.append(peer / ours)
        print(f"{name}: {update * 1e6:.1f} us, {costs[-1]:.1f} products; a step {gains[-1]:.2f}x", flush=True)
    yield "update_values, geometric mean", geometric_mean(costs), 5, "products"
    yield "update_values, worst", max(costs), 5, "products"
    yield from held("new values and ten iterations", gains, 2)


def product_gain(side, name, matrix, other):
    """How many times faster the product with `matrix` is than that with `other`."""
    op, other_op, x = side.tuned(matrix), side.tuned(other), side.vector(matrix.shape[0])
    ours, before = side.times([partial(each, x, out=0 * x) for each in (op, other_op)])
    print(f"{name}: {ours * 1e6:.1f} us, {before / ours:.2f}x, {op.design.line}", flush=True)
    return before / ours


def symmetric(args):
    side, gains = Side(args), []
    for name, matrix in systems(LARGE, args):
        changed = matrix.copy()
        changed.data[np.flatnonzero(matrix.data < 0)[0]] *= 2
        gains.append(product_gain(side, name, matrix, changed))
    yield from held("a symmetric product", gains, 1.2)


def floats(args):
    side, gains = Side(args), []
    for _, name, matrix in load_cases(LARGE, args.matrices):
        gains.append(product_gain(side, name, matrix.astype(np.float32).astype(np.float64), matrix))
    yield from held("a product with floats", gains, None)


def renumbered(args):
    side, gains = Side(args), []
    if not side.on_gpu:
        return
    for name, matrix in systems(["stencil7", "road"], args):
        order = np.random.default_rng(0).permutation(matrix.shape[0])
        op, b = side.tuned(matrix[order][:, order]), side.vector(matrix.shape[0])
        solvers, start = (
            [Solver(op, "cg", None, 0, 0, loop) for loop in ("renumbered", "launches")],
            time.perf_counter(),
        )
        solvers[0](b, maxiter=0)
        set_up = time.perf_counter() - start
        ours, before = side.iterations(
            [lambda count, each=each, b=b: each(b, maxiter=count) for each in solvers], 32
        )
        gains.append(before / ours)
        print(f"{name}: {ours * 1e6:.1f} us, {gains[-1]:.2f}x, after {set_up:.1f} s", flush=True)
    yield from held("cg with the unknowns renumbered", gains, None)


if __name__ == "__main__":
    parts = [real, large, unsymmetric, multigrid, updates, symmetric, floats, renumbered]
    parser = parser_for(__doc__, parts)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--budget", type=float, default=0, help="for each matrix")
    parser.add_argument("--seconds", type=float, default=3, help="of turns with the peer")
    parser.add_argument("--matrices", type=Path, default=MATRICES)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_CACHE_DIR"] = folder
        run(parser, parts)
