"""Random GEMM cases with epilogues, batches and quantizing, on any engine, and a check of one against NumPy.

PYTHONPATH=tests python -m fuzz.fused DEVICE ENGINE FIRST_SEED COUNT
"""

import random
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
from scipy.special import erf, expit

from fuzz.gemm import CHOICES, random_matrix, run, stored
from tilewright import te
from tilewright.core.errors import InputError
from tilewright.gemm.engines import Engines
from tilewright.gemm.engines.case import Kind, Tile, Variant
from tilewright.gemm.epilogues.tracing import traced
from tilewright.gemm.operand import DTYPES, FLOATS, Operand
from tilewright.gemm.problem import Scheduler
from tilewright.gemm.spelling import description_of
from tilewright.runtime.registry import open_device

# Each has its extras, whether it is gated, and itself in tensor expressions and in NumPy.
EPILOGUES = [
    ({"bias": "n"}, False, lambda x, bias: te.max(x + bias, 0), lambda x, bias: np.maximum(x + bias, 0)),
    ({}, True, lambda x, y: x * te.sigmoid(x) * y, lambda x, y: x * expit(x) * y),
    (
        {"rows": "m", "residual": "mn", "columns": "gn", "more": "m"},
        False,
        lambda x, r, z, c, s: te.erf(x * r) / (2 + c * c) + z - s,
        lambda x, r, z, c, s: erf(x * r) / (2 + c * c) + z - s,
    ),
    (
        {"bias": "gn", "rows": "m", "residual": "mn"},
        True,
        lambda x, y, b, r, z: te.tanh(x + b[0]) * (y * r + b[1]) + z,
        lambda x, y, b, r, z: np.tanh(x + b[0]) * (y * r + b[1]) + z,
    ),
    None,
]
INPUTS = "weights", "floats", "to int8", "weights", "to fp8", "fp8", "weights", "int8"
KINDS = Kind.BASIC, Kind.SLICED, Kind.BASIC, Kind.BATCHED, Kind.OPTIMIZED, Kind.BASIC, Kind.SLICED
CPU_CHOICES = {
    "m": (2, 6, 20, 64, 1000),
    "n": (8, 24, 64, 130, 1000),
    "k": (16, 64, 128, 256, 1024),
    "l0_k": (16, 64, 128, 256),
    "swap": (0, 1),
    "dot": (0, 1),
    "rows": (1, 2, 4),
    "vectors": (1, 2, 4),
    "unpacked": (0, 0, 1, 2),
    "split": (1, 1, 3),
}


def random_operands(rng, inputs, floats, has_epilogue):
    dtype, [a, b, c] = rng.choice(floats), rng.choices(["row", "row", "column"], k=3)
    if inputs == "weights":
        layout, group = rng.choice(["symmetric", "asymmetric"]), rng.choice([32, 64, 128, 128])
        of_b = Operand(rng.choice(["int4", "int4", "int8"]), layout, group=group)
        return Operand(dtype, a), of_b, Operand(rng.choice([dtype, dtype, "fp32"]), "row")
    if inputs == "floats":
        return Operand(dtype, a), Operand(dtype, b), Operand(rng.choice([dtype, dtype, "fp32"]), c)
    narrow = inputs.removeprefix("to ")
    result = "int32" if inputs == "int8" and not has_epilogue else rng.choice(FLOATS)
    given = narrow if narrow == inputs else rng.choice(FLOATS)
    return Operand(given, a), Operand(narrow, rng.choice(["column", "column", b])), Operand(result, c)


def random_case(engine, seed, device, largest):
    """With the epilogue in NumPy. A combination that the engine cannot run gives way to a random one."""
    rng = random.Random(f"fused {engine} {seed}")
    name, choices = ("", CPU_CHOICES) if engine == "cpu" else (engine, CHOICES[engine])
    while True:
        inputs, kind, chosen = (each[seed % len(each)] for each in (INPUTS, KINDS, EPILOGUES))
        for _ in range(30):
            extras, gated, in_te, in_numpy = chosen or ({}, False, None, None)
            is_grouped = kind.scheduler != Scheduler.SINGLE
            extras = {key: axes if is_grouped else axes.replace("gn", "n") for key, axes in extras.items()}
            operands = random_operands(rng, inputs, FLOATS, chosen)
            units = rng.choice([1, 1, 8]), rng.choice([2, 16, 64]), rng.choice([1, 16, 16, 128])
            sizes = tuple(
                unit * rng.randint(1, max(rng.choice([20, largest, largest]) // unit, 2)) for unit in units
            )
            groups = rng.choice([1, 3, 35 if largest > 200 else 5]) if is_grouped else 1
            try:
                problem = kind.problem(sizes, operands, groups, (), traced(in_te, extras, gated))
            except InputError:
                continue
            engines = Engines(problem, device)
            for _ in range(300 if name in engines.by_name else 0):
                picked = {key: rng.choice(values) for key, values in choices.items()}
                if is_grouped:
                    picked = {key: value for key, value in picked.items() if key not in ("split", "clusterk")}
                if engine == "wgmma" and problem.weights and seed % 3 == 0:
                    picked["warpmma"] = 1
                deep = rng.choice([1, 2, 4]) if problem.weights or problem.is_8_bit else 1
                tile = Tile(picked.pop("m"), picked.pop("n"), deep * picked.pop("k"))
                variant, swizzle = (
                    Variant(kind, operands, rng.choice(kind.repack_choices)),
                    (rng.randint(1, 5), rng.randint(0, 1)),
                )
                case = engines.by_name[name].case(
                    variant, tile, rng.choice([1, deep]) * picked.pop("l0_k"), swizzle, **picked
                )
                if not engines.prune_reason(case):
                    return problem, case, in_numpy
        seed = rng.getrandbits(20)


def random_weights(rng, format, groups, k, n):
    """The bytes, laid out one index at a time as the manual says, and the weights that they stand for."""
    bits, dtype = format.bits, DTYPES[format.dtype]
    half, (panels, blocks, _) = 1 << bits - 1, format.shape((k, n))
    codes = rng.integers(-half, half, (groups, panels, blocks, 64, 128))
    shape = groups, panels, blocks, 128 // format.group, 1, 64
    scales, zeros = (
        (rng.uniform(0.5, 2, shape) / half / k**0.5).astype(dtype),
        rng.integers(-half, half, shape).astype(dtype),
    )
    words = np.zeros((groups, panels, blocks, bits, 64, 8), np.uint16)
    for along in range(128):
        run_index, within = divmod(along, 128 // bits)
        words[..., run_index, :, within % 8] |= (codes[..., along] % (2 * half) << within // 8 * bits).astype(
            np.uint16
        )
    factors = np.concatenate([scales, zeros][: 1 + format.has_zeros], 4)
    packed = np.concatenate(
        [each.view(np.uint8).reshape(groups, panels, blocks, -1) for each in (words, factors)], 3
    )
    scales, zeros = (each[..., 0, :].astype(np.float64).repeat(format.group, 3) for each in (scales, zeros))
    values = ((codes.swapaxes(3, 4) - zeros * format.has_zeros) * scales).astype(np.float32).astype(dtype)
    return packed, values.transpose(0, 2, 3, 1, 4).reshape(groups, blocks * 128, panels * 64)[:, :k, :n]


def quantized_rows(a, dtype):
    """What a float matrix stands for once quantized, and how far a tie could move each element."""
    scales = np.abs(a).max(-1, keepdims=True) / (127 if dtype == "int8" else 448)
    low, high = (a / scales * factor for factor in (1 - 1e-6, 1 + 1e-6))
    low, high = (
        np.rint(each) if dtype == "int8" else each.astype(DTYPES["fp8"]).astype(float) for each in (low, high)
    )
    return low * scales, np.abs(high - low) * scales


def draw(rng, shape, operand, unit):
    if operand.dtype in ("int8", "u8"):
        return random_matrix(rng, shape, operand)
    return (rng.standard_normal(shape, np.float32) * unit).astype(operand.numpy)


def check_once(program, device, problem, in_numpy, rng):
    (m, n, k), (of_a, _, of_c) = (problem.m, problem.n, problem.k), problem.given
    a = draw(rng, (problem.batch, m, k), of_a, 1 / 74 / k**0.5 if problem.integer else 1)
    if problem.weights:
        packed, b = random_weights(rng, problem.weights, problem.groups, k, n)
    else:
        b = draw(rng, (problem.groups, k, n), problem.b, 1 if problem.is_8_bit else k**-0.5)
        packed = stored(b, problem.b)
    extras = [
        rng.standard_normal(problem.shape_of(each, m)).astype(DTYPES[rng.choice(FLOATS)])
        for each in problem.extras
    ]
    is_sliced = problem.scheduler == Scheduler.SLICED
    ends = np.sort(rng.integers(0, m, problem.groups, np.int32, True)) if is_sliced else None
    shape = (problem.batch, *problem.shapes[2])
    flat = run(program, device, stored(a, of_a), packed, np.prod(shape), of_c.numpy, ends, extras, m)
    got = (flat.reshape(shape) if of_c.by_row else flat.reshape(shape[0], -1, m).mT).astype(np.float64)

    a, b = a.astype(np.float64), b.astype(np.float64)
    a, doubt = quantized_rows(a, problem.a.dtype) if problem.activations else (a, 0)
    slack = doubt + np.abs(a) * (
        2.0**-10 if problem.a.dtype == "fp8" else 0 if of_c.dtype == "int32" else 3e-6
    )
    group = np.arange(problem.groups)[:, None]
    if is_sliced:
        group = np.searchsorted(ends, np.arange(m), "right")[None].clip(max=problem.groups - 1)
        sums, error = (
            np.take_along_axis(x @ y, group[..., None], 0) for x, y in ((a, b), (slack, np.abs(b)))
        )
    else:
        sums, error = a @ b, slack @ np.abs(b)

    def finished(*moved):
        given = []
        for extra, array in zip(problem.extras, extras, strict=True):
            array = array.astype(np.float64)
            array = {"m": lambda x: x[..., None], "gn": lambda x: x[group]}.get(extra.axes, np.asarray)(array)
            given.append(
                (array[..., ::2], array[..., 1::2]) if problem.gated and "m" not in extra.axes else array
            )
        parts = [(sums + sign * error)[..., i :: len(moved)] for i, sign in enumerate(moved)]
        return in_numpy(*parts, *given) if in_numpy else parts[0]

    expected, corners = finished(*[0] * (1 + problem.gated)), [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    bound = 2 * np.max([np.abs(finished(*each[: 1 + problem.gated]) - expected) for each in corners], 0)
    if of_c.dtype != "int32":
        limits = ml_dtypes.finfo(of_c.numpy)
        bound += 2e-5 * bool(in_numpy) + (np.abs(expected) + bound) * (float(limits.eps) / 2 + 1e-6) + 6e-8
        got, expected = (each.clip(-float(limits.max), float(limits.max)) for each in (got, expected))
    if is_sliced:
        expected[:, ends[-1] :] = bound[:, ends[-1] :] = 0
    is_wrong = ~(np.abs(got - expected) <= bound)
    assert not is_wrong.any(), (
        is_wrong.mean(),
        np.argwhere(is_wrong)[:3],
        got[is_wrong][:3],
        expected[is_wrong][:3],
    )


def check_case(problem, case, in_numpy, device, info=None):
    """Twice, and the second time with fewer rows if it must serve those."""
    program, rng = (
        device.prepare(Engines(problem, info or device.info).of(case).launches(case)),
        np.random.default_rng(0),
    )
    fewer = int(rng.integers(problem.m)) + 1 if problem.m_may_shrink else problem.m
    for m in problem.m, fewer:
        check_once(program, device, replace(problem, m=m), in_numpy, rng)


def main(name, engine, first, count, largest=600):
    device, wrong = open_device(name), 0
    for seed in range(int(first), int(first) + int(count)):
        problem, case, in_numpy = random_case(engine, seed, device.info, int(largest))
        try:
            check_case(problem, case, in_numpy, device)
        except AssertionError as error:
            wrong += 1
            print("wrong:", seed, problem, description_of(case), " ".join(str(error).split()), flush=True)
    print(f"{engine}: {wrong} of {count} wrong")
    return wrong


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
