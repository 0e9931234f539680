import numpy as np
import pytest
import scipy.sparse as sp
from fuzz.sparse import check
from helpers.support import H100, assert_product, need_device, need_module, vector

import tilewright as tw
from tilewright.runtime.registry import open_device
from tilewright.sparse import program
from tilewright.sparse.choosing import heuristic_design
from tilewright.sparse.graph.syntax import parse
from tilewright.sparse.intake import as_matrix
from tilewright.sparse.packing.plan import Planner
from tilewright.sparse.scattering import constants_of
from tilewright.sparse.summary import bytes_moved
from tilewright.sparse.task import SpmvTask

TRIANGLE = "thread(rows=1) indices(diagonals) values(symmetric)"
BLOCKS = "thread(rows=1) values(symmetric)"


def symmetric(rows=1000, offsets=(0, 1, 30, 333), dtype=np.float64, holes=0.0):
    rng = np.random.default_rng(rows)
    diagonals = [vector(rows - each, dtype, each) * (rng.random(rows - each) >= holes) for each in offsets]
    upper = sp.diags_array(diagonals, offsets=offsets, shape=(rows, rows), format="csr")
    return sp.csr_array(upper + upper.T)


def mesh(nodes, side, reach, dtype=np.float64, holes=0.0):
    """Each node has blocks with a few others, up to `reach` nodes away."""
    rng = np.random.default_rng(nodes)
    rows = np.arange(nodes).repeat(4)
    columns = np.minimum(rows + rng.integers(0, reach + 1, len(rows)), nodes - 1)
    links = sp.csr_array((np.ones(len(rows)), (rows, columns)), shape=(nodes, nodes)) + sp.eye_array(nodes)
    upper = sp.csr_array(sp.kron(links, np.ones((side, side))))
    upper.data = vector(upper.nnz, dtype) * (rng.random(upper.nnz) >= holes)
    return sp.csr_array(upper + upper.T)


def launches(matrix, text, device):
    return program.launches(Planner(as_matrix(matrix), 2).plan(parse(text, None), device.info))


@pytest.mark.parametrize("kind", ["cpu", "opencl", "cuda"])
@pytest.mark.parametrize(("dtype", "ways"), [(np.float64, 4), (np.float32, 1)])
def test_products_at_the_edges_and_with_holes(kind, dtype, ways):
    device = open_device(need_device(kind))
    execution = "cpu(threads=2, prefetch=2048)" if kind == "cpu" else "gpu(block=64)"
    for rows, offsets, holes in [
        (4, (0, 1, 2, 3), 0),
        (1024, (0, 16, 512, 1023), 0),
        (1003, (1, 7, 1000), 0.3),
        (9001, (0, 1, 95, 2999), 0.1),
    ]:
        matrix = symmetric(rows, offsets, dtype, holes)
        check(matrix, 1, launches(matrix, f"{execution} {TRIANGLE} interleave({ways})", device), device)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("side", [3, 2, 4, 5, 6])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_blocks_whose_sums_reach_other_threads(side, dtype):
    device = open_device("cpu")
    for nodes, reach, count, holes in [
        (1, 0, 1, 0),
        (3, 2, 50, 0.9),
        (900, 0, 2, 0),
        (900, 32, 2, 0),
        (900, 899, 7, 0.3),
    ]:
        matrix = mesh(nodes, side, reach, dtype, holes)
        text = f"cpu(stealing, prefetch=2048) blocks({side}, {side}) block(count={count}) {BLOCKS}"
        check(matrix, 1, launches(matrix, text, device), device)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("side", "dtype", "block", "unroll"),
    [(3, np.float64, 64, 4), (2, np.float32, 32, 1), (4, np.float32, 128, 3), (6, np.float64, 64, 8)],
)
@pytest.mark.parametrize("kind", ["opencl", "cuda"])
def test_blocks_that_a_gpu_reads_from_both_sides(kind, side, dtype, block, unroll):
    device = open_device(need_device(kind))
    text = f"gpu(block={block}, unroll={unroll}) blocks({side}, {side}) {BLOCKS}"
    for nodes, reach, holes in (1, 0, 0), (3, 2, 0.9), (900, 0, 0), (901, 32, 0), (900, 899, 0.3):
        matrix = mesh(nodes, side, reach, dtype, holes)
        check(matrix, 1, launches(matrix, text, device), device)


@pytest.mark.parametrize("text", [f"{TRIANGLE} interleave(2)", f"blocks(2, 2) {BLOCKS}"])
def test_the_cuda_kernels_compile_without_a_gpu(text):
    nvrtc = need_module("tilewright.runtime.nvrtc", "nvrtc")
    plan = Planner(as_matrix(symmetric()), 2).plan(parse(f"gpu {text}", None), H100)
    [kernel] = program.kernels(plan)
    assert kernel.entry.encode() in nvrtc.cubin(kernel, "sm_90")


def test_symmetry_is_judged_as_a_dense_comparison_would():
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(400):
        # 0 stands for no entry, and 1 for a stored zero.
        codes = np.triu(rng.integers(0, 4, (4, 4)))
        codes = codes + np.triu(codes, 1).T
        codes[tuple(rng.integers(0, 4, 2))] = rng.integers(0, 4)
        matrix = sp.csr_array(codes.astype(float))
        matrix.data -= 1
        verdicts.append(Planner(as_matrix(matrix), 2).can_store("symmetric"))
        assert verdicts[-1] == np.array_equal(codes, codes.T)
    assert 100 < sum(verdicts) < 300


def test_matrices_that_no_triangle_holds():
    nearly = symmetric()
    nearly.data[-2] = np.nextafter(nearly.data[-2], np.inf)
    for matrix in nearly, symmetric()[:-1], symmetric(dtype=np.complex128):
        with pytest.raises(tw.InputError, match="exactly symmetric entries"):
            tw.sparse.tune(matrix, "cpu", design=TRIANGLE)
    with pytest.raises(tw.InputError, match="more than 64 diagonals"):
        tw.sparse.tune(symmetric(offsets=range(65)), "cpu", design=TRIANGLE)
    with pytest.raises(tw.InputError, match="not a multiple of 3"):
        tw.sparse.tune(symmetric(), "cpu", design=f"blocks(3, 3) block(count=2) {BLOCKS}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"cpu blocks(2, 2) {BLOCKS}", r"on the CPU blocks with block\(count=\)"),
        (f"gpu blocks(2, 2) block(count=2) {BLOCKS}", "only on the CPU"),
    ],
)
def test_only_the_cpu_divides_blocks_among_threads(text, message):
    with pytest.raises(tw.InputError, match=message):
        parse(text, None)


@pytest.mark.parametrize("text", [f"sort {TRIANGLE}", BLOCKS, f"blocks(2, 1) block(count=2) {BLOCKS}"])
def test_it_takes_the_whole_matrix(text):
    with pytest.raises(tw.InputError, match="takes the whole matrix"):
        tw.sparse.tune(symmetric(), "cpu", design=text)


@pytest.mark.parametrize(
    "make", [lambda: symmetric(120_000), lambda: mesh(40_000, 3, 100)], ids=["grid", "mesh"]
)
def test_the_heuristic_takes_it_until_the_values_change(make, tmp_path):
    matrix, x, block = make(), vector(120_000), vector((120_000, 3))
    op = tw.sparse.tune(matrix, "cpu", budget=0)
    assert op.design.value_forms == {"symmetric"}
    op.save(tmp_path / "op.twk")
    for each in op, op.T, tw.load(tmp_path / "op.twk"):
        assert_product(each @ x, matrix, x)
    assert_product(op @ block, matrix, block)
    matrix.data = vector(matrix.nnz)
    op.update_values(matrix.data)
    assert_product(op @ x, matrix, x)
    assert_product(op.T @ x, matrix.T, x)


@pytest.mark.parametrize("kind", ["opencl", "cuda"])
@pytest.mark.parametrize(
    ("even", "text"),
    [
        (symmetric(5000, holes=0.1), f"{TRIANGLE} interleave(2)"),
        (symmetric(5000, dtype=np.float32), TRIANGLE),
        (mesh(1000, 3, 40, holes=0.1), f"blocks(3, 3) {BLOCKS}"),
    ],
    ids=["grid", "floats", "mesh"],
)
def test_a_gpu_keeps_the_design_whatever_the_new_values(kind, even, text, tmp_path):
    op = tw.sparse.tune(even, need_device(kind), design=f"gpu(block=64) {text}")
    design, transpose, x = op.design, op.T, vector(even.shape[1], even.dtype)
    uneven, nearly, halved_bytes = even.copy(), even.copy(), op._summary().nbytes
    uneven.data = vector(even.nnz, even.dtype, 5)
    nearly.data[even.indptr[2048]] += 1
    for matrix, is_full in (uneven, 1), (nearly, 1), (2 * even, 0), (uneven, 1):
        op.update_values(matrix.data)
        op.save(tmp_path / "op.twk")
        np.testing.assert_array_equal(op.tocsr().data, matrix.data)
        for each in op, tw.load(tmp_path / "op.twk"):
            assert each.design == design
            assert_product(each @ x, matrix, x)
            [program] = each._own_programs().values()
            each._device.read(program.launches[0].args[1], flag := np.empty(1, np.int32))
            assert flag[0] == is_full
            assert (each._summary().nbytes > halved_bytes) == is_full
        assert_product(transpose @ x, matrix.T, x)


def test_the_heuristic_halves_a_large_mesh_on_a_gpu():
    matrix = mesh(70_000, 3, 20)
    design, packed = heuristic_design(SpmvTask(as_matrix(matrix), H100))
    assert design.value_forms == {"symmetric"}
    assert bytes_moved(as_matrix(matrix), design, constants_of(packed)) < 0.8 * matrix.data.nbytes


def test_a_search_is_not_reused_for_values_that_allow_a_smaller_form():
    even = symmetric(120_000)
    uneven = even.copy()
    uneven.data = vector(even.nnz)
    assert tw.sparse.tune(uneven, "cpu", trials=1).design.value_forms == {"plain"}
    trials = tw.sparse.tune(even, "cpu", trials=2).tuning.trials
    assert "symmetric" in {trial.config["values"] for trial in trials}
