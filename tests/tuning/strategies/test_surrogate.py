import math
import random

import numpy as np
import pytest
import threadpoolctl

from tilewright.tuning.records import Trial, ranked
from tilewright.tuning.space import Listed, Space, Union, config_key
from tilewright.tuning.strategies import STRATEGIES, gaussian
from tilewright.tuning.strategies.context import ESTIMATE, SearchContext, SimilarProblem
from tilewright.tuning.strategies.encoding import encode
from tilewright.tuning.strategies.gaussian import GaussianProcess, Scales, fitted

SIZES = [1, 2, 4, 8, 16, 32]
CUBE = Space(dict.fromkeys("abcd", SIZES))


def bowl(config):
    return 1 + sum(math.log2(value / 4) ** 2 for value in config.values()) / 4


def trial_of(config, seconds):
    return Trial(config, "ok" if seconds else "crash", seconds, score=seconds)


def searched(spaces, clock, count, seed=0, batch=1, strategy="model", known=(), priors=(), **more):
    """The new trials in order. A batch is measured only once it is whole."""
    trials = {config_key(config): trial_of(config, clock(config)) for config in known}
    context = SearchContext(Union(tuple(spaces)), priors, trials, random.Random(seed), count is None, **more)
    waiting = {}
    for config in STRATEGIES[strategy](context):
        if config is not None:
            assert config in context.space
            assert config_key(config) not in trials | waiting
            waiting[config_key(config)] = trial_of(config, clock(config))
        if config is None or len(waiting) == batch:
            trials |= waiting
            waiting = {}
        if len(trials) - len(known) == count:
            break
    return list((trials | waiting).values())[len(known) :]


def best(trials):
    return ranked(trials)[0].time


@pytest.mark.parametrize("batch", [1, 16])
def test_it_finds_the_one_best_of_1296(batch):
    assert [best(searched([CUBE], bowl, 56, seed, batch)) for seed in range(3)] == [1, 1, 1]


def test_a_seed_fixes_the_search():
    assert searched([CUBE], bowl, 20, 1) == searched([CUBE], bowl, 20, 1) != searched([CUBE], bowl, 20, 2)


def test_it_keeps_away_from_failures():
    trials, drawn = (
        searched([CUBE], lambda config: bowl(config) if config["a"] <= 4 else None, 60, strategy=strategy)
        for strategy in ("model", "random")
    )
    assert best(trials) == 1
    assert len(ranked(trials[20:])) > 1.4 * len(ranked(drawn[20:]))


def test_a_batch_is_not_a_cluster():
    line = Space({"x": range(1, 201)})
    batch = searched([line], lambda config: 1.0, 16, batch=16, known=[{"x": x} for x in range(1, 9)])
    assert np.diff(sorted(trial.config["x"] for trial in batch)).max() < 70
    assert min(trial.config["x"] for trial in batch) < 30


def test_a_vast_space_is_searched_without_a_walk():
    class Vast(Space):
        def __iter__(self):
            raise AssertionError("walked")

    vast = Vast({f"p{i}": range(1, 11) for i in range(12)})
    assert best(searched([vast], bowl, 80)) < 1.5 < best(searched([vast], bowl, 500, strategy="random"))


ODD = [
    Space({"split": [(1, 8), (2, 4), (8,), None], "order": [(0, 1, 2), (2, 0, 1), (1, 0, 2)]}),
    Space({"form": ["hot", 16, 32, None, -0.5], "flag": [False, True]}),
    Listed([{"only": 1}, {"only": 2, "more": "x"}]),
]


@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize("clock", [lambda c: len(str(c)), lambda c: 1.0, lambda c: None])
@pytest.mark.parametrize("sampled", [False, True])
def test_it_ends_with_every_configuration_tried_once(batch, clock, sampled, monkeypatch):
    if sampled:
        monkeypatch.setattr("tilewright.tuning.strategies.candidates._MAX_LISTED", 0)
        monkeypatch.setattr("tilewright.tuning.strategies.candidates._DRAWS", 1)
    assert len(searched(ODD, clock, 1000, batch=batch)) == 24


@pytest.mark.parametrize(
    ("space", "count"), [(Space({"x": [1]}), 1), (Space({"x": [1]}, lambda x: x > 1), 0)]
)
def test_the_smallest_spaces(space, count):
    assert len(searched([space], bowl, 10)) == count


def test_priors_go_first_and_known_trials_are_not_repeated():
    configs = list(CUBE)
    trials = searched([CUBE], bowl, 12, known=configs[:600:2], priors=configs[3:0:-1])
    assert [trial.config for trial in trials[:2]] == [configs[3], configs[1]]


def test_it_stops_when_nothing_gains_unless_trials_were_asked_for():
    assert 40 < len(searched([CUBE], bowl, None)) < 100
    assert len(searched([CUBE], bowl, 110)) == 110


def test_blas_has_one_thread_while_the_model_works_and_no_longer(monkeypatch):
    def threads():
        return {each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"}

    seen, real = set(), gaussian._matern
    monkeypatch.setattr(gaussian, "_matern", lambda distances: seen.update(threads()) or real(distances))
    with threadpoolctl.threadpool_limits(2):
        between = []
        searched([CUBE], lambda config: between.append(threads()) or 1.0, 10)
    assert (seen, between[-1]) == ({1}, {2})


def rugged(config):
    return random.Random(config_key(config)).uniform(1, 5)


def test_an_estimate_leads_where_the_parameters_tell_nothing():
    trials = searched([CUBE], rugged, 12, coordinates=lambda config: config | {ESTIMATE: 7 * rugged(config)})
    assert best(trials) < 1.01 * min(map(rugged, CUBE))


def relative(clock, configs):
    return lambda: [SimilarProblem(1.0, [trial_of(config, clock(config)) for config in configs])]


@pytest.mark.parametrize("strategy", ["model", "local"])
@pytest.mark.parametrize("space", [CUBE, Listed(list(CUBE))])
def test_a_similar_problems_leader_follows_the_first_prior_at_the_nearest_values(strategy, space):
    theirs = [{"a": 1, "b": 1, "c": 1, "d": 32}, {"a": 4, "b": 5, "c": 4, "d": 4}]
    priors = list(CUBE)[:5]
    trials = searched([space], bowl, 7, strategy=strategy, priors=priors, similar=relative(bowl, theirs))
    assert [t.config for t in trials] == [priors[0], dict.fromkeys("abcd", 4), theirs[0], *priors[1:]]


def test_a_similar_problems_trials_point_to_a_best_that_it_never_tried():
    theirs = [config for config in random.Random(0).sample(list(CUBE), 120) if bowl(config) > 1.5]
    warm, cold = (
        [best(searched([CUBE], bowl, 11, seed, similar=kin)) for seed in range(5)]
        for kin in (relative(bowl, theirs), tuple)
    )
    assert np.mean(warm) < 1.3 < np.mean(cold)


def test_a_misleading_relative_is_overruled():
    theirs = random.Random(0).sample(list(CUBE), 100)
    assert best(searched([CUBE], bowl, 50, similar=relative(lambda c: 1 / bowl(c), theirs))) == 1


def test_the_process_agrees_with_the_textbook_however_its_points_arrive():
    points, values = encode(list(CUBE)[::7]), np.random.default_rng(0).random(12)
    given = list(range(0, 180, 15))
    process = GaussianProcess(points, Scales(), given[:5], 7)
    for place in given[5:]:
        process.observe(place)
    x = Scales().stretch(points).astype(float)
    distances = np.linalg.norm(x[:, None] - x[given], axis=2)
    covariances = (1 + distances) * np.exp(-distances)
    inverse = np.linalg.inv(covariances[given] + Scales().variance * np.eye(12))
    centred = values - (level := inverse.sum(0) @ values / inverse.sum())
    variances = centred @ inverse @ centred / 12 * (1 - (covariances @ inverse * covariances).sum(1))
    expected = level + covariances @ inverse @ centred, np.sqrt(variances)
    np.testing.assert_allclose(process.predict(values), expected, atol=1e-3)


def test_the_fit_finds_which_parameter_matters():
    configs = random.Random(0).sample(list(CUBE), 60)
    points = encode(configs)
    scales = fitted(Scales(), points, np.array([math.sin(math.log2(c["b"])) for c in configs]))
    weights = dict(zip(points.facets, scales.weights(points), strict=True))
    assert weights["b", "size"] > 10 * max(weights[name, "size"] for name in "acd")
