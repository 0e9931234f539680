import csv

import pytest

from tilewright.report import search, spmv
from tilewright.report.section import Section
from tilewright.report.summary import KernelSummary
from tilewright.report.trials import write_csv
from tilewright.tuning.records import Result, Trial


def sparse_outcome(**peer):
    facts = {"matrix": "m", "rows": 10, "columns": 10, "nnz": 50_000, "dtype": "float64", "error": 1e-16}
    facts |= {"hardware": "cpu", "design": "ell", "given": False, "bytes_moved": 500_000, "bandwidth_gbs": 50}
    summary = KernelSummary(flops=100_000, seconds=20e-6, **peer)
    return spmv.outcome(Section(Result(None, (), 0, 1.99999), summary), facts, 120)


def test_derived_figures():
    record = sparse_outcome(peer="SciPy", peer_seconds=70e-6).record
    derived = [record[name] for name in ("gflops", "bandwidth_share", "speedup", "break_even_products")]
    assert derived == pytest.approx([5.0, 0.5, 3.5, 40_000], rel=1e-14)


def test_a_loss_and_a_missing_peer_are_said():
    assert "never: the peer is faster" in sparse_outcome(peer="SciPy", peer_seconds=10e-6).text
    assert "no peer" in sparse_outcome().text


def test_a_failed_trial_has_no_time_and_its_text_stays_text(tmp_path):
    trials = [
        Trial({"a": 1}, "ok", 2e-6, 0.5, score=3e-6, design="sort > warp(rows=1)"),
        Trial({"b": True}, "crash", detail='=cmd(), "x"\nmore'),
    ]
    write_csv(tmp_path / "t.csv", Result(None, tuple(trials), 2, 1.0, features={"rows": 7}))
    with (tmp_path / "t.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["trial", "status", "time_us", "score_us", "error", "a", "b", "detail", "design", "matrix_rows"],
            ["1", "ok", "2.000", "3.000", "0.5", "1", "", "", "sort > warp(rows=1)", "7"],
            ["2", "crash", "", "", "", "", "True", '\'=cmd(), "x"\nmore', "", "7"],
        ]


def test_a_runner_up_with_a_lower_score_is_explained():
    lucky, steady = (Trial({"a": a}, "ok", a * 1e-6, score=a * 1e-6, design=f"a={a}") for a in (40, 41))

    def lines_after_checked(best):
        result = Result(best, (lucky, steady), 2, 1.0)
        return search.outcome(result).text.splitlines()[6:]

    assert lines_after_checked(lucky) == ["Next     +2.5%  a=41"]
    gap, note = lines_after_checked(steady)
    assert gap == "Next     -2.4%  a=40"
    assert "Best won when the leaders were timed again" in note
