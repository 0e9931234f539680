"""`convert`, on small models that are made here."""

import copy
import io

import pytest
from helpers.support import need_device, need_module
from helpers.torch_cases import assert_close

import tilewright as tw

WIDTH, WORDS = 48, 40
QUICK = {"budget": 0, "rows": 6, "keep_faster": False, "quiet": True}


def tiny(torch):
    """Its head is tied to its embedding, one layer appears twice, and two share a weight."""
    torch.manual_seed(0)
    nn = torch.nn
    first, second, twice = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
    model = nn.Sequential(
        nn.Embedding(WORDS, WIDTH),
        first,
        nn.GELU(),
        nn.Sequential(second, twice),
        twice,
        nn.Linear(WIDTH, WORDS),
    )
    second.weight, model[5].weight = first.weight, model[0].weight
    return model.eval(), torch.randint(WORDS, (2, 3))


def distance(found, expected):
    return float(((found - expected).norm() / expected.norm()).detach())


def test_by_default_parameters_checkpoints_and_results_stay(torch, capsys):
    model, tokens = tiny(torch)
    expected, parameters, names = model(tokens), list(model.parameters()), list(model.state_dict())
    random_state = torch.get_rng_state()
    assert tw.nn.convert(model, **QUICK | {"quiet": False}) is model
    assert torch.equal(random_state, torch.get_rng_state())
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == names
    assert type(model[1]) is tw.nn.Linear
    assert model[4] is model[3][1]
    assert model[1]._kernels is model[4]._kernels
    assert not model[1].training
    assert_close(model(tokens), expected)
    printed = capsys.readouterr().out
    assert "48 -> 40" in printed
    assert "Converted 4 of 4 layers" in printed


def test_quantizing_keeps_the_ties(torch):
    model, tokens = tiny(torch)
    exact = copy.deepcopy(model)
    tw.nn.convert(model, "int8", **QUICK)
    assert model[5].weight is model[0].weight
    assert model[1].codes is model[3][0].codes
    with torch.no_grad():
        assert 0 < distance(model(tokens), exact(tokens)) < 0.03
        for each in model, exact:
            each[0].weight.copy_(each[0].weight.flip(0))
        assert distance(model(tokens), exact(tokens)) < 0.03
    for is_training in False, True:
        gradients = [
            torch.autograd.grad(each.train(is_training)(tokens).square().sum(), each[0].weight)[0]
            for each in (model, exact)
        ]
        assert distance(*gradients) < 0.05


def test_a_fused_optimizers_changes_reach_a_tied_head(torch):
    model, tokens = tiny(torch)
    optimizer = torch.optim.Adam(tw.nn.convert(model, "int8", **QUICK).train().parameters(), 1, fused=True)
    model(tokens).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    assert distance(model.eval()[5].dequantize(), model[0].weight) < 0.01


def test_a_checkpoint_says_which_layers_are_quantized(torch):
    model, tokens = tiny(torch)
    tw.nn.convert(model, "int8", skip=["1", "3.0"], **QUICK)
    assert type(model[1]) is torch.nn.Linear
    torch.save(model.state_dict(), file := io.BytesIO())
    fresh, _ = tiny(torch)
    torch.nn.init.normal_(fresh[4].weight)
    checkpoint = torch.load(io.BytesIO(file.getvalue()))
    del checkpoint["5.weight"]
    tw.nn.convert(fresh, checkpoint=checkpoint, **QUICK)
    assert [type(fresh[i]) for i in (1, 4)] == [tw.nn.Linear, tw.nn.QuantizedLinear]
    assert_close(fresh(tokens), model(tokens), 1e-2)


def test_a_layer_that_would_be_slower_stays(torch, monkeypatch, capsys):
    from tilewright.nn import conversion

    monkeypatch.setattr(conversion, "_speed_ups", lambda shape, *rest: [0.5 if shape.n == WORDS else 2])
    model = tw.nn.convert(tiny(torch)[0], budget=0, rows=6)
    assert [type(model[i]) for i in (1, 5)] == [tw.nn.Linear, torch.nn.Linear]
    assert "kept, as it is faster" in capsys.readouterr().out


def test_what_does_more_than_a_product_is_left_and_an_error_changes_nothing(torch):
    nn = torch.nn
    hooked, attention = nn.Linear(WIDTH, WIDTH), nn.MultiheadAttention(WIDTH, 2)
    hooked.register_forward_hook(lambda module, x, y: 2 * y)
    model = nn.ModuleList(
        [
            hooked,
            attention,
            nn.Linear(WIDTH, WIDTH).double(),
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, WIDTH),
        ]
    )
    before = list(model.modules())
    model[4].weight.data[0, 0] = torch.nan
    for options in (
        {"weights": "int8"},
        {"weights": "int3"},
        {"skip": ["head"]},
        {"group_size": 64},
        {"rows": 0},
    ):
        with pytest.raises(tw.InputError):
            tw.nn.convert(model, **QUICK | options)
    assert list(model.modules()) == before
    tw.nn.convert(model, **QUICK)
    assert [each in before for each in model.modules()] == [True] * 5 + [False] * 2


@pytest.mark.slow
def test_a_budget_is_shared_with_progress(torch):
    seen = []
    model = tw.nn.convert(tiny(torch)[0], **QUICK | {"budget": 60, "trials": 2, "progress": seen.append})
    assert seen
    assert all(
        len(model[i]._kernels.operator_for(6, torch.float32, torch.device("cpu")).tuning.trials) == 2
        for i in (1, 5)
    )


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, "int8", "int4"])
def test_it_compiles_whole_for_any_count_of_rows(torch, place, weights):
    model = tw.nn.convert(tiny(torch)[0].to(place), weights, **QUICK)
    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend="inductor" if weights == "int8" else "aot_eager"
    )
    with torch.no_grad():
        for count in 6, 3:
            tokens = torch.randint(WORDS, (count, 2), device=place)
            assert_close(compiled(tokens), model(tokens), 5e-2 if weights == "int8" else 1e-4)


@pytest.mark.parametrize("weights", [None, "int4", "int8", "fp8"])
def test_even_its_first_call_can_be_captured(torch, weights):
    need_device("cuda")
    model = tw.nn.convert(tiny(torch)[0].cuda().bfloat16(), weights, **QUICK)
    tokens, graph = torch.randint(WORDS, (20,), device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            out = model(tokens)
        tokens.copy_(tokens.flip(0))
        graph.replay()
        assert torch.equal(out, model(tokens))


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_gpt_of_transformers_converts_generates_and_saves(torch, weights, tmp_path):
    transformers = need_module("transformers", "transformers")
    config = transformers.GPT2Config(
        vocab_size=WORDS, n_embd=WIDTH, n_layer=1, n_head=2, n_inner=WIDTH, bos_token_id=0, eos_token_id=0
    )
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(WORDS, (1, 6))
    expected = model(tokens).logits
    tw.nn.convert(model, weights, **QUICK)
    assert not any(type(each).__module__.endswith("pytorch_utils") for each in model.modules())
    assert distance(model(tokens).logits, expected) < (0.03 if weights else 1e-5)
    model.tie_weights()
    model.resize_token_embeddings(WORDS + 8)
    assert model(tokens).logits.shape[-1] == WORDS + 8
    assert model.generate(tokens, min_new_tokens=1, max_new_tokens=1).shape == (1, 7)
    if weights is None:
        model.save_pretrained(tmp_path)
        fresh = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    else:
        fresh = tw.nn.convert(
            transformers.GPT2LMHeadModel(config).eval(), checkpoint=model.state_dict(), **QUICK
        )
    assert_close(fresh(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("inference", [False, True])
def test_parameters_that_start_at_any_byte_are_moved_once(torch, inference):
    """As those of a mapped safetensors file may."""
    layer, x = torch.nn.Linear(WIDTH, WORDS), torch.randn(6, WIDTH)
    expected = layer(x).detach()
    with torch.inference_mode(inference):
        for name, each in list(layer.named_parameters()):
            held = bytearray(b"\0" + each.detach().numpy().tobytes())
            mapped = torch.frombuffer(held, dtype=each.dtype, offset=1).view(each.shape)
            setattr(layer, name, torch.nn.Parameter(mapped))
        assert layer.weight.data_ptr() % 4
        new = tw.nn.convert(layer, **QUICK)
        assert new.weight is layer.weight
        assert [each.data_ptr() % 4 for each in new.parameters()] == [0, 0]
        assert_close(new(x), expected)
