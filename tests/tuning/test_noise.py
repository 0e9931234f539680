"""Searches on simulated machines that drift, stall, or are shared with other processes."""

import random

import pytest
from helpers.simulation import Simulation, busy, drifting, jittering, quiet, stalling
from helpers.toy import Toy

from tilewright.runtime.samples import Samples
from tilewright.tuning import store
from tilewright.tuning.measurement.worker import Crashed, OutOfTime, Worker
from tilewright.tuning.records import ranked

pytestmark = pytest.mark.noise

MACHINES = {
    "drift": lambda seed: drifting(0.3, 3 + seed),
    "jitter": jittering,
    "busy": busy,
    "stalls": stalling,
}


def delays(seed):
    """The heuristic's choice is mediocre, and some candidates are several times as fast as the last."""
    rng = random.Random(seed)
    return [400, *rng.sample([183, 205, 215, 230, 260, 300, 340, 600, 900, 2000, 5000, 9000], 12)]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("machine", MACHINES)
def test_no_time_is_far_below_its_fastest_sample_and_the_ranking_names_the_winner(monkeypatch, machine, seed):
    simulation = Simulation(monkeypatch, MACHINES[machine](seed))
    result = simulation.run(Toy(delays(seed)), budget=600)
    assert len(result.trials) == 13
    assert all(trial.time >= 0.8 * simulation.fastest[trial.config["delay"]] for trial in result.trials)
    assert all(trial.score == trial.time for trial in result.trials)
    assert result.best == ranked(result.trials)[0]
    with store.open_store() as stored:
        assert tuple(stored.trials(stored.latest())) == result.trials


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("machine", ["drift", "jitter", "busy"])
def test_the_winner_is_that_of_a_quiet_machine(monkeypatch, machine, seed):
    result = Simulation(monkeypatch, MACHINES[machine](seed)).run(Toy(delays(seed)), budget=600)
    assert result.best.config["delay"] == 183


def test_errors_are_not_passed_on_from_one_reference_trial_to_the_next(monkeypatch):
    """Each new reference trial is timed while the machine is slower than for the last."""
    simulation = Simulation(monkeypatch, lambda now, seconds: seconds * 1.15 ** ((now - 1000) / 0.4))
    result = simulation.run(Toy([20_000 // 2**step for step in range(10)]), budget=600)
    assert all(trial.time >= 0.8e-6 * trial.config["delay"] for trial in result.trials)


@pytest.mark.parametrize("seed", range(8))
def test_the_heuristics_choice_gives_way_to_nothing_slower(monkeypatch, seed):
    simulation = Simulation(monkeypatch, MACHINES["jitter"](seed))
    result = simulation.run(Toy([100, *(100.5 + step / 10 for step in range(40))]), budget=600)
    assert result.best.config["delay"] == 100


def test_a_first_trial_that_was_slowed_throughout_is_timed_again(monkeypatch):
    simulation = Simulation(monkeypatch, lambda now, seconds: seconds * (3 if now < 1000.5 else 1))
    assert simulation.run(Toy([100, 120, 125]), budget=600).best.config["delay"] == 100


def with_finals(monkeypatch, finals):
    """`finals(delays)` runs in their place, and may raise."""
    simulation = Simulation(monkeypatch)
    call = simulation._call

    def other_call(worker, method, *arguments, **limits):
        if method == "time_finalists":
            finals([each.config["delay"] for each in arguments[0]])
        return call(method, *arguments, **limits)

    monkeypatch.setattr(Worker, "call", other_call)
    return simulation


@pytest.mark.parametrize(("rival", "winner"), [(90, 100), (70, 70)])
def test_with_no_time_for_finals_only_a_large_lead_counts(monkeypatch, rival, winner):
    def late(delays):
        raise OutOfTime

    simulation, task = with_finals(monkeypatch, late), Toy([100, rival])
    assert [simulation.run(task).best.config["delay"] for _ in range(2)] == [winner, winner]


def test_a_finalist_that_crashes_is_not_returned(monkeypatch):
    def crashing(delays):
        if 80 in delays:
            raise Crashed("Aborted")

    simulation, task = with_finals(monkeypatch, crashing), Toy([100, 80, 85])
    for result in simulation.run(task), simulation.run(task):
        assert (result.best.config["delay"], result.trials[1].status) == (85, "crash")


def test_every_strategy_tries_the_heuristics_choice_first(monkeypatch):
    result = Simulation(monkeypatch).run(Toy(range(100, 200)), strategy="random", trials=2)
    assert result.trials[0].config["delay"] == 100


def test_a_disturbed_search_says_so_and_is_done_again(monkeypatch):
    simulation, task = Simulation(monkeypatch, busy(0)), Toy(delays(0))
    first = simulation.run(task)
    assert first.disturbed
    assert "disturbed by other work" in repr(first)
    simulation.stretch = quiet
    second = simulation.run(task)
    assert not second.disturbed
    assert second.new_trials >= sum(trial.disturbed for trial in first.trials) > 0
    assert not any(trial.disturbed for trial in second.trials)
    assert simulation.run(task).new_trials == 0


def test_a_burst_changes_the_median_and_not_the_time_of_the_quiet_samples():
    samples = Samples([1.0, 1.02, 1.04, 50.0, 60.0, 70.0, 80.0])
    assert (samples.quiet_median, samples.median) == (1.02, 50.0)
    assert samples.lost_share == pytest.approx(1 - 7 * 1.02 / 263.06)


def test_a_time_is_known_better_from_more_samples():
    rng = random.Random(0)
    few, many = (Samples([rng.uniform(1, 1.1) for _ in range(count)]) for count in (12, 1200))
    assert 5 * many.uncertainty < few.uncertainty
    assert many.quiet_median == pytest.approx(1.05, rel=many.uncertainty)
    assert Samples([1.0, 9.0, 9.0]).uncertainty == 0.25
