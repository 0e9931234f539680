"""A cache that is full, read-only or damaged, a kill in mid-write, and many runs at once."""

import os
import random
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest
from helpers.kernels import tune
from helpers.support import FIXTURES, output_of, python, tilewright
from helpers.toy import Toy, run

import tilewright as tw
from tilewright.runtime.registry import open_device
from tilewright.tuning import store
from tilewright.tuning.records import Trial
from tilewright.tuning.search import problem_record
from tilewright.tuning.store.transfer import export_store, import_store, repair_store

PROBLEM = store.ProblemRecord("problem", "device", "source", "title")
SPMV = "spmv", "gallery:road:0.001", "--device", "cpu", "--budget", "99", "--trials"
# Says each number once its trial is committed.
WRITER = """
import itertools, sys
from tilewright.tuning import store
from tilewright.tuning.records import Trial
problem = store.ProblemRecord("problem", "device", "source", "title")
with store.open_store() as stored:
    for n in range(*map(int, sys.argv[1:])):
        stored.add_trial(problem, Trial({"n": n}, "crash", detail="x" * 3000))
        print(n, flush=True)
"""


def trials():
    with store.open_store() as stored:
        stored.check()
        return [trial for problem in stored.problems() for trial in stored.trials(problem)]


def fill(count):
    made = [Trial({"n": n}, "ok", n + 1.0, 0.0, "", 0.1, n + 1.0, "design " * 20) for n in range(count)]
    with store.open_store() as stored:
        stored._db.execute("PRAGMA synchronous = OFF")
        for trial in made:
            stored.add_trial(PROBLEM, trial)
    return made


# Root writes anywhere, unless it gives up CAP_DAC_OVERRIDE. That is not done in a `preexec_fn`, since a
# fork can deadlock a process in which other tests have loaded two OpenMP runtimes.
WITHOUT_PRIVILEGE = """
import ctypes, os, sys
ctypes.CDLL(None).prctl(24, 1, 0, 0, 0)
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


def read_only(folder, *arguments):
    paths = [folder, *folder.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    command = [sys.executable, "-c", WITHOUT_PRIVILEGE, "-m", "tilewright", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    for path in paths:
        path.chmod(0o755)
    assert "Traceback" not in done.stderr
    return done


@pytest.mark.slow
def test_a_read_only_cache_serves_what_it_has_and_says_why_it_can_do_no_more(own_cache):
    tilewright(*SPMV, 2)
    before = store.path().read_bytes()
    assert "none needed" in read_only(own_cache, *SPMV, "2").stdout
    done = read_only(own_cache, *SPMV, "4")
    assert (done.returncode, "writable folder" in done.stderr) == (1, True)
    assert store.path().read_bytes() == before


def test_a_read_only_store_of_an_earlier_format_is_read(own_cache):
    own_cache.mkdir()
    shutil.copy(FIXTURES / "trials-v2.sqlite", store.path())
    assert "example on cpu: Example, 2 threads: 2 trials" in read_only(own_cache, "cache").stdout
    assert store.path().read_bytes() == (FIXTURES / "trials-v2.sqlite").read_bytes()


def test_a_store_that_cannot_grow_says_so_and_keeps_every_trial(own_cache):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))\n"
    out, err = python(limit + WRITER, "0", "99").communicate(timeout=60)
    assert "StoreError" in err
    assert "make room" in err
    assert [str(trial.config["n"]) for trial in trials()] == out.split() != []


@pytest.mark.slow
def test_a_kill_in_mid_write_loses_no_finished_trial(own_cache):
    rng, said, interrupted = random.Random(0), [], 0
    for first in range(0, 8_000_000, 1_000_000):
        writer = python(WRITER, str(first), str(first + 1_000_000))
        said.append(writer.stdout.readline())
        time.sleep(rng.uniform(0, 0.02))
        writer.kill()
        said += writer.stdout.readlines()
        writer.communicate()
        interrupted += os.path.exists(f"{store.path()}-journal")
        assert {int(line) for line in said if line.endswith("\n")} <= {
            trial.config["n"] for trial in trials()
        }
    assert interrupted


@pytest.mark.slow
def test_eight_runs_at_once_share_a_new_cache(own_cache):
    code = """
import sys
from helpers import toy
toy.Toy.scope = lambda _: sys.argv[1]
toy.run(toy.Toy([20, int(sys.argv[1])], timeout=60), 999)
"""
    for each in [python(code, str(30 + n)) for n in range(8)]:
        output_of(each)
    assert sorted((t.config["delay"], t.status) for t in trials()) == [
        (n, "ok") for n in (20, *range(30, 38))
    ]


def overwritten(image, start, length):
    return image[:start] + b"\xff" * length + image[start + length :]


@pytest.mark.parametrize(
    ("damage", "least"),
    [
        (lambda image: overwritten(image, 0, 4096), 400),
        (lambda image: overwritten(image, image.index(b'{"n": 200}ok') // 4096 * 4096, 4096), 380),
        (lambda image: image.replace(b'{"n": 200}', b'{"n"; 200}'), 399),
        (lambda image: image.replace(b'{"n": 200}ok', b'{"n": 200}no'), 399),
        (lambda image: image[: len(image) * 3 // 4], 250),
    ],
    ids=["header", "page", "text", "status", "cut short"],
)
def test_a_damaged_store_is_named_and_repaired(own_cache, damage, least):
    made = fill(400)
    store.path().write_bytes(damaged := damage(store.path().read_bytes()))
    with pytest.raises(tw.StoreError, match="cache repair"), store.open_store() as stored:
        stored.trials(PROBLEM)
    tally, kept = repair_store()
    assert kept.read_bytes() == damaged
    assert tally.trials == len(saved := trials()) >= least
    assert all(trial == made[trial.config["n"]] for trial in saved)
    assert repair_store() == (tally, None)


def test_the_repair_of_what_is_no_store_leaves_an_empty_one(own_cache):
    own_cache.mkdir()
    store.path().write_bytes(b"not a database" * 100)
    assert "cache repair" in tilewright("cache", status=1).stderr
    assert "Saved 0 trials" in tilewright("cache", "repair").stdout
    assert run(Toy()).best


def test_an_import_adds_what_is_lacking_once_and_a_bad_file_adds_nothing(own_cache, tmp_path):
    made = fill(5)
    assert export_store(tmp_path / "all") == (1, 5)
    store.clear()
    with store.open_store() as stored:
        stored.add_trial(PROBLEM, mine := Trial({"n": 0}, "ok", 9.0, score=9.0))
        stored.add_trial(PROBLEM, Trial({"n": 1}, "crash"))
    image = (tmp_path / "all").read_bytes()
    with closing(sqlite3.connect(tmp_path / "other")) as other:
        other.execute("CREATE TABLE t (a)")
    for bad in (
        b"",
        b"text",
        image[:-4096],
        image.replace(b"4}ok", b"4}no"),
        (tmp_path / "other").read_bytes(),
    ):
        (tmp_path / "bad").write_bytes(bad)
        with pytest.raises(tw.FileError, match="cannot import"):
            import_store(tmp_path / "bad")
    assert [import_store(tmp_path / "all") for _ in "12"] == [(0, 3), (0, 0)]
    assert trials() == [mine, *made[1:]]
    assert [import_store(FIXTURES / f"trials-v{version}.sqlite") for version in (1, 3)] == [(1, 2), (0, 0)]


def test_a_compiler_with_no_room_is_not_held_against_the_kernel(own_cache, tmp_path, monkeypatch):
    (wrapper := tmp_path / "cc").write_text(
        '#!/bin/sh\nexec cc $(echo "$@" | '
        'sed "s|-shared -o [^ ]*|-S -o -|;s|-dM|-dM -o /dev/fd/3|") 3>&1 >/dev/full\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("CC", str(wrapper))
    with pytest.raises(tw.StoreError, match="No space left on device; make room"):
        tune()
    assert trials() == []


def test_failures_from_a_time_when_nothing_worked_are_all_tried_again(own_cache):
    task = Toy([1, 2, 3])
    problem = problem_record(task, open_device("cpu").info)
    with store.open_store() as stored:
        for config in task.space():
            stored.add_trial(problem, Trial(config, "crash"))
    run(task)
    assert [trial.status for trial in trials()] == ["ok"] * 3
