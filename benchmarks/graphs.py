"""Block products and sampled products beside their peers. It exits with 1 if a figure misses its target.

    python benchmarks/graphs.py product half sddmm values --device cuda --budget 10
    python benchmarks/graphs.py product values --device cpu --threads 2 --budget 0

product   float32: cuSPARSE's SpMM on CUDA; SciPy, MKL and PyTorch's CSR on the CPU
half      bfloat16, on CUDA
sddmm     float32, on CUDA
values    the product with values that come with the call, beside that with the operator's own

The matrices get random values. `examples/graph_networks.py` times whole training steps.
"""

import os
import tempfile
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import scipy.sparse as sp
import torch
from figures import held, parser_for, run
from spmv import MATRICES, load_cases

import tilewright as tw
from tilewright.baselines import mkl
from tilewright.baselines.timing import time_apart
from tilewright.core.program import Buffer
from tilewright.runtime.cpu import host_clock
from tilewright.runtime.timing import among_others, time_in_turn

CASES = ["email-Enron", "cit-HepPh", "fb-Cornell5", "cnr-2000", "wave", "resnet50_90_bg3"]
CASES += ["social", "documents", "pruned_layer"]
SAMPLED_ROWS = 300


def operators(args, **options):
    """(title, k, matrix, operator) for each matrix and width."""
    for name, matrix in args.loaded:
        op = None
        for k in args.widths:
            if args.budget or op is None:
                op = tw.sparse.tune(
                    matrix, args.device, budget=args.budget, threads=args.threads, columns=k, **options
                )
            yield f"{name}, {k} columns", k, matrix, op


def block(rows, k, device, dtype=torch.float32):
    return torch.randn(rows, k, device=device).to(dtype)


def buffer(tensor):
    return Buffer(tensor.data_ptr(), tensor.nbytes, tensor)


def check(who, matrix, x, y):
    """A sample of rows, against float64."""
    rows = np.append(
        np.linspace(0, matrix.shape[0] - 1, SAMPLED_ROWS, dtype=int), np.diff(matrix.indptr).argmax()
    )
    part, (x, y) = matrix[rows].astype(float), map(torch.as_tensor, (x, y))
    columns, indices = np.unique(part.indices, return_inverse=True)
    part, wide = sp.csr_array((part.data, indices, part.indptr)), x[columns].double().cpu().numpy()
    # A peer may round each partial sum of a long row to 16 bits.
    bound = (0.03 if y.element_size() == 2 else 1e-4) * (abs(part) @ abs(wide))
    if not np.all(abs(y[rows].double().cpu().numpy() - part @ wide) <= bound):
        raise SystemExit(f"{who} is wrong")


def on_stream(op, method, *args, **named):
    """Our whole call, for `time_in_turn`."""

    def work(stream):
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            method(*args, **named)

    method(*args, **named)
    torch.cuda.synchronize()
    return among_others(op._device, work)


def best_of(op, ours, peers, seconds):
    """Our time, and that of the peer's fastest way. Slow ways are dropped after a first look."""
    peers = [among_others(op._device, each) for each in peers]
    first = [peer(1)() for peer in peers]
    kept = [peer for peer, time in zip(peers, first, strict=True) if time < 1.5 * min(first) + 5e-6]
    own, *others = time_in_turn([ours, *kept], seconds)
    return own, min(others)


def searched(op):
    """What the search made of the heuristic's choice."""
    if not (best := op.tuning.best):
        return ""
    first = op.tuning.trials[0]
    return (
        f"; {len(op.tuning.trials)} trials, {first.seconds / best.seconds:.2f}x the first, with {best.design}"
    )


def beside_cusparse(args, dtype):
    from tilewright.baselines import cusparse

    ratios, is_half = defaultdict(list), dtype == torch.bfloat16
    for title, k, matrix, op in operators(args, dtype=dtype):
        x, y, peers = block(matrix.shape[1], k, "cuda", dtype), block(matrix.shape[0], k, "cuda", dtype), []
        theirs = replace(op._matrix, values=matrix.data.astype(ml_dtypes.bfloat16)) if is_half else op._matrix
        torch.cuda.synchronize()
        for name, layout, work in cusparse.block_products(theirs, op._device, buffer(x), buffer(y), k):
            op._device.synchronize()
            check(name, matrix, *(each if layout == "row" else each.view(k, -1).T for each in (x, y)))
            peers.append(work)
        ours = on_stream(op, op, x, out=y.fill_(torch.nan))
        check("our product", matrix, x, y)
        own, peer = best_of(op, ours, peers, args.seconds)
        ratios[k].append(peer / own)
        print(f"{title}: {own * 1e6:.1f} us, {peer / own:.2f}x{searched(op)}", flush=True)
    return ratios


def product(args):
    if args.device == "cpu":
        yield from product_on_cpu(args)
        return
    ratios = beside_cusparse(args, torch.float32)
    targets = (1.5, 1.0) if args.budget else (1.2, 0.85)
    yield from held(
        "float32 over cuSPARSE", [each for listed in ratios.values() for each in listed], *targets
    )
    for k, listed in ratios.items():
        yield from held(f"at {k} columns", listed, 1.3 if args.budget and k == 256 else None)


def product_on_cpu(args):
    over_scipy, over_threaded = [], []
    for title, k, matrix, op in operators(args):
        x, y = (block(size, k, "cpu").numpy() for size in matrix.shape[::-1])
        threads = op._device.info.units
        torch.set_num_threads(threads)
        tensor = torch.sparse_csr_tensor(matrix.indptr, matrix.indices, matrix.data, matrix.shape)
        with mkl.using_threads(threads):
            peers = [work for _, work in mkl.products(op._matrix, x, y)]
            peers.append(partial(torch.mm, tensor, torch.from_numpy(x), out=torch.from_numpy(y)))
            for work in *peers, partial(op, x, out=y):
                y[:] = 1e30
                work()
                check(work, matrix, x, y)
            # SciPy makes a new result on each call, and so beside it do we.
            sides = [[partial(op, x), partial(op, x, out=y)], [partial(matrix.__matmul__, x)], peers]
            new, given, scipy, *threaded = time_apart(
                [[partial(host_clock, each) for each in side] for side in sides], args.seconds
            )
        over_scipy.append(scipy / new), over_threaded.append(min(threaded) / given)
        print(f"{title}: {given * 1e6:.0f} us, {over_scipy[-1]:.2f}x, {over_threaded[-1]:.2f}x", flush=True)
    yield from held("float32 over SciPy", over_scipy, 3, 1.7)
    yield from held("float32 over the faster of MKL and PyTorch", over_threaded, 1.3, 0.95)


def half(args):
    ratios = beside_cusparse(args, torch.bfloat16)
    yield from held(
        "bfloat16 over cuSPARSE", [each for listed in ratios.values() for each in listed], 1.8, 1.1
    )


def sddmm(args):
    from tilewright.baselines import cusparse

    ratios = []
    for title, k, matrix, op in operators(args, operations="sddmm"):
        (u, v), out, peers = (
            (block(size, k, "cuda") for size in matrix.shape),
            block(1, op.nnz, "cuda")[0],
            [],
        )
        entries = np.linspace(0, op.nnz - 1, 10 * SAMPLED_ROWS, dtype=int)
        terms = u[np.searchsorted(matrix.indptr, entries, "right") - 1].double() * v[matrix.indices[entries]]
        ours = on_stream(op, op.sddmm, u, v, out=out.fill_(torch.nan))
        results = {"our sddmm": out[entries].cpu().numpy()}
        for name, work, result in cusparse.sampled_products(op._matrix, op._device, buffer(u), buffer(v), k):
            op._device.read(result, found := np.empty(op.nnz, np.float32))
            results[name] = found[entries]
            peers.append(work)
        for who, found in results.items():
            if not np.all(abs(found - terms.sum(1).cpu().numpy()) <= 1e-4 * terms.abs().sum(1).cpu().numpy()):
                raise SystemExit(f"{who} is wrong")
        own, peer = best_of(op, ours, peers, args.seconds)
        ratios.append(peer / own)
        print(f"{title}: {own * 1e6:.1f} us, {peer / own:.2f}x{searched(op)}", flush=True)
    yield from held("sddmm over cuSPARSE", ratios, 2, 1.1)


def values(args):
    ratios = []
    for title, k, matrix, op in operators(args):
        x, y = (block(size, k, args.device) for size in matrix.shape[::-1])
        options = {"out": y}, {"out": y, "values": torch.from_numpy(matrix.data).to(args.device)}
        check("our product", matrix, x, op(x, **options[1]))
        if args.device == "cpu":
            fixed, given = time_apart(
                [[partial(host_clock, partial(op, x, **each)) for each in options]], args.seconds
            )
        else:
            fixed, given = time_in_turn([on_stream(op, op, x, **each) for each in options], args.seconds)
        ratios.append(fixed / given)
        print(f"{title}: {given * 1e6:.1f} us, {ratios[-1]:.2f}x", flush=True)
    yield from held("values= over fixed values", ratios, 0.85)


def with_matrices(args):
    if not hasattr(args, "loaded"):
        args.loaded = [
            (name, sp.csr_array(each, dtype=np.float32))
            for _, name, each in load_cases(args.cases, args.matrices)
        ]
        for _, matrix in args.loaded:
            matrix.data = np.random.default_rng(0).uniform(-1, 1, matrix.nnz).astype(np.float32)
    return args


if __name__ == "__main__":
    parser = parser_for(__doc__, parts := [product, half, sddmm, values])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--budget", type=float, default=0, help="for each matrix and width")
    parser.add_argument("--seconds", type=float, default=0.3, help="of turns with the peers")
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 64, 128, 256])
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--matrices", type=Path, default=MATRICES)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWRIGHT_CACHE_DIR"] = cache
        run(parser, parts, with_matrices)
