import itertools
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.ragged import RaggedArray, plan_gemv
from tilewright.ragged.operands import gathered


def zeros(*shapes, dtype=np.float32):
    return RaggedArray([np.zeros(shape, dtype) for shape in shapes], "cpu")


def arguments(**changes):
    a, x, y = zeros((2, 3), (2, 4), (5, 3)), zeros(3, 4), zeros(5, 2)
    return {
        "alpha": 1,
        "A": a,
        "A_js": [[2], [0, 1]],
        "X": x,
        "X_js": [[0], [0, 1]],
        "beta": 0,
        "Y": y,
    } | changes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"A_js": [[2], [0, 3]]}, "output 1, term 1: index 3 in A_js is out of range, since A has 3 items"),
        ({"X_js": [[0], [-1, 1]]}, "output 1, term 0: index -1 in X_js is out of range"),
        ({"A_js": [[2], [0, 2**63]]}, "whole numbers of 64 bits|output 1, term 1"),
        (
            {"A_js": [[2], [2, 1]]},
            r"output 1, term 0: A\[2\] has shape \(5, 3\), and the output has length 2",
        ),
        (
            {"X_js": [[0], [0, 0]]},
            r"output 1, term 1: A\[1\] has shape \(2, 4\), and X\[0\] has shape \(3,\)",
        ),
        ({"X": zeros((3, 2), 4)}, "output 0, term 0: .* must be a vector or one column"),
        ({"X_js": [[0], [0]]}, "output 1 has 1 terms in X_js, and 2 in A_js"),
        ({"A_js": [[2]]}, "A_js has indices for 1 outputs, and Y has 2"),
        ({"A_js": [[2.0], [0, 1]]}, "A_js must hold whole numbers"),
        ({"A_js": None}, "A_js must have a list of indices for each output"),
        ({"Y": zeros(5, (2, 2))}, r"output 1 has shape \(2, 2\)"),
        ({"Y_in": zeros(5, 3)}, r"output 1 has shape \(2,\), and Y_in\[1\] has \(3,\)"),
        ({"Y": zeros(5, 2, dtype=float)}, "A is float32 and Y is float64"),
        ({"X": zeros(3, 4, dtype=int)}, "X holds int64"),
        ({"A": [np.zeros((2, 3))]}, "A must be a RaggedArray"),
        ({"Y": RaggedArray.from_buffer(np.frombuffer(bytes(28), "f4"), shapes=[5, 2])}, "Y is read-only"),
        ({"alpha": [1, 2, 3]}, "alpha must be a number, or one for each of 2 outputs"),
        ({"gamma": [0, 1e39]}, "gamma of output 1 is 1e.39, which is not a finite float32"),
        ({"beta": "1"}, "beta must hold real numbers"),
        ({"design": "fastest"}, "unknown design 'fastest'"),
        ({"design": "simt"}, "has no simt engine"),
        ({"design": "vector | group size=3"}, "size must be a power of two"),
        ({"design": "vector | group size=4;exit"}, "cannot read the design"),
        ({"design": "vector | group | group | group"}, "is for 3 classes, and the plan has 2"),
        ({"design": "thread", "group_size": 8}, "has no groups"),
        ({"group_size": 12}, "group_size must be a power of two"),
        ({"device": "opencl"}, "the arrays are on cpu"),
        ({"queue": 3}, "queue must be a pyopencl.CommandQueue"),
        ({"budget": -1}, "budget"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(tw.InputError, match=message):
        plan_gemv(**arguments(**changes))


@pytest.mark.parametrize(
    ("a_start", "x_start", "y_starts", "y_in_starts", "message"),
    [
        (0, 6, [10, 11], [10, 11], "outputs 0 and 1 overlap"),
        (0, 6, [10, 8], [10, 8], r"output 1, term 0: X\[0\] overlaps output 1"),
        (7, 0, [12, 4], [12, 4], r"output 1, term 0: A\[0\] overlaps output 0"),
        (0, 6, [10, 12], [12, 10], r"Y_in\[0\] overlaps output 1"),
        (0, 6, [10, 13], [11, 13], r"Y_in\[0\] overlaps output 0"),
    ],
)
def test_overlaps_are_found_through_any_view(a_start, x_start, y_starts, y_in_starts, message):
    flat = np.zeros(20)
    a, x = (
        RaggedArray.from_buffer(flat[a_start:], shapes=[(2, 3)]),
        RaggedArray.from_buffer(flat, [x_start], [3]),
    )
    y, y_in = (
        RaggedArray.from_buffer(flat[1:], np.subtract(each, 1), [2, 2]) for each in (y_starts, y_in_starts)
    )
    with pytest.raises(tw.InputError, match=message):
        plan_gemv(1, a, [[], [0]], x, [[], [0]], 1, y, y_in, budget=0)


@settings(max_examples=150)
@given(
    st.integers(1, 5),
    st.lists(st.tuples(st.integers(20, 45), st.integers(0, 4), st.sampled_from([1, -1])), max_size=4),
)
def test_outputs_of_one_stride_are_refused_exactly_when_an_element_is_shared(stride, outputs):
    written = [start + i * sign * stride for start, size, sign in outputs for i in range(size)]
    starts, sizes, signs = np.array(outputs, int).reshape(-1, 3).T
    y, none = RaggedArray.from_buffer(np.zeros(70), starts, sizes, signs * stride), [[]] * len(outputs)
    with pytest.raises(tw.InputError, match="overlap") if len(set(written)) < len(written) else nullcontext():
        assert len(
            gathered(dict.fromkeys(["A", "X", "Y", "Y_in"], y), none, none, (1, 1, 0)).problem.y
        ) == len(y)


STARTS, STRIDES, SIZES = st.integers(60, 90), st.integers(-7, 7), st.integers(0, 4)


@pytest.mark.slow
@settings(max_examples=300)
@given(st.tuples(SIZES, SIZES), st.tuples(*[STARTS] * 4), st.tuples(*[STRIDES] * 5))
def test_a_plan_is_refused_exactly_when_an_element_is_shared(shape, starts, strides):
    flat, (height, width) = np.zeros(150), shape
    a = RaggedArray.from_buffer(flat, starts[:1], [shape], [strides[:2]])
    x = RaggedArray.from_buffer(flat, starts[1:2], [width], strides[2:3])
    y = RaggedArray.from_buffer(flat, starts[2:], [height, 3], strides[3:])
    read = {starts[0] + i * strides[0] + j * strides[1] for i, j in itertools.product(*map(range, shape))}
    read |= {starts[1] + j * strides[2] for j in range(width)}
    written = [starts[2 + k] + i * strides[3 + k] for k, size in enumerate((height, 3)) for i in range(size)]
    given = {"A": a, "X": x, "Y": y, "Y_in": y}, [[0], []], [[0], []], (1, 1, 0)
    if len(set(written)) == len(written) and read.isdisjoint(written):
        assert len(gathered(*given).problem.y) == 2
    else:
        with pytest.raises(tw.InputError, match="overlap"):
            gathered(*given)
