import platform
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from helpers.fencing import GUARD, assert_same, fenced
from helpers.support import absent
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tilewright.core.errors import DeviceMissingError
from tilewright.gemm.engines.case import Kind, Tile, Variant
from tilewright.gemm.engines.cpu.engine import Cpu
from tilewright.gemm.operand import DTYPES, FLOATS, Operand
from tilewright.gemm.problem import Problem
from tilewright.gemm.spelling import description_of, paddings, parse_description
from tilewright.runtime.cpu import CpuDevice

PADDINGS = [(kind, repacks) for kind in (Kind.BASIC, Kind.OPTIMIZED) for repacks in kind.repack_choices]


def problem_of(sizes, layouts="rrr", dtype="fp32", out=None):
    names = ["row" if letter == "r" else "column" for letter in layouts]
    return Problem(*sizes, *map(Operand, (dtype, dtype, out or dtype), names))


def engine_of(problem, threads=2, vector_bytes=None):
    info = CpuDevice(threads).info
    return Cpu(problem, replace(info, vector_bytes=vector_bytes or info.vector_bytes))


def case_of(engine, tile=(32, 64, 32), step=None, swizzle=(1, 0), padding="", **options):
    kind = Kind.OPTIMIZED if padding else Kind.BASIC
    variant = Variant(kind, engine.problem.operands, paddings(kind)[padding])
    return engine.case(variant, Tile(*tile), step or tile[2], swizzle, **options)


def multiply(engine, case, a, b, at_end=True):
    """Twice, since the second call finds the first one's scratch."""
    problem = engine.problem
    assert engine.prune_reason(case) is None
    program = CpuDevice().prepare(engine.launches(case))
    left, right = fenced(a, at_end, problem.a.by_row), fenced(b, at_end, problem.b.by_row)
    results = np.full((2, problem.m * problem.n + 2 * GUARD + 1), -77, problem.c.numpy)
    for result in results:
        program(None, left.ctypes.data, right.ctypes.data, result[GUARD + 1 :].ctypes.data, 0, 0, problem.m)
    assert results[0].tobytes() == results[1].tobytes()
    before, c, after = np.split(results[0], [GUARD + 1, -GUARD])
    assert (before == -77).all()
    assert (after == -77).all()
    return c.reshape(problem.shapes[2], order="C" if problem.c.by_row else "F")


def assert_exact(engine, case, seed=0, specials=False):
    """Sums of small whole numbers are exact in float32 but not in 16 bits, so C is rounded just once."""
    problem, rng = engine.problem, np.random.default_rng(seed)
    a, b = (rng.integers(-31, 32, shape).astype(np.float64) for shape in problem.shapes[:2])
    for matrix in (a, b) * specials:
        matrix.flat[rng.integers(matrix.size)] = rng.choice([np.nan, np.inf, -np.inf])
    with np.errstate(all="ignore"):
        expected = np.einsum("ik,kj->ij", a, b).astype(problem.c.numpy)
    narrow = (matrix.astype(problem.a.numpy) for matrix in (a, b))
    assert_same(multiply(engine, case, *narrow, at_end=seed % 4 > 0), expected)


def assert_exact_for_any_tiling(layouts, dtype, out, vector_bytes, options, examples=120):
    # A side of 1 changes the layouts that the kernel is built for, unless they are these.
    seen = layouts[1::-1] + layouts[2] if options.get("swap") else layouts
    usual = {(0, 0): "rrr", (1, 0): "ccc", (0, 1): "rcr", (1, 1): "crc"}
    least = 1 if seen == usual[options.get("swap", 0), options.get("dot", 0)] else 2
    size = st.integers(least, 9) | st.integers(least, 150)
    side = st.integers(1, 20) | st.integers(1, 200) | st.just(65536)

    @settings(max_examples=examples)
    @given(st.tuples(size, size, size), st.tuples(side, side, side), st.integers(0, 1000), st.data())
    def check(sizes, tile, seed, data):
        def pick(*choices):
            return data.draw(st.sampled_from(choices))

        engine = engine_of(problem_of(sizes, layouts, dtype, out), pick(1, 2, 3, 7), vector_bytes)
        step, swizzle = min(pick(tile[2], 1, 5, 16, 37), tile[2]), (pick(1, 2, 3, 100), pick(0, 1))
        # What needs no new binary: the broadcast operand may be unpacked, and what is packed repacked.
        unpacked = options.get("unpacked", 0) | pick(0, 1 + options.get("swap", 0))
        wishes = {"unpacked": unpacked, "padding": pick("", *paddings(Kind.OPTIMIZED))}
        wishes |= {"prefetch": pick(0, 1, 2), "split": pick(1, 1, 2, 5), "step": step}
        chosen = dict(options)
        for name, value in wishes.items():
            if not engine.prune_reason(case_of(engine, tile, swizzle=swizzle, **chosen | {name: value})):
                chosen[name] = value
        case = case_of(engine, tile, swizzle=swizzle, **chosen)
        assume(not engine.prune_reason(case))
        assert_exact(engine, case, seed, specials=pick(False, True))

    check()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("layouts", "dtype", "out", "vector_bytes", "options"),
    [
        ("rrr", "fp32", "fp32", None, {}),
        ("rrr", "fp32", "fp32", None, {"unpacked": 2, "rows": 4, "vectors": 3}),
        ("ccc", "fp16", "fp16", None, {"swap": 1, "unpacked": 1, "rows": 3}),
        ("ccr", "fp32", "fp32", None, {"rows": 5, "lookahead": 8}),
        ("crc", "bf16", "bf16", None, {"rows": 13, "vectors": 1}),
        ("rcr", "fp32", "fp32", None, {"dot": 1, "rows": 4, "vectors": 3}),
        ("rcc", "bf16", "fp32", None, {"swap": 1, "dot": 1}),
        ("rrc", "fp16", "fp32", 16, {"swap": 1}),
        ("crr", "fp32", "fp32", 16, {"unpacked": 2, "rows": 3}),
        ("rcr", "fp32", "fp32", 64, {"rows": 2, "vectors": 1}),
        ("rcr", "fp16", "fp16", 64, {"dot": 1, "rows": 2, "vectors": 1}),
    ],
)
def test_any_tiling_gives_the_exact_product(layouts, dtype, out, vector_bytes, options):
    assert_exact_for_any_tiling(layouts, dtype, out, vector_bytes, options, examples=70)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("compiler", "dtype", "options"),
    [("clang", "fp16", {}), ("clang", "bf16", {"dot": 1}), ("cc -mno-avx", "bf16", {"rows": 3})],
)
def test_other_compilers_and_processors(compiler, dtype, options, monkeypatch):
    if compiler != "clang" and platform.machine() != "x86_64":
        pytest.skip("only x86 has AVX to turn off")
    monkeypatch.setenv("CC", compiler)
    try:
        CpuDevice()
    except DeviceMissingError as error:
        absent("clang", str(error))
    layouts = "rcr" if "dot" in options else "ccr"
    assert_exact_for_any_tiling(layouts, dtype, dtype, None, options, examples=25)


@pytest.mark.parametrize("vector_bytes", [None, 16])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_every_code_is_read_exactly_and_rounded_to_nearest_even(dtype, vector_bytes):
    codes = np.arange(1 << 16, dtype=np.uint16).view(DTYPES[dtype])
    # Each code, scaled into the subnormals and past the largest; then with a share of the way to the next.
    weights = [(1, 0), (0.5, 0), (2**-9, 0), (3, 0), (0.5, 0.5), (0.75, 0.25), (0.25, 0.75), (1, 2**-11)]
    a, b = np.array(weights).astype(codes.dtype), np.stack([codes, np.roll(codes, 1)])
    engine = engine_of(problem_of((len(a), b.shape[1], 2), dtype=dtype), vector_bytes=vector_bytes)
    with np.errstate(all="ignore"):
        exact = np.einsum("ik,kj->ij", a.astype(np.float64), b.astype(np.float64))
        expected = exact.astype(np.float32).astype(codes.dtype)
        assert_same(multiply(engine, case_of(engine, (8, 4096, 2), rows=1, vectors=1), a, b), expected)


def test_sums_of_random_numbers_are_close_and_the_same_with_any_threads():
    problem, rng = problem_of((70, 90, 3000)), np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, np.float32) for shape in problem.shapes[:2])
    engines = [engine_of(problem, threads) for threads in (1, 5)]
    one, five = (multiply(engine, case_of(engine, split=3), a, b) for engine in engines)
    assert_same(one, five)
    np.testing.assert_allclose(one, a.astype(np.float64) @ b, atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("sizes", "layouts"),
    [((1, 1, 1), "ccc"), ((1, 300, 70), "ccc"), ((300, 1, 70), "crr"), ((2, 3, 30_000), "rcr")],
)
def test_the_most_promising_case_multiplies_vectors_and_long_sums(sizes, layouts):
    engine = engine_of(problem_of(sizes, layouts), threads=4)
    case = min(engine.cases(Variant(Kind.BASIC, engine.problem.operands)), key=engine.estimate)
    assert_exact(engine, case, seed=1)
    assert (engine.options(case)["split"] > 1) == (sizes[2] > 1000)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.tuples(*[st.sampled_from([1, 2, 7, 35, 129, 1000, 4096, 100_003])] * 3),
    st.text("rc", min_size=3, max_size=3),
    st.sampled_from(FLOATS),
    st.sampled_from([1, 2, 6, 64]),
    st.sampled_from([16, 32, 64]),
)
def test_every_variant_has_a_small_space_that_can_run(sizes, layouts, dtype, threads, vector_bytes):
    problem = problem_of(sizes, layouts, dtype)
    engine = Cpu(problem, replace(engine_of(problem, threads, vector_bytes).device, memory=1 << 40))
    for kind, repacks in PADDINGS:
        cases = list(engine.cases(Variant(kind, problem.operands, repacks)))
        assert 0 < len(cases) <= 200
        assert not any(map(engine.prune_reason, cases))
        assert all(
            parse_description(description_of(case)) == case and engine.estimate(case) > 0 for case in cases
        )


def test_a_users_tilings_share_one_binary():
    engine = engine_of(problem_of((256, 512, 1024), dtype="fp16"))
    tilings = product(range(32, 129, 16), range(128, 257, 16), range(128, 257, 16), (32, 48, 64))
    cases = [engine.complete(case_of(engine, tile, step, (3, 0))) for *tile, step in tilings]
    assert len(cases) == 1701
    assert not any(case.options or engine.prune_reason(case) for case in cases)
    assert len({launch.kernel for case in cases for launch in engine.launches(case)}) == 1


def test_a_tile_larger_than_the_matrix_takes_no_more_scratch():
    engine = engine_of(problem_of((20, 30, 40)))
    fitted, huge = (engine.launches(case_of(engine, tile))[0] for tile in ((20, 30, 40), (65536,) * 3))
    assert huge.args[1:] == fitted.args[1:]


@pytest.mark.parametrize(
    ("layouts", "dtype", "options", "reason"),
    [
        ("rrr", "fp32", {"rows": 0}, "rows must be from 1"),
        ("rrr", "fp32", {"swap": 2}, "swap must be from 0 to 1"),
        ("rrr", "fp32", {"rows": 16, "vectors": 8}, "registers"),
        ("rrr", "fp32", {"split": 5}, "more parts"),
        ("rrr", "fp32", {"dot": 1}, "contiguous in k"),
        ("rcr", "fp32", {"dot": 1, "padding": "padding_ab"}, "in place"),
        ("rcr", "fp32", {"dot": 1, "tile": (8, 8, 3)}, "at least a vector"),
        ("rcr", "fp32", {"unpacked": 2}, "cannot be unpacked"),
        ("rcr", "fp32", {"prefetch": 2}, "prefetch 2"),
        ("rrr", "fp32", {"unpacked": 2, "prefetch": 1}, "prefetch 1"),
        ("rrr", "fp32", {"unpacked": 2, "lookahead": 8}, "lookahead"),
        ("rrr", "fp32", {"unpacked": 3, "step": 8}, "must equal"),
        ("rrr", "fp32", {"unpacked": 1, "padding": "padding_a_only"}, "both unpacked and repacked"),
        ("rrr", "fp16", {"unpacked": 1}, "only in fp32"),
    ],
)
def test_what_cannot_run_is_refused(layouts, dtype, options, reason):
    engine = engine_of(problem_of((100, 100, 100), layouts, dtype))
    assert reason in engine.prune_reason(case_of(engine, **options))
