import csv
import json
import re

import pytest
from helpers.support import ROOT, need_device, python, refusal, tilewright

import tilewright as tw
from tilewright.report.gemm import CaseTable
from tilewright.tuning import store
from tilewright.tuning.records import Result, Trial

HEADER = "case_id,task_duration(us),device_id,operation,description,m,n,k,A,B,C"
SMALL = "--m=40", "--n=33", "--k=70"


def rows_of(path):
    assert path.read_text().startswith(HEADER)
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_an_exhaustive_run_times_every_listed_case_and_resumes(tmp_path):
    options = *SMALL, "--device=cpu", f"--space={ROOT / 'examples' / 'gemm_space.toml'}", "--kernels=_48x128x"
    listed = tilewright("gemm", *options, "--list")
    assert "1,701 generated, 1,674 filtered out, 0 pruned, 27 can run" in listed.stderr
    with store.open_store() as trials:
        assert not trials.problems()
    tilewright("gemm", *options, "--trials=5", "--budget=100")
    done = tilewright(
        "gemm", *options, "--exhaustive", "--budget=0", "--verbose", f"--output={tmp_path / 'all.csv'}"
    )
    assert "22 trials" in done.stdout
    assert "and 5 from earlier runs" in done.stdout
    assert len(re.findall(r"case_id : \d+\n", done.stderr)) == 22
    rows = rows_of(tmp_path / "all.csv")
    assert sorted(row["description"] for row in rows) == sorted(listed.stdout.splitlines())
    assert [row["case_id"] for row in rows] == [str(number) for number in range(1, 28)]
    assert {tuple(row.values())[5:12] for row in rows} == {("40", "33", "70", *["fp16:row"] * 3, "ok")}
    rows.sort(key=lambda row: float(row["task_duration(us)"]))
    assert float(rows[0]["task_duration(us)"]) > 0
    top = re.findall(r"^ +(\d+) +[\d.]+ .*x  (tilewright\S+)$", done.stdout, re.MULTILINE)
    assert top == [(row["case_id"], row["description"]) for row in rows[:10]]
    assert re.search(r"baseline +[\d.]+ .*NumPy", done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_each_shape_of_a_list_is_tuned_beside_the_vendor(name, tmp_path):
    (tmp_path / "model.csv").write_text("m,n,k\n1,64,40\n24,8,16\n")
    options = f"--device={need_device(name)}", "--A=fp32:column", "--C=fp32:column", "--trials=2", "--json"
    done = tilewright("gemm", "--shapes", tmp_path / "model.csv", "--output", tmp_path / "out.csv", *options)
    results = json.loads(done.stdout)["results"]
    assert [(each["m"], each["B"], len(each["top"])) for each in results] == [
        (1, "fp32:row", 2),
        (24, "fp32:row", 2),
    ]
    # On a busy device, the samples may support no ratio.
    for each in results:
        assert each["speedup"] in (None, pytest.approx(each["peer_time_us"] / each["time_us"], rel=1e-12))
    assert [(row["case_id"], row["k"]) for row in rows_of(tmp_path / "out.csv")] == list(
        zip("1234", ["40", "40", "16", "16"], strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_the_grouped_kinds_add_a_column_and_are_timed_beside_the_vendor(name, tmp_path):
    options = "--kernels=grouped", "--group_count=5", "--A=bf16:column", "--budget=0", "--json"
    done = tilewright(
        "gemm", *SMALL, f"--device={need_device(name)}", *options, "--output", tmp_path / "out.csv"
    )
    for result in json.loads(done.stdout)["results"]:
        assert result["peer_time_us"] > 0
        assert result["gflops"] == pytest.approx(2 * 40 * 33 * 70 / result["time_us"] / 1e3)
    rows = rows_of(tmp_path / "out.csv")
    assert list(rows[0])[10:] == ["C", "group_count", "status", "detail"]
    assert [(row["description"][16:18], row["group_count"]) for row in rows] == [("02", "5"), ("08", "5")]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_range_of_m_is_tuned_by_buckets_and_saved_as_one(name, tmp_path):
    options = "--m=3:9", "--n=32", "--k=64", "--kernels=quant", "--A=u8:row", "--B=int8:nZ", "--budget=0"
    done = tilewright(
        "gemm", f"--device={need_device(name)}", *options, "--json", "--save", tmp_path / "mm.twk"
    )
    results = json.loads(done.stdout)["results"]
    assert [(each["m"], each["peer_time_us"] > 0) for each in results] == [(4, True), (9, True)]
    descriptions = [each["description"] for each in results]
    assert tw.load(tmp_path / "mm.twk").buckets == dict(
        zip((range(3, 5), range(5, 10)), descriptions, strict=True)
    )


def test_the_default_sizes_with_no_search_write_only_what_is_asked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = tilewright("gemm", "--device=0", "--budget=0", "--save=mm.twk")
    assert [path.name for path in tmp_path.iterdir()] == ["mm.twk"]
    mm = tw.load("mm.twk")
    assert mm.shape == (256, 512, 1024)
    assert f"Device      {mm.device} " in done.stdout
    assert mm.description in done.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--kernels=nothing"], "no case's description contains 'nothing'"),
        (["--m=0"], "m must be a whole number"),
        (["--m=1-8"], "a range such as 1:512"),
        (["--m=1:8", "--A=fp16:column"], "in the layout row"),
        (["--kernels=slice_m", "--group_count=65536"], "from 1 to 65,535"),
        (["--k=-4", "--list"], "k must be a whole number"),
        (["--device=99"], "there is no"),
        (["--shapes=absent.csv"], "cannot read absent.csv"),
        (["--shapes=absent.csv", "--m=3"], "leave out --m"),
        (["--shapes=same.csv", "--output=same.csv"], "different files"),
        (["--output=absent/results.csv"], "cannot write"),
        ([f"--space={ROOT / 'examples' / 'gemm_space.py'}", "--save=mm.twk"], "one operator"),
    ],
)
def test_bad_usage_is_one_message(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = refusal("gemm", *options)
    assert message in said
    assert (said.count("\n"), list(tmp_path.iterdir())) == (1, [])


@pytest.mark.slow
def test_each_row_of_a_list_is_tuned_in_its_own_type_layout_and_batch(tmp_path):
    (tmp_path / "model.csv").write_text(
        "name,batch,m,n,k,dtype,transb\nqk,3,8,9,10,fp32,T\nup,1,8,9,10,bf16,N\n"
    )
    done = tilewright("gemm", "--shapes", tmp_path / "model.csv", "--device=cpu", "--budget=0", "--json")
    batch, plain = json.loads(done.stdout)["results"]
    assert (batch["B"], batch["group_count"], plain["B"]) == ("fp32:column", 3, "bf16:row")
    assert batch["gflops"] == pytest.approx(3 * 2 * 8 * 9 * 10 / batch["time_us"] / 1e3)
    assert "ignored: 'name'" in done.stderr


def test_a_failing_peer_and_ctrl_c_lose_nothing_that_was_measured(tmp_path):
    (tmp_path / "model.csv").write_text("8,8,8\n9,9,9\n10,10,10\n")
    code = """
from tilewright import cli
from tilewright.baselines import gemm
from tilewright.tuning.search import _Search

def fail(*arguments): raise MemoryError
def finals(search):
    if search.task.problem.m == 9: raise KeyboardInterrupt
gemm._numpy, _Search._finals = fail, finals
cli.main()
"""
    files = f"--shapes={tmp_path / 'model.csv'}", f"--output={tmp_path / 'out.csv'}"
    process = python(code, "gemm", "--device=cpu", "--trials=1", "--json", *files)
    out, err = process.communicate(timeout=120)
    assert process.returncode == 1
    assert "the vendor library was not timed: out of memory" in err
    assert "1 of 3 problems were not tuned; run again to resume" in err
    assert [(each["m"], each["peer"]) for each in json.loads(out)["results"]] == [(8, None), (9, None)]
    assert [row["m"] for row in rows_of(tmp_path / "out.csv")] == ["8", "9"]


def test_a_failed_case_has_a_status_and_no_time(tmp_path):
    trials = [Trial({}, "ok", 2e-6, design="good"), Trial({}, "wrong", detail="=1+1", design="bad")]
    table = CaseTable(device_id=0)
    table.follow(dict.fromkeys("mnkABC", 1), progress=repr)(Result(None, trials, 2, 1.0))
    table.write_csv(tmp_path / "out.csv")
    cells = [
        (row["task_duration(us)"], row["status"], row["detail"]) for row in rows_of(tmp_path / "out.csv")
    ]
    assert cells == [("2.0", "ok", ""), ("", "wrong", "'=1+1")]
