import numpy as np
import pytest
from helpers.support import absent, need_device, with_lengths

import tilewright as tw
from tilewright.baselines.spmv import compare


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cusparse_runs_in_all_its_ways(dtype):
    op = tw.sparse.tune(with_lengths([5, 7, 6] * 333, 500, dtype=dtype), need_device("cuda"), budget=0)
    peers = compare(op, 0.01).peers
    if not peers:
        absent("cusparse", "cuSPARSE is not installed")
    assert list(peers) == ["cuSPARSE CSR algorithm 1", "cuSPARSE CSR algorithm 2", "cuSPARSE sliced ELL"]


def test_the_error_is_measured_against_float64():
    comparison = compare(tw.sparse.tune(with_lengths([50] * 99, 500), "cpu", budget=0, dtype="float32"), 0.01)
    assert 1e-9 < comparison.error < 1e-6
    assert comparison.best_peer[0].startswith("SciPy")
