"""Runs many seeds on all cores.

PYTHONPATH=tests python -m fuzz.schedules 0 5000 interpreter cpu opencl cuda
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from fuzz.schedules.cases import failures

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("places", nargs="+", help="interpreter, or targets")
    parser.add_argument("--workers", type=int)
    given = parser.parse_args()
    failed = 0
    with ProcessPoolExecutor(given.workers, multiprocessing.get_context("spawn")) as pool:
        for found in pool.map(partial(failures, given.places), range(given.first, given.first + given.count)):
            failed += len(found)
            print("".join(f"{line}\n" for line in found), end="", flush=True)
    print(f"{given.count} seeds on {', '.join(given.places)}: {failed} failures")
    sys.exit(failed > 0)
