"""Random ragged plans in random designs, each held to NumPy exactly.

PYTHONPATH=tests python -m fuzz.ragged DEVICE ENGINE FIRST_SEED COUNT

The numbers are small and whole, so every sum is exact. What lies between the items is NaN, and must stay so.
"""

import itertools
import random
import sys
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from helpers.fencing import assert_same, fenced

import tilewright as tw
from tilewright.ragged import RaggedArray
from tilewright.ragged.engines import engine_for
from tilewright.ragged.operands import gathered
from tilewright.ragged.space.classes import classified
from tilewright.ragged.space.design import Design, Tiling
from tilewright.runtime.registry import open_device

BF16 = ml_dtypes.bfloat16
# Of A, X and Y. Counted, so that every six seeds in a row have them all.
DTYPES = [
    (np.float32, np.float32, np.float32),
    (BF16, BF16, BF16),
    (np.float64, np.float64, np.float64),
    (np.float16, np.float32, np.float32),
    (np.float32, BF16, np.float16),
    (np.float16, np.float16, np.float32),
]
SIZES = 0, 1, 1, 2, 3, 4, 7, 8, 15, 16, 17, 32, 33, 50, 64, 100, 128, 257, 1000, 2048


class Pool:
    """Items in a flat buffer."""

    def __init__(self, rng, dtype):
        self.rng, self.dtype, self.length = rng, np.dtype(dtype), 0
        self.starts, self.shapes, self.strides = [], [], []

    def add(self, shape, style):
        rng, piece = self.rng, 16 // self.dtype.itemsize
        if style == "any":
            style = rng.choice(["row", "column", "dense", "strided"])
        step = rng.choice([1, 2, -1, -3]) if style == "strided" else 1
        strides = [step]
        if len(shape) == 2:
            by_column = style == "column" or (style in ("dense", "strided") and rng.random() < 0.4)
            pitch = shape[not by_column] * abs(step)
            if style == "strided":
                pitch = (pitch + rng.randrange(3)) * rng.choice([1, 1, -1, 0])
            elif style not in ("dense", "unpadded"):
                pitch += -pitch % piece
            strides = [step, pitch] if by_column else [pitch, step]
        reaches = [stride * (size - 1) * all(shape) for stride, size in zip(strides, shape, strict=True)]
        self.length += -self.length % piece if style in ("row", "column") else rng.randrange(2)
        self.starts.append(self.length - sum(min(reach, 0) for reach in reaches))
        self.shapes.append(shape)
        self.strides.append(tuple(strides))
        self.length += sum(map(abs, reaches)) + all(shape)
        return len(self.starts) - 1

    def fill(self):
        self.flat = np.full(max(self.length, 1), np.nan, self.dtype)
        numbers = np.random.default_rng(self.rng.getrandbits(32))
        for i, shape in enumerate(self.shapes):
            self.view(i)[...] = numbers.integers(-3, 4, shape)

    def view(self, i):
        size = self.dtype.itemsize
        strides = [stride * size for stride in self.strides[i]]
        return np.ndarray(self.shapes[i], self.dtype, self.flat, self.starts[i] * size, strides)

    def upload(self, device):
        """The whole buffer as one item, and the items."""
        if device == "cpu":
            buffer = fenced(self.flat, at_end=self.rng.random() < 0.7)
        else:
            buffer = exactly(self.flat, device)
        whole = RaggedArray.from_buffer(buffer, [0], [len(self.flat)])
        return whole, RaggedArray.from_buffer(buffer, self.starts, self.shapes, self.strides)


def exactly(array, device):
    """A copy in an allocation of just its size, whose ends a checker of bounds knows."""
    if device == "opencl":
        import pyopencl.array

        queue = open_device(device).stream
        data = pyopencl.array.to_device(queue, array.ravel().view(np.uint8)).data
        return pyopencl.array.Array(queue, array.shape, array.dtype, data=data)
    if device == "cuda":
        import torch

        data = torch.from_numpy(array.ravel().view(np.uint8)).cuda()
        return data.view(getattr(torch, array.dtype.name)).view(array.shape)
    return array


@dataclass
class Case:
    a: Pool
    x: Pool
    y: Pool
    a_js: list
    x_js: list
    ys: list
    y_ins: list | None
    factors: list

    def apply(self):
        """Computes Y in the pool's own buffer. An index of -1 is skipped, and any other bad one gives NaN."""
        for i, output in enumerate(self.ys):
            alpha, beta, gamma = (each[i] if isinstance(each, list) else each for each in self.factors)
            total = np.zeros(self.y.shapes[output])
            for a, x in zip(self.a_js[i], self.x_js[i], strict=True):
                if 0 <= a < len(self.a.starts):
                    total += self.a.view(a).astype(float) @ self.x.view(x).astype(float)
                elif a != -1:
                    total += np.nan
            old = self.y.view((self.y_ins or self.ys)[i]).astype(float) if beta else 0
            with np.errstate(over="ignore"):
                self.y.view(output)[...] = gamma + beta * old + alpha * total

    def reroute(self, rng, bad):
        for pool, rows in ((self.a, self.a_js), (self.x, self.x_js)):
            alike = {}
            for index in itertools.chain(*rows):
                alike.setdefault(pool.shapes[index], []).append(index)
            for row in rows:
                row[:] = [rng.choice(alike[pool.shapes[index]]) for index in row]
        for row in self.a_js:
            row[:] = [rng.choice(bad) if rng.random() < 0.1 else index for index in row]


def random_case(rng, dtypes, work):
    one_buffer = len(set(dtypes)) == 1 and rng.random() < 0.4
    a, x, y = [Pool(rng, dtypes[0])] * 3 if one_buffer else [Pool(rng, dtype) for dtype in dtypes]
    case = Case(a, x, y, [], [], [], [] if rng.random() < 0.4 else None, [])
    for _ in range(rng.choice([1, 2, 3, 3])):
        style, sharing = rng.choice(["row", "row", "column", "dense", "any"]), rng.choice([0, 0, 0.8])
        even = rng.random() < 0.6
        heights = rng.sample(SIZES, 1 if even else 3)
        widths = rng.sample([size for size in SIZES if size * max(heights) <= work], 1 if even else 3)
        counts = rng.sample([0, 1, 1, 1, 2, 3, 9], 1 if even else 3)
        known, left = {}, work
        for _ in range(rng.choice([1, 5, 40])):
            height, a_js, x_js = rng.choice(heights), [], []
            for width in rng.choices(widths, k=rng.choice(counts)):
                if (height, width) not in known or rng.random() >= sharing:
                    known[height, width] = a.add((height, width), style)
                a_js.append(known[height, width])
                x_js.append(x.add((width,), style))
                left -= (height + 4) * width
            case.a_js.append(a_js)
            case.x_js.append(x_js)
            case.ys.append(y.add((height,), style))
            if case.y_ins is not None:
                case.y_ins.append(y.add((height,), style) if rng.random() < 0.9 else case.ys[-1])
            if (left := left - 4 * height) < 0:
                break
    for values in ([1, 1, -2, 0.5, 0], [0, 0, 1, 0.25], [0, 0, 3]):
        case.factors.append(rng.choices(values, k=len(case.ys)) if rng.random() < 0.3 else rng.choice(values))
    for pool in dict.fromkeys([a, x, y]):
        pool.fill()
    beta = case.factors[1]
    for i, source in enumerate(case.y_ins or case.ys):
        if not (beta[i] if isinstance(beta, list) else beta):
            y.view(source)[...] = np.nan
    return case


def random_design(rng, engine, most_threads):
    """Any that can run, whether or not a search would try it."""
    threads = rng.choice([count for count in (32, 64, 128, 256) if count <= most_threads])
    threads = threads if engine.name == "simt" else rng.choice([1, 2, 3])
    tilings = list(Design(engine.name, threads, (Tiling("thread"),) * len(engine.geometries)).tilings)
    for i, geometry in enumerate(engine.geometries):
        offered = engine.tilings(geometry)
        for _ in range(100):
            wild = Tiling(
                "group",
                size=rng.choice([1, 1, 2, 4, 8, 16, 32, 64, 256]),
                rows=rng.choice([1, 2, 4, 8]),
                beside=rng.choice([1, 1, 2, 3, 4, 32]),
                unroll=rng.choice([1, 1, 2, 3]),
                terms=rng.choice([1, 1, 2, 4]),
                splits=rng.choice([1, 1, 1, 2, 4, 32]),
                vectors=rng.choice([1, 1, 2, 4]),
                fixed=rng.choice([0, 1]),
            )
            tried = [*tilings[:i], rng.choice([wild, wild, rng.choice(offered)]), *tilings[i + 1 :]]
            if engine.prune_reason(Design(engine.name, threads, tuple(tried))) is None:
                tilings = tried
                break
    return Design(engine.name, threads, tuple(tilings))


def engine_of(case, arrays, info, name):
    problem = gathered(arrays, case.a_js, case.x_js, case.factors).problem
    return engine_for(problem, [each.geometry for each in classified(problem)], info, name, None)[0]


def uploaded(case, device):
    both = {pool: pool.upload(device) for pool in dict.fromkeys([case.a, case.x, case.y])}
    y = both[case.y][1]
    arrays = {"A": both[case.a][1], "X": both[case.x][1], "Y": y[case.ys], "Y_in": y[case.y_ins or case.ys]}
    return {pool: whole for pool, (whole, _) in both.items()}, arrays


def check(device, engine_name, seed, work=100_000, most_threads=256):
    """Returns the design that it ran."""
    rng = random.Random(seed)
    case = random_case(rng, DTYPES[seed % len(DTYPES)], work)
    wholes, arrays = uploaded(case, device)
    engine = engine_of(case, arrays, open_device(device).info, engine_name)
    design = engine_name if rng.random() < 0.2 else str(random_design(rng, engine, most_threads))
    alpha, beta, gamma = case.factors
    a, x, y, y_in = arrays.values()
    plan = tw.ragged.plan_gemv(
        alpha, a, case.a_js, x, case.x_js, beta, y, y_in, gamma, budget=0, design=design
    )
    for call in range(3):
        if call == 2:
            # Bad indices are for a kernel to meet only when they are in its device's memory.
            case.reroute(rng, [-1] if device == "cpu" else [-1, -2, len(case.a.starts), 2**31 - 1])
            kind = rng.choice([np.int32, np.int64])
            flats = (np.array(list(itertools.chain(*rows)), kind) for rows in (case.a_js, case.x_js))
            plan.update_indices(*(exactly(flat, device) if flat.size else flat for flat in flats), skip=-1)
        if call:
            plan()
            case.apply()
        for pool, whole in wholes.items():
            try:
                assert_same(whole[0], pool.flat)
            except AssertionError as error:
                raise AssertionError(f"seed {seed}, call {call}: {plan.classes}, {plan.design}") from error
    return plan.design


if __name__ == "__main__":
    device, engine_name, first, count = sys.argv[1:]
    for seed in range(int(first), int(first) + int(count)):
        print(seed, check(device, engine_name, seed), flush=True)
