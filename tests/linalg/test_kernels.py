"""The solvers' kernels where CI cannot run them, and under tools that find races."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from helpers.support import H100, need_device, need_module, oclgrind, sanitize
from helpers.systems import definite

import tilewright as tw
from tilewright.linalg import launches
from tilewright.linalg.launches import Vectors
from tilewright.linalg.methods import LOAD, METHODS, STORE, Pass
from tilewright.runtime.sources import PRELUDES, read_kernel
from tilewright.sparse import scattering


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "preconditioner"), [("float64", 0), ("complex64", 1), ("float32", 2)])
def test_every_kernel_compiles_for_cuda(dtype, preconditioner):
    need_module("cuda.bindings.nvrtc", "nvrtc")
    from tilewright.runtime import nvrtc

    vectors = Vectors(1000, np.dtype(dtype), H100)
    phases = (
        LOAD,
        STORE,
        *(
            phase
            for m in METHODS.values()
            for phase in (m.restart, m.begin, m.iteration, m.iteration_apart, m.finish)
        ),
    )
    passes = {each for phase in phases for each in phase if isinstance(each, Pass)}
    listed = [vectors.of_pass(each, 4, preconditioner, 2, (0, 0), (0,) * 13) for each in passes]
    listed += [
        vectors.elementwise(name, (), CONTINUES=1, SIZE=3)
        for name in ("copy", "gather", "scatter", "smooth", "solve_blocks")
    ]
    macros = {"REAL": "float", "REAL_BYTES": 4, "COMPLEX": preconditioner % 2, "BLOCK": 256}
    kernels = [
        *(each.kernel for each in listed),
        read_kernel(scattering._KERNELS / "scatter.cu", "", "", macros | {"TWINS": 0}),
        read_kernel(scattering._KERNELS / "scatter.cu", "", "", macros | {"TWINS": 1, "COMPLEX": 0}),
        read_kernel(PRELUDES / "repeat.cu", "", "", {}),
    ]
    with ThreadPoolExecutor(2) as pool:
        assert {binary[:4] for binary in pool.map(nvrtc.cubin, kernels, ["sm_90a"] * len(kernels))} == {
            b"\x7fELF"
        }


@pytest.mark.parametrize(
    ("right", "wrong", "use"),
    [
        (
            "add_real(sums, 0, square(r));\n}\n\n// Whether the true",
            "\n add_real(sums, 0, square(r) / 4);}//",
            "solve",
        ),
        ("sum = plus(sum, times(get(a.inverse", "sum = minus(sum, times(get(a.inverse", "precondition"),
    ],
    ids=["residual", "preconditioner"],
)
def test_a_kernel_that_is_compiled_wrongly_is_caught(monkeypatch, right, wrong, use):
    def spoilt(*arguments):
        kernel = read_kernel(*arguments)
        return replace(kernel, source=kernel.source.replace(right, wrong))

    monkeypatch.setattr(launches, "read_kernel", spoilt)
    matrix, b = definite(), np.ones(576)
    with pytest.raises(tw.Error, match="compiler may be at fault"):
        tw.linalg.gmres(matrix, b) if use == "solve" else tw.linalg.jacobi(matrix, "cpu") @ b


@pytest.mark.slow
def test_oclgrind_finds_no_race_and_no_access_out_of_bounds():
    assert oclgrind("from helpers.systems import solve_some; solve_some('opencl')") == ("", "0\n" * 4)


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(tool):
    need_device("cuda")
    sanitize(tool, "helpers.systems", "cuda")
