"""A solve that cannot succeed says why, soon, and never claims that it did."""

import signal
import time

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.support import vector
from helpers.systems import convected, definite, for_method, operator, poisson, relative_residual

import tilewright as tw

each_method = pytest.mark.parametrize("method", ["cg", "bicgstab", "gmres"])


def failure(reason, method, *args, **options):
    with pytest.warns(tw.linalg.ConvergenceWarning, match=reason):
        return getattr(tw.linalg, method)(*args, **options)


@each_method
def test_a_zero_side_or_an_empty_system_gives_zeros(device, method):
    x, info = getattr(tw.linalg, method)(operator(for_method(method), device), np.zeros(576), vector(576))
    assert (info, x.any()) == (0, False)
    x, info = getattr(tw.linalg, method)(sp.csr_array((0, 0)), np.zeros(0))
    assert (info, x.shape) == (0, (0,))


@each_method
@pytest.mark.parametrize("scale", [1e-300, 1e-170, 1e170, 1e305])
def test_a_side_whose_squares_leave_the_range_is_solved(method, scale):
    matrix, b = for_method(method), vector(576)
    x, info = getattr(tw.linalg, method)(matrix, scale * b, rtol=1e-9)
    assert (info, relative_residual(matrix, x / scale, b) < 1e-9) == (0, True)


@pytest.mark.parametrize(("of_matrix", "of_side"), [(1e-100, 1e300), (1e100, 1e-300)])
def test_a_solution_that_leaves_the_range_is_no_success(of_matrix, of_side):
    assert failure("range", "cg", of_matrix * definite(), of_side * vector(576))[1] == -1


@each_method
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_numbers_that_are_not_finite_are_reported_and_leave_no_trace(device, method, bad):
    matrix, b = for_method(method), vector(576)
    op, spoilt = operator(matrix, device), np.where(np.arange(576) == 7, bad, b)
    assert failure("NaN", method, op, spoilt)[1] == failure("NaN", method, op, b, spoilt)[1] == -1
    op.update_values(np.where(np.arange(matrix.nnz) == 99, bad, matrix.data))
    assert failure("NaN", method, op, b)[1] == -1
    op.update_values(matrix.data)
    assert getattr(tw.linalg, method)(op, b)[1] == 0


@each_method
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_tolerance_past_the_precision_ends_as_stagnation(method, dtype):
    matrix, b = for_method(method, dtype=dtype), vector(576, dtype)
    x, info = failure("stopped falling", method, matrix, b, rtol=1e-25)
    assert 0 < info < 2000
    assert relative_residual(matrix, x, b) < 100 * np.finfo(dtype).eps


def test_cg_names_a_matrix_or_preconditioner_that_does_not_suit_it(device):
    b, signs = vector(576), sp.diags_array(np.resize([1.0, -1.0], 576))
    assert failure("indefinite", "cg", operator(poisson(24) - 3.9 * sp.eye_array(576), device), b)[1] == -2
    assert failure("preconditioner", "cg", operator(definite(), device), b, M=signs)[1] == -3
    start = time.monotonic()
    assert failure("not symmetric", "cg", operator(convected(), device), b, maxiter=10**9)[1] == -4
    assert time.monotonic() - start < 30


def test_cg_solves_a_negative_definite_system_and_waits_out_a_long_plateau():
    for matrix, b in (-definite(), vector(576)), (poisson(3000, 1), np.ones(3000)):
        x, info = tw.linalg.cg(matrix, b, rtol=1e-7, M=tw.linalg.jacobi(matrix))
        assert (info, relative_residual(matrix, x, b) < 1e-7) == (0, True)


@each_method
def test_a_singular_system_is_solved_only_if_it_has_a_solution(method):
    matrix = poisson(12)
    matrix.setdiag(matrix.diagonal() - matrix.sum(axis=1))
    b = matrix @ vector(144)
    x, info = getattr(tw.linalg, method)(matrix, b, rtol=1e-9)
    assert (info, relative_residual(matrix, x, b) < 1e-9) == (0, True)
    assert failure("singular", method, matrix, b + 1, maxiter=10**9)[1] != 0
    assert failure("singular", method, sp.csr_array((5, 5)), np.ones(5))[1] < 0


def test_bicgstab_reports_a_breakdown_that_gmres_does_not_have():
    rotation, b = sp.csr_array([[0.0, 1.0], [-1.0, 0.0]]), np.array([1.0, 0.0])
    assert failure("broke down", "bicgstab", rotation, b)[1] == -10
    np.testing.assert_allclose(tw.linalg.gmres(rotation, b)[0], [0, 1], atol=1e-14)
    assert failure("stopped falling", "gmres", rotation, b, restart=1)[1] > 0


def test_ctrl_c_stops_a_solve_and_the_next_one_works():
    op, b = operator(poisson(400_000, 1)), np.ones(400_000)
    tw.linalg.cg(op, b, maxiter=1)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        start = time.monotonic()
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            tw.linalg.cg(op, b, rtol=1e-12)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert time.monotonic() - start < 5
    assert tw.linalg.cg(op, b, maxiter=3)[1] == 3


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"A": sp.csr_array((3, 4))}, "square"),
        ({"A": "matrix.mtx"}, "square"),
        ({"b": np.ones(4)}, r"needs \(3,\)"),
        ({"b": np.ones((3, 2))}, r"needs \(3,\)"),
        ({"b": np.array(["a", "b", "c"])}, "numbers"),
        ({"b": np.ma.ones(3)}, "masked"),
        ({"x0": np.ones(3) * 1j}, "complex"),
        ({"M": sp.eye_array(4)}, "M has shape"),
        ({"rtol": -1}, "rtol"),
        ({"atol": np.nan}, "atol"),
        ({"maxiter": 2.5}, "maxiter"),
        ({"restart": 0}, "restart"),
        ({"callback": 3}, "callback"),
        ({"callback_type": "y"}, "callback_type"),
    ],
)
def test_bad_arguments_are_named(change, reason):
    with pytest.raises(tw.InputError, match=reason):
        tw.linalg.gmres(**{"A": sp.eye_array(3), "b": np.ones(3)} | change)
