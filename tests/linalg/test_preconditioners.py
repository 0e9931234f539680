"""Each preconditioner beside the dense matrix that it stands for, and as an operator."""

import copy
import pickle
import subprocess

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
import scipy.sparse.linalg as scipys
from helpers.support import FIXTURES, need_device, need_module, vector
from helpers.systems import convected, definite, operator, poisson, relative_residual

import tilewright as tw

KINDS = "jacobi", "block_jacobi", "chebyshev", "amg"


def made(kind, matrix, **options):
    kind == "amg" and need_module("pyamg")
    return getattr(tw.linalg, kind)(matrix, **options)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("size", [1, 3, 7])
def test_jacobi_solves_with_the_blocks_of_the_diagonal(device, dtype, size):
    dense, x = (matrix := convected(5, dtype)).toarray(), vector(25, dtype)
    blocks = scipy.linalg.block_diag(*(dense[i : i + size, i : i + size] for i in range(0, 25, size)))
    ours = tw.linalg.block_jacobi(matrix, size, device) if size > 1 else tw.linalg.jacobi(matrix, device)
    np.testing.assert_allclose(ours @ x, np.linalg.solve(blocks, x))
    np.testing.assert_allclose(ours.rmatvec(x), np.linalg.solve(blocks.conj().T, x))


@pytest.mark.parametrize("degree", [1, 2, 5])
def test_chebyshev_leaves_the_error_of_its_polynomial(device, degree):
    """Scaled by its diagonal and by Gershgorin's bound of 2, the matrix has its eigenvalues over 8."""
    matrix = poisson(6)
    values, vectors = np.linalg.eigh(matrix.toarray())
    angles = np.arccos(1 - values / 4)
    errors = np.sin((degree + 0.5) * angles) / np.sin(angles / 2) / (2 * degree + 1)
    result = tw.linalg.chebyshev(matrix, degree, device) @ vectors
    np.testing.assert_allclose(result, vectors * (1 - errors) / values, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_a_cycle_is_hermitian_and_definite_also_without_a_dominant_diagonal(dtype):
    matrix = definite(19, dtype)
    dense = made("amg", matrix @ matrix, device="cpu") @ np.eye(361, dtype=dtype)
    np.testing.assert_allclose(dense, dense.conj().T, atol=1e-9)
    assert np.linalg.eigvalsh(dense).min() > 0


@pytest.mark.parametrize("side", [5, 40, pytest.param(200, marks=pytest.mark.slow)])
def test_multigrid_takes_few_iterations_at_any_size(device, side):
    pyamg, matrix, b = need_module("pyamg"), poisson(side), vector(side**2)
    op, state = operator(matrix, device), np.random.get_state()[1].copy()
    own = tw.linalg.amg(op)
    np.testing.assert_array_equal(np.random.get_state()[1], state)
    for preconditioner in own, tw.linalg.amg(pyamg.ruge_stuben_solver(matrix, max_coarse=100)):
        x, info = tw.linalg.cg(op, b, rtol=1e-9, maxiter=18, M=preconditioner)
        assert (info, relative_residual(matrix, x, b) < 1e-9) == (0, True)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_a_cycle_in_mixed_precision_leaves_the_solve_its_own(device, dtype, tmp_path):
    need_module("pyamg")
    op, b = operator(matrix := definite(40, dtype), device), vector(1600, dtype)
    wide, mixed = tw.linalg.amg(op), tw.linalg.amg(op, mixed_precision=True)
    assert 1e-10 < np.linalg.norm(mixed @ b - wide @ b) / np.linalg.norm(wide @ b) < 1e-5
    tw.linalg.cg(op, b, rtol=1e-13, M=wide, callback=(steps := []).append)
    x, info = tw.linalg.cg(op, b, rtol=1e-13, maxiter=len(steps) + 2, M=mixed)
    assert (info, relative_residual(matrix, x, b) < 1e-13) == (0, True)
    mixed.save(tmp_path / "amg.twk")
    np.testing.assert_array_equal(tw.load(tmp_path / "amg.twk") @ b, mixed @ b)


@pytest.mark.parametrize("scale", [1e-50, 1e50])
def test_mixed_precision_refuses_numbers_that_single_precision_cannot_hold(scale):
    need_module("pyamg")
    with pytest.raises(tw.InputError, match="scale the matrix"):
        tw.linalg.amg(scale * poisson(30), device="cpu", mixed_precision=True)


@pytest.mark.parametrize("kind", KINDS)
def test_they_serve_scipys_solvers(kind):
    matrix, b = convected(), vector(576)
    preconditioner = made(kind, matrix, device="cpu")
    for solve, side in (scipys.gmres, b), (scipys.bicg, b), (scipys.bicgstab, (1 + 1j) * b):
        x, info = solve(matrix, side, rtol=1e-9, M=preconditioner)
        assert (info, relative_residual(matrix, x, side) < 1.1e-9) == (0, True)


def test_lobpcg_calls_one_on_a_block():
    matrix, guess = definite(12), vector((144, 2))
    preconditioner = tw.linalg.chebyshev(matrix, device="cpu")
    values, _ = scipys.lobpcg(matrix, guess, M=preconditioner, largest=False, maxiter=200)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(matrix.toarray())[:2])


@pytest.mark.parametrize("kind", KINDS)
def test_they_serve_cupys_solvers(kind):
    need_device("cuda")
    cupy, linalg = need_module("cupy"), need_module("cupyx.scipy.sparse.linalg", "cupy")
    op, b = operator(matrix := definite(), "cuda"), vector(576)
    x, info = linalg.cg(op, cupy.asarray(b), rtol=1e-9, M=made(kind, op))
    assert (info, relative_residual(matrix, x.get(), b) < 1.1e-9) == (0, True)


@pytest.mark.parametrize("kind", KINDS)
def test_they_save_copy_join_sequences_and_run_in_place(device, kind, tmp_path):
    op, x = operator(definite(), device), vector(576)
    preconditioner = made(kind, op)
    expected = preconditioner @ x
    preconditioner.save(tmp_path / "M.twk")
    for other in (
        tw.load(tmp_path / "M.twk"),
        pickle.loads(pickle.dumps(preconditioner)),
        copy.deepcopy(preconditioner),
    ):
        np.testing.assert_allclose(other @ x, expected, rtol=1e-9)
    y, z = np.empty((2, 576))
    tw.sequence([preconditioner.bind(x, out=y), op.bind(y, out=z)])()
    np.testing.assert_array_equal(z, op @ expected)
    for _ in range(2):
        np.testing.assert_array_equal(preconditioner(y := x.copy(), out=y), expected)
    assert "elementwise" in preconditioner.source


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_cycle_exports_and_compiles_whole(name, tmp_path):
    torch, preconditioner = need_module("torch"), made("amg", definite(), device=need_device(name))
    preconditioner.export(tmp_path, "cycle")
    subprocess.run("make -s && ./example", shell=True, cwd=tmp_path, check=True, capture_output=True)
    x = torch.tensor(vector(576), device=name)
    compiled = torch.compile(lambda x: preconditioner(2 * x), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), preconditioner(2 * x))


def test_format_1_opens():
    preconditioner, matrix = tw.load(FIXTURES / "preconditioner-v1.twk"), poisson(8)
    assert "amg(degree=2, 2 levels)" in repr(preconditioner)
    x, info = tw.linalg.cg(matrix, np.ones(64), rtol=1e-9, maxiter=12, M=preconditioner)
    assert (info, relative_residual(matrix, x, np.ones(64)) < 1e-9) == (0, True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bad", [0.0, np.nan])
def test_a_diagonal_that_cannot_be_inverted_is_refused_with_its_row(kind, bad):
    with pytest.raises(tw.InputError, match="row 4"):
        made(kind, sp.diags_array([1, 2, 3, 4, bad, 6.0]))


def test_values_that_spoil_the_diagonal_are_refused_at_the_next_use_until_they_are_mended():
    op = operator(sp.diags_array([1.0, 2.0]))
    preconditioner = tw.linalg.jacobi(op)
    op.update_values(np.array([3.0, 0.0]))
    for _ in range(2):
        with pytest.raises(tw.InputError, match="row 1"):
            preconditioner @ np.ones(2)
    op.update_values(np.array([4.0, 8.0]))
    np.testing.assert_array_equal(preconditioner @ np.ones(2), [0.25, 0.125])


def test_an_interrupted_update_leaves_a_preconditioner_as_it_was(device, monkeypatch):
    def interrupted(*arguments):
        monkeypatch.undo()
        raise KeyboardInterrupt

    matrix, b = sp.csr_array(definite(20) + sp.diags_array(np.linspace(0, 1, 400))), vector(400)
    preconditioner = tw.linalg.chebyshev(op := operator(matrix, device), 2)
    before = preconditioner @ b
    monkeypatch.setattr(op, "_verify", interrupted)
    with pytest.raises(KeyboardInterrupt):
        op.update_values(3 * matrix.data)
    np.testing.assert_array_equal(preconditioner @ b, before)


def test_rows_whose_sums_overflow_rule_out_a_polynomial_but_not_the_solver():
    matrix, b = sp.csr_array(poisson(10) * 5e37).astype(np.float32), np.full(100, 1e30, np.float32)
    with pytest.raises(tw.InputError, match="overflow float32"):
        tw.linalg.chebyshev(matrix, 2, "cpu") @ b
    trials = tw.linalg.solver(tw.sparse.tune(matrix, "cpu", budget=0), budget=60, b=b).tuning.trials
    assert {each.status for each in trials if each.config["preconditioner"] == "chebyshev"} == {"pruned"}
