"""The README's figures: how a benchmark records them, and the tables and chart that are made from them."""

import json
import shutil
import sys
from importlib import import_module

import pytest
from helpers.support import ROOT

COMMAND = "benchmarks/solvers.py real --threads 2"


@pytest.fixture(autouse=True)
def _benchmarks_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


@pytest.fixture
def results(tmp_path, monkeypatch):
    """A copy of the committed file, to which the benchmarks then write."""
    recording = import_module("recording")
    monkeypatch.setattr(recording, "RESULTS", shutil.copy(recording.RESULTS, tmp_path / "results.json"))
    return recording.RESULTS


@pytest.fixture
def benchmark_status(monkeypatch):
    """Runs a command line on a benchmark that reports the given speed-ups, and gives its exit status."""
    figures = import_module("figures")

    def status(command, speed_ups):
        def real(_):
            for name, value in speed_ups.items():
                yield f"cg over SciPy's, {name}", value, figures.AtLeast(2), "x"

        parser = figures.parser_for("", [real])
        parser.add_argument("--threads", type=int)
        parser.set_defaults(device="cpu")
        monkeypatch.setattr(sys, "argv", command.split())
        with pytest.raises(SystemExit) as ending:
            figures.run(parser, [real])
        return ending.value.code

    return status


def test_the_readme_and_the_chart_show_the_recorded_results():
    chart, rows = import_module("chart"), import_module("recording").read()
    readme = chart.README.read_text()
    assert readme == chart.with_tables(readme, rows), "run benchmarks/chart.py"
    assert chart.CHART.read_text() == chart.chart(rows), "run benchmarks/chart.py"
    assert all(f"| {row['workload']} | {row['hardware']} |" in readme for row in rows)


def test_a_loss_is_recorded_with_its_hardware_and_shown_as_a_missed_target(results, benchmark_status):
    before = json.loads(results.read_text())
    assert benchmark_status(f"{COMMAND} --record", {"geometric mean": 2.5, "worst": 0.5}) == 1
    [changed] = [row for row in json.loads(results.read_text()) if row not in before]
    assert changed["command"] == COMMAND
    model = import_module("tilewright.runtime.host").processor()
    shown = import_module("chart").table([changed])
    assert shown.endswith(f"| {model}, 2 threads | SciPy | **2.50x** | 0.50x | 2x at worst |\n")


def test_rounding_hides_no_missed_target():
    ratio = import_module("chart").ratio
    assert [ratio(1.146, 1.15), ratio(1.146, 1.1), ratio(1.136, 1.15)] == ["1.146x", "1.15x", "1.14x"]


@pytest.mark.parametrize(
    ("command", "names", "status"),
    [
        (COMMAND, ["geometric mean", "worst"], 0),
        ("benchmarks/solvers.py real --threads 1 --record", ["geometric mean", "worst"], 2),
        (f"{COMMAND} --record", ["worst"], "nothing is recorded"),
    ],
    ids=["without the option", "other options", "a missing figure"],
)
def test_other_runs_record_nothing(results, benchmark_status, command, names, status):
    before = results.read_text()
    assert str(benchmark_status(command, dict.fromkeys(names, 3.0))).startswith(str(status))
    assert results.read_text() == before
