"""What a search spends when the calls are few, or the leader is near the device's limits."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.simulation import Simulation
from helpers.toy import Toy

import tilewright as tw


@pytest.fixture
def simulation(monkeypatch):
    return Simulation(monkeypatch)


@pytest.mark.parametrize(("calls", "seconds"), [(10_000, 6), (50_000, 30), (10**9, 60)])
def test_a_search_spends_a_fifth_of_what_the_calls_will_take_and_no_more_than_its_budget(
    simulation, calls, seconds
):
    result = simulation.run(Toy(range(3000, 4000)), calls=calls)
    assert 0.7 * seconds <= result.seconds <= seconds


def test_too_few_calls_mean_no_search(simulation, monkeypatch):
    monkeypatch.setattr(Toy, "expected_time", lambda task: 3e-3)
    result = simulation.run(Toy(range(3000, 4000)), calls=1000)
    assert (result.trials, result.seconds) == ((), 0)
    assert "no trial was run" in repr(result)


def test_few_calls_still_get_what_is_stored_and_more_calls_carry_on(simulation):
    task = Toy(range(4000, 3000, -10))
    first = simulation.run(task, calls=10_000)
    for calls in 0, 10_000:
        again = simulation.run(task, calls=calls)
        assert (again.best, again.new_trials) == (first.best, 0)
    assert simulation.run(task).new_trials > 0


def test_every_family_takes_calls():
    matrix = sp.random_array((300, 300), density=0.02, rng=0)
    op = tw.sparse.tune(matrix, "cpu", calls=100)
    mm = tw.gemm.tune(8, 8, 8, a="fp32:row", device="cpu", calls=100)
    ones = np.ones((4, 4), np.float32)
    matrices, vectors, outputs = map(tw.ragged.RaggedArray.from_buffer, (ones[None], ones, ones[:1].copy()))
    plan = tw.ragged.plan_gemv(1, matrices, [0], vectors, [0], 0, outputs, calls=100)
    assert [each.tuning.trials for each in (op, mm, plan)] == [(), (), ()]
    assert np.allclose(op @ np.ones(300), matrix @ np.ones(300))


@pytest.mark.parametrize("calls", [-1, "many", float("nan")])
def test_a_bad_count_of_calls_is_named(simulation, calls):
    with pytest.raises(tw.InputError, match="calls"):
        simulation.run(Toy(), calls=calls)


def test_the_nearer_the_leader_is_to_the_floor_the_sooner_the_search_ends(simulation, monkeypatch):
    spent = []
    for number, share in enumerate([0.95, 0.75, 0.4]):
        monkeypatch.setattr(Toy, "floor", lambda task, config, share=share: share * 3e-3)
        task = Toy(range(3000, 4000), source=f"// {number}")
        spent.append(simulation.run(task, budget=20, strategy="random").seconds)
    assert spent[0] < 2 < 2.5 < spent[1] < 5 < 15 < spent[2]


def test_a_search_for_a_number_of_trials_does_not_stop_at_the_floor(simulation, monkeypatch):
    monkeypatch.setattr(Toy, "floor", lambda task, config: 3e-3)
    assert simulation.run(Toy(range(3000, 4000)), strategy="random", trials=20).new_trials == 20
