"""What the rules make of common expressions."""

import numpy as np
import pytest
import scipy.special
from helpers.expressions import product, softmax
from helpers.support import H100, need_device, need_module

import tilewright as tw
from tilewright import te
from tilewright.runtime.registry import open_device
from tilewright.te.auto.examples import problem_of
from tilewright.te.auto.task import ExpressionTask


def first_guess(tensors, device=H100):
    task = ExpressionTask(problem_of(tensors, None), device, 0, "f")
    return task.code(task.heuristic())


def test_a_softmax_is_one_kernel_that_reads_each_element_once():
    code = first_guess(softmax(4096, 2048))
    assert len(code.steps) == 1
    assert code.source.count("A[") == 1


def test_a_row_too_long_for_a_block_is_kept_in_a_cluster():
    need_module("cuda.bindings.nvrtc", "nvrtc")
    from tilewright.runtime import nvrtc

    task = ExpressionTask(problem_of(softmax(512, 100_000), None), H100, 0, "f")
    [kernel] = task.kernels(task.heuristic())
    assert "__cluster_dims__" in kernel.source
    assert nvrtc.cubin(kernel, "sm_90")[:4] == b"\x7fELF"


def test_a_cluster_gives_the_right_result():
    f = tw.compile(softmax(200, 100_003), need_device("cuda"), budget=0)
    a = np.random.default_rng(0).standard_normal((200, 100_003), np.float32)
    f(a, b := np.empty_like(a))
    np.testing.assert_allclose(b, scipy.special.softmax(a.astype(float), 1), rtol=1e-5)
    assert ("cluster" in f.source) == (open_device("cuda").info.cluster_blocks > 1)


def test_what_follows_a_product_is_fused_and_a_second_reduction_is_not():
    A, B, C = product(512, 512, 512)
    k = te.reduce_axis((0, 512))
    active = te.compute(C.shape, lambda i, j: te.max(C[i, j], 0))
    assert len(first_guess([A, B, active]).steps) == 1
    assert len(first_guess([A, B, te.compute(512, lambda i: te.sum(active[i, k], axis=k))]).steps) == 2


def test_a_sum_of_everything_is_shared_among_many_blocks():
    A, k = te.placeholder(1 << 26), te.reduce_axis((0, 1 << 26))
    parts, _ = first_guess([A, te.compute((), lambda: te.sum(A[k], axis=k))]).steps
    assert parts.grid[0].value >= H100.units


def test_a_costly_stage_that_is_read_often_is_computed_once():
    A, B, _ = product(2048, 2048, 2048)
    k, soft = te.reduce_axis((0, 2048)), te.compute(A.shape, lambda i, j: te.tanh(te.exp(A[i, j])))
    assert (
        len(first_guess([A, B, te.compute(A.shape, lambda i, j: te.sum(soft[i, k] * B[k, j], axis=k))]).steps)
        == 2
    )


def test_a_chain_of_stencils_is_not_inlined_into_one_vast_expression():
    stage = first = te.placeholder(1 << 22)
    for _ in range(40):
        stage = te.compute(stage.shape[0] - 2, lambda i, u=stage: u[i] + u[i + 1] * u[i + 2])
    code = first_guess([first, stage])
    assert 1 < len(code.steps) < 40
    assert len(code.source) < 1 << 20


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_cpu_transposes_in_registers(dtype):
    A = te.placeholder((531, 677), dtype)
    f = tw.compile([A, te.compute((677, 531), lambda i, j: A[j, i] * 2)], "cpu", budget=0)
    a = np.arange(531 * 677, dtype=dtype).reshape(531, 677)
    f(a, b := np.empty((677, 531), dtype))
    np.testing.assert_array_equal(b, 2 * a.T)
    assert "TW_SHUFFLE" in f.source


def test_a_cpu_keeps_long_rows_in_the_output_and_fetches_the_next_row():
    f = tw.compile(softmax(48, 50_257), "cpu", budget=0)
    a = np.random.default_rng(0).standard_normal((48, 50_257), np.float32)
    f(a, b := np.empty_like(a))
    np.testing.assert_allclose(b, scipy.special.softmax(a.astype(float), 1), rtol=1e-5)
    assert "__builtin_prefetch" in f.source
    assert "power" not in f.source
