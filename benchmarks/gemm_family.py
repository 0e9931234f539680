"""Fused, quantised and grouped products beside their peers. Exits with 1 if a target is missed.

    grouped    sliced by m on CUDA, beside torch._grouped_mm
    lists      mixed shapes on CUDA, beside a graph of cuBLAS calls
    gelu       bias and GELU on CUDA, beside the faster of cuBLASLt's fused kernel and the unfused pair
    quantised  int8 with its scales on CUDA, beside torch._int_mm with none
    cpu        GELU and the grouped kinds in fp32, beside NumPy; unset OPENBLAS_CORETYPE and OPENBLAS_L2_SIZE

Operators are called as users call them. Every run starts with an empty cache.
"""

import argparse
import os
import tempfile
from functools import partial
from statistics import geometric_mean

import gemm_workloads as workloads
import numpy as np
import recording
from figures import AtLeast, in_graph, report
from gemm import ALIGNED

import tilewright as tw
from tilewright.baselines.timing import time_apart
from tilewright.runtime import host
from tilewright.runtime.bandwidth import read_bandwidth
from tilewright.runtime.cpu import host_clock
from tilewright.runtime.timing import time_in_turn

# Groups, rows, n and k.
GROUPED = [(128, 256, 512, 1024), (128, 8192, 1536, 2048), (8, 4096, 14336, 4096), (32, 16384, 4096, 7168)]
CPU_GROUPED = [(128, 256, 512, 1024), (128, 8192, 256, 512), (8, 1024, 1024, 1024)]
# Products; and the least of a size, the most, and what all are multiples of.
SMALL_LISTS = [(128, 16, 256, 8), (128, 16, 256, 1)]
LARGE_LIST = 16, 256, 4096, 8
CPU_GELU = [(256, 512, 1024), (1024, 1024, 1024), (16, 4096, 4096)]
ROUNDING = {"fp16": 2.0**-11, "bf16": 2.0**-8, "fp32": 2.0**-24}


def flat(nested):
    return [array for each in nested for array in (each if isinstance(each, list) else [each])]


def verify(op, work, arguments):
    """Every element against float64, in an output that held NaNs."""
    out = op(*arguments)
    for each in flat([out]):
        each[...] = np.nan
    outputs, row = flat([op(*arguments, out=out)]), 0
    rounding = ROUNDING[work.tuning.get("c", "fp32")[:4]]
    for place, (exact, error) in enumerate(work.exact(*arguments)):
        got = outputs[place] if isinstance(out, list) else out[row : (row := row + len(exact))]
        if not (abs(got - exact) <= error + (abs(exact) + error) * rounding + 2.0**-24).all():
            raise SystemExit(f"{work.name} is wrong with {op.description}")
    return (
        sum(array.nbytes for array in flat([*arguments, out])) - work.unread * flat([arguments[1]])[0].nbytes
    )


def rotated(work):
    """So many sets of arguments that none is still in the L2 cache when its turn comes again."""
    first = work.inputs()
    count = min(128, 1 + -(-100_000_000 // sum(array.nbytes for array in flat(first))))
    return [first, *(work.inputs() for _ in range(count - 1))]


def measure(work, args):
    """The ratio to the fastest peer."""
    op = tw.gemm.tune(**work.tuning, budget=args.budget)
    on_cpu = op.device == "cpu"
    calls = [work.inputs()] if on_cpu else rotated(work)
    nbytes, rivals = verify(op, work, calls[0]), (op, *work.peers.values())
    if on_cpu:
        times = time_apart([[partial(host_clock, partial(each, *calls[0]))] for each in rivals], args.seconds)
    else:
        graphs = [in_graph([partial(each, *call) for call in calls]) for each in rivals]
        times = time_in_turn(graphs, args.seconds)
    ours, (theirs, peer) = times[0], min(zip(times[1:], work.peers, strict=True))
    rate = f"{work.flops / ours / 1e12:.3g} T operations/s, {nbytes / ours / 1e9:.0f} GB/s"
    search = f"{len(op.tuning.trials)} trials in {op.tuning.seconds:.1f} s"
    times = f"{ours * 1e6:.2f} us, {theirs / ours:.3f}x {peer} ({theirs * 1e6:.2f} us)"
    print(f"{work.name}: {times}; {rate}; {search}")
    print(f"    {op.description.removeprefix('tilewright_gemm_')}", flush=True)
    return theirs / ours


def held(name, works, args, mean=None, worst=None):
    """The geometric mean and the worst, unless some are left out."""
    chosen = [
        work for work in works if not args.only or any(work.name.startswith(each) for each in args.only)
    ]
    ratios = [measure(work, args) for work in chosen]
    if len(chosen) == len(works):
        yield f"{name}, geometric mean", geometric_mean(ratios), mean and AtLeast(mean), "x"
        yield f"{name}, worst", min(ratios), worst and AtLeast(worst), "x"


def both_ways(on, cases):
    return [workloads.sliced(on, *case, skewed) for case in cases for skewed in (False, True)]


def grouped(args):
    yield from held("grouped by m", both_ways(workloads.OnCuda(), GROUPED), args, 1.15, 1.0)


def lists(args):
    on = workloads.OnCuda()
    yield from held("128 small products", [workloads.listed(on, *each) for each in SMALL_LISTS], args, 2, 2)
    yield from held("large products", [workloads.listed(on, *LARGE_LIST)], args)


def gelu(args):
    on = workloads.OnCuda()
    yield from held("bias and GELU", [workloads.gelu(on, *shape) for shape in ALIGNED], args, 1.05, 0.95)


def quantised(args):
    on = workloads.OnCuda()
    # The peer takes no fewer than 17 rows.
    works = [workloads.quantised(on, *shape) for shape in ALIGNED if shape[0] > 16]
    yield from held("quantised", works, args, 1.2, 0.95)


def cpu(args):
    from threadpoolctl import threadpool_limits

    on = workloads.OnCpu(args.threads)
    with threadpool_limits(args.threads or host.default_threads(), "blas"):
        yield from held("GELU on the CPU", [workloads.gelu(on, *shape) for shape in CPU_GELU], args, 1.3)
        works = [*both_ways(on, CPU_GROUPED), workloads.listed(on, *SMALL_LISTS[1])]
        yield from held("grouped on the CPU", works, args, 1.3)


def main():
    parts = {part.__name__: part for part in (grouped, lists, gelu, quantised, cpu)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the workloads whose names start so")
    parser.add_argument("--budget", type=float, default=10.0)
    parser.add_argument("--seconds", type=float, default=1.5, help="of turns with the peers")
    parser.add_argument("--threads", type=int)
    recording.add_option(parser)
    args = parser.parse_args()
    print(f"host {host.processor()}, {host.cores()} cores")
    if args.parts != ["cpu"]:
        from tilewright.runtime.registry import open_device

        print(f"{open_device('cuda').info} reads {read_bandwidth(open_device('cuda')) / 1e9:.0f} GB/s")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_CACHE_DIR"] = folder
        report((figure for part in args.parts for figure in parts[part](args)), args)


if __name__ == "__main__":
    main()
