import itertools
import random

import numpy as np
import pytest
from helpers.support import H100, uneven

import tilewright as tw
from tilewright.gemm.space.catalogue import Selection
from tilewright.gemm.task import GemmTask
from tilewright.ragged.engines import engine_for
from tilewright.ragged.operands import gathered
from tilewright.ragged.space.classes import classified
from tilewright.ragged.task import RaggedTask
from tilewright.runtime.registry import open_device
from tilewright.sparse.intake import as_matrix
from tilewright.sparse.task import SpmvTask
from tilewright.tuning.records import Trial
from tilewright.tuning.space import config_key
from tilewright.tuning.store import ProblemRecord, open_store
from tilewright.tuning.strategies import model
from tilewright.tuning.strategies.context import SearchContext
from tilewright.tuning.strategies.warm_start import find_similar


def test_similar_problems_are_the_nearest_of_the_same_kernels_and_device_where_something_worked():
    def problem(name, rows, scatter=0.1, device="gpu", source="kernels"):
        return ProblemRecord(name, device, source, name, {"rows": rows, "scatter": scatter})

    new = problem("new", 1000)
    stored = [
        new,
        problem("scattered", 1000, 0.9),
        problem("far", 10**6),
        problem("near", 1500),
        problem("smaller", 300),
        problem("failed", 1001),
        problem("elsewhere", 1000, device="cpu"),
        problem("older", 1000, source="others"),
        ProblemRecord("unlike", "gpu", "kernels", "unlike", {"m": 1}),
    ]
    with open_store() as store:
        for each in stored:
            store.add_trial(
                each, Trial({"of": each.title}, "crash" if each.title == "failed" else "ok", 1.0, score=1.0)
            )
        found = [each.trials[0].config["of"] for each in find_similar(store, new)]
    assert found == ["near", "smaller", "scattered"]


def gemm(device, size, a="fp16:row"):
    [catalogue] = Selection(None, (a, None, None)).catalogues(16 * size, 512, 512, device)
    return GemmTask(catalogue.problem, catalogue.distinct, device)


def sparse(device, size):
    return SpmvTask(as_matrix(uneven(seed=size), None), device)


def ragged(device, size):
    shapes = [(size, 200), (3, 5)] * 4
    a, x, y = (
        tw.ragged.RaggedArray([np.ones(shape[part], np.float32) for shape in shapes], "cpu")
        for part in (slice(2), 1, 0)
    )
    js = [[i] for i in range(len(shapes))]
    problem = gathered({"A": a, "X": x, "Y": y, "Y_in": y}, js, js, (1.0, 0.0, 0.0)).problem
    classes = classified(problem)
    engine, _ = engine_for(problem, [each.geometry for each in classes], device, None, None)
    return RaggedTask(problem, classes, engine, 0)


def stored_search(task, store, count):
    """With times that are made up, so that nothing is compiled."""
    problem, trials = ProblemRecord(str(id(task)), "device", "source", task.title, task.features()), {}
    parts = task.space(), task.priors()[:2], trials, random.Random(0), False, task.coordinates
    context = SearchContext(*parts, lambda: find_similar(store, problem))
    for config in itertools.islice(filter(None, model(context)), count):
        seconds = random.Random(config_key(config)).uniform(1, 2)
        trials[config_key(config)] = trial = Trial(config, "ok", seconds, score=seconds)
        store.add_trial(problem, trial)
    return [trial.config for trial in trials.values()]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("family", [gemm, sparse, ragged])
def test_every_family_carries_a_neighbours_trials_into_its_own_space(family, on_gpu):
    device = H100 if on_gpu else open_device("cpu").info
    first, second, again = family(device, 32), family(device, 40), family(device, 40)
    with open_store() as store:
        cold = stored_search(again, store, 8)
        store.empty()
        stored_search(first, store, 12)
        warm = stored_search(second, store, 14)
    assert len(warm) == 14
    assert all(config in second.space() for config in warm)
    assert warm[0] == cold[0]
    assert warm[1:3] != cold[1:3]


def test_a_product_of_the_same_operands_is_nearer_than_one_of_the_same_sizes():
    tasks = {"new": gemm(H100, 32), "layout": gemm(H100, 32, "fp16:column"), "size": gemm(H100, 64)}
    problems = {
        name: ProblemRecord(name, "gpu", "source", name, task.features()) for name, task in tasks.items()
    }
    with open_store() as store:
        for name, problem in problems.items():
            store.add_trial(problem, Trial({"of": name}, "ok", 1.0, score=1.0))
        assert find_similar(store, problems["new"])[0].trials[0].config == {"of": "size"}
