"""Loops that run as one persistent kernel, beside those of launches."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as scipys
from helpers.support import H100, need_device, need_module, vector
from helpers.systems import definite, for_method, operator, relative_residual

import tilewright as tw
from tilewright.core.program import Scratch
from tilewright.linalg import persistent, plan, solving
from tilewright.linalg.chosen import Solver
from tilewright.linalg.launches import Vectors
from tilewright.linalg.layout import DIAGONAL, Layout
from tilewright.linalg.methods import BICGSTAB, CG, GMRES
from tilewright.linalg.partition import partition


@pytest.fixture(params=["opencl block", "cuda block", "cuda cluster", "cuda grid"])
def place(request, monkeypatch):
    """A device, and a loop that it must run whether or not that is likely to be fast."""
    kind, loop = request.param.split()
    device = need_device(kind)
    if not persistent.block_counts(loop, operator(sp.eye_array(1), device)._device.info):
        pytest.skip(f"this GPU has no {loop}")
    monkeypatch.setattr(plan, "loops_of", lambda *job: [loop, "launches"])
    return device, loop


def solver(op, method, loop, preconditioner=None):
    return Solver(op, method, preconditioner, 1e3 * float(np.finfo(op.dtype).eps), 0.0, loop)


def is_persistent(op):
    return plan._idle[op][-1]._persistent is not None


def hubs(rows, per_row, seed=0):
    """Unsymmetric, with a few long rows and columns, and a dominant diagonal."""
    rng = np.random.default_rng(seed)
    ends = (rows * rng.random((2, rows * per_row)) ** [[4], [2]]).astype(int)
    links = sp.csr_array((rng.random(rows * per_row), tuple(ends)), shape=(rows, rows))
    return sp.csr_array(sp.diags_array(1.2 * links.sum(axis=1) + 1) - links)


@pytest.mark.parametrize("parts", [1, 8, 132])
@pytest.mark.parametrize("has_shuffles", [False, True])
@pytest.mark.parametrize(
    "matrix", [definite(), hubs(700, 9), sp.csr_array(np.eye(5)[::-1]), sp.csr_array(np.eye(40, k=30))]
)
def test_the_parts_hold_the_matrix(matrix, has_shuffles, parts):
    made = partition(matrix.indptr.astype(np.int32), matrix.indices.astype(np.int32), parts, 64, has_shuffles)
    values, found = np.append(matrix.data, 0)[made.sources], np.zeros(matrix.shape)
    for first, end in zip(made.firsts[:-1], made.firsts[1:], strict=True):
        own = made.order[first[0] : end[0]]
        owners, indices = divmod(made.halos[first[1] : end[1]], 1 << 16)
        halo = made.order[made.firsts[owners, 0] + made.exports[made.firsts[owners, 2] + indices]]
        assert len({*own, *halo}) == len(own) + len(halo)
        for entry, steps, row, lane_bits in made.slices[first[3] : end[3]]:
            entries = first[4] + entry + np.arange(32 * steps)
            rows = row + (entries % 32 >> lane_bits)
            entries, rows = entries[rows < len(own)], rows[rows < len(own)]
            np.add.at(found, (own[rows], np.append(own, halo)[made.columns[entries]]), values[entries])
    np.testing.assert_array_equal(found, matrix.toarray())


def test_the_parts_of_a_shuffled_mesh_are_even_and_compact():
    order = np.random.default_rng(0).permutation(10_000)
    matrix = sp.csr_array(definite(100)[order][:, order])
    rows, halo, *_ = partition(matrix.indptr, matrix.indices, 16, 512, True).counts
    assert rows.max() < 1.05 * rows.mean()
    assert halo.max() < rows.mean() / 2


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("dtype", "has_diagonal"),
    [("float64", False), ("complex128", True), ("float32", True), ("complex64", False)],
)
@pytest.mark.parametrize("method", ["cg", "bicgstab", "gmres"])
def test_it_takes_the_same_steps_as_launches(place, method, dtype, has_diagonal):
    device, loop = place
    matrix = for_method(method, 6 if (method, loop) == ("gmres", "block") else 14, dtype)
    op, b = operator(matrix, device), vector(matrix.shape[0], dtype)
    preconditioner = tw.linalg.jacobi(op) if has_diagonal else None
    by_launches, by_kernel = (solver(op, method, each, preconditioner) for each in ("launches", loop))
    expected, found = (each(b, maxiter=11 if method == "gmres" else 5).x for each in (by_launches, by_kernel))
    assert is_persistent(op)
    np.testing.assert_allclose(found, expected, atol=by_kernel.rtol * abs(expected).max())
    whole, heard = by_kernel(b), []
    assert relative_residual(matrix, whole.x, b) < 1.05 * by_kernel.rtol
    np.testing.assert_array_equal(by_kernel(b, callback=heard.append).x, whole.x)
    assert len(heard) == whole.iterations


@pytest.mark.parametrize("size", ["one row", "hubs", "spills"])
def test_uneven_matrices_and_those_that_outgrow_shared_memory(place, size):
    device, loop = place
    rows, per_row = {"block": (400, 400), "cluster": (2000, 200), "grid": (3000, 2500)}[loop]
    matrix = hubs(*{"one row": (1, 1), "hubs": (rows, 5), "spills": (rows, per_row)}[size])
    op, b = operator(matrix, device), vector(matrix.shape[0])
    expected, found = (solver(op, "bicgstab", each)(b, maxiter=3).x for each in ("launches", loop))
    assert is_persistent(op)
    np.testing.assert_allclose(found, expected, atol=1e-9 * abs(expected).max())


def test_vectors_that_do_not_fit_are_left_to_launches(place):
    device, loop = place
    rows = {"block": 8000, "cluster": 64_000, "grid": 1_400_000}[loop]
    op = operator(sp.diags_array(np.arange(rows) % 3 + 1.0), device)
    assert solver(op, "cg", loop)(np.ones(rows)).iterations == 3
    assert not is_persistent(op)


@pytest.mark.parametrize("values", ["plain", "dictionary"])
def test_it_follows_new_values(place, values):
    device, loop = place
    matrix, b = for_method("bicgstab", 4), vector(16)
    op = tw.sparse.tune(sp.csc_array(matrix), device, design=f"thread(rows=1) values({values})")
    ops = op, op.T
    for seed in range(4):
        matrix.data *= np.random.default_rng(seed).uniform(0.9, 1.1, matrix.nnz)
        op.update_values(sp.csc_array(matrix).data)
        for each, own in zip(ops, (matrix, matrix.T), strict=True):
            # A restart would mend the work of a kernel with old values, given more iterations.
            result = solver(each, "bicgstab", loop)(b, maxiter=20)
            assert relative_residual(own, result.x, b) < 1e-12
            assert is_persistent(each)


@pytest.mark.parametrize("restart", [1, 7, 70])
def test_gmres_with_cycles_of_any_length(place, restart):
    device, loop = place
    matrix = for_method("gmres", 5 if loop == "block" else 30, np.float32 if loop == "block" else np.float64)
    op, b = operator(matrix, device), vector(matrix.shape[0], matrix.dtype)
    x, _ = tw.linalg.gmres(op, b, rtol=1e-5, restart=restart, maxiter=3)
    assert is_persistent(op)
    np.testing.assert_allclose(
        x, scipys.gmres(matrix, b, rtol=1e-5, restart=restart, maxiter=3)[0], atol=1e-4
    )


def test_failures_end_it(place):
    device, loop = place
    indefinite = operator(sp.diags_array(np.linspace(-1, 2, 200)), device)
    assert (
        "indefinite"
        in solver(indefinite, "cg", loop)._by("cg", np.ones(200), None, solving.Limits(0, 0, 99)).reason
    )
    op = operator(matrix := definite(14), device)
    result = solver(op, "cg", loop)(vector(196), rtol=0)
    assert "stopped falling" in result.reason
    assert relative_residual(matrix, result.x, vector(196)) < 1e-13


def test_solves_end_while_other_kernels_fill_the_gpu():
    need_device("cuda")
    torch = need_module("torch", "torch")
    op, b = operator(definite(300), "cuda"), vector(90_000)
    expected, square = tw.linalg.cg(op, b, rtol=1e-10)[0], torch.rand(4096, 4096, device="cuda")
    assert is_persistent(op)

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(4):
                square @ square
        return tw.linalg.cg(op, b, rtol=1e-10)[0]

    with ThreadPoolExecutor(4) as threads:
        for x in threads.map(work, range(12)):
            np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize(
    ("method", "restart", "rows", "expected"),
    [
        (CG, 0, 100, "block"),
        (BICGSTAB, 0, 3000, "cluster"),
        (CG, 0, 200_000, "grid"),
        (CG, 0, 2_000_000, "launches"),
        (GMRES, 30, 30_000, "grid"),
        (GMRES, 30, 200_000, "launches"),
    ],
)
def test_the_likeliest_loop_grows_with_the_matrix(method, restart, rows, expected):
    vectors = Vectors(rows, np.dtype(np.float64), H100)
    assert persistent.Job(method, vectors, restart, 7 * rows).loops()[0] == expected


def test_a_solver_times_other_loops_and_saves_its_choice(tmp_path, monkeypatch):
    monkeypatch.setattr(tw.linalg.choosing._Choice, "_candidates", lambda self: [("cg", "none")])
    op, b = operator(definite(14), need_device("opencl")), vector(196)
    trials = tw.linalg.solver(op, budget=100).tuning.trials
    assert [(trial.status, trial.config.get("loop")) for trial in trials] == [
        ("ok", None),
        ("ok", "launches"),
    ]
    (chosen := solver(op, "cg", "launches")).save(tmp_path / "solver.twk")
    loaded = tw.load(tmp_path / "solver.twk")
    assert loaded.description == "cg with no preconditioner, as a launch for each pass"
    np.testing.assert_array_equal(loaded(b).x, chosen(b).x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "method", "dtype"),
    [("block", CG, "complex64"), ("cluster", BICGSTAB, "complex128"), ("grid", GMRES, "float32")],
)
def test_each_compiles_for_cuda(loop, method, dtype):
    nvrtc = need_module("tilewright.runtime.nvrtc", "nvrtc")
    matrix, layout = (
        definite(),
        Layout(method, Vectors(576, np.dtype(dtype), H100), DIAGONAL, 9 * (method is GMRES), Scratch),
    )
    parts = partition(matrix.indptr, matrix.indices, persistent.block_counts(loop, H100)[-1], 512, True)
    kernel = persistent._Launching(loop, layout, parts).launch(Scratch(0)).kernel
    assert b"iterate" in nvrtc.cubin(kernel, "sm_90")
