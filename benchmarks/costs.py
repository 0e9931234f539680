"""What Tilewright itself costs: a call, starting, packing, the budget's overrun, and memory while tuning.

    python benchmarks/costs.py --device cpu
    python benchmarks/costs.py --device cuda call tuning

It exits with 1 if a figure misses its target.
"""

import ctypes
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import scipy.sparse as sp
from figures import main, median_seconds

import tilewright as tw
from tilewright import te
from tilewright.core.program import Kernel
from tilewright.runtime import host
from tilewright.runtime.cpu import load_library
from tilewright.runtime.registry import open_device
from tilewright.sparse import gallery
from tilewright.sparse.intake import as_matrix
from tilewright.sparse.task import SpmvTask

OWN_KERNELS = {
    "cpu": tw.SourceKernel("void k(const float *x, float *y, int n) { while (n--) y[n] = 2 * x[n]; }", "k"),
    "cuda": tw.SourceKernel(
        "__global__ void k(const float *x, float *y, int n) { y[threadIdx.x] = 2 * x[threadIdx.x]; }",
        "k",
        "cuda",
        1,
        "n",
    ),
    "opencl": tw.SourceKernel(
        "kernel void k(global const float *x, global float *y, int n) "
        "{ y[get_global_id(0)] = 2 * x[get_global_id(0)]; }",
        "k",
        "opencl",
        1,
        "n",
    ),
}
BARE_LAUNCHES = """
typedef struct { unsigned grid[3], block[3], shared_bytes; void *stream, *attributes; int count; } config_t;
int launches(int launch(const config_t *, void *, void **, void **), void *function, int count) {
    const config_t config = {{1, 1, 1}, {32, 1, 1}};
    int status = 0;
    while (count-- && !status) status = launch(&config, function, 0, 0);
    return status;
}
"""
MAKE = """
import sys, time, numpy, scipy.sparse, tilewright as tw
from tilewright.runtime.registry import open_device

device, file, statement = sys.argv[1:]
tw.gemm.tune, tw.sparse.tune, tw.load
small = scipy.sparse.random_array((50, 50), density=numpy.random.uniform(0.02, 0.5))
if device != "cpu":
    open_device(device).synchronize()
start = time.perf_counter()
op = eval(statement)
print(time.perf_counter() - start)
op.save(file)
"""
TUNE = """
import sys, time, scipy.sparse, tilewright
matrix, tune = scipy.sparse.load_npz(sys.argv[1]), tilewright.sparse.tune
start = time.monotonic()
tune(matrix, sys.argv[2], budget=float(sys.argv[3]), trials=int(sys.argv[4]) or None)
print(time.monotonic() - start)
"""


def tiny_operators(device):
    """For each kind, a function from a library's way to make an array to the calls to time."""
    ones = np.ones((4, 4), np.float32)
    op = tw.sparse.tune(sp.eye_array(4, dtype=np.float32), device, budget=0)
    mm = tw.gemm.tune(8, 8, 8, a="fp32:row", device=device, budget=0)
    A = te.placeholder((4,))
    B = te.compute((4,), lambda i: 2 * A[i])
    schedule = te.create_schedule(B.op)
    if device != "cpu":
        schedule[B].bind(B.op.axis[0], te.thread_axis("threadIdx.x"))
    f = tw.build(schedule, [A, B], device)
    own = tw.tune(OWN_KERNELS[device], {}, [ones[0], 0 * ones[0], 4], {1: 2 * ones[0]}, budget=0).kernel

    def calls(make):
        x, y, a, b, c = make(ones[0]), make(ones[0]), *(make(np.ones((8, 8), np.float32)) for _ in range(3))
        matrices, vectors, outputs = map(tw.ragged.RaggedArray.from_buffer, map(make, ([ones], ones, ones)))
        plan = tw.ragged.plan_gemv(1, matrices, [0], vectors, [0], 0, outputs[:1], budget=0)
        return {
            "op @ x": lambda: op @ x,
            "op(x, out=y)": lambda: op(x, out=y),
            "op.bind(x, out=y)": op.bind(x, out=y),
            "mm(a, b)": lambda: mm(a, b),
            "mm(a, b, out=c)": lambda: mm(a, b, out=c),
            "a built schedule": lambda: f(x, y),
            "an own kernel": lambda: own(x, y, 4),
            "a ragged plan": plan,
        }

    return calls


def to_pyopencl(host):
    from pyopencl.array import to_device

    return to_device(open_device("opencl").stream, np.array(host))


def bare_launch_seconds(count=500):
    """The driver's share of a call: cuLaunchKernelEx of an empty kernel on the default stream, from C."""
    from cuda.bindings import driver

    gpu, launches = open_device("cuda"), load_library(BARE_LAUNCHES, []).launches
    launches.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int
    launch = int(driver.cuGetProcAddress(b"cuLaunchKernelEx", 12000, 0)[1])
    function, _module = gpu.function(Kernel('extern "C" __global__ void empty() {}', "empty", ""))

    def work():
        if status := launches(launch, function, count):
            raise gpu.failure(status)

    with gpu.current():
        return median_seconds(work, 1) / count


def call(device):
    """Whole calls of tiny kernels, so nearly all of each is overhead."""
    libraries = {
        "cpu": {
            "numpy": (np.array, 1.5),
            "torch": (lambda host: sys.modules["torch"].tensor(np.array(host)), 3),
        },
        "cuda": {
            "torch": (lambda host: sys.modules["torch"].tensor(np.array(host), device="cuda"), 5.5),
            "cupy": (lambda host: sys.modules["cupy"].array(np.array(host)), 10),
        },
        "opencl": {"pyopencl": (to_pyopencl, None)},
    }.get(device, {})
    calls = tiny_operators(device) if libraries else None
    if device == "cuda":
        yield "the floor, a bare launch from C", bare_launch_seconds() * 1e6, None, "us"
    for name, (make, target) in libraries.items():
        if importlib.util.find_spec(name):
            importlib.import_module(name)
            if name == "torch":
                x, add = make(np.ones(4)), sys.modules["torch"].add
                yield (
                    "for scale, torch.add(x, x, out=x)",
                    median_seconds(partial(add, x, x, out=x), 500) * 1e6,
                    None,
                    "us",
                )
            for form, work in calls(make).items():
                yield f"{form}, {name}", median_seconds(work, 500) * 1e6, target, "us"


def start(device):
    for name, arguments in {
        "import tilewright": ["-c", "import tilewright"],
        "--help": ["-m", "tilewright", "--help"],
    }.items():
        command = [sys.executable, *arguments]
        yield (
            name,
            median_seconds(lambda c=command: subprocess.run(c, capture_output=True, check=True), 1),
            0.3,
            "s",
        )


def making(device):
    """In a new process with a used cache, once the modules are imported and any GPU has its context."""
    side, dtype = (4096, "fp16") if device == "cuda" else (1024, "fp32")
    gemm = f"tw.gemm.tune(range(1, 513), {side}, {side}, a='{dtype}:row', device=device, budget=%d)"
    with tempfile.TemporaryDirectory() as folder:
        for name, statement, target in [
            ("making a GEMM for m from 1 to 512, budget=0", gemm % 0, 0.15),
            ("the same after a finished search of 10 s", gemm % 10, 0.15),
            ("loading it", "tw.load(file)", 0.15),
            ("a new 50 x 50 matrix, budget=0", "tw.sparse.tune(small, device, budget=0)", 0.03),
        ]:
            command = [sys.executable, "-c", MAKE, device, f"{folder}/operator.tw", statement]
            environment = os.environ | {"TILEWRIGHT_CACHE_DIR": f"{folder}/cache"}
            _, *cached = (float(subprocess.check_output(command, env=environment)) for _ in range(6))
            yield name, statistics.median(cached), target, "s"


def packing(device):
    """The slowest of the designs that a search starts from, at 30 million nonzeros."""
    matrix = as_matrix(gallery.generate("elasticity"))
    info = open_device(device).info
    times = [
        statistics.median(timeit.repeat(lambda c=config: SpmvTask(matrix, info).build(c), number=1, repeat=3))
        for config in SpmvTask(matrix, info).priors()
    ]
    yield (
        f"packing {matrix.nnz:,} nonzeros on {host.cores()} cores",
        max(times),
        0.5 if host.cores() >= 16 else None,
        "s",
    )


def tune_apart(file, device, budget, trials=0):
    """Seconds and peak bytes of a tune with an empty cache, over its process, worker and compilers."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", TUNE, file, device, str(budget), str(trials)]
        process = psutil.Popen(
            command, stdout=subprocess.PIPE, env=os.environ | {"TILEWRIGHT_CACHE_DIR": cache}
        )
        peak = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                # Proportional sizes, so that a library that two of them map counts once.
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in family))
            time.sleep(0.05)
        return float(process.stdout.read()), peak


def tuning(device):
    for name, scale, budgets in [("elasticity", 0.01, [1, 5]), ("road", 1, [10]), ("elasticity", 1, [3, 10])]:
        matrix = gallery.generate(name, scale)
        size = (matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes) / 1e6
        with tempfile.TemporaryDirectory() as folder:
            sp.save_npz(file := Path(folder) / "matrix.npz", matrix, compressed=False)
            for budget in budgets:
                seconds, peak = tune_apart(file, device, budget)
                yield f"budget={budget}, {matrix.nnz:,} nonzeros", seconds, budget + max(1, budget / 10), "s"
        yield f"peak memory, {size:.0f} MB of CSR", peak / 1e6, 5 * size + 400, "MB"


def growth(device):
    """A search of a fixed number of trials, at 3 and at 30 million nonzeros."""
    for name, scale in [("elasticity", 0.1), ("uniform", 0.19)]:
        figures = []
        for factor in (1, 10):
            matrix = gallery.generate(name, scale * factor)
            with tempfile.TemporaryDirectory() as folder:
                sp.save_npz(file := Path(folder) / "matrix.npz", matrix, compressed=False)
                seconds, peak = tune_apart(file, device, 600, trials=4)
            yield f"4 trials, {name}, {matrix.nnz:,} nonzeros", seconds, None, f"s, and {peak / 1e6:,.0f} MB"
            figures.append(np.array([seconds, peak]))
        for what, ratio in zip(("time", "peak memory"), figures[1] / figures[0], strict=True):
            yield f"{what} for 10x the nonzeros", ratio, 10, "x"


if __name__ == "__main__":
    main(__doc__, call, start, making, packing, tuning, growth, devices=("cpu", "cuda", "opencl"))
