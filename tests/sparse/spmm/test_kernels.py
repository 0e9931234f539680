"""The kernels for blocks, in random configurations."""

import numpy as np
import pytest
import scipy.sparse as sp
from fuzz.spmm import awkward_pattern, case, run
from helpers.support import H100, absent, need_device, need_module, oclgrind, sanitize, uneven, vector

import tilewright as tw
from tilewright.runtime.registry import open_device
from tilewright.sparse.intake import as_matrix
from tilewright.sparse.spmm import program
from tilewright.sparse.spmm.plan import CpuPlanner, GpuPlanner
from tilewright.sparse.task import SpmvTask
from tilewright.sparse.vectors import suits_slices


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("first", range(0, 36, 6))
def test_random_configurations_are_exact_on_awkward_patterns(device, first):
    for seed in range(first, first + 6):
        run(seed, open_device(device))


@pytest.mark.slow
def test_clang_and_the_portable_vectors(monkeypatch):
    monkeypatch.setenv("CC", "clang -mno-avx")
    try:
        target = open_device("cpu")
    except tw.DeviceMissingError as error:
        absent("clang", str(error))
    for seed in range(100, 112):
        run(seed, target)


@pytest.mark.parametrize(
    "planner",
    [
        CpuPlanner(True, 7, 0),
        CpuPlanner(False, 2, 64),
        GpuPlanner(True, 32, 4, 16, 8, True),
        GpuPlanner(False, 2, 1, 1024, 8, True),
        GpuPlanner(False, 64, 32, 8, 16, False),
    ],
)
def test_a_plan_takes_each_entry_once_and_starts_each_row_once(planner):
    for seed in range(60):
        pattern = awkward_pattern(np.random.default_rng(seed))
        plan = planner.plan(pattern)
        listed = np.concatenate([np.arange(first, first + count) for first, count, *_ in plan.units])
        np.testing.assert_array_equal(listed, np.arange(len(plan.segments)))
        firsts, lengths, rows, continues = plan.segments.T
        rows = np.where(
            rows < 0,
            np.append(plan.split_rows[:, 2].repeat(plan.split_rows[:, 1]), 0)[np.maximum(~rows, 0)],
            rows,
        )
        entries = np.concatenate(
            [np.arange(first, first + count) for first, count in zip(firsts, lengths, strict=True)]
        )
        np.testing.assert_array_equal(np.sort(entries), np.arange(pattern.nnz))
        np.testing.assert_array_equal(
            np.searchsorted(pattern.indptr, entries, "right") - 1, rows.repeat(lengths)
        )
        found, earliest = np.unique(rows, return_index=True)
        assert (len(found), continues[earliest].any()) == (pattern.rows, False)


@pytest.mark.parametrize(
    ("block", "k", "on_a_gpu"),
    [((3, 3), 64, True), ((2, 1), 64, False), ((1, 1), 64, False), ((1, 1), 8, True)],
)
def test_packed_designs_are_the_first_choice_only_on_a_gpu(block, k, on_a_gpu):
    matrix = as_matrix(
        sp.csr_array(sp.kron(sp.random_array((400, 400), density=0.02, rng=0), np.ones(block)))
    )
    choices = [suits_slices(SpmvTask(matrix, device), k) for device in (H100, open_device("cpu").info)]
    assert choices == [on_a_gpu, False]


@pytest.mark.slow
def test_they_compile_for_cuda():
    nvrtc = need_module("tilewright.runtime.nvrtc", "nvrtc")
    for seed in range(12):
        kernel = case(seed, H100)[1].kernels()[0]
        assert kernel.entry.encode() in nvrtc.cubin(kernel, "sm_90")


@pytest.mark.slow
def test_oclgrind_finds_no_race_and_no_access_out_of_bounds():
    code = "from fuzz.spmm import *; [run(seed, open_device('opencl')) for seed in (1, 5, 6, 9, 24)]"
    assert oclgrind(code) == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(tool):
    need_device("cuda")
    sanitize(tool, "fuzz.spmm", "cuda")


@pytest.mark.parametrize("operation", ["product", "sddmm"])
def test_a_kernel_that_is_compiled_wrongly_is_caught(operation, monkeypatch):
    def spoilt(*arguments):
        kernel = read_kernel(*arguments)
        return type(kernel)(
            **vars(kernel)
            | {"source": kernel.source.replace("+= factor", "= factor").replace("+= value", "= value")}
        )

    read_kernel = program.read_kernel
    monkeypatch.setattr(program, "read_kernel", spoilt)
    op = tw.sparse.tune(matrix := uneven(), "cpu", budget=0)
    u, v = (vector((size, 64)) for size in matrix.shape)
    with pytest.raises(tw.TuningError):
        op @ v if operation == "product" else op.sddmm(u, v)
