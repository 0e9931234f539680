"""`SparseLinear` beside a dense layer with zeros."""

import copy
import io

import pytest
import scipy.sparse as sp
from helpers.torch_cases import assert_close

import tilewright as tw


def pruned(torch):
    """Always with 30 entries."""
    layer = torch.nn.Linear(12, 9)
    layer.weight.detach().view(-1)[torch.randperm(108)[30:]] = 0
    return layer


@pytest.mark.parametrize("shape", [(2, 10, 12), pytest.param((12,), marks=pytest.mark.slow)])
def test_it_computes_and_learns_as_the_dense_layer_does(torch, place, maybe_compiled, shape):
    dense = pruned(torch)
    layer, x = (
        tw.nn.SparseLinear(dense.weight, dense.bias).to(place),
        torch.randn(shape, device=place).requires_grad_(),
    )
    found, expected = maybe_compiled(layer)(x), dense.to(place)(x)
    assert_close(found, expected)
    ours = torch.autograd.grad(found.square().sum(), [x, layer.values, layer.bias])
    of_x, of_weight, of_bias = torch.autograd.grad(expected.square().sum(), [x, dense.weight, dense.bias])
    for each, wanted in zip(ours, (of_x, of_weight[dense.weight != 0], of_bias), strict=True):
        assert_close(each, wanted)


def test_a_checkpoint_brings_its_own_pattern_and_copies_stand_alone(torch):
    first, second, x = pruned(torch), pruned(torch), torch.randn(16, 12)
    layer, other = (tw.nn.SparseLinear(each.weight, each.bias) for each in (first, second))
    torch.save(layer, file := io.BytesIO())
    copies = copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    layer.load_state_dict(other.state_dict())
    assert_close(layer(x), second(x))
    for each in copies:
        assert_close(each(x), first(x))
    assert_close(layer.bfloat16()(x.bfloat16()).float(), second(x), 0.05)
    assert layer(x[:0].bfloat16()).shape == (0, 9)


def test_indices_that_arrive_another_way_are_followed(torch):
    layer, other = (tw.nn.SparseLinear(each) for each in (torch.eye(3), torch.eye(3).flip(0)))
    x = torch.arange(3.0)
    assert_close(torch.func.functional_call(layer, other.state_dict(), x), x.flip(0))
    with pytest.raises(tw.InputError, match="has 9 entries, and the layer has 3"):
        layer.load_state_dict(tw.nn.SparseLinear(torch.ones(3, 3)).state_dict())
    assert_close(layer(x), x)
    layer.col_indices.copy_(other.col_indices)
    assert_close(layer(x), x.flip(0))


def test_any_sparse_matrix_and_refusals(torch):
    matrix, x = sp.random_array((9, 12), density=0.3, rng=0), torch.randn(3, 12, dtype=torch.float64)
    layer = tw.nn.SparseLinear(matrix)
    assert_close(layer(x), x @ torch.tensor(matrix.toarray()).T)
    with pytest.raises(tw.InputError, match="needs a last axis of 12"):
        layer(x.T)
    with pytest.raises(tw.InputError, match="the weight has 9 rows"):
        tw.nn.SparseLinear(matrix, torch.ones(12))
    with pytest.raises(tw.InputError, match="out of the range"):
        layer.load_state_dict(layer.state_dict() | {"col_indices": layer.col_indices + 12})
    with pytest.raises(tw.InputError, match="no valid pattern"):
        layer(x)
