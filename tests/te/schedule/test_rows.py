"""The primitives that save a CPU's memory traffic along rows: the pragma in_place, and prefetch's `along`."""

import numpy as np
import pytest
from helpers.scheduling import BX, row_reduction, run, two_stages, whole_numbers

import tilewright as tw
from tilewright import te


def by_rows(*stages):
    """The first stages are computed for each row of the last, which asks to compute in place."""
    *others, out = stages
    s = te.create_schedule(out.op)
    for each in others:
        s[each].compute_at(s[out], out.op.axis[0])
    s[out].parallel(out.op.axis[0])
    s[out].pragma(out.op.axis[1], "in_place")
    return s


@pytest.mark.parametrize("shape", [(5, 37), (5, 3, 7), (5, 1, 7), (5, te.var("n"))], ids=str)
def test_in_place_needs_no_temporary(shape):
    _, A, B, C = two_stages(*shape)
    s, a = by_rows(B, C), whole_numbers(*(each if isinstance(each, int) else 19 for each in shape))
    s[C].vectorize(C.op.axis[-1])
    assert "allocate" not in tw.lower(s, [A, C])
    np.testing.assert_array_equal(run(s, [A, C], "cpu", a, shapes=[a.shape]), (a + 1) * 2)


def test_in_place_leaves_an_input_that_is_also_the_output_to_be_read():
    _, A, B, _ = two_stages(4, 20)
    C = te.compute(A.shape, lambda i, j: B[i, j] * A[i, 19 - j])
    a = whole_numbers(4, 20)
    expected = (a + 1) * a[:, ::-1]
    tw.build(by_rows(B, C), [A, C])(a, a)
    np.testing.assert_array_equal(a, expected)


UNSAFE = {
    "a mirrored read": (20, lambda B, i, j: B[i, 19 - j], lambda b: b[:, ::-1]),
    "two reads": (20, lambda B, i, j: B[i, j] - B[i, 0], lambda b: b - b[:, :1]),
    "a shorter result": (10, lambda B, i, j: B[i, 2 * j], lambda b: b[:, ::2]),
    "another type": (20, lambda B, i, j: (B[i, j] * 2).astype("int32"), lambda b: b * 2),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_in_place_does_nothing_where_it_would_change_the_result(name):
    (columns, element, expected), (_, A, B, _) = UNSAFE[name], two_stages(4, 20)
    C = te.compute((4, columns), lambda i, j: element(B, i, j))
    s, a = by_rows(B, C), whole_numbers(4, 20) + 0.5
    assert "allocate" in tw.lower(s, [A, C])
    np.testing.assert_array_equal(run(s, [A, C], "cpu", a), expected(a + 1))


def test_in_place_takes_only_one_of_two_temporaries():
    _, A, B, _ = two_stages(4, 20)
    D = te.compute(A.shape, lambda i, j: A[i, j] * 3)
    C = te.compute(A.shape, lambda i, j: B[i, j] * D[i, j])
    s, a = by_rows(B, D, C), whole_numbers(4, 20)
    assert tw.lower(s, [A, C]).count("allocate") == 1
    np.testing.assert_array_equal(run(s, [A, C], "cpu", a), (a + 1) * a * 3)


def test_in_place_does_nothing_on_a_gpu():
    s, A, B, C = two_stages(4, 20)
    s[B].compute_at(s[C], C.op.axis[0])
    s[C].bind(C.op.axis[0], BX)
    s[C].pragma(C.op.axis[1], "in_place")
    assert "allocate" in tw.lower(s, [A, C])


def test_a_prefetch_along_an_outer_loop_asks_for_the_same_piece_of_a_later_row():
    s, A, B, C = two_stages(6, 32)
    s[B].compute_at(s[C], C.op.axis[0])
    s[B].prefetch(A, s[B].split(B.op.axis[1], 16)[0], 2, along=C.op.axis[0])
    assert "if i < 4:\n                prefetch(A[i + 2, j_outer * 16])" in tw.lower(s, [A, C])
    np.testing.assert_array_equal(run(s, [A, C], "cpu", a := whole_numbers(6, 32)), (a + 1) * 2)


def test_a_prefetch_along_a_loop_that_is_not_around_it_is_refused():
    s, A, B = row_reduction(6, 32)
    s[B].prefetch(A, B.op.axis[0], 1, along=B.op.reduce_axis[0])
    with pytest.raises(tw.ScheduleError, match="along axis k: it is no loop around axis i of B"):
        tw.lower(s, [A, B])
