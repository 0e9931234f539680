"""Random GEMM cases for the GPU kernels, and a check of one against NumPy.

PYTHONPATH=tests python -m gemm_fuzz DEVICE ENGINE FIRST_SEED COUNT
"""

import random
import sys

import ml_dtypes
import numpy as np

from tilewright.gemm.case import KINDS, Tile, Variant
from tilewright.gemm.engines import Engines
from tilewright.gemm.problem import Operand, Problem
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
        "k": (3, 4, 8, 12, 16),
        "l0_k": (1, 2, 3, 4, 8),
        "stages": (1, 2),
        "rows": (4, 8),
        "columns": (4, 8),
        "split": (1, 1, 3),
    },
}


def random_case(engine, seed, device, largest):
    rng = random.Random(f"{engine} {seed}")
    dtype = rng.choice(["fp16", "bf16"])
    if engine == "simt":
        dtype = "fp32" if device.kind == "cuda" else rng.choice(["fp32", dtype])
    dtypes = dtype, dtype, rng.choice([dtype, dtype, "fp32"])
    # Counted, so that every eight seeds in a row have every layout.
    operands = tuple(Operand(name, ("row", "column")[seed >> i & 1]) for i, name in enumerate(dtypes))
    while True:
        sizes = [
            rng.choice([1, rng.randint(2, 40), rng.randint(40, largest), 8 * rng.randint(1, largest // 8)])
            for _ in "mnk"
        ]
        problem = Problem(*sizes, *operands)
        engines = Engines(problem, device)
        for _ in range(30):
            picked = {name: rng.choice(values) for name, values in CHOICES[engine].items()}
            kind = rng.choice(list(KINDS))
            variant = Variant(kind, operands, rng.choice(KINDS[kind]))
            tile, swizzle = Tile(*map(picked.pop, "mnk")), (rng.randint(1, 5), rng.randint(0, 1))
            case = engines.by_name[engine].case(variant, tile, picked.pop("l0_k"), swizzle, **picked)
            if not engines.misfit(case):
                return problem, case


def matrices(problem, seed=0):
    """A and B, each in its layout."""
    rng = np.random.default_rng(seed)
    return [
        np.asarray(
            rng.standard_normal(shape, np.float32).astype(operand.numpy), order="C" if operand.by_row else "F"
        )
        for operand, shape in zip((problem.a, problem.b), problem.shapes, strict=False)
    ]


def assert_gemm(c, a, b):
    """c is NumPy's float64 product to rounding, with its NaNs and infinities in the same places."""
    a, b, got = (np.asarray(each).astype(np.float64) for each in (a, b, c))
    with np.errstate(invalid="ignore"):
        exact, scale = a @ b, np.abs(a) @ np.abs(b)
    finite = np.isfinite(exact)
    assert got.shape == exact.shape
    np.testing.assert_array_equal(got[~finite], exact[~finite])
    got, exact, scale = got[finite], exact[finite], scale[finite]
    assert np.all(
        np.abs(got - exact) <= 2e-6 * scale + np.abs(exact) * float(ml_dtypes.finfo(c.dtype).eps) / 2 + 6e-8
    )


def check_case(problem, case, device):
    """Twice, on other values, with NaNs after every matrix and an infinity in each input."""
    program = device.prepare(Engines(problem, device.info).of(case).launches(case))
    for seed in (0, 1):
        a, b = matrices(problem, seed)
        if seed and min(problem.m, problem.n) > 1:
            a[-1, -1], b[0, 0] = np.inf, np.inf
        c = np.full(problem.m * problem.n, np.nan, problem.c.numpy)
        stored = [np.concatenate([each.ravel("K"), np.full(GUARD, np.nan, each.dtype)]) for each in (a, b, c)]
        buffers = [device.upload(each) for each in stored]
        program(device.stream, *(buffer.handle for buffer in buffers))
        device.read(buffers[2], stored[2])
        assert np.isnan(stored[2][-GUARD:].astype(np.float32)).all()
        assert_gemm(
            stored[2][:-GUARD].reshape(problem.shapes[2], order="C" if problem.c.by_row else "F"), a, b
        )


def main(name, engine, first, count, largest=700):
    device, wrong = open_device(name), 0
    for seed in range(int(first), int(first) + int(count)):
        problem, case = random_case(engine, seed, device.info, int(largest))
        try:
            check_case(problem, case, device)
        except AssertionError:
            wrong += 1
            print("wrong:", seed, problem, case.description, flush=True)
    print(f"{engine}: {wrong} of {count} wrong")
    return wrong


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
