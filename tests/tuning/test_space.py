import random

import pytest

import tilewright as tw
from tilewright.tuning.records import Trial
from tilewright.tuning.space import Space, Union, config_key
from tilewright.tuning.strategies import STRATEGIES

TILES = Space({"TILE": [16, 32, 64], "UNROLL": [1, 2, 4]}, where=lambda TILE, UNROLL: TILE >= 16 * UNROLL)


def test_a_space_holds_what_its_constraint_accepts():
    assert [tuple(c.values()) for c in TILES] == [(16, 1), (32, 1), (32, 2), (64, 1), (64, 2), (64, 4)]
    assert {"TILE": 16, "UNROLL": 4} not in TILES
    assert {"TILE": 16} not in TILES


def test_neighbours_differ_in_one_parameter_and_obey_the_constraint():
    start = {"TILE": 64, "UNROLL": 1}
    assert [tuple(c.values()) for c in TILES.neighbours(start, 1)] == [(32, 1), (64, 2)]
    assert len(list(TILES.neighbours(start))) == 4


def test_a_vast_space_is_sampled_without_being_listed():
    space = Space({name: range(100) for name in "abcdefgh"}, where=lambda a, b: a < b)
    config = space.sample(random.Random(0))
    assert config["a"] < config["b"]


def test_mistakes_in_a_space_are_named():
    with pytest.raises(tw.InputError, match="TILE has no values"):
        Space({"TILE": []})
    with pytest.raises(tw.InputError, match="takes TYPO"):
        Space({"TILE": [1]}, where=lambda TYPO: True)


def replay(strategy, space, priors, cost, seed=0):
    trials = {}
    for config in STRATEGIES[strategy](Union((space,)), priors, trials, random.Random(seed)):
        if config is not None:
            trials.setdefault(config_key(config), Trial(config, "ok", score=cost(**config)))
    return list(trials.values())


def test_local_search_climbs_from_its_prior_and_stops_early():
    space = Space({name: range(12) for name in "abc"})
    trials = replay(
        "local", space, [dict.fromkeys("abc", 2)], lambda a, b, c: 1 + abs(a - 7) + b + abs(c - 5)
    )
    assert min(trials, key=lambda trial: trial.score).config == {"a": 7, "b": 0, "c": 5}
    assert len(trials) < 120


def test_random_search_follows_its_seed_and_ends_having_tried_everything():
    orders = [[t.config for t in replay("random", TILES, [], lambda **_: 1.0, seed)] for seed in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]
    assert sorted(map(config_key, orders[2])) == sorted(map(config_key, TILES))
