"""A sparse operator stands in for its SciPy matrix."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as la
from helpers.support import need_device, need_module, vector
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw


def pair(dtype=np.float64, shape=(5, 7), seed=0, device="cpu"):
    matrix = sp.random_array(shape, density=0.5, dtype=dtype, rng=seed, format="csr")
    return tw.sparse.tune(matrix, device, budget=0), matrix


EXPRESSIONS = [
    "A.dot(x)",
    "A * x",
    "y @ A",
    "y.tolist() @ A",
    "np.asfortranarray([y, 2 * y]) @ A",
    "A.T @ y",
    "(2 * A) @ x",
    "(A * np.float64(0.5)) @ x",
    "(A / 4 - B) @ x",
    "(-A + 1j * B) @ x",
    "y @ (A + B + A)",
    "(A + sparse) @ x",
    "(dense - A) @ x",
    "(A @ B.T) @ y",
    "(A @ sparse.T).toarray()",
    "(sparse.T @ A).toarray()",
    "A.diagonal()",
    "(3 * A - B).diagonal(1)",
    "(A + 2j * B).T.tocsr().toarray()",
]


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_expressions_give_what_the_matrix_does(dtype):
    (A, matrix_a), (B, matrix_b) = pair(dtype), pair(dtype, seed=1)
    names = {
        "np": np,
        "x": vector(7, dtype),
        "y": vector(5, dtype),
        "sparse": matrix_b,
        "dense": matrix_b.toarray(),
    }
    for text in EXPRESSIONS:
        expected = eval(text.replace("A * x", "A @ x"), names | {"A": matrix_a, "B": matrix_b})
        assert_allclose(eval(text, names | {"A": A, "B": B}), expected, rtol=1e-12, atol=1e-14, err_msg=text)
    combined, dense = (1 + 2j) * A - B, (1 + 2j) * matrix_a.toarray() - matrix_b.toarray()
    assert_allclose(A.H @ names["y"], matrix_a.conj().T @ names["y"])
    assert_allclose(combined.H @ names["y"], dense.conj().T @ names["y"])
    assert_allclose(combined.H.H.tocsr().toarray(), dense)
    assert_allclose(pickle.loads(pickle.dumps(combined)).rmatvec(names["y"]), dense.conj().T @ names["y"])


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_scipys_functions_take_it(dtype):
    matrix = sp.diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=(40, 40)).tocsr().astype(dtype)
    op, v = tw.sparse.tune(matrix, "cpu", budget=0), np.ones(40, dtype)
    assert la.aslinearoperator(op) is op
    assert_allclose(la.expm_multiply(op, v, traceA=matrix.trace()), la.expm_multiply(matrix, v), rtol=1e-4)
    assert 3 <= la.onenormest(op) <= 4.001
    assert_allclose((op**2) @ v, matrix @ (matrix @ v))


@pytest.mark.parametrize("of_matrix", ["float32", "float64", "complex64"])
def test_x_is_widened_as_scipy_widens_it(of_matrix, device):
    op, matrix = pair(of_matrix, device=device)
    of_x = (
        ["bool", "int8", "int64", "float32", ">f8", "complex64"] if device == "cpu" else ["int8", "float64"]
    )
    for dtype in of_x:
        x = (5 * vector(7, "complex128" if "complex" in dtype else "float64")).astype(dtype)
        expected = matrix @ x.astype(x.dtype.newbyteorder("="))
        assert (op @ x).dtype == expected.dtype
        assert_allclose(op @ x, expected, atol=30 * np.finfo(expected.dtype).eps * 5)


def test_new_values_reach_every_operator_that_was_derived():
    op, matrix = pair(np.float32)
    x, y, doubled = vector(7), vector(5), 2 * op
    for _ in range(2):
        assert_allclose(
            [*(op @ x), *(y @ op), *(doubled @ x)], [*(matrix @ x), *(y @ matrix), *(2 * matrix @ x)]
        )
        matrix.data += 1
        op.update_values(matrix.data)


def test_tocsr_is_a_copy():
    op, matrix = pair()
    op.tocsr().data[:] = 0
    assert_array_equal(op.tocsr().toarray(), matrix.toarray())


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_tensors_stay_tensors_and_keep_their_gradients(place):
    torch = need_module("torch")
    op, matrix = pair(device=need_device(place))
    dense, x = torch.tensor(matrix.toarray(), device=place), torch.randn(7, device=place, requires_grad=True)
    for function in lambda x: op @ x, torch.compile(lambda x: op @ x, fullgraph=True, backend="aot_eager"):
        torch.testing.assert_close(function(x), dense @ x.double())
        torch.testing.assert_close(*torch.autograd.grad(function(x).sum(), x), dense.sum(0).float())
    torch.testing.assert_close((3 * op - op) @ x.detach(), 2 * dense @ x.detach().double())
    torch.testing.assert_close(dense.T @ op, dense.T @ dense)


@pytest.mark.slow
def test_combinations_compile_whole():
    torch = need_module("torch")
    op, matrix = pair(np.complex128, (5, 5))
    dense, x = torch.tensor(matrix.toarray()), torch.randn(5, dtype=torch.complex128)
    function = torch.compile(
        lambda x: ((2 * op + op.T) @ x, op.H @ x, x @ -op, op.dot(x)), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(function(x), ((2 * dense + dense.T) @ x, dense.mH @ x, x @ -dense, dense @ x))


def test_shapes_that_do_not_fit_are_refused():
    (op, _), (other, _) = pair(), pair(shape=(7, 5))
    for call, message in [
        (lambda: np.ones(7) @ op, "last axis of 5"),
        (lambda: op + other, "cannot add"),
        (lambda: op @ op.tocsr(), "cannot multiply"),
        (lambda: op(np.ones(7), beta=np.zeros(2)), "beta must be"),
    ]:
        with pytest.raises(tw.InputError, match=message):
            call()
