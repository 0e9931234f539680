"""The CPU kernel's epilogues, groups, integers, blocks and shrinking m."""

import platform
import random
import subprocess
import time
from dataclasses import replace

import numpy as np
import pytest
from fuzz.gemm import codes_of
from helpers.fencing import GUARD, assert_same, fenced
from helpers.support import absent

from tilewright.core.errors import DeviceMissingError
from tilewright.gemm.engines.case import Case, Kind, Tile, Variant
from tilewright.gemm.engines.cpu.engine import Cpu
from tilewright.gemm.operand import DTYPES, FLOATS
from tilewright.gemm.problem import TYPE_CODES
from tilewright.gemm.spelling import description_of, paddings, parse_description, parse_operand
from tilewright.runtime.cpu import CpuDevice

KIND_OF = {kind.base: kind for kind in Kind}
POISON = 0x4B
# As on processors with VNNI. Where the compiler's target lacks it, plain C stands in for the instruction.
VNNI, NO_VNNI = {"vnni": True}, {"vnni": False}


def problem_of(kind, operands, sizes, groups=1, listed=()):
    return kind.problem(sizes, [parse_operand(text, "") for text in operands.split()], groups, listed)


def engine_of(problem, threads=2, **facts):
    return Cpu(problem, replace(CpuDevice(threads).info, **facts))


def case_of(engine, tile=(32, 64, 32), step=None, swizzle=(1, 0), padding="", **options):
    kind = KIND_OF[Kind.of(engine.problem)]
    variant = Variant(kind, engine.problem.operands, paddings(kind)[padding] if padding else (False, False))
    return engine.case(variant, Tile(*tile), step or tile[2], swizzle, **options)


def program_of(engine, case):
    assert engine.prune_reason(case) is None
    return CpuDevice().prepare(engine.launches(case))


def places(operand, shape):
    """Of each element, and the size of the whole."""
    s = operand.storage(shape)
    line, along = np.indices(shape)[:: 1 if operand.by_row else -1]
    piece = max(s.piece, 1)
    blocks = line // s.group * s.group_stride + along // piece * s.piece_stride
    return blocks + line % s.group * piece + along % piece, s.size


def stored(matrix, operand):
    """Its padding is NaNs, or the integers whose bits are all set."""
    where, size = places(operand, matrix.shape)
    flat = np.full(size * operand.itemsize, 0xFF, np.uint8).view(operand.numpy)
    flat[where] = matrix.astype(operand.numpy)
    return flat


class Output:
    def __init__(self, operand, shape):
        self.where, size = places(operand, shape)
        self.whole = np.full((size + 2 * GUARD + 1) * operand.itemsize, POISON, np.uint8).view(operand.numpy)
        self.address = self.whole[GUARD + 1 :].ctypes.data

    def read(self):
        before, inside, after = np.split(self.whole.copy(), [GUARD + 1, -GUARD])
        assert (np.concatenate([before, after]).view(np.uint8) == POISON).all()
        matrix = inside[self.where]
        inside[self.where] = 0
        assert not inside.view(np.uint8).any(), "the padding is not zeros"
        return matrix


def values(rng, operand, shape):
    """Their sums are exact."""
    if operand.dtype in FLOATS:
        return rng.integers(-15, 16, shape) / 16
    return rng.integers(0, 256, shape, np.uint8).view(operand.numpy).astype(np.float64)


def run(program, problem, a, bs, first=None, second=None, at_end=True):
    """`bs` has each group's B."""
    flat = stored(a, problem.a), np.concatenate([stored(b, problem.b) for b in bs]), first, second
    arrays = [None if each is None else fenced(each, at_end) for each in flat]
    left, right, *vectors = (0 if each is None else each.ctypes.data for each in arrays)
    is_sliced = Kind.of(problem) is Kind.SLICED
    codes = codes_of(first, second) << (0 if is_sliced else 4)
    c = Output(problem.c, (len(a), problem.n))
    program(
        None,
        left,
        right,
        c.address,
        vectors[0] if is_sliced else 0,
        codes,
        len(a),
        *vectors[: len(problem.extras)],
    )
    return c.read()


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def assert_rounded(actual, expected, error):
    """Rounding keeps order, so the result lies between its two limits, rounded."""
    with np.errstate(over="ignore"):
        low, high = ((expected + each).astype(np.float32).astype(actual.dtype) for each in (-error, error))
    assert ((low <= actual) & (actual <= high)).all()


def check_single(program, problem, rng):
    m = rng.choice([problem.m, rng.integers(problem.m) + 1]) if problem.m_may_shrink else problem.m
    a, b = values(rng, problem.a, (m, problem.k)), values(rng, problem.b, (problem.k, problem.n))
    first, second = (
        rng.uniform(-1, 1, size).astype(DTYPES[rng.choice(FLOATS)]) if rng.random() < 0.8 else None
        for size in (problem.n, m)
    )
    given = {Kind.BASIC: (), Kind.GELU: (first,), Kind.SCALED: (first, second)}[Kind.of(problem)]
    c, sums = run(program, problem, a, [b], *given, at_end=rng.random() < 0.8), a @ b
    if Kind.of(problem) == Kind.GELU:
        x = sums if first is None else sums + first.astype(np.float64)
        assert_rounded(c, gelu(x), 2.0**-21 * np.abs(x) + 1e-12)
    elif Kind.of(problem) == Kind.SCALED:
        sums *= 1 if first is None else first.astype(np.float64)
        sums *= 1 if second is None else second.astype(np.float64)[:, None]
        assert_rounded(c, sums, 2.0**-22 * np.abs(sums))
    else:
        assert_same(c, sums.astype(problem.c.numpy))


def check_sliced(program, problem, rng):
    m = rng.choice([problem.m, rng.integers(problem.m) + 1]) if problem.m_may_shrink else problem.m
    a = values(rng, problem.a, (m, problem.k))
    bs = values(rng, problem.b, (problem.groups, problem.k, problem.n))
    if not problem.integer:
        bs[rng.integers(problem.groups)] = np.nan
    ends = rng.integers(-2, m + 3, problem.groups).astype(rng.choice(["int32", "int64"]))
    if rng.random() < 0.7:
        ends.sort()
    if rng.random() < 0.3:
        ends[rng.integers(problem.groups)] = rng.choice([np.iinfo(ends.dtype).min, np.iinfo(ends.dtype).max])
    expected, begin = np.zeros((m, problem.n)), 0
    for b, end in zip(bs, ends.tolist(), strict=True):
        end = min(max(end, begin), m)
        expected[begin:end], begin = a[begin:end] @ b, end
    assert_same(
        run(program, problem, a, bs, ends, at_end=rng.random() < 0.8), expected.astype(problem.c.numpy)
    )


def check_listed(program, problem, rng):
    count = rng.integers(problem.groups + 1)
    sizes = rng.integers(0, rng.choice([3, 20, 100, 300], (count, 3), p=[0.3, 0.35, 0.3, 0.05])).tolist()
    pairs = [(values(rng, problem.a, (m, k)), values(rng, problem.b, (k, n))) for m, n, k in sizes]
    inputs = [
        [fenced(stored(*each), True) for each in zip(pair, problem.operands, strict=False)] for pair in pairs
    ]
    outputs = [Output(problem.c, (m, n)) for m, n, _ in sizes]
    # Null, or anywhere.
    bases = rng.integers(0, 1 << 40, 3) * rng.integers(2)
    table = np.zeros((count, 6), np.int64)
    for row, (a, b), c, own in zip(table, inputs, outputs, sizes, strict=True):
        row[:] = *([a.ctypes.data, b.ctypes.data, c.address] - bases), *own
    table = fenced(table, True)
    program(None, *bases.tolist(), table.ctypes.data, 0, count)
    for (a, b), c in zip(pairs, outputs, strict=True):
        assert_same(c.read(), (a @ b).astype(problem.c.numpy))


def check(engine, case, seed=0):
    """Twice, since the second call finds the first one's scratch."""
    program, rng = program_of(engine, case), np.random.default_rng(seed)
    one = {Kind.SLICED: check_sliced, Kind.LISTED: check_listed}.get(Kind.of(engine.problem), check_single)
    for _ in range(2):
        one(program, engine.problem, rng)


def check_any_tiling(kind, operands, facts, options, examples, seed=0):
    """They share one binary, so no side is 1, which would change the layouts that it is built for."""
    chance, ran = random.Random(seed), 0
    pick = chance.choice
    for _ in range(20 * examples):
        sizes = [chance.randint(2, pick([9, 70, 200])) for _ in "mnk"]
        sizes[2] = -(-sizes[2] // (unit := pick([1, 4]))) * unit
        groups = pick([1, 2, 5, 20]) if kind in (Kind.SLICED, Kind.LISTED) else 1
        engine = engine_of(problem_of(kind, operands, sizes, groups), pick([1, 2, 3, 7]), **facts)
        tile = [pick([chance.randint(1, 20), chance.randint(1, 200), 16, 64, 65536]) for _ in "mnk"]
        wishes = {
            "unpacked": options.get("unpacked", 0) | pick([0, 1 + options.get("swap", 0)]),
            "padding": pick(tuple(paddings(KIND_OF[kind])) + ("",) * (kind != Kind.BASIC)),
            "prefetch": pick([0, 1, 2]),
            "split": pick([1, 1, 2, 5]),
            "step": min(pick([tile[2], 1, 5, 16, 37, 70]), tile[2]),
        }
        chosen = {"swizzle": (pick([1, 2, 3, 100]), pick([0, 1])), **options}
        for name, value in wishes.items():
            if not engine.prune_reason(case_of(engine, tile, **chosen | {name: value})):
                chosen[name] = value
        if not engine.prune_reason(case := case_of(engine, tile, **chosen)):
            print(engine.problem, engine.device.units, description_of(case))
            check(engine, case, chance.getrandbits(32))
            if (ran := ran + 1) == examples:
                break
    return ran


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("kind", "operands", "facts", "options"),
    [
        (Kind.BASIC, "fp32:row fp32:row fp32:row", {}, {}),
        (Kind.GELU, "fp32:row fp32:row fp32:row", {}, {}),
        (Kind.GELU, "bf16:row bf16:nZ bf16:row", {}, {"swap": 1, "rows": 3}),
        (Kind.GELU, "fp16:row fp16:column fp16:zN", {}, {"dot": 1, "rows": 3}),
        (Kind.SCALED, "int8:row int8:column fp16:row", {}, {}),
        (Kind.SCALED, "u8:row u8:column bf16:row", VNNI, {"swap": 1, "dot": 1, "rows": 2}),
        (Kind.BASIC, "int8:column int8:row int32:column", VNNI, {"unpacked": 2, "rows": 3, "vectors": 1}),
        (Kind.BASIC, "u8:zZ int8:zN int32:nN", NO_VNNI | {"vector_bytes": 16}, {"rows": 3}),
        (Kind.BASIC, "fp32:nZ fp32:zZ fp32:zN", {"vector_bytes": 64}, {"rows": 2, "vectors": 1}),
        (
            Kind.BASIC,
            "fp32:padding_row_major:5x7 fp32:padding_column_major:1x3 fp32:padding_row_major:3x20",
            {},
            {"rows": 3},
        ),
        (Kind.SLICED, "fp32:row fp32:row fp32:row", {}, {}),
        (Kind.SLICED, "fp16:zN fp16:padding_row_major:24x32 fp16:zZ", {}, {"unpacked": 2, "rows": 3}),
        (Kind.SLICED, "int8:row u8:column int32:row", VNNI, {"swap": 1, "rows": 2, "vectors": 1}),
        (Kind.LISTED, "fp32:row fp32:row fp32:row", {}, {"unpacked": 2, "rows": 4}),
        (Kind.LISTED, "bf16:column bf16:row fp32:column", {}, {"swap": 1, "rows": 3}),
        (Kind.LISTED, "int8:row u8:column int32:row", NO_VNNI, {"dot": 1, "rows": 3}),
    ],
)
def test_any_tiling_of_any_form_is_right(kind, operands, facts, options):
    assert check_any_tiling(kind, operands, facts, options, 40) == 40


def test_clang_builds_the_integers_and_the_groups(monkeypatch):
    monkeypatch.setenv("CC", "clang")
    try:
        CpuDevice()
    except DeviceMissingError as error:
        absent("clang", str(error))
    assert check_any_tiling(Kind.SLICED, "int8:row int8:zN int32:row", {}, {"rows": 3}, 15) == 15


@pytest.mark.parametrize(
    ("operands", "facts", "options"),
    [
        ("int8:column int8:row int32:column", VNNI, {"unpacked": 2, "rows": 3, "vectors": 1}),
        ("u8:row u8:column int32:row", {}, {"rows": 2, "vectors": 1}),
        ("u8:zZ int8:zN int32:nN", NO_VNNI | {"vector_bytes": 16}, {"rows": 3}),
    ],
)
def test_extreme_integers_never_saturate_and_their_sums_wrap(operands, facts, options):
    problem = problem_of(Kind.BASIC, operands, (2, 2, 140_001))
    of_a, of_b = (np.iinfo(operand.numpy) for operand in problem.operands[:2])
    a = np.repeat([[of_a.min], [of_a.max]], problem.k, 1)
    b = np.repeat([[of_b.min, of_b.max]], problem.k, 0)
    engine = engine_of(problem, **facts)
    program = program_of(engine, case_of(engine, (2, 2, 4096), split=3, **options))
    assert np.abs(a @ b).max() > 1 << 31
    assert_same(run(program, problem, a, [b]), (a @ b).astype(np.int32))


@pytest.mark.parametrize("target", ["cascadelake", "alderlake"])
def test_processors_with_vnni_get_its_instruction(target):
    if platform.machine() != "x86_64":
        pytest.skip("VNNI is x86's")
    problem = problem_of(Kind.SCALED, "int8:row int8:row bf16:row", (64, 64, 64))
    engine = engine_of(problem, vnni=True, vector_bytes=64 if target == "cascadelake" else 32)
    [launch] = engine.launches(case_of(engine, rows=2, vectors=1))
    command = ["cc", f"-march={target}", "-O1", *launch.kernel.flags, "-S", "-o", "-", "-x", "c", "-"]
    done = subprocess.run(command, input=launch.kernel.source, capture_output=True, text=True)
    assert "vpdpbusd" in done.stdout, done.stderr


def test_gelu_is_close_everywhere_and_has_its_limits():
    largest = np.finfo(np.float32).max
    sizes = np.concatenate([np.linspace(0, 12, 20_001), np.geomspace(1e-44, largest, 2000)]).astype(
        np.float32
    )
    x = np.concatenate([sizes, -sizes, [np.inf, np.nan]])
    problem = problem_of(Kind.GELU, "fp32:row fp32:row fp32:row", (2, len(x), 2))
    engine = engine_of(problem)
    [c, _] = run(program_of(engine, case_of(engine)), problem, np.eye(2), [np.stack([x, np.zeros_like(x)])])
    assert (np.abs(c[:-2] - gelu(x[:-2])) <= 2.0**-22 * np.abs(x[:-2]) + 1e-44).all()
    assert (np.abs(c[x < -10]) < 1e-30).all()
    assert_same(c[-2:], x[-2:])


def test_the_most_groups_take_no_time_of_their_own():
    groups, rng = 65535, np.random.default_rng(0)
    problem = problem_of(Kind.SLICED, "fp32:row fp32:row fp32:row", (groups, 2, 3), groups)
    engine = engine_of(problem, threads=3)
    program = program_of(engine, case_of(engine))
    a, b = (rng.integers(-9, 10, shape).astype(np.float32) for shape in ((groups, 3), (groups, 3, 2)))
    ends, c = np.arange(1, groups + 1), np.empty((groups, 2), np.float32)
    start = time.process_time()
    program(None, *(each.ctypes.data for each in (a, b, c, ends)), TYPE_CODES["int64"], groups)
    assert time.process_time() - start < 0.5
    assert_same(c, np.einsum("gk,gkn->gn", a, b))


@pytest.mark.parametrize(
    ("kind", "operands"),
    [
        (Kind.GELU, "fp16:zN fp16:nZ fp16:zN"),
        (Kind.SCALED, "int8:row int8:column bf16:row"),
        (Kind.BASIC, "u8:column int8:padding_row_major:4096x1 int32:column"),
        (Kind.SLICED, "bf16:row bf16:row bf16:row"),
        (Kind.SLICED, "int8:row int8:zN int32:row"),
        (Kind.LISTED, "fp32:row fp32:column fp32:row"),
        (Kind.LISTED, "u8:column u8:row int32:column"),
    ],
)
def test_every_form_has_a_space_that_can_run_and_takes_a_bare_tiling(kind, operands):
    chance = random.Random(0)
    for sizes in (1, 1, 1), (7, 4096, 1000), (100_003, 129, 2), (4096, 1000, 4096):
        groups = chance.choice([1, 128, 65535]) if kind in (Kind.SLICED, Kind.LISTED) else 1
        problem = problem_of(kind, operands, sizes, groups)
        facts = {
            "vector_bytes": chance.choice([16, 32, 64]),
            "vnni": chance.random() < 0.5,
            "memory": 1 << 40,
        }
        engine = engine_of(problem, chance.choice([1, 2, 16]), **facts)
        for repacks in KIND_OF[kind].repack_choices:
            variant = Variant(KIND_OF[kind], problem.operands, repacks)
            cases, bare = (
                list(engine.cases(variant)),
                engine.complete(Case(variant, Tile(128, 256, 256), 64, (3, 0))),
            )
            repacked = [each for each, does in zip(problem.operands, variant.repacks, strict=False) if does]
            useless = any(problem.grouped or each.blocked for each in repacked)
            assert bool(cases) == (engine.prune_reason(bare) is None) == (not useless)
            assert len(cases) <= 200
            assert not any(map(engine.prune_reason, cases))
            assert all(
                parse_description(description_of(case)) == case and engine.estimate(case) > 0
                for case in cases
            )


def test_a_lists_scratch_does_not_grow_with_its_products():
    small, large = (
        engine_of(problem_of(Kind.LISTED, "fp32:row fp32:row fp32:row", (size,) * 3, 8)) for size in (1, 9000)
    )
    assert small.launches(case_of(small))[0].args[1:] == large.launches(case_of(large))[0].args[1:]


@pytest.mark.parametrize(
    ("kind", "operands", "options", "reason"),
    [
        (Kind.SLICED, "fp32:row fp32:row fp32:row", {"split": 2}, "k is not split"),
        (Kind.SLICED, "fp32:row fp32:row fp32:row", {"padding": "padding_ab"}, "is repacked"),
        (Kind.GELU, "fp32:row fp32:zN fp32:row", {"padding": "padding_b_only"}, "is repacked"),
        (Kind.GELU, "fp32:zN fp32:row fp32:row", {"unpacked": 1}, "not from blocks"),
        (Kind.GELU, "fp32:row fp32:nZ fp32:row", {"dot": 1}, "no blocks"),
        (Kind.GELU, "fp32:row fp32:zN fp32:row", {"prefetch": 2}, "prefetch 2"),
        (Kind.GELU, "fp32:row fp32:padding_row_major:8x6 fp32:row", {"unpacked": 2}, "two blocks"),
        (Kind.GELU, "fp16:row fp16:zN fp16:row", {"unpacked": 2, "tile": (8, 18, 8)}, "whole vectors"),
        (Kind.BASIC, "int8:row int8:row int32:row", {"unpacked": 1}, "whole fours"),
    ],
)
def test_what_a_form_or_a_layout_cannot_do_is_refused(kind, operands, options, reason):
    engine = engine_of(problem_of(kind, operands, (100, 100, 101)))
    assert reason in engine.prune_reason(case_of(engine, **options))
