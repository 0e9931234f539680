"""Random programs of tensor expressions, scheduled automatically and compared with NumPy.

python -m fuzz.expressions DEVICE FIRST_SEED COUNT
"""

import math
import random
import sys
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from tilewright import te
from tilewright.runtime.registry import open_device
from tilewright.te.auto.examples import problem_of
from tilewright.te.auto.task import ExpressionTask

SIZES = 1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 31, 32, 33, 64, 70, 128, 200, 1030, 4096, 17000
FIRST_LARGEST = te.comm_reducer(
    lambda a, b: [
        te.if_then_else(te.any(a[1] > b[1], te.all(a[1] == b[1], a[0] < b[0])), left, right)
        for left, right in zip(a, b, strict=True)
    ],
    lambda index, value: (te.max_value(index), te.min_value(value)),
    "argmax",
)
# Its result depends on the order of its terms.
ALTERNATING = te.comm_reducer(lambda a, b: b - a, lambda dtype: te.const(0, dtype), "alternating")


class Value(NamedTuple):
    tensor: Any
    array: np.ndarray
    is_exact: bool = True
    """Whether it holds whole numbers that no rounding has touched."""


class Program:
    """Each step makes a new value from earlier ones. Sizes may be vars, which `sizes` then has."""

    def __init__(self, seed, work):
        self.rng, self.numbers, self.work = random.Random(seed), np.random.default_rng(seed), work
        self.dtype = self.rng.choice(["float32"] * 4 + ["float64", "int32"])
        self.is_symbolic, self.sizes, self.inputs = self.rng.random() < 0.2, {}, []
        self.values = [self.input(self.shape(self.rng.choice([1, 2, 2, 2, 3, 3, 4]), work))]
        steps = [self.unary, self.combined, self.combined, self.transposed, self.reduced, self.reduced]
        steps += [self.normalized, self.contracted, self.contracted, self.windowed, self.windowed]
        steps += [self.gathered, self.scanned, self.flattened, self.nearest]
        while len(self.values) < 2 or (len(self.values) < 6 and self.rng.random() < 0.6):
            source = self.values[-1] if self.rng.random() < 0.8 else self.rng.choice(self.values)
            made = self.rng.choice(steps)(source)
            if made and abs(made.array).max(initial=0) < 1 << 22:
                self.values.append(made)
        self.outputs = [each for each in self.values[1:-1] if self.rng.random() < 0.25] + self.values[-1:]

    def shape(self, rank, most):
        shape = []
        for _ in range(rank):
            fitting = [size for size in SIZES if size * math.prod(shape) <= max(most, 1)]
            shape.append(self.rng.choice(fitting[-3:] if self.rng.random() < 0.3 else fitting))
        self.rng.shuffle(shape)
        return [self.extent(size) for size in shape]

    def extent(self, size):
        if not self.is_symbolic or self.rng.random() < 0.4:
            return size
        self.sizes[variable := te.var(f"n{len(self.sizes)}")] = size
        return variable

    def input(self, shape, dtype=None, span=(-3, 4)):
        tensor = te.placeholder(shape, dtype or self.dtype, f"x{len(self.inputs)}")
        numbers = [self.size(extent) for extent in shape]
        self.inputs.append(Value(tensor, self.numbers.integers(*span, numbers).astype(float)))
        return self.inputs[-1]

    def size(self, extent):
        return eval(str(extent), {each.name: size for each, size in self.sizes.items()})

    def unary(self, x):
        ours, numpy = self.rng.choice(
            [
                (te.abs, abs),
                (lambda v: te.max(v, 0), lambda v: np.maximum(v, 0)),
                (lambda v: 2 * v - 1, lambda v: 2 * v - 1),
                *[(lambda v: te.if_then_else(v > 0, v, -2 * v), lambda v: np.where(v > 0, v, -2 * v))],
                *[(te.tanh, np.tanh)] * (self.dtype != "int32"),
            ]
        )
        return Value(
            te.compute(x.tensor.shape, lambda *i: ours(x.tensor[i])),
            numpy(x.array),
            x.is_exact and ours is not te.tanh,
        )

    def combined(self, x):
        """With an earlier value of its shape, or with a new input along some of its axes."""
        axes = self.rng.sample(range(x.array.ndim), self.rng.randint(0, x.array.ndim))
        alike = [each for each in self.values if str(each.tensor.shape) == str(x.tensor.shape)]
        if self.rng.random() < 0.4:
            axes, y = list(range(x.array.ndim)), self.rng.choice(alike)
        else:
            y = self.input([x.tensor.shape[axis] for axis in axes])
        spread = np.expand_dims(
            y.array.transpose(np.argsort(axes)), [a for a in range(x.array.ndim) if a not in axes]
        )
        made = te.compute(x.tensor.shape, lambda *i: x.tensor(*i) - y.tensor(*(i[axis] for axis in axes)))
        return Value(made, x.array - spread, x.is_exact and y.is_exact)

    def transposed(self, x):
        order = self.rng.sample(range(x.array.ndim), x.array.ndim)
        shape, back = [x.tensor.shape[axis] for axis in order], np.argsort(order)
        return Value(
            te.compute(shape, lambda *i: x.tensor(*(i[a] for a in back))),
            x.array.transpose(order),
            x.is_exact,
        )

    def flattened(self, x):
        if x.array.ndim < 2 or self.is_symbolic:
            return None
        *outer, rows, columns = x.array.shape
        made = te.compute(
            [*outer, rows * columns], lambda *i: x.tensor(*i[:-1], i[-1] // columns, i[-1] % columns)
        )
        return Value(made, x.array.reshape(*outer, -1), x.is_exact)

    def _reduction(self, x, axes, reduce):
        ranges = {axis: te.reduce_axis((0, x.tensor.shape[axis]), f"k{axis}") for axis in axes}

        def element(*kept):
            kept = iter(kept)
            at = [ranges[axis] if axis in ranges else next(kept) for axis in range(x.array.ndim)]
            return reduce(x.tensor(*at), list(ranges.values()))

        return te.compute([size for axis, size in enumerate(x.tensor.shape) if axis not in ranges], element)

    def _some_axes(self, x):
        return sorted(self.rng.sample(range(x.array.ndim), min(self.rng.choice([1, 1, 2]), x.array.ndim)))

    def reduced(self, x):
        axes, kind = (
            self._some_axes(x),
            self.rng.choice(["sum", "sum", "max", "min", "argmax", "alternating"]),
        )
        if not axes or abs(x.array).sum(tuple(axes)).max() >= 1 << 23:
            return None
        if kind == "argmax" and x.is_exact:
            index, _ = self._reduction(x, axes[:1], lambda v, k: FIRST_LARGEST((k[0].var, v), axis=k))
            made = te.compute(index.shape, lambda *i: index(*i).astype(self.dtype))
            return Value(made, x.array.argmax(axes[0]).astype(float))
        if kind == "alternating" and x.is_exact:
            signs = (-1.0) ** np.arange(x.array.shape[axes[0]])[::-1]
            made = self._reduction(x, axes[:1], lambda v, k: ALTERNATING(v, axis=k))
            return Value(made, np.moveaxis(x.array, axes[0], -1) @ signs)
        kind = kind if kind in ("max", "min") else "sum"
        made = self._reduction(x, axes, lambda v, k: getattr(te, kind)(v, axis=k))
        return Value(made, np.asarray(getattr(x.array, kind)(tuple(axes))), x.is_exact)

    def normalized(self, x):
        """Less its maximum along some axes, and for floats perhaps on to a softmax."""
        if not (axes := self._some_axes(x)):
            return None

        def beside(whole, part, operation):
            return te.compute(
                whole.shape,
                lambda *i: operation(whole(*i), part(*(e for a, e in enumerate(i) if a not in axes))),
            )

        made = beside(x.tensor, self._reduction(x, axes, lambda v, k: te.max(v, axis=k)), lambda a, b: a - b)
        array = x.array - x.array.max(tuple(axes), keepdims=True)
        if self.dtype == "int32" or not x.is_exact or self.rng.random() < 0.3:
            return Value(made, array, x.is_exact)
        power = Value(te.compute(made.shape, lambda *i: te.exp(made(*i))), np.exp(array))
        made = beside(
            power.tensor, self._reduction(power, axes, lambda v, k: te.sum(v, axis=k)), lambda a, b: a / b
        )
        return Value(made, power.array / power.array.sum(tuple(axes), keepdims=True), False)

    def contracted(self, x):
        """One axis with a new matrix in either layout, or a matrix with itself."""
        if not x.array.ndim:
            return None
        axis = self.rng.randrange(x.array.ndim)
        size, is_flipped = x.tensor.shape[axis], self.rng.random() < 0.5
        if (
            x.array.ndim == 2
            and x.array.size * x.array.shape[1 - axis] < 20 * self.work
            and self.rng.random() < 0.3
        ):
            y, is_flipped = x, axis == 1
        else:
            [other] = self.shape(1, min(20 * self.work // x.array.size, 200))
            y = self.input([other, size] if is_flipped else [size, other])
        k, matrix = te.reduce_axis((0, size), "k"), y.array.T if is_flipped else y.array
        if np.tensordot(abs(x.array), abs(matrix), (axis, 0)).max() >= 1 << 23:
            return None

        def element(*i):
            factor = y.tensor[i[-1], k] if is_flipped else y.tensor[k, i[-1]]
            return te.sum(x.tensor(*i[:axis], k, *i[axis:-1]) * factor, axis=k)

        shape = [*x.tensor.shape[:axis], *x.tensor.shape[axis + 1 :], y.tensor.shape[1 - is_flipped]]
        return Value(
            te.compute(shape, element), np.tensordot(x.array, matrix, (axis, 0)), x.is_exact and y.is_exact
        )

    def nearest(self, x):
        """The least L1 distance from each row to some points."""
        if x.array.ndim != 2 or x.array.shape[1] > 70:
            return None
        y = self.input([*self.shape(1, min(20 * self.work // x.array.size, 200)), x.tensor.shape[1]])
        k, shape = te.reduce_axis((0, x.tensor.shape[1]), "k"), (x.tensor.shape[0], y.tensor.shape[0])
        gaps = te.compute(shape, lambda i, j: te.sum(te.abs(x.tensor[i, k] - y.tensor[j, k]), axis=k))
        array = abs(x.array[:, None] - y.array).sum(2)
        return Value(
            self._reduction(Value(gaps, array), [1], lambda v, j: te.min(v, axis=j)), array.min(1), x.is_exact
        )

    def windowed(self, x):
        """A padded convolution along one axis, as a reduction or written out."""
        if not x.array.ndim:
            return None
        axis, width, stride = (
            self.rng.randrange(x.array.ndim),
            self.rng.choice([3, 5]),
            self.rng.choice([1, 1, 2]),
        )
        size, margin = x.tensor.shape[axis], width // 2

        def along(i, index):
            return *i[:axis], index, *i[axis + 1 :]

        def pad(*i):
            is_inside = te.all(i[axis] >= margin, i[axis] < size + margin)
            return te.if_then_else(is_inside, x.tensor(*along(i, i[axis] - margin)), te.const(0, self.dtype))

        padded, w = te.compute(along(x.tensor.shape, size + 2 * margin), pad), self.input([width])
        k, is_written_out = te.reduce_axis((0, width), "k"), self.rng.random() < 0.3

        def element(*i):
            terms = [padded(*along(i, i[axis] * stride + at)) * w.tensor[at] for at in [k, *range(width)]]
            return sum(terms[2:], terms[1]) if is_written_out else te.sum(terms[0], axis=k)

        margins = along([(0, 0)] * x.array.ndim, (margin, margin))
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x.array, margins), width, axis)
        array = (windows @ w.array)[along([slice(None)] * x.array.ndim, slice(None, None, stride))]
        return Value(
            te.compute(along(x.tensor.shape, (size + stride - 1) // stride), element), array, x.is_exact
        )

    def gathered(self, x):
        if not x.array.ndim:
            return None
        rows = self.input([x.tensor.shape[0]], "int32", (0, len(x.array)))
        made = te.compute(x.tensor.shape, lambda *i: x.tensor(rows.tensor[i[0]], *i[1:]))
        return Value(made, x.array[rows.array.astype(int)], x.is_exact)

    def scanned(self, x):
        if not x.array.ndim or len(x.array) > 33:
            return None
        state = te.placeholder(x.tensor.shape, self.dtype)
        first = te.compute((1, *x.tensor.shape[1:]), lambda *i: x.tensor(0, *i[1:]))
        update = te.compute(x.tensor.shape, lambda *i: state(i[0] - 1, *i[1:]) + x.tensor(*i))
        return Value(te.scan(first, update, state), x.array.cumsum(0), x.is_exact)

    @property
    def tensors(self):
        return [each.tensor for each in self.inputs + self.outputs]

    def check(self, function):
        given = [each.array.astype(each.tensor.dtype) for each in self.inputs]
        results = [np.full(each.array.shape, 77, each.tensor.dtype) for each in self.outputs]
        function(*given, *results)
        scale = max(abs(each.array).max(initial=1) for each in self.values)
        for result, output in zip(results, self.outputs, strict=True):
            np.testing.assert_allclose(
                result, output.array, rtol=0, atol=0 if output.is_exact else 1e-4 * scale
            )


def check(device, seed, work=40_000, others=2):
    """The heuristic's schedule and some others, for the device as it is or for a larger one.

    Each must pass the tuner's own verification too. Returns their descriptions.
    """
    program, target = Program(seed, work), open_device(device)
    info = (
        target.info if target.info.kind == "cpu" else replace(target.info, units=program.rng.choice([2, 132]))
    )
    task = ExpressionTask(problem_of(program.tensors, program.sizes), info, seed, "fuzzed")
    verifier, members = task.verifier(target), task.space().members
    configs = [task.heuristic(), *(program.rng.choice(members).sample(program.rng) for _ in range(others))]
    for config in configs:
        try:
            program.check(
                tw.build(task.trace(config)(*program.tensors), program.tensors, device, name="fuzzed")
            )
            verifier.run(task.load(config, target), verifier.checks)
        except Exception as error:
            error.add_note(f"seed {seed}: {task.describe(config)}\n{task.trace(config)}")
            raise
    return [task.describe(config) for config in configs]


if __name__ == "__main__":
    for each in range(int(sys.argv[2]), int(sys.argv[2]) + int(sys.argv[3])):
        print(each, *check(sys.argv[1], each), sep=" | ", flush=True)
