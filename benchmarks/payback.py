"""What a search costs and gains. It exits with 1 if a figure misses its target.

    python benchmarks/payback.py large --device cuda
    python benchmarks/payback.py gain busy --device cpu --threads 2

large   the gallery at scale 1: the default search's seconds, and its winner beside that of a 20 s search
gain    real matrices: the winner of a 5 s search beside the heuristic's choice and SciPy. The target for the
        mean is over the released heuristic, whose design for each matrix --designs gives, as JSON
busy    real matrices: a search under three busy processes a core, beside one on the quiet machine
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from figures import AtLeast, parser_for, run
from spmv import MATRICES, load_cases

import tilewright as tw
from tilewright.baselines.checking import random_values
from tilewright.report.trials import write_csv
from tilewright.runtime import host
from tilewright.runtime.cpu import host_clock
from tilewright.runtime.timing import among_others, sample_in_turn
from tilewright.tuning import store


def tuned(matrix, args, **options):
    store.clear()
    return tw.sparse.tune(matrix, args.device, dtype=args.dtype, threads=args.threads, **options)


def afresh(operators, seconds, *others):
    """The samples of each operator, in turn."""
    first = operators[0]
    x, y = (first._device.upload(random_values(size, first.dtype)) for size in first.shape[::-1])
    timed = [among_others(op._device, op._on_buffers(x.handle, y.handle).queue) for op in operators]
    return sample_in_turn([*timed, *others], seconds)


def large(args):
    seconds, losses = [], []
    for _, name, matrix in load_cases(args.cases or ["large"], args.matrices):
        # A number of trials keeps it from stopping at the floor.
        quick, thorough = tuned(matrix, args), tuned(matrix, args, budget=20, trials=10**6)
        if args.trials:
            write_csv(args.trials / f"{name}.csv", thorough.tuning)
        ours, best = (each.median for each in afresh([quick, thorough], 0.1))
        seconds.append(quick.tuning.seconds)
        losses.append(ours / best)
        searches = (
            f"{len(op.tuning.trials)} trials in {op.tuning.seconds:.1f} s" for op in (quick, thorough)
        )
        print(f"{name}: {ours * 1e6:.1f} us and {best * 1e6:.1f} us;", *searches, flush=True)
    yield "the default search, geometric mean", geometric_mean(seconds), 2.5, "s"
    yield "the default search, longest", max(seconds), 2.5, "s"
    yield "its time over a 20 s search's, geometric mean", geometric_mean(losses), 1.03, "x"
    yield "its time over a 20 s search's, worst", max(losses), 1.03, "x"


def gain(args):
    designs = json.loads(args.designs.read_text("utf-8-sig")) if args.designs else {}
    gains, over_given, speedups = [], [], []
    for _, name, matrix in load_cases(args.cases or ["real"], args.matrices):
        guess, found = tuned(matrix, args, budget=0), tuned(matrix, args, budget=5)
        given = tuned(matrix, args, budget=0, design=designs.get(name))
        if args.trials:
            write_csv(args.trials / f"{name}.csv", found.tuning)
        csr, x = found.tocsr(), random_values(found.shape[1], found.dtype)
        scipy = partial(host_clock, partial(csr.__matmul__, x))
        first, best, other, peer = (each.median for each in afresh([guess, found, given], 0.8, scipy))
        gains.append(1.0 if guess.design == found.design else first / best)
        over_given.append(other / best)
        speedups.append(peer / best)
        ratios = f"{gains[-1]:.2f}x the heuristic, {other / best:.2f}x the given, {speedups[-1]:.2f}x SciPy"
        print(f"{name}: {best * 1e6:.1f} us, {ratios}", flush=True)
    yield "over the heuristic, geometric mean", geometric_mean(gains), None, "x"
    yield "over the heuristic, worst", min(gains), AtLeast(1), "x"
    if designs:
        yield "over the given designs, geometric mean", geometric_mean(over_given), AtLeast(1.25), "x"
        yield "over the given designs, worst", min(over_given), AtLeast(1), "x"
    yield "over SciPy, geometric mean", geometric_mean(speedups), None, "x"


@contextmanager
def busy_cores():
    # A session each, since Linux can share the cores among sessions first, and the worker has its own.
    command = sys.executable, "-c", "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
    spinners = [subprocess.Popen(command, start_new_session=True) for _ in range(3 * host.cores())]
    try:
        yield
    finally:
        for each in spinners:
            each.kill()
            each.wait()


def busy(args):
    """Both searches have the same trials, and the one on busy cores as long as those take."""
    losses, shares, noticed = [], [], 0
    for _, name, matrix in load_cases(
        args.cases or ["wang4", "cage11", "email-Enron", "bcsstk16"], args.matrices
    ):
        quiet = tuned(matrix, args, budget=600, trials=30)
        with busy_cores():
            disturbed = tuned(matrix, args, budget=600, trials=30)
        best, ours = afresh([quiet, disturbed], 0.6)
        losses.append(ours.median / best.median)
        shares.append(disturbed.tuning.best.time / min(ours.seconds))
        noticed += disturbed.tuning.disturbed
        print(
            f"{name}: {losses[-1]:.3f}x the quiet winner's time, in {disturbed.tuning.seconds:.0f} s",
            flush=True,
        )
    yield "the busy search's winner over the quiet one's, worst", max(losses), 1.1, "x"
    yield "its reported time over its fastest sample afresh, least", min(shares), AtLeast(0.8), "x"
    yield "searches that said they were disturbed", noticed, AtLeast(len(losses)), ""


if __name__ == "__main__":
    parser = parser_for(__doc__, parts := [large, gain, busy])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--dtype", default="float64")
    parser.add_argument("--cases", nargs="+", help="names of matrices, in place of a part's own")
    parser.add_argument("--matrices", type=Path, default=MATRICES)
    parser.add_argument("--designs", type=Path, help="for gain")
    parser.add_argument("--trials", type=Path, help="a folder for each case's trials, as CSV")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWRIGHT_CACHE_DIR"] = cache
        run(parser, parts)
