"""Automatically scheduled expressions beside PyTorch. It exits with 1 if a figure misses its target.

    python benchmarks/expressions.py --device cuda
    env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python benchmarks/expressions.py --threads 2

The peer is the faster of eager PyTorch and torch.compile with max-autotune, in float32 with no TF32. For the
matrix product on a CPU it is NumPy, if that is faster. Each expression starts with an empty cache.
"""

import ctypes
import os
import tempfile
import time
from functools import partial
from statistics import geometric_mean

import numpy as np
import torch
from expression_workloads import workloads
from figures import AtLeast, in_graph, parser_for, run
from threadpoolctl import threadpool_limits

import tilewright as tw
from tilewright.baselines.timing import time_apart
from tilewright.runtime.cpu import host_clock
from tilewright.runtime.timing import time_in_turn
from tilewright.tuning import store

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def check(name, function, inputs, out, in_torch):
    """Against PyTorch in float64, a slice at a time where its intermediates would be vast."""
    function(*inputs, out.fill_(-1 if out.dtype == torch.int64 else torch.nan))
    first, *rest = (each.double() for each in inputs)
    by_rows = name in ("l1_distances", "min_plus", "nearest_centre")
    exact = torch.cat([in_torch(part, *rest) for part in first.split(256 if by_rows else len(first))])
    if out.dtype == torch.int64:
        # Two centres can be equally near to within a rounding.
        distances = [((first - rest[0][each]) ** 2).sum(1) for each in (out, exact)]
        torch.testing.assert_close(*distances, rtol=1e-5, atol=0)
    else:
        torch.testing.assert_close(out.double(), exact, rtol=1e-4, atol=1e-5 * float(exact.abs().max()))


def measure(name, make, sizes, args):
    """For the heuristic and for the search, the speed-up; and the seconds to the heuristic's function."""
    (*given, output), in_torch = make(*sizes)
    inputs = [torch.randn(*map(int, each.shape), device=args.device) for each in given]
    out = torch.empty(*map(int, output.shape), dtype=getattr(torch, output.dtype), device=args.device)
    store.clear()
    compiled = partial(tw.compile, [*given, output], args.device, threads=args.threads)
    start = time.perf_counter()
    functions = [compiled(budget=0)]
    ready = time.perf_counter() - start
    functions.append(compiled(budget=args.budget))
    for function in functions:
        check(name, function, inputs, out, in_torch)
    torch.compiler.reset()
    ours = [partial(each, *inputs, out) for each in functions]
    peers = [in_torch, torch.compile(in_torch, mode="max-autotune-no-cudagraphs", dynamic=False)]
    peers = [partial(each, *inputs) for each in peers]
    for peer in peers:
        peer()
    if args.device == "cuda":
        first, searched, *theirs = time_in_turn([in_graph([each]) for each in ours + peers], args.seconds)
    else:
        sides = [ours, peers[:1], peers[1:]]
        if name == "product":
            sides.append([partial(np.matmul, *(each.numpy() for each in inputs), out=out.numpy())])
        clocks = [[partial(host_clock, each) for each in side] for side in sides]
        first, searched, *theirs = time_apart(clocks, args.seconds)
    peers, trials = ", ".join(f"{each * 1e6:.1f}" for each in theirs), len(functions[1].tuning.trials)
    print(
        f"{name}: peers {peers} us; heuristic {first * 1e6:.1f} us, {min(theirs) / first:.2f}x, "
        f"ready in {ready:.2f} s; {trials} trials {searched * 1e6:.1f} us, {min(theirs) / searched:.2f}x",
        flush=True,
    )
    return min(theirs) / first, min(theirs) / searched, ready


def measured(listed, args):
    chosen = {name: each for name, each in listed.items() if name in (args.cases or listed)}
    return {name: measure(name, make, sizes, args) for name, (make, *sizes) in chosen.items()}


def twelve(args):
    is_cpu = args.device == "cpu"
    if not (results := measured(workloads(is_cpu)[0], args)):
        return
    first, searched, ready = zip(*results.values(), strict=True)
    yield "searched, geometric mean", geometric_mean(searched), AtLeast(1.3 if is_cpu else 1.35), "x"
    yield "searched, worst", min(searched), AtLeast(0.8 if is_cpu else 0.85), "x"
    yield "heuristic, geometric mean", geometric_mean(first), None if is_cpu else AtLeast(1), "x"
    yield "heuristic, worst", min(first), None if is_cpu else AtLeast(0.5), "x"
    yield "heuristic, longest to be ready", max(ready), None if is_cpu else 1.5, "s"


def others(args):
    for name, (_, searched, _) in measured(workloads(args.device == "cpu")[1], args).items():
        yield f"{name}, searched", searched, AtLeast(0.9) if name == "product" else None, "x"


def at_their_best(args):
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    if args.threads:
        torch.set_num_threads(args.threads)
        threadpool_limits(args.threads)
    # PyTorch allocates its results. This way it gets the same pages back, and not new ones to fault in.
    for option, value in (M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, (1 << 31) - 1):
        ctypes.CDLL(None).mallopt(option, value)
    torch.zeros(1, device=args.device)
    return args


if __name__ == "__main__":
    parser = parser_for(__doc__, parts := [twelve, others])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--budget", type=float, default=10)
    parser.add_argument("--seconds", type=float, default=0.5, help="of turns with the peers")
    parser.add_argument("--cases", nargs="+")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWRIGHT_CACHE_DIR"], os.environ["CUDA_CACHE_DISABLE"] = cache, "1"
        run(parser, parts, at_their_best)
