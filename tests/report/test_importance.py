"""Which parameters matter, on times whose causes are known."""

import itertools
import math

import numpy as np
import pytest

from tilewright.report.importance import fastest_with, importance
from tilewright.tuning.causes import causes
from tilewright.tuning.records import Trial


def grid(**values):
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def timed(configs, law, noise=0.0):
    rng = np.random.default_rng(0)
    times = [law(**config) * math.exp(rng.normal(0, noise)) for config in configs]
    return [Trial(config, "ok", time, score=time) for config, time in zip(configs, times, strict=True)]


def factors(effect):
    return {level.value: level.factor for level in effect.levels}


def test_the_fastest_trial_with_each_value():
    trials = timed(grid(a=[1, 2], b=[1, 3]), lambda a, b: a * b)
    found = fastest_with([*trials[:2], trials[3], Trial({"a": 9}, "crash")], ["b", "a"])
    assert list(found.items()) == [("a", [("1", 2, 1), ("2", 1, 6)]), ("b", [("1", 1, 1), ("3", 2, 3)])]


def test_shares_and_factors_are_those_of_the_law():
    trials = timed(
        grid(tile=[8, 16, 32], unroll=[False, True], idle=list("abcde"), fixed=[1]),
        lambda tile, unroll, **_: {8: 4, 16: 1, 32: 2}[tile] * (1.5 if unroll else 1) * 1e-3,
    )
    found = importance([*trials, Trial({"tile": 64}, "crash")], min(trials, key=lambda trial: trial.time))
    variances = np.array([np.log([4, 1, 2]).var(), np.log([1, 1.5]).var()])
    tile, unroll = found.effects
    assert (tile.name, unroll.name, found.undecided, found.trials) == ("tile", "unroll", ("idle",), 30)
    assert [tile.share, unroll.share, found.explained] == pytest.approx([*variances / variances.sum(), 1])
    assert factors(tile) == pytest.approx({"8": 4, "16": 1, "32": 2})
    assert factors(unroll) == pytest.approx({"False": 1, "True": 1.5})
    assert [level.trials for level in tile.levels] == [10, 10, 10]


def test_noise_is_seldom_taken_for_an_effect_however_many_values_a_parameter_has():
    rng, alarms = np.random.default_rng(1), 0
    for _ in range(100):
        configs = [{f"p{count}": int(rng.integers(count)) for count in (2, 3, 5, 20, 25)} for _ in range(30)]
        alarms += bool(importance(timed(configs, lambda **_: math.exp(rng.standard_t(3)))).effects)
    # One in twenty is promised. A plain share of variance would name p20 or p25 every time.
    assert alarms <= 11


def test_a_parameter_that_only_follows_the_cause_gets_no_credit():
    rng = np.random.default_rng(2)
    causing = rng.integers(2, size=200).tolist()
    configs = [{"cause": each, "follower": each ^ int(rng.random() < 0.15)} for each in causing]
    found = importance(timed(configs, lambda cause, follower: 1 + cause, noise=0.05))
    assert ([effect.name for effect in found.effects], found.undecided) == (["cause"], ("follower",))


def test_parameters_that_always_change_together_are_named_together():
    [effect] = importance(
        timed([{"a": i % 2, "b": 8 << i % 2} for i in range(40)], lambda a, b: b, 0.05)
    ).effects
    assert {effect.name, *effect.rivals} == {"a", "b"}


def test_a_parameter_of_one_format_is_judged_within_that_format():
    configs = grid(format=["slow"], idle=range(10)) + grid(format=["fast"], lanes=[1, 2], other=range(10))
    found = importance(timed(configs, lambda format, lanes=1, **_: (10 if format == "slow" else 1) * lanes))
    by_name = {effect.name: effect for effect in found.effects}
    assert (list(by_name), found.undecided) == (["format", "lanes"], ("idle", "other"))
    assert factors(by_name["lanes"]) == pytest.approx({"1": 1, "2": 2})


def test_a_parameter_that_is_left_out_at_its_default_is_compared_with_that():
    configs = grid(tile=range(10)) + grid(tile=range(10), split=[2])
    [effect] = importance(timed(configs, lambda tile, split=1: split)).effects
    assert factors(effect) == pytest.approx({"2": 1, "not set": 0.5})


@pytest.mark.parametrize("label", [int, "size {}".format])
def test_a_parameter_with_a_value_for_every_trial_does_not_explain_them_all(label):
    configs = [{"serial": label(i), "tile": 1 + i % 2} for i in range(500)]
    [effect] = importance(timed(configs, lambda serial, tile: tile, noise=0.2)).effects
    assert effect.name == "tile"


@pytest.mark.parametrize("count", [0, 1, 2, 50])
def test_equal_times_have_no_effects(count):
    found = importance(timed([{"a": i % 3} for i in range(count)], lambda a: 0.3))
    assert (found.effects, found.explained) == ((), 0)


def test_failures_are_grouped_by_cause_with_the_settings_that_they_share():
    def outcome(tile, unroll, ways):
        if tile == 64 and unroll == 4:
            return (
                "compile_error",
                f"cc failed: In function 'f':\n<stdin>:{ways}:5: error: {ways}00 is too big",
            )
        if tile == 8:
            return "pruned", f"it needs {unroll},000 bytes"
        return ("crash", f"status {ways}") if (tile, unroll) == (16, 1) else ("ok", "")

    configs = grid(tile=[8, 16, 64], unroll=[1, 4], ways=[1, 2])
    trials = [Trial(config, outcome(**config)[0], detail=outcome(**config)[1]) for config in configs]
    assert [(cause.status, cause.numbers, cause.suspects) for cause in causes(trials, 10)] == [
        ("compile_error", (11, 12), {"tile": 64, "unroll": 4}),
        ("crash", (5,), {}),
        ("crash", (6,), {}),
        ("pruned", (1, 2, 3, 4), {"tile": 8}),
    ]
