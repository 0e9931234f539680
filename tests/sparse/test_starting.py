"""Tiny matrices share one kernel, so that a new one compiles nothing."""

import numpy as np
import scipy.sparse as sp

import tilewright as tw
from tilewright.tuning.verify import Verifier


def test_tiny_matrices_share_a_kernel_and_each_is_verified_on_its_own_values(device, monkeypatch):
    verified, run = [], Verifier.run
    monkeypatch.setattr(Verifier, "run", lambda *arguments: verified.append(1) or run(*arguments))
    rng = np.random.default_rng(0)
    matrices = [sp.random_array((50, 50), density=density, rng=rng) for density in (0.01, 0.1, 0.5, 1)]
    matrices += [sp.eye_array(50), sp.random_array((128, 128), density=1, rng=rng), sp.eye_array(3, 100)]
    sources = set()
    for matrix in matrices:
        op, x = tw.sparse.tune(matrix, device, budget=0), rng.random(matrix.shape[1])
        np.testing.assert_allclose(op @ x, matrix @ x, rtol=1e-12)
        sources.add(op.source)
    assert (len(sources), len(verified)) == (1, len(matrices))
