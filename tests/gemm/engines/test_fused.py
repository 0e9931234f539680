"""Epilogues, batches and quantizing, in random tilings of every engine."""

from dataclasses import replace

import pytest
from fuzz.fused import check_case, random_case
from helpers.support import H100, absent, need_device, need_module, sanitize

from tilewright.gemm.engines import Engines
from tilewright.runtime.registry import open_device

COUNTS = [
    ("cpu", "cpu", 24),
    ("opencl", "simt", 12),
    ("cuda", "simt", 8),
    ("cuda", "mma", 24),
    ("cuda", "wgmma", 80),
]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("name", "engine", "seed"),
    [(name, engine, seed) for name, engine, count in COUNTS for seed in range(count)],
)
def test_a_random_case_is_right(name, engine, seed):
    device = open_device(need_device(name))
    if engine == "wgmma" and device.info.capability != 90:
        absent("hopper", "wgmma needs a Hopper GPU")
    check_case(*random_case(engine, seed, device.info, 600 if name == "cuda" else 120), device)


@pytest.mark.slow
@pytest.mark.parametrize("vector_bytes", [16, 32])
@pytest.mark.parametrize("seed", [0, 2, 3, 4, 6, 8])
def test_narrower_vectors_are_right_too(vector_bytes, seed):
    device = open_device("cpu")
    info = replace(device.info, vector_bytes=vector_bytes, vnni=False)
    check_case(*random_case("cpu", seed, info, 120), device, info)


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "count"), [("wgmma", 10), ("mma", 4), ("simt", 2)])
def test_the_cuda_kernels_compile(engine, count):
    need_module("cuda.bindings.nvrtc", "nvrtc")
    from tilewright.runtime import nvrtc

    for seed in range(count):
        problem, case, _ = random_case(engine, seed, H100, 600)
        for launch in Engines(problem, H100).of(case).launches(case):
            assert nvrtc.cubin(launch.kernel, "sm_90a")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["mma", "wgmma"])
def test_no_access_is_out_of_bounds(engine):
    sanitize("memcheck", "fuzz.fused", "cuda", engine, "0", "8", "200")
