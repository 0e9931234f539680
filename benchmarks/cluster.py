"""Compile throughput through a Dask cluster of 1, 4 and 16 one-thread workers on this machine.

    python benchmarks/cluster.py --device cuda

Each worker compiles 8 GEMM kernels, with an empty cache and after one more that starts its compiler, and
sends the binaries back. Every worker count gets the same mix of kernels. Counts above the cores are skipped.
It exits with 1 if a figure misses its target.
"""

import math
import random
import time
from contextlib import closing
from dataclasses import replace

from distributed import LocalCluster
from figures import AtLeast, main
from search import empty_cache, gemm

from tilewright.runtime import host
from tilewright.runtime.registry import open_device
from tilewright.tuning.cluster.connection import connected
from tilewright.tuning.cluster.pool import ClusterWorkerPool

KERNELS_A_WORKER = 8
LEAST_EFFICIENCY = 0.6
LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
}


def copies(kernels, count, label):
    """A comment makes each one new to the cache."""
    return [replace(each, source=f"{each.source}\n// {label} {n}") for each in kernels for n in range(count)]


def kernels_a_second(task, info, kernels, workers):
    with (
        empty_cache(),
        LocalCluster(n_workers=workers, threads_per_worker=1, **LOOPBACK) as local,
        connected(local) as cluster,
        closing(ClusterWorkerPool(task, info, [info.name], cluster)) as pool,
    ):
        pool.build(copies(kernels[:1], workers, "first"), math.inf)
        start = time.perf_counter()
        built = pool.build(copies(kernels, workers, "timed"), math.inf)
        seconds = time.perf_counter() - start
    assert sum(map(bool, built.values())) == len(kernels) * workers
    return len(built) / seconds


def compiling(device):
    info = open_device(device).info
    task = gemm(info, "fp16", 1024, 1024, 1024)()
    configs = random.Random(0).sample(list(task.space()), KERNELS_A_WORKER)
    kernels = [max(task.kernels(config), key=lambda kernel: len(kernel.source)) for config in configs]
    kernels = [copy for place, each in enumerate(kernels) for copy in copies([each], 1, place)]
    alone = kernels_a_second(task, info, kernels, 1)
    yield "1 worker", alone, None, "kernels a second"
    for workers in (count for count in (4, 16) if count <= host.cores()):
        rate = kernels_a_second(task, info, kernels, workers)
        yield f"{workers} workers", rate, AtLeast(LEAST_EFFICIENCY * workers * alone), "kernels a second"


if __name__ == "__main__":
    main(__doc__, compiling)
