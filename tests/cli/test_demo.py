"""`tilewright demo`. Most tests give it a small matrix."""

import json
import math
import re

import pytest
from helpers.support import refusal, tilewright
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app, demo
from tilewright.report import demo as texts
from tilewright.sparse.operator import SparseOperator


@pytest.fixture
def run_small(monkeypatch):
    monkeypatch.setattr(demo, "_MATRIX", "gallery:elasticity:0.002")
    return lambda *arguments: CliRunner().invoke(app, ["demo", *arguments], catch_exceptions=False)


def test_it_gives_both_sides_of_a_product_and_a_solve(run_small):
    done = run_small("--device=cpu", "--threads=1", "--budget=0")
    subject, product, solve, next_steps = done.stdout.split("\n\n")
    assert (done.exit_code, "1 thread" in subject) == (0, True)
    for part, noun in (product, "product"), (solve, "solve"):
        assert re.search(rf"Tilewright +[\d.]+ .?s per {noun}", part)
        # Long lines wrap at the terminal's width.
        unwrapped = re.sub(r"\n +", " ", part)
        assert re.search(rf"Baseline +[\d.]+ .?s per {noun} with SciPy.*1 CPU thread", unwrapped)
        labels = re.findall(r"(?m)^\S+", part)
        # A busy machine may leave the speed-up unknown, and then there is no break-even either.
        last = [] if re.search("Speed-up +unknown", part) else ["Break-even"]
        assert labels[labels.index("Speed-up") :] == ["Speed-up", "Verified", "Set-up", *last]
    commands = re.findall(r"(?m)^tilewright (\S+)", next_steps)
    assert [CliRunner().invoke(app, [each, "--help"]).exit_code for each in commands] == [0, 0, 0]


@pytest.mark.slow
def test_the_json_has_the_records_of_spmv_and_solve(run_small, device):
    record = json.loads(run_small(f"--device={device}", "--budget=3", "--json").stdout)
    product, solve = record["product"], record["solve"]
    assert (product["device"].partition(":")[0], solve["device"]) == (device, product["device"])
    assert product["error"] < 1e-14
    assert solve["residual"] <= solve["rtol"]
    assert solve["speedup"] == pytest.approx(solve["peer_seconds"] / solve["seconds"])
    # The solve uses the tuned product, so it has to repay that tuning too.
    assert solve["tuning_seconds"] > product["tuning_seconds"] > 0
    if solve["break_even_solves"]:
        saved = solve["peer_seconds"] - solve["seconds"]
        assert solve["break_even_solves"] == math.ceil(solve["tuning_seconds"] / saved)


@pytest.mark.slow
def test_it_needs_no_files_and_leaves_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert tilewright("demo", "--budget=0").stdout.count("Verified") == 2
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_product_is_not_called_verified(run_small, monkeypatch):
    monkeypatch.setattr(SparseOperator, "__matmul__", lambda op, x: 1.001 * (op.tocsr() @ x))
    with pytest.raises(tw.TuningError, match="wrong result"):
        run_small("--device=cpu", "--budget=0")


@pytest.fixture
def solve_on_a_gpu():
    record = {"matrix": "m", "rows": 9, "nnz": 25, "dtype": "float64", "device": "cuda:0", "hardware": "H100"}
    record |= {"solver": "cg", "trials": [], "tuning_seconds": 3.0, "rtol": 1e-8, "converged": True}
    record |= {"reason": "", "iterations": 7, "residual": 1e-9, "seconds": 0.5, "peer_converged": True}
    return record | {"peer_seconds": 2.0, "speedup": 4.0, "speedup_spread": 0.0, "break_even_solves": 2}


def test_without_cupy_it_says_so_and_names_the_baseline(solve_on_a_gpu):
    text = texts.solve_text(solve_on_a_gpu | {"peer": "SciPy's cg"}, 200)
    assert "with SciPy's cg (products on 1 CPU thread); CuPy is not installed\n" in text
    assert "per solve with CuPy's cg\n" in texts.solve_text(solve_on_a_gpu | {"peer": "CuPy's cg"}, 200)


def test_a_solve_that_fails_is_not_called_verified(solve_on_a_gpu):
    text = texts.solve_text(solve_on_a_gpu | {"converged": False, "reason": "why", "seconds": None}, 200)
    assert "DID NOT CONVERGE in 7 iterations: why" in text
    assert "Verified" not in text


@pytest.mark.parametrize(
    ("option", "message"), [("--budget=-1", "-1"), ("--device=cuda:99", "cuda"), ("--threads=0", "threads")]
)
def test_bad_options_are_refused(option, message):
    assert message in refusal("demo", option).lower()
