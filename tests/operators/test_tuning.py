"""The tune driver, through a family of a few lines."""

import copy
import pickle
from dataclasses import dataclass

import pytest
import scipy.sparse as sp
from helpers.toy import Toy

import tilewright as tw
from tilewright.operators.tuning import tune_operator
from tilewright.report.summary import KernelSummary
from tilewright.runtime.registry import open_device
from tilewright.tuning.settings import Settings
from tilewright.tuning.store import open_store
from tilewright.tuning.verify import WrongResult


@dataclass
class Doubler:
    config: dict
    tuning: object = None

    def _summary(self):
        return KernelSummary(note=f"waits {self.config['delay']} us")


def tune(task, budget=60):
    settings = Settings(budget, strategy="exhaustive")
    return tune_operator(task, open_device("cpu").info, settings, Doubler)


def test_the_operator_is_made_of_the_fastest_correct_configuration():
    op = tune(Toy(delays=[3000, 20], faults=["none", "wrong"]))
    assert op.config == op.tuning.best.config == {"fault": "none", "delay": 20}
    assert op.tuning.new_trials == 4
    with open_store() as store:
        assert store.summary(op.tuning.key)["note"] == "waits 20 us"


def test_with_no_budget_the_heuristic_decides():
    op = tune(Toy(delays=[3000, 20]), budget=0)
    assert op.config == {"fault": "none", "delay": 3000}
    assert (op.tuning.best, op.tuning.trials) == (None, ())
    assert op.tuning.seconds > 0


def test_a_wrong_heuristic_choice_is_refused_by_name():
    with pytest.raises(WrongResult, match=r"fault=overrun, delay=20 is wrong on cpu.*out of bounds"):
        tune(Toy(faults=["overrun", "none"]), budget=0)


def test_a_task_with_no_heuristic_gets_one_trial_whatever_the_budget(monkeypatch):
    monkeypatch.setattr(Toy, "heuristic", lambda task: None)
    assert [trial.status for trial in tune(Toy(delays=[30, 20]), budget=0).tuning.trials] == ["ok"]


def test_a_stored_winner_is_verified_again():
    tune(Toy())
    broken = Toy()
    broken.kernels = lambda config: Toy().kernels({"fault": "wrong"})
    with pytest.raises(WrongResult, match="element 6"):
        tune(broken)


def test_a_result_pickles_and_is_copied_deeply():
    result = tw.sparse.tune(sp.eye(50, format="csr"), "cpu", budget=60, trials=1).tuning
    for other in pickle.loads(pickle.dumps(result)), copy.deepcopy(result):
        assert other == result
        assert other.best.config is not result.best.config
        assert other.features is not result.features
