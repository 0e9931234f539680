"""How good the search is: on recorded spaces, and on a device at equal wall budgets.

    python benchmarks/search.py replay cost hinted --jobs 16
    python benchmarks/search.py families --device cuda
    python benchmarks/search.py warm --device cuda

replay    The mean share of the optimum after 50, 100 and 200 trials, for each file in --spaces.
cost      The model's CPU time a trial: on those files, and over 2,000 trials among 10^12 configurations.
hinted    A recorded space with 100 trials of the same kernel on another GPU as its relative, and without.
families  `model` against `local` on three problems a family, each search at the family's default budget
          with an empty cache. It takes about 3 minutes for each of --repeats. Where `model` gains
          2% or more, it should be the family's `Task.strategy`.
warm      Five trials of a problem whose neighbour is tuned, against five with an empty store.

--jobs shares the seeds of `replay` and `hinted` among processes. Two runs on one device disturb each other's
times, so run subsets of --family side by side only on different devices. Winners are timed afresh, in turn.
It exits with 1 if a figure misses its target.
"""

import math
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from pathlib import Path
from unittest import mock

from figures import AtLeast, parser_for, run
from ragged_workloads import MIXES, mixed

import tilewright as tw
from tilewright.gemm.space.catalogue import Selection
from tilewright.gemm.task import GemmTask
from tilewright.ragged.engines import engine_for
from tilewright.ragged.operands import gathered
from tilewright.ragged.space.classes import classified
from tilewright.ragged.synthetic_inputs import compacted
from tilewright.ragged.task import RaggedTask
from tilewright.runtime.registry import open_device
from tilewright.runtime.timing import time_in_turn
from tilewright.sparse import gallery
from tilewright.sparse.intake import as_matrix
from tilewright.sparse.task import SpmvTask
from tilewright.tuning import replay as replaying
from tilewright.tuning.records import Trial, attempts
from tilewright.tuning.replay.recorded import read_recording
from tilewright.tuning.search import search
from tilewright.tuning.settings import Settings
from tilewright.tuning.space import Space, Union, config_key
from tilewright.tuning.strategies import model
from tilewright.tuning.strategies.context import SearchContext, SimilarProblem
from tilewright.tuning.verify import Verifier

SPACES = Path(__file__).parents[2] / "shared" / "tuning-spaces"
COUNTS = 50, 100, 200
SHARES = {"gemm_RTX_3090": (0.90, 0.96, 0.99), "convolution_A4000": (0.85, 0.92, 0.99)}
MILLISECONDS_A_TRIAL = 30
KIN = "convolution_A4000", "convolution_A100_T4"
BUDGETS = {"sparse": 10, "gemm": 10, "ragged": 5}
WARM_TRIALS = 5


def files(args):
    found = {path.name.split(".")[0]: path for path in sorted(args.spaces.glob("*.json*"))}
    if not found:
        print(f"skipped, since {args.spaces} holds no recorded space")
    return found


@cache
def recorded(path):
    recording = read_recording(path)
    return recording, replaying.space_of(recording)


def trials_of(path, count, seed, strategy="model", similar=()):
    return replaying.replay(*recorded(path), Settings(math.inf, count, seed, strategy), similar).trials


def shares(path, counts, strategy, relative, seed):
    """A search does not know how many trials it may have, so a long one holds the shorter ones."""
    similar = [SimilarProblem(0, trials_of(relative, 100, seed))] if relative else []
    times = [trial.time or math.inf for trial in trials_of(path, max(counts), seed, strategy, similar)]
    optimum = min(entry.trial.time or math.inf for entry in recorded(path)[0].entries.values())
    return [optimum / min(times[:count]) for count in counts]


def mean_shares(args, path, counts, relative=None):
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    with ProcessPoolExecutor(args.jobs) as pool:
        rows = pool.map(partial(shares, path, counts, args.strategy, relative), seeds)
        return [statistics.mean(column) for column in zip(*rows, strict=True)]


def replay(args):
    for name, path in files(args).items():
        targets = map(AtLeast, SHARES[name]) if name in SHARES else [None] * len(COUNTS)
        for count, share, target in zip(COUNTS, mean_shares(args, path, COUNTS), targets, strict=True):
            yield f"{name}, {count} trials", share, target, "of the optimum"


def hinted(args):
    found, counts = files(args), (10, 25, 50)
    for name, other in (KIN, KIN[::-1]) if set(KIN) <= set(found) else ():
        cold, warm = (mean_shares(args, found[name], counts, relative) for relative in (None, found[other]))
        for count, alone, helped in zip(counts, cold, warm, strict=True):
            title = f"{name}, {count} trials: {helped:.3f} after {other}, {alone:.3f} alone"
            yield title, helped / alone, AtLeast(1) if count == counts[0] else None, "x"


def cost(args):
    for name, path in files(args).items():
        recorded(path)
        start = time.process_time()
        count = len(trials_of(path, max(COUNTS), 0))
        yield name, (time.process_time() - start) / count * 1e3, MILLISECONDS_A_TRIAL, "ms a trial"
    space, trials = Union((Space({f"p{i}": range(1, 11) for i in range(12)}),)), {}
    start = time.process_time()
    for config in islice(
        filter(None, model(SearchContext(space, (), trials, random.Random(0), False))), 2000
    ):
        seconds = 1 + sum(math.log(value / 3) ** 2 for value in config.values())
        trials[config_key(config)] = Trial(config, "ok", seconds, score=seconds)
    yield (
        "10^12 points",
        (time.process_time() - start) / len(trials) * 1e3,
        MILLISECONDS_A_TRIAL,
        "ms a trial",
    )


def sparse(device, name, scale):
    matrix = as_matrix(gallery.generate(name, scale / (1 if device.kind == "cuda" else 10)), "float32")
    return partial(SpmvTask, matrix, device)


def gemm(device, dtype, *sizes):
    sizes, dtype = (sizes, dtype) if device.kind == "cuda" else ([size // 4 for size in sizes], "fp32")
    [catalogue] = Selection(None, (f"{dtype}:row", f"{dtype}:column", None)).catalogues(*sizes, device)
    return partial(GemmTask, catalogue.problem, catalogue.distinct, device)


def ragged(device, mix, nbytes):
    call = mixed(*MIXES[mix], nbytes=nbytes / (1 if device.kind == "cuda" else 10))
    a, x, y = (
        tw.ragged.RaggedArray(each, device.name) for each in (call.matrices, call.vectors, call.outputs)
    )
    problem = gathered({"A": a, "X": x, "Y": y, "Y_in": y}, call.a_js, call.x_js, (1.0, 0.0, 0.0)).problem
    classes = classified(problem)
    engine, _ = engine_for(problem, [each.geometry for each in classes], device, None, None)
    return partial(RaggedTask, compacted(problem), classes, engine, 0)


# Each problem, and its neighbour. They are for a GPU, and shrink elsewhere.
PROBLEMS = {
    sparse: [
        (("social", 0.1), ("social", 0.05)),
        (("circuit", 0.2), ("circuit", 0.15)),
        (("elasticity", 0.1), ("elasticity", 0.15)),
    ],
    gemm: [
        (("fp16", 1024, 1024, 1024), ("fp16", 1280, 1024, 768)),
        (("bf16", 96, 4096, 4096), ("bf16", 128, 4096, 4096)),
        (("fp32", 1000, 1500, 700), ("fp32", 1200, 1400, 800)),
    ],
    ragged: [
        (("8 to 128, float32", 16e6), ("8 to 128, float32", 24e6)),
        (("16 to 512, float32, 1 to 4 terms", 64e6), ("16 to 512, float32, 1 to 4 terms", 48e6)),
        (("1 to 4096, bf16", 64e6), ("1 to 4096, bf16", 96e6)),
    ],
}


@contextmanager
def empty_cache():
    """NVRTC keeps one too, which would favour whatever runs second."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TILEWRIGHT_CACHE_DIR=folder, CUDA_CACHE_DISABLE="1"),
    ):
        yield


def speed_up(task, device, slow, fast):
    """Of the second search's winner over the first's."""
    verifier = Verifier(device, task.checks(), task.timing.copies)
    configs = [result.best.config if result.best else task.priors()[0] for result in (slow, fast)]
    before, after = time_in_turn([verifier.timed(device.prepare(task.build(c))) for c in configs], 0.7)
    return before / after


def compared(args, contest, words, target=None):
    """`contest` gives the results of two searches, which `words` name."""
    device = open_device(args.device)
    for family in (family for family in PROBLEMS if family.__name__ in args.family):
        ratios = []
        for problem, neighbour in PROBLEMS[family]:
            make, near = family(device.info, *problem), partial(family, device.info, *neighbour)
            for seed in range(args.first_seed, args.first_seed + args.repeats):
                results = contest(make, near, device, BUDGETS[family.__name__], seed)
                ratios.append(speed_up(make(), device, *results))
                efforts = (
                    f"{word} {attempts(result.trials)} trials in {result.seconds:.1f} s"
                    for word, result in zip(words, results, strict=True)
                )
                yield f"  {' '.join(map(str, problem))}: {', '.join(efforts)}", ratios[-1], None, "x"
        title = f"{family.__name__}, {words[1]} over {words[0]}, at worst {min(ratios):.3f}"
        yield title, statistics.geometric_mean(ratios), target, "x"


def families(args):
    def contest(make, near, device, budget, seed):
        results = []
        for strategy in ("local", "model"):
            with empty_cache():
                results.append(search(make(), device.info, Settings(budget, None, seed, strategy)))
        return results

    return compared(args, contest, ("local", "model"))


def warm(args):
    def contest(make, near, device, budget, seed):
        with empty_cache():
            cold = search(make(), device.info, Settings(math.inf, WARM_TRIALS, seed, args.strategy))
        with empty_cache():
            search(near()(), device.info, Settings(budget, None, seed, args.strategy))
            return cold, search(make(), device.info, Settings(math.inf, WARM_TRIALS, seed, args.strategy))

    return compared(args, contest, ("cold", "warm"), AtLeast(1))


def main():
    parts = replay, cost, hinted, families, warm
    parser = parser_for(__doc__, parts)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--family", nargs="+", choices=BUDGETS, default=list(BUDGETS))
    parser.add_argument("--repeats", type=int, default=1, help="seeds for each problem on a device")
    parser.add_argument("--spaces", type=Path, default=SPACES, help="a folder of recorded spaces")
    parser.add_argument("--seeds", type=int, default=25, help="for each recorded space")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--strategy", default="model", help="for replay, hinted and warm")
    parser.add_argument("--jobs", type=int, default=1)
    run(parser, parts)


if __name__ == "__main__":
    main()
