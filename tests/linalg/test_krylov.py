"""The solvers beside a direct solver, and beside SciPy's own."""

import gc
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as scipys
from helpers.contract import ON_DEVICE, Arrays
from helpers.support import need_module, vector
from helpers.systems import convected, definite, for_method, operator, relative_residual
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw

METHODS = "cg", "bicgstab", "gmres"
each_method = pytest.mark.parametrize("method", METHODS)


def counting(method, solvers, *args, **options):
    heard = []
    kind = {"callback_type": "pr_norm"} if method == "gmres" else {}
    x, info = getattr(solvers, method)(
        *args, callback=lambda each: heard.append(np.copy(each)), **options, **kind
    )
    return x, info, heard


@pytest.mark.slow_after(3)
@each_method
@pytest.mark.parametrize(
    ("dtype", "kind"),
    [
        (np.float64, None),
        (np.complex128, "jacobi"),
        (np.float32, "chebyshev"),
        (np.complex64, "block_jacobi"),
    ],
)
def test_a_solve_meets_its_tolerance_with_the_same_bits_each_time(device, method, dtype, kind):
    matrix, rtol = for_method(method, dtype=dtype), 1e3 * np.finfo(dtype).eps
    op, b = operator(matrix, device), vector(matrix.shape[0], dtype)
    options = {"rtol": rtol, "M": kind and getattr(tw.linalg, kind)(op)}
    x, info = getattr(tw.linalg, method)(op, b, **options)
    assert (info, x.dtype) == (0, dtype)
    assert relative_residual(matrix, x, b) < 1.05 * rtol
    getattr(tw.linalg, method)(op, 3 * b[::-1], x, **options)
    np.testing.assert_array_equal(getattr(tw.linalg, method)(op, b, **options)[0], x)
    np.testing.assert_array_equal(counting(method, tw.linalg, op, b, **options)[0], x)


@settings(max_examples=25)
@given(
    st.sampled_from(METHODS),
    st.sampled_from([1, 2, 15, 17, 100, 1025, 5000]),
    st.integers(0, 999),
    st.booleans(),
)
def test_solutions_are_those_of_a_direct_solver(method, size, seed, has_jacobi):
    rng = np.random.default_rng(seed)
    offsets = rng.choice(np.arange(1 - min(size, 30), min(size, 30)), min(size, 4), replace=False)
    matrix = sp.diags_array(
        [rng.normal(size=size - abs(k)) for k in offsets], offsets=offsets, shape=(size, size)
    )
    matrix = matrix + matrix.T if method == "cg" else matrix
    matrix = sp.csc_array(matrix + sp.diags_array(abs(matrix).sum(axis=1) + rng.uniform(0.5, 2, size)))
    b, guess = rng.normal(size=(2, size))
    op = tw.sparse.tune(matrix, "cpu", design="thread(rows=1) indices(32)", max_padding=99)
    x, info = getattr(tw.linalg, method)(
        op, b, guess, rtol=1e-12, M=tw.linalg.jacobi(op) if has_jacobi else None
    )
    assert info == 0
    np.testing.assert_allclose(x, scipys.spsolve(matrix, b), atol=1e-9)


@each_method
@pytest.mark.parametrize("kind", [None, "jacobi", "chebyshev"])
def test_iterations_and_callbacks_are_scipys(method, kind):
    matrix = for_method(method, 40)
    op, b = operator(matrix), vector(1600)
    options = {"rtol": 1e-8, "M": kind and getattr(tw.linalg, kind)(op)}
    ours, theirs = (
        counting(method, tw.linalg, op, b, **options)[2],
        counting(method, scipys, matrix, b, **options)[2],
    )
    assert abs(len(ours) - len(theirs)) <= max(1, 0.1 * len(theirs))
    np.testing.assert_allclose(ours[:3], theirs[:3], rtol=1e-8, atol=1e-12)


@each_method
def test_maxiter_atol_and_x0_mean_what_they_do_in_scipy(method):
    matrix, b = for_method(method), vector(576)
    solve, guess = getattr(tw.linalg, method), vector(576, seed=5)
    x, info = solve(matrix, b[:, None], guess, rtol=1e-14, maxiter=2)
    expected, their_info = getattr(scipys, method)(matrix, b, guess, rtol=1e-14, maxiter=2)
    assert info == their_info == 2
    np.testing.assert_allclose(x, expected, atol=1e-10)
    np.testing.assert_array_equal(guess, vector(576, seed=5))
    x, info = solve(matrix, b, rtol=0, atol=1e-3)
    assert (info, 1e-6 < np.linalg.norm(b - matrix @ x) <= 1e-3) == (0, True)
    assert counting(method, tw.linalg, matrix, b, x, rtol=0, atol=1e-3)[1:] == (0, [])
    assert solve(matrix, b, maxiter=0)[1] > 0


def test_gmres_restarts_and_calls_back_as_scipys_does():
    matrix, b = convected(), vector(576)
    for kind, maxiter in ("x", 3), ("legacy", 9), ("pr_norm", 3):
        ours, theirs = [], []
        options = {"rtol": 1e-14, "restart": 7, "maxiter": maxiter, "callback_type": kind}
        info = tw.linalg.gmres(matrix, b, callback=ours.append, **options)[1]
        assert (
            info == scipys.gmres(matrix, b, callback=lambda x, to=theirs: to.append(np.copy(x)), **options)[1]
        )
        np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_long_cycle_of_gmres_keeps_its_basis_orthogonal(dtype):
    matrix, b = convected(30, dtype), vector(900, dtype)
    options = {"rtol": 300 * np.finfo(dtype).eps, "restart": 300}
    _, info, ours = counting("gmres", tw.linalg, matrix, b, **options)
    assert (info, len(ours) <= 1.1 * len(counting("gmres", scipys, matrix, b, **options)[2])) == (0, True)


@each_method
def test_any_operator_and_preconditioner_work_through_the_host(device, method):
    matrix, b = for_method(method), vector(576)
    inverse = scipys.LinearOperator(matrix.shape, scipys.splu(matrix.tocsc()).solve)
    x, info, heard = counting(method, tw.linalg, operator(matrix, device), b, rtol=1e-10, M=inverse)
    assert (info, len(heard)) == (0, 1)
    np.testing.assert_allclose(x, inverse @ b, atol=1e-9)
    for form in sp.csr_matrix(matrix).todense(), scipys.aslinearoperator(matrix), 0.5 * operator(2 * matrix):
        x, info = getattr(tw.linalg, method)(form, b, rtol=1e-9, M=sp.diags_array(1 / matrix.diagonal()))
        assert (info, relative_residual(matrix, x, b) < 1e-9) == (0, True)


@pytest.mark.parametrize(("library", "name"), ON_DEVICE)
def test_x_is_of_the_kind_that_b_is(library, name):
    arrays, matrix, b = Arrays(library, name), definite(), vector(576)
    op, given = operator(matrix, name), arrays.put(b)
    for a, m in (op, None), (matrix, tw.linalg.jacobi(matrix)), (op, tw.linalg.chebyshev(op)), (op, 1 * op):
        x, info = tw.linalg.cg(a, given, given, rtol=1e-9, M=m)
        assert (type(x), info) == (type(given), 0)
        assert relative_residual(matrix, arrays.get(x), b) < 1e-9
    np.testing.assert_array_equal(arrays.get(given), b)


def test_cg_applies_a_preconditioner_once_for_each_iteration():
    matrix, applied, steps = definite(), [], []
    inverse = scipys.LinearOperator(
        matrix.shape, lambda r: applied.append(r) or r / matrix.diagonal(), dtype=float
    )
    x, info = tw.linalg.cg(matrix, b := vector(576), rtol=1e-8, M=inverse, callback=steps.append)
    assert (info, len(applied)) == (0, len(steps))
    assert relative_residual(matrix, x, b) <= 1e-8


def test_dtypes_widen_as_in_scipy():
    single = operator(definite(dtype=np.float32))
    preconditioner = tw.linalg.jacobi(single)
    for b, dtype in [([1] * 576, np.float64), (np.ones(576, "f4"), "f4"), (1j * np.ones(576), np.complex128)]:
        x, info = tw.linalg.cg(single, b, M=preconditioner)
        assert (x.dtype, info) == (dtype, 0)
        assert relative_residual(single.tocsr(), x, np.asarray(b)) < 1.1e-5


def test_a_second_solve_compiles_nothing_and_the_operator_can_still_go(caplog):
    op, b = operator(definite()), vector(576)
    preconditioner = tw.linalg.chebyshev(op)
    tw.linalg.cg(op, b, M=preconditioner)
    with caplog.at_level(logging.DEBUG, "tilewright"):
        assert tw.linalg.cg(op, 2 * b, rtol=1e-9, M=preconditioner)[1] == 0
    assert not caplog.records
    alive = weakref.ref(op)
    del op, preconditioner
    gc.collect()
    assert alive() is None


def test_threads_solve_with_one_operator_at_once(device):
    matrix = definite(70)
    op = operator(matrix, device)
    preconditioner, sides = tw.linalg.chebyshev(op), vector((8, 4900))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda b: tw.linalg.cg(op, b, rtol=1e-9, M=preconditioner)[0], sides))
    assert max(relative_residual(matrix, x, b) for x, b in zip(found, sides, strict=True)) < 1e-9


@pytest.mark.parametrize("kind", [None, "jacobi", "block_jacobi", "chebyshev", "amg"])
def test_solves_and_preconditioners_follow_new_values(device, kind):
    kind == "amg" and need_module("pyamg")
    matrix, b = definite(), vector(576)
    op = operator(matrix, device)
    preconditioner = kind and getattr(tw.linalg, kind)(op)
    bound = preconditioner.bind(b) if kind else None
    before = bound().copy() if kind else None
    for factor in 1, 4, 16:
        op.update_values(factor * matrix.data)
        x, info = tw.linalg.cg(op, b, rtol=1e-9, M=preconditioner)
        assert (info, relative_residual(factor * matrix, x, b) < 1e-9) == (0, True)
        for result in (bound(), preconditioner @ b) if kind else ():
            np.testing.assert_allclose(factor * result, before, atol=1e-9)


def test_a_tensor_that_requires_grad_is_refused():
    torch = need_module("torch")
    with pytest.raises(tw.InputError, match="grad"):
        tw.linalg.cg(definite(), torch.ones(576, dtype=torch.float64, requires_grad=True))
