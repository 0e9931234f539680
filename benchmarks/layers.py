"""A language model's layers on a GPU, beside their peers. It exits with 1 if a figure misses its target.

    python benchmarks/layers.py int4 fp8 swiglu

int4    in groups of 128, beside PyTorch's and Humming's (pip install humming-kernels); past 64 rows, cuBLAS
fp8     beside torch._scaled_mm, with scales for rows and columns; and from bf16, with each side quantizing
swiglu  beside cuBLAS and then torch.compile's fused activation

Activations and results are bf16. The weights go round enough copies to leave the L2 cache.
"""

import itertools
import os
import tempfile
from functools import partial
from importlib.util import find_spec
from statistics import geometric_mean

import torch
from figures import AtLeast, in_graph, parser_for, run

import tilewright as tw
from tilewright import te
from tilewright.runtime.timing import time_in_turn

LAYERS = (6144, 4096), (28672, 4096), (4096, 14336)
FEW_ROWS, GROUP, ROTATED_BYTES = 64, 128, 120e6


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def copies(nbytes):
    return range(1 + int(ROTATED_BYTES // nbytes))


def check(who, found, expected, tolerance):
    error = float((found.float() - expected).norm() / expected.norm())
    assert error < tolerance, f"{who} is off by {error:.2g}"


def tuned(args, *sizes, **options):
    return tw.gemm.tune(*sizes, c="bf16:row", device="cuda", budget=args.budget, **options)


def ratio(args, title, op, ours, peers):
    """Each side is a list of calls, one for each copy of the weights."""
    seconds, *others = time_in_turn(list(map(in_graph, [ours, *peers.values()])), args.seconds)
    listed = ", ".join(f"{name} {each * 1e6:.1f}" for name, each in zip(peers, others, strict=True))
    tiling = op.description.partition("bf16xRowMajor_")[2].rpartition("Major_")[2]
    print(
        f"{title}: {seconds * 1e6:.1f} us, {min(others) / seconds:.2f}x; {listed}; "
        f"{len(op.tuning.trials)} trials, {tiling}",
        flush=True,
    )
    return min(others) / seconds


def held(title, ratios, targets):
    """`targets` are of the mean and the worst, for a few rows and then for many."""
    for is_few, (mean, worst) in zip((True, False), targets, strict=True):
        if own := [each for m, each in ratios if (m <= FEW_ROWS) == is_few]:
            rows = f"{title}, {'up to' if is_few else 'over'} {FEW_ROWS} rows"
            yield f"{rows}, geometric mean", geometric_mean(own), mean and AtLeast(mean), "x"
            yield f"{rows}, worst", min(own), worst and AtLeast(worst), "x"


def int4_peers(weight):
    """For each, a function of x for each copy. PyTorch's gets the same grid of 16 values as ours."""
    (n, k), count = weight.shape, copies(weight.numel() / 2)
    groups = weight.float().view(n, -1, GROUP)
    scales = groups.abs().amax(2, keepdim=True) / 7.5
    codes = ((groups / scales).round().clamp(-8, 7) + 8).view(n, k).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    factors = torch.cat([scales, 0 * scales], 2).transpose(0, 1).contiguous().bfloat16()
    peers = {"PyTorch": [partial(int4_in_torch, packed.clone(), factors.clone()) for _ in count]}
    if find_spec("humming"):
        from humming.layer import HummingLayer

        config = {"dtype": "int4", "group_size": GROUP}
        peers["Humming"] = [
            HummingLayer(n, k, weight_config=config, torch_dtype=torch.bfloat16).cuda() for _ in count
        ]
        for layer in peers["Humming"]:
            layer.load_from_unquantized(weight)
            layer.transform()
    return peers


def int4_in_torch(packed, factors, x):
    return torch._weight_int4pack_mm(x, packed, GROUP, factors)


def int4(args):
    ratios = []
    for n, k in LAYERS:
        weight = random(n, k)
        quantized, few = tw.gemm.quantize(weight.T), int4_peers(weight) if min(args.rows) <= FEW_ROWS else {}
        packed = [quantized.data.clone() for _ in copies(quantized.data.nbytes)]
        many = {
            "cuBLAS": [
                partial(torch.nn.functional.linear, weight=weight.clone()) for _ in copies(weight.nbytes)
            ]
        }
        for m in args.rows:
            x, op = random(m, k), tuned(args, m, n, k, a="bf16:row", b=quantized.operand)
            check("ours", op(x, quantized), x.float() @ quantized.dequantize().float(), 3e-3)
            peers = {
                name: [partial(each, x) for each in own]
                for name, own in (few if m <= FEW_ROWS else many).items()
            }
            for name, calls in peers.items():
                check(name, calls[0](), (x @ weight.T).float(), 0.2)
            ratios.append(
                (
                    m,
                    ratio(
                        args, f"int4, {m} x {n} x {k}", op, [partial(op, x, each) for each in packed], peers
                    ),
                )
            )
    yield from held("int4", ratios, [(1.2, 0.95), (0.9, None)])


def in_fp8(x):
    scales = x.float().abs().amax(1, keepdim=True) / 448
    return (x / scales).to(torch.float8_e4m3fn), scales


def scaled_mm(a, b, of_rows, of_columns):
    return torch._scaled_mm(a, b, of_rows, of_columns, out_dtype=torch.bfloat16)


def quantizing_mm(quantize, x, b, of_columns):
    a, of_rows = quantize(x)
    return scaled_mm(a, b, of_rows, of_columns)


def fp8(args):
    alone, whole = [], []
    for (n, k), m in itertools.product(LAYERS, args.rows):
        x, (codes, scales) = random(m, k), in_fp8(random(n, k))
        (a, of_rows), bs, scale = in_fp8(x), [codes.clone().T for _ in copies(codes.nbytes)], scales.view(n)
        expected = (a.float() * of_rows) @ (codes.float() * scales).T
        op = tuned(args, m, n, k, a="fp8:row", b="fp8:column")
        ours = [partial(op, a, b, scale, of_rows.view(m)) for b in bs]
        peers = {"_scaled_mm": [partial(scaled_mm, a, b, of_rows, scales.T) for b in bs]}
        for calls in ours, *peers.values():
            check("an FP8 product", calls[0](), expected, 3e-3)
        alone.append((m, ratio(args, f"fp8, {m} x {n} x {k}", op, ours, peers)))

        op = tuned(args, m, n, k, a="bf16:row", b="fp8:column")
        ours = [partial(op, x, b, scale) for b in bs]
        check("ours", ours[0](), expected, 1e-2)
        quantize = torch.compile(in_fp8, dynamic=False)
        peers = {"compiled": [partial(quantizing_mm, quantize, x, b, scales.T) for b in bs]}
        whole.append((m, ratio(args, "  from bf16", op, ours, peers)))
    yield from held("fp8", alone, [(1.5, None), (1.03, 0.95)])
    yield from held("fp8 from bf16", whole, [(1.5, None), (1.03, 0.95)])


def gated(both):
    gate, up = both.chunk(2, 1)
    return torch.nn.functional.silu(gate) * up


def unfused(activation, x, weight):
    return activation(x @ weight.T)


def swiglu(args):
    ratios = []
    for (n, k), m in itertools.product(LAYERS, args.rows):
        x, weight, activation = random(m, k), random(n, k) / k**0.5, torch.compile(gated, dynamic=False)
        paired = torch.stack(weight.chunk(2), 1).view(n, k)
        op = tuned(
            args,
            m,
            n,
            k,
            a="bf16:row",
            b="bf16:column",
            epilogue=lambda gate, up: gate * te.sigmoid(gate) * up,
            gated=True,
        )
        ours = [partial(op, x, paired.clone().T) for _ in copies(weight.nbytes)]
        peers = {"cuBLAS and compiled": [partial(unfused, activation, x, weight.clone()) for _ in ours]}
        check("ours", ours[0](), gated(x.float() @ weight.float().T), 3e-3)
        ratios.append(ratio(args, f"SwiGLU, {m} x {n} x {k}", op, ours, peers))
    yield "SwiGLU, geometric mean", geometric_mean(ratios), AtLeast(1.08), "x"
    yield "SwiGLU, worst", min(ratios), AtLeast(1), "x"


if __name__ == "__main__":
    parser = parser_for(__doc__, parts := [int4, fp8, swiglu])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 512, 4096])
    parser.add_argument("--budget", type=float, default=10, help="for each shape")
    parser.add_argument("--seconds", type=float, default=0.3, help="of turns with the peers")
    parser.set_defaults(device="cuda")
    torch._dynamo.config.recompile_limit = 64
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        os.environ["TILEWRIGHT_CACHE_DIR"] = cache
        run(parser, parts)
