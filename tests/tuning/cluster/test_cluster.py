"""Several devices, and a real Dask cluster. Two PoCL devices stand for two GPUs."""

import json
import math
import os
import threading
from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import psutil
import pytest
import scipy.io
from helpers.checking import kernel, write
from helpers.cluster import dask_cluster
from helpers.kernels import tune
from helpers.support import H100, need_device, need_module, output_of, python, tilewright, with_lengths
from helpers.toy import Logged, Toy, run

import tilewright as tw
from tilewright.core.program import Kernel
from tilewright.runtime import cache
from tilewright.runtime.cpu import load_library
from tilewright.tuning import store
from tilewright.tuning.cluster import connection, pool
from tilewright.tuning.measurement.runner import TrialRunner
from tilewright.tuning.space import config_key

TWO_DEVICES = {"POCL_DEVICES": "pthread pthread"}


def logged(log):
    return [tuple(map(float, line.split())) for line in log.read_text().splitlines()]


def stored_trials():
    with store.open_store() as stored:
        return {problem.title: stored.trials(problem) for problem in stored.problems()}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with dask_cluster(tmp_path_factory.mktemp("cluster"), **TWO_DEVICES) as started:
        yield started


@pytest.mark.slow
def test_a_killed_worker_loses_no_trial_and_doubles_none(tmp_path, own_cache, monkeypatch):
    task, seen = Logged(tmp_path / "log", range(90, 10, -8)), []
    with dask_cluster(tmp_path) as cluster:

        def progress(result):
            seen.append(result.trials[-1].config)
            if len(seen) == 4:
                [busy] = (each for each in cluster.workers.values() if each.pid == logged(task.log)[-1][0])
                orphans[:] = psutil.Process(busy.pid).children()
                # By then the next trial is under way.
                threading.Timer(0.03, busy.kill).start()

        orphans = []
        result = run(task, cluster=cluster.address, progress=progress)
        assert len({worker for worker, *_ in logged(task.log)}) == 2
        assert Counter(map(config_key, seen)) == Counter(map(config_key, task.space()))
        assert [trial.status for trial in stored_trials()["toy"]] == ["ok"] * 10
        assert result.new_trials == 10
        assert result.best.config["delay"] <= 26
        assert not list((own_cache / "binaries").glob("*"))
        assert orphans
        _, alive = psutil.wait_procs(orphans, 5)
        assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)

        # With the last worker gone the search ends with a message, and what it found is kept.
        monkeypatch.setattr(connection, "_MAX_WAIT_SECONDS", 1)
        more = Toy([*task.delays, *range(100, 110)])
        with pytest.raises(tw.TuningError, match="so far"):
            run(
                more,
                99,
                cluster=cluster.client,
                progress=lambda _: [w.kill() for w in cluster.workers.values()],
            )
        assert len(stored_trials()["toy"]) > 10


def test_inputs_travel_once_and_crashes_spare_the_workers(cluster, tmp_path):
    task = Toy(faults=["none", "segfault", "syntax", "wrong", "exit"])
    task.ballast = os.urandom(1 << 20)
    sizes, scatter = [], cluster.client.scatter
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster.client, "scatter", lambda d, **o: sizes.append(len(d[0])) or scatter(d, **o))
        result = run(task, cluster=cluster.client)
    statuses = {trial.config["fault"]: trial.status for trial in result.trials}
    assert statuses == {
        "none": "ok",
        "segfault": "crash",
        "syntax": "compile_error",
        "wrong": "wrong",
        "exit": "crash",
    }
    assert sum(size > 1 << 20 for size in sizes) == 1
    assert all(worker.poll() is None for worker in cluster.workers.values())
    assert cluster.client.status == "running"


@pytest.mark.slow
def test_two_searches_take_turns_on_one_device(cluster, tmp_path):
    code = """
import sys
from helpers.toy import Logged, run
task = Logged(sys.argv[1], range(20, 28))
task.source += "// " + sys.argv[3]
run(task, cluster=sys.argv[2])
"""
    for each in [python(code, tmp_path / "log", cluster.address, name) for name in "ab"]:
        output_of(each)
    spans = sorted(span for _, *span in logged(tmp_path / "log"))
    assert len(spans) >= 16
    assert all(first[1] <= second[0] for first, second in pairwise(spans))


@pytest.mark.slow
def test_a_users_kernel_is_compiled_and_timed_there_and_called_here(cluster, device):
    result = tune(device, ["none", "wrong"], [32, 64], cluster=cluster.address)
    assert Counter(trial.status for trial in result.trials) == {"ok": 2, "wrong": 2}
    result.kernel(y := np.zeros(1000, np.float32), np.ones(1000, np.float32), 1000)
    assert (y == 2).all()


@pytest.mark.slow
def test_a_folder_of_matrices_is_shared_among_the_devices(cluster, tmp_path):
    need_device("opencl")
    for name in "abc":
        scipy.io.mmwrite(tmp_path / f"{name}.mtx", with_lengths([3] * ord(name), 50))
    (tmp_path / "bad.mtx").write_text("nothing")
    options = "--device", "opencl", "--trials", 2, "--budget", 99, "--save", tmp_path / "ops", "--json"
    done = tilewright("spmv", tmp_path, "--cluster", cluster.address, *options, status=2)
    assert "1 of 4 matrices were not tuned" in done.stderr
    assert len(json.loads(done.stdout)["results"]) == 3
    assert [sum(t.status == "ok" for t in trials) for trials in stored_trials().values()] == [2] * 3
    np.testing.assert_allclose(
        tw.load(tmp_path / "ops" / "b.mtx.twk") @ np.ones(50),
        with_lengths([3] * 98, 50) @ np.ones(50),
        atol=1e-14,
    )


@pytest.mark.slow
def test_shapes_are_tuned_for_a_device_that_is_not_here_and_carried_to_it(cluster, tmp_path, monkeypatch):
    need_device("opencl")
    (tmp_path / "shapes.csv").write_text("m,n,k\n16,32,16\n32,16,48\n")
    command = (
        "gemm",
        "--shapes",
        tmp_path / "shapes.csv",
        "--A=fp32:row",
        "--B=fp32:row",
        "--device",
        "opencl",
    )
    command += "--trials", 2, "--budget", 99
    with monkeypatch.context() as patch:
        patch.setenv("OCL_ICD_VENDORS", str(tmp_path))
        patch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "office"))
        done = tilewright(*command, "--cluster", cluster.address, "--json")
        assert [each["statuses"] for each in json.loads(done.stdout)["results"]] == [{"ok": 2}] * 2
        tilewright("cache", "export", tmp_path / "cluster.sqlite")
    assert (
        "Added 4 trials and 2 problems" in tilewright("cache", "import", tmp_path / "cluster.sqlite").stdout
    )
    op = tw.gemm.tune(32, 16, 48, a="fp32:row", b="fp32:row", device="opencl", trials=2, budget=99)
    assert (op.tuning.new_trials, len(op.tuning.trials)) == (0, 2)


@pytest.mark.slow
def test_variants_are_checked_there_with_the_same_verdict(cluster, tmp_path, monkeypatch):
    write(tmp_path / "size.h", "#define SIZE 3\n")
    body = "x[1] = TILE;\n#if defined A && N > SIZE\nx[0] = 1 +;\n#endif"
    write(tmp_path / "k.c", '#include "size.h"\n' + kernel(body))
    records = []
    for options in [], ["--cluster", cluster.address]:
        monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / f"cache{len(options)}"))
        done = tilewright("check", tmp_path / "k.c", "--json", *options, status=1)
        assert "runs here" not in done.stderr
        records.append({key: json.loads(done.stdout)[key] for key in ("variants", "compiled", "failures")})
    assert records[0] == records[1]
    found = {failure["category"]: failure for failure in records[0]["failures"]}
    assert "TILE" in found["needs_value"]["message"]
    assert found["fault"]["macros"] == {"A": "1", "N": "4"}


@pytest.mark.slow
def test_local_devices_share_the_trials(monkeypatch):
    need_device("opencl")
    monkeypatch.setenv(*next(iter(TWO_DEVICES.items())))
    code = """
import psutil
from helpers import kernels
seen = set()
note = lambda _: seen.update(p.pid for p in psutil.Process().children() if "serve" in str(p.cmdline()))
result = kernels.tune("opencl", ["none"], [8, 16, 32, 64, 128], devices="all", progress=note)
print(len(seen), [trial.status for trial in result.trials].count("ok"))
"""
    assert output_of(python(code)).split() == ["2", "5"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": "cpu"}, "must be a list"),
        ({"devices": []}, "must be a list"),
        ({"devices": ["cpu", "opencl"]}, "cannot be compared"),
        ({"cluster": 8786}, "scheduler's address"),
        ({"cluster": "nonsense://x"}, "cannot reach a Dask scheduler"),
    ],
)
def test_bad_devices_and_clusters_are_refused(options, message):
    need_device("opencl"), need_module("distributed")
    with pytest.raises(tw.Error, match=message):
        tune(**options)


@pytest.mark.parametrize("text", ["", "junk", "[1]", "{}", '{"address": null}', '{"address": ""}'])
def test_a_scheduler_file_with_no_address_is_refused(text, tmp_path):
    need_module("distributed")
    write(tmp_path / "scheduler.json", text)
    with pytest.raises(tw.InputError, match="has no scheduler's address"):
        tune(cluster=tmp_path / "scheduler.json")


def test_a_binary_from_another_machine_is_used_only_with_the_same_compiler(tmp_path, monkeypatch):
    source, compiler = "int value(void) { return VALUE; }", os.environ.get("CC", "cc")

    def move_to(machine, value):
        monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / machine))
        monkeypatch.setenv("CC", f"{compiler} -DVALUE={value}")

    move_to("compiling", 1)
    with cache.recording() as entries:
        load_library(source, [])
    for machine, value in ("alike", 1), ("different", 2):
        move_to(machine, value)
        TrialRunner(Toy(), "cpu", None).keep(entries)
        with cache.recording() as used:
            assert load_library(source, []).value() == value
        assert (used[-1][0] == entries[-1][0]) == (machine == "alike")


def test_a_failed_connection_leaves_no_thread_behind():
    need_module("distributed")
    before = set(threading.enumerate())
    with pytest.raises(tw.DeviceMissingError):
        tune(cluster="nonsense://x")
    assert set(threading.enumerate()) <= before


def test_a_worker_with_another_copy_of_a_header_sends_no_binary(cluster, tmp_path, monkeypatch):
    need_module("cuda.bindings.nvrtc", "nvrtc")
    header, source = tmp_path / "value.h", '#include "value.h"\n__global__ void f(int *x) { *x = VALUE; }'
    candidate = Kernel(source, "f", "P", (), (f"-I{tmp_path}",), mangled=True, reads_files=True)
    # No worker has this model, so they only compile.
    info = replace(H100, model="a GPU that only the client has")
    write(header, "#define VALUE 1\n")
    ours = pool._cuda_fingerprint(candidate, info)
    monkeypatch.setattr(pool, "_cuda_fingerprint", lambda *_: ours)
    with (
        connection.connected(cluster.client) as connected,
        closing(pool.ClusterWorkerPool(Toy(), info, [], connected)) as compilers,
    ):
        assert compilers.build([candidate], math.inf)[candidate]
        write(header, "#define VALUE 2\n")
        assert compilers.build([candidate], math.inf)[candidate] == []


@pytest.mark.slow
def test_a_worker_with_another_copy_of_a_header_stores_no_trial(cluster, tmp_path, monkeypatch):
    # The workers go to the folder that os.getcwd names, where the relative path leads to the other copy.
    for name, value in ("here", 1), ("there", 2):
        (tmp_path / name / "inc").mkdir(parents=True)
        (tmp_path / name / "inc" / "value.h").write_text(f"#define VALUE {value}\n")
    monkeypatch.chdir(tmp_path / "here")
    kernel = tw.SourceKernel('#include "value.h"\nvoid f(int *x) { *x = VALUE; }', "f", options=["-Iinc"])
    job = partial(tw.tune, kernel, {}, [np.zeros(1, np.int32)], {0: 1}, cluster=cluster.client)
    with monkeypatch.context() as patch:
        patch.setattr(os, "getcwd", lambda: str(tmp_path / "there"))
        with pytest.raises(tw.InputError, match=r"value\.h is missing or different"):
            job()
    assert [trial.status for trial in job().trials] == ["ok"]


def test_a_closed_connection_blames_no_candidate(cluster):
    with connection.connected(cluster.client) as connected, pytest.raises(tw.TuningError, match="closed"):
        run(Toy(range(20, 30)), cluster=connected, progress=lambda _: setattr(connected, "is_closed", True))
    assert [trial.status for trial in stored_trials()["toy"]] == ["ok"]


@pytest.mark.slow
def test_a_silent_worker_is_passed_over(cluster, monkeypatch):
    monkeypatch.setattr(connection, "_SILENCE_SECONDS", 2)
    frozen = psutil.Process(next(iter(cluster.workers.values())).pid)
    frozen.suspend()
    try:
        assert [trial.status for trial in run(Toy([20, 30]), cluster=cluster.client).trials] == ["ok"] * 2
    finally:
        frozen.resume()
