import copy
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from fuzz.gemm import assert_gemm, matrices
from helpers.support import FIXTURES, need_device, need_module

import tilewright as tw

SIZES = 37, 50, 29
MIXED = {"a": "fp16:row", "b": "fp16:column", "c": "fp32:column"}


def operator(device, **options):
    mm = tw.gemm.tune(*SIZES, device=device, **{"budget": 0, **MIXED, **options})
    return mm, *matrices(mm._problem)


def altered(folder, changes):
    with zipfile.ZipFile(FIXTURES / "gemm-v1.twk") as old, zipfile.ZipFile(folder / "new.twk", "w") as new:
        new.writestr("operator.json", json.dumps(json.loads(old.read("operator.json")) | changes))
    return folder / "new.twk"


def test_a_search_returns_a_right_product_and_is_not_repeated(device):
    mm, a, b = operator(device, budget=100, trials=3)
    c = mm(a, b)
    assert_gemm(c, a, b)
    assert (c.dtype, c.flags.f_contiguous, mm.shape) == (np.float32, True, SIZES)
    assert [trial.status for trial in mm.tuning.trials] == ["ok"] * 3
    assert mm.description == mm.tuning.best.design
    again, _, _ = operator(device, budget=100, trials=3)
    assert (again.tuning.new_trials, again.description) == (0, mm.description)


def test_a_finished_search_of_a_narrower_space_does_not_stand_for_a_wider_one():
    narrow, _, _ = operator("cpu", budget=100, trials=2, kernels="padding_b_only")
    one, _, _ = operator("cpu", budget=100, kernels=narrow.description)
    assert (one.tuning.new_trials, one.description) == (0, narrow.description)
    basic, _, _ = operator("cpu", budget=100, trials=2, kind="basic_matmul")
    assert basic.tuning.new_trials == 2
    assert "_00_basic_matmul_" in basic.description


def test_arrays_in_any_other_layout_give_the_same_product(device):
    mm, a, b = operator(device)
    expected = mm(a, b)
    wide = np.zeros((SIZES[0], 2 * SIZES[1]), np.float32)
    for out in (np.empty(SIZES[:2], np.float32), wide[:, ::2], np.empty(SIZES[:2], np.float32, "F")):
        assert mm(np.asfortranarray(a), np.ascontiguousarray(b), out=out) is out
        assert np.array_equal(out, expected)
    assert not wide[:, 1::2].any()
    assert np.array_equal(mm(a[::-1], b), expected[::-1])


def test_bfloat16_comes_and_goes_as_ml_dtypes_arrays():
    mm, a, b = operator("cpu", a="BF16:RowMajor", b="bfloat16:col", c=None)
    c = mm(a, b)
    assert c.dtype == ml_dtypes.bfloat16
    assert_gemm(c, a, b)


@pytest.mark.parametrize("name", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_tensors_give_a_tensor_wherever_they_start(name, dtype):
    torch = need_module("torch")
    mm = tw.gemm.tune(
        40, 48, 32, a=f"{dtype}:row", b=f"{dtype}:column", c="fp32:row", device=need_device(name), budget=0
    )
    for offset in (0, 1):
        a, weights = (
            torch.randn(offset + rows * 32, device=name).to(getattr(torch, dtype))[offset:].view(rows, 32)
            for rows in (40, 48)
        )
        out = torch.empty(offset + 40 * 48, device=name)[offset:].view(40, 48)
        assert mm(a, weights.T, out=out) is out
        assert torch.equal(mm(a, weights.T), out)
        assert_gemm(out.cpu().numpy(), a.float().cpu(), weights.T.float().cpu())
    with pytest.raises(tw.InputError, match="b must be a dense tensor"):
        mm(a, weights.T.to_sparse())
    with pytest.raises(tw.InputError, match=r"requires grad.*pass b\.detach"):
        mm(a, weights.requires_grad_().T, out=out)
    assert not mm(a, np.zeros((32, 48), dtype)).any()


def test_cupy_arrays_are_multiplied_on_the_current_stream():
    mm, a, b = operator(need_device("cuda"), kernels="padding_ab")
    cupy = need_module("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        assert_gemm(mm(cupy.asarray(a), cupy.asarray(b)).get(), a, b)


def test_pyopencl_arrays_are_multiplied_on_their_queue():
    mm, a, b = operator(need_device("opencl"))
    import pyopencl as cl
    import pyopencl.array

    queue = cl.CommandQueue(cl.Context([mm._device.native]))
    left, right = (cl.array.to_device(queue, each) for each in (a, b))
    c = mm(left, right)
    assert_gemm(c.get(), a, b)
    assert_gemm(mm(left, right, out=c.fill(0)).get(), a, b)
    inside = cl.array.zeros(queue, 3 + c.size, c.dtype)[3:].reshape(c.shape, order="F")
    assert_gemm(mm(left, right, out=inside).get(), a, b)


def test_threads_can_share_an_operator_that_has_scratch():
    mm, a, b = operator("cpu", kernels="padding_ab")
    with ThreadPoolExecutor(4) as pool:
        for factor, c in enumerate(pool.map(lambda factor: mm(a * factor, b), range(40))):
            assert_gemm(c, a * factor, b)


def test_bad_arrays_are_refused_and_nothing_is_written():
    mm = tw.gemm.tune(8, 8, 8, a="fp32:row", b="fp32:column", device="cpu", budget=0)
    a = np.ones((8, 8), np.float32)
    b, frozen = a.copy("F"), np.broadcast_to(a, a.shape)
    repeated = np.lib.stride_tricks.as_strided(np.ones(8, np.float32), (8, 8), (0, 4))
    for arguments, message in [
        ((a[:4], b), r"a has shape \(4, 8\)"),
        ((a, b[0]), r"b has shape \(8,\)"),
        ((a.astype(np.float64), b), "a is float64"),
        ((a, b, frozen), "read-only"),
        ((a, b, repeated), "repeats one element"),
        ((np.ma.array(a), b), "masked"),
    ]:
        with pytest.raises(tw.InputError, match=message):
            mm(*arguments)
    assert (a == 1).all()
    assert (b == 1).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"m": 0}, "m must be a whole number"),
        ({"n": 2.0}, "n must be a whole number"),
        ({"k": True}, "k must be a whole number"),
        ({"m": 1 << 20, "n": 1 << 20}, "GB"),
        ({"a": "fp16"}, "dtype:layout"),
        ({"a": "fp64:row"}, "fp16, bf16, fp32"),
        ({"b": "fp16:diagonal"}, "row, column"),
        ({"a": "fp16:row", "b": "bf16:row"}, "one dtype"),
        ({"a": "fp32:row", "c": "fp16:row"}, "C that or fp32"),
        ({"kind": "fancy"}, "00_basic_matmul"),
        ({"kernels": "fancy"}, "no case's description contains 'fancy'"),
    ],
)
def test_a_bad_problem_is_refused(arguments, message):
    with pytest.raises(tw.InputError, match=message):
        tw.gemm.tune(**{"m": 8, "n": 8, "k": 8, "device": "cpu", **arguments})


def test_a_saved_operator_loads_as_it_was_or_on_another_device(device, tmp_path):
    mm, a, b = operator(device, kernels="padding_a_only")
    mm.save(tmp_path / "mm.twk")
    loaded = tw.load(tmp_path / "mm.twk")
    assert (loaded.description, loaded.device, loaded.tuning) == (mm.description, mm.device, None)
    assert np.array_equal(loaded(a, b), mm(a, b))
    assert_gemm(tw.load(tmp_path / "mm.twk", device="cpu", threads=1)(a, b), a, b)


def test_format_1_still_opens():
    mm = tw.load(FIXTURES / "gemm-v1.twk")
    assert mm.shape == SIZES
    assert mm.description.endswith("fp32xColumnMajor_32x48x16_32x48x12_swizzle3x1_padding_b_only")
    a, b = matrices(mm._problem)
    assert_gemm(mm(a, b), a, b)


@pytest.mark.parametrize(
    "damage", [{"description": "tilewright_gemm"}, {"description": 3}, {"shape": [1, 0, 1]}, {"shape": None}]
)
def test_a_damaged_file_is_refused(damage, tmp_path):
    with pytest.raises(tw.FileError, match="damaged"):
        tw.load(altered(tmp_path, damage))


def test_a_case_that_this_processor_cannot_run_gives_way_with_a_warning(tmp_path):
    description = tw.load(FIXTURES / "gemm-v1.twk").description + "_rows16_vectors8"
    with pytest.warns(UserWarning, match="too many registers"):
        mm = tw.load(altered(tmp_path, {"description": description}))
    a, b = matrices(mm._problem)
    assert_gemm(copy.deepcopy(mm)(a, b), a, b)
