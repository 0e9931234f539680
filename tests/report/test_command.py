"""`tilewright report`."""

import json
from dataclasses import replace

import pytest
import scipy.sparse as sp

import tilewright as tw
from tilewright.cli.report import report
from tilewright.report import roofs
from tilewright.report.stored import find, search_behind
from tilewright.report.summary import KernelSummary, store_summary
from tilewright.tuning.records import Result, Trial
from tilewright.tuning.store import ProblemRecord, SearchRecord, open_store


def stored(title, device="cpu: old", design="", picture=None):
    """Three trials, of which the finals chose the second fastest."""
    problem = ProblemRecord(title, device, "source", title)
    with open_store() as store:
        for tile in 1, 2, 3:
            store.add_trial(
                problem, Trial({"tile": tile}, "ok", tile * 1e-3, score=tile * 1e-3, design=design)
            )
        store.add_search(problem, SearchRecord("local", 1.0, None, {"tile": 2}))
    if picture:
        store_summary(Result(None, (), 0, 0.0, key=problem.key), picture)


def test_a_problem_is_found_by_number_or_title_or_as_the_latest(tmp_path, capsys):
    stored("gemm 512", picture=KernelSummary(source="int tile;"))
    stored("gemm 1")
    stored("spmv")
    titles = [find(what).title for what in (None, "1", "2", "512", " SPMV")]
    assert titles == ["spmv", "gemm 512", "gemm 1", "gemm 512", "spmv"]
    assert find(None).result.best.config == {"tile": 2}
    report("512", tmp_path / "page.html", as_json=True)
    assert json.loads(capsys.readouterr().out)["title"] == "gemm 512"
    assert "int tile;" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_what_names_no_one_problem_is_answered_with_the_choices(tmp_path):
    page = tmp_path / "page.html"
    with pytest.raises(tw.InputError, match="nothing has been tuned"):
        report(None, page)
    for title in "spmv", "gemm a", "gemm b":
        stored(title)
    with pytest.raises(tw.InputError, match=r"2 tuned problems match 'gemm'.*\n +2  gemm a .*\n +3  gemm b "):
        report("gemm", page)
    with pytest.raises(tw.InputError, match=r"no file or tuned problem matches '4'.*\n +1  spmv on cpu: old"):
        report("4", page)
    with pytest.raises(tw.InputError, match=r"cannot read .*absent\.twk"):
        report(str(tmp_path / "absent.twk"), page)
    with pytest.raises(tw.InputError, match="--device is for a saved operator"):
        report("1", page, "cpu")
    with pytest.raises(tw.InputError, match="it is a folder"):
        report("1", tmp_path)
    assert not page.exists()


def test_a_saved_operator_is_timed_and_gets_only_its_own_trials(tmp_path, monkeypatch):
    op = tw.sparse.tune(sp.eye_array(50), "cpu", design="cpu(threads=1) > thread(rows=1)")
    op.save(saved := tmp_path / "eye.twk")
    ours = op._summary()
    stored(ours.title, ours.hardware, ours.design, ours)
    assert not search_behind(replace(ours, pattern="9")).trials
    assert not search_behind(replace(ours, design="another")).trials
    monkeypatch.setattr(roofs, "read_bandwidth", lambda device: 10e9)
    report(str(saved), tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text(encoding="utf-8")
    for expected in (
        "eye.twk: spmv 50 x 50",
        "time per call</div>",
        "SciPy",
        "3 trials",
        "GFLOP/s in float64",
    ):
        assert expected in text
    with pytest.raises(tw.InputError, match="must be different files"):
        report(str(saved), saved)
