import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from helpers.support import FIXTURES

import tilewright as tw
from tilewright.tuning import store
from tilewright.tuning.records import Trial


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_store_of_every_format_opens_whole_and_takes_more(own_cache, version):
    own_cache.mkdir()
    shutil.copy(FIXTURES / f"trials-v{version}.sqlite", store.path())
    features, design = ({"rows": 4, "scatter": 0.5}, "cpu > warp(rows=1)") if version > 1 else ({}, "")
    trials = [
        Trial({"lanes": 4, "short": True}, "ok", 2.5e-6, 0.125, "", 0.5, 2.75e-6, design),
        Trial({"lanes": 8, "short": False}, "crash", None, None, "Segmentation fault", 0.25, None, design),
    ]
    if version > 3:
        trials[0] = replace(trials[0], score=2.5e-6, spread=0.03125, disturbed=True)
    for lanes in (16, 32):
        with store.open_store() as stored:
            [problem] = stored.problems()
            assert problem == store.ProblemRecord(
                "structure", "cpu: Example, 2 threads", "source", "example", features
            )
            assert stored.trials(problem) == trials
            assert stored.searches(problem) == [store.SearchRecord("local", 10.0, None, trials[0].config)]
            assert stored.summary(problem.key) == ({"bytes": 96} if version > 2 else {})
            trials.append(Trial({"lanes": lanes}, "pruned", design="new"))
            stored.add_trial(problem, trials[-1])


def test_a_newer_store_is_refused_and_left_alone(own_cache):
    own_cache.mkdir()
    with closing(sqlite3.connect(store.path())) as connection:
        connection.execute("PRAGMA user_version = 99")
    before = store.path().read_bytes()
    with pytest.raises(tw.StoreError, match="format 99"), store.open_store():
        pass
    assert store.path().read_bytes() == before


def test_a_damaged_store_says_how_to_recover(own_cache):
    own_cache.mkdir()
    store.path().write_bytes(b"not a database" * 100)
    with pytest.raises(tw.StoreError, match="cache repair"), store.open_store():
        pass
    store.clear()
    with store.open_store() as stored:
        assert stored.problems() == []
