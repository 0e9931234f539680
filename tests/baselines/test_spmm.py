import numpy as np
import pytest
import scipy.sparse as sp
from helpers.support import absent, need_device, with_lengths

import tilewright as tw
from tilewright.baselines.spmm import compare_block
from tilewright.baselines.spmv import SCIPY, compare
from tilewright.runtime.registry import open_device
from tilewright.sparse.problem import Matrix


class StandIn:
    """An operator whose product is SciPy's, which `spoil` may change."""

    def __init__(self, rows, dtype, spoil=lambda y: None):
        rng = np.random.default_rng(0)
        self._csr = csr = sp.random_array((rows, 700), density=0.004, format="csr", dtype=dtype, rng=rng)
        self.shape, self.dtype, self.nnz, self._spoil = csr.shape, csr.dtype, csr.nnz, spoil
        self._matrix = Matrix(*csr.shape, csr.indptr, csr.indices, csr.data)
        self._device, self._bytes = open_device("cpu"), 1000

    def __matmul__(self, x):
        assert x.flags.c_contiguous
        assert x.dtype == self.dtype
        assert x.imag.any() == (self.dtype.kind == "c")
        return self._csr @ x

    def __call__(self, x, out):
        out[...] = self @ x
        self._spoil(out)
        return out


@pytest.mark.parametrize("rows", [300, 50_000])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_block_product_is_measured_against_double_precision(rows, dtype):
    op = StandIn(rows, dtype)
    comparison = compare_block(op, 3, 0.01)
    assert list(comparison.peers) == [SCIPY]
    assert 1e-9 < comparison.error < 1e-6
    assert comparison.bytes == 1000 + 2 * (rows + 700) * op.dtype.itemsize


@pytest.mark.parametrize("value", [7, np.nan])
@pytest.mark.parametrize("row", [0, -1])
def test_a_block_product_that_is_wrong_at_either_end_is_refused(row, value):
    with pytest.raises(tw.Error, match="our block product gives a wrong result"):
        compare_block(StandIn(50_000, np.float64, lambda y: y[row, -1:].fill(value)), 3, 0.01)


def test_the_imaginary_part_counts_in_the_error():
    assert 1e-9 < compare(StandIn(300, np.complex64), 0.01).error < 1e-6
    assert compare(StandIn(300, np.complex64, lambda y: np.conjugate(y, out=y)), 0.01).error > 0.1


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
def test_cusparse_multiplies_blocks_in_both_layouts(dtype):
    device = need_device("cuda")
    matrix = with_lengths([5, 0, 6] * 9000, 500) * (1 + 2j if np.dtype(dtype).kind == "c" else 1)
    peers = compare_block(tw.sparse.tune(matrix.astype(dtype), device, budget=0), 8, 0.01).peers
    if not peers:
        absent("cusparse", "cuSPARSE is not installed")
    assert {"cuSPARSE CSR algorithm 2, row-major", "cuSPARSE CSR algorithm 1, column-major"} <= set(peers)
