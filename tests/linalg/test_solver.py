"""`tw.linalg.solver`, which chooses a method and a preconditioner."""

import copy
import pickle
import time

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.support import FIXTURES, need_module, vector
from helpers.systems import convected, definite, operator, poisson, relative_residual

import tilewright as tw
from tilewright.linalg.chosen import Solver
from tilewright.linalg.solving import Limits


@pytest.mark.parametrize(
    ("matrix", "description"),
    [
        (definite(), "cg with jacobi"),
        (convected(), "bicgstab with jacobi"),
        (sp.csr_array(np.roll(np.eye(4), 1, axis=0)), "bicgstab with no preconditioner"),
    ],
)
def test_with_no_budget_the_matrix_decides(matrix, description):
    solver, b = tw.linalg.solver(matrix, "cpu", budget=0), vector(matrix.shape[0])
    result = solver(b)
    assert (solver.description, solver.tuning.trials, result.converged) == (description, (), True)
    assert result.residual == pytest.approx(np.linalg.norm(b - matrix @ result.x), rel=1e-3, abs=1e-14)
    assert result.residual <= 1e-8 * np.linalg.norm(b)


@pytest.mark.slow
def test_trials_find_multigrid_where_it_pays_within_the_budget(tmp_path):
    need_module("pyamg")
    matrix, b, start = poisson(30_000, 1), vector(30_000), time.monotonic()
    solver = tw.linalg.solver(operator(matrix), budget=20, b=b, rtol=1e-6)
    assert time.monotonic() - start < 22
    assert solver.method == "cg"
    assert solver.tuning.best.config["preconditioner"] in ("amg", "mixed_amg")
    solver.save(tmp_path / "solver.twk")
    for other in tw.load(tmp_path / "solver.twk"), pickle.loads(pickle.dumps(solver)):
        result = other(b)
        assert (other.description, result.iterations) == (solver.description, solver(b).iterations)
        assert relative_residual(matrix, result.x, b) < 1e-6


def test_gmres_takes_over_when_new_values_no_longer_suit_cg():
    matrix, b = definite(), vector(576)
    solver = tw.linalg.solver(matrix, "cpu", budget=0)
    changed = matrix + sp.diags_array(np.where(np.arange(576) % 50, 0, -60.0))
    solver.operator.update_values(changed)
    result = solver(b)
    assert (result.converged, relative_residual(changed, result.x, b) < 1e-8) == (True, True)


def test_cycles_of_gmres_that_gain_little_do_not_outlast_the_budget():
    size = 20_000
    matrix = sp.diags_array([-1.0001, 2.0, -0.9999], offsets=[-1, 0, 1], shape=(size, size))
    solver = Solver(operator(matrix), "gmres", None, 1e-12, 0.0)
    result = solver._solve(np.ones(size), None, Limits(1e-12, 0.0, 10**9, seconds=0.05))
    assert result.reason == "it ran out of time"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_what_is_copied_together_stays_together(duplicate):
    op, b = operator(matrix := convected()), vector(576)
    solver = tw.linalg.solver(op, budget=0)
    other, its_solver, its_jacobi = duplicate((op, solver, tw.linalg.jacobi(op)))
    adjoint = its_jacobi.H
    other.update_values(2 * matrix)
    assert relative_residual(2 * matrix, its_solver(b).x, b) < 1e-8
    assert relative_residual(matrix, solver(b).x, b) < 1e-8
    np.testing.assert_allclose([its_jacobi @ b, adjoint @ b], [b / (2 * matrix.diagonal())] * 2)


def test_a_solve_that_is_cut_short_says_so():
    result = tw.linalg.solver(definite(), "cpu", budget=0)(vector(576), maxiter=3)
    assert (result.converged, result.iterations, result.reason) == (False, 3, "it reached maxiter")


@pytest.mark.parametrize("make", [definite, convected])
@pytest.mark.parametrize(("dtype", "of_b"), [("f8", "f8"), ("c16", "c16"), ("c16", "f8")])
def test_the_gradient_for_b_is_that_of_a_dense_solve(make, dtype, of_b):
    torch, matrix = need_module("torch"), make(6, np.dtype(dtype))
    solver, weights = (
        tw.linalg.solver(matrix, "cpu", budget=0, rtol=1e-12),
        torch.tensor(vector(36, dtype, 3)),
    )
    b = torch.tensor(vector(36, of_b), requires_grad=True)
    dense = torch.linalg.solve(torch.tensor(matrix.toarray()), b.to(weights.dtype))
    ours, expected = (torch.autograd.grad((weights * x).abs().sum(), b)[0] for x in (solver(b).x, dense))
    torch.testing.assert_close(ours, expected)
    x = solver(b).x
    solver.operator.update_values(2 * matrix)
    with pytest.raises(tw.InputError, match="new values"):
        x.abs().sum().backward()


def test_format_1_opens():
    solver = tw.load(FIXTURES / "solver-v1.twk")
    assert (solver.description, solver.rtol) == ("cg with amg(degree=2, 2 levels)", 1e-9)
    assert relative_residual(poisson(8), solver(np.ones(64)).x, np.ones(64)) < 1e-9
