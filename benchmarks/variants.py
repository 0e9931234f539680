"""The variant checker on MNN's OpenCL kernels.

The folder is a copy of source/backend/opencl/execution/cl from github.com/alibaba/MNN, with the
tilewright.toml that docs/benchmarks.md describes.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from figures import AtLeast, report

import tilewright as tw
from tilewright.runtime import host

# What MNN's own script tries.
VARIANTS, DISTINCT = 7_200, 4_770
KNOWN_FAULTS = {
    "pooling.cl": {"RETURN_REDICE": "1"},
    "gemv_conv1x1_buf.cl": {"USE_IMAGE1D_INPUT": "1", "QUANT_BIT": "4", "INPUT_CHANNEL_LEAVES_NUM": "2"},
}


def timed_check(folder):
    """As a user runs it."""
    command = [sys.executable, "-m", "tilewright", "check", folder, "--compiler=clang", "--jobs=2", "--json"]
    start = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    return time.perf_counter() - start, json.loads(done.stdout)


def places_of(failure):
    return [f"{failure['file']}:{failure['line']}", *(more.partition(": ")[0] for more in failure["also"])]


def driver_agrees(failure, driver, known):
    """Whether it fails at the same line, and first at one of the `known` places.

    None if it first fails elsewhere, as for want of an extension, which may explain that line too.
    """
    *words, path = shlex.split(failure["command"])
    macros = dict(word[2:].split("=", 1) for word in words if word.startswith("-D") and word[2] != "_")
    said = tw.variants.check(path, exact=True, define=macros, compiler=driver).failures
    places = {place for each in said for place in places_of(vars(each))}
    if f"{failure['file']}:{failure['line']}" in places and f"{said[0].file}:{said[0].line}" in known:
        return True
    print(f"    {failure['file']}:{failure['line']}: the driver says {[each.message for each in said[:1]]}")
    return None if said else False


def figures(folder, driver, saved):
    if saved and saved.exists():
        record = json.loads(saved.read_text())
    else:
        (first, record), (second, again) = timed_check(folder), timed_check(folder)
        assert again["failures"] == record["failures"]
        print(f"{record['files'][0]['compiler']}; {host.processor()}; {len(record['files'])} files")
        yield "With an empty cache", first, 90, "s"
        yield "Again, unchanged", second, 3, "s"
        if saved:
            saved.write_text(json.dumps(record))
    yield "Variants", record["variants"], AtLeast(VARIANTS), ""
    yield "Distinct texts", record["compiled"], AtLeast(DISTINCT), ""
    yield "Runs of the compiler", record["runs"], None, ""
    yield "Failures", len(record["failures"]), None, ""
    for name, macros in KNOWN_FAULTS.items():
        own = (each for each in record["failures"] if Path(each["file"]).name == name)
        yield (
            f"The fault in {name}",
            sum(macros.items() <= each["macros"].items() for each in own),
            AtLeast(1),
            "",
        )
    known = {place for failure in record["failures"] for place in places_of(failure)}
    verdicts = [driver_agrees(failure, driver, known) for failure in record["failures"]]
    yield f"Failures that {driver} has at the same line", verdicts.count(True), AtLeast(10), ""
    yield "That it has elsewhere", verdicts.count(None), None, ""
    yield "That it compiles", verdicts.count(False), None, ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--driver", default="opencl", help="the one to confirm clang's failures")
    parser.add_argument(
        "--saved", type=Path, help="clang's report: written if absent, for a machine without clang"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWRIGHT_CACHE_DIR"] = cache
        report(figures(args.folder, args.driver, args.saved))
