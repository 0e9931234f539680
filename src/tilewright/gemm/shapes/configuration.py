"""The linear layers of a model, from its Transformers configuration."""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from tilewright.core.errors import FileError, InputError, prefixed_errors
from tilewright.gemm.operand import whole_number
from tilewright.gemm.shapes.table import read_table
from tilewright.gemm.spelling import dtype_named

# What the families of models call each size.
_WIDTH = "hidden_size", "n_embd", "n_embed", "d_model", "dim"
_HEADS = "num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads"
_SHARED_HEADS, _HEAD_WIDTH = ("num_key_value_heads",), ("head_dim", "d_kv")
_INNER = "intermediate_size", "n_inner", "ffn_dim", "d_ff", "decoder_ffn_dim", "hidden_dim"
_EXPERT_INNER = "moe_intermediate_size", "shared_expert_intermediate_size"
# Sizes of layers that the keys above do not describe.
_UNKNOWN = "kv_lora_rank", "multi_query", "multi_query_attention", "new_decoder_architecture", "state_size"
_JOINED_ATTENTION = "gpt2", "gpt_neox", "bloom", "mpt", "phi3", "codegen"
_JOINED_GATES = "phi3", "glm", "glm4"
_WITH_CONV1D = ("gpt2",)


class Layer(NamedTuple):
    name: str
    n: int
    k: int


class Configuration(NamedTuple):
    layers: list[Layer]
    dtype: str | None
    layout: str
    """Of the weights, as B."""


def read_configuration(path: str | os.PathLike[str]) -> Configuration:
    """The layers are joined or apart as Transformers has them. Those of one shape are named together."""
    text = read_table(path)
    with prefixed_errors(f"cannot use {path}: ", FileError):
        try:
            outer = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is not JSON ({error!s:.200})") from error
        if not isinstance(outer, dict):
            raise InputError("it must be a Transformers configuration, which is a JSON object")
        facts = outer | (inner if isinstance(inner := outer.get("text_config"), dict) else {})
        names: dict[tuple[int, int], list[str]] = {}
        for name, n, k in _layers(facts):
            names.setdefault((whole_number(n, f"the width of {name}"), k), []).append(name)
        dtype = facts.get("dtype") or facts.get("torch_dtype")
        return Configuration(
            [Layer(", ".join(each), *sizes) for sizes, each in names.items()],
            dtype_named(dtype) if dtype else None,
            "row" if facts.get("model_type") in _WITH_CONV1D else "column",
        )


def _layers(facts: Mapping[str, Any]) -> list[Layer]:
    def size(keys: tuple[str, ...], default: int | None = None) -> int:
        if key := next((each for each in keys if facts.get(each) is not None), None):
            return whole_number(facts[key], key)
        if default is None:
            raise InputError(f"it has no {keys[0]}; list the model's shapes in a CSV file")
        return default

    if unknown := next((key for key in _UNKNOWN if facts.get(key)), None):
        raise InputError(
            f"its {unknown} is for layers of another form; list the model's shapes in a CSV file"
        )
    width, heads, kind = size(_WIDTH), size(_HEADS), facts.get("model_type")
    head = size(_HEAD_WIDTH, max(width // heads, 1))
    queries, shared = heads * head, size(_SHARED_HEADS, heads) * head
    layers = [Layer("query", queries, width), Layer("key, value", shared, width)]
    if kind in _JOINED_ATTENTION:
        layers = [Layer("query, key and value", queries + 2 * shared, width)]
    layers.append(Layer("attention's output", width, queries))
    inners = {"": size(_INNER, 4 * width)} | {
        "experts' " + "shared " * i: size((key,)) for i, key in enumerate(_EXPERT_INNER) if facts.get(key)
    }
    for owner, inner in inners.items():
        layers += [
            Layer(f"{owner}up", inner * (2 if kind in _JOINED_GATES else 1), width),
            Layer(f"{owner}down", width, inner),
        ]
    is_encoder = "bert" in str(kind) and "Masked" not in str(facts.get("architectures"))
    return (
        layers
        if is_encoder or not facts.get("vocab_size")
        else [*layers, Layer("head", size(("vocab_size",)), width)]
    )
