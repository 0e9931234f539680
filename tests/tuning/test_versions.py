"""Stored times lapse with the code and the compiler that they were measured with."""

import shutil

import pytest
import scipy.sparse as sp

import tilewright as tw
from tilewright.tuning import versions


@pytest.fixture
def package(tmp_path, monkeypatch):
    copy = shutil.copytree(versions._PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(versions, "_PACKAGE", copy)
    yield copy
    versions.code_digest.cache_clear()


def sparse():
    return tw.sparse.tune(sp.eye_array(50), "cpu", trials=1).tuning


def dense():
    return tw.gemm.tune(8, 8, 8, a="fp32:row", b="fp32:row", c="fp32:row", device="cpu", trials=1).tuning


def ragged():
    A, X, Y = (tw.ragged.RaggedArray([each], "cpu") for each in ([[1.0, 2.0]], [1.0, 2.0], [0.0]))
    return tw.ragged.plan_gemv(1.0, A, [[0]], X, [[0]], 0.0, Y, trials=1).tuning


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("tune", "planner"),
    [(sparse, "sparse/packing/sliced.py"), (dense, "gemm/engines/cpu/plan.py"), (ragged, "ragged/tables.py")],
)
def test_times_lapse_when_the_python_that_plans_a_kernel_changes(package, tune, planner):
    def after_editing(name):
        with (package / name).open("a") as file:
            file.write("# changed\n")
        versions.code_digest.cache_clear()
        return tune().new_trials > 0

    tune()
    assert (after_editing("cli/spmv.py"), after_editing(planner)) == (False, True)


def test_times_lapse_when_the_compiler_changes(monkeypatch):
    assert (sparse().new_trials > 0, sparse().new_trials) == (True, 0)
    monkeypatch.setenv("CC", "cc -funroll-loops")
    assert sparse().new_trials > 0
