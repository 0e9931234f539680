"""Ragged gather GEMV beside its peers.

    python benchmarks/ragged.py [PART ...] [--device cpu|opencl|cuda] [--budget SECONDS] [--nengo-ocl FILE]

networks  One step of each Nengo network in ../shared/workloads/nengo. On the CPU its peer is a NumPy loop. On
          OpenCL it is nengo-ocl, which is under the GPL and is timed elsewhere: FILE is JSON, with the
          seconds of a step for each network and planner. On CUDA it is held to the cost of a launch.
serving   CUDA: expert decode and LoRA beside PyTorch.
mixes     Products of mixed sizes, far larger than the caches, as a share of the measured bandwidth.
planning  100,000 outputs with a budget of 0, once their kernel is compiled.
"""

import json
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
from figures import AtLeast, in_graph, parser_for, run
from ragged_workloads import MIXES, NETWORKS, mixed, network

import tilewright as tw
from tilewright.baselines.timing import time_apart
from tilewright.runtime.bandwidth import read_bandwidth
from tilewright.runtime.registry import open_device
from tilewright.runtime.timing import time_in_turn

OVER_NUMPY = {"circular_convolution_64": 25, "ensemble_array_512": 25, "spa_basal_ganglia_64": 8}
OVER_NENGO_OCL, MICROSECONDS_A_PLAN = 1.5, 4
OVER_TORCH, OVER_TORCH_AT_WORST, SHARE_OF_BANDWIDTH = 1.3, 1.0, 85


def by_wall_clock(device, work, least=1):
    """As a program sees it: calls from Python, and then a wait for the device."""

    def timed(repeats):
        def sample():
            device.synchronize()
            start = time.perf_counter()
            for _ in range(max(repeats, least)):
                work()
            device.synchronize()
            return (time.perf_counter() - start) / max(repeats, least)

        return sample

    return timed


def numpy_step(calls):
    """The leanest loop: the factors are 1, 1 and 0, and each product is one `dot` on arrays found before."""
    assert all((call.alpha, call.beta, call.gamma) == (1, 1, 0) for call in calls)
    products = [
        (y.copy(), call.matrices[i].dot, call.vectors[j])
        for call in calls
        for y, a_js, x_js in zip(call.outputs, call.a_js, call.x_js, strict=True)
        for i, j in zip(a_js, x_js, strict=True)
    ]

    def step():
        for y, dot, x in products:
            y += dot(x)

    return step


def networks(args):
    if not NETWORKS.is_dir():
        print(f"networks: skipped, since {NETWORKS} is absent")
        return
    device = open_device(args.device)
    for name, over_numpy in OVER_NUMPY.items():
        calls = network(name)
        step = tw.ragged.sequence([call.planned(args.device, budget=args.budget) for call in calls])
        ours = by_wall_clock(device, step, least=200)
        if device.info.kind == "cpu":
            seconds, peer = time_apart([[ours], [by_wall_clock(device, numpy_step(calls))]], 1)
            yield (
                f"{name}: {seconds * 1e6:.1f} us, NumPy {peer * 1e6:.0f} us",
                peer / seconds,
                AtLeast(over_numpy),
                "x",
            )
            continue
        seconds = time_in_turn([ours], 1)[0]
        if device.info.kind == "cuda":
            yield (
                f"{name}: {seconds * 1e6:.1f} us",
                seconds * 1e6 / len(calls),
                MICROSECONDS_A_PLAN,
                "us a plan",
            )
        elif args.nengo_ocl:
            planner, peer = min(
                json.loads(args.nengo_ocl.read_text())[name].items(), key=lambda each: each[1]
            )
            title = f"{name}: {seconds * 1e6:.1f} us, nengo-ocl's {planner} {peer * 1e6:.1f} us"
            yield title, peer / seconds, AtLeast(OVER_NENGO_OCL), "x"
        else:
            yield f"{name}, with no --nengo-ocl to compare", seconds * 1e6, None, "us"


def in_turn(works):
    for work in works:
        work()


def serving(args):
    if open_device(args.device).info.kind != "cuda":
        return
    import torch
    from ragged_serving import CASES

    bandwidth, ratios = read_bandwidth(open_device(args.device)), []
    for name, make in CASES.items():
        torch.manual_seed(0)
        case = make(budget=args.budget)
        ways = [case.routed(), case.plans, *case.peers.values()]
        ours, alone, *others = time_in_turn([in_graph(layers) for layers in ways], 0.5)
        peer, best = min(zip(others, case.peers, strict=True))
        share = case.nbytes / len(case.plans) / ours / bandwidth
        print(f"  {case.plans[0].design}")
        print("  " + "; ".join(f"{way} {t * 1e6:.1f}" for way, t in zip(case.peers, others, strict=True)))
        times = f"{ours * 1e6:.1f} us ({share:.0%} of the bandwidth; {alone * 1e6:.1f} with no new indices)"
        ratios.append(peer / ours)
        yield f"{name}: {times}, {best} {peer * 1e6:.1f} us", ratios[-1], None, "x"
    yield "serving, geometric mean", statistics.geometric_mean(ratios), AtLeast(OVER_TORCH), "x"
    yield "serving, worst", min(ratios), AtLeast(OVER_TORCH_AT_WORST), "x"


def mixes(args):
    """Two plans over arrays of their own take turns, so that neither finds any of its own in the cache."""
    device = open_device(args.device)
    target = AtLeast(SHARE_OF_BANDWIDTH) if device.info.kind == "cuda" else None
    bandwidth = read_bandwidth(device)
    print(f"  measured bandwidth: {bandwidth / 1e9:,.0f} GB/s")
    for name, mix in MIXES.items():
        call = mixed(*mix)
        plans = [call.planned(args.device, budget=args.budget) for _ in range(2)]
        least = 50 if device.info.capability else 1
        seconds = time_in_turn([by_wall_clock(device, partial(in_turn, plans), least)], 0.3)[0] / len(plans)
        title = (
            f"{name}: {len(call.matrices):,} matrices, {plans[0].bytes / 1e6:.0f} MB, {seconds * 1e6:.1f} us"
        )
        yield title, 100 * plans[0].bytes / seconds / bandwidth, target, "% of the bandwidth"


def planning(args):
    rng, count = np.random.default_rng(0), 100_000
    shapes = rng.integers(1, 40, (count, 2))
    a, x, y = (
        tw.ragged.RaggedArray([np.ones(shape, np.float32) for shape in each.tolist()], args.device)
        for each in (shapes, shapes[:, 1], shapes[:, 0])
    )
    indices, times = [[i] for i in range(count)], []
    for _ in range(4):
        start = time.perf_counter()
        tw.ragged.plan_gemv(1, a, indices, x, indices, 0, y, budget=0)
        times.append(time.perf_counter() - start)
    yield "planning 100,000 outputs", statistics.median(times[1:]), 1, "s"


def main():
    parts = networks, serving, mixes, planning
    parser = parser_for(__doc__, parts)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--budget", type=float, default=5, help="seconds for each plan")
    parser.add_argument("--nengo-ocl", type=Path, metavar="FILE")
    run(parser, parts)


if __name__ == "__main__":
    main()
