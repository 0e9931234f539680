"""Whole models after `tw.nn.convert`. It exits with 1 if a figure misses its target.

    python benchmarks/models.py decoding encoding converting --threads 2
    python benchmarks/models.py llama --device cuda

decoding    distilgpt2, a token at a time, on the CPU
encoding    all-MiniLM-L6-v2, on 8 sentences of 64 tokens, on the CPU
converting  distilgpt2 with a budget of 0, with an empty cache and then again
llama       a token of a Llama-shaped model of 8 layers and random weights, in a CUDA graph

The first three download their models. They need `pip install torch transformers`.
"""

import copy
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial

import torch
from figures import AtLeast, in_graph, parser_for, run
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

import tilewright as tw
from tilewright.baselines.timing import time_apart
from tilewright.runtime.cpu import host_clock
from tilewright.runtime.timing import time_in_turn

GPT, ENCODER = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
TEXT = (
    "The river rose through the night, and by morning the lower fields were under water. The farmers drove "
    "their cattle up to the old road, where they stood in the rain and watched the fences disappear. Nobody "
    "in the village could remember a flood so early in the year, though the oldest of them had heard of one "
    "from her grandfather."
)
TOKENS = 24
CONVERTING = f"""
import sys, time, torch, transformers, tilewright.nn
torch.set_num_threads(int(sys.argv[1]))
model = transformers.AutoModelForCausalLM.from_pretrained("{GPT}")
start = time.perf_counter()
tilewright.nn.convert(model, sys.argv[2] or None, budget=0, quiet=True)
print(time.perf_counter() - start)
"""


def with_plain_linears(model):
    """`quantize_dynamic` passes over Conv1D, so it gets the same layers as `torch.nn.Linear`."""
    for parent in list(model.modules()):
        for name, old in parent.named_children():
            if type(old).__name__ == "Conv1D":
                setattr(parent, name, new := torch.nn.Linear(*old.weight.shape))
                new.weight.data, new.bias.data = old.weight.T.contiguous(), old.bias.data
    return model


def compared(title, model, work, output, rows, args):
    """Eager PyTorch is the faster of the model as it is and with plain linear layers.

    Every side gets a copy, since weights that are mapped from the file are not aligned.
    """
    plain = with_plain_linears(copy.deepcopy(model))
    with warnings.catch_warnings(action="ignore"):
        dynamic = torch.ao.quantization.quantize_dynamic(plain, {torch.nn.Linear})
    converted = partial(tw.nn.convert, rows=rows, budget=args.budget, quiet=True)
    models = {"eager": copy.deepcopy(model), "plain": plain, "quantize_dynamic": dynamic}
    models |= {weights: converted(copy.deepcopy(model), weights) for weights in (None, "int8", "int4")}
    with torch.no_grad():
        exact = output(model)
        errors = {name: float((output(each) - exact).norm() / exact.norm()) for name, each in models.items()}
        for each in models.values():
            work(each)
        times = dict(
            zip(
                models,
                time_apart(
                    [[partial(host_clock, partial(work, each))] for each in models.values()], args.seconds
                ),
                strict=True,
            )
        )
    print(
        "; ".join(f"{name or 'ours'} {times[name] * 1e3:.1f} ms, error {errors[name]:.2g}" for name in models)
    )
    eager = min(times["eager"], times["plain"])
    yield f"{title}, not quantized, over eager PyTorch", eager / times[None], AtLeast(1), "x"
    yield f"{title}, int8, over quantize_dynamic", times["quantize_dynamic"] / times["int8"], AtLeast(1), "x"
    yield (
        f"{title}, int8, error as a share of quantize_dynamic's",
        errors["int8"] / errors["quantize_dynamic"],
        1,
        "",
    )
    yield f"{title}, int4, over eager PyTorch", eager / times["int4"], None, "x"
    for name, peer in (None, eager), ("int8", times["quantize_dynamic"]):
        args.ratios.setdefault(name, []).append(peer / times[name])
        if len(both := args.ratios[name]) == 2:
            yield (
                f"both, {name or 'not quantized'}, geometric mean",
                (both[0] * both[1]) ** 0.5,
                AtLeast(1.15),
                "x",
            )


def decoding(args):
    if args.device != "cpu":
        return
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(GPT)(TEXT, return_tensors="pt").input_ids

    def decode(model):
        model.generate(
            tokens[:, :1], min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False, pad_token_id=0
        )

    def output(model):
        return model(tokens).logits.log_softmax(-1)

    yield from compared("decoding", AutoModelForCausalLM.from_pretrained(GPT).eval(), decode, output, 1, args)


def encoding(args):
    if args.device != "cpu":
        return
    from transformers import AutoModel, AutoTokenizer

    words = TEXT.split()
    sentences = [" ".join(words[start:] + words[:start]) for start in range(0, 56, 7)]
    batch = AutoTokenizer.from_pretrained(ENCODER)(
        sentences, max_length=64, truncation=True, return_tensors="pt"
    )

    def encode(model):
        return model(**batch).last_hidden_state

    yield from compared("encoding", AutoModel.from_pretrained(ENCODER).eval(), encode, encode, 512, args)


def converting(args):
    for weights in ("", "int8") if args.device == "cpu" else ():
        with tempfile.TemporaryDirectory() as cache:
            for title, target in ("with an empty cache", 5), ("again", 1):
                command = [sys.executable, "-c", CONVERTING, str(torch.get_num_threads()), weights]
                done = subprocess.run(
                    command, env=os.environ | {"TILEWRIGHT_CACHE_DIR": cache}, capture_output=True, check=True
                )
                yield f"converting to {weights or 'float32'}, {title}", float(done.stdout), target, "s"


class LlamaLayer(torch.nn.Module):
    """One token, against a cache of 256 others. The projections are joined, as servers have them."""

    def __init__(self):
        super().__init__()
        sizes = {"qkv": (4096, 6144), "out": (4096, 4096), "gate_up": (4096, 28672), "down": (14336, 4096)}
        for name, (k, n) in sizes.items():
            setattr(self, name, torch.nn.Linear(k, n, bias=False))
        self.register_buffer("cache", torch.randn(2, 1, 8, 257, 128))
        self.register_buffer("angles", torch.randn(2, 128))
        self.norms = torch.nn.Parameter(torch.ones(2, 4096))

    def forward(self, x):
        heads = self.qkv(rms_norm(x, [4096], self.norms[0])).view(48, 128)
        turned = heads[:40] * self.angles[0] + heads[:40].roll(64, 1) * self.angles[1]
        self.cache[0, 0, :, -1], self.cache[1, 0, :, -1] = turned[32:], heads[40:]
        x = x + self.out(
            scaled_dot_product_attention(turned[:32].view(1, 8, 4, 128), *self.cache).reshape(1, 4096)
        )
        gate, up = self.gate_up(rms_norm(x, [4096], self.norms[1])).chunk(2, 1)
        return x + self.down(silu(gate) * up)


def llama(args):
    if args.device != "cuda":
        return
    with torch.device("cuda"), torch.no_grad():
        model = torch.nn.Sequential(
            *(LlamaLayer() for _ in range(8)), torch.nn.Linear(4096, 32000, bias=False)
        ).bfloat16()
        x = torch.randn(1, 4096, dtype=torch.bfloat16)
    ours = tw.nn.convert(copy.deepcopy(model), "int4", rows=1, budget=args.budget, quiet=True)
    with torch.no_grad():
        error = float((ours(x) - model(x)).float().norm() / model(x).float().norm())
        before, after = time_in_turn([in_graph([partial(each, x)]) for each in (model, ours)], 0.3)
    print(f"a token in int4: {after * 1e6:.0f} us, with an error of {error:.2f}")
    yield "a token in int4, over bf16", before / after, AtLeast(2), "x"


def with_threads(args):
    if args.threads:
        torch.set_num_threads(args.threads)
    return args


if __name__ == "__main__":
    parser = parser_for(__doc__, parts := [decoding, encoding, converting, llama])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--budget", type=float, default=10, help="for each conversion")
    parser.add_argument("--seconds", type=float, default=15, help="of turns with the peers")
    parser.set_defaults(ratios={})
    run(parser, parts, with_threads)
