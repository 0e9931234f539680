"""Runs one program on SciPy's, CuPy's and Tilewright's product, and times each end to end."""

import argparse
import os
import tempfile
import time

import numpy as np

import tilewright as tw


def options(description, size):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--size", type=int, default=size)
    parser.add_argument("--solves", type=int, default=1, help="how often to solve with the one matrix")
    parser.add_argument("--budget", type=float, nargs="+", default=[0, 2])
    return parser.parse_args()


def race(args, matrix, vector, solve, residual):
    """Each rival starts from the SciPy matrix, and Tilewright from an empty cache."""
    to_device = to_host = np.asarray
    rivals = {"SciPy": lambda: matrix}
    if args.device == "cuda":
        import cupy
        import cupyx.scipy.sparse

        to_device, to_host = cupy.asarray, cupy.asnumpy
        rivals = {"CuPy": lambda: cupyx.scipy.sparse.csr_matrix(matrix)}
        # CuPy compiles the solver's own vector kernels at first use, which is no rival's cost.
        solve(rivals["CuPy"](), to_device(vector))
    for budget in args.budget:
        rivals[f"Tilewright, budget={budget:g}"] = lambda b=budget: tw.sparse.tune(
            matrix, args.device, budget=b
        )

    print(f"{matrix.shape[0]:,} rows, {matrix.nnz:,} nonzeros, {args.solves} solves on {args.device}")
    for name, make in rivals.items():
        with tempfile.TemporaryDirectory() as os.environ["TILEWRIGHT_CACHE_DIR"]:
            start = time.perf_counter()
            A = make()
            ready = time.perf_counter()
            for _ in range(args.solves):
                result = to_host(solve(A, to_device(vector)))
            end = time.perf_counter()
        print(
            f"{name:22} {end - start:7.2f} s = {ready - start:5.2f} s to set up "
            f"+ {(end - ready) / args.solves:.3g} s a solve; residual {residual(result):.1e}"
        )
