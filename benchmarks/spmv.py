"""Tuned SpMV beside its peer: SciPy on the CPU, cuSPARSE at its best on CUDA.

    python benchmarks/spmv.py run real --device cpu --threads 2 --dtype float64
    python benchmarks/spmv.py run real large --device cuda
    python benchmarks/spmv.py run cnr-2000 road --device cuda --dtype float32
    python benchmarks/spmv.py table results/*.jsonl

`real` is every .mtx.gz in --matrices, and `large` is the gallery at scale 1. Each result is added to
--results as it ends. `table` merges any number of those files, the latest of a case winning, and
exits with 1 if a complete set misses its target.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import tilewright as tw
from tilewright.peers.spmv import summarise
from tilewright.sparse import gallery
from tilewright.tuning import store

BUDGET = 10.0
SET_SIZES = {"real": 20, "large": len(gallery.FAMILIES)}
# (set, text in the hardware's name, dtypes): least geometric mean, least worst case.
TARGETS = {
    ("real", ", 2 threads)", ("float64",)): (2.7, 1.5),
    ("real", "H100", ("float32", "float64")): (1.2, 0.9),
    ("large", "H100", ("float32", "float64")): (1.1, 0.9),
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


def run(args):
    args.results.parent.mkdir(parents=True, exist_ok=True)
    # Kernels compiled for one case serve the next, as for a user. No trial does.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWRIGHT_CACHE_DIR"] = cache
        for group, name, matrix in load_cases(args.cases, args.matrices):
            for dtype in args.dtype:
                store.clear()
                op = tw.sparse.tune(
                    matrix, args.device, budget=args.budget, dtype=dtype, threads=args.threads
                )
                record = summarise(op, name).to_json()
                record |= {"set": group, "budget": args.budget, "when": datetime.now(UTC).isoformat()}
                with args.results.open("a", encoding="utf-8") as file:
                    print(json.dumps(record), file=file)
                print(row(record), file=sys.stderr, flush=True)
    return table([args.results])


def row(r):
    peer = f"{r['peer_time_us']:.2f} | {r['speedup']:.2f}x" if r["peer"] else "none | "
    return (
        f"| {r['matrix']} | {r['dtype']} | {r['time_us']:.2f} | {peer} | {r['bandwidth_share']:.0%} "
        f"| {r['trials']} | {r['tuning_seconds']:.1f} | {r['design'].partition(',')[0]} |"
    )


def table(files):
    records = [
        json.loads(line)
        for file in files
        for line in file.read_text("utf-8-sig").splitlines()
        if line.strip()
    ]
    groups = defaultdict(dict)
    for record in sorted(records, key=lambda record: record["when"]):
        groups[record["hardware"], record["set"], record["dtype"], record["budget"]][record["matrix"]] = (
            record
        )
    missed = False
    for (hardware, group, dtype, budget), cases in sorted(groups.items()):
        print(f"\n## {group}, {dtype}, {budget:g} s budget, on {hardware}\n")
        print(
            "| Matrix | dtype | Time, us | Peer, us | Speed-up | Bandwidth | Trials | Tuning, s | Storage |"
        )
        print("| --- " * 9 + "|")
        print(*(row(cases[name]) for name in sorted(cases, key=str.lower)), sep="\n")
        if not (speedups := [record["speedup"] for record in cases.values() if record["peer"]]):
            continue
        mean, worst = statistics.geometric_mean(speedups), min(speedups)
        verdict = f"\n{len(speedups)} of {SET_SIZES[group]}: geometric mean {mean:.2f}x, worst {worst:.2f}x"
        for (target_set, chip, dtypes), (least_mean, least_worst) in TARGETS.items():
            if (target_set, budget) == (group, BUDGET) and chip in hardware and dtype in dtypes:
                met, whole = mean >= least_mean and worst >= least_worst, len(speedups) >= SET_SIZES[group]
                outcome = "not judged on a subset" if not whole else "met" if met else "MISSED"
                verdict += f"; target {least_mean}x and {least_worst}x: {outcome}"
                missed |= whole and not met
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
    runner.add_argument("--budget", type=float, default=BUDGET)
    runner.add_argument("--matrices", type=Path, default=Path(__file__).parents[2] / "shared" / "matrices")
    runner.add_argument("--results", type=Path, default=Path("results/spmv.jsonl"))
    commands.add_parser("table").add_argument("files", nargs="+", type=Path)
    args = parser.parse_args()
    sys.exit(run(args) if args.command == "run" else table(args.files))


if __name__ == "__main__":
    main()
