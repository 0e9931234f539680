import csv
import json
import subprocess
import sys
from typing import get_type_hints

import numpy as np
import pytest
import scipy.io
from helpers.support import (
    ROOT,
    assert_product,
    need_module,
    output_of,
    python,
    refusal,
    tilewright,
    vector,
    with_lengths,
)
from typer.models import OptionInfo
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app

MATRIX = with_lengths([3, 0, 9, 1] * 20, 50)


@pytest.fixture
def file(tmp_path):
    scipy.io.mmwrite(tmp_path / "a [b] c.mtx", MATRIX)
    return tmp_path / "a [b] c.mtx"


def test_the_main_job(device, file, tmp_path):
    saved, table = tmp_path / "op.twk", tmp_path / "trials.csv"
    options = "--device", device, "--dtype", "float32", "--trials", 3, "--budget", 120
    done = tilewright("spmv", file, *options, "--save", saved, "--output", table, "--json")
    record = json.loads(done.stdout)
    assert (record["nnz"], record["dtype"], record["statuses"]["ok"]) == (MATRIX.nnz, "float32", 3)
    assert record["device"].startswith(device)
    assert record["error"] < 1e-6
    assert "best" in done.stderr
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert len(rows) == record["trials"]
    assert {(row["matrix_rows"], row["matrix_nnz"]) for row in rows} == {("80", str(MATRIX.nnz))}
    assert (record["design"], record["skeleton"]) in [(row["design"], row["skeleton"]) for row in rows]
    x = vector(50, np.float32)
    assert_product(tw.load(saved) @ x, MATRIX, x)

    def again(*more):
        """In this process, which measures a device's bandwidth only once."""
        done = CliRunner().invoke(app, list(map(str, ["spmv", file, *options, *more])))
        assert done.exit_code == 0, done.exception
        return done.stdout

    text = again()
    for phrase in ("none needed", "sum(thread", "GFLOP/s", "bandwidth", "Baseline", "against a float64"):
        assert phrase in text
    given = json.loads(again("--design", record["design"], "--json"))
    assert (given["design"], given["trials"]) == (record["design"], 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.mtx"], "No such file"),
        (["gallery:nothing"], "it has stencil7"),
        (["gallery:road:big"], "must be a number"),
        (["gallery:road:1e9"], "scale is from"),
        (["gallery:road", "--device", "cuda:99"], "cuda"),
        (["gallery:road", "--budget", "-1"], "budget"),
        (["gallery:road", "--threads", "0"], "threads"),
        (["absent.mtx", "--design", "thread(rows=2)"], "cannot have rows=2"),
        (["gallery:road", "--dtype", "int8"], "float32"),
        (["gallery:road", "--save", "/no/such/folder/op.twk"], "No such file"),
        (["gallery:road", "--save", "x" * 300], "too long"),
        (["gallery:road", "--output", "."], "is a folder"),
        (["~absent.mtx"], "No such file"),
        (["same.mtx", "--output", "same.mtx"], "different files"),
    ],
)
def test_bad_usage_exits_with_2_and_one_message(arguments, message):
    assert message.lower() in refusal("spmv", *arguments).lower()


@pytest.mark.slow
def test_devices_lists_what_is_there_and_how_to_get_the_rest():
    record = json.loads(tilewright("devices", "--json").stdout)
    assert {device["kind"] for device in record["devices"]} | set(record["missing"]) == {
        "cpu",
        "cuda",
        "opencl",
    }
    assert all(device["bandwidth_gbs"] > 0 for device in record["devices"])
    assert all("install" in way or "needs" in way for way in record["missing"].values())


@pytest.mark.slow
def test_cache_shows_and_clears(own_cache):
    def shown():
        record = json.loads(tilewright("cache", "--json").stdout)
        return record["binaries"] > 0, [problem["trials"] for problem in record["problems"]]

    assert shown() == (False, [])
    trials = len(tw.sparse.tune(MATRIX, "cpu", budget=60, trials=2).tuning.trials)
    assert shown() == (True, [trials])
    assert "80 x 50" in tilewright("cache").stdout
    tilewright("cache", "clear", "--binaries")
    assert shown() == (False, [trials])
    tilewright("cache", "clear")
    assert shown() == (False, [])


def test_the_list_of_commands_cuts_no_summary_short():
    listed = CliRunner().invoke(app, ["--help"], terminal_width=78).stdout.partition("Commands:\n")[2]
    summaries = dict(line.split(maxsplit=1) for line in listed.splitlines())
    assert next(iter(summaries)) == "demo"
    assert [name for name, summary in summaries.items() if summary.endswith("...")] == []


def test_the_package_and_its_command_import_nothing_heavy():
    code = "import sys, tilewright, tilewright.cli; print({'numpy', 'scipy', 'cuda'} & set(sys.modules))"
    assert output_of(python(code)) == "set()\n"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tolerance"), [("finite_elements", 1e-8), ("pagerank", 1e-10)])
def test_the_solver_examples(name, tolerance):
    name == "finite_elements" and need_module("skfem") and need_module("pyamg")
    command = [sys.executable, ROOT / "examples" / f"{name}.py", "--budget", "0"]
    rivals = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[1:]
    assert (len(rivals) >= 2, max(float(line.split()[-1]) for line in rivals) < tolerance) == (True, True)


def test_no_option_leaves_its_name_to_a_metavar_of_the_same_letters():
    """Some releases of Typer then take the metavar's letter case."""
    for command in app.registered_commands:
        for name, hint in get_type_hints(command.callback, include_extras=True).items():
            for option in getattr(hint, "__metadata__", ()):
                if isinstance(option, OptionInfo) and (option.metavar or "").lower() == name:
                    # In an annotation, the first name lands in `default`.
                    assert option.default == f"--{name}", command.callback.__name__
