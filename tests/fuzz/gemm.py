"""Random GEMM cases for the GPU kernels, and a check of one against NumPy.

PYTHONPATH=tests python -m fuzz.gemm DEVICE ENGINE FIRST_SEED COUNT
"""

import random
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np

from tilewright.gemm import pack, unpack
from tilewright.gemm.engines import Engines
from tilewright.gemm.engines.case import Kind, Tile, Variant
from tilewright.gemm.operand import DTYPES, FLOATS
from tilewright.gemm.problem import TYPE_CODES
from tilewright.gemm.spelling import description_of, operand_named
from tilewright.gemm.table import Table
from tilewright.runtime.registry import open_device

GUARD = 256
CHOICES = {
    "wgmma": {
        "m": (8, 16, 24, 48, 64, 64, 128, 128, 192, 256),
        "n": (8, 16, 40, 64, 64, 96, 128, 128, 208, 256),
        "k": (16, 32, 48, 64, 64, 128),
        "l0_k": (16, 32, 48, 64),
        "stages": (2, 3, 5),
        "groups": (1, 2, 3),
        "clusterm": (1, 1, 2, 3),
        "clustern": (1, 1, 2),
        "clusterk": (1, 1, 1, 2, 3, 4),
        "split": (1, 1, 1, 3),
        "swap": (0, 1),
        "prefetch": (0, 0, 1, 2),
        "inflight": (0, 0, 1, 2),
        "grain": (0, 0, 16, 32),
    },
    "mma": {
        "m": (16, 32, 48, 128),
        "n": (16, 64, 80, 128),
        "k": (16, 32, 48, 64),
        "l0_k": (16, 32),
        "stages": (1, 2, 3, 4),
        "warpsm": (1, 2, 3),
        "warpsn": (1, 2, 4),
        "split": (1, 1, 3),
    },
    "simt": {
        "m": (4, 16, 24, 32, 64),
        "n": (8, 16, 40, 64),
        "k": (3, 4, 8, 12, 16, 32),
        "l0_k": (1, 2, 3, 4, 8),
        "stages": (1, 2),
        "rows": (4, 8),
        "columns": (4, 8),
        "slices": (1, 1, 2, 3, 4),
        "split": (1, 1, 3),
    },
}


BLOCKED = "zN", "nZ", "zZ", "nN", "padding_row_major", "padding_column_major"


def random_operands(rng, kind, seed, floats, integers):
    if kind == Kind.SCALED or (integers and kind != Kind.GELU and rng.random() < 0.25):
        dtypes = *rng.choices(["int8", "u8"], k=2), rng.choice(FLOATS) if kind == Kind.SCALED else "int32"
    else:
        dtypes = (dtype := rng.choice(floats)), dtype, rng.choice([dtype, dtype, "fp32"])
    # Counted, so that every eight seeds in a row have every order.
    layouts = [("row", "column")[seed >> i & 1] for i in range(3)]
    layouts = [
        rng.choice(BLOCKED) if kind != Kind.LISTED and rng.random() < 0.2 else each for each in layouts
    ]
    block = rng.choice([(3, 5), (32, 64), (64, 32), (8, 16), (32, 96)])
    return tuple(operand_named(dtype, layout, block) for dtype, layout in zip(dtypes, layouts, strict=True))


def random_problem(rng, kind, operands, largest):
    def size(unit):
        few = [1, rng.randint(2, 40), rng.randint(40, largest)] if unit == 1 else []
        return rng.choice([*few, max(unit, 8) * rng.randint(1, max(1, largest // max(unit, 8)))])

    unit, groups = rng.choice([1, 1, 16, 96]), rng.choice([1, 2, 5, 33, 70] if largest > 50 else [1, 3])
    if kind != Kind.LISTED:
        return kind.problem((size(1), size(unit), size(unit)), operands, groups if kind == Kind.SLICED else 1)
    listed = [tuple(size(unit) * (not i or rng.random() < 0.9) for _ in "mnk") for i in range(groups)]
    return kind.problem(tuple(map(max, zip(*listed, strict=True))), operands, groups, tuple(listed))


def random_case(engine, seed, device, largest):
    rng = random.Random(f"{engine} {seed}")
    only_fp32 = engine == "simt" and device.kind == "cuda" and device.capability >= 80
    floats = ["fp32"] if only_fp32 else FLOATS if engine == "simt" else ["fp16", "bf16"]
    kinds = [kind for kind in Kind if kind is not Kind.BATCHED and not (only_fp32 and kind is Kind.SCALED)]
    kind = kinds[seed % len(kinds)]
    while True:
        operands = random_operands(rng, kind.base, seed // len(kinds) + seed, floats, not only_fp32)
        problem = random_problem(rng, kind.base, operands, largest)
        engines = Engines(problem, device)
        for _ in range(60):
            picked = {name: rng.choice(values) for name, values in CHOICES[engine].items()}
            if problem.grouped:
                picked = {name: value for name, value in picked.items() if name not in ("split", "clusterk")}
            variant, deep = Variant(kind, operands, rng.choice(kind.repack_choices)), 1 + problem.integer
            tile = Tile(picked.pop("m"), picked.pop("n"), deep * picked.pop("k"))
            swizzle = rng.randint(1, 5), rng.randint(0, 1)
            case = engines.by_name[engine].case(variant, tile, deep * picked.pop("l0_k"), swizzle, **picked)
            if not engines.prune_reason(case):
                return problem, case
        seed += rng.random() < 0.2


def random_matrix(rng, shape, operand):
    if operand.itemsize == 1:
        return rng.integers(0, 256, shape, np.uint8).view(operand.numpy)
    return rng.standard_normal(shape, np.float32).astype(operand.numpy)


def matrices(problem, seed=0):
    """A and B, each in its layout."""
    rng = np.random.default_rng(seed)
    return [
        np.asarray(random_matrix(rng, shape, operand), order="C" if operand.by_row else "F")
        for operand, shape in zip((problem.a, problem.b), problem.shapes, strict=False)
    ]


def assert_gemm(c, a, b, gelu=False, bias=0.0, scale=1.0):
    """c is NumPy's float64 result to rounding, with its NaNs and infinities in the same places."""
    integer = np.asarray(a).dtype.kind in "iu"
    a, b, got, bias, scale = (np.asarray(each).astype(np.float64) for each in (a, b, c, bias, scale))
    assert got.shape == (len(a), b.shape[1])
    with np.errstate(invalid="ignore"):
        exact = a @ b + bias
        error = 2e-6 * (np.abs(a) @ np.abs(b) + np.abs(bias))
        if integer:
            exact = exact.astype(np.int64).astype(np.int32) if c.dtype == np.int32 else exact * scale
            error = 3e-7 * np.abs(exact)
        if gelu:
            exact = 0.5 * exact * (1 + np.tanh((2 / np.pi) ** 0.5 * (exact + 0.044715 * exact**3)))
    if c.dtype == np.int32:
        return np.testing.assert_array_equal(got, exact)
    with np.errstate(over="ignore"):
        exact = np.where(np.isinf(rounded := exact.astype(c.dtype)) & np.isinf(got), rounded, exact)
    finite = np.isfinite(exact)
    # At minus infinity GELU's formula gives a NaN, and its limit is 0.
    same = ~finite & ~(gelu & np.isnan(exact) & (np.abs(got) < 1e-12))
    np.testing.assert_array_equal(got[same], exact[same])
    got, exact, error = got[finite], exact[finite], error[finite]
    assert np.all(
        np.abs(got - exact) <= error + np.abs(exact) * float(ml_dtypes.finfo(c.dtype).eps) / 2 + 6e-8
    )
    return None


def stored(matrix, operand):
    """Flat, with all bits set in any padding."""
    flat, used = (
        pack(each, operand.layout, operand.block) for each in (matrix, np.ones(matrix.shape, matrix.dtype))
    )
    flat, used = (
        each.ravel() if operand.blocked or operand.by_row else each.swapaxes(-1, -2).ravel()
        for each in (flat, used)
    )
    flat.view(f"i{flat.itemsize}")[used == 0] = -1
    return flat


def codes_of(*arrays):
    return sum(TYPE_CODES[each.dtype.name] << 4 * i for i, each in enumerate(arrays) if each is not None)


def run(program, device, a, b, size, dtype, table=None, extras=(), count=0):
    """C, flat. All bits are set in it beforehand, and in a guard after every array."""
    c = np.full(size * dtype.itemsize, -1, np.int8)
    arrays = [
        np.append(np.array([] if each is None else each).ravel().view(np.int8), np.full(GUARD, -1, np.int8))
        for each in (a, b, c, table, *extras)
    ]
    buffers = [device.upload(each) for each in arrays]
    handles = [buffer.handle for buffer in buffers]
    program(device.stream, *handles[:4], codes_of(table, *extras), count, *handles[4:])
    device.read(buffers[2], arrays[2])
    assert (arrays[2][-GUARD:] == -1).all()
    return arrays[2][:-GUARD].view(dtype)


def check_list(program, device, problem, rng):
    table = Table.end_to_end(problem, problem.products)
    pairs = [
        (random_matrix(rng, (m, k), problem.a), random_matrix(rng, (k, n), problem.b))
        for m, n, k in problem.products
    ]
    inputs = [
        np.full(table.elements[i] * problem.a.itemsize, -1, np.int8).view(problem.operands[i].numpy)
        for i in (0, 1)
    ]
    for pair, starts in zip(pairs, table.starts, strict=True):
        for whole, matrix, start, operand in zip(inputs, pair, starts, problem.operands, strict=False):
            whole[start : start + matrix.size] = stored(matrix, operand)
    c = run(program, device, *inputs, table.elements[2], problem.c.numpy, table.entries, count=problem.groups)
    for (a, b), start in zip(pairs, table.starts[:, 2], strict=True):
        shape = len(a), b.shape[1]
        assert_gemm(unpack(c[start : start + shape[0] * shape[1]], problem.c.layout, shape), a, b)


def check_once(program, device, problem, rng, hard):
    """If `hard`, with an infinity in each input, and ends that are in no order and out of range."""
    (m, n, k), sliced = (problem.m, problem.n, problem.k), Kind.of(problem) == Kind.SLICED
    a, b = random_matrix(rng, (m, k), problem.a), random_matrix(rng, (problem.groups, k, n), problem.b)
    if hard and min(m, n) > 1 and not problem.integer:
        a[-1, -1], b[-1, 0, 0] = np.inf, np.inf
    first, second = (
        (rng.uniform(-2, 2, size) * (0.01 if problem.integer else 1)).astype(DTYPES[rng.choice(FLOATS)])
        if wanted and rng.random() < 0.8
        else None
        for size, wanted in (
            (n, Kind.of(problem) in (Kind.GELU, Kind.SCALED)),
            (m, Kind.of(problem) == Kind.SCALED),
        )
    )
    if sliced:
        first = np.sort(rng.integers(0, m, problem.groups, endpoint=True)).astype(
            rng.choice([np.int32, np.int64])
        )
        if hard:
            limits = np.iinfo(first.dtype)
            first[rng.integers(0, problem.groups, 2)] = rng.choice([limits.min, -1, 0, m + 1, limits.max], 2)
    size, c = problem.storages[2].size, problem.c
    flat = run(
        program,
        device,
        stored(a, problem.a),
        stored(b, problem.b),
        size,
        c.numpy,
        first if sliced else None,
        (first, second)[: len(problem.extras)],
        m,
    )
    got = unpack(flat, c.layout, (m, n), c.block)
    assert np.count_nonzero(flat.view(np.uint8)) == np.count_nonzero(got.view(np.uint8))
    if sliced:
        ends = np.maximum.accumulate(first.clip(0, m))
        for matrix, start, end in zip(b, [0, *ends], ends, strict=False):
            assert_gemm(got[start:end], a[start:end], matrix)
        assert not got[ends[-1] :].any()
    elif Kind.of(problem) == Kind.SCALED:
        by_column, by_row = (
            np.ones(1) if each is None else each.astype(np.float64) for each in (first, second)
        )
        assert_gemm(got, a, b[0], scale=by_column * by_row[:, None])
    else:
        assert_gemm(got, a, b[0], Kind.of(problem) == Kind.GELU, 0.0 if first is None else first)


def check_case(problem, case, device):
    """Twice, on other values, and then with fewer rows if it must serve those."""
    program = device.prepare(Engines(problem, device.info).of(case).launches(case))
    rng = np.random.default_rng(0)
    if Kind.of(problem) == Kind.LISTED:
        check_list(program, device, problem, rng)
        fewer = problem.products[::-2]
        return check_list(program, device, replace(problem, groups=len(fewer), listed=fewer), rng)
    for hard in (False, True):
        check_once(program, device, problem, rng, hard)
    if problem.m_may_shrink:
        check_once(program, device, replace(problem, m=int(rng.integers(problem.m)) + 1), rng, False)
    return None


def main(name, engine, first, count, largest=700):
    device, wrong = open_device(name), 0
    for seed in range(int(first), int(first) + int(count)):
        problem, case = random_case(engine, seed, device.info, int(largest))
        try:
            check_case(problem, case, device)
        except AssertionError:
            wrong += 1
            print("wrong:", seed, problem, description_of(case), flush=True)
    print(f"{engine}: {wrong} of {count} wrong")
    return wrong


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
