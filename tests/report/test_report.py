import csv

import pytest

from tilewright.baselines import timing
from tilewright.report import search, spmv
from tilewright.report.outcome import timing_facts
from tilewright.report.section import Section
from tilewright.report.summary import KernelSummary
from tilewright.report.trials import write_csv
from tilewright.runtime.samples import Samples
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
    assert "never: the baseline is faster" in sparse_outcome(peer="SciPy", peer_seconds=10e-6).text
    assert "none was timed" in sparse_outcome().text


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


def test_a_runner_up_has_its_gap_and_spread_and_a_disturbed_one_has_no_ratio():
    trials = [Trial({"a": a}, "ok", a * 1e-6, design=f"a={a}", spread=0.01) for a in (60, 40, 41)]
    trials.append(Trial({"a": 0}, "ok", 0.02, design="a=0", disturbed=True))
    outcome = search.outcome(Result(trials[1], tuple(trials), 4, 1.0))
    assert "Speed-up    1.50x +-1% over the first trial" in outcome.text
    gaps = [" ".join(line.split()) for line in outcome.text.partition("Runners-up")[2].splitlines()]
    assert gaps == ["2.5% slower +-1.4% a=41", "50.0% slower +-1.4% a=60", "too noisy to compare a=0"]
    after_a_stall = search.outcome(Result(trials[1], tuple(trials[::-1]), 4, 1.0, disturbed=True))
    assert after_a_stall.record["gain"] is None
    assert "Speed-up" not in after_a_stall.text
    assert "disturbed by other programs" in after_a_stall.text


@pytest.mark.noise
@pytest.mark.parametrize(
    ("peer_samples", "printed"),
    [
        ([2.0, 2.0, 2.0, 2.0], "2.00x"),
        ([1.9, 2.1, 1.9, 2.1], "2.00x +-5%"),
        ([2.0, 70.0, 70.0, 70.0], "None"),
        ([2.0, 2.0, 4.0, 4.0], "None"),
    ],
)
def test_a_ratio_to_a_peer_is_given_only_as_far_as_the_samples_support_it(peer_samples, printed, monkeypatch):
    samples = [Samples([1.0] * 40), Samples(peer_samples * 10)]
    monkeypatch.setattr(timing, "sample_in_turn", lambda *arguments: samples)
    summary = timing.time_beside(None, {"peer": None}, 1.0).added_to(KernelSummary())
    section = Section(Result(None, (), 0, 0.0), KernelSummary.from_json(summary.to_json()))
    assert str(section.speedup) == printed
    assert (timing_facts(section)["speedup"] is None) == (printed == "None")
