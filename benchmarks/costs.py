"""What Tilewright itself costs: a call, an import, packing, the budget's overrun, and memory while tuning.

    python benchmarks/costs.py --device cpu
    python benchmarks/costs.py --device cuda call tuning

It exits with 1 if a figure misses its target.
"""

import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import scipy.sparse as sp
from figures import main, median_seconds

import tilewright as tw
from tilewright.runtime import host
from tilewright.runtime.registry import open_device
from tilewright.sparse import gallery
from tilewright.sparse.intake import as_matrix
from tilewright.sparse.task import SpmvTask

TUNE = """
import sys, time, scipy.sparse, tilewright
matrix, tune = scipy.sparse.load_npz(sys.argv[1]), tilewright.sparse.tune
start = time.monotonic()
tune(matrix, sys.argv[2], budget=float(sys.argv[3]), trials=int(sys.argv[4]) or None)
print(time.monotonic() - start)
"""


def call(device):
    """The whole call on a 4 x 4 matrix, so nearly all of it is overhead."""
    op, x = tw.sparse.tune(sp.eye_array(4), device, budget=0), np.ones(4)
    libraries = {"NumPy": lambda module: x} if device == "cpu" else {}
    if device == "cuda":
        libraries = {
            "torch": lambda module: module.tensor(x, device="cuda"),
            "CuPy": lambda module: module.asarray(x),
        }
    for name, make in libraries.items():
        if importlib.util.find_spec(name.lower()):
            given = make(importlib.import_module(name.lower()))
            out, target = op @ given, 5 if device == "cpu" else 10
            for form, work in {
                "op @ x": lambda v=given: op @ v,
                "op(x, out=y)": lambda v=given, y=out: op(v, out=y),
            }.items():
                yield f"{form}, {name}", median_seconds(work, 2000) * 1e6, target, "us"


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
    main(__doc__, call, start, packing, tuning, growth)
