import copy
import subprocess
import sys
import warnings

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg
from helpers.support import (
    assert_product,
    need_device,
    need_module,
    output_of,
    python,
    uneven,
    vector,
    with_lengths,
)

import tilewright as tw
from tilewright.sparse import gallery


def quick(matrix, device="cpu", **options):
    return tw.sparse.tune(matrix, device, budget=0, **options)


def test_a_search_returns_a_right_operator_and_the_same_structure_is_not_searched_again(device):
    matrix = uneven()
    op = tw.sparse.tune(matrix, device, budget=120, trials=6)
    assert {trial.status for trial in op.tuning.trials} <= {"ok", "pruned"}
    assert sum(trial.status == "ok" for trial in op.tuning.trials) == 6
    x = vector(matrix.shape[1])
    assert_product(op @ x, matrix, x)
    again = tw.sparse.tune(-3 * matrix, device, budget=120, trials=6)
    assert (again.tuning.new_trials, again.design) == (0, op.design)
    assert_product(again @ x, -3 * matrix, x)


def test_another_dtype_or_structure_is_another_problem():
    matrix = with_lengths([3, 4], 9)
    for other in (matrix, matrix.astype(np.float32), with_lengths([3, 4], 9, seed=5)):
        assert tw.sparse.tune(other, "cpu", trials=1).tuning.new_trials >= 1


def test_a_budget_too_small_for_a_trial_still_gives_an_operator():
    op = tw.sparse.tune(sp.eye_array(3), "cpu", budget=0.01)
    assert op.tuning.best is None
    np.testing.assert_array_equal(op @ np.arange(3.0), [0, 1, 2])


SHAPES = {
    "no entries": sp.csr_array((5, 7)),
    "no rows": sp.csr_array((0, 7)),
    "no columns": sp.csr_array((5, 0)),
    "nothing": sp.csr_array((0, 0)),
    "one entry": sp.csr_array([[3.0]]),
    "one row": with_lengths([70_000], 70_000),
    "one column": with_lengths([1, 0, 1] * 1000, 1),
    "mostly empty": with_lengths([0] * 5000 + [3] + [0] * 5000, 10),
}


@pytest.mark.parametrize("name", SHAPES)
def test_degenerate_shapes(device, name):
    matrix = SHAPES[name]
    op = quick(matrix, device)
    x, old = vector(matrix.shape[1]), vector(matrix.shape[0])
    assert_product(op(x, out=np.full_like(old, np.nan)), matrix, x)
    assert_product(op(x, out=old.copy(), alpha=2, beta=3), matrix, x, 2, 3, old)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["no entries", "nothing", "one row"])
def test_degenerate_shapes_can_be_searched(name):
    op = tw.sparse.tune(SHAPES[name], "cpu", budget=120, trials=4)
    assert {trial.status for trial in op.tuning.trials} <= {"ok", "pruned"}
    assert op.tuning.best


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_matrix_with_extreme_values_still_tunes(device, dtype):
    limits = np.finfo(dtype)
    matrix = with_lengths([4] * 40, 30, dtype=dtype)
    matrix.data[[0, 4, 8, 9]] = np.nan, np.inf, np.inf, -np.inf
    matrix.data[12:16], matrix.data[16:20] = limits.max, limits.smallest_subnormal
    op = tw.sparse.tune(matrix, device, budget=120, trials=2)
    assert {trial.status for trial in op.tuning.trials} <= {"ok", "pruned"}
    x, ordinary = vector(30, dtype), [0, 1, 2, *range(5, 40)]
    assert_product((op @ x)[ordinary], matrix[ordinary], x)


def test_an_explicit_zero_meets_infinity_as_in_scipy(device):
    matrix = sp.csr_array(([0.0, 1.0, 2.0], [0, 1, 1], [0, 2, 3]), shape=(2, 2))
    np.testing.assert_array_equal(quick(matrix, device) @ np.array([np.inf, 1.0]), [np.nan, 2])


@pytest.mark.parametrize(("shape", "width"), [((4, 4), 4), ((3, 6), 6), ((6, 3), 5), ((5, 5), 3)])
def test_a_dia_matrix_keeps_the_zeros_on_its_diagonals(shape, width):
    offsets = [1, -2, 0, 9]
    data = np.arange(4.0 * width).reshape(4, width)
    zeros = sp.dia_array((data * (data % 2), offsets), shape)
    full = sp.dia_array((data + 1, offsets), shape)
    op, x = quick(zeros), vector(shape[1])
    assert op.nnz == np.count_nonzero(full.toarray())
    assert_product(op @ x, zeros, x)
    op.update_values(full)
    assert_product(op @ x, full, x)


@pytest.mark.parametrize("flavour", ["array", "matrix"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
def test_every_scipy_format(form, flavour):
    matrix, x = with_lengths([2, 0, 5, 1], 6), vector(6)
    assert_product(quick(getattr(sp, f"{form}_{flavour}")(matrix)) @ x, matrix, x)


@pytest.mark.parametrize("index", [np.int32, np.int64])
@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float64])
def test_unsorted_duplicates_are_added_and_the_input_is_unchanged(form, index, dtype):
    values, inner = np.array([100, 1, 100, 5], dtype), np.array([1, 0, 1, 1], index)
    parts = (values, inner, np.array([0, 3, 4], index))
    if form == "coo":
        parts = values, (np.array([0, 0, 0, 1], index), inner)
    matrix = getattr(sp, f"{form}_array")(parts, shape=(2, 2))
    before = copy.deepcopy(vars(matrix))
    op = quick(matrix)
    dense = np.array([[1, 200], [0, 5]])
    np.testing.assert_array_equal(
        op @ np.array([1, 10], op.dtype), (dense.T if form == "csc" else dense) @ [1, 10]
    )
    np.testing.assert_equal(vars(matrix), before)


def test_stale_flags_on_the_input_are_not_trusted():
    matrix = sp.csr_array(([1.0, 2.0, 3.0], [0, 1, 99_999], [0, 3]), shape=(1, 100_000))
    assert matrix.has_canonical_format
    matrix.indices[:] = [1, 99_999, 0]
    assert quick(matrix) @ np.arange(100_000.0) == [1 + 2 * 99_999]


def test_the_operator_does_not_follow_later_changes_to_the_input(tmp_path):
    matrix, x = with_lengths([3, 9, 2], 20), vector(20)
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    original, op = matrix.copy(), quick(matrix)
    matrix.data[:], matrix.indices[:], matrix.indptr[:] = 0, 0, 0
    op.save(tmp_path / "op.twk")
    for operator in (op, tw.load(tmp_path / "op.twk")):
        assert_product(operator @ x, original, x)


@pytest.mark.parametrize(
    ("own", "asked", "working"),
    [
        (bool, None, "f8"),
        ("u8", None, "f8"),
        ("f4", None, "f4"),
        ("f4", "float64", "f8"),
        ("f8", np.float32, "f4"),
    ],
)
def test_working_dtype(own, asked, working):
    op = quick(sp.csr_array(np.eye(2, dtype=own)), dtype=asked)
    np.testing.assert_array_equal(op @ np.array([3, 4], working), np.array([3, 4], working), strict=True)


def corrupted(form, name, value):
    matrix = sp.eye_array(4, format=form)
    getattr(matrix, name)[1] = value
    return matrix


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        (corrupted("csr", "indices", 4), {}, "column index 4, out of the range 0 to 3"),
        (corrupted("csr", "indices", -1), {}, "column index -1"),
        (corrupted("csc", "indices", 10**9), {}, "row index 1000000000"),
        (corrupted("bsr", "indices", 7), {}, "column index 7"),
        (corrupted("coo", "row", 4), {}, "row index 4"),
        (corrupted("csr", "indptr", 3), {}, "never fall"),
        (sp.eye_array(2) * 1j, {"dtype": "float64"}, "drop its imaginary parts"),
        (sp.eye_array(2) * 1e300, {"dtype": "float32"}, "too large for float32"),
        (sp.eye_array(2), {"dtype": "float16"}, "float32 or float64"),
        (sp.eye_array(2), {"dtype": "nonsense"}, "float32 or float64"),
        (sp.coo_array((1, 2**31)), {}, "limit is 2,147,483,647"),
        (sp.coo_array(np.ones(3)), {}, "2 dimensions"),
        (np.eye(2), {}, "not ndarray"),
    ],
)
def test_bad_matrices_get_a_clear_error(matrix, options, message):
    with pytest.raises(tw.InputError, match=message):
        quick(matrix, **options)


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_pytorch_matrices(layout):
    torch = need_module("torch")
    matrix, x = with_lengths([2, 0, 5, 1], 6, dtype=np.float32), vector(6, np.float32)
    dense = torch.tensor(matrix.toarray(), device="cuda" if torch.cuda.is_available() else "cpu")
    with warnings.catch_warnings(action="ignore"):
        blocks = {"blocksize": (2, 3)} if layout[0] == "b" else {}
        tensor = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), **blocks)
    assert_product(quick(tensor) @ x, matrix, x)


def test_cupy_matrices():
    need_device("cuda")
    matrix, x = with_lengths([2, 0, 5, 1], 6), vector(6)
    on_gpu = need_module("cupyx.scipy.sparse", "cupy").csr_matrix(matrix)
    for form in (on_gpu, on_gpu.tocoo(), on_gpu.tocsc()):
        assert_product(quick(form, "cuda") @ x, matrix, x)


def test_it_is_a_linear_operator_for_scipys_solvers(device):
    matrix = sp.diags_array([-1.0, 2.5, -1.0], offsets=[-1, 0, 1], shape=(300, 300))
    op, b = quick(matrix, device), vector(300)
    solution, status = scipy.sparse.linalg.cg(op, b, rtol=1e-12)
    assert status == 0
    np.testing.assert_allclose(matrix @ solution, b, atol=1e-10)
    np.testing.assert_array_equal(
        scipy.sparse.linalg.aslinearoperator(op) @ np.eye(300, 2), matrix @ np.eye(300, 2)
    )


@pytest.mark.parametrize("name", gallery.FAMILIES)
def test_gallery_matrices(name):
    matrix = gallery.generate(name, 0.002)
    x = vector(matrix.shape[1])
    assert_product(quick(matrix) @ x, matrix, x)


SCRIPT = """
import numpy, scipy.sparse, tilewright
print("started")
op = tilewright.sparse.tune(scipy.sparse.eye_array(3), "cpu", budget=60, trials=1)
print(op.tuning.best.status, op @ numpy.ones(3))
"""


@pytest.mark.parametrize("how", ["script", "repl"])
def test_it_needs_no_main_guard(how, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "job.py" if how == "script" else "-i"]
    done = subprocess.run(command, input=SCRIPT, capture_output=True, text=True, timeout=120)
    assert done.stdout == "started\nok [1. 1. 1.]\n"


def test_a_forked_child_can_call_and_make_operators():
    code = """
import os, signal, numpy, scipy.sparse, tilewright
A, x = scipy.sparse.eye_array(500_000), numpy.ones(500_000)
op = tilewright.sparse.tune(A, "cpu", budget=0, threads=2)
op @ x
if os.fork() == 0:
    signal.alarm(20)
    again = tilewright.sparse.tune(A, "cpu", budget=0, threads=2)
    os._exit(int((op @ (again @ x)).sum() != 500_000))
print(os.wait()[1], (op @ x).sum())
"""
    assert output_of(python(code)) == "0 500000.0\n"
