"""Keeps the README's figures in `results.json`, for a benchmark that is run with `--record`.

Each row of that file has the command that measures it, and the names under which that command reports its
figures. Only that very command can record the row, so a subset of cases or another budget never replaces it.
"""

import argparse
import json
import shlex
import sys
from pathlib import Path

RESULTS = Path(__file__).with_name("results.json")


def read():
    return json.loads(RESULTS.read_text(encoding="utf-8"))


def this_command():
    arguments = [each for each in sys.argv[1:] if each != "--record"]
    return shlex.join([f"benchmarks/{Path(sys.argv[0]).name}", *arguments])


class RecordOption(argparse.Action):
    """Refuses a command that has no row, before it spends minutes on measuring."""

    def __call__(self, parser, namespace, values, option_string=None):
        commands = dict.fromkeys(row["command"] for row in read())
        if this_command() not in commands:
            parser.error("\n  ".join([f"--record needs one of the commands in {RESULTS.name}:", *commands]))
        namespace.record = True


def add_option(parser):
    explanation = f"store the README's figures in {RESULTS.name}"
    parser.add_argument("--record", action=RecordOption, nargs=0, default=False, help=explanation)


def hardware(device, threads):
    from tilewright.runtime.registry import open_device

    if device != "cpu":
        return open_device(device).info.model
    info = open_device(device, threads).info
    return f"{info.model}, {info.units} threads"


def record(figures, threads=None):
    """Updates this command's rows from each (name, figure, target, unit), even if it missed its target."""
    measured = {name: (value, target) for name, value, target, _ in figures}
    rows = read()
    own = [row for row in rows if row["command"] == this_command()]
    for row in own:
        for figure in row["figures"]:
            if figure["name"] not in measured:
                sys.exit(f"nothing is recorded, since this run did not measure {figure['name']!r}")
            value, target = measured[figure["name"]]
            figure.update(value=float(value), target=target.value if target else None)
        row["hardware"] = hardware(row["device"], threads)
    RESULTS.write_text(json.dumps(rows, indent=2) + "\n", encoding="utf-8")
    print(f"Recorded in {RESULTS.name}; now run benchmarks/chart.py")
