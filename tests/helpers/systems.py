"""Linear systems for the solvers' tests."""

import sys

import numpy as np
import scipy.sparse as sp

import tilewright as tw
from tilewright.runtime.registry import open_device


def poisson(side, dimensions=2):
    line = matrix = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    for _ in range(dimensions - 1):
        matrix = sp.kronsum(matrix, line)
    return sp.csr_array(matrix)


def definite(side=24, dtype=np.float64):
    """Scaled on both sides, so that Jacobi helps; and if complex, Hermitian and not symmetric."""
    rng = np.random.default_rng(0)
    scale = rng.uniform(1, 2, side**2)
    if np.dtype(dtype).kind == "c":
        scale = scale * np.exp(1j * rng.uniform(0, 6, side**2))
    matrix = poisson(side) + 0.1 * sp.eye_array(side**2)
    return sp.csr_array(sp.diags_array(scale.conj()) @ matrix @ sp.diags_array(scale)).astype(dtype)


def convected(side=24, dtype=np.float64):
    drift = sp.diags_array([0.8, -0.8], offsets=[0, -1], shape=(side**2, side**2))
    matrix = definite(side, dtype) + drift * (1 + 0.5j if np.dtype(dtype).kind == "c" else 1)
    return sp.csr_array(matrix).astype(dtype)


def for_method(method, side=24, dtype=np.float64):
    return (definite if method == "cg" else convected)(side, dtype)


def operator(matrix, device="cpu"):
    return tw.sparse.tune(sp.csr_array(matrix), device, budget=0)


def relative_residual(matrix, x, b):
    wide = np.result_type(matrix.dtype, x.dtype, np.float64)
    return np.linalg.norm(b - matrix.astype(wide) @ x.astype(wide)) / np.linalg.norm(b.astype(wide))


def solve_some(device):
    """A little of every kernel, for tools that watch them run."""
    for method, kind in ("cg", "chebyshev"), ("bicgstab", "block_jacobi"), ("gmres", "jacobi"):
        op = operator(matrix := for_method(method, 9, np.complex128), device)
        op.update_values(2 * matrix.data)
        print(getattr(tw.linalg, method)(op, np.ones(81), rtol=1e-2, M=getattr(tw.linalg, kind)(op))[1])
    print(tw.linalg.bicgstab(op, np.ones(81), rtol=1e-2, M=tw.linalg.jacobi(op))[1])


if __name__ == "__main__":
    # compute-sanitizer fails on a process's later WHILE graphs, also in a program of a few driver calls
    # that is right without it. So under it the same kernels are queued in rounds.
    type(open_device(sys.argv[1])).as_loop = lambda *arguments: None
    solve_some(sys.argv[1])
