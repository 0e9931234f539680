import ml_dtypes
import numpy as np
import pytest
from fuzz.gemm import assert_gemm
from helpers.support import FIXTURES, H100, need_device, need_module

import tilewright as tw
from tilewright.gemm.space.catalogue import Selection
from tilewright.gemm.spelling import KIND_NAMES
from tilewright.gemm.tuning import bucket_budgets

M, N, K = 37, 48, 32


def normal(*shape, dtype=np.float16):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def integers(*shape, dtype=np.int8):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8).view(dtype)


def tuned(kind, device="cpu", m=M, **options):
    return tw.gemm.tune(m, N, K, kind, device=device, **{"budget": 0, **options})


def assert_sliced(c, a, b, ends):
    for matrix, start, end in zip(b, [0, *ends], ends, strict=False):
        assert_gemm(c[start:end], a[start:end], matrix)
    assert not c[ends[-1] :].any()


def test_gelu_takes_a_bias_of_any_float_type_or_none(device):
    mm, a, b = tuned("matmul_gelu", device), normal(M, K), normal(K, N)
    assert_gemm(mm(a, b), a, b, gelu=True)
    for dtype in (np.float16, ml_dtypes.bfloat16, np.float32):
        for bias in (normal(N, dtype=dtype), normal(2 * N, dtype=dtype)[::2]):
            assert_gemm(mm(a, b, bias=bias), a, b, gelu=True, bias=bias)


def test_a_quantised_product_takes_either_scale_or_both(device):
    mm = tuned("12_quant_matmul", device, a="u8:row", b="int8:column", c="bf16:row")
    a, b = integers(M, K, dtype=np.uint8), integers(N, K).T
    scale, per_token = normal(N, dtype=np.float32), normal(M)
    assert_gemm(mm(a, b), a, b)
    assert_gemm(mm(a, b, scale=scale), a, b, scale=scale)
    assert_gemm(mm(a, b, per_token_scale=per_token), a, b, scale=per_token[:, None])
    both = scale.astype(np.float64) * per_token[:, None]
    assert_gemm(mm(a, b, scale=scale, per_token_scale=per_token), a, b, scale=both)


@pytest.mark.parametrize("layout", ["row", "column"])
def test_group_ends_may_change_on_every_call_and_are_kept_in_bounds(device, layout):
    mm = tuned("grouped_matmul_slice_m", device, b=f"fp16:{layout}", group_count=4)
    a, b = normal(M, K), normal(4, K, N)
    for given, meant in [
        ([9, 18, 27, M], None),
        ([0, 0, M, M], None),
        ([0, 0, 0, 0], None),
        ([20, 5, -3, 30], [20, 20, 20, 30]),
        ([3, 2**31 - 1, 7, 9], [3, M, M, M]),
    ]:
        for dtype, weights in ((np.int32, b), (np.int64, b.mT.copy().mT)):
            out = np.full((M, N), np.nan, np.float16)
            assert_sliced(mm(a, weights, np.array(given, dtype), out=out), a, b, meant or given)
    assert_sliced(mm(a, b, np.array([2**32 + 5] * 4)), a, b, [M] * 4)
    assert_sliced(mm(a, b, [1, 2, 3, M]), a, b, [1, 2, 3, M])


def test_square_weights_by_columns_are_not_taken_for_their_transposes():
    mm = tw.gemm.tune(
        8, 8, 8, "grouped_matmul_slice_m", b="fp16:column", group_count=8, device="cpu", budget=0
    )
    a, b, ends = normal(8, 8), normal(8, 8, 8), np.arange(1, 9)
    for weights in (b, b.mT, b.T):
        assert_sliced(mm(a, weights, ends), a, weights, ends)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", ["matmul_gelu", "quant_matmul", "grouped_matmul_slice_m", "grouped_matmul"])
def test_each_kind_is_searched_and_verified(device, kind):
    mm = tuned(kind, device, budget=100, trials=1, group_count=3)
    assert [trial.status for trial in mm.tuning.trials] == ["ok"]
    assert f"_{kind}_" in mm.description
    assert mm.group_count == (3 if "grouped" in kind else None)


@pytest.mark.slow
def test_one_operator_serves_a_range_of_m_and_is_saved_whole(device, tmp_path):
    mm, b, bias = tuned("matmul_gelu", device, range(3, 11)), normal(K, N), normal(N)
    assert list(mm.buckets) == [range(3, 5), range(5, 11)]
    mm.save(tmp_path / "mm.twk")
    loaded = tw.load(tmp_path / "mm.twk")
    assert loaded.buckets == mm.buckets
    for m in range(3, 11):
        a, room = normal(m, K), np.full((m + 1, N), np.nan, np.float16)
        assert_gemm(loaded(a, b, bias, out=room[:m]), a, b, gelu=True, bias=bias)
        assert np.isnan(room[m]).all()
    for m in (2, 11):
        with pytest.raises(tw.InputError, match="m from 3 to 10"):
            mm(normal(m, K), b)


@pytest.mark.slow
def test_a_budget_goes_to_as_many_buckets_as_can_use_it():
    assert bucket_budgets(4, 0) == [0, 0, 0, 0]
    assert bucket_budgets(4, 3) == [0, 0, 0, 3]
    assert bucket_budgets(5, 18) == [6, 0, 6, 0, 6]
    assert bucket_budgets(2, np.inf) == [np.inf, np.inf]
    seen = set()
    mm = tuned(None, m=(3, 9), budget=100, trials=1, progress=lambda result: seen.add(result.features["m"]))
    assert (seen, mm.description) == ({4, 9}, mm.tuning.best.design)


@pytest.mark.slow
def test_a_range_may_start_at_no_rows():
    mm = tuned("quant_matmul", m=(0, 3))
    assert mm(integers(0, K), integers(K, N)).shape == (0, N)
    with pytest.raises(tw.InputError, match=r"per_token_scale has shape \(3,\)"):
        mm(integers(2, K), integers(K, N), per_token_scale=normal(3))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_tensors_may_be_packed_grouped_and_of_any_count_of_rows(name):
    torch = need_module("torch")
    mm = tuned("grouped_matmul_slice_m", need_device(name), (17, 32), b="fp16:zN", group_count=3)
    a, b, ends = normal(20, K), normal(3, K, N), np.array([4, 4, 19])
    left, right, on_device = (torch.from_numpy(each).to(name) for each in (a, b, ends))
    assert_sliced(mm(left, tw.gemm.pack(right, "zN"), on_device).cpu().numpy(), a, b, ends)


def test_bad_vectors_are_refused():
    gelu, sliced = tuned("matmul_gelu"), tuned("grouped_matmul_slice_m", group_count=2)
    a, b, out = normal(M, K), normal(2, K, N), normal(M, N)
    for call, message in [
        (lambda: gelu(a, b[0], normal(N + 1)), "bias has shape"),
        (lambda: gelu(a, b[0], 0.5), r"bias must be an array"),
        (lambda: gelu(a, b[0], normal(N, dtype=np.float64)), "bias is float64"),
        (lambda: gelu(a, b[0], np.ma.array(normal(N))), "masked"),
        (lambda: gelu(a, b[0], out, out=out), "bias has shape"),
        (lambda: gelu(a, b[0], None, bias=None), "was given 3, bias="),
        (lambda: gelu(a, b[0], scale=1), r"takes 4 arguments \(a, b, bias, out\)"),
        (lambda: sliced(a, b, np.array([1, 2, 3])), "group_ends has shape"),
        (lambda: sliced(a, b, normal(2, dtype=np.float32)), "int32 or int64"),
        (lambda: sliced(a, b[0], np.array([1, 2])), "b has shape"),
        (lambda: sliced(a, b, None), "group_ends must be an array"),
    ]:
        with pytest.raises(tw.InputError, match=message):
            call()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("quant_matmul", {"a": "fp16:row", "b": "fp16:row"}, "int8 or u8"),
        ("quant_matmul", {"c": "int32:row"}, "fp16, bf16 or fp32 in quant_matmul"),
        ("matmul_gelu", {"a": "int8:row"}, "cannot multiply int8 by int8 into int32"),
        ("basic_matmul", {"a": "int32:row"}, "cannot multiply int32"),
        ("grouped_matmul_slice_m", {"group_count": 0}, "from 1 to 65,535"),
        ("grouped_matmul", {"group_count": 65536}, "from 1 to 65,535"),
        ("grouped_matmul", {"b": "fp16:zN"}, "row and column"),
        ("grouped_matmul", {"m": [1, 2], "group_count": 3}, "sizes for 2 products"),
        ("grouped_matmul", {"m": [0, 0]}, "every product in the list is empty"),
        (None, {"m": (9, 3)}, "must rise"),
        (None, {"m": (1, 2, 3)}, "two sizes"),
        (None, {"m": (1, 9), "c": "fp16:column"}, "in the layout row"),
    ],
)
def test_a_problem_that_makes_no_sense_is_refused(kind, options, message):
    with pytest.raises(tw.InputError, match=message):
        tuned(kind, **options)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("02_grouped_matmul_slice_m", ["02"]),
        ("02_", ["02"]),
        ("08_grouped_matmul", ["08"]),
        ("grouped_matmul", ["02", "08"]),
        ("quant", ["12"]),
        ("12", ["12"]),
        ("08_grouped", ["08"]),
        ("slice", ["02"]),
        ("matmul", ["00", "06"]),
        ("groups2", ["00"]),
    ],
)
def test_a_part_of_a_kinds_name_selects_it(text, kinds):
    catalogues = Selection(kernels=text).catalogues(256, 256, 64, H100)
    assert sorted({KIND_NAMES[case.variant.kind][:2] for each in catalogues for case in each.cases}) == kinds


def test_format_3_still_opens():
    sliced, listed = (tw.load(FIXTURES / f"gemm-v3-{name}.twk") for name in ("sliced", "listed"))
    assert (list(sliced.buckets), sliced.group_count) == ([range(3, 5), range(5, 13)], 3)
    a, b = normal(9, K), normal(3, K, N)
    assert_sliced(sliced(a, tw.gemm.pack(b, "padding_row_major:8x16"), np.array([2, 2, 8])), a, b, [2, 2, 8])
    assert listed._problem.products == ((5, 7, 9), (0, 7, 3))
    a, b = integers(5, 9), integers(9, 7)
    assert_gemm(listed([a], [b])[0], a, b)
