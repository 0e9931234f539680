"""Products that also sum cg's curvature or make a smoother's step, however a design delivers its rows."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as scipys
from helpers.support import H100, need_device, need_module, vector
from helpers.systems import definite

import tilewright as tw
from tilewright.linalg import fusing, plan, reference
from tilewright.sparse import program
from tilewright.sparse.choosing import launches_for
from tilewright.sparse.graph.syntax import parse
from tilewright.sparse.intake import as_matrix
from tilewright.sparse.task import SpmvTask

DESIGNS = [
    ("thread(nonzeros=8) interleave(4) sum(thread, segmented, pass)", np.float64),
    (
        "bands(64) { warp(nonzeros=256) } { block(nonzeros=256) warp(chunk=32) sum(warp, shared, pass) }",
        np.complex64,
    ),
    ("blocks(3, 3) warp(nonzeros=512)", np.float32),
    ("thread(nonzeros=8) sum(thread, segmented, atomic)", np.complex128),
]


def with_a_hub(dtype):
    """Its first row and column are full, and so are split among warps."""
    hub = sp.csr_array((np.full(1024, 0.01), (np.zeros(1024, int), np.arange(1024))), shape=(1024, 1024))
    return sp.csr_array(definite(32, dtype) + hub + hub.T).astype(dtype)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(("design", "dtype"), DESIGNS)
@pytest.mark.parametrize("kind", ["opencl", "cuda"])
def test_it_takes_scipys_steps_also_after_new_values(kind, design, dtype, monkeypatch):
    monkeypatch.setattr(plan, "loops_of", lambda *job: ["launches"])
    monkeypatch.setattr(fusing, "is_worthwhile", lambda vectors: True)
    matrix, b = with_a_hub(dtype), vector(1024, dtype)
    op = tw.sparse.tune(matrix, need_device(kind), design=design, deterministic=False, max_padding=100)
    for _ in range(2):
        x, expected = (each.cg(a, b, rtol=0, maxiter=6)[0] for each, a in ((tw.linalg, op), (scipys, matrix)))
        np.testing.assert_allclose(x, expected, atol=100 * np.finfo(dtype).eps * abs(expected).max())
        if op.design.deterministic:
            np.testing.assert_array_equal(tw.linalg.cg(op, b, rtol=0, maxiter=6)[0], x)
        op.update_values(matrix := sp.csr_array(matrix + sp.eye_array(1024, dtype=dtype)))


@pytest.mark.parametrize("kind", ["opencl", "cuda"])
def test_it_takes_scipys_steps_with_a_preconditioner_of_other_kernels(kind, monkeypatch):
    monkeypatch.setattr(fusing, "is_worthwhile", lambda vectors: True)
    matrix, b = with_a_hub(np.float64), vector(1024)
    op = tw.sparse.tune(matrix, need_device(kind), budget=0)
    options = {"rtol": 0, "maxiter": 4, "M": tw.linalg.block_jacobi(op)}
    np.testing.assert_allclose(
        tw.linalg.cg(op, b, **options)[0], scipys.cg(matrix, b, **options)[0], atol=1e-12
    )


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("design", "dtype", "degree"),
    [
        *((design, dtype, degree) for (design, dtype), degree in zip(DESIGNS, (2, 3, 1, 2), strict=True)),
        ("split(width=5) { thread(rows=1) } { warp(rows=1) }", np.float64, 2),
        ("blocks(2, 2) thread(rows=1) values(symmetric)", np.float64, 2),
    ],
)
@pytest.mark.parametrize("kind", ["opencl", "cuda"])
def test_a_cycle_gives_what_the_cpu_gives_with_a_kernel_for_each_step(kind, design, dtype, degree):
    need_module("pyamg")
    matrix, b = with_a_hub(dtype), vector(1024, dtype)
    op = tw.sparse.tune(matrix, need_device(kind), design=design, deterministic=False, max_padding=100)
    ours, unfused = tw.linalg.amg(op, degree), tw.linalg.amg(op, degree, "cpu")
    for _ in range(2):
        expected = unfused @ b
        np.testing.assert_allclose(ours @ b, expected, atol=200 * np.finfo(dtype).eps * abs(expected).max())
        op.update_values(matrix := sp.csr_array(matrix + sp.eye_array(1024, dtype=dtype)))
    assert ("#define SMOOTH 1" in ours.source) == ("atomic" not in design and "split" not in design)


def test_a_smoother_that_is_compiled_wrongly_is_caught(monkeypatch):
    def spoilt(*arguments):
        launches = program.with_smoothing(*arguments)
        source = launches[0].kernel.source.replace("plus_product(before,", "plus_product(no_item(),")
        return [replace(each, kernel=replace(each.kernel, source=source)) for each in launches]

    need_module("pyamg")
    monkeypatch.setattr(reference, "with_smoothing", spoilt)
    with pytest.raises(tw.Error, match="the smoother is wrong"):
        tw.linalg.amg(definite(32), device=need_device("opencl")) @ vector(1024)


@pytest.mark.slow
@pytest.mark.parametrize(("design", "dtype"), DESIGNS[:2])
def test_the_products_compile_for_cuda(design, dtype):
    nvrtc = need_module("tilewright.runtime.nvrtc", "nvrtc")
    plain = launches_for(SpmvTask(as_matrix(with_a_hub(dtype)), H100), parse(f"gpu {design}", None))
    wide = np.result_type(dtype, np.float64)
    for launch in (
        *program.with_dot(plain, H100, np.dtype(np.float64))[0],
        *program.with_smoothing(plain, wide),
    ):
        assert launch.kernel.entry.encode() in nvrtc.cubin(launch.kernel, "sm_90")
