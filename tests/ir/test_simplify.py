import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.ir.arithmetic import evaluate
from tilewright.ir.expr import Binary, Select, Var, binary, const, loop_var
from tilewright.ir.linear import linear
from tilewright.ir.simplify import Simplifier
from tilewright.ir.text import expr_text
from tilewright.te.tensor.expr import Expr

N = Var("n")
I, J, K = loop_var("i", const(4)), loop_var("j", const(6)), loop_var("k", N)  # noqa: E741
POINTS = [
    {I: i, J: j, N: n, K: k} for i, j, n in itertools.product(range(4), range(6), (1, 2, 5)) for k in range(n)
]
NUMBERS = st.sampled_from([-4, -1, 0, 1, 2, 3, 4, 6, 8, 12]).map(const)


def comparisons(values):
    return st.builds(Binary, st.sampled_from(["<", "<=", "==", "!="]), values, values)


def larger(values):
    with_constant = st.builds(Binary, st.sampled_from(["*", "*", "//", "%", ">>", "&"]), values, NUMBERS)
    ops = st.sampled_from(["+", "+", "-", "*", "//", "%", "min", "max", "div", "rem"])
    return (
        with_constant
        | st.builds(Binary, ops, values, values)
        | st.builds(Select, comparisons(values), values, values)
    )


INDICES = st.recursive(st.sampled_from([I, J, K, N]) | NUMBERS, larger, max_leaves=8)


def simplifier():
    return Simplifier([linear(N)])


@settings(max_examples=400)
@given(INDICES | comparisons(INDICES), comparisons(INDICES))
def test_simplifying_keeps_every_value_where_the_assumption_holds(expr, assumption):
    simplify = simplifier()
    plain, narrowed = simplify(expr), simplify.assuming(simplify(assumption))(expr)
    for point in POINTS:
        assert evaluate(plain, point) == evaluate(expr, point)
        assert not evaluate(assumption, point) or evaluate(narrowed, point) == evaluate(expr, point)


@settings(max_examples=300)
@given(INDICES)
def test_bounds_hold_every_value(expr):
    simplify = simplifier()
    low, high = simplify.bounds(linear(simplify(expr)))
    assert all(low <= evaluate(expr, point) <= high for point in POINTS)


@pytest.mark.parametrize(
    ("written", "simplest"),
    [
        (lambda i, j, k, n: (j * 4 + i) // 4, "j"),
        (lambda i, j, k, n: (j * 4 + i) % 8, "j % 2 * 4 + i"),
        (lambda i, j, k, n: k // 3 * 3 + k % 3, "k"),
        (lambda i, j, k, n: j // n * n + j % n, "j"),
        (lambda i, j, k, n: k // 2 // 3, "k // 6"),
        (lambda i, j, k, n: (i + 1) * (n + 1) - i * n, "i + n + 1"),
        (lambda i, j, k, n: k < n, "True"),
        (lambda i, j, k, n: n <= (n + 7) // 8 * 8, "True"),
        (lambda i, j, k, n: j * 4 + i >= 24, "False"),
        (lambda i, j, k, n: i * 4 + 4 < 12, "i < 2"),
    ],
)
def test_what_a_schedule_leaves_behind_is_cleaned_up(written, simplest):
    assert expr_text(simplifier()(written(*map(Expr, (I, J, K, N))).node)) == simplest


def test_floats_are_not_rearranged():
    x = Var("x", "float32")
    kept = Binary("-", Binary("*", x, const(0, "float32")), Binary("*", x, const(0, "float32")))
    assert Simplifier()(kept) is kept
    assert Simplifier()(binary("-", I, I)) is const(0)
