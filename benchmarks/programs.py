"""Runs the example programs, and reports how many times as fast each is with Tilewright.

    python benchmarks/programs.py finite_elements training --device cpu
    python benchmarks/programs.py pagerank training --device cuda

finite_elements  20 solves, with all set-up, beside the faster of SciPy and PyAMG
pagerank         many PageRanks of one graph, with all set-up, beside SciPy or CuPy
training         a training step of two graph networks, beside PyTorch Geometric's fastest path

They use every core. Each example says which packages it needs.
"""

import re
import subprocess
import sys
from pathlib import Path

from figures import AtLeast, parser_for, run

EXAMPLES = Path(__file__).parents[1] / "examples"
TRAINING_TARGETS = {"GCN": 1.3, "GAT": 2.5}


def output_of(example, args, *options):
    command = [sys.executable, EXAMPLES / example, f"--device={args.device}", *options]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(output, end="", flush=True)
    return output


def over_fastest_peer(title, totals):
    """`totals` has the name and the seconds of each side, as an example prints them."""
    peer = min(float(seconds) for name, seconds in totals if not name.startswith("Tilewright"))
    for name, seconds in totals:
        if budget := re.match(r"Tilewright, (budget=\d+)", name):
            yield f"{title}, {budget[1]}", peer / float(seconds), None, "x"


def finite_elements(args):
    output = output_of("finite_elements.py", args, f"--size={70 * args.scale ** (1 / 3):.0f}", "--solves=20")
    yield from over_fastest_peer("finite elements", re.findall(r"(?m)^(.+): ([\d.]+) s, of which", output))


def pagerank(args):
    pages, solves = (500_000, 20) if args.device == "cpu" else (1_000_000, 200)
    options = f"--size={pages * args.scale:.0f}", f"--solves={solves}", "--budget", "0", "5"
    output = output_of("pagerank.py", args, *options)
    yield from over_fastest_peer("PageRank", re.findall(r"(?m)^(.+?) +([\d.]+) s = ", output))


def training(args):
    nodes = 20_000 if args.device == "cpu" else 200_000
    output = output_of("graph_networks.py", args, f"--nodes={nodes * args.scale:.0f}", "--compile")
    for network, ratio in re.findall(r"(?m)^(\w+): .* a step is ([\d.]+) times as fast", output):
        yield f"{network}, a training step", float(ratio), AtLeast(TRAINING_TARGETS[network]), "x"


if __name__ == "__main__":
    parser = parser_for(__doc__, parts := [finite_elements, pagerank, training])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--scale", type=float, default=1, help="of the problems' sizes, for a quick look")
    run(parser, parts)
