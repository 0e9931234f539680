"""`tw.compile`, as a user meets it."""

import logging
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.special
from helpers.expressions import arrays_for, product, softmax

import tilewright as tw
from tilewright import te
from tilewright.runtime.registry import open_device
from tilewright.te.auto.examples import problem_of
from tilewright.te.auto.task import ExpressionTask
from tilewright.tuning.search import problem_record
from tilewright.tuning.store import open_store
from tilewright.tuning.strategies.warm_start import find_similar


@pytest.fixture(autouse=True)
def _the_first_guess_stands(caplog):
    yield
    assert not [each for each in caplog.get_records("call") if each.levelno >= logging.WARNING]


def test_the_printed_schedule_builds_the_same_kernel(device):
    for tensors in softmax(100, 300), product(70, 90, 110):
        f, scope = tw.compile(tensors, device, budget=0), {}
        exec(str(f.schedule), scope)
        assert tw.build(scope["schedule"](*tensors), tensors, device).source == f.source
        assert tw.build(f.schedule(*tensors), tensors, device).source == f.source


def test_any_name_stays_text():
    names = "s", "class", "a\nraise SystemExit", "", "2", "te", "s"
    stages = [te.placeholder((9, 300), name=names[0])]
    for name in names[1:]:
        k, last = te.reduce_axis((0, 300), name), stages[-1]
        stages.append(te.compute((9, 300), lambda i, j, k=k, last=last: te.max(last[i, k] - j, axis=k), name))
    f, scope = tw.compile([stages[0], stages[-1]], "cpu", budget=0), {}
    exec(str(f.schedule), scope)
    assert isinstance(scope["schedule"](stages[0], stages[-1]), te.Schedule)


def test_sizes_may_differ_from_the_example(device):
    m, n, k = map(te.var, "mnk")
    f = tw.compile(product(m, n, k), device, budget=0, example={m: 128, "n": 128, k: 64})
    g = tw.compile(softmax(m, n), device, budget=0)
    for sizes in (128, 128, 64), (1, 1, 1), (131, 70, 9), (5, 300, 0), (0, 4, 4):
        a, b, c = arrays_for(product(*sizes))
        f(a, b, c)
        np.testing.assert_array_equal(c, a @ b)
        g(c, d := np.empty_like(c))
        np.testing.assert_allclose(d, scipy.special.softmax(c, 1) if c.size else c, rtol=1e-5)


def test_scalars_and_a_sparse_matrix_whose_indices_are_checked(device):
    n, count, scale = te.var("n"), te.var("count"), te.var("scale", "float32")
    starts, columns = te.placeholder(n + 1, "int32", "starts"), te.placeholder(count, "int32", "columns")
    values, x = te.placeholder(count, name="values"), te.placeholder(n, name="x")

    def row(i):
        k = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(scale * values[k] * x[columns[k]], axis=k)

    f = tw.compile([scale, starts, columns, values, x, te.compute(n, row)], device, budget=0)
    matrix, y = (
        sp.random_array((90, 90), density=0.1, format="csr", dtype=np.float32, rng=0),
        np.empty(90, "float32"),
    )
    f(3, matrix.indptr, matrix.indices, matrix.data, np.ones_like(y), y)
    np.testing.assert_allclose(y, 3 * matrix.sum(1), rtol=1e-5)
    with pytest.raises(tw.InputError, match="out of bounds"):
        f(3, matrix.indptr, matrix.indices + 90, matrix.data, np.ones_like(y), y)


def test_a_search_is_stored_and_a_similar_expression_starts_from_it(device):
    f = tw.compile(product(96, 128, 64), device, budget=100, trials=3)
    assert [trial.status for trial in f.tuning.trials] == ["ok"] * 3
    a, b, c = arrays_for(product(96, 128, 64))
    pickle.loads(pickle.dumps(f))(a, b, c)
    np.testing.assert_array_equal(c, a @ b)
    again = tw.compile(product(96, 128, 64), device, budget=100, trials=3)
    assert (again.tuning.new_trials, str(again.schedule)) == (0, str(f.schedule))
    for tensors, count in (product(100, 64, 200), 1), (softmax(96, 128), 0):
        task = ExpressionTask(problem_of(tensors, None), info := open_device(device).info, 0, "f")
        with open_store() as store:
            assert len(find_similar(store, problem_record(task, info))) == count
    assert "C (96 x 128)" in f._repr_html_()


def test_a_product_of_terms_that_overflows_in_another_order_keeps_its_own(caplog):
    multiply = te.comm_reducer(lambda a, b: a * b, lambda dtype: te.const(1, dtype))
    A, k = te.placeholder(4096, name="A"), te.reduce_axis((0, 4096))
    a = np.resize(np.float32([256, 1 / 256]), 4096)
    f = tw.compile([A, te.compute((), lambda: multiply(A[k], axis=k))], "cpu", budget=0, example={A: a})
    f(a, result := np.empty((), "float32"))
    assert result == 1
    assert "plain schedule" in caplog.text
    caplog.clear()


A, B = softmax(n := te.var("n"), 8)


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        (B, {}, "must be the list"),
        ([A], {}, "only placeholders"),
        ([B], {}, "the placeholder A is read"),
        ([A, te.compute(n, lambda i: A[i, 8])], {}, "out of bounds"),
        ([A, te.compute(9, lambda i: A[i, 0])], {"example": {n: 4}}, "out of bounds"),
        ([A, te.compute(n, lambda i: A[i, 0] * te.var("t", "float32"))], {}, "the var t is used"),
        ([A, B], {"example": [3]}, "must be a dict"),
        ([A, B], {"example": {"m": 3}}, "is no var and no input; there are n, A"),
        ([A, B], {"example": {n: 2.5}}, "must be a whole number"),
        ([A, B], {"example": {n: -2}}, "must not be negative"),
        ([A, B], {"example": {n: 1 << 50}}, "needs about"),
        ([A, B], {"example": {A: np.ones((3, 8))}}, r"must be float32 of shape \(3, 8\)"),
        ([A, B], {"budget": -1}, "budget must be"),
    ],
)
def test_bad_input_is_explained(tensors, options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.compile(tensors, "cpu", **{"budget": 0, **options})


def reduced_rows(combine, identity, term, data, dtype):
    """The first value of a reducer over each row: compiled, and as written."""
    A, k = te.placeholder(data.shape, data.dtype.name), te.reduce_axis((0, data.shape[1]))
    reducer = te.comm_reducer(combine, identity)
    B = te.compute(len(data), lambda i: reducer(term(A[i, k], k.var), axis=k))
    B = B[0] if isinstance(B, tuple | list) else B
    results = np.zeros((2, len(data)), dtype)
    tw.compile([A, B], "cpu", budget=0)(data, results[0])
    tw.build(te.create_schedule(B.op), [A, B], "cpu")(data, results[1])
    return results


@pytest.mark.parametrize(("step", "limit"), [(100, 32767), (1, 100)])
def test_a_sum_that_saturates_keeps_its_order(step, limit):
    data = np.tile(np.repeat(np.int8([1, -1]), [600, 424]), (8, 1))
    compiled, written = reduced_rows(
        lambda x, y: te.max(te.min(x + y, limit), -limit),
        lambda dtype: te.const(0, dtype),
        lambda x, k: te.if_then_else(x > 0, step, -step),
        data,
        "int32",
    )
    np.testing.assert_array_equal(compiled, written)


def test_ties_and_nans_go_as_the_reducer_was_written():
    data = np.zeros((8, 1024), np.float32)
    data[:, [5, 256]], data[4:, 500] = 1, np.nan
    compiled, written = reduced_rows(
        lambda x, y: [te.if_then_else(x[1] >= y[1], *pair) for pair in zip(x, y, strict=True)],
        lambda index, value: (te.const(-1, index), te.min_value(value)),
        lambda x, k: (k, x),
        data,
        "int32",
    )
    assert compiled.tolist() == written.tolist() == [5] * 4 + [501] * 4


def test_sizes_that_cannot_all_be_equal_need_no_example():
    n, m = te.var("n"), te.var("m")
    A = te.placeholder(n)
    pairs, out = te.compute(m, lambda i: A[2 * i] + A[2 * i + 1]), np.zeros(2, "float32")
    tw.compile([A, pairs], "cpu", budget=0)(np.arange(4, dtype="float32"), out)
    assert out.tolist() == [1, 5]
    tw.compile([A, te.compute(n - 2047, lambda i: A[i + 2047])], "cpu", budget=0)(
        np.arange(2049, dtype="float32"), out
    )
    assert out.tolist() == [2047, 2048]
    with pytest.raises(tw.InputError, match="at n = 1000; example= chooses"):
        tw.compile([A, te.compute(1, lambda i: A[10**7])], "cpu", budget=0)


def test_an_example_gives_a_size_through_a_sum():
    n = te.var("n")
    A = te.placeholder(n + 1)
    assert problem_of([A, te.compute(n, lambda i: A[i + 1])], {A: np.ones(51, "float32")}).values == {
        n.node: 50
    }


def test_stages_too_large_for_memory_are_refused():
    A, k = te.placeholder(400_000), te.reduce_axis((0, 400_000))
    outer = te.compute((400_000, 400_000), lambda i, j: te.sum(A[k] * A[i] * A[j], axis=k))
    with pytest.raises(tw.InputError, match="needs"):
        tw.compile([A, te.compute(4, lambda i: outer[i, 0] + outer[0, i])], "cpu", budget=0)
