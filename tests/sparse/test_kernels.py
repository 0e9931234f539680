"""Every kernel, on every device, against SciPy."""

import platform

import numpy as np
import pytest
import scipy.sparse as sp
from fuzz import sparse as sparse_fuzz
from helpers.support import (
    H100,
    absent,
    need_device,
    need_module,
    oclgrind,
    sanitize,
    uneven,
    vector,
    with_lengths,
)

import tilewright as tw
from tilewright.runtime.registry import open_device
from tilewright.sparse import program
from tilewright.sparse.graph.operators import Cpu, Gpu
from tilewright.sparse.graph.syntax import parse
from tilewright.sparse.intake import as_matrix
from tilewright.sparse.packing.plan import Planner

SEEDS = {"cpu": 80, "opencl": 24, "cuda": 240}
BATCHES = 8


def launches(matrix, text, info):
    design = parse(text, Cpu() if info.kind == "cpu" else Gpu(64))
    return program.launches(Planner(as_matrix(matrix), 2).plan(design, info))


def check(matrix, text, device):
    target = open_device(device)
    sparse_fuzz.check(matrix, 1, launches(matrix, text, target.info), target)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_graphs_are_right_on_random_matrices(device, batch):
    for seed in range(batch, SEEDS[device], BATCHES):
        sparse_fuzz.run(seed, open_device(device, 5 if device == "cpu" else None))


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing_in_random_graphs(tool):
    need_device("cuda")
    sanitize(tool, "fuzz.sparse", "0", "24", "cuda")


@pytest.mark.slow
def test_oclgrind_finds_no_race_and_no_access_out_of_bounds():
    code = """
import sparse.test_kernels as t
matrix = t.with_lengths([3, 0, 40, 300, 1, 17] * 4, 70_001, spread=600)
for text in [
    "bands(32) { sort(window=8) warp(nonzeros=128) interleave(2) } { block(chunk=128) warp(chunk=32) }",
    "panels(count=2) block(count=2) by_column(200) interleave(2)",
    "split(hot=50) { stage block(count=2) thread(chunk=4) } { thread(nonzeros=4) sum(segmented, atomic) }",
    "blocks(5, 2) warp(rows=4)",
]:
    t.check(matrix, text, "opencl")
diagonal = t.sp.eye_array(100, 120, k=20, format="csr")
t.check(diagonal, "thread(rows=1) indices(diagonals) values(single)", "opencl")
print(t.open_device("opencl").info.model)
"""
    assert oclgrind(code) == ("", "Oclgrind Simulator\n")


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("span", [65_534, 65_535, 65_536])
def test_columns_at_the_edge_of_16_bits(device, span):
    matrix = sp.csr_array(([2.0, 3.0, 5.0], [7, 7 + span, 8], [0, 2, 3]), shape=(2, 70_000))
    for text in ("thread(rows=1)", "block(count=1) by_column(64)"):
        check(matrix, text, device)
    check(sp.csr_array(([2.0, 3.0], [0, span - 1], [0, 2]), shape=(1, span)), "thread(rows=1)", device)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("span", [65_279, 65_280])
def test_hot_columns_on_both_sides_of_offsets_at_their_edge(device, span):
    columns = np.array(
        [[3, 70_000 + row % 20, 70_000 + span - row % 20, 199_999] for row in range(64)]
    ).ravel()
    check(sp.csr_array((vector(256), columns, np.arange(0, 257, 4))), "thread(rows=1) indices(hot)", device)


@pytest.mark.parametrize("gap", [255, 256])
def test_gaps_at_the_edge_of_a_byte(device, gap):
    columns = np.r_[np.arange(20), 19 + gap]
    matrix = sp.csr_array((vector(21), columns, [0, 21]), shape=(1, 400))
    check(matrix, "thread(rows=1) indices(deltas)", device)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("sort", ["sort(window=32768)", "sort(window=32769)", "sort"])
def test_rows_that_move_far_when_sorted(device, sort):
    lengths = np.random.default_rng(0).integers(1, 3, 70_000)
    lengths[[32_767, 32_768, 69_999]], lengths[[0, 32_769]] = 3, 0
    indices = np.concatenate([np.arange(length) for length in lengths])
    matrix = sp.csr_array((vector(len(indices)), indices, np.r_[0, lengths.cumsum()]), shape=(70_000, 3))
    check(matrix, f"{sort} thread(rows=1)", device)


def test_a_band_with_giant_rows_and_many_batches(device):
    check(uneven(np.float32), "block(count=2) by_column(2000) interleave(2)", device)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["cc -mno-avx", "clang"])
def test_the_portable_vector_path_and_clang(compiler, monkeypatch):
    if compiler != "clang" and platform.machine() != "x86_64":
        pytest.skip("the portable path is already the native one here")
    monkeypatch.setenv("CC", compiler)
    try:
        target = open_device("cpu")
    except tw.DeviceMissingError as error:
        absent("clang", str(error))
    assert compiler == "clang" or target.info.vector_bytes == 16
    for seed in range(100, 110):
        sparse_fuzz.run(seed, target)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("ways", [1, 2, 4, 8])
def test_every_vector_width_with_and_without_gather_instructions(dtype, ways):
    for execution in ("cpu", "cpu(gather)"):
        check(uneven(dtype), f"{execution} warp(nonzeros=256) interleave({ways})", "cpu")


@pytest.mark.parametrize("capability", [75, 90])
def test_cuda_kernels_compile_without_a_gpu(capability):
    nvrtc = need_module("tilewright.runtime.nvrtc", "nvrtc")
    info = type(H100)(**vars(H100) | {"capability": capability})
    for seed in range(capability, capability + 20):
        for launch in sparse_fuzz.case(seed, info)[-1]:
            assert launch.kernel.entry.encode() in nvrtc.cubin(launch.kernel, f"sm_{capability}")


@pytest.mark.parametrize("dropped", [slice(0, 1), slice(500_000, 502_048)])
def test_verification_notices_entries_missing_from_a_short_or_a_giant_row(dropped, monkeypatch):
    matrix = with_lengths([5, 1_000_000], 1_000_000, dtype=np.float32)
    lossy = matrix.copy()
    lossy.data[dropped] = 0
    plan = Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda _, *rest: plan(Planner(as_matrix(lossy), 1), *rest))
    with pytest.raises(tw.TuningError, match="should be"):
        tw.sparse.tune(matrix, "cpu", budget=0)
