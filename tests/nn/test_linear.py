"""`Linear` and `QuantizedLinear` beside PyTorch's own."""

import copy
import io

import pytest
from helpers.support import FIXTURES
from helpers.torch_cases import assert_close, assert_gradients

import tilewright as tw

K, N = 48, 40


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("shape", [(2, 3, K), (0, K), (K,), (1100, K)])
def test_it_computes_and_trains_as_pytorchs_does(torch, place, maybe_compiled, shape):
    ours, theirs = tw.nn.Linear(K, N, device=place), torch.nn.Linear(K, N, device=place)
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(shape, device=place, requires_grad=True)
    assert_gradients(
        maybe_compiled(ours)(x).relu_(),
        torch.nn.functional.linear(x, ours.weight, ours.bias).relu(),
        [x, *ours.parameters()],
        1e-3,
    )
    with torch.no_grad():
        assert_close(maybe_compiled(ours)(x), theirs(x))
    assert bool(ours._kernels._operators) or not x.numel()


@pytest.mark.slow
def test_it_follows_autocast_types_and_new_parameters(torch, place):
    layer, x = tw.nn.Linear(K, N).to(place), torch.randn(6, K, device=place)
    with torch.autocast(place, torch.bfloat16):
        found, expected = layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias)
    assert_close(found, expected, 2e-2)
    found.sum().backward()
    assert_close(layer.weight.grad, x.sum(0).expand(N, K), 5e-2)
    for dtype, tolerance in (torch.float64, 1e-12), (torch.float16, 3e-3):
        layer.to(dtype)
        assert_close(
            layer(x.to(dtype)), torch.nn.functional.linear(x.to(dtype), layer.weight, layer.bias), tolerance
        )
    layer.weight, layer.bias = torch.nn.Parameter(torch.randn(7, K, device=place)), None
    assert_close(layer(x), x @ layer.weight.T)


def test_second_derivatives_and_transforms_work_and_a_wrong_width_is_named(torch):
    layer, x = tw.nn.Linear(K, N), torch.randn(6, K, requires_grad=True)
    penalties = []
    for y in layer(x), x @ layer.weight.T + layer.bias:
        penalties.append(torch.autograd.grad(y.square().sum(), x, create_graph=True)[0].square().sum())
    assert_close(*(torch.autograd.grad(each, layer.weight) for each in penalties), 1e-3)
    assert_close(torch.vmap(layer)(x), layer(x))
    with pytest.raises(tw.InputError, match="last axis of 48"):
        layer(x[:, 1:])


FORMATS = [("int8", None, 0.02), ("int4", None, 0.12), ("int8", 32, 0.01), ("fp8", None, 0.06)]


def quantized(torch, weights="int8", group_size=None, place="cpu"):
    torch.manual_seed(0)
    dense = torch.nn.Linear(K, N, device=place)
    return dense, tw.nn.QuantizedLinear(dense.weight, dense.bias, weights, group_size=group_size)


def distance(found, expected):
    return float(((found - expected).norm() / expected.norm()).detach())


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(("weights", "group_size", "error"), FORMATS)
def test_a_quantized_layer_is_near_and_passes_gradients_on(
    torch, place, maybe_compiled, weights, group_size, error
):
    (dense, layer), x = (
        quantized(torch, weights, group_size, place),
        torch.randn(2, 3, K, device=place, requires_grad=True),
    )
    with torch.no_grad():
        found = maybe_compiled(layer)(x)
    assert 0 < distance(found, dense(x)) < error
    tracked = maybe_compiled(layer)(x)
    assert torch.equal(tracked, found)
    of_x, of_bias = torch.autograd.grad(tracked.sum(), [x, layer.bias])
    assert_close(of_x, layer.dequantize().sum(0).expand_as(x))
    assert_close(of_bias, torch.full_like(of_bias, 6))


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "group_size", "error"), FORMATS)
def test_a_quantized_layer_changes_type_and_device_and_so_do_its_checkpoints(
    torch, place, weights, group_size, error
):
    (dense, layer), x = quantized(torch, weights, group_size), torch.randn(6, K)
    moved, expected = copy.deepcopy(layer).to(place, torch.bfloat16), dense(x)
    assert distance(moved(x.to(place, torch.bfloat16)).cpu(), expected) < error + 0.01
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    other = tw.nn.QuantizedLinear(
        torch.ones(N, K).half(), torch.ones(N).half(), weights, group_size=group_size
    )
    other.load_state_dict(moved.state_dict())
    assert distance(other.dequantize(), dense.weight) < error + 0.01


def test_a_quantized_layer_loads_floats_pickles_and_refuses_another_format(torch):
    (dense, layer), x = quantized(torch), torch.randn(6, K)
    other = tw.nn.QuantizedLinear(torch.ones(N, K), torch.ones(N), "int8")
    other.load_state_dict(dense.state_dict())
    torch.save(layer, file := io.BytesIO())
    for each in other, torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert torch.equal(each(x), layer(x))
        assert each._kernels is layer._kernels
    with pytest.raises(
        tw.InputError, match="are int4 in groups of 128 with zero points, and the layer is int8"
    ):
        layer.load_state_dict(quantized(torch, "int4")[1].state_dict())


def test_a_quantized_layers_weight_reads_as_its_values(torch):
    dense, layer = quantized(torch)
    assert (layer.weight.dtype, layer.weight.shape) == (torch.float32, (N, K))
    for read in torch.clone, torch.tensor, lambda each: torch.as_tensor(each, dtype=torch.float64):
        assert distance(read(layer.weight), dense.weight) < 0.01
    with pytest.raises(tw.InputError, match="in place"):
        layer.weight += 1
    layer.weight, layer.bias = torch.nn.Parameter(torch.ones(N + 2, K)), None
    assert_close(layer.eval()(torch.ones(6, K)), torch.full((6, N + 2), float(K)))


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_gradients_are_of_the_codes_that_were_used_under_autocast_too(torch, weights):
    (_, layer), x = quantized(torch, weights), torch.randn(6, K, requires_grad=True)
    other = tw.nn.QuantizedLinear(torch.ones(N, K), torch.ones(N), weights)
    with torch.autocast("cpu"):
        y = torch.func.functional_call(other, layer.state_dict(), x)
    assert distance(torch.autograd.grad(y.sum(), x)[0][0], layer.dequantize().sum(0)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, "int8", "int4"])
def test_a_recorded_graph_needs_only_pytorch(torch, weights):
    layer, x = quantized(torch, weights)[1] if weights else tw.nn.Linear(K, N), torch.randn(6, K)
    for recorded in (
        torch.export.export(layer, (x,)).module(),
        torch.fx.symbolic_trace(torch.nn.Sequential(layer)),
    ):
        assert "tilewright" not in recorded.code
        assert distance(recorded(x), layer(x)) < 0.02


def test_state_of_format_1_still_loads(torch):
    saved = torch.load(FIXTURES / "quantized-layers-v1.pt")
    for name, state in saved["states"].items():
        layer = tw.nn.convert(torch.nn.Linear(K, N), checkpoint=state, budget=0, rows=6, quiet=True)
        assert torch.equal(layer.dequantize(), saved["weights"][name])
