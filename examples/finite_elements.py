"""Heat conduction in a cube, assembled by scikit-fem and solved for several loads. Set-up is in the times.

    python examples/finite_elements.py --size 60 --solves 20
    python examples/finite_elements.py --size 100 --solves 100 --device cuda

It needs `pip install scikit-fem pyamg`. Tilewright's cache starts empty, so its set-up includes compiling.
"""

import argparse
import os
import tempfile
import time

import numpy as np
import pyamg
import scipy.sparse as sp
import skfem
from skfem.helpers import dot, grad

import tilewright as tw

RTOL = 1e-8
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--device", default="cpu")
parser.add_argument("--size", type=int, default=20, help="nodes along an edge")
parser.add_argument("--solves", type=int, default=5)
parser.add_argument("--budget", type=float, nargs="+", default=[0, 10])
args = parser.parse_args()


@skfem.BilinearForm
def conduction(u, v, at):
    """A ball in the middle conducts a hundred times as well."""
    is_inside = ((at.x - 0.5) ** 2).sum(axis=0) < 0.3**2
    return np.where(is_inside, 100.0, 1.0) * dot(grad(u), grad(v))


def with_scipy():
    M = sp.diags_array(1 / A.diagonal())
    return lambda b: sp.linalg.cg(A, b, rtol=RTOL, M=M)[0], "cg with Jacobi"


def with_pyamg():
    hierarchy = pyamg.smoothed_aggregation_solver(A)
    return lambda b: hierarchy.solve(b, tol=RTOL, accel="cg"), "cg with multigrid"


def with_tilewright(budget):
    solver = tw.linalg.solver(A, args.device, budget=budget, rtol=RTOL, b=loads[0])
    return lambda b: solver(b).x, solver.description


start = time.perf_counter()
basis = skfem.Basis(skfem.MeshTet.init_tensor(*[np.linspace(0, 1, args.size)] * 3), skfem.ElementTetP1())
# The faces are held at zero.
free = basis.complement_dofs(basis.get_dofs())
A = conduction.assemble(basis)[free][:, free]
volumes = skfem.LinearForm(lambda v, _: v).assemble(basis)
centres = np.random.default_rng(0).random((args.solves, 3, 1))
loads = [(volumes * np.exp(-50 * ((basis.doflocs - centre) ** 2).sum(axis=0)))[free] for centre in centres]
print(f"{A.shape[0]:,} unknowns and {A.nnz:,} nonzeros, assembled in {time.perf_counter() - start:.1f} s")

rivals = {"SciPy": with_scipy, "PyAMG": with_pyamg}
rivals |= {f"Tilewright, budget={each:g}": lambda each=each: with_tilewright(each) for each in args.budget}
for name, set_up in rivals.items():
    with tempfile.TemporaryDirectory() as os.environ["TILEWRIGHT_CACHE_DIR"]:
        start = time.perf_counter()
        solve, method = set_up()
        temperatures = [solve(loads[0])]
        first = time.perf_counter()
        temperatures += map(solve, loads[1:])
        end = time.perf_counter()
    worst = max(
        np.linalg.norm(b - A @ x) / np.linalg.norm(b) for x, b in zip(temperatures, loads, strict=True)
    )
    print(
        f"{name}, {method}: {end - start:.2f} s, of which {first - start:.2f} s to the first solution and "
        f"{(end - first) / max(args.solves - 1, 1):.3g} s for each later one; residual {worst:.2e}"
    )
