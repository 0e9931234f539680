import platform
import random
import shutil
from dataclasses import replace
from unittest.mock import ANY

import numpy as np
import pytest
from fuzz.ragged import DTYPES, Case, Pool, check, engine_of, random_case, random_design, uploaded
from helpers.fencing import assert_same
from helpers.support import H100, absent, need_device, need_module, oclgrind, sanitize
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tilewright.ragged import RaggedArray, plan_gemv
from tilewright.ragged.engines import engine_for
from tilewright.ragged.operands import gathered
from tilewright.ragged.problem import Problem
from tilewright.ragged.space.classes import MAX_CLASSES, Geometry, Size, classified
from tilewright.ragged.space.design import DESIGNS, Design
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.registry import open_device

# A compiler's time is the cost of a case, and only the CPU's and PoCL's count in CI.
CASES = [
    *(("cpu", "vector", seed) for seed in (1, 2, 3, 8, 10, 17)),
    *(("opencl", "vector", seed) for seed in (3, 8)),
    *(("opencl", "simt", seed) for seed in (1, 3, 8, 14)),
    *(("cuda", "simt", seed) for seed in range(48)),
]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("where", "engine", "seed"), CASES)
def test_random_plans_in_random_designs_are_exact(where, engine, seed):
    if (
        engine == "vector"
        and where == "opencl"
        and not open_device(need_device(where)).info.emulating_vector_bytes
    ):
        pytest.skip("this OpenCL device is no CPU")
    assert check(need_device(where), engine, seed).startswith(engine)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("dtypes", "tiling"), [(1, "size=8 rows=4 beside=8 unroll=2"), (3, "size=4 beside=16")]
)
@pytest.mark.parametrize("where", ["opencl", "cuda"])
def test_16_bit_rows_that_start_anywhere_take_wide_loads(where, dtypes, tiling):
    rng = random.Random(0)
    case = Case(*(Pool(rng, each) for each in DTYPES[dtypes]), [], [], [], None, [1, 0, 0])
    for height, width in (64, 65), (61, 71), (125, 72), (64, 257), (63, 1003), (128, 78):
        # The second term is narrower than a load.
        case.a_js.append([case.a.add((height, each), "unpadded") for each in (width, 1 + width % 7)])
        case.x_js.append([case.x.add((each,), "unpadded") for each in (width, 1 + width % 7)])
        case.ys.append(case.y.add((height,), "unpadded"))
    for pool in case.a, case.x, case.y:
        pool.fill()
    wholes, arrays = uploaded(case, need_device(where))
    a, x, y, _ = arrays.values()
    plan = plan_gemv(
        1, a, case.a_js, x, case.x_js, 0, y, budget=0, design=f"simt threads=64 | group {tiling}"
    )
    plan()
    case.apply()
    assert "#define SHIFTED 1" in plan.source
    assert_same(wholes[case.y][0], case.y.flat)


@pytest.mark.parametrize(("compiler", "seed"), [("cc -mno-avx", 1), ("cc -mno-avx512f", 9), ("clang", 3)])
def test_narrower_vectors_and_clang(compiler, seed, monkeypatch):
    if compiler != "clang" and platform.machine() != "x86_64":
        pytest.skip("the portable path is already the native one here")
    if not shutil.which(compiler.split()[0]):
        absent("clang", f"{compiler} is not installed")
    monkeypatch.setenv("CC", compiler)
    assert check("cpu", "vector", seed)


@pytest.mark.slow
def test_oclgrind_finds_no_race_and_no_access_out_of_bounds():
    code = """
from fuzz.ragged import check
for seed in (1, 6, 9, 12, 14):
    print(check("opencl", "simt", seed, work=2100, most_threads=32))
"""
    complaints, designs = oclgrind(code)
    assert complaints == ""
    assert all(word in designs for word in ("size=", "splits=", "vectors=", "terms="))


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(tool, monkeypatch):
    need_device("cuda")
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    sanitize(tool, "fuzz.ragged", "cuda", "simt", "100", "18")


@pytest.mark.parametrize(("seed", "capability"), [(1, 90), (2, 90), (3, 75), (4, 80), (8, 90)])
def test_the_kernels_compile_for_cuda(seed, capability):
    need_module("cuda.bindings.nvrtc", "nvrtc")
    from tilewright.runtime import nvrtc

    rng = random.Random(seed)
    case = random_case(rng, DTYPES[seed % len(DTYPES)], 100_000)
    engine = engine_of(case, uploaded(case, "cpu")[1], replace(H100, capability=capability), "simt")
    assert nvrtc.cubin(engine.kernel(random_design(rng, engine, 256)), f"sm_{capability}")[:4] == b"\x7fELF"


def described(shapes, a_js, info):
    """The classes and the engine of a plan over memory that is never touched."""
    heights, widths = np.transpose(shapes)
    a, x, y = (
        RaggedArray.from_buffer(np.empty(sizes.prod(1).sum(), "f4"), shapes=sizes)
        for sizes in (np.array(shapes), widths[:, None], heights[a_js, None])
    )
    problem = gathered({"A": a, "X": x, "Y": y, "Y_in": y}, a_js, a_js, (1, 0, 0)).problem
    classes = classified(problem)
    return problem, classes, engine_for(problem, [each.geometry for each in classes], info, None, None)[0]


def test_each_class_of_geometry_gets_a_design_of_its_own():
    shapes = [(100, 1), (1, 128), (4, 1 << 22), (512, 512), (256, 1024)]
    _, classes, engine = described(shapes, [0, 1, 2, 3, 4, 4, 4, 4], H100)
    names = {str(each.geometry): t.name for each, t in zip(classes, engine.guesses()[0].tilings, strict=True)}
    assert [names[f"{m} x {n}"] for m, n in shapes] == ["scale", "dot", "split", "group", "shared"]


def test_many_shapes_fold_into_a_few_classes_whose_designs_can_all_run():
    shapes = np.round(300 ** np.random.default_rng(0).random((2000, 2))).astype(int)
    for info in (H100, open_device("cpu").info):
        _, classes, engine = described(shapes, np.arange(len(shapes)), info)
        assert len(classes) == MAX_CLASSES
        assert sorted(np.concatenate([each.members for each in classes])) == list(range(len(shapes)))
        assert all(engine.prune_reason(each) is None for each in engine.guesses())
        assert all(Design.parse(str(each)) == each for each in engine.guesses())


SIZES = st.sampled_from([1, 2, 3, 8, 20, 100, 768, 5000, 1 << 20])
SMALL_GPU = replace(H100, kind="opencl", capability=0, units=6, block_threads=256, shared_bytes=32 << 10)


@settings(max_examples=400)
@given(
    st.tuples(SIZES, SIZES, SIZES | st.just(0), st.sampled_from([0, 1, 1, 3, 500])),
    st.tuples(st.booleans(), st.booleans(), st.sampled_from([1.0, 1.5, 8.0])),
    st.sampled_from([None, *DESIGNS]),
    st.sampled_from([None, None, 1, 2, 32, 256, 1024]),
    st.sampled_from(DTYPES),
    st.sampled_from([H100, SMALL_GPU, DeviceInfo("cpu", "cpu", "any", 16, 1 << 34, vector_bytes=32)]),
)
def test_the_first_guess_can_run_whatever_the_shapes_and_pins(sizes, layout, name, size, dtypes, info):
    assume((size or 1) == 1 or (name not in ("thread", "scale") and (size <= 256 or info != SMALL_GPU)))
    outputs, height, width, terms = sizes
    extents = (Size(each, each, each) for each in (height, width * bool(terms), terms))
    geometry = Geometry(outputs, *extents, (height,), outputs * height * (width * terms + 4), *layout)
    problem = Problem(*[None] * 5, (1.0, 0.0, 0.0), tuple(map(np.dtype, dtypes)))
    engine = engine_for(problem, [geometry], info, name, size)[0]
    design = engine.guesses()[0]
    assert engine.prune_reason(design) is None
    assert (design.tilings[0].name, design.tilings[0].size) == (name or ANY, size or ANY)


def test_threads_get_equal_work_from_unequal_products():
    shapes = [(3000, 1000), *[(10, 10)] * 5000, (2, 500_000)]
    problem, classes, engine = described(
        shapes, np.arange(len(shapes)), replace(open_device("cpu").info, units=8)
    )
    design = engine.guesses()[0]
    tables = engine.tables(design, problem, classes)
    ranges = engine.launch(design, tables, (0, 0)).args[-4]
    loads = sum(
        np.diff(np.r_[0, s.costs.cumsum()][cuts]) for s, cuts in zip(tables.sections, ranges, strict=True)
    )
    assert len(loads) == 8
    assert loads.max() < 1.1 * loads.mean()


def test_classes_that_take_turns_cover_every_output(device):
    """Enough work for several rounds on a GPU, and for prefetching on a CPU."""
    rng = np.random.default_rng(0)
    count = 20_000 if device == "cuda" else 1500
    mats = [rng.integers(-3, 4, shape).astype("f4") for shape in [(64, 100), (30, 8)] * 8]
    a_js, xs = rng.integers(0, len(mats), count), [rng.integers(-3, 4, n).astype("f4") for n in (100, 8)]
    a, x, y = (RaggedArray(each, device) for each in (mats, xs, [mats[j][:, 0] for j in a_js]))
    plan_gemv(1, a, a_js, x, a_js % 2, 0, y, budget=0, design="group")()
    np.testing.assert_array_equal(
        np.concatenate(y.to_host()), np.concatenate([mats[j] @ xs[j % 2] for j in a_js])
    )
