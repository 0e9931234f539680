"""Random tensor programs, each tensor beside the NumPy array that it must equal.

All values are small whole numbers, so any order of summation gives the same bits.
"""

from dataclasses import dataclass

import numpy as np

from tilewright import te

EXACT = {"float32": 1 << 23, "float64": 1 << 40, "float16": 1 << 10}


@dataclass
class Value:
    tensor: te.Tensor
    array: np.ndarray


class Program:
    def __init__(self, rng):
        self.rng = rng
        self.dtype = rng.choice(
            ["float32"] * 4 + ["float64", "int32", "int32", "int64", "int8", "uint16", "float16"]
        )
        self.symbolic = rng.random() < 0.25
        self.inputs, self.ragged = [], set()
        self.indices = []
        """The inputs that say where to read."""
        self.values = [self.input([self.extent() for _ in range(rng.choice([1, 2, 2, 2, 3]))])]
        count = rng.randint(1, 4)
        while len(self.values) <= count:
            source = self.values[-1] if rng.random() < 0.85 else rng.choice(self.values)
            self.name = f"T{len(self.values)}"
            known = len(self.inputs)
            made = rng.choice(OPERATIONS)(self, source) if source.array.ndim else combine(self, source)
            if made and made[1].size <= 1500 and np.abs(made[1]).max() <= EXACT.get(self.dtype, np.inf) / 64:
                self.values.append(Value(made[0], np.asarray(made[1]).astype(self.dtype, "C")))
            else:
                del self.inputs[known:]
        self.outputs = [self.values[-1], *[v for v in self.values[1:-1] if rng.random() < 0.15]]

    def extent(self):
        size = self.rng.choice([1, 2, 3, 4, 5, 6, 7, 8, 8, 9, 12, 13, 16, 16, 20, 33])
        return te.var("n") if self.symbolic and self.rng.random() < 0.7 else size, size

    def input(self, extents, low=-3, high=3, dtype=None):
        tensor = te.placeholder([e for e, _ in extents], dtype or self.dtype, f"In{len(self.inputs)}")
        numbers = np.random.default_rng(self.rng.getrandbits(32))
        self.inputs.append(
            Value(tensor, numbers.integers(low, high + 1, [n for _, n in extents]).astype(tensor.dtype))
        )
        return self.inputs[-1]

    def const(self, number):
        return te.const(number, self.dtype)

    def compute(self, shape, body):
        return te.compute(shape, body, self.name)


def extents(value):
    return list(zip(value.tensor.shape, value.array.shape, strict=True))


def put(items, place, *new):
    return (*items[:place], *new, *items[place + 1 :])


def combine(p, a):
    alike = [v for v in p.values if v.tensor.shape == a.tensor.shape]
    skipped = p.rng.randint(0, a.array.ndim)
    b = p.rng.choice(alike) if p.rng.random() < 0.6 else p.input(extents(a)[skipped:])
    ours, theirs = p.rng.choice(
        [
            (lambda x, y: x + y, np.add),
            (lambda x, y: x * p.const(2) - y, lambda x, y: x * 2 - y),
            (te.max, np.maximum),
            (lambda x, y: te.if_then_else(x < y, x + y, y), lambda x, y: np.where(x < y, x + y, y)),
        ]
    )
    start = a.array.ndim - b.array.ndim
    tensor = p.compute(a.tensor.shape, lambda *i: ours(a.tensor(*i), b.tensor(*i[start:])))
    with np.errstate(over="ignore"):
        return tensor, theirs(a.array, b.array)


def transpose(p, a):
    order = p.rng.sample(range(a.array.ndim), a.array.ndim)
    back = np.argsort(order)
    return p.compute(
        [a.tensor.shape[d] for d in order], lambda *i: a.tensor(*[i[d] for d in back])
    ), a.array.transpose(order)


def reindex(p, a):
    d = p.rng.randrange(a.array.ndim)
    length, index = p.rng.choice(
        [
            (lambda n: n, lambda i, n, low, high: n - 1 - i),
            (lambda n: (n + 1) // 2, lambda i, n, low, high: 2 * i),
            (lambda n: n * 3, lambda i, n, low, high: i // 3),
            (lambda n: n, lambda i, n, low, high: (i + 3) % n),
            (lambda n: n + 3, lambda i, n, low, high: low(high(i - 2, 0), n - 1)),
            (lambda n: n, lambda i, n, low, high: i * i % n),
        ]
    )
    size, n = extents(a)[d]
    tensor = p.compute(
        put(a.tensor.shape, d, length(size)),
        lambda *i: a.tensor(*put(i, d, index(i[d], size, te.min, te.max))),
    )
    return tensor, a.array.take(index(np.arange(length(n)), n, np.minimum, np.maximum), d)


def stencil(p, a):
    d, gap = p.rng.randrange(a.array.ndim), p.rng.randint(1, 3)
    size, n = extents(a)[d]
    if n <= gap:
        return None
    tensor = p.compute(
        put(a.tensor.shape, d, size - gap), lambda *i: a.tensor(*put(i, d, i[d] + gap)) - a.tensor(*i)
    )
    return tensor, a.array.take(range(gap, n), d) - a.array.take(range(n - gap), d)


def pad(p, a):
    before = [p.rng.randint(0, 2) for _ in a.array.shape]

    def body(*i):
        inside = [
            test for at, b, n in zip(i, before, a.tensor.shape, strict=True) for test in (at >= b, at < n + b)
        ]
        return te.if_then_else(
            te.all(*inside), a.tensor(*[at - b for at, b in zip(i, before, strict=True)]), p.const(1)
        )

    tensor = p.compute([n + 2 * b for n, b in zip(a.tensor.shape, before, strict=True)], body)
    return tensor, np.pad(a.array, [(b, b) for b in before], constant_values=1)


def merge(p, a):
    if a.array.ndim < 2:
        return None
    rows, columns, *rest = a.tensor.shape
    tensor = p.compute([rows * columns, *rest], lambda f, *i: a.tensor(f // columns, f % columns, *i))
    return tensor, a.array.reshape(-1, *a.array.shape[2:])


def gather(p, a):
    d = p.rng.randrange(a.array.ndim)
    picks = p.input([p.extent()], 0, a.array.shape[d] - 1, "int32")
    p.indices.append(picks)
    guarded = picks.array.sum() % 2 == 1

    def body(*i):
        value = a.tensor(*put(i, d, at := picks.tensor[i[d]]))
        return te.if_then_else(at >= 0, value, p.const(1)) if guarded else value

    expected = a.array.take(picks.array, d)
    if guarded:
        picks.array[::3] = -(2**30)
        expected[(slice(None),) * d + (slice(None, None, 3),)] = 1
    return p.compute(put(a.tensor.shape, d, picks.tensor.shape[0]), body), expected


def reduce(p, a):
    first = p.rng.randrange(a.array.ndim)
    dims = range(first, p.rng.randint(first + 1, a.array.ndim))
    starts = [int(a.array.shape[d] > 1 and p.rng.random() < 0.2) for d in dims]
    axes = [
        te.reduce_axis((start, a.tensor.shape[d]), f"k{d}") for start, d in zip(starts, dims, strict=True)
    ]
    ours, theirs = p.rng.choice([(te.sum, np.sum), (te.sum, np.sum), (te.max, np.max), (te.min, np.min)])
    part = a.array[(slice(None),) * first + tuple(slice(start, None) for start in starts)] - 4
    if np.abs(part).sum(dtype=float) > EXACT.get(p.dtype, np.inf):
        return None
    step = p.rng.choice([1, 1, 2])
    where = (axes[0] - starts[0]) % 2 == 0 if step == 2 else None
    tensor = p.compute(
        [n for d, n in enumerate(a.tensor.shape) if d not in dims],
        lambda *i: ours(a.tensor(*i[:first], *axes, *i[first:]) - p.const(4), axis=axes, where=where),
    )
    return tensor, theirs(part[(slice(None),) * first + (slice(None, None, step),)], tuple(dims))


def contract(p, a):
    if np.abs(a.array).sum(-1, dtype=float).max() * 3 > EXACT.get(p.dtype, np.inf):
        return None
    b = p.input([extents(a)[-1], p.extent()])
    k = te.reduce_axis((0, b.tensor.shape[0]), "k")
    init = p.rng.choice([None, None, 5])
    shape = [*a.tensor.shape[:-1], b.tensor.shape[1]]
    tensor = p.compute(shape, lambda *i: te.sum(a.tensor(*i[:-1], k) * b.tensor[k, i[-1]], axis=k, init=init))
    return tensor, a.array @ b.array + (init or 0)


def window(p, a):
    size, n = extents(a)[-1]
    if n < 3:
        return None
    r = te.reduce_axis((0, 3), "r")
    tensor = p.compute(
        [*a.tensor.shape[:-1], size - 2], lambda *i: te.sum(a.tensor(*i[:-1], i[-1] + r), axis=r)
    )
    return tensor, a.array[..., :-2] + a.array[..., 1:-1] + a.array[..., 2:]


def argmax(p, a):
    def better(x, y):
        first = te.any(x[1] > y[1], te.all(x[1] == y[1], x[0] <= y[0]))
        return tuple(te.if_then_else(first, u, v) for u, v in zip(x, y, strict=True))

    reducer = te.comm_reducer(better, lambda t, u: (te.max_value(t), te.min_value(u)), "argmax")
    k = te.reduce_axis((0, a.tensor.shape[-1]), "k")
    at, best = te.compute(
        a.tensor.shape[:-1], lambda *i: reducer((k, a.tensor(*i, k)), axis=k), f"{p.name}arg"
    )
    tensor = p.compute(at.shape, lambda *i: at(*i).astype(p.dtype) + best(*i))
    with np.errstate(over="ignore"):
        return tensor, a.array.argmax(-1).astype(p.dtype) + a.array.max(-1)


def pair(p, a):
    x, y = te.compute(
        a.tensor.shape, lambda *i: (a.tensor(*i) + p.const(1), a.tensor(*i) * p.const(3)), f"{p.name}pair"
    )
    last = a.tensor.shape[0] - 1
    return p.compute(x.shape, lambda *i: x(*i) - y(last - i[0], *i[1:])), a.array + 1 - a.array[::-1] * 3


def prefix(p, a):
    """Sums whose ranges depend on the element, or on data."""
    ends = p.input(extents(a)[:1], 0, a.array.shape[0], "int32") if p.rng.random() < 0.5 else None
    if ends:
        p.indices.append(ends)

    def body(i, *rest):
        k = te.reduce_axis((0, ends.tensor[i] if ends else i + 1), "k")
        p.ragged.add(k)
        return te.sum(a.tensor(k, *rest), axis=k)

    sums = np.concatenate([a.array[:1] * 0, np.cumsum(a.array, 0)])
    return p.compute(a.tensor.shape, body), sums[ends.array] if ends else sums[1:]


def recur(p, a):
    shape, x = a.tensor.shape, a.tensor
    state = te.placeholder(shape, p.dtype, "state")
    init = te.compute((1, *shape[1:]), lambda _, *i: x(0, *i), f"{p.name}init")
    flipped = te.compute(
        shape,
        lambda t, *i: state(t - 1, *[n - 1 - j for n, j in zip(shape[1:], i, strict=True)]),
        f"{p.name}flip",
    )
    update = te.compute(shape, lambda *i: flipped(*i) + x(*i), f"{p.name}step")
    rows = [a.array[0]]
    with np.errstate(over="ignore"):
        for row in a.array[1:]:
            rows.append(np.flip(rows[-1]) + row)
    return te.scan(init, update, state, name=p.name), np.stack(rows)


OPERATIONS = [
    *[combine, reduce, contract] * 3,
    *[reindex] * 2,
    transpose,
    stencil,
    pad,
    merge,
    gather,
    window,
    argmax,
    pair,
    prefix,
    recur,
]
