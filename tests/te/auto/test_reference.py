"""Verification passes every right kernel, and catches one that computes something slightly different."""

import numpy as np
import pytest
from helpers.expressions import argmin, product, softmax

from tilewright import te
from tilewright.runtime.registry import open_device
from tilewright.te.auto import task as tasks
from tilewright.te.auto.examples import problem_of
from tilewright.te.auto.task import ExpressionTask
from tilewright.tuning.verify import WrongResult


def verify(tensors, impostor=None, device="cpu", example=None):
    """Holds the kernel of `impostor` to the reference of `tensors`. Returns its share of the bound."""
    target = open_device(device)
    task = ExpressionTask(problem_of(tensors, example), target.info, 0, "f")
    other = task if impostor is None else ExpressionTask(problem_of(impostor, None), target.info, 0, "f")
    verifier = task.verifier(target)
    return verifier.run(other.load(other.heuristic(), target), verifier.checks)


def row_sums(term, columns, missing=0, dtype="float32"):
    A, k = te.placeholder((8, columns), dtype), te.reduce_axis((0, columns - missing))
    return [A, te.compute(8, lambda i: te.sum(term(A[i, k]), axis=k))]


def elementwise(function, dtype="float32"):
    A = te.placeholder(5000, dtype)
    return [A, te.compute(5000, lambda i: function(A[i]))]


@pytest.mark.parametrize(
    ("term", "columns", "dtype"),
    [
        (lambda x: x * x, 40_000, "float32"),
        (te.exp, 1000, "float32"),
        (te.log, 1000, "float32"),
        (lambda x: 1 / x, 1000, "float64"),
        (lambda x: x, 40, "float16"),
        (lambda x: x, 100_000, "int32"),
    ],
)
def test_one_missing_term_of_a_long_sum_is_caught(term, columns, dtype):
    assert verify(row_sums(term, columns, 0, dtype)) <= 1
    with pytest.raises(WrongResult):
        verify(row_sums(term, columns, 0, dtype), row_sums(term, columns, 1, dtype))


FUNCTIONS = {
    "gelu": lambda x: x * (1 + te.erf(x * 0.70710678)) / 2,
    "sigmoid": te.sigmoid,
    "power": lambda x: te.power(x + 1, x * 3.3),
    "tangent": lambda x: te.tan(x / 3),
    "steps": lambda x: te.floor(x * 10) + 100,
    "remainder": lambda x: (x * 1.1) % 0.55 + 1,
    "select": lambda x: te.if_then_else(x * 0.1 < 0.05, te.exp(x), te.cos(x)),
    "overflow": lambda x: te.exp(x * 40),
    "through integers": lambda x: (x * 10).astype("int32") + 100.0,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_passes_and_one_part_in_ten_thousand_more_does_not(name):
    assert verify(elementwise(FUNCTIONS[name])) <= 1
    with pytest.raises(WrongResult):
        verify(elementwise(FUNCTIONS[name]), elementwise(lambda x: FUNCTIONS[name](x) * 1.0001))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_softmax_passes_in_every_type(dtype, device):
    assert 0 <= verify(softmax(70, 50, dtype), device=device) <= 1


def test_a_large_output_is_compared_where_it_lies(device):
    A, B = softmax(1100, 300)
    wrong = te.compute(B.shape, lambda i, j: te.if_then_else(te.all(i == 700, j == 299), 0.0, B[i, j]))
    assert verify([A, B], device=device) <= 1
    with pytest.raises(WrongResult, match=f"element {700 * 300 + 299} is 0,"):
        verify([A, B], [A, wrong], device)


def test_a_tie_may_go_either_way_and_nothing_else_may():
    A, index, value = tensors = argmin(300, 200)
    assert verify(tensors) <= 1
    with pytest.raises(WrongResult):
        verify(tensors, [A, te.compute(300, lambda i: index[i] ^ 1), value])


def test_the_users_own_inputs_are_the_ones_checked():
    A, B = elementwise(lambda x: te.min(x, 10))
    assert verify([A, B], elementwise(lambda x: x + 0)) == 0
    with pytest.raises(WrongResult):
        verify([A, B], elementwise(lambda x: x + 0), example={A: np.arange(5000, dtype="float32")})


def test_a_long_product_is_checked_on_a_sample_that_has_its_last_row(monkeypatch):
    monkeypatch.setitem(tasks._REFERENCE_WORK, "cpu", 2e4 / open_device("cpu").info.units)
    A, B, C = product(100, 40, 30)

    def spoiled(row):
        return [A, B, te.compute(C.shape, lambda i, j: C[i, j] + (i == row).astype("float32"))]

    assert verify([A, B, C], spoiled(98)) == 0
    with pytest.raises(WrongResult):
        verify([A, B, C], spoiled(99))


def online_softmax(a, b):
    top = te.max(a[0], b[0])
    return top, a[1] * te.exp(a[0] - top) + b[1] * te.exp(b[0] - top)


ONLINE = te.comm_reducer(online_softmax, lambda a, b: (te.min_value(a), te.const(0, b)))
HYPOT = te.comm_reducer(lambda a, b: te.sqrt(a * a + b * b), lambda dtype: te.const(0, dtype))
ROWS = {
    "online softmax": ("float32", lambda A, k: te.compute(64, lambda i: ONLINE((A[i, k], 1.0), axis=k))[1]),
    "hypot": ("float32", lambda A, k: te.compute(64, lambda i: HYPOT(A[i, k], axis=k))),
    "where": (
        "float32",
        lambda A, k: te.compute(64, lambda i: te.sum(A[i, k], k, where=A[i, k] * 0.1 > 0.03)),
    ),
    "sum in 16 bits": ("bfloat16", lambda A, k: te.compute(64, lambda i: te.sum(A[i, k], axis=k))),
    "product in 16 bits": (
        "float16",
        lambda A, k: te.compute(64, lambda i: te.sum(A[i, k] * A[0, k], axis=k)),
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_bound_is_not_so_loose_that_a_tenth_more_passes(name):
    def scaled(factor):
        dtype, rows = ROWS[name]
        A = te.placeholder((64, 1024), dtype)
        B = rows(A, te.reduce_axis((0, 1024)))
        return [A, te.compute(64, lambda i: B[i] * te.const(factor, dtype))]

    assert verify(scaled(1)) <= 1
    with pytest.raises(WrongResult):
        verify(scaled(1), scaled(1.1))


def test_a_tangent_may_be_anything_near_a_pole():
    assert verify(elementwise(lambda x: te.tan(x * te.const(100.1, "bfloat16")), "bfloat16")) <= 1
