"""Epilogues, gated pairs and batches, as a user meets them."""

import json
import pickle
import zipfile

import numpy as np
import pytest
from helpers.support import FIXTURES, need_module, vector
from scipy.special import erf, expit

import tilewright as tw
from tilewright import te
from tilewright.gemm import reference
from tilewright.gemm.engines.case import Kind
from tilewright.gemm.epilogues.tracing import traced
from tilewright.gemm.operand import Operand
from tilewright.tuning.verify import WrongResult

M, N, K = 9, 38, 24
A, B, BIAS, RESIDUAL = (
    vector(shape, np.float32, i) for i, shape in enumerate([(M, K), (K, N), (N,), (M, N)])
)


def tuned(epilogue=None, extras=None, m=M, device="cpu", **options):
    return tw.gemm.tune(
        m, N, K, **{"a": "fp32:row", "budget": 0, **options}, device=device, epilogue=epilogue, extras=extras
    )


def swiglu(gate, up, bias):
    return (gate + bias[0]) * te.sigmoid(gate + bias[0]) * (up + bias[1])


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_extras_go_by_name_or_in_order_and_in_any_float_type(device):
    mm = tuned(
        lambda acc, residual, bias: te.erf(acc + bias) + residual,
        {"bias": "n", "residual": "mn"},
        (1, 4),
        device,
    )
    bias = BIAS.astype(np.float16)
    close(mm(A[:3], B, bias, RESIDUAL[:3]), erf(A[:3] @ B + bias) + RESIDUAL[:3])
    close(mm(A[:1], B, residual=RESIDUAL[:1], bias=BIAS), erf(A[:1] @ B + BIAS) + RESIDUAL[:1])
    for arguments in (), (BIAS,), (BIAS[1:], RESIDUAL[:3]), (BIAS, RESIDUAL[:2]), (None, RESIDUAL[:3]):
        with pytest.raises(tw.InputError):
            mm(A[:3], B, *arguments)


def test_an_extra_may_be_the_output_itself():
    out = RESIDUAL.copy()
    tuned(lambda acc, old: 2 * acc - old, {"old": "mn"})(A, B, out, out=out)
    close(out, 2 * A @ B - RESIDUAL)


def test_a_gated_product_has_one_result_for_two_columns_and_saves(device, tmp_path):
    mm, x = tuned(swiglu, {"bias": "n"}, device=device, gated=True), A @ B + BIAS
    mm.save(tmp_path / "gated.twk")
    for each in mm, tw.load(tmp_path / "gated.twk"), pickle.loads(pickle.dumps(mm)):
        close(each(A, B, BIAS), x[:, ::2] * expit(x[:, ::2]) * x[:, 1::2])


def test_format_4_still_opens():
    mm, weights = tw.load(FIXTURES / "gemm-v4.twk"), tw.gemm.quantize(B, group_size=32, zero_point=True)
    x = A @ weights.dequantize() + BIAS
    close(mm(A, weights, BIAS), x[:, ::2] * expit(x[:, ::2]) * x[:, 1::2])


@pytest.mark.parametrize(
    "step", [["call", "system", 0], ["binary", "+ 1; }", 0, 0], ["var", "extra5_0"], ["cast", "int", 0]]
)
def test_a_file_cannot_put_its_own_text_into_the_source(step, tmp_path):
    with zipfile.ZipFile(FIXTURES / "gemm-v4.twk") as archive:
        header = json.loads(archive.read("operator.json"))
    header["epilogue"]["steps"].append(step)
    with zipfile.ZipFile(tmp_path / "edited.twk", "w") as archive:
        archive.writestr("operator.json", json.dumps(header))
    with pytest.raises(tw.InputError, match="epilogue"):
        tw.load(tmp_path / "edited.twk")


def test_nans_and_infinities_pass_through_and_what_has_no_value_is_not_checked(device):
    a = A.copy()
    a[0, 0], a[1, 0] = np.nan, np.inf
    with np.errstate(all="ignore"):
        close(tuned(lambda acc: te.max(acc, 0), device=device)(a, B), np.maximum(a @ B, 0))
        close(tuned(te.sqrt, device=device)(A, B), np.sqrt(A @ B))


def test_a_search_verifies_and_times_an_epilogue():
    mm = tuned(lambda acc, bias: te.if_then_else(acc > bias, 1, 0), {"bias": "n"}, budget=30, trials=2)
    assert [each.status for each in mm.tuning.trials] == ["ok", "ok"]
    np.testing.assert_array_equal(mm(A, B, BIAS), A @ B > BIAS)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x, rows, own, whole: np.tanh(x * rows + own) + 1.001 * whole,
        lambda x, rows, own, whole: np.tanh(x * rows + np.roll(own, 1, 0)) + whole,
        lambda x, rows, own, whole: np.tanh(x * np.roll(rows, 1, 0) + own) + whole,
        lambda x, rows, own, whole: np.tanh(np.roll(x, 1, 0) * rows + own) + whole,
    ],
)
def test_the_checks_catch_a_wrong_extra_or_matrix_of_a_batch(fault):
    epilogue = traced(lambda x, r, g, z: te.tanh(x * r + g) + z, {"r": "m", "g": "gn", "z": "mn"}, False)
    call = reference.checks(
        Kind.BATCHED.problem((M, N, K), [Operand("fp32", "row")] * 3, 3, (), epilogue), 0
    )[0]
    rows, own, whole = call.extras
    x, rows, own = call.a.astype(float) @ call.b, rows[..., None], own[:, None]
    assert call.c.compare(np.float32(np.tanh(x * rows + own) + whole).ravel()) <= 1
    with pytest.raises(WrongResult):
        call.c.compare(np.float32(fault(x, rows, own, whole)).ravel())


@pytest.mark.parametrize("layout", ["row", "column"])
def test_a_batch_is_three_arrays(device, layout):
    a, b = vector((5, M, K), np.float32), vector((5, K, N), np.float32)
    mm = tuned(device=device, kind="batched_matmul", group_count=5, b=f"fp32:{layout}", c=f"fp32:{layout}")
    close(mm(a, b), a @ b)


def test_each_expert_has_its_own_bias_and_rows_of_no_group_stay_zeros(device):
    b, bias = vector((2, K, N), np.float32), vector((2, N), np.float32)
    mm = tuned(
        lambda acc, bias: acc + bias + 1,
        {"bias": "gn"},
        device=device,
        kind="grouped_matmul_slice_m",
        group_count=2,
    )
    close(
        mm(A, b, np.array([3, 7]), bias),
        np.vstack([A[:3] @ b[0] + bias[0] + 1, A[3:7] @ b[1] + bias[1] + 1, np.zeros((2, N))]),
    )


def test_a_list_takes_an_epilogue_with_no_extras():
    [c, empty] = tuned(te.exp, m=[M, 2], kind="grouped_matmul")([A / 9, A[:, :0]], [B, B[:0]])
    close(c, np.exp(A @ B / 9))
    close(empty, 1)


@pytest.mark.parametrize(
    ("epilogue", "extras", "options", "message"),
    [
        (None, {"bias": "n"}, {}, "need an epilogue"),
        ("relu", None, {}, "must be a function"),
        (lambda acc, x: acc, {"x": "k"}, {}, "axes of x"),
        (lambda acc, out: acc, {"out": "n"}, {}, "cannot be called 'out'"),
        (lambda acc, x: acc, {"x y": "n"}, {}, "cannot be called"),
        (lambda acc: acc, {"bias": "n"}, {}, "failed on tensor expressions of the sum, bias"),
        (lambda acc, y, z: acc, {"x": "n", "y": "n"}, {}, "takes y, z, and the extras are x, y"),
        (np.tanh, None, {}, "tilewright.te"),
        (lambda acc: acc + te.placeholder(3)[0], None, {}, "nothing but its arguments"),
        (lambda acc: acc + te.var("x", "float32"), None, {}, "nothing but its arguments"),
        (lambda acc: acc.astype("int32"), None, {}, "works on float32"),
        (lambda acc, x: acc, {"x": "gn"}, {}, "needs grouped"),
        (lambda acc: acc, None, {"kind": "matmul_gelu"}, "leave out kind"),
        (lambda x, y: x, None, {"gated": True, "c": "fp32:column"}, "layout row"),
        (lambda acc: acc, None, {"a": "int8:row", "c": "int32:row"}, "cannot multiply"),
    ],
)
def test_what_makes_no_sense_is_refused(epilogue, extras, options, message):
    with pytest.raises(tw.InputError, match=message):
        tuned(epilogue, extras, **options)


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("batch", [(), pytest.param((3,), marks=pytest.mark.slow)])
def test_an_epilogue_and_its_extras_have_gradients(batch, is_compiled):
    torch = need_module("torch")
    options = {"kind": "batched_matmul", "group_count": 3} if batch else {}
    mm = tuned(
        lambda gate, up, bias, rows, whole: swiglu(gate, up, bias) * rows + te.max(whole, 0),
        {"bias": "n", "rows": "m", "whole": "mn"},
        gated=True,
        **options,
    )
    shapes = (*batch, M, K), (*batch, K, N), (N,), (*batch, M), (*batch, M, N // 2)
    inputs = a, b, bias, rows, whole = [
        torch.tensor(vector(each, np.float32)).requires_grad_() for each in shapes
    ]
    with torch.no_grad():
        # Far below 0, the sigmoid's exponential overflows.
        bias[0] = -500
    x = a @ b + bias
    expected = torch.nn.functional.silu(x[..., ::2]) * x[..., 1::2] * rows[..., None] + whole.relu()
    found = (
        torch.compile(lambda *each: mm(*each), fullgraph=True, backend="aot_eager") if is_compiled else mm
    )(*inputs)
    weights = torch.tensor(vector(expected.shape, np.float32))
    torch.testing.assert_close(
        *(torch.autograd.grad(each, inputs, weights) for each in (found, expected)), rtol=1e-3, atol=1e-3
    )
