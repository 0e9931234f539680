"""The graph layers beside PyTorch Geometric's."""

import copy
import pickle
from pathlib import Path

import pytest
from helpers.support import need_module, output_of, python
from helpers.torch_cases import assert_close

import tilewright as tw

# With a repeated edge, loops, a node with no edges and one that only sends.
EDGES = [[0, 1, 1, 2, 2, 3, 3, 5, 0, 4], [1, 0, 0, 2, 1, 1, 3, 1, 4, 2]]


def pair(torch, place, name, *args, **options):
    theirs = getattr(need_module("torch_geometric.nn", "torch_geometric"), name)(5, *args, **options)
    ours = getattr(tw.nn, name)(5, *args, **options)
    torch.nn.init.normal_(theirs.bias)
    ours.load_state_dict(theirs.state_dict())
    return ours.to(place), theirs.to(place)


def assert_same_training(torch, layers, results, inputs):
    assert_close(*results)
    gradients = []
    for layer, result in zip(layers, results, strict=True):
        parameters = [each for _, each in sorted(layer.named_parameters())]
        gradients.append(torch.autograd.grad(result.square().sum(), [*inputs, *parameters]))
    for found, expected in zip(*gradients, strict=True):
        assert_close(found, expected, 1e-3)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("is_weighted", [True, False])
def test_gcn(torch, place, maybe_compiled, is_weighted):
    layers, edges = pair(torch, place, "GCNConv", 16 if is_weighted else 3), torch.tensor(EDGES, device=place)
    inputs = [torch.randn(7, 5, device=place), *[torch.rand(10, device=place) + 0.1] * is_weighted]
    x, *weights = (each.requires_grad_() for each in inputs)
    graph = tw.nn.Graph(edges, 7)
    results = maybe_compiled(layers[0])(x, graph, *weights), layers[1](x, edges, *weights)
    assert_same_training(torch, layers, results, inputs)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("concat", "channels", "heads"), [(True, 4, 3), (False, 4, 3), (True, 1, 4), (True, 5, 1)]
)
def test_gat(torch, place, maybe_compiled, concat, channels, heads):
    layers, edges = (
        pair(torch, place, "GATConv", channels, heads=heads, concat=concat),
        torch.tensor(EDGES, device=place),
    )
    x = torch.randn(7, 5, device=place).requires_grad_()
    graph = tw.nn.Graph(edges, 7)
    results = maybe_compiled(layers[0])(x, graph), layers[1](x, edges)
    assert_same_training(torch, layers, results, [x])


def test_attention_has_the_right_gradient_with_a_long_row_and_any_slope(torch, place):
    edges = torch.tensor([[*range(150), 3, 3], [7] * 150 + [9, 9]], device=place)
    ends = torch.randn(151, 2, 5, dtype=torch.float64, device=place, requires_grad=True)
    graph = tw.nn.Graph(edges, 151)
    assert torch.autograd.gradcheck(lambda each: graph.attention(each, -0.3), ends, fast_mode=True)
    assert_close(graph.attention(ends, 0.2).sum(1), torch.full((5,), 151.0, dtype=ends.dtype, device=place))


def test_attention_survives_huge_scores_and_autocast(torch, place):
    (ours, theirs), edges = pair(torch, place, "GATConv", 4, heads=3), torch.tensor(EDGES, device=place)
    x = torch.randn(7, 5, device=place)
    assert_close(ours(1e4 * x, edges) / 1e4, theirs(1e4 * x, edges) / 1e4)
    for layer in ours, pair(torch, place, "GCNConv", 16)[0]:
        with torch.autocast(place, torch.bfloat16):
            y = layer(x, edges)
        y.sum().backward()
        assert (y.dtype, layer.lin.weight.grad.isfinite().all()) == (torch.bfloat16, True)
        assert_close(y.float(), layer(x, edges), 0.1)


def test_hooks_on_the_linear_part_and_batches(torch):
    edges, x = torch.tensor(EDGES), torch.randn(2, 7, 5)
    for layers in pair(torch, "cpu", "GATConv", 4, heads=3), pair(torch, "cpu", "GCNConv", 16):
        for layer in layers:
            layer.lin.register_forward_hook(lambda module, inputs, result: result.square())
        assert_close(*(layer(x[0], edges) for layer in layers))
    assert_close(*(layer(x, edges) for layer in pair(torch, "cpu", "GCNConv", 16)))


@pytest.mark.parametrize("layer", [("GATConv", 4, 3), ("GCNConv", 16)], ids=["gat", "gcn"])
def test_a_wrapped_forward_and_every_kind_of_hook_see_all_of_the_linear_part(torch, layer):
    edges, x = torch.tensor(EDGES), torch.randn(7, 5, requires_grad=True)
    layers = pair(torch, "cpu", *layer)
    for each in layers:
        each.lin.forward = lambda x, forward=each.lin.forward: forward(x).square()
    assert_close(*(each(x, edges) for each in layers))

    layers, seen = pair(torch, "cpu", *layer), []
    linears = [each.lin for each in layers]
    with torch.nn.modules.module.register_module_forward_hook(
        lambda m, _, y: y.square() if m in linears else y
    ):
        assert_close(*(each(x, edges) for each in layers))
    for each in layers:
        each.lin.register_full_backward_hook(lambda module, of_input, of_output: seen.append(of_output[0]))
        each(x, edges).square().sum().backward()
    assert_close(*seen)


def test_gradients_near_the_limit_of_float16_stay_finite(torch):
    torch.manual_seed(0)
    edges, layer = torch.randint(400, (2, 2000)), tw.nn.GATConv(16, 32, 4).half()
    layer(100 * torch.randn(400, 16).half(), edges).backward(torch.randn(400, 128).half())
    assert layer.lin.weight.grad.isfinite().all()


def test_an_edge_index_is_followed_however_it_changes(torch):
    (ours, theirs), edges, x = pair(torch, "cpu", "GCNConv", 16), torch.tensor(EDGES), torch.randn(8, 5)
    with torch.inference_mode():
        ours(x[:7], edges)
    ours(x[:7], edges).sum().backward()
    for nodes, source in (7, 6), (8, 6), (8, 7):
        edges.numpy()[0, 0] = source
        assert_close(ours(x[:nodes], edges), theirs(x[:nodes], edges))
    assert_close(y := torch.compile(ours, backend="aot_eager")(x, edges.clone()), theirs(x, edges))
    y.sum().backward()
    assert_close(ours(x, edges[:, :0]), theirs(x, edges[:, :0]))
    attention = pair(torch, "cpu", "GATConv", 4, heads=2)
    for graph in copy.deepcopy(tw.nn.Graph(edges)), pickle.loads(pickle.dumps(tw.nn.Graph(edges))):
        assert_close(ours(x, graph), theirs(x, edges))
        assert_close(attention[0](x, graph), attention[1](x, edges))


def test_refusals(torch):
    layer, edges, x = tw.nn.GCNConv(5, 4), torch.tensor(EDGES), torch.ones(7, 5)
    for arguments, message in [
        ((x, edges.T), r"of shape \(2, edges\), not torch.int64 of shape \(10, 2\)"),
        ((x, edges.float()), "not torch.float32"),
        ((x, EDGES), "not a list"),
        ((x, edges - 1), "the node -1"),
        ((x[:5], edges), "the node 5, and there are 5"),
        ((x, tw.nn.Graph(edges)), "x has 7 rows, and the graph has 6 nodes"),
        ((x[0], edges), "a row of features for each node"),
        ((x, edges, torch.ones(9)), "there are 10 edges"),
    ]:
        with pytest.raises(tw.InputError, match=message):
            layer(*arguments)


@pytest.mark.slow
def test_the_example_matches_pytorch_geometrics_losses(torch):
    need_module("torch_geometric")
    path = Path(__file__).parents[2] / "examples" / "graph_networks.py"
    code = f"import runpy; runpy.run_path({str(path)!r}, run_name='__main__')"
    assert output_of(python(code, "--nodes", "2000", "--steps", "8")).count("the losses agree") == 2
