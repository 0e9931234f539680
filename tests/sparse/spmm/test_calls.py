"""Blocks, values with the call, and sampled products, as users call them."""

import copy
import gc
import pickle
import weakref

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse as sp
from helpers.contract import ON_DEVICE, Arrays
from helpers.support import need_module, vector, with_lengths

import tilewright as tw
from tilewright.sparse.spmm.problem import FLOAT32, Problem


def matrix_of(dtype=np.float32, seed=0):
    return sp.csr_array(with_lengths([3, 0, 50, 1, 0, 7, 12] * 6, 50, seed, dtype))


def dense(matrix, values):
    found = np.zeros((*values.shape[:-1], *matrix.shape))
    found[..., *matrix.tocoo().coords] = values
    return found


def assert_near(found, expected, dtype):
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    tolerance = max(ml_dtypes.finfo(dtype).eps * (1 if found.itemsize == 2 else 30), 1e-14)
    np.testing.assert_allclose(
        found.astype(float), expected, rtol=0, atol=tolerance * abs(expected).max(initial=0)
    )


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("dtype", "leading", "k"),
    [(ml_dtypes.bfloat16, (2, 3), 24), (np.float32, (), 37), (np.float16, (), 16), (np.float32, (2,), 1)],
)
def test_blocks_values_and_sampled_products(device, dtype, leading, k):
    op = tw.sparse.tune(matrix := matrix_of(), device, budget=0)
    u, v = (vector((*leading, size, k)).astype(dtype) for size in matrix.shape)
    wide_u, wide_v = u.astype(float), v.astype(float)
    assert_near(op @ v, matrix.toarray() @ wide_v, dtype)
    assert_near(op.T @ u, matrix.toarray().T @ wide_u, dtype)
    assert_near(scores := op.sddmm(u, v), (wide_u @ wide_v.mT)[..., *matrix.tocoo().coords], dtype)
    for values in scores, vector(op.nnz, np.float32):
        expected = dense(matrix, values) @ wide_v
        assert_near(op(v, values=values), expected, dtype)
        assert_near(op(v, u.copy(), 2, -1, values=values), 2 * expected - wide_u, dtype)
    assert_near(op @ v, matrix.toarray() @ wide_v, dtype)


def test_a_float32_result_of_half_blocks_is_not_rounded(device):
    op = tw.sparse.tune(matrix := matrix_of(), device, budget=0)
    u, v = (vector((size, 16), np.float16) for size in matrix.shape)
    assert_near(op(v, out=np.empty(u.shape, np.float32)), matrix @ v.astype(float), np.float32)
    found = op(v, np.empty(u.shape, np.float32), values=matrix.data)
    assert_near(found, matrix @ v.astype(float), np.float32)
    expected = (u.astype(float) @ v.T)[matrix.tocoo().coords]
    assert_near(op.sddmm(u, v, out=np.empty(op.nnz, np.float32)), expected, np.float32)


def test_vectors_and_other_dtypes():
    op, values, x = tw.sparse.tune(matrix := matrix_of(), "cpu", budget=0), vector(matrix.nnz), vector(50)
    assert_near(op(x, values=values), dense(matrix, values) @ x, np.float64)
    assert_near(op(x.tolist(), values=values.tolist()), dense(matrix, values) @ x, np.float64)
    assert_near(op.sddmm(vector(42), x), np.outer(vector(42), x)[matrix.tocoo().coords], np.float64)
    block = vector((2, 50, 20))
    assert_near(op @ block, matrix.toarray() @ block, np.float64)
    assert_near(op @ block.astype(np.int8).T.copy().T, matrix.toarray() @ block.astype(np.int8), np.float32)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (4, 4)])
@pytest.mark.parametrize(("leading", "k"), [((), 16), ((0,), 16), ((2,), 0)])
def test_nothing_to_multiply(device, shape, leading, k):
    matrix = (
        sp.csr_array(shape, dtype=np.float32) if k else sp.eye_array(*shape, dtype=np.float32, format="csr")
    )
    op = tw.sparse.tune(matrix, device, budget=0, columns=16)
    u, v = (np.ones((*leading, size, k), np.float32) for size in shape)
    for result in op @ v, op(v, u.copy(), values=matrix.data):
        np.testing.assert_array_equal(result, 0 * u, strict=True)
    np.testing.assert_array_equal(op.sddmm(u, v), np.zeros((*leading, op.nnz), np.float32), strict=True)


def test_an_infinity_reaches_only_the_entries_that_meet_it(device):
    op = tw.sparse.tune(matrix := matrix_of(), device, budget=0)
    u, v = (abs(vector((size, 19), np.float32)) for size in matrix.shape)
    v[0], v[7, 8] = np.nan, np.inf
    np.testing.assert_allclose(op @ v, matrix @ v, atol=1e-5)
    np.testing.assert_allclose(op.sddmm(u, v), (u[matrix.tocoo().row] * v[matrix.indices]).sum(1), atol=1e-5)


@pytest.mark.parametrize(("library", "kind"), [("numpy", "cpu"), *ON_DEVICE])
def test_bound_calls_follow_their_arrays_and_new_values(library, kind):
    arrays = Arrays(library, kind)
    op = tw.sparse.tune(matrix := matrix_of(), arrays.device, budget=0)
    x, w = vector((2, 50, 16), np.float32), vector(op.nnz, np.float32)
    on_device, given, first, second = map(arrays.put, (x, w, *np.zeros((2, 2, 42, 16), np.float32)))
    step = tw.sequence([op.bind(on_device, first), op.bind(on_device, second, values=given)])
    for factor in 1, 2, 3, 4:
        op.update_values(factor * matrix.data)
        arrays.fill(given, factor * w)
        step()
        assert_near(arrays.get(first), factor * matrix.toarray() @ x, np.float32)
        assert_near(arrays.get(second), factor * dense(matrix, w) @ x, np.float32)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_bound_call_that_is_copied_with_its_operator_follows_the_copy(clone):
    op, x = tw.sparse.tune(matrix := matrix_of(), "cpu", budget=0), vector((50, 32), np.float32)
    other, step = clone((op, op.bind(x)))
    other.update_values(2 * matrix.data)
    assert_near(step(), 2 * matrix.toarray() @ x, np.float32)


def test_an_operator_that_has_multiplied_blocks_goes_at_once():
    op = tw.sparse.tune(matrix_of(), "cpu", budget=0)
    op.sddmm(y := op @ vector((50, 32), np.float32), op.T @ y)
    gone = weakref.ref(op), weakref.ref(op._library)
    gc.disable()
    try:
        del op
        assert [each() for each in gone] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda op, u, v, w: op(v, values=w[1:]), r"values has shape \(437,\)"),
        (lambda op, u, v, w: op(v[None], values=np.stack([w, w])), r"values has shape \(2, 438\)"),
        (
            lambda op, u, v, w: op(v, values=w.astype(float)),
            "values is float64, and the operator needs float32",
        ),
        (lambda op, u, v, w: op(v.astype(int), values=w), "x is int64, and with values= it must be"),
        (lambda op, u, v, w: op(v, values=2.0), "values must be an array"),
        (lambda op, u, v, w: op(1j * v[None]), "a complex block takes no leading axes"),
        (lambda op, u, v, w: op.sddmm(u, v[:, 1:]), r"V has shape \(50, 15\)"),
        (lambda op, u, v, w: op.sddmm(v, u), r"U has shape \(50, 16\)"),
        (lambda op, u, v, w: op.sddmm(u, v.astype(float)), "V is float64"),
        (lambda op, u, v, w: tw.sparse.tune(op.tocsr(), columns=0), "columns must be a whole number"),
        (lambda op, u, v, w: tw.sparse.tune(op.tocsr(), operations="sddmm"), "pass columns too"),
        (lambda op, u, v, w: tw.sparse.tune(op.tocsr(), columns=8, operations=["spmm"]), "one or more of"),
        (lambda op, u, v, w: tw.sparse.tune(1j * op.tocsr(), "cpu", columns=8), "for real matrices"),
    ],
)
def test_refusals(call, message):
    op = tw.sparse.tune(matrix_of(), "cpu", budget=0)
    with pytest.raises(tw.InputError, match=message):
        call(op, vector((42, 16), np.float32), vector((50, 16), np.float32), vector(op.nnz, np.float32))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_search_serves_each_operation_and_is_saved(device, dtype, tmp_path):
    matrix, operations = matrix_of(seed=len(dtype)), ["sddmm", "product", "transpose"]
    op = tw.sparse.tune(matrix, device, columns=48, dtype=dtype, operations=operations, trials=2, budget=300)
    assert (op.dtype, [trial.status for trial in op.tuning.trials]) == (np.float32, ["ok", "ok"])
    assert f"48 columns of {dtype}" in op._repr_html_()
    op.save(tmp_path / "op.twk")
    loaded = tw.load(tmp_path / "op.twk")
    for library in (lambda each: each._library), (lambda each: each.T._library):
        assert library(loaded).searched == library(op).searched != {}
    x = vector((50, 48)).astype(dtype)
    assert_near(loaded @ x, matrix.toarray() @ x.astype(float), x.dtype)
    np.testing.assert_array_equal(loaded @ x, op @ x)


def test_other_widths_and_the_transpose_take_a_stored_search_unless_the_budget_is_0():
    matrix, problem = matrix_of(seed=99), Problem("product", FLOAT32, 40)
    stored = tw.sparse.tune(matrix.T, "cpu", columns=40, trials=3, budget=300)._library.searched[problem]
    for options, expected in ({"trials": 1}, {problem: stored}), ({"budget": 0}, {}):
        transpose = tw.sparse.tune(matrix, "cpu", **options).T
        assert_near(transpose @ (x := vector((42, 40), np.float32)), matrix.toarray().T @ x, np.float32)
        assert transpose._library.searched == expected


def test_a_saved_configuration_is_never_more_than_a_choice():
    saved = tw.sparse.tune(matrix := matrix_of(), "cpu", budget=0)._saved()
    saved.facts["blocks"] = [[False, "product", "float32", 32, False, {"stack": "1; abort()"}]]
    assert_near(
        saved.restore(None, None, True) @ (x := vector((50, 32), np.float32)),
        matrix.toarray() @ x,
        np.float32,
    )
    saved.facts["blocks"] = [[False, "../product", "float32", 32, False, None]]
    with pytest.raises(tw.FileError):
        saved.restore(None, None, True)


def test_mkl_is_called_rightly_as_a_peer():
    from tilewright.baselines import mkl

    if mkl.library() is None:
        need_module("mkl")
    op, x, y = (
        tw.sparse.tune(matrix := matrix_of(), "cpu", budget=0),
        vector((50, 8), np.float32),
        np.empty((42, 8), np.float32),
    )
    for _ in mkl.products(op._matrix, x, y):
        assert_near(y, matrix.toarray() @ x, np.float32)
        y[:] = 9
