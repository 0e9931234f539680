"""Solves on a mesh that is numbered at random, which may run in a better order."""

import gc
import warnings
import weakref
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as scipys
from helpers.support import need_device, need_module, vector
from helpers.systems import definite, relative_residual

import tilewright as tw
from tilewright.linalg.choosing import _Choice
from tilewright.linalg.chosen import Solver
from tilewright.sparse.intake import as_matrix
from tilewright.sparse.reordering import reordering_of

SIDE = 200
B = vector(SIDE * SIDE)


def shuffled(matrix):
    order = np.random.default_rng(0).permutation(matrix.shape[0])
    return sp.csr_array(sp.csr_array(matrix)[order][:, order]).sorted_indices()


@pytest.fixture(scope="module")
def mesh():
    return shuffled(definite(SIDE) + sp.diags_array(np.linspace(0, 3, SIDE * SIDE)))


def test_only_a_large_matrix_that_gains_is_reordered(mesh):
    found = reordering_of(as_matrix(mesh))
    assert (found.applied(as_matrix(mesh)).as_scipy() != mesh[found.order][:, found.order]).nnz == 0
    size = mesh.shape[0]
    for matrix in definite(SIDE), shuffled(definite(30)), sp.random_array((size, size), density=3e-4, rng=0):
        assert reordering_of(as_matrix(sp.csr_array(matrix))) is None


def test_empty_rows_and_pieces_that_are_not_connected_keep_their_places(mesh):
    matrix = shuffled(sp.block_diag([sp.triu(mesh), sp.csr_array((50, 50)), mesh]))
    matrix = sp.csr_array(matrix + matrix.T * 2)
    found = reordering_of(as_matrix(matrix))
    np.testing.assert_array_equal(np.sort(found.order), np.arange(matrix.shape[0]))
    assert (found.applied(as_matrix(matrix)).as_scipy() != matrix[found.order][:, found.order]).nnz == 0


@pytest.mark.parametrize("method", ["cg", "bicgstab", "gmres"])
def test_it_takes_scipys_steps_also_after_new_values(mesh, method):
    op, matrix = tw.sparse.tune(mesh, "cpu", budget=0), mesh.copy()
    jacobi, options = (
        tw.linalg.jacobi(op),
        {"x0": B[::-1], "rtol": 0, "maxiter": 1 if method == "gmres" else 5},
    )
    for step in range(4):
        x = getattr(tw.linalg, method)(op, B, M=jacobi, **options)[0]
        expected = getattr(scipys, method)(matrix, B, M=sp.diags_array(1 / matrix.diagonal()), **options)[0]
        np.testing.assert_allclose(x, expected, atol=1e-10)
        matrix = sp.csr_array(matrix + sp.diags_array(abs(vector(len(B))) * (step + 1)))
        op.update_values(matrix.data)
    assert op._reordered() is not None
    np.testing.assert_array_equal(op.tocsr().data, matrix.data)


def test_callbacks_tensors_and_complex_vectors_are_in_the_callers_order(mesh):
    op, ours, theirs = tw.sparse.tune(mesh, "cpu", budget=0), [], []
    x = tw.linalg.cg(op, B, maxiter=3, callback=ours.append)[0]
    scipys.cg(mesh, B, maxiter=3, callback=lambda each: theirs.append(each.copy()))
    np.testing.assert_allclose(ours, theirs, atol=1e-12)
    np.testing.assert_allclose(tw.linalg.cg(op, 1j * B, maxiter=3)[0], 1j * x, atol=1e-12)
    np.testing.assert_array_equal(tw.linalg.cg(op, need_module("torch").tensor(B), maxiter=3)[0], x)
    with warnings.catch_warnings(action="ignore", category=PendingDeprecationWarning):
        np.testing.assert_array_equal(np.ravel(tw.linalg.cg(op, np.matrix(B).T, maxiter=3)[0]), x)
    op.update_values(2 * mesh)
    np.testing.assert_allclose(tw.linalg.cg(op, 1j * B, maxiter=3)[0], 0.5j * x, atol=1e-12)


def test_the_second_copy_goes_with_the_operator(mesh):
    op = tw.sparse.tune(mesh, "cpu", budget=0)
    assert tw.linalg.cg(op, B)[1] == 0
    copy = weakref.ref(op._in_better_order())
    del op
    gc.collect()
    assert copy() is None


@pytest.mark.parametrize("kind", ["opencl", "cuda"])
def test_a_gpu_renumbers_if_its_solver_says_so(mesh, kind, tmp_path):
    op = tw.sparse.tune(mesh, need_device(kind), budget=0)
    tw.linalg.cg(op, B, maxiter=1)
    assert op._reordered() is None
    solver, matrix = Solver(op, "cg", tw.linalg.jacobi(op), 0, 0, "renumbered"), mesh
    for step in range(3):
        options = {"x0": B[::-1], "rtol": 0, "maxiter": 5}
        expected = scipys.cg(matrix, B, M=sp.diags_array(1 / matrix.diagonal()), **options)[0]
        np.testing.assert_allclose(solver(B, **options).x, expected, atol=1e-10)
        if kind == "cuda":
            on_device = solver(need_module("cupy").asarray(B), **options).x
            np.testing.assert_allclose(on_device.get(), expected, atol=1e-10)
        op.update_values(matrix := sp.csr_array(matrix + sp.diags_array(abs(B) * (step + 1))))
    assert op._reordered() is not None
    solver.save(tmp_path / "solver.twk")
    loaded = tw.load(tmp_path / "solver.twk")
    assert "renumbered" in loaded.description
    assert relative_residual(matrix, loaded(B, rtol=1e-8).x, B) < 1e-8


@pytest.mark.parametrize("kind", ["opencl", "cuda"])
@pytest.mark.parametrize("wins", [True, False])
def test_solver_keeps_the_better_order_on_a_gpu_only_if_that_wins(mesh, kind, wins, monkeypatch):
    def rigged(self, config, b, measure=_Choice._trial):
        trial = measure(self, config, b)
        assert trial.status == "ok"
        return replace(trial, time=1.0 if (config.get("loop") == "renumbered") == wins else 2.0)

    monkeypatch.setattr(_Choice, "_candidates", lambda self: [("cg", "jacobi")])
    monkeypatch.setattr(_Choice, "_trial", rigged)
    solver = tw.linalg.solver(op := tw.sparse.tune(mesh, need_device(kind), budget=0), budget=100)
    gc.collect()
    assert ("renumbered" in solver.description, op._reordered() is not None) == (wins, wins)
    op.update_values(2 * mesh)
    assert relative_residual(2 * mesh, solver(B).x, B) < 1e-8
