from dataclasses import replace

import numpy as np
import pytest
from fuzz.gemm import assert_gemm, check_case, random_case
from helpers.support import H100, absent, need_device, need_module, oclgrind, sanitize

import tilewright as tw
from tilewright.gemm.engines import Engines
from tilewright.gemm.engines.case import Tile
from tilewright.gemm.problem import Problem
from tilewright.gemm.space.catalogue import Selection
from tilewright.gemm.spelling import description_of, parse_description
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.registry import open_device

A100 = replace(H100, model="A100", units=108, capability=80, dynamic_shared_bytes=163 << 10)
TURING = replace(H100, model="T4", units=40, capability=75, dynamic_shared_bytes=64 << 10)
SMALL_OPENCL = DeviceInfo("opencl", "opencl:0", "small", 4, 1 << 30, 64, 16 << 10)
HALF = "tilewright_gemm_00_basic_matmul_fp16xRowMajor_fp16xColumnMajor_fp16xRowMajor_"
SINGLE = HALF.replace("fp16", "fp32")


def with_engine(name, engine):
    device = open_device(need_device(name))
    if engine == "wgmma" and device.info.capability != 90:
        absent("hopper", "wgmma needs a Hopper GPU")
    return device


def cubin(kernel, device):
    need_module("cuda.bindings.nvrtc", "nvrtc")
    from tilewright.runtime import nvrtc

    return nvrtc.cubin(kernel, f"sm_{device.capability}" + "a" * (device.capability == 90))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("name", "engine", "seed"),
    [
        (name, engine, seed)
        for name, engine, count in [
            ("opencl", "simt", 8),
            ("cuda", "simt", 16),
            ("cuda", "mma", 32),
            ("cuda", "wgmma", 96),
        ]
        for seed in range(count)
    ],
)
def test_a_random_case_is_right_on_ragged_sizes_in_every_layout(name, engine, seed):
    device = with_engine(name, engine)
    check_case(*random_case(engine, seed, device.info, 700 if name == "cuda" else 150), device)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [34, 43, 101])
def test_cases_that_pocl_gets_wrong_unless_their_functions_are_inlined(seed):
    device = with_engine("opencl", "simt")
    check_case(*random_case("simt", seed, device.info, 150), device)


@pytest.mark.parametrize("c", ["fp16xRowMajor", "fp16xColumnMajor", "fp32xRowMajor"])
@pytest.mark.parametrize("sizes", [(2304, 2816, 72), (2305, 2819, 456)])
@pytest.mark.parametrize(
    "tail",
    [
        "128x256x64_128x256x64_swizzle3x0_wgmma_stages4_groups2_clusterm2",
        "256x192x64_256x192x48_swizzle2x1_wgmma_stages3_groups2_clustern2",
        "48x192x32_48x192x16_swizzle5x0_wgmma_stages5_groups3_clusterm2_clustern2_swap1_prefetch2",
        "64x80x32_64x80x32_swizzle1x0_wgmma_stages2_split2",
    ],
)
def test_persistent_blocks_store_every_one_of_their_tiles(tail, sizes, c):
    case = parse_description(HALF.removesuffix("fp16xRowMajor_") + f"{c}_{tail}")
    check_case(Problem(*sizes, *case.variant.operands), case, with_engine("cuda", "wgmma"))


@pytest.mark.slow
def test_the_simt_kernel_has_no_race_and_stays_in_bounds():
    complaints, output = oclgrind("from fuzz.gemm import main; main('opencl', 'simt', 8, 8, 41)")
    assert (complaints, output) == ("", "simt: 0 of 8 wrong\n")


@pytest.mark.parametrize("engine", ["wgmma", "mma", "simt"])
def test_the_cuda_kernels_stay_in_bounds(engine):
    with_engine("cuda", engine)
    sanitize("memcheck", "fuzz.gemm", "cuda", engine, "200", "8", "300")


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("device", "engine", "seeds"), [(H100, "wgmma", 12), (A100, "mma", 6), (TURING, "simt", 6)]
)
def test_the_cuda_kernels_compile(device, engine, seeds):
    for seed in range(seeds):
        problem, case = random_case(engine, seed, device, 3000)
        for launch in Engines(problem, device).of(case).launches(case):
            assert cubin(launch.kernel, device).startswith(b"\x7fELF")


@pytest.mark.slow
@pytest.mark.parametrize(
    "description",
    [
        HALF + "128x128x64_128x128x64_swizzle2x0_wgmma_stages2",
        HALF + "32x64x32_32x64x32_swizzle2x0_mma_stages2",
        SINGLE + "32x32x16_32x32x4_swizzle2x0_simt_stages1_rows4_columns4",
    ],
    ids=["wgmma", "mma", "simt"],
)
def test_every_parameter_changes_the_machine_code_or_its_arguments(description):
    case = parse_description(description)
    engines = Engines(Problem(1024, 1024, 1024, *case.variant.operands), H100)
    engine, (m, n, k) = engines.of(case), case.l1
    others = [replace(case, l1=tile) for tile in (Tile(m // 2, n, k), Tile(m, n // 2, k), Tile(m, n, 2 * k))]
    others += [
        replace(case, l0_k=case.l0_k // 2),
        replace(case, swizzle=(3, 0)),
        replace(case, swizzle=(2, 1)),
    ]
    # These two apply only to other kinds of product.
    options = {
        name: value for name, value in engine.options(case).items() if name not in ("grain", "warpmma")
    }
    others += [engine.changed(case, **{name: 2 * value or 1}) for name, value in options.items()]
    built = set()
    for each in (case, *others):
        assert engines.prune_reason(each) is None
        built.add(repr([(cubin(launch.kernel, H100), launch.args) for launch in engine.launches(each)]))
    assert len(built) == 1 + len(others)


@pytest.mark.slow
def test_warpmma_changes_the_machine_code_for_quantized_weights():
    case = parse_description(
        "tilewright_gemm_00_basic_matmul_bf16xRowMajor_int4xSymmetric128_bf16xRowMajor_"
        "8x128x128_8x128x64_swizzle8x0_wgmma_stages4_groups2_swap1"
    )
    engines = Engines(Problem.of((8, 1024, 1024), case.variant.operands), H100)
    engine = engines.of(case)
    cases = case, engine.changed(case, warpmma=1)
    assert [engines.prune_reason(each) for each in cases] == [None, None]
    assert len({cubin(engine.launches(each)[0].kernel, H100) for each in cases}) == 2


@pytest.mark.slow_after(6)
@pytest.mark.parametrize("device", [H100, A100, TURING, SMALL_OPENCL], ids=lambda device: device.model)
@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 70001, 5), (1000, 1001, 1003), (8, 8, 1 << 22)])
def test_every_kind_has_a_default_case_at_any_size(device, sizes):
    for operands in (("bf16:column", None, "fp32:column"), ("fp32:row", "fp32:column", None)):
        [catalogue] = Selection(None, operands).catalogues(*sizes, device)
        engines = Engines(catalogue.problem, device)
        assert len({case.variant for case in catalogue.cases}) == 5
        for case in catalogue.cases[::20]:
            assert parse_description(description_of(case)) == case
            for launch in engines.of(case).launches(case):
                assert launch.threads <= device.block_threads
                assert launch.shared_bytes <= (device.dynamic_shared_bytes or device.shared_bytes)


def test_each_product_of_a_chain_sees_the_one_before():
    """Launches overlap, and fetch ahead."""
    with_engine("cuda", "wgmma")
    torch = need_module("torch")
    mm = tw.gemm.tune(
        256,
        256,
        256,
        kernels=HALF + "64x64x64_64x64x64_swizzle2x0_wgmma_stages2_clusterk2_prefetch2",
        budget=0,
    )
    shift = torch.eye(256, dtype=torch.float16, device="cuda").roll(1, 0).T
    first = torch.randn(256, 256, dtype=torch.float16, device="cuda")
    x, y = first.clone(), torch.empty_like(first)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(50):
            mm(mm(x, shift, out=y), shift, out=x)
    graph.replay()
    assert torch.equal(x, first.roll(100, 1))


@pytest.mark.slow
def test_float32_is_not_rounded_to_tf32(device):
    a = np.full((64, 64), 1 + 2.0**-20, np.float32)
    c = tw.gemm.tune(64, 64, 64, a="fp32:row", device=device, budget=0)(a, np.eye(64, dtype=np.float32))
    assert np.array_equal(c, a)
    assert_gemm(c, a, np.eye(64))
