import itertools
import random

import numpy as np
import pytest

import tilewright as tw
from tilewright.tuning.records import Trial
from tilewright.tuning.space import Space, Union, config_key, config_of
from tilewright.tuning.strategies import STRATEGIES
from tilewright.tuning.strategies.context import SearchContext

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
    for config in STRATEGIES[strategy](SearchContext(Union((space,)), priors, trials, random.Random(seed))):
        if config is not None:
            trials.setdefault(config_key(config), Trial(config, "ok", cost(**config)))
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


@pytest.mark.parametrize(
    "where",
    [
        lambda a, b, c: a * b == 12 and c % a == 0,
        lambda a, c, **rest: c > a or sum(rest.values()) in {3, 7},
        lambda a, c: isinstance(c, int) and np.prod([a, c]) < 9,
        lambda a, flag: flag is True and a > 2,
        ["b != 0", "a % b == 0 and max(a, c) < 5"],
    ],
)
def test_walking_a_space_skips_nothing_that_its_constraints_accept(where):
    parameters = {"a": range(1, 7), "b": range(7), "c": range(1, 7), "flag": [False, True]}
    space = Space(parameters, where)
    every = [dict(zip(parameters, values, strict=True)) for values in itertools.product(*parameters.values())]
    assert list(space) == [config for config in every if config in space] != []


def test_tight_constraints_on_a_huge_space_are_met_and_hopeless_ones_end():
    parameters = {name: range(1, 1001) for name in "abcd"}
    space, rng = Space(parameters, "a * b == 720 and c % a == 0 and d == c + 1"), random.Random(0)
    drawn = [config for _ in range(20) if (config := space.sample(rng))]
    assert all(config in space for config in drawn)
    assert len(set(map(config_key, drawn))) >= 15
    assert next(iter(space)) == {"a": 1, "b": 720, "c": 1, "d": 2}
    assert Space(parameters, "a + b + c + d < 0").sample(rng) is None


def test_values_are_as_the_store_returns_them():
    space = Space({"tile": np.arange(2), "shape": [[1, 2], (1, 2)]})
    assert [config_of(config_key(config)) for config in space] == list(space)
    assert list(space) == [{"tile": 0, "shape": (1, 2)}, {"tile": 1, "shape": (1, 2)}]
    for values in ("ab", 4, [object()], range(10**12)):
        with pytest.raises(tw.InputError, match="tile"):
            Space({"tile": values})


@pytest.mark.parametrize("where", ["a*b*c*d*e*f <= 1024", "a+b+c+d+e+f >= 590"])
def test_a_bound_that_leaves_a_corner_of_a_huge_space_is_met(where):
    space, rng = Space(dict.fromkeys("abcdef", range(1, 101)), where), random.Random(0)
    drawn = [space.sample(rng) for _ in range(20)]
    assert all(config in space for config in drawn)
    assert len(set(map(config_key, drawn))) >= 15
