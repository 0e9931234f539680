"""Integer products whose k is so long that an int32 sum could overflow."""

from dataclasses import replace

import numpy as np
import pytest
from fuzz.gemm import assert_gemm, run, stored
from helpers.support import FIXTURES, H100, absent, need_device, need_module

import tilewright as tw
from tilewright.gemm import reference, unpack
from tilewright.gemm.engines import Engines
from tilewright.gemm.engines.case import Kind
from tilewright.gemm.operand import DTYPES
from tilewright.gemm.space.catalogue import Selection
from tilewright.gemm.spelling import parse_description
from tilewright.runtime.registry import open_device
from tilewright.tuning.verify import WrongResult

LONGEST_SAFE_K = {
    ("u8", "u8"): 33_025,
    ("u8", "int8"): 65_793,
    ("int8", "u8"): 65_793,
    ("int8", "int8"): 131_071,
}
QUANT = "tilewright_gemm_12_quant_matmul_u8xRowMajor_u8xColumnMajor_"
# By engine: C, the tiling, and a k for which a part would overflow if it had one L1 tile more.
PINNED = [
    ("", "fp32xRowMajor_8x8x65536_8x8x65536_swizzle1x0_dot1_rows2", 66_050),
    ("", "bf16xzN_6x16x20000_6x16x512_swizzle1x0_swap1_split2", 99_000),
    ("simt", "fp32xColumnMajor_16x16x32_16x16x8_swizzle2x0_simt_stages2_rows4_columns4_slices2", 66_050),
    ("mma", "fp32xRowMajor_16x16x128_16x16x32_swizzle2x0_mma_stages2", 66_050),
    ("mma", "bf16xzN_32x16x64_32x16x32_swizzle2x0_mma_stages3_split2", 140_001),
    ("wgmma", "fp32xRowMajor_64x16x128_64x16x128_swizzle2x0_wgmma_stages4", 66_064),
    ("wgmma", "bf16xColumnMajor_64x16x128_64x16x128_swizzle2x0_wgmma_stages4_clusterk4", 66_048),
    ("wgmma", "fp32xRowMajor_16x64x128_16x64x64_swizzle2x0_wgmma_stages4_split2_swap1", 140_000),
]


def extreme_rows(count, k, dtype):
    """Random rows, after one of the type's largest value and one of its smallest."""
    rows = np.random.default_rng(count).integers(0, 256, (count, k), np.uint8).view(DTYPES[dtype])
    rows[0], rows[1] = np.iinfo(rows.dtype).max, np.iinfo(rows.dtype).min
    return rows


def pinned(tail, k):
    case = parse_description(QUANT + tail)
    return Kind.SCALED.problem((19, 21, k), case.variant.operands), case


def assert_right(problem, case, device, info):
    engines = Engines(problem, info)
    assert engines.prune_reason(case) is None
    program = device.prepare(engines.of(case).launches(case))
    a, b = extreme_rows(problem.m, problem.k, "u8"), extreme_rows(problem.n, problem.k, "u8").T
    c, size = problem.c, problem.storages[2].size
    flat = run(
        program,
        device,
        stored(a, problem.a),
        stored(b, problem.b),
        size,
        c.numpy,
        None,
        (None, None),
        problem.m,
    )
    assert_gemm(unpack(flat, c.layout, problem.shapes[2], c.block), a, b)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("types", "k"), LONGEST_SAFE_K.items())
def test_a_float_result_is_right_at_the_first_k_that_could_overflow(device, types, k):
    k += 1
    layouts = {"a": f"{types[0]}:row", "b": f"{types[1]}:column", "c": "fp32:row"}
    mm = tw.gemm.tune(3, 5, k, "quant_matmul", **layouts, device=device, budget=0)
    a, b = extreme_rows(3, k, types[0]), extreme_rows(5, k, types[1]).T
    assert np.abs(a.astype(np.int64) @ b).max() >= 2**31
    assert_gemm(mm(a, b), a, b)


@pytest.mark.slow
def test_a_saved_range_of_m_scales_sums_that_are_many_times_too_large_for_int32(device, tmp_path):
    k = 300_001
    mm = tw.gemm.tune((2, 4), 3, k, "quant_matmul", a="u8:row", b="int8:row", device=device, budget=0)
    mm.save(tmp_path / "mm.twk")
    loaded, b = tw.load(tmp_path / "mm.twk"), extreme_rows(3, k, "int8").T
    for m in (2, 4):
        a, scale, per_token = (
            extreme_rows(m, k, "u8"),
            np.float32([1e-3, 2e-3, -1e-3]),
            np.full(m, 2.0**-10, "f2"),
        )
        assert_gemm(loaded(a, b, scale, per_token), a, b, scale=scale * 2.0**-10)


def test_an_operator_saved_with_no_split_is_right():
    mm, a = tw.load(FIXTURES / "gemm-v3-long-k.twk"), extreme_rows(2, 40_000, "u8")
    assert "split" not in mm.description
    assert_gemm(mm(a, a.T), a, a.T)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("vnni", [False, True])
@pytest.mark.parametrize(("tail", "k"), [each[1:] for each in PINNED if not each[0]])
def test_a_pinned_cpu_case_splits_k_as_far_as_it_must(tail, k, vnni):
    device = open_device("cpu")
    assert_right(*pinned(tail, k), device, replace(device.info, vnni=vnni))


@pytest.mark.parametrize(
    ("name", "engine", "tail", "k"),
    [("opencl", *PINNED[2]), *(("cuda", *each) for each in PINNED if each[0])],
)
def test_a_pinned_gpu_case_splits_k_as_far_as_it_must(name, engine, tail, k):
    device = open_device(need_device(name))
    if engine == "wgmma" and device.info.capability != 90:
        absent("hopper", "wgmma needs a Hopper GPU")
    # On CUDA, only GPUs before Ampere give integers to the SIMT kernel.
    older = name == "cuda" and engine == "simt"
    assert_right(*pinned(tail, k), device, replace(device.info, capability=75) if older else device.info)


@pytest.mark.parametrize(("engine", "tail", "k"), [each for each in PINNED if each[0]])
def test_the_cuda_kernels_for_wide_sums_compile(engine, tail, k):
    need_module("cuda.bindings.nvrtc", "nvrtc")
    from tilewright.runtime import nvrtc

    (problem, case), older = pinned(tail, k), engine == "simt"
    engines = Engines(problem, replace(H100, capability=75) if older else H100)
    assert engines.prune_reason(case) is None
    for launch in engines.of(case).launches(case):
        assert nvrtc.cubin(launch.kernel, "sm_75" if older else "sm_90a").startswith(b"\x7fELF")


@pytest.mark.parametrize(("types", "k"), LONGEST_SAFE_K.items())
def test_a_k_that_cannot_overflow_takes_no_second_launch(types, k):
    case = parse_description(QUANT.replace("u8", "{}").format(*types) + PINNED[3][1])
    problems = (Kind.SCALED.problem((16, 16, each), case.variant.operands) for each in (k, k + 1))
    assert [len(Engines(each, H100).of(case).launches(case)) for each in problems] == [1, 2]


def test_a_large_output_is_not_refused_for_the_parts_that_it_needs():
    [catalogue] = Selection("quant_matmul", ("u8:row", "u8:column", None)).catalogues(
        8192, 16384, 53248, H100
    )
    assert {case.engine for case in catalogue.cases} == {"mma", "wgmma"}


def test_an_int32_result_is_exact_when_it_fits_though_its_partial_sums_do_not(device):
    k = 200_000
    mm = tw.gemm.tune(1, 2, k, a="u8:row", b="int8:column", device=device, budget=0)
    a, b = np.full((1, k), 255, np.uint8), np.full((k, 2), 127, np.int8)
    b[k // 2 + 1 :, 0] = -127
    assert mm(a, b).tolist() == [[2 * 255 * 127, 255 * 127 * k - 2**33]]


@pytest.mark.parametrize(("types", "k"), LONGEST_SAFE_K.items())
def test_the_checks_catch_a_sum_that_wraps(types, k):
    operands = parse_description(QUANT.replace("u8", "{}").format(*types) + PINNED[3][1]).variant.operands
    call = reference.checks(Kind.SCALED.problem((3, 3, k + 1), operands), 0)[1]
    sums, scales = (
        call.a.astype(np.int64) @ call.b.T,
        call.extras[0] * call.extras[1][:, None].astype(np.float64),
    )
    assert call.c.compare(np.float32(sums * scales)) <= 1
    with pytest.raises(WrongResult):
        call.c.compare(np.float32(sums.astype(np.int32) * scales))
