"""A mixture-of-experts feed-forward block, checked against and timed beside eager PyTorch.

    python examples/mixture_of_experts.py
    python examples/mixture_of_experts.py --device cuda --budget 30

The tokens are sorted by expert, so each of the block's two layers is one grouped product. Where the groups
end is computed on the device and read by the kernel. The host never waits, so the whole block can be
compiled, or captured as a CUDA graph. One pair of operators serves every count of tokens in a range.
"""

import argparse
import statistics
import time
from functools import partial

import torch
from torch.nn import functional

import tilewright as tw

DEFAULTS = {
    "cpu": {"tokens": [32, 64], "width": 256, "hidden": 256, "experts": 16, "top": 2},
    "cuda": {"tokens": [64, 512, 4096], "width": 2048, "hidden": 1024, "experts": 32, "top": 4},
}
ROUNDS, CALLS = 9, 5


class Experts(torch.nn.Module):
    def __init__(self, width, hidden, experts, top, dtype):
        super().__init__()
        self.top = top
        self.router = torch.nn.Linear(width, experts, bias=False)
        # Each expert's weights lie as a Linear's do, so B is by columns.
        self.up = torch.nn.Parameter(torch.randn(experts, 2 * hidden, width, dtype=dtype) / width**0.5)
        self.down = torch.nn.Parameter(torch.randn(experts, width, hidden, dtype=dtype) / hidden**0.5)

    def route(self, x):
        """Each token's experts, and their shares of its result."""
        scores, chosen = self.router(x.float()).topk(self.top)
        return chosen, scores.softmax(1).to(x.dtype)

    def forward(self, x, multiply_up, multiply_down):
        chosen, shares = self.route(x)
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(len(self.up), device=x.device), right=True).int()
        gate, value = multiply_up(x[order // self.top], self.up.mT, ends).chunk(2, 1)
        y = multiply_down(functional.silu(gate) * value, self.down.mT, ends)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        return (y[places.view_as(chosen)] * shares[..., None]).sum(1)

    def one_by_one(self, x, dtype=None):
        """The usual loop, which waits for the device to learn each expert's tokens."""
        chosen, shares = self.route(x)
        x = x.to(dtype)
        result = torch.zeros_like(x)
        for expert, (up, down) in enumerate(zip(self.up, self.down, strict=True)):
            tokens, rank = torch.where(chosen == expert)
            gate, value = functional.linear(x[tokens], up.to(dtype)).chunk(2, 1)
            y = functional.linear(functional.silu(gate) * value, down.to(dtype))
            result.index_add_(0, tokens, y * shares[tokens, rank, None])
        return result


def options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=DEFAULTS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--budget", type=float, default=0, help="seconds of search for each of the two layers"
    )
    parser.add_argument("--tokens", type=int, nargs="+")
    for name in ("width", "hidden", "experts", "top"):
        parser.add_argument(f"--{name}", type=int)
    parser.set_defaults(**DEFAULTS[parser.parse_args().device])
    return parser.parse_args()


def tuned(weights, args):
    experts, n, k = weights.shape
    dtype = str(weights.dtype).removeprefix("torch.")
    return tw.gemm.tune(
        (args.top * min(args.tokens), args.top * max(args.tokens)),
        n,
        k,
        kind="grouped_matmul_slice_m",
        a=f"{dtype}:row",
        b=f"{dtype}:column",
        group_count=experts,
        device=args.device,
        budget=args.budget,
    )


def captured(function):
    """It replays the function as a CUDA graph, on whatever its inputs hold by then."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return lambda: graph.replay() or result


def median_seconds(rivals, wait):
    """They take turns, so that all meet the same clock speeds. The host's time counts."""
    samples = {name: [] for name in rivals}
    for _ in range(ROUNDS):
        for name, rival in rivals.items():
            wait()
            start = time.perf_counter()
            for _ in range(CALLS):
                rival()
            wait()
            samples[name].append((time.perf_counter() - start) / CALLS)
    return {name: statistics.median(each) for name, each in samples.items()}


@torch.no_grad()
def main(args):
    on_gpu = args.device == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    torch.manual_seed(0)
    block = Experts(args.width, args.hidden, args.experts, args.top, dtype).to(args.device)
    operators = tuned(block.up, args), tuned(block.down, args)
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead") if on_gpu else None

    def grouped_mm(a, b, ends):
        return functional.grouped_mm(a, b, offs=ends)

    print(f"{args.top} of {args.experts} experts, {args.width} x {args.hidden}, {dtype}, on {args.device}")
    print(f"{'tokens':>6}  {'':28}{'ms':>8}{'speed':>8}{'error':>10}")
    for tokens in args.tokens:
        x = torch.randn(tokens, args.width, dtype=dtype, device=args.device)
        rivals = {"PyTorch, expert by expert": partial(block.one_by_one, x)}
        if on_gpu and hasattr(functional, "grouped_mm"):
            rivals["PyTorch, grouped_mm"] = partial(block, x, grouped_mm, grouped_mm)
        rivals["Tilewright"] = partial(block, x, *operators)
        if on_gpu:
            rivals["Tilewright, CUDA graph"] = captured(rivals["Tilewright"])
            rivals["Tilewright, compiled"] = partial(compiled, x, *operators)
        seconds = median_seconds(rivals, torch.cuda.synchronize if on_gpu else lambda: None)

        # New tokens take other routes, which the graphs must follow.
        exact = block.one_by_one(x.normal_(), torch.float64)
        for name, rival in rivals.items():
            error = float((rival() - exact).norm() / exact.norm())
            speed = seconds["PyTorch, expert by expert"] / seconds[name]
            print(f"{tokens:6}  {name:28}{1e3 * seconds[name]:8.3f}{speed:7.2f}x{error:10.1e}")
            if not error < 2 * torch.finfo(dtype).eps + 1e-5:
                raise SystemExit(f"{name} differs from the result in float64")


if __name__ == "__main__":
    main(options())
