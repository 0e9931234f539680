"""A Triton matmul, tuned as a `PythonKernel` and by `triton.autotune`. It needs an NVIDIA GPU.

Each tuner runs in a new process with empty caches, on the same configurations. Its time starts once its
libraries are imported and its arrays are made, so ours includes starting the worker, and ends when its winner
has run once. The two winners are then timed afresh, in turns, among other kernels.

    python benchmarks/python_kernels.py --size 4096
    python benchmarks/python_kernels.py --tuner triton > triton.json      # One search alone
    python benchmarks/python_kernels.py --triton triton.json              # Compares with that search
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import figures
import torch
import triton
import triton.language as tl

import tilewright as tw
from tilewright.runtime import host
from tilewright.runtime.registry import open_device
from tilewright.runtime.timing import rotating, time_in_turn

SPACE = tw.Space(
    {
        "BLOCK_M": [64, 128, 256],
        "BLOCK_N": [64, 128, 256],
        "BLOCK_K": [32, 64],
        "num_stages": [2, 3, 4, 5],
        "num_warps": [4, 8],
    },
    # The accumulators must fit the registers.
    where="BLOCK_M * BLOCK_N <= 128 * 32 * num_warps",
)
# Tiles go down a band of this many rows of tiles before they go across, so that they share A and B in L2.
BAND = tl.constexpr(8)


@triton.jit
def matmul(c, a, b, m, n, k, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    tiles_in_band = BAND * tl.cdiv(n, BLOCK_N)
    top = tl.program_id(0) // tiles_in_band * BAND
    height = min(tl.cdiv(m, BLOCK_M) - top, BAND)
    within = tl.program_id(0) % tiles_in_band
    rows = (top + within % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = within // height * BLOCK_N + tl.arange(0, BLOCK_N)
    steps = tl.arange(0, BLOCK_K)
    from_a = a + (rows % m)[:, None] * k + steps[None, :]
    from_b = b + steps[:, None] * n + (columns % n)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for done in range(0, tl.cdiv(k, BLOCK_K)):
        is_inside = steps < k - done * BLOCK_K
        total = tl.dot(
            tl.load(from_a, is_inside[None, :], 0.0), tl.load(from_b, is_inside[:, None], 0.0), total
        )
        from_a += BLOCK_K
        from_b += BLOCK_K * n
    in_c = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(c + rows[:, None] * n + columns[None, :], total.to(tl.float16), in_c)


def run(kernel, c, a, b, **config):
    (m, k), n = a.shape, b.shape[1]

    def grid(meta):
        return (triton.cdiv(m, meta["BLOCK_M"]) * triton.cdiv(n, meta["BLOCK_N"]),)

    kernel[grid](c, a, b, m, n, k, **config)


def launch(c, a, b, **config):
    run(matmul, c, a, b, **config)


def arguments(size):
    torch.manual_seed(0)
    a, b = torch.randn(2, size, size, dtype=torch.float16, device="cuda")
    return [torch.full_like(a, torch.nan), a, b]


def by_tilewright(args):
    exact = (args[1].double() @ args[2].double()).half()
    result = tw.tune(tw.PythonKernel(launch), SPACE, args, {0: exact}, rtol=2e-3, atol=1e-2)
    result.kernel(*args)
    return {"config": result.best.config, "trials": Counter(trial.status for trial in result.trials)}


def by_triton(args):
    configs = []
    for config in SPACE:
        options = {name: config.pop(name) for name in ("num_stages", "num_warps")}
        configs.append(triton.Config(config, **options))
    run(tuned := triton.autotune(configs, key=["m", "n", "k"])(matmul), *args)
    best = tuned.best_config.all_kwargs()
    return {"config": {name: best[name] for name in SPACE.parameters}, "trials": {"timed": len(configs)}}


TUNERS = {"tilewright": by_tilewright, "triton": by_triton}


def search(tuner, size):
    args = arguments(size)
    torch.cuda.synchronize()
    start = time.perf_counter()
    found = TUNERS[tuner](args)
    torch.cuda.synchronize()
    return found | {"seconds": time.perf_counter() - start, "size": size}


def search_afresh(tuner, size):
    command = [sys.executable, __file__, "--tuner", tuner, "--size", str(size)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def times_of(configs, size):
    device, (c, a, b) = open_device("cuda"), arguments(size)
    exact = a.double() @ b.double()
    rivals = []
    for config in configs:
        launch(c.fill_(torch.nan), a, b, **config)
        torch.testing.assert_close(c.double(), exact, rtol=2e-3, atol=1e-2)

        def work(stream, config=config):
            with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
                launch(c, a, b, **config)

        rivals.append(rotating(device, work, [()]))
    return time_in_turn(rivals, 2.0, 0.1)


def compare(size, recorded):
    theirs = json.loads(recorded.read_text()) if recorded else search_afresh("triton", size)
    ours = search_afresh("tilewright", theirs["size"])
    times = times_of([ours["config"], theirs["config"]], theirs["size"])
    for name, found, seconds in zip(["Tilewright", "triton.autotune"], [ours, theirs], times, strict=True):
        print(f"{name}: {found['config']}, after {found['trials']}")
        yield f"{name}, search", found["seconds"], None, "s"
        yield f"{name}, winner", seconds * 1e6, None, "us"
    yield "Our winner's time over theirs", times[0] / times[1], 1.02, "x"
    yield "Our search's time over theirs", ours["seconds"] / theirs["seconds"], 1 / 3, "x"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--size", type=int, default=4096, help="of the square fp16 matrices")
    parser.add_argument("--tuner", choices=TUNERS, help="run this search alone, and print it as JSON")
    parser.add_argument("--triton", type=Path, help="what --tuner triton printed on this machine")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update(TRITON_CACHE_DIR=f"{caches}/triton", TILEWRIGHT_CACHE_DIR=f"{caches}/tilewright")
        if options.tuner:
            print(json.dumps(search(options.tuner, options.size)))
            return
        print(f"{open_device('cuda').info}; host {host.processor()}, {host.cores()} cores")
        print(f"Triton {triton.__version__}, {len(list(SPACE))} configurations")
        figures.report(compare(options.size, options.triton))


if __name__ == "__main__":
    main()
