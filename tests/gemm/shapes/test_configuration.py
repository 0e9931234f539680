"""A configuration's shapes are those of the layers that Transformers makes of it."""

import json

import pytest
from helpers.support import need_module, refusal, tilewright

import tilewright as tw
from tilewright.gemm.shapes.configuration import read_configuration

LLAMA = {
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "vocab_size": 50,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    ["llama", "qwen3", "gemma2", "phi3", "gpt2", "gpt_neox", "opt", "bloom", "bert", "distilbert", "t5"],
)
def test_the_shapes_are_the_models_own(kind, tmp_path):
    torch, transformers = need_module("torch"), need_module("transformers", "transformers")
    config = transformers.AutoConfig.for_model(kind)
    config.save_pretrained(tmp_path)
    made_by = "AutoModel" + ("" if "bert" in kind else "ForSeq2SeqLM" if kind == "t5" else "ForCausalLM")
    with torch.device("meta"):
        model = getattr(transformers, made_by).from_config(config)
    shapes = {tuple(each.weight.shape) for each in model.modules() if isinstance(each, torch.nn.Linear)}
    shapes |= {tuple(each.weight.T.shape) for each in model.modules() if type(each).__name__ == "Conv1D"}
    assert {(n, k) for _, n, k in read_configuration(tmp_path / "config.json").layers} == shapes


def test_a_file_as_windows_saves_it_and_a_nested_one_read_the_same(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(LLAMA, indent=1), "utf-8-sig", newline="\r\n")
    (tmp_path / "b.json").write_text(json.dumps({"hidden_size": 7, "text_config": LLAMA}))
    first, second = (read_configuration(tmp_path / name) for name in ("a.json", "b.json"))
    assert first == second
    assert [each[1:] for each in first.layers] == [(32, 32), (16, 32), (48, 32), (32, 48), (50, 32)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not JSON"),
        ("[]", "JSON object"),
        ("{}", "no hidden_size"),
        (json.dumps(LLAMA | {"hidden_size": "wide"}), "hidden_size must be a whole number"),
        (json.dumps(LLAMA | {"kv_lora_rank": 8}), "kv_lora_rank"),
    ],
)
def test_what_is_no_such_configuration_is_refused(text, message, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(tw.FileError, match=message):
        read_configuration(tmp_path / "config.json")


@pytest.mark.slow
def test_the_command_saves_an_operator_for_each_layer(tmp_path):
    (config := tmp_path / "config.json").write_text(
        json.dumps(LLAMA | {"torch_dtype": "bfloat16", "vocab_size": 48, "num_key_value_heads": 4})
    )
    options = "gemm", "--shapes", config, "--device=cpu", "--budget=0", "--m=1:4", "--B=int4:symmetric"
    assert "is a file" in refusal(*options, "--save", config)
    tilewright(*options, "--save", tmp_path / "layers")
    saved = {each.name: tw.load(each) for each in (tmp_path / "layers").iterdir()}
    assert sorted(saved) == ["4x32x32.twk", "4x32x48.twk", "4x48x32.twk"]
    assert list(saved["4x48x32.twk"].buckets) == [range(1, 2), range(2, 5)]
    assert "bf16xRowMajor_int4xSymmetric128_bf16" in saved["4x48x32.twk"].description


@pytest.mark.slow
def test_a_list_of_shapes_is_saved_too(tmp_path):
    (tmp_path / "list.csv").write_text("m,n,k,dtype\n4,8,8,fp16\n4,8,8,fp32\n")
    tilewright("gemm", "--shapes", tmp_path / "list.csv", "--device=cpu", "--budget=0", "--save", tmp_path)
    assert "fp32" in tw.load(tmp_path / "4x8x8-2.twk").description
