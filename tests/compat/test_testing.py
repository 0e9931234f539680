"""`tvm.testing`'s marks give the same outcomes under pytest and without it."""

import re

import pytest
from helpers.support import tilewright

TESTS = """
import tvm.testing
from tvm import relay

@tvm.testing.requires_llvm
@tvm.testing.uses_gpu
def test_met(): pass

@tvm.testing.requires_cuda(support_required="compile-only")
def test_compiles(): pass

@tvm.testing.requires_vulkan
@tvm.testing.requires_llvm()
def test_unmet(): assert False

@tvm.testing.requires_package("no_such_package")
class TestAbsent:
    def test_method(self): assert False

class TestPresent:
    def test_method(self): pass

    @tvm.testing.requires_rocm
    def test_unmet(self): assert False

@tvm.testing.parametrize_targets("llvm", "c", "metal")
@tvm.testing.exclude_targets("c")
def test_targets(target, dev): assert (target, dev) == ("llvm", tvm.cpu())

@tvm.testing.exclude_targets("cuda", "opencl")
def test_every_target(target, dev): assert dev == tvm.cpu()

def test_fails(): relay.var("x")

if __name__ == "__main__":
    tvm.testing.main()
"""
OUTCOMES = {
    "passed": "test_met test_compiles TestPresent::test_method test_targets[llvm] test_every_target[llvm]",
    "failed": "test_fails",
    "skipped": "test_unmet TestAbsent::test_method TestPresent::test_unmet test_targets[c] "
    "test_targets[metal] test_every_target[cuda] test_every_target[opencl]",
}
PYTEST_ONLY = """
pytest_plugins = ["tvm.testing.plugin"]
size = tvm.testing.parameter(1, 2)

@tvm.testing.fixture(cache_return_value=True)
def doubled(size): return 2 * size

def test_sizes(size, doubled): assert doubled == size + size
"""


def outcomes(text):
    found = re.findall(r"(?m)^(?:\S+\.py::)?([Tt]est\S+) (passed|failed|skipped|PASSED|FAILED|SKIPPED)", text)
    return {name: outcome.lower() for name, outcome in found}


@pytest.mark.parametrize("way", ["no pytest", "-m pytest", pytest.param("main", marks=pytest.mark.slow)])
def test_marks_skip_and_parametrize(way, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    expected = {name: outcome for outcome, names in OUTCOMES.items() for name in names.split()}
    if way == "no pytest":
        text = f"import sys; sys.modules['pytest'] = None{TESTS}"
    else:
        text = f"import tvm.testing{PYTEST_ONLY}{TESTS}"
        expected |= {"test_sizes[1]": "passed", "test_sizes[2]": "passed"}
    (tmp_path / "test_ops.py").write_text(text)
    command = ["-m", "pytest"] if way == "-m pytest" else ["test_ops.py"]
    done = tilewright("run-tvm", *command, "-v", status=1, traceback=way == "no pytest")
    assert outcomes(done.stdout) == expected
