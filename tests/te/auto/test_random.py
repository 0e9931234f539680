"""Random programs, scheduled automatically, are never refused and equal NumPy."""

import re
import shutil

import pytest
from fuzz.expressions import Program, check
from helpers.support import H100, absent, need_device, need_module, oclgrind, sanitize

from tilewright.te.auto.examples import problem_of
from tilewright.te.auto.task import ExpressionTask


@pytest.mark.slow_after(4)
@pytest.mark.parametrize(
    ("where", "seed"),
    [(where, seed) for where, count in (("cpu", 60), ("opencl", 16), ("cuda", 60)) for seed in range(count)],
)
def test_on_every_device(where, seed):
    assert len(check(need_device(where), seed)) == 3


@pytest.mark.slow
def test_with_clang_and_narrower_vectors(monkeypatch):
    if not shutil.which("clang"):
        absent("clang", "clang is not installed")
    for compiler, seeds in ("clang", range(100, 106)), ("cc -mno-avx512f", range(106, 112)):
        monkeypatch.setenv("CC", compiler)
        assert all(check("cpu", seed, others=1) for seed in seeds)


@pytest.mark.slow
def test_the_programs_reach_every_sketch_and_compile_for_cuda():
    need_module("cuda.bindings.nvrtc", "nvrtc")
    from tilewright.runtime import nvrtc

    words = set()
    for seed in range(40):
        program = Program(seed, 400_000)
        task = ExpressionTask(problem_of(program.tensors, program.sizes), H100, 0, "f")
        words.update(re.findall("[a-z]+", task.describe(task.heuristic())))
        assert nvrtc.cubin(task.kernels(task.heuristic())[0], "sm_90")[:4] == b"\x7fELF"
    assert words >= {"flat", "rows", "tiles", "parts", "staged", "double", "kept"}


@pytest.mark.slow
def test_oclgrind_finds_no_race_and_no_access_out_of_bounds():
    code = """
from fuzz.expressions import check
for seed in range(30):
    print(*check("opencl", seed, work=1500, others=1))
"""
    complaints, designs = oclgrind(code)
    assert complaints == ""
    assert all(word in designs for word in ("rows", "tiles", "staged", "kept"))


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(tool):
    sanitize(tool, "fuzz.expressions", need_device("cuda"), "0", "10")
