"""Tuned sparse products beside their peers: SciPy and MKL on the CPU, cuSPARSE at its best on CUDA.

    python benchmarks/spmv.py run real --device cpu --threads 2 --dtype float64 --budget 5
    python benchmarks/spmv.py run real --device cuda --budget 0 3
    python benchmarks/spmv.py run large --device cuda --budget 0 10
    python benchmarks/spmv.py run large --device cuda --budget 0 --columns 8 32
    python benchmarks/spmv.py run large --device opencl --dtype float32
    python benchmarks/spmv.py run cnr-2000 road --device cuda --dtype float32
    python benchmarks/spmv.py table results/*.jsonl

`real` is every .mtx.gz in --matrices, and `large` is the gallery at scale 1. Each result is added to
--results as it ends. `table` merges any number of those files, the latest of a case winning, and
exits with 1 if a complete set misses its target. It compares an OpenCL result with the CUDA result for
the same GPU, if there is one.
"""

import argparse
import ctypes
import itertools
import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import recording
from figures import AtLeast

import tilewright as tw
from tilewright.baselines.spmm import compare_block
from tilewright.baselines.spmv import compare, outcome
from tilewright.report.trials import write_csv
from tilewright.sparse import gallery
from tilewright.tuning import store

BUDGET = 10.0
MATRICES = Path(__file__).parents[2] / "shared" / "matrices"
SET_SIZES = {"real": 20, "large": len(gallery.FAMILIES)}
BOTH = "float32", "float64"
# (set, text in the hardware's name, peer, dtypes, budget): least geometric mean, least worst case.
TARGETS = {
    ("large", "H100", "cuSPARSE", ("float32",), BUDGET): (1.55, 1.05),
    ("large", "H100", "cuSPARSE", ("float64",), BUDGET): (1.4, 1.05),
    ("real", "H100", "cuSPARSE", ("float64",), 3.0): (2.0, 1.3),
    ("real", ", 2 threads)", "SciPy", ("float64",), 5.0): (3.8, 2.0),
    ("real", ", 2 threads)", "MKL", BOTH, 5.0): (1.4, 0.95),
    ("large", "H100", "our CUDA", ("float32",), BUDGET): (0.85, 0),
    # A block's design does not depend on the search.
    ("large", "H100", "cuSPARSE, 8 columns", BOTH, 0): (1.2, 0.9),
    ("large", "H100", "cuSPARSE, 32 columns", BOTH, 0): (1.2, 0.9),
    ("large", "H100", "cuSPARSE", BOTH, 0): (1.0, 0),
    ("real", "H100", "cuSPARSE", ("float64",), 0): (1.75, 1.1),
}


def load_cases(names, folder):
    """(set, name, matrix) for each case. All are ready before any is timed."""
    real = {path.name.removesuffix(".mtx.gz"): path for path in sorted(folder.glob("*.mtx.gz"))}
    sets = {"real": list(real), "large": list(gallery.FAMILIES)}
    if "real" in names and not real:
        print(f"skipping the real matrices: {folder} holds none", file=sys.stderr)
    chosen = [case for name in names for case in sets.get(name, [name])]
    if unknown := [name for name in chosen if name not in real and name not in gallery.FAMILIES]:
        sys.exit(f"no such matrix in {folder} or the gallery: {', '.join(unknown)}")

    def load(name):
        return (
            ("real", name, tw.sparse.read(real[name]))
            if name in real
            else ("large", name, gallery.generate(name))
        )

    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as pool:
        return list(pool.map(load, chosen))


def measure(op, name, columns):
    """A record for each peer, or for each count of columns."""
    if columns:
        for count in columns:
            comparison = compare_block(op, count)
            record = outcome(op, name, comparison).record
            yield record | {"against": f"{record['peer'].split()[0]}, {count} columns", "design": None}
        return
    both = compare(op, mkl=True)
    for comparison in filter(None, [both, both.mkl]):
        record = outcome(op, name, comparison).record
        yield record | {"against": (record["peer"] or "nothing").split()[0]}


def cusparse_version():
    from tilewright.baselines import cusparse

    parts = [ctypes.c_int() for _ in range(3)]
    for which, part in enumerate(parts):
        cusparse.library().cusparseGetProperty(which, ctypes.byref(part))
    return ".".join(str(part.value) for part in parts)


def run(args):
    args.results.parent.mkdir(parents=True, exist_ok=True)
    records = []
    # Kernels compiled for one case serve the next, as for a user. No trial does.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWRIGHT_CACHE_DIR"] = cache
        cases = load_cases(args.cases, args.matrices)
        for budget, (group, name, matrix), dtype in itertools.product(args.budget, cases, args.dtype):
            store.clear()
            op = tw.sparse.tune(matrix, args.device, budget=budget, dtype=dtype, threads=args.threads)
            if args.trials and budget:
                write_csv(args.trials / f"{name}-{dtype}-{op.device.partition(':')[0]}.csv", op.tuning)
            for record in measure(op, name, args.columns):
                record |= {"set": group, "budget": budget, "when": datetime.now(UTC).isoformat()}
                with args.results.open("a", encoding="utf-8") as file:
                    print(json.dumps(record), file=file)
                print(row(record), file=sys.stderr, flush=True)
                records.append(record)
    if (args.device or "").startswith("cuda"):
        print(f"cuSPARSE {cusparse_version()}")
    if args.record:
        recording.record(figures_of_whole_sets(records), args.threads)
    return table([args.results])


def row(r):
    # There is no speed-up if other work disturbed the samples.
    speedup = f"{r['speedup']:.2f}x" if r["speedup"] else "too noisy"
    peer = f"{r['peer_time_us']:.2f} | {speedup}" if r["peer"] else "none | "
    return (
        f"| {r['matrix']} | {r['dtype']} | {r['time_us']:.2f} | {peer} | {r['bandwidth_share']:.0%} "
        f"| {r['trials']} | {r['tuning_seconds']:.1f} | {r['skeleton'] or ''} |"
    )


def beside_cuda(records):
    """Each OpenCL record again, with our CUDA operator on the same model of GPU as its peer."""

    def case(r):
        return r["hardware"].partition("(")[2].partition(",")[0], r["matrix"], r["dtype"], r["budget"]

    cuda = {case(r): r["time_us"] for r in records if r["against"] == "cuSPARSE"}
    for r in records:
        if r["device"].startswith("opencl") and r["against"] == "SciPy" and (time := cuda.get(case(r))):
            yield r | {"against": "our CUDA", "peer_time_us": time, "speedup": time / r["time_us"]}


def grouped(records):
    """The cases of each (hardware, set, peer, dtype, budget), by matrix. The latest record wins."""
    groups = defaultdict(dict)
    for r in records:
        groups[r["hardware"], r["set"], r["against"], r["dtype"], r["budget"]][r["matrix"]] = r
    return groups


def targets_for(hardware, group, against, dtype, budget):
    """The least geometric mean and the least worst case, where 0 is no target."""
    for (its_set, chip, peer, dtypes, its_budget), targets in TARGETS.items():
        if (its_set, peer, its_budget) == (group, against, budget) and chip in hardware and dtype in dtypes:
            return targets
    return 0, 0


def figures_of_whole_sets(records):
    for key, cases in grouped(records).items():
        _, group, against, dtype, budget = key
        speedups = [record["speedup"] for record in cases.values() if record["speedup"]]
        if len(speedups) >= SET_SIZES[group]:
            title, (mean, worst) = f"{group}, {dtype}, {budget:g} s, over {against}", targets_for(*key)
            yield f"{title}, geometric mean", statistics.geometric_mean(speedups), mean and AtLeast(mean), "x"
            yield f"{title}, worst", min(speedups), worst and AtLeast(worst), "x"


def table(files):
    lines = (line for file in files for line in file.read_text("utf-8-sig").splitlines() if line.strip())
    records = sorted(map(json.loads, lines), key=lambda record: record["when"])
    groups = grouped([*records, *beside_cuda(records)])
    missed = False
    for (hardware, group, against, dtype, budget), cases in sorted(groups.items()):
        print(f"\n## {group}, {dtype}, {budget:g} s budget, on {hardware}, against {against}\n")
        print(
            "| Matrix | dtype | Time, us | Peer, us | Speed-up | Bandwidth | Trials | Tuning, s | Skeleton |"
        )
        print("| --- " * 9 + "|")
        print(*(row(cases[name]) for name in sorted(cases, key=str.lower)), sep="\n")
        if not (speedups := [record["speedup"] for record in cases.values() if record["speedup"]]):
            continue
        mean, worst = statistics.geometric_mean(speedups), min(speedups)
        verdict = f"\n{len(speedups)} of {SET_SIZES[group]}: geometric mean {mean:.2f}x, worst {worst:.2f}x"
        least_mean, least_worst = targets_for(hardware, group, against, dtype, budget)
        if least_mean:
            met, whole = mean >= least_mean and worst >= least_worst, len(speedups) >= SET_SIZES[group]
            outcome = "not judged on a subset" if not whole else "met" if met else "MISSED"
            verdict += f"; target {least_mean}x{f' and {least_worst}x' * bool(least_worst)}: {outcome}"
            missed |= whole and not met
        rate = statistics.geometric_mean(max(r["trials"], 1) / r["tuning_seconds"] for r in cases.values())
        verdict += f"\n{rate:.1f} trials a second" if budget else ""
        print(verdict)
    return int(missed)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    runner = commands.add_parser("run")
    runner.add_argument("cases", nargs="+", help="real, large, or names of matrices")
    runner.add_argument("--device")
    runner.add_argument("--threads", type=int)
    runner.add_argument("--dtype", nargs="+", default=["float32", "float64"])
    runner.add_argument("--budget", type=float, nargs="+", default=[BUDGET])
    runner.add_argument("--columns", type=int, nargs="+", help="time blocks of so many vectors instead")
    runner.add_argument("--trials", type=Path, help="a folder for each case's trials, as CSV")
    runner.add_argument("--matrices", type=Path, default=MATRICES)
    runner.add_argument("--results", type=Path, default=Path("results/spmv.jsonl"))
    recording.add_option(runner)
    commands.add_parser("table").add_argument("files", nargs="+", type=Path)
    args = parser.parse_args()
    sys.exit(run(args) if args.command == "run" else table(args.files))


if __name__ == "__main__":
    main()
