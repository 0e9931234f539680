import time

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.support import absent, with_lengths

import tilewright as tw
from tilewright.baselines import mkl
from tilewright.baselines.spmv import SCIPY, compare, outcome
from tilewright.baselines.timing import wait_until_idle
from tilewright.sparse.problem import Matrix


@pytest.fixture
def installed():
    if not mkl.library():
        absent("mkl", "MKL is not installed")


@pytest.fixture
def op():
    return tw.sparse.tune(with_lengths([5, 0, 60] * 99, 500), "cpu", budget=0)


def small(dtype):
    rng = np.random.default_rng(0)
    csr = sp.random_array((300, 200), density=0.01, format="csr", dtype=dtype, rng=rng)
    x = sp.random_array((1, 200), density=1, dtype=dtype, rng=rng).toarray()[0]
    return Matrix(*csr.shape, csr.indptr, csr.indices, csr.data), x, csr @ x


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
def test_both_ways_agree_with_scipy(installed, dtype, threads):
    matrix, x, expected = small(dtype)
    y = np.empty_like(expected)
    with mkl.using_threads(threads):
        assert mkl.library().MKL_Get_Max_Threads() == threads
        ways = dict(mkl.products(matrix, x, y))
        assert list(ways) == ["CSR", "optimised"]
        for product in ways.values():
            y.fill(1e30)
            assert product() == 0
            np.testing.assert_allclose(y, expected, rtol=50 * np.finfo(dtype).eps)


def test_a_handle_goes_with_its_product(installed, monkeypatch):
    destroyed, destroy = [], mkl.library().mkl_sparse_destroy
    monkeypatch.setattr(mkl.library(), "mkl_sparse_destroy", lambda a: destroyed.append(destroy(a)))
    ways = dict(mkl.products(*small(np.float64)))
    assert destroyed == []
    ways.clear()
    assert destroyed == [0, 0]


def test_mkl_is_timed_apart_and_the_summary_stays_with_scipy(installed, op):
    comparison = compare(op, 0.01, mkl=True)
    assert list(comparison.peers) == [SCIPY]
    assert [name.split()[::2] for name in comparison.mkl.peers] == [["MKL", "CSR"], ["MKL", "optimised"]]
    record = outcome(op, "small", comparison).record
    assert (record["peer"], record["time_us"]) == (SCIPY, comparison.seconds * 1e6)


@pytest.mark.parametrize("value", [0, np.nan])
def test_a_wrong_peer_is_refused(installed, op, monkeypatch, value):
    monkeypatch.setattr(mkl, "products", lambda matrix, x, y: [("CSR", lambda: y.fill(value))])
    with pytest.raises(tw.Error, match=r"MKL .* wrong result"):
        compare(op, 0.01, mkl=True)


def test_mkl_runs_only_when_asked_for_and_installed(op, monkeypatch):
    assert compare(op, 0.01).mkl is None
    monkeypatch.setattr(mkl, "library", lambda: None)
    assert compare(op, 0.01, mkl=True).mkl is None


def test_a_turn_waits_for_busy_threads(monkeypatch):
    # A scripted clock, since a real thread may lose its core on a loaded machine.
    readings = [0, 1, 1, 2, 2, 2]
    monkeypatch.setattr(time, "process_time", lambda: readings.pop(0))
    wait_until_idle()
    assert readings == []
