"""Operators under autograd."""

import gc
import weakref

import numpy as np
import pytest
from helpers.support import vector
from helpers.torch_cases import (
    M,
    N,
    arguments,
    assert_gradients,
    compiled,
    expected,
    gemm,
    new_gemm,
    sparse,
)

import tilewright as tw


@pytest.mark.parametrize(("dtype", "shape"), [(np.float64, (7,)), (np.complex128, (7, 3))])
def test_the_gradient_of_a_sparse_product(torch, place, maybe_compiled, dtype, shape):
    op, dense = sparse(place, dtype)
    x = dense.new_tensor(vector(shape, dtype)).requires_grad_()
    result = maybe_compiled(lambda x: op.T @ op(x, alpha=2.0).mul_(3))(x)
    assert_gradients(result, 6 * dense.T @ dense @ x, x)


def test_new_values_between_a_product_and_its_gradient_are_refused(torch, place, maybe_compiled):
    op, dense = sparse(place)
    x, function = dense.new_ones(7).requires_grad_(), maybe_compiled(lambda x: op @ x)
    for _ in range(10):
        before = function(x)
        op.update_values(-dense[dense != 0])
        dense = -dense
        assert_gradients(function(x), dense @ x, x)
        with pytest.raises(tw.InputError, match="update_values has changed the operator"):
            before.sum().backward()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("kind", "places"),
    [
        ("plain", [0, 1]),
        ("plain", [0]),
        ("by_column", [1]),
        ("half", [0, 1]),
        ("gelu", [0, 1, 2]),
        ("sliced", [0]),
    ],
)
def test_the_gradients_of_dense_products(torch, place, maybe_compiled, kind, places):
    mm, given = gemm(kind, place), arguments(kind, place)
    inputs = [given[i].requires_grad_() for i in places]
    result = maybe_compiled(lambda *given: mm(*given).add_(1))(*given)
    assert_gradients(result, expected(kind, *given) + 1, inputs, 0.06 if kind == "half" else 1e-4)


@pytest.mark.slow
def test_gradients_over_a_range_of_m(torch, place, maybe_compiled):
    mm = gemm("ranged", place)
    function = maybe_compiled(lambda a, b: mm(a, b))
    for m in (M, 17, 19, 0):
        given = [each.requires_grad_() for each in arguments("ranged", place, m)]
        assert_gradients(function(*given), expected("ranged", *given), given)


@pytest.mark.slow
def test_gradients_through_inductor(torch, place):
    mm, (op, dense), given = gemm("gelu", place), sparse(place, np.float32), arguments("gelu", place)
    for each in given:
        each.requires_grad_()
    result = compiled(lambda *given: op @ mm(*given)[:7], "inductor")(*given)
    assert_gradients(result, dense @ expected("gelu", *given)[:7], given)


def test_a_result_keeps_its_operator_until_it_goes_unless_compiled(torch):
    mm, (a, b) = new_gemm("plain"), arguments("plain")
    gone, c = weakref.ref(mm), mm(a.requires_grad_(), b)
    of_compiled = compiled(lambda mm: mm(a, b))(mm)
    del mm
    assert_gradients(c, expected("plain", a, b), a)
    del c
    gc.collect()
    assert gone() is None
    with pytest.raises(tw.InputError, match="operator has been dropped"):
        of_compiled.sum().backward()


@pytest.mark.slow
def test_an_argument_that_has_no_gradient_is_named(torch, maybe_compiled):
    def wanting(tensor):
        return tensor.clone().requires_grad_()

    (op, _), x, y = sparse(), torch.ones(7).double(), torch.ones(5).double()
    plain, blocked, scaled, sliced, listed = map(
        arguments, ("plain", "blocked", "scaled", "sliced", "listed")
    )
    for operator, given, name in [
        (op, (wanting(x), y), "x"),
        (op, (x, wanting(y), 1.0, 2.0), "out"),
        (op, (wanting(x), None, wanting(x[0])), "alpha"),
        (gemm("plain"), (plain[0], wanting(plain[1]), torch.ones(M, N)), "b"),
        (gemm("plain"), (*plain, wanting(torch.ones(M, N))), "out"),
        (gemm("blocked"), (wanting(blocked[0]), blocked[1]), "a"),
        (gemm("scaled"), (*scaled[:3], wanting(scaled[3])), "per_token_scale"),
        (gemm("sliced"), (wanting(sliced[0]), wanting(sliced[1]), sliced[2]), "b"),
        (gemm("listed"), (listed[0], [*listed[1][:3], wanting(listed[1][3])]), r"b\[3\]"),
    ]:
        torch.compiler.reset()
        function = maybe_compiled(lambda operator, given: operator(*given))
        with pytest.raises(tw.InputError, match=rf"^{name} requires grad.*pass {name}\.detach"):
            function(operator, given)
    with torch.no_grad():
        function(operator, given)


def test_other_kinds_of_derivative_fail_clearly(torch, maybe_compiled):
    (op, _), x, forward_ad = sparse(), torch.ones(7).double(), torch.autograd.forward_ad

    def dual(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(op @ forward_ad.make_dual(x, x)).tangent

    for call in (
        dual,
        lambda x: torch.func.jvp(op, (x,), (x,)),
        lambda x: torch.func.grad(lambda x: (op @ x).sum())(x),
        lambda x: torch.vmap(lambda x: op @ x)(x[None]),
    ):
        # The compiler quotes our error in its own.
        with pytest.raises((tw.InputError, RuntimeError), match=r"forward mode|torch\.vmap"):
            maybe_compiled(call)(x)


@pytest.mark.parametrize("backend", [None, "eager"])
def test_a_second_derivative_is_refused(torch, backend):
    mm, (a, b) = gemm("plain"), arguments("plain")
    c = (compiled(lambda a, b: mm(a, b), backend) if backend else mm)(a.requires_grad_(), b.requires_grad_())
    with pytest.raises(tw.InputError, match="no second derivative"):
        torch.autograd.grad(c.sum(), a, create_graph=True)
