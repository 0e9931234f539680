import numpy as np
import pytest
from helpers.scheduling import run, whole_numbers

import tilewright as tw
from tilewright import te


def test_operators_on_whole_tensors_are_numpys():
    def results(a, b, j):
        floats = [a + b, 2 - a, np.float32(3) * b, a / (b * b + 1), -a, a[1, 0, 2] * b, a // 3, b % 3]
        return [*floats, (j << 2) | 1, ~j & j >> 1, 5 ^ j, (a + j.astype("float32")).astype("int8")]

    arrays = whole_numbers(2, 1, 4), whole_numbers(3, 1, seed=1), whole_numbers(4, dtype="int32")
    inputs = [te.placeholder(each.shape, each.dtype) for each in arrays]
    outputs = results(*inputs)
    got = run(te.create_schedule([each.op for each in outputs]), inputs + outputs, "cpu", *arrays)
    for actual, expected in zip(got, results(*arrays), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)


def test_a_size_that_is_a_var_does_not_stretch():
    A, B = (te.placeholder(te.var(name)) for name in "nm")
    C = A + B
    s, ones = te.create_schedule(C.op), np.ones(3, "float32")
    assert run(s, [A, B, C], "cpu", ones, ones, shapes=[3]).tolist() == [2] * 3
    with pytest.raises(tw.InputError, match="out of bounds"):
        run(s, [A, B, C], "cpu", ones, ones[:1], shapes=[3])


def test_a_tensor_of_no_dimensions_is_its_element_unless_it_has_a_tag():
    A, S = te.placeholder(3), te.placeholder(())
    T = te.compute((), lambda: S * 2, tag="comm_reduce")
    assert T.op.input_tensors == [S]
    assert te.compute(3, lambda i: A[i] * T).op.input_tensors == [A, T]
    assert (T / 3).op.input_tensors == [T]
    assert (S + A).shape == (3,)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda A: A + te.placeholder(2), r"add cannot broadcast the shapes \[2, 3\] and \[2\]"),
        (lambda A: te.compute((2, 3), lambda i, j: A[i, j] + A), "A is a whole tensor"),
        (lambda A: te.compute((2, 3), lambda i, j: A * 2), "is a whole tensor"),
        (lambda A: max(A, A), "A is a whole tensor"),
        (lambda A: A + np.ones(3), "not ndarray"),
        (lambda A: A.astype("int32") / 2, "divides integers"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(tw.InputError, match=message):
        mistake(te.placeholder((2, 3), name="A"))
