"""The variant checker on public projects' kernels, in copies that docs/benchmarks.md describes.

configured    MNN with its configuration: times, known faults, and whether a driver agrees
unconfigured  MNN with none
planted       any project with its configuration: how many faults in conditional code are found
"""

import argparse
import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from figures import AtLeast, report

import tilewright as tw
from tilewright.runtime import host
from tilewright.variants.preprocessor.environment import IncludeEnvironment
from tilewright.variants.preprocessor.source import Text, branches

# What MNN's own script tries.
VARIANTS, DISTINCT = 7_200, 4_770
PLANTED = 20
KNOWN_FAULTS = {
    "pooling.cl": {"RETURN_REDICE": "1"},
    "gemv_conv1x1_buf.cl": {"USE_IMAGE1D_INPUT": "1", "QUANT_BIT": "4", "INPUT_CHANNEL_LEAVES_NUM": "2"},
}


def timed_check(folder, *options):
    """As a user runs it."""
    command = [sys.executable, "-m", "tilewright", "check", folder, "--compiler=clang", "--jobs=2", "--json"]
    start = time.perf_counter()
    done = subprocess.run([*command, *options], stdout=subprocess.PIPE, check=False)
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


def known_faults(record):
    for name, macros in KNOWN_FAULTS.items():
        own = (each for each in record["failures"] if Path(each["file"]).name == name)
        found = sum(macros.items() <= each["macros"].items() for each in own)
        yield f"The fault in {name}", found, AtLeast(1), ""


def configured(args):
    folder, driver, saved = args.folder, args.driver, args.saved
    if saved and saved.exists():
        record = json.loads(saved.read_text())
    else:
        (first, record), (second, again) = timed_check(folder), timed_check(folder)
        assert again["failures"] == record["failures"]
        print(f"{record['files'][0]['compiler']}; {host.processor()}; {len(record['files'])} files")
        yield "With an empty cache", first, 30, "s"
        yield "Again, unchanged", second, 3, "s"
        if saved:
            saved.write_text(json.dumps(record))
    yield "Variants", record["variants"], AtLeast(VARIANTS), ""
    yield "Distinct texts", record["compiled"], AtLeast(DISTINCT), ""
    yield "Runs of the compiler", record["runs"], None, ""
    yield "Failures", len(record["failures"]), None, ""
    yield from known_faults(record)
    known = {place for failure in record["failures"] for place in places_of(failure)}
    verdicts = [driver_agrees(failure, driver, known) for failure in record["failures"]]
    yield f"Failures that {driver} has at the same line", verdicts.count(True), AtLeast(10), ""
    yield "That it has elsewhere", verdicts.count(None), None, ""
    yield "That it compiles", verdicts.count(False), None, ""


def unconfigured(args):
    seconds, record = timed_check(args.folder, "--config", os.devnull)
    yield "With no configuration and an empty cache", seconds, 60, "s"
    yield "Macros guessed", len(record["guesses"]), None, ""
    yield "Failures", len(record["failures"]), None, ""
    yield from known_faults(record)


# Each makes a statement wrong wherever it is compiled.
FAULTS = {
    "a misspelt name": lambda line: re.sub(r"(=[^=].*?\b)([a-z_]\w*)", r"\1\2_", line, count=1),
    "a stray operand": lambda line: re.sub(r";(?=[^;]*$)", " 0;", line),
    "a lost bracket": lambda line: re.sub(r"[)\]]", "", line, count=1),
    "a wrong member": lambda line: re.sub(r"= (.*);", r"= (\1).missing;", line, count=1),
}


def conditional_statements(paths):
    """The one-line assignments that lie directly in a branch, reachable or not."""
    environment = IncludeEnvironment("opencl", [], [], lambda header, asked: {})
    for source in map(environment.source, paths):
        texts = (node for branch in branches(source.body) for node in branch.body if isinstance(node, Text))
        for number in sorted(number for text in texts for number in range(text.line, text.last + 1)):
            if re.fullmatch(r"[^/]*[^=!<>]= [^/]*;\s*", source.lines[number - 1]):
                yield Path(source.path), number


def findings(report):
    return {place for failure in report.failures for place in places_of(vars(failure))}


def planted(args):
    """Each fault is planted alone. It counts as found if a new finding is on its line."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(args.folder, Path(scratch, "kernels"))
        before = tw.variants.check(folder, jobs=2)
        yield "With an empty cache", before.seconds, None, "s"
        yield "Failures before planting", len(before.failures), None, ""
        rng, found = random.Random(args.seed), 0
        statements = list(conditional_statements(sorted({file.file for file in before.files})))
        for path, number in rng.sample(statements, PLANTED):
            lines = (original := path.read_bytes()).decode("latin-1").split("\n")
            changes = {kind: change(lines[number - 1]) for kind, change in FAULTS.items()}
            kind = rng.choice([kind for kind, line in changes.items() if line != lines[number - 1]])
            path.write_bytes(
                "\n".join([*lines[: number - 1], changes[kind], *lines[number:]]).encode("latin-1")
            )
            is_found = f"{path}:{number}" in findings(
                tw.variants.check(path, config=folder / "tilewright.toml", jobs=2)
            ) - findings(before)
            path.write_bytes(original)
            print(f"    {path.relative_to(folder)}:{number}: {kind}: {'found' if is_found else 'NOT FOUND'}")
            found += is_found
    yield f"Found of {PLANTED} planted faults", found, AtLeast(18), ""


if __name__ == "__main__":
    parts = {part.__name__: part for part in (configured, unconfigured, planted)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seed", type=int, default=0, help="of the planted faults")
    parser.add_argument("folder")
    parser.add_argument("--driver", default="opencl", help="the one to confirm clang's failures")
    parser.add_argument(
        "--saved", type=Path, help="clang's report: written if absent, for a machine without clang"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWRIGHT_CACHE_DIR"] = cache
        report(parts[args.part](args))
