"""examples/schedules.py beside NumPy, cuBLAS and the memory's bandwidth, and the compiler's costs.

    env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python benchmarks/schedules.py --device cpu
    python benchmarks/schedules.py --device cuda

It needs threadpoolctl on the CPU, and PyTorch on CUDA. It exits with 1 if a figure misses its target.
"""

import importlib.util
import runpy
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from figures import AtLeast, in_graph, main, median_seconds

import tilewright as tw
import tilewright.compat.tvm as tvm
from tilewright import te
from tilewright.runtime import host
from tilewright.runtime.bandwidth import read_bandwidth
from tilewright.runtime.registry import open_device
from tilewright.runtime.timing import time_in_turn

EXAMPLE = Path(__file__).parents[1] / "examples" / "schedules.py"
SCHEDULES = runpy.run_path(str(EXAMPLE))
L2_BYTES = 50 << 20

FIRST_BUILD = """
import runpy, sys, time, tilewright as tw
from tilewright.runtime.registry import open_device
schedule, build = runpy.run_path(sys.argv[1])[sys.argv[2]](int(sys.argv[3])), tw.build
open_device(sys.argv[4])
start = time.perf_counter()
build(*schedule, sys.argv[4])
print(time.perf_counter() - start)
"""


def require_close(result, exact, scale):
    error = float((abs(result - exact) / scale).max())
    if not error < 1e-5:
        sys.exit(f"wrong result: the relative error is {error}")


def in_turn(rivals, rounds=15):
    """Median seconds. Each turn starts after the last rival's threads have stopped spinning, and warms up."""
    samples = [[] for _ in rivals]
    for _ in range(rounds):
        for work, taken in zip(rivals, samples, strict=True):
            time.sleep(0.15)
            for _ in range(5):
                start = time.perf_counter()
                work()
                taken.append(time.perf_counter() - start)
            del taken[-5:-3]
    return [statistics.median(taken) for taken in samples]


def cpu_gemm(n=1024):
    from threadpoolctl import threadpool_limits

    a, b, c = np.random.default_rng(0).uniform(-1, 1, (3, n, n)).astype(np.float32)
    exact, scale = a.astype(float) @ b, abs(a) @ abs(b)
    for threads in sorted({1, min(2, host.cores()), host.cores()}):
        function = tw.build(*SCHEDULES["cpu_gemm"](n), threads=threads)
        c[:] = np.nan
        function(a, b, c)
        require_close(c, exact, scale)
        with threadpool_limits(threads):
            ours, theirs = in_turn([partial(function, a, b, c), partial(np.matmul, a, b, out=c)])
        rates = f"{2e-9 * n**3 / ours:.0f} against {2e-9 * n**3 / theirs:.0f} GFLOP/s"
        yield f"GEMM {n}, threads={threads}, {rates}", theirs / ours, AtLeast(0.65), "x NumPy"


def on_gpu(rivals):
    """Median seconds of a call. Each rival is a list of calls to go round."""
    return time_in_turn([in_graph(calls) for calls in rivals], 1.0, 0.1)


def gpu_gemm():
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    for n in 2048, 4096, 8192:
        function = tw.build(*SCHEDULES["gpu_gemm"](n), "cuda")
        sets = [torch.rand(3, n, n, device="cuda") * 2 - 1 for _ in range(2 * L2_BYTES // (8 * n * n) + 1)]
        a, b, c = sets[0]
        function(a, b, c.fill_(np.nan))
        require_close(c, a.double() @ b.double(), abs(a) @ abs(b))
        products = function, lambda a, b, c: torch.mm(a, b, out=c)
        times = on_gpu([[partial(product, *matrices) for matrices in sets] for product in products])
        ours, theirs = (2e-12 * n**3 / seconds for seconds in times)
        yield f"GEMM {n}, {ours:.1f} against {theirs:.1f} TFLOP/s", ours / theirs, AtLeast(0.8), "x cuBLAS"


def gemm(device):
    return cpu_gemm() if device == "cpu" else gpu_gemm()


def bandwidth(device):
    if device == "cpu":
        return
    import torch

    peak = read_bandwidth(open_device(device))
    yield "read bandwidth", peak / 1e9, None, "GB/s"
    add, row_sums = (tw.build(*SCHEDULES[name](), device) for name in ("gpu_add", "gpu_row_sums"))
    cases = []
    for n in 1 << 27, 100_000_001:
        a, b, c = (torch.rand(n, device=device) for _ in range(3))
        add(a, b, c.fill_(np.nan))
        require_close(c, a.double() + b, a + b + 1)
        cases.append((f"a + b, {n:,}", 12 * n, partial(add, a, b, c), partial(torch.add, a, b, out=c)))
    for shape in (16384, 16384), (65536, 4096), (20_000, 10_001):
        a, b = torch.rand(shape, device=device), torch.full(shape[:1], np.nan, device=device)
        row_sums(a, b)
        require_close(b, exact := a.sum(1, dtype=torch.float64), exact)
        cases.append(
            (
                f"row sums, {shape}",
                a.nbytes + b.nbytes,
                partial(row_sums, a, b),
                partial(torch.sum, a, 1, out=b),
            )
        )
    for name, nbytes, *works in cases:
        ours, theirs = on_gpu([[work] for work in works])
        yield (
            f"{name}, {theirs / ours:.2f}x PyTorch",
            100 * nbytes / ours / peak,
            AtLeast(85),
            "% of bandwidth",
        )


def gather(device, rows, width, check_bounds):
    """B = A[J], where a row of A has `width` elements."""
    A, J = te.placeholder((rows, width)), te.placeholder(te.var("n"), "int32")
    B = te.compute((J.shape[0], width), lambda i, j: A[J[i], j])
    s = te.create_schedule(B.op, check_bounds=check_bounds)
    if device != "cpu":
        block, thread = s[B].split(s[B].fuse(*B.op.axis), 256)
        s[B].bind(block, te.thread_axis("blockIdx.x"))
        s[B].bind(thread, te.thread_axis("threadIdx.x"))
    return tw.build(s, [A, J, B], device)


def bounds_checks(device):
    """A gather does nothing but read, so this is the most that its check can cost."""
    rng, elements = np.random.default_rng(0), 1 << (18 if device == "cpu" else 26)
    for rows, width in (1 << 12, 1), (1 << 24, 1), (1 << 12, 64):
        a, j = rng.random((rows, width), np.float32), rng.integers(0, rows, elements // width, np.int32)
        arrays = [tvm.nd.array(each, tvm.device(device)) for each in (a, j, a[j] * np.nan)]
        functions = [gather(device, rows, width, checked) for checked in (True, False)]
        functions[0](*arrays)
        require_close(arrays[2].numpy(), a[j], 1)
        timers = [function.time_evaluator(number=1, repeat=5) for function in functions]
        checked, unchecked = np.median([[timer(*arrays).median for timer in timers] for _ in range(41)], 0)
        yield f"a checked gather from {rows:,} x {width}", checked / unchecked, None, "x the time unchecked"


def compiler(device):
    name, n = ("cpu_gemm", 1024) if device == "cpu" else ("gpu_gemm", 4096)
    # A new schedule each time, so that nothing of the last one's is remembered.
    fresh = iter([SCHEDULES[name](n) for _ in range(31)])
    # Making a schedule includes proving its reads in bounds.
    yield "making the GEMM's schedule", 1e3 * median_seconds(lambda: SCHEDULES[name](n), 1), 50, "ms"
    yield "lowering the GEMM", 1e3 * median_seconds(lambda: tw.lower(*next(fresh)), 1), 50, "ms"
    tw.build(*next(fresh), device)
    yield "a cached build", 1e3 * median_seconds(lambda: tw.build(*next(fresh), device), 1), 60, "ms"
    command = [sys.executable, "-c", FIRST_BUILD, str(EXAMPLE), name, str(n), device]
    runs = [float(subprocess.run(command, capture_output=True, check=True).stdout) for _ in range(3)]
    yield "a cached build, a process's first", 1e3 * statistics.median(runs), 60, "ms"


def call(device):
    """The whole call of a sum of four elements, so nearly all of it is overhead."""
    if device == "cpu":
        A = te.placeholder(te.var("n"))
        B = te.placeholder(A.shape)
        C = te.compute(A.shape, lambda i: A[i] + B[i])
        function = tw.build(te.create_schedule(C.op), [A, B, C])
    else:
        function = tw.build(*SCHEDULES["gpu_add"](), device)
    makers = {"tvm.nd": lambda: tvm.nd.array(np.ones(4, np.float32), tvm.device(device))}
    if device == "cpu":
        makers["NumPy"] = lambda: np.ones(4, np.float32)
    for library, make in [
        ("torch", lambda torch: torch.ones(4, device=device)),
        *[("cupy", lambda cupy: cupy.ones(4, np.float32))] * (device == "cuda"),
    ]:
        if importlib.util.find_spec(library):
            makers[library] = partial(make, importlib.import_module(library))
    for name, make in makers.items():
        yield (
            f"a call with {name} arrays",
            1e6 * median_seconds(partial(function, make(), make(), make()), 500),
            5,
            "us",
        )


if __name__ == "__main__":
    main(__doc__, gemm, bandwidth, bounds_checks, compiler, call)
