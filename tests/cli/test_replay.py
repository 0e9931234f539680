import gzip
import itertools
import json
import tracemalloc

import pytest
import typer
from helpers.support import shared, tilewright
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli.replay import replay
from tilewright.report.t4 import write_t4
from tilewright.tuning.records import Result, Trial
from tilewright.tuning.replay import json_stream, recorded
from tilewright.tuning.replay.recorded import read_recording

FAILURES = {1: "CompilationFailedConfig", 2: "RuntimeFailedConfig", 3: "InvalidConfig", 4: 1e20}
CACHE = {
    "kernel_name": "scale",
    "tune_params_keys": ["x", "y"],
    "tune_params": {"x": [1, 2, 3, 4, 5], "y": [1, 2, 3, 4]},
    "cache": {
        f"{x},{y}": {"x": x, "y": y, "time": FAILURES[y] if x == 5 else 0.7 + (x - 2) ** 2 + (y - 3) ** 2}
        for x, y in itertools.product(range(1, 6), range(1, 5))
    },
}
TEXT = json.dumps(CACHE)
WHOLE = {"best": {"config": {"x": 2, "y": 3}, "time": 0.7}, "trials": 20}


def t4(unit="miliseconds", **changes):
    result = {
        "configuration": {"x": 1},
        "invalidity": "correct",
        "measurements": [{"name": "time", "value": 2}],
    }
    return json.dumps({"metadata": {"timeunit": unit}, "results": [result | changes]}).encode()


@pytest.fixture
def file(tmp_path):
    (tmp_path / "space.json").write_text(TEXT)
    return tmp_path / "space.json"


def printed(*arguments):
    app = typer.Typer()
    app.command()(replay)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_the_command(file):
    assert json.loads(tilewright("replay", file, "--trials", 99, "--seed", 3, "--json").stdout) == WHOLE


@pytest.mark.parametrize("strategy", ["model", "local", "random", "exhaustive"])
def test_failures_count_as_trials_and_the_space_is_the_limit(file, strategy):
    assert json.loads(printed(file, "--strategy", strategy, "--json")) == WHOLE
    assert json.loads(printed(file, "--strategy", strategy, "--trials", 18, "--json"))["trials"] == 18


def test_the_text_and_the_page(file, tmp_path):
    text = printed(file, "--report", tmp_path / "page.html")
    for phrase in ("scale, 20 configurations", "16 ok", "2 crash", "x=2, y=3", "700 us, 100.0%"):
        assert phrase in text
    assert "scale" in (tmp_path / "page.html").read_text()


def test_times_that_were_not_asked_for_change_nothing(file, tmp_path):
    def asked():
        printed(file, "--trials", 12, "--output", tmp_path / "t4.json")
        return [each["configuration"] for each in json.loads((tmp_path / "t4.json").read_text())["results"]]

    before = asked()
    cache = {
        key: each if {"x": each["x"], "y": each["y"]} in before else each | {"time": 0.001}
        for key, each in CACHE["cache"].items()
    }
    file.write_text(json.dumps(CACHE | {"cache": cache}))
    assert asked() == before


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(CACHE, sort_keys=True, indent=2).encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        f"{TEXT[:-2]},\n".encode(),
    ],
    ids=["sorted", "mark", "utf-16", "interrupted"],
)
def test_other_forms_of_a_cache(file, data):
    file.write_bytes(data)
    assert json.loads(printed(file, "--json")) == WHOLE


@pytest.mark.parametrize(
    ("data", "seconds"),
    [
        (t4(), 2e-3),
        (t4("seconds"), 2),
        (json.dumps(dict(reversed(json.loads(t4("seconds")).items()))).encode(), 2),
        (t4(measurements=[{"name": "time", "value": 2, "unit": "us"}]), 2e-6),
        (t4(measurements=[{"name": "GFLOP/s", "value": 9}], times={"runtimes": [1, 3]}), 2e-3),
    ],
)
def test_a_time_is_printed_in_the_files_unit(file, data, seconds):
    file.write_bytes(data)
    assert json.loads(printed(file, "--json"))["best"]["time"] == 2
    assert [entry.trial.time for entry in read_recording(file).entries.values()] == [seconds]


DAMAGED = {
    "not JSON": TEXT[:205].encode(),
    "must end in .gz": gzip.compress(TEXT.encode()),
    "cut short: Expecting value": t4()[:-2],
    "cut short: Expecting a name": t4()[:-1],
    "Extra data .line 2": t4() + b"\n" + t4(),
    "nested too deeply": b'{"results": ' + b"[" * 500_000,
    "too many digits": b'{"results": [' + b"9" * 5000,
    "longer than 1,048,576": b'{"other": [' + b"{}," * 400_000 + b"{}]}",
    "value is longer than": b'{"other": "' + b"a" * 4_000_000 + b'"}',
    "more than 1,000 top-level keys": b"{" + b'"a": 1,' * 2000,
    "more than 256 parameters": t4(configuration={"x": [1] * 257}),
    "neither a Kernel Tuner cache": b"[]",
    "entry '1,1' has no 'z'": json.dumps(CACHE | {"tune_params_keys": ["z"]}).encode(),
    "entry '2,3' must be a positive number": TEXT.replace(" 0.7}", ' "0.7"}').encode(),
    "positive number, not nan": TEXT.replace(" 0.7}", " NaN}").encode(),
    "no configuration in it has a time": t4(invalidity="compile"),
    "result 1 needs": t4(invalidity="fine"),
    "'fortnights', is none of": t4("fortnights"),
    "neither a measurement": t4(measurements=None),
    "x in result 1 must be": t4(configuration={"x": {"y": 1}}),
}


@pytest.mark.parametrize("words", DAMAGED)
def test_a_damaged_file_is_refused(file, words):
    file.write_bytes(DAMAGED[words])
    with pytest.raises(tw.InputError, match=f"space.json: .*{words}"):
        read_recording(file)


def test_a_file_is_unpacked_if_its_name_says_so(tmp_path):
    file = tmp_path / "space.JSON.GZ"
    file.write_bytes(gzip.compress(TEXT.encode()))
    assert json.loads(printed(file, "--json")) == WHOLE
    for data, words in (file.read_bytes()[:-30], "ended before"), (TEXT.encode(), "not gzipped as its name"):
        file.write_bytes(data)
        with pytest.raises(tw.FileError, match=words):
            read_recording(file)


@pytest.mark.parametrize(("filler", "words"), [(b"{},", "result 1 needs"), (b"   ", "200 times its size")])
def test_a_file_that_unpacks_to_gigabytes_is_refused_in_little_memory(tmp_path, filler, words):
    file = tmp_path / "space.json.gz"
    file.write_bytes(gzip.compress(b'{"results": [') + gzip.compress(filler * 2**20) * 1000)
    tracemalloc.start()
    with pytest.raises(tw.FileError, match=words):
        read_recording(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


@pytest.mark.parametrize(
    ("limit", "size"),
    [
        ("MAX_TEXT_BYTES", len(TEXT)),
        ("MAX_RESULTS", 20),
        ("MAX_VALUES", 40),
        ("MAX_CONFIGS_LENGTH", 320),
        ("MAX_PARAMETER_SETS", 1),
    ],
)
def test_a_file_is_read_up_to_each_limit_and_no_further(file, monkeypatch, limit, size):
    monkeypatch.setattr(recorded, limit, size)
    assert len(read_recording(file).entries) == 20
    monkeypatch.setattr(recorded, limit, size - 1)
    with pytest.raises(tw.FileError, match=f" {size - 1:,} "):
        read_recording(file)


def test_the_result_does_not_depend_on_where_the_text_is_divided(file, monkeypatch):
    file.write_text(json.dumps(CACHE | {"kernel_name": "é" * 50}, indent=1, ensure_ascii=False))
    whole = read_recording(file)
    for length in range(120, 170):
        monkeypatch.setattr(json_stream, "MAX_VALUE_LENGTH", length)
        assert read_recording(file) == whole


def test_the_output_may_not_replace_the_input(file):
    with pytest.raises(tw.InputError, match="different files"):
        printed(file, "--output", file)
    assert file.read_text() == TEXT


def test_a_search_of_only_failures_is_an_error(file):
    file.write_text(json.dumps(CACHE | {"cache": dict(reversed(CACHE["cache"].items()))}))
    with pytest.raises(tw.Error, match="failed in 4 trials"):
        printed(file, "--strategy", "exhaustive", "--trials", 4)


def test_t4_keeps_every_status_and_kind_of_value(file):
    values = [16, "hot", None, (2, 4), 0.5]
    statuses = ["pruned", "compile_error", "crash", "timeout", "wrong"]
    trials = [Trial({"form": value}, status) for value, status in zip(values, statuses, strict=True)]
    trials.append(Trial({"split": (1, 8), "flag": True}, "ok", 0.25, score=0.25))
    write_t4(file, Result(trials[-1], tuple(trials), 6, 1.0, title="mine", device="a GPU"))
    results = json.loads(file.read_text())["results"]
    assert all(each.keys() >= {"configuration", "times", "invalidity", "correctness"} for each in results)
    words = ["constraints", "compile", "runtime", "timeout", "correctness", "correct"]
    assert [each["invalidity"] for each in results] == words
    recording = read_recording(file)
    assert (recording.title, recording.device) == ("mine", "a GPU")
    read = [entry.trial for entry in recording.entries.values()]
    assert [(t.config, t.status, t.time) for t in read] == [(t.config, t.status, t.time) for t in trials]
    best = {"config": {"split": [1, 8], "flag": True}, "time": 250}
    assert json.loads(printed(file, "--json")) == {"best": best, "trials": 6}


@pytest.mark.parametrize(("name", "time"), [("convolution_A4000", 1.0212), ("convolution_A100_T4", 0.5536)])
def test_published_files(name, time):
    entries = read_recording(shared("tuning-spaces") / f"{name}.json.gz").entries.values()
    times = [entry.time for entry in entries if entry.status == "ok"]
    assert (len(entries), len(times), round(min(times), 4)) == (4362, 4201, time)
