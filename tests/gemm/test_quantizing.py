"""Quantized weights and activations, as a user meets them."""

import ml_dtypes
import numpy as np
import pytest
from fuzz.fused import quantized_rows, random_weights
from helpers.support import need_module, vector

import tilewright as tw
from tilewright.gemm import reference
from tilewright.gemm.engines.case import Kind
from tilewright.gemm.quantizing import QuantizedWeights
from tilewright.gemm.spelling import parse_operands
from tilewright.gemm.weights import WeightFormat
from tilewright.tuning.verify import WrongResult

K, N = 200, 70
B = vector((K, N), np.float32) * np.geomspace(1e-2, 10, N, dtype=np.float32)
TYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}


@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize("group_size", [32, 64, 128, 256, None])
@pytest.mark.parametrize("bits", [4, 8])
def test_each_weight_is_within_half_a_step_of_its_group(bits, group_size, zero_point):
    matrix = B + 3 * zero_point * np.abs(B).mean(0)
    matrix[:, 0] = 0
    found = tw.gemm.quantize(matrix, f"int{bits}", group_size=group_size, zero_point=zero_point).dequantize()
    for start in range(0, K, group_size or K):
        given, kept = (each[start : start + (group_size or K)] for each in (matrix, found))
        span = given.max(0).clip(0) - given.min(0).clip(max=0) if zero_point else 2 * np.abs(given).max(0)
        assert (np.abs(kept - given) <= span / (2**bits - 1) * 0.501).all()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("bits", [4, 8])
def test_the_layout_is_as_documented_and_tensors_get_the_same_bytes(bits, dtype):
    format = WeightFormat(bits, 64, True, dtype)
    packed, values = random_weights(np.random.default_rng(0), format, 2, K, N)
    np.testing.assert_array_equal(QuantizedWeights(packed, (2, K, N), format).dequantize(), values)
    torch, options = need_module("torch"), {"group_size": 64, "zero_point": True, "dtype": dtype}
    of_array, of_tensor = (tw.gemm.quantize(each, f"int{bits}", **options) for each in (B, torch.tensor(B)))
    np.testing.assert_array_equal(of_tensor.data, of_array.data)
    np.testing.assert_array_equal(of_tensor.dequantize().float(), of_array.dequantize().astype("f4"))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("weights", "dtype", "zero_point"),
    [("int4", "bf16", True), ("int8", "bf16", True), ("int8", "fp16", False), ("int4", "fp32", False)],
)
def test_an_identity_gives_the_dequantized_weights_to_the_bit(device, weights, dtype, zero_point):
    w = tw.gemm.quantize(B, weights, dtype=dtype, zero_point=zero_point)
    mm = tw.gemm.tune(K, N, K, a=f"{dtype}:row", b=w.operand, device=device, budget=0)
    np.testing.assert_array_equal(mm(np.eye(K, dtype=TYPES[dtype]), w), w.dequantize())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("weights", "group_size"), [("int4", 128), ("int4", 32), ("int8", 64)])
def test_a_few_rows_meet_weights_of_any_magnitude_to_the_bit(device, weights, group_size):
    """Neighbouring columns, and a column's groups, are many powers of two apart."""
    powers = np.random.default_rng(0).integers(-100, 123, (-(-K // group_size), N)).repeat(group_size, 0)[:K]
    matrix = np.ldexp(vector((K, N), np.float32), powers)
    w = tw.gemm.quantize(matrix, weights, group_size=group_size, dtype="bf16")
    mm = tw.gemm.tune(10, N, K, a="bf16:row", b=w.operand, device=device, budget=0)
    found = [mm(rows, w) for rows in np.split(np.eye(K, dtype=TYPES["bf16"]), K // 10)]
    np.testing.assert_array_equal(np.concatenate(found), w.dequantize())


def test_experts_take_the_same_weights_and_can_be_bound(device):
    w, a, ends = tw.gemm.quantize(np.stack([B, -2 * B])), vector((5, K), np.float32), np.array([2, 5])
    mm = tw.gemm.tune(
        5, N, K, "grouped_matmul_slice_m", "fp32:row", w.operand, device=device, group_count=2, budget=0
    )
    mm.bind(a, w, ends, out=(out := np.zeros((5, N), np.float32)))()
    first, second = w.dequantize()
    np.testing.assert_allclose(out, np.vstack([a[:2] @ first, a[2:] @ second]), rtol=1e-4, atol=1e-3)


def test_weights_of_another_format_or_shape_are_refused():
    mm, a = (
        tw.gemm.tune(1, N, K, a="bf16:row", b="int4:symmetric", device="cpu", budget=0),
        np.ones((1, K), TYPES["bf16"]),
    )
    for matrix, options in (
        (B, {"dtype": "fp16"}),
        (B[:-1], {"dtype": "bf16"}),
        (B, {"dtype": "bf16", "zero_point": True}),
    ):
        with pytest.raises(tw.InputError, match="the operator needs int4:symmetric:128 for bf16"):
            mm(a, tw.gemm.quantize(matrix, **options))


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        (B[0], {}, "must be \\(k, n\\)"),
        (B.astype(int), {"dtype": "fp16"}, "takes floats"),
        (B.astype(float), {}, "dtype of fp16"),
        (B, {"weights": "int3"}, "int4 or int8"),
        (B, {"group_size": 100}, "group_size"),
        (B * np.nan, {}, "NaN"),
        (B * 1e5, {"dtype": "fp16"}, "too large"),
    ],
)
def test_what_cannot_be_quantized_is_refused(matrix, options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.gemm.quantize(matrix, **options)


def test_the_checks_catch_weights_that_are_rounded_otherwise():
    problem = Kind.BASIC.problem((30, N, K), parse_operands(["bf16:row", "int4:asymmetric:64", "fp32:row"]))
    call = reference.checks(problem, 0)[1]
    codes, factors = problem.weights.unpack(call.b, TYPES["bf16"], np)
    rounded, exact = (
        problem.weights.values(codes, each, np)[:N, :K].T.astype("f4")
        for each in (factors, factors.astype("f4"))
    )
    assert call.c.compare((call.a.astype("f4") @ rounded).ravel()) == 0
    with pytest.raises(WrongResult):
        call.c.compare((call.a.astype("f4") @ exact).ravel())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("narrow", ["int8", "fp8"])
def test_each_row_of_activations_gets_its_own_scale(device, narrow):
    a = vector((6, K), np.float32) * np.float32([1, 1e-20, 1e20, 0, 1, 1])[:, None]
    a[4, 5], a[5, 7] = np.nan, np.inf
    b, scale = (
        (9 * vector((N, K))).astype({"int8": np.int8, "fp8": ml_dtypes.float8_e4m3fn}[narrow]).T,
        vector(N, np.float32),
    )
    found = tw.gemm.tune(6, N, K, a="fp32:row", b=f"{narrow}:column", device=device, budget=0)(a, b, scale)
    expected = quantized_rows(a[:3].astype(float), narrow)[0] @ b.astype(float) * scale
    assert (np.abs(found[:3] - expected).max(1) < 1e-3 * np.abs(expected).max(1)).all()
    assert not found[3].any()
    assert not np.isfinite(found[4:]).any()


def test_every_fp8_code_has_its_value(device):
    codes = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)[:, None]
    mm = tw.gemm.tune(256, 1, 1, a="fp8:row", c="fp32:row", device=device, budget=0)
    np.testing.assert_array_equal(mm(codes, np.ones((1, 1), codes.dtype)), codes.astype(np.float32))
