"""What solvers need: new values, the transpose, blocks of vectors, complex numbers, the same bits."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from copy import copy

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.support import assert_product, need_device, need_module, uneven, vector, with_lengths
from scipy.sparse.linalg import lsqr

import tilewright as tw
from tilewright.runtime.device import LoadedProgram
from tilewright.sparse.packing.plan import ONE_VECTOR
from tilewright.sparse.scattering import constants_of


def quick(matrix, device="cpu", **options):
    return tw.sparse.tune(matrix, device, budget=0, **options)


def revalued(matrix, values):
    changed = matrix.copy()
    changed.data = np.resize(values, matrix.data.shape).astype(matrix.dtype)
    return changed


def test_new_values_reach_the_vector_block_and_transposed_products(device, tmp_path):
    matrix = with_lengths([3, 0, 40, 7] * 20, 90)
    op, x, block, z = quick(matrix, device), vector(90), vector((90, 4)), vector(80)
    design, _, _ = op.design, op @ block, op.T @ z
    new = revalued(matrix, vector(matrix.nnz, seed=7))
    data = new.data.copy()
    op.update_values(data)
    data[:] = 0
    assert op.design == design
    op.save(tmp_path / "op.twk")
    for given in (x, block):
        assert_product(op @ given, new, given)
    assert_product(op.T @ z, new.T, z)
    assert_product(tw.load(tmp_path / "op.twk") @ x, new, x)
    op.T.update_values(matrix.T)
    assert_product(op @ x, matrix, x)


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
def test_new_values_are_in_the_order_of_a_sorted_matrix_that_was_tuned(form):
    matrix = sp.csr_array([[0, 1.0, 2], [3, 0, 0], [4, 5, 0]]).asformat(form)
    op, x, new = quick(matrix), vector(3), revalued(matrix, [1, 20, 300, 4000, 50_000])
    op.update_values(new.data.astype(int).tolist())
    assert_product(op @ x, new, x)


UNSORTED = {
    "unsorted csr": sp.csr_array(([1.0, 2, 3], [2, 0, 1], [0, 2, 3, 3]), shape=(3, 3)),
    "unsorted csc": sp.csc_array(([1.0, 2, 3], [2, 0, 1], [0, 2, 3, 3]), shape=(3, 3)),
    "coo by columns": sp.coo_array(([1.0, 2, 3], ([1, 0, 2], [0, 0, 1])), shape=(3, 3)),
    "csr with duplicates": sp.csr_array(([1.0, 2, 3], [0, 0, 1], [0, 2, 3, 3]), shape=(3, 3)),
    "csc with duplicates": sp.csc_array(([1.0, 2, 3], [0, 0, 1], [0, 2, 3, 3]), shape=(3, 3)),
}


@pytest.mark.parametrize("name", UNSORTED)
def test_an_array_is_refused_where_scipy_could_have_reordered_the_tuned_matrix(name):
    op, x = quick(matrix := UNSORTED[name].copy()), vector(3)
    # This sorts the old matrix in place, and then drops it.
    matrix = matrix.power(2)
    with pytest.raises(tw.InputError, match="pass the sparse matrix itself"):
        op.update_values(matrix.data)
    op.update_values(matrix)
    assert_product(op @ x, matrix, x)


def test_a_loaded_operator_takes_an_array_in_the_order_that_it_was_tuned_in(tmp_path):
    matrix, x = sp.csr_array([[1.0, 2], [3, 4]]), vector(2)
    for form in "csr", "csc":
        quick(matrix.asformat(form)).save(tmp_path / f"{form}.twk")
        (loaded := tw.load(tmp_path / f"{form}.twk")).update_values(2 * matrix.asformat(form).data)
        assert_product(loaded @ x, 2 * matrix, x)
    quick(matrix).T.save(tmp_path / "transposed.twk")
    with pytest.raises(tw.InputError, match="pass the sparse matrix itself"):
        tw.load(tmp_path / "transposed.twk").update_values(matrix.data)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_values_that_require_grad_are_refused_while_gradients_are_on():
    torch = need_module("torch")
    matrix, x = sp.csr_array([[1.0, 2], [0, 3]]), vector(2)
    op, values = quick(matrix), torch.tensor(2 * matrix.data, requires_grad=True)
    tensor = torch.sparse_coo_tensor(np.array(matrix.nonzero()), values)
    calls = [
        lambda: quick(tensor),
        lambda: op.update_values(values),
        lambda: op.update_values(tensor),
        lambda: tw.ragged.RaggedArray([values], "cpu"),
    ]
    for call in calls:
        with pytest.raises(tw.InputError, match=r"requires grad.*detach\(\)"):
            call()
    assert_product(op @ x, matrix, x)
    with torch.no_grad():
        made = [call() for call in calls]
    for each in op, made[0]:
        assert_product(each @ x, 2 * matrix, x)


def test_an_update_that_fails_half_way_leaves_the_pair_as_it_was(monkeypatch):
    matrix, x = with_lengths([2, 3], 4), vector(4)
    op = quick(matrix)
    faults, verify = iter([KeyboardInterrupt]), op.T._verify

    def failing(*arguments):
        for fault in faults:
            raise fault
        verify(*arguments)

    monkeypatch.setattr(op.T, "_verify", failing)
    with pytest.raises(KeyboardInterrupt):
        op.update_values(7 * matrix.data)
    assert_product(op @ x, matrix, x)
    assert_product(op.T @ x[:2], matrix.T, x[:2])


def test_threads_that_update_an_operator_and_its_transpose_leave_them_alike():
    matrix = with_lengths([2, 3], 4)
    op = quick(matrix)
    with ThreadPoolExecutor(2) as pool:
        for _ in range(10):
            list(pool.map(lambda each, new: each.update_values(new), (op, op.T), (3 * matrix, 5 * matrix.T)))
            np.testing.assert_array_equal(op @ np.eye(4), (op.T @ np.eye(2)).T)


def test_a_stored_search_with_no_trial_that_fits_is_carried_on():
    general = with_lengths([40] * 30, 900)
    assert "single" in tw.sparse.tune(revalued(general, [1.0]), "cpu", trials=1).tuning.best.design
    tuning = tw.sparse.tune(general, "cpu", trials=1).tuning
    assert (tuning.new_trials, tuning.best.config["values"]) == (1, "plain")


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (np.ones(2), r"shape \(2,\)"),
        (np.ones((3, 1)), r"shape \(3, 1\)"),
        (np.ones(3) * 1j, "imaginary parts"),
        (np.ones(3) * 1e300, "too large for float32"),
        (["1", "2", "3"], "plain numbers"),
        (sp.eye_array(3, k=1), "in other places"),
    ],
)
def test_bad_new_values_change_nothing(data, reason):
    op, x = quick(sp.eye_array(3, format="csr", dtype=np.float32)), vector(3, np.float32)
    with pytest.raises(tw.InputError, match=reason):
        op.update_values(data)
    np.testing.assert_array_equal(op @ x, x)


def test_a_design_that_depends_on_the_values_gives_way_to_the_best_that_fits():
    pattern = revalued(with_lengths([40] * 3000, 900), [2.0])
    general, x = revalued(pattern, vector(pattern.nnz)), vector(900)
    # A stored search that holds both kinds of trial, whichever of them is faster here.
    tw.sparse.tune(general, "cpu", budget=100, trials=2)
    op = tw.sparse.tune(pattern, "cpu", budget=100, trials=5)
    trials = sorted(
        (trial for trial in op.tuning.trials if trial.status == "ok"), key=lambda trial: trial.score
    )
    plain = [trial.design for trial in trials if trial.config["values"] == "plain"]
    assert 0 < len(plain) < len(trials)
    best_that_fits = plain[0] if "single" in str(op.design) else op.design.line

    again = tw.sparse.tune(general, "cpu", budget=100, trials=5)
    assert (again.tuning.new_trials, again.design.line) == (0, best_that_fits)
    op.update_values(general.data)
    assert op.design.line == best_that_fits
    further = tw.sparse.tune(general, "cpu", budget=100, trials=4, strategy="random")
    assert {trial.config["values"] for trial in further.tuning.trials} == {"plain"}
    for each in (op, again, further):
        assert_product(each @ x, general, x)


@pytest.mark.parametrize("form", ["single", "dictionary"])
def test_with_no_other_trial_such_a_design_stores_plain_values(form):
    pattern, x = revalued(with_lengths([30] * 20, 50), [2.0]), vector(50)
    op = tw.sparse.tune(pattern, "cpu", design=f"thread(rows=1) values({form})")
    for values, fits in (([-7.0], True), (vector(600), False)):
        op.update_values(np.resize(values, 600))
        assert (form in str(op.design)) == fits
        assert_product(op @ x, revalued(pattern, values), x)


def test_a_matrix_is_stored_as_floats_until_its_values_change():
    matrix, x = with_lengths([40] * 300, 300), vector(300)
    matrix.data = vector(matrix.nnz, np.float32).astype(np.float64)
    op = quick(matrix, "cpu")
    assert op.design.value_forms == {"float32"}
    plain = tw.sparse.tune(matrix, "cpu", design=op.design.with_values("plain"))
    assert np.array_equal(op @ x, plain @ x)
    op.update_values(2 * matrix.data)
    assert op.design == plain.design
    assert np.array_equal(op @ x, 2 * (plain @ x))


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    "text",
    [
        "bands(20) { thread(rows=1) values(float32) } { warp(rows=2) interleave(4) values(float32) }",
        "block(count=3) by_column(slots=512) interleave(2) values(float32)",
        "blocks(2, 2) warp(nonzeros=64) pad(longest) values(float32)",
    ],
)
@pytest.mark.parametrize("kind", ["opencl", "cuda"])
def test_a_gpu_reads_floats_until_new_values_come_and_keeps_its_program(kind, text, tmp_path):
    matrix, x = with_lengths([9, 40] * 150, 300), vector(300)
    matrix.data = vector(matrix.nnz, np.float32).astype(np.float64)
    op = tw.sparse.tune(matrix, need_device(kind), design=f"gpu(block=64) {text}", max_padding=100)
    [program], design = op._own_programs().values(), op.design
    plain = tw.sparse.tune(matrix, kind, design=design.with_values("plain"), max_padding=100)
    assert np.array_equal(op @ x, plain @ x)
    assert op._summary().nbytes == plain._summary().nbytes - 4 * matrix.nnz

    # With its floats doubled, so is the product.
    packed = op._packed(ONE_VECTOR, op._matrix)
    for floats in (each for each in constants_of(packed) if each.dtype == np.float32):
        with np.errstate(all="ignore"):
            floats[1:] *= 2
    spoilt = copy(op)
    spoilt._programs = dict.fromkeys(op._programs, op._device.prepare(packed))
    assert np.array_equal(spoilt @ x, 2 * (plain @ x))

    for seed in 1, 2:
        matrix.data = vector(matrix.nnz, seed=seed)
        op.update_values(matrix.data)
        op.save(tmp_path / "op.twk")
        assert (list(op._own_programs().values()), op.design) == ([program], design)
        for each in op, tw.load(tmp_path / "op.twk"):
            assert_product(each @ x, matrix, x)
            assert each._summary().nbytes == plain._summary().nbytes


@pytest.mark.parametrize("form", ["plain", "float32", "single"])
def test_every_part_of_a_retired_program_yields_nans(form, monkeypatch):
    """It is what a captured graph would still run."""
    matrix = revalued(with_lengths([9, 40] * 50, 200), [1.0])
    text = f"split(width=9) {{ thread(rows=1) values({form}) }} {{ thread(rows=1) values({form}) }}"
    op, reloaded = tw.sparse.tune(matrix, "cpu", design=text), []
    monkeypatch.setattr(LoadedProgram, "reload", lambda self, launches: reloaded.append(launches))
    op._retire()
    op._programs = dict.fromkeys(op._programs, op._device.prepare(*reloaded))
    op._forget_calls()
    assert np.isnan(op @ vector(200)).all()


@pytest.mark.parametrize("form", ["plain", "float32"])
def test_a_captured_graph_sees_new_values(form):
    need_device("cuda")
    torch, matrix = need_module("torch"), uneven().astype(np.float32).astype(np.float64)
    op = tw.sparse.tune(matrix, "cuda", design=quick(matrix, "cuda").design.with_values(form))
    x = torch.tensor(vector(matrix.shape[1]), device="cuda")
    y, graph = op @ x, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        op(x, out=y)
    op.update_values(torch.tensor(matrix.data / 3, device="cuda"))
    graph.replay()
    assert_product(y.cpu().numpy(), matrix / 3, x.cpu().numpy())


def test_a_graph_captured_before_the_design_gave_way_yields_nans():
    need_device("cuda")
    torch, matrix = need_module("torch"), revalued(with_lengths([9] * 200, 200), [1.0])
    op, x = quick(matrix, "cuda"), torch.ones(200, dtype=torch.float64, device="cuda")
    y, graph = op @ x, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        op(x, out=y)
    op.update_values(vector(1800))
    graph.replay()
    assert y.isnan().all()
    assert_product((op @ x).cpu().numpy(), revalued(matrix, vector(1800)), np.ones(200))


def test_products_that_feed_each_other_on_one_stream():
    """Each launch may start before the last has ended, and must still read what that one wrote."""
    need_device("cuda")
    torch, count = need_module("torch"), 200_003
    shift = sp.csr_array((np.ones(count), (np.arange(count) * 7919 + 1) % count, np.arange(count + 1)))
    expected = np.arange(float(count))
    for _ in range(2000):
        expected = expected[shift.indices]
    for text in ("thread(rows=1)", "panels(count=2) block(count=60) by_column(8000)"):
        op, graph = tw.sparse.tune(shift, "cuda", design=text), torch.cuda.CUDAGraph()
        x = torch.arange(count, dtype=torch.float64, device="cuda")
        y = op @ x
        with torch.cuda.graph(graph):
            for _ in range(100):
                op(op(x, out=y), out=x)
        for _ in range(10):
            graph.replay()
        np.testing.assert_array_equal(x.cpu().numpy(), expected)


def test_the_transpose_serves_least_squares_and_keeps_nothing_alive():
    matrix, b = with_lengths([3, 5] * 40, 20), vector(80)
    op = quick(matrix)
    assert (op.T.shape, op.T.T is op, op.T is op.T) == ((20, 80), True, True)
    np.testing.assert_allclose(
        lsqr(op, b, atol=1e-13, btol=1e-13)[0], np.linalg.lstsq(matrix.toarray(), b)[0], atol=1e-9
    )
    gc.disable()
    try:
        transpose, gone = op.T, weakref.ref(op)
        del op
        assert gone() is None
    finally:
        gc.enable()
    assert_product(transpose.T @ b[:20], matrix, b[:20])


@pytest.mark.parametrize("count", [0, 1, 3, 8, 70])
def test_blocks_of_vectors(device, count):
    matrix = with_lengths([3, 0, 40, 900, 1, 17] * 9, 1000, dtype=np.float32)
    op, block, old = quick(matrix, device), vector((1000, count), np.float32), vector((54, count), np.float32)
    assert_product(op @ block, matrix, block)
    out = np.asfortranarray(old.copy())
    assert op(np.asfortranarray(block), out=out, alpha=2, beta=-1) is out
    assert_product(out, matrix, block, 2, -1, old)


def test_a_block_may_not_have_another_shape():
    op, block = quick(sp.eye_array(4)), np.ones((5, 3))
    with pytest.raises(tw.InputError, match=r"which is \(4, 3\)"):
        op @ block
    with pytest.raises(tw.InputError, match="repeats one element"):
        op(block[:4], out=np.lib.stride_tricks.as_strided(np.ones(4), (4, 3), (8, 0)))
    both = np.arange(24.0).reshape(4, 6)
    op(both[:, :3], out=both[:, 3:])
    np.testing.assert_array_equal(both[:, :3], both[:, 3:])


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_pytorch_blocks_at_any_alignment(dtype):
    torch = need_module("torch")
    place = "cuda" if torch.cuda.is_available() else "cpu"
    matrix = revalued(with_lengths([3, 0, 40] * 9, 50, dtype=dtype), vector(99, dtype))
    op, flat = quick(matrix, place), torch.tensor(vector(402, dtype), device=place)
    for start in (0, 1, 2):
        block = flat[start : start + 400].view(50, 8).conj()
        assert_product((op @ block).cpu().numpy(), matrix, block.resolve_conj().cpu().numpy())


def test_pyopencl_blocks():
    need_device("opencl")
    cl, arrays = need_module("pyopencl"), need_module("pyopencl.array")
    matrix, block = with_lengths([3, 0, 40] * 9, 50), vector((50, 6))
    op = quick(matrix, "opencl")
    queue = cl.CommandQueue(cl.Context([op._device.native]))
    for scale in (1, -2):
        op.update_values(scale * matrix.data)
        assert_product((op @ arrays.to_device(queue, block)).get(), scale * matrix, block)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_matrices(device, dtype, tmp_path):
    matrix = uneven(dtype)
    matrix = revalued(matrix, vector(matrix.nnz, dtype))
    op = tw.sparse.tune(matrix, device, budget=100, trials=2)
    assert (op.dtype, op.tuning.best.status) == (dtype, "ok")
    x, old = (vector(size, dtype) for size in matrix.shape[::-1])
    assert_product(op(x, out=old.copy(), alpha=2 - 1j, beta=3j), matrix, x, 2 - 1j, 3j, old)
    op.save(tmp_path / "op.twk")
    loaded = tw.load(tmp_path / "op.twk", "cpu")
    assert_product(loaded.T @ old, matrix.T, old)
    assert_product(loaded.rmatvec(memoryview(old)), matrix.conj().T, old)


def test_a_real_matrix_can_be_made_complex():
    op = quick(sp.eye_array(2) * 3, dtype="complex64")
    np.testing.assert_array_equal(op @ np.array([1j, 2], np.complex64), [3j, 6])


@pytest.mark.slow
def test_deterministic_runs_give_the_same_bits(device):
    matrix = uneven(np.float32)
    op, x = (
        tw.sparse.tune(matrix, device, budget=100, trials=2, deterministic=True),
        vector(150_000, np.float32),
    )
    assert len({(op @ x).tobytes() for _ in range(30)}) == 1


def test_more_entries_than_32_bits_count_are_refused_before_any_is_read():
    count = 2**31 + 5
    matrix = sp.csr_array((3, 3))
    matrix.indptr = np.array([0, count, count, count])
    matrix.data, matrix.indices = np.broadcast_to(1.0, count), np.broadcast_to(0, count)
    with pytest.raises(tw.InputError, match="2,147,483,653 entries, and the limit is 2,147,483,647"):
        quick(matrix)
