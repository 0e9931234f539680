"""A worker that has run only our own kernels serves the next search."""

import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
from helpers.support import output_of, python
from helpers.toy import Toy, run

from tilewright.runtime import cache
from tilewright.tuning import search
from tilewright.tuning.measurement import idle


@pytest.fixture
def started(caplog, monkeypatch):
    """Gives the workers that have been started."""
    idle.stop_all()
    monkeypatch.setattr(Toy, "keeps_worker", True)
    caplog.set_level(logging.INFO, "tilewright")
    yield lambda: [each.args[0] for each in caplog.records if each.msg.startswith("started worker")]
    idle.stop_all()


def test_the_next_search_takes_the_same_worker(started):
    assert [run(Toy([1, 2, 3]), trials=count).new_trials for count in (1, 2, 3)] == [1, 1, 1]
    assert len(started()) == 1


def test_budgets_too_short_for_a_cold_start_get_trials_once_the_worker_is_up(started, monkeypatch):
    monkeypatch.setattr(search, "_GRACE_SECONDS", 0)
    assert not run(Toy([1]), budget=0.06).trials
    [worker] = started()
    assert run(Toy([1])).new_trials == 1
    assert started() == [worker]


def test_a_compilation_that_outlasts_its_search_leaves_the_cache_alone(own_cache):
    closed = threading.Event()
    with ThreadPoolExecutor(1, initializer=partial(cache.write_until, closed)) as compiler:
        compiler.submit(cache.compiled, ["early"], lambda: b"1").result()
        compiler.submit(cache.compiled, ["late"], lambda: closed.set() or b"2").result()
    assert (cache.recall(["early"]), cache.recall(["late"])) == (b"1", None)


def test_users_code_leaves_no_worker(started, monkeypatch):
    monkeypatch.setattr(Toy, "keeps_worker", False)
    run(Toy())
    assert not psutil.pid_exists(started()[0])


@pytest.mark.parametrize("change", ["environment", "folder", "killed"])
def test_a_worker_that_would_differ_from_a_new_one_is_replaced(started, monkeypatch, tmp_path, change):
    run(Toy([1]), trials=1)
    if change == "environment":
        monkeypatch.setenv("SOME_OPTION", "1")
    elif change == "folder":
        monkeypatch.chdir(tmp_path)
    else:
        psutil.Process(started()[0]).kill()
        os.waitid(os.P_PID, started()[0], os.WEXITED | os.WNOWAIT)
    assert run(Toy([1, 2])).new_trials == 1
    first, _ = started()
    assert not psutil.pid_exists(first)


def test_an_idle_worker_ends_by_itself(started, monkeypatch):
    monkeypatch.setattr(idle, "IDLE_SECONDS", 0.5)
    run(Toy())
    for _, timer in list(idle._waiting.values()):
        timer.join()
    assert not psutil.pid_exists(started()[0])


def test_a_forked_child_leaves_it_to_the_parent_and_it_ends_with_the_program():
    script = """
import os, sys, psutil
from helpers.toy import Toy, run
Toy.keeps_worker = True
run(Toy([1]), trials=1)
[worker] = psutil.Process().children()
if not os.fork():
    sys.exit(not run(Toy([1, 2]), trials=2).new_trials)
print(os.wait()[1], run(Toy([1, 2, 3])).new_trials > 0, psutil.Process().children() == [worker], worker.pid)
"""
    # On a busy machine a search times the stored trials again, so the counts vary.
    *facts, worker = output_of(python(script)).split()
    assert facts == ["0", "True", "True"]
    assert not psutil.pid_exists(int(worker))
