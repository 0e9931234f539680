import io
import pickle
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from helpers.contract import KINDS, WEIGHTS, matrix, result_of
from helpers.support import FIXTURES, assert_product, uneven, vector

import tilewright as tw
from tilewright.operators import saving
from tilewright.sparse.graph.migration import from_format_1

# What the fixtures hold.
DENSE = np.array([[1.5, 0, -2], [0, 0, 0], [0, 4, 0], [3, 5, 7]])


def test_a_saved_operator_loads_with_its_design_on_its_device_or_another(device, tmp_path):
    matrix = uneven(np.float32)
    op, x = tw.sparse.tune(matrix, device, budget=0), vector(matrix.shape[1], np.float32)
    op.save(tmp_path / "op.twk")
    loaded = tw.load(tmp_path / "op.twk")
    assert (loaded.design, loaded.device, loaded.dtype) == (op.design, op.device, op.dtype)
    np.testing.assert_array_equal(loaded @ x, op @ x)
    assert_product(tw.load(tmp_path / "op.twk", "cpu", threads=1) @ x, matrix, x)


LONG_ROWS = "sum(thread, warp, shared, pass) }"
DESIGNS = {
    "sparse-v1-vector.twk": "cpu(threads=1) > bands(64) { sort(window=64) > warp(nonzeros=256) > "
    "interleave(4) > sum(thread, warp) } { block(chunk=4096) > warp(chunk=4096) > "
    f"interleave(4) > {LONG_ROWS}",
    "sparse-v1-simt.twk": "gpu > bands(32) { block(nonzeros=1024) > thread(chunk=4) > sum(thread, shared) } "
    f"{{ block(chunk=512) > warp(chunk=64) > {LONG_ROWS}",
    "sparse-v2.twk": "cpu(threads=1) > split(width=1) { thread(rows=1) > values(dictionary) > sum(thread) } "
    "{ sort > warp(rows=2) > sum(thread, warp) }",
}


@pytest.mark.parametrize("name", DESIGNS)
def test_files_of_every_format_open_whole(device, name):
    op = tw.load(FIXTURES / name, device)
    np.testing.assert_array_equal(op @ np.array([1.0, 10, 100]), DENSE @ [1, 10, 100])
    if (device == "cpu") == DESIGNS[name].startswith("cpu"):
        assert op.design.line == DESIGNS[name]


def test_every_kind_of_design_of_format_1_becomes_a_graph():
    powers = [1, 2, 4, 8, 16, 32]
    simt = [
        {"kind": "Simt", "block": block, "unroll": unroll, "streaming": True}
        for block in (32, 1024)
        for unroll in (1, 16)
    ]
    cpu = [{"kind": "Vector", "threads": 3, "stealing": True, "gather": True, "prefetch": 8192}]
    fitted, csr = {"kind": "FittedLanes", "depth": 1}, {"kind": "Csr"}
    kinds = [
        *((simt, {"kind": "Sliced", "width": 32, "stack": stack}, fitted, 1) for stack in (1, 2, 4)),
        *((cpu, {"kind": "Sliced", "width": width, "stack": 1}, fitted, 1) for width in powers[2:]),
        *((simt, csr, {"kind": "EqualRows"}, lanes) for lanes in powers),
        *((cpu, csr, {"kind": "EqualNonzeros", "count": 512}, lanes) for lanes in powers),
        (simt, csr, {"kind": "EqualNonzeros", "count": 1024}, 1),
    ]
    for executions, storage, split, lanes in kinds:
        for execution in executions:
            old = {
                "arrangement": {"kind": "Sorted", "window": 1 << 30}
                if split is fitted
                else {"kind": "Natural"},
                "storage": storage | {"short_columns": False},
                "split": split,
                "reduction": {"lanes": lanes, "longest": 32, "piece": 32},
                "execution": execution,
            }
            line = from_format_1(old).line
            assert "indices(32)" in line
            assert ("sort >" in line) == (split is fitted)


@pytest.mark.slow
def test_no_damage_to_any_byte_gives_a_wrong_operator(tmp_path):
    sound, file = (FIXTURES / "sparse-v1-vector.twk").read_bytes(), tmp_path / "op.twk"
    refused = 0
    for at in range(0, len(sound), 3):
        for damaged in (sound[:at], sound[:at] + bytes([sound[at] ^ 0x41]) + sound[at + 1 :]):
            file.write_bytes(damaged)
            try:
                result = tw.load(file) @ np.array([1.0, 10, 100])
            except tw.FileError:
                refused += 1
            else:
                np.testing.assert_array_equal(result, DENSE @ [1, 10, 100])
    assert refused > len(sound) // 2


def npy(array):
    data = io.BytesIO()
    np.save(data, array)
    return data.getvalue()


@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        ("operator.json", lambda old: old.replace(b'"format": 1', b'"format": 99'), "format 99"),
        ("operator.json", lambda old: old.replace(b'"sparse"', b'"other"'), "unknown family"),
        (
            "operator.json",
            lambda old: old.replace(b'"width": 16', b'"width": "16; abort()"'),
            "must be whole numbers",
        ),
        ("operator.json", lambda old: old.replace(b'"stack": 1', b'"stack": 3'), "cannot have ways"),
        ("operator.json", lambda old: old.replace(b'"cpu"', b'"abacus"'), "damaged"),
        ("indices.npy", lambda old: npy(np.full(6, 3, np.int32)), "out of the range"),
        ("values.npy", lambda old: npy(np.full(6, None)), "damaged"),
        ("indptr.npy", lambda old: npy(np.zeros(5, np.int32)), "damaged"),
    ],
)
def test_an_edited_file_is_refused(member, change, message, tmp_path):
    with (
        zipfile.ZipFile(FIXTURES / "sparse-v1-vector.twk") as old,
        zipfile.ZipFile(tmp_path / "op", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name == member else old.read(name))
    with pytest.raises(tw.FileError, match=message):
        tw.load(tmp_path / "op")


def test_saving_over_a_private_file_keeps_it_private(tmp_path):
    (tmp_path / "op.twk").touch(0o600)
    tw.load(FIXTURES / "sparse-v1-vector.twk").save(tmp_path / "op.twk")
    assert (tmp_path / "op.twk").stat().st_mode & 0o777 == 0o600


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(*arguments, **options):
        raise OSError(28, "No space left on device")

    op, file = tw.load(FIXTURES / "sparse-v1-vector.twk"), tmp_path / "op.twk"
    file.write_text("old")
    monkeypatch.setattr(np, "save", full_disk)
    with pytest.raises(tw.FileError, match="No space left"):
        op.save(file)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_ragged_plans_and_kernels_of_format_1_open_whole(device):
    """The plan skips its first term."""
    expected = matrix() @ WEIGHTS.T
    expected[0] = 0
    plan = tw.load(FIXTURES / "ragged-v1.twk", device)
    plan()
    np.testing.assert_array_equal(plan.Y.to_host(), expected)
    kernel = tw.load_module(FIXTURES / "kernel-v1.twk")
    np.testing.assert_array_equal(result_of("own", kernel, matrix()), KINDS["own"].expected(matrix()))


def test_pickles_of_format_1_open_whole():
    operators = pickle.loads((FIXTURES / "operators-v1.pickle").read_bytes())
    np.testing.assert_array_equal(operators.pop("sequence")[0](), WEIGHTS @ matrix())
    np.testing.assert_array_equal(operators.pop("combination") @ matrix(), 2 * WEIGHTS @ matrix())
    assert len(operators) == 6
    for kind, op in operators.items():
        np.testing.assert_array_equal(result_of(kind, op, matrix(2))[1:], KINDS[kind].expected(matrix(2))[1:])


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("A_items", [[0, 2, 16, 17, 16, 1]]),
        ("A_items", [[-4, 2, 16, 16, 16, 1]]),
        ("Y_items", [[0, 1, 16, 1, 1, 1]] * 16),
        ("X_js", [99] * 16),
        ("current_indices", [[0, 99]] * 16),
        ("counts", [1] * 15),
        ("alpha", "text"),
    ],
)
def test_a_damaged_plan_is_refused(name, contents, tmp_path):
    saved = saving.read(FIXTURES / "ragged-v1.twk")
    saving.write(tmp_path / "bad.twk", replace(saved, arrays={**saved.arrays, name: np.array(contents)}))
    with pytest.raises(tw.FileError, match="damaged"):
        tw.load(tmp_path / "bad.twk")


def test_a_small_file_of_a_huge_plan_is_refused(tmp_path):
    saved, width = saving.read(FIXTURES / "ragged-v1.twk"), 1 << 30
    repeating = {
        "A_items": np.array([[0, 2, 16, width, 0, 0]]),
        "X_items": np.array([[0, 1, width, 1, 0, 0]] * 16),
    }
    saving.write(tmp_path / "huge.twk", replace(saved, arrays={**saved.arrays, **repeating}))
    with pytest.raises(tw.FileError, match="limits=False"):
        tw.load(tmp_path / "huge.twk")
