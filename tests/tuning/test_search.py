import signal
import time

import psutil
import pytest
from helpers.simulation import Simulation
from helpers.support import need_device, output_of, python
from helpers.toy import C_SOURCE, CUDA_SOURCE, FAULTS, Toy, run

import tilewright as tw
from tilewright.tuning import store
from tilewright.tuning.task import Timing

TOY = "from helpers.toy import Toy, run;"
SLOW_SPACE = f"{TOY} task = Toy(range(3000, 3400));"
REPORTING = "progress=lambda r: print(len(r.trials), flush=True)"


def children():
    """An earlier test may have left one for good, such as the resource tracker of `multiprocessing`."""
    return set(psutil.Process().children())


def test_each_fault_costs_one_trial_and_has_its_status():
    earlier = children()
    result = run(Toy(faults=FAULTS[::-1]))
    trials = {trial.config["fault"]: trial for trial in result.trials}
    assert {fault: trial.status for fault, trial in trials.items()} == {
        "none": "ok",
        "syntax": "compile_error",
        "segfault": "crash",
        "hang": "timeout",
        "wrong": "wrong",
        "unwritten": "wrong",
        "chatty": "ok",
        "pruned": "pruned",
        "padded": "pruned",
        "exit": "crash",
        "overrun": "wrong",
        "changes_input": "wrong",
    }
    assert "out of bounds, to element 8 of 8" in trials["overrun"].detail
    assert "changes argument 0" in trials["changes_input"].detail
    assert "no such tile" in trials["syntax"].detail
    assert "Segmentation fault" in trials["segfault"].detail
    assert "element 6" in trials["wrong"].detail
    assert all((trial.time is None) == (trial.status != "ok") for trial in result.trials)
    assert result.best.status == "ok"
    assert children() <= earlier


def test_a_sticky_cuda_error_or_a_hung_gpu_costs_one_trial():
    result = run(Toy(faults=["segfault", "hang", "none"], source=CUDA_SOURCE), device=need_device("cuda"))
    assert [trial.status for trial in result.trials] == ["crash", "timeout", "ok"]
    assert "ILLEGAL_ADDRESS" in result.trials[0].detail


def test_when_nothing_works_the_error_groups_the_reasons():
    with pytest.raises(tw.TuningError, match=r"2 compile_error .*no such tile(.|\n)*2 wrong"):
        run(Toy([1, 2], ["syntax", "wrong"]))


@pytest.fixture
def simulation(monkeypatch):
    return Simulation(monkeypatch)


def test_real_timing_finds_the_fastest():
    assert run(Toy([3000, 2000, 10, 1500])).best.config["delay"] == 10


@pytest.mark.parametrize("strategy", ["exhaustive", "random", "local"])
def test_every_strategy_finds_the_fastest_and_tries_nothing_twice(simulation, strategy):
    result = simulation.run(Toy([3000, 2000, 1000, 10, 1500]), strategy=strategy)
    assert result.best.config["delay"] == 10
    assert sorted(trial.config["delay"] for trial in result.trials) == [10, 1000, 1500, 2000, 3000]


def test_what_cannot_beat_the_leader_is_pruned_unrun(simulation, monkeypatch):
    monkeypatch.setattr(Toy, "least_time", lambda task, config: 60.0 * (config["delay"] != 30))
    result = simulation.run(Toy([10, 20, 30]))
    # With no leader yet, the first is run whatever its bound.
    assert {t.config["delay"]: t.status for t in result.trials} == {10: "ok", 20: "pruned", 30: "ok"}


@pytest.mark.parametrize("budget", [5, 20, 100])
def test_a_search_uses_most_of_its_budget_and_no_more(simulation, budget):
    assert 0.7 * budget <= simulation.run(Toy(range(3000, 4000)), budget=budget).seconds <= budget


def test_the_budget_ends_a_search_even_inside_a_hung_kernel():
    start = time.monotonic()
    result = run(Toy(faults=["none", "hang"], timeout=600), budget=3)
    assert time.monotonic() - start < 30
    # The deadline says nothing about the candidate, so it is not recorded.
    assert [trial.status for trial in result.trials] == ["ok"]


def test_a_second_search_is_free_unless_it_is_allowed_more(simulation):
    task = Toy(range(100, 110))
    first = simulation.run(task, trials=3)
    assert first.new_trials == 3
    again = simulation.run(task, budget=30, trials=2)
    assert (again.new_trials, again.best, again.seconds) == (0, first.best, 0)
    more = simulation.run(task, trials=5)
    assert (more.new_trials, more.trials[:3]) == (2, first.trials)


def test_a_larger_budget_carries_on(simulation):
    task = Toy(range(3000, 3400))
    first = simulation.run(task, budget=4)
    assert simulation.run(task, budget=4).new_trials == 0
    more = simulation.run(task, budget=5)
    assert more.new_trials > 0
    assert more.trials[: len(first.trials)] == first.trials


def test_other_threads_or_source_make_another_problem(simulation):
    assert simulation.run(Toy(), threads=1).new_trials == 1
    assert simulation.run(Toy(), threads=1).new_trials == 0
    assert simulation.run(Toy(), threads=2).new_trials == 1
    assert simulation.run(Toy(source=Toy().source + "\n"), threads=1).new_trials == 1


def test_no_budget_means_no_search():
    result = run(Toy(), budget=0)
    assert (result.best, result.trials) == (None, ())


def wait_for_trials(process, count):
    while int(process.stdout.readline()) < count:
        pass
    return psutil.Process(process.pid).children(recursive=True)


def assert_gone(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert processes
    deadline = time.monotonic() + 20
    while any(map(running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(running, processes))


def test_ctrl_c_returns_the_best_so_far_and_the_next_search_carries_on():
    process = python(
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"{SLOW_SPACE} r = run(task, {REPORTING}); print(r.interrupted, r.best.status, len(r.trials))"
    )
    workers = wait_for_trials(process, 3)
    process.send_signal(signal.SIGINT)
    interrupted, status, count = output_of(process).split()[-3:]
    assert (interrupted, status) == ("True", "ok")
    assert_gone(workers)
    assert 1 <= run(Toy(range(3000, 3400)), trials=int(count) + 2).new_trials <= 2


def test_a_killed_run_keeps_its_trials_and_leaves_no_hung_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    process = python(f"{TOY} run(Toy([1, 2, 3], ['none', 'hang'], timeout=600), {REPORTING})")
    workers = wait_for_trials(process, 3)
    time.sleep(1)
    process.kill()
    process.communicate()
    assert_gone(workers)
    assert not list(tmp_path.iterdir())
    resumed = run(Toy([1, 2, 3, 4]))
    assert (len(resumed.trials), resumed.new_trials) == (4, 1)


def test_runs_at_once_share_the_store():
    processes = [python(f"{TOY} print(run(Toy(range(12))).best.status)") for _ in range(3)]
    assert [output_of(process).strip() for process in processes] == ["ok"] * 3
    result = run(Toy(range(12)))
    assert (len(result.trials), result.new_trials) == (12, 0)


def test_a_failing_progress_callback_leaves_no_process():
    earlier = children()
    with pytest.raises(ZeroDivisionError):
        run(Toy(), progress=lambda result: 1 / 0)
    assert children() <= earlier


@pytest.mark.parametrize(
    "options",
    [
        {"budget": -1},
        {"budget": float("nan")},
        {"budget": "5"},
        {"trials": 1.5},
        {"seed": -1},
        {"strategy": "x"},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(tw.InputError, match=next(iter(options))):
        run(Toy(), **options)


def test_failures_of_the_machine_are_not_held_against_a_candidate(tmp_path):
    header = tmp_path / "arrives-later.h"
    task = Toy(source=f"#include <{header}>\n{Toy().source}")
    with pytest.raises(tw.TuningError, match="compile_error"):
        run(task)
    header.touch()
    assert [trial.status for trial in run(task).trials] == ["ok"]
    again = run(task)
    assert (again.new_trials, again.best.status) == (0, "ok")


def test_a_search_that_measured_nothing_does_not_count_as_done():
    stalled = Toy()
    stalled.timing = Timing(handover=1000)
    assert run(stalled).best is None
    assert run(Toy()).new_trials == 1


def test_an_interpreter_that_prints_as_it_starts(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('activated', end='', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert run(Toy(), budget=30).best.status == "ok"


def test_clearing_the_store_does_not_stop_a_running_search():
    assert run(Toy([1, 2, 3]), progress=lambda result: store.clear()).new_trials == 3


@pytest.mark.parametrize(
    ("aligned", "winner"), [("microseconds", 50), ("microseconds == 50 ? 500 : 100", 100)]
)
def test_a_candidate_that_loses_on_arrays_that_start_on_a_cache_line_does_not_win(aligned, winner):
    waited = f"((size_t)x % 64 || (size_t)y % 64 ? microseconds : {aligned})"
    task = Toy([100, 50], source=C_SOURCE.replace("now() + microseconds", f"now() + {waited}"))
    task.timing = Timing(varies_alignment=True)
    assert run(task).best.config["delay"] == winner
    assert run(task).best.config["delay"] == winner, "as it is read from the store"
