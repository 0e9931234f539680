"""Random programs under random schedules equal NumPy."""

import pytest
from fuzz.schedules.cases import Case
from helpers.support import absent, need_device, need_module, oclgrind

import tilewright as tw
from tilewright.runtime.registry import open_device


@pytest.mark.slow_after(10)
@pytest.mark.parametrize("seed", range(100))
def test_in_the_interpreter_and_on_the_cpu(seed):
    case = Case(seed, gpu=False)
    case.check("interpreter")
    case.check("cpu")


@pytest.mark.slow_after(10)
@pytest.mark.parametrize("seed", range(100))
def test_gpu_schedules_in_the_interpreter(seed):
    Case(seed, gpu=True).check("interpreter")


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "least"), [(False, 0.75), (True, 0.45)])
def test_most_random_schedules_are_accepted(gpu, least):
    """A refused schedule is drawn again, so a compiler that refused too much would otherwise pass unseen."""
    draws = [Case(seed, gpu).draws for seed in range(100)]
    assert len(draws) / sum(draws) >= least


# 88 has blocks of one thread, with shared stages in nested loops. 127 and 447 have barriers three
# loops deep, which PoCL's optimizer gets wrong.
@pytest.mark.slow_after(3)
@pytest.mark.parametrize("seed", [*range(30), 88, 127, 447])
@pytest.mark.parametrize("target", ["opencl", "cuda"])
def test_on_gpus(target, seed):
    Case(seed, gpu=True).check(need_device(target))


@pytest.mark.slow
def test_cuda_compiles_with_no_gpu(own_cache):
    need_module("cuda.bindings.nvrtc", "nvrtc")
    for seed in range(30):
        tw.build(Case(seed, gpu=True).lowered, target="cuda")
    assert sum(path.read_bytes().startswith(b"\x7fELF") for path in own_cache.glob("binaries/*")) == 30


@pytest.mark.slow
def test_with_clang(monkeypatch):
    monkeypatch.setenv("CC", "clang")
    try:
        open_device("cpu")
    except tw.DeviceMissingError as error:
        absent("clang", str(error))
    for seed in range(150, 175):
        Case(seed, gpu=False).check("cpu")


@pytest.mark.slow
def test_oclgrind_finds_no_race_and_no_access_out_of_bounds():
    code = """
from fuzz.schedules.cases import Case
from tilewright.runtime.registry import open_device
for seed in range(40, 100):
    Case(seed, gpu=True).check("opencl")
print(open_device("opencl").info.model)
"""
    assert oclgrind(code) == ("", "Oclgrind Simulator\n")
