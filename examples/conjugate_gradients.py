"""Solves a Poisson problem with SciPy's conjugate gradients, on a tuned operator."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import cg

import tilewright as tw

line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(40, 40))
A = sp.kronsum(sp.kronsum(line, line), line)
b = np.ones(A.shape[0])

op = tw.sparse.tune(A, device="cpu", budget=3)
print(op, op.design, sep="\n")

x, _ = cg(op, b, rtol=1e-8)
residual = np.linalg.norm(A @ x - b) / np.linalg.norm(b)
print(f"relative residual {residual:.1e}")
