"""Small programs of tensor expressions. Each function returns the arguments to compile."""

import math

import numpy as np

from tilewright import te


def product(m, n, k, dtype="float32", result=None):
    A, B = te.placeholder((m, k), dtype, "A"), te.placeholder((k, n), dtype, "B")
    r, result = te.reduce_axis((0, k), "k"), result or dtype
    return [
        A,
        B,
        te.compute((m, n), lambda i, j: te.sum(A[i, r].astype(result) * B[r, j].astype(result), axis=r), "C"),
    ]


def softmax(rows, columns, dtype="float32"):
    A = te.placeholder((rows, columns), dtype, "A")
    k, r = te.reduce_axis((0, columns), "k"), te.reduce_axis((0, columns), "r")
    top = te.compute(rows, lambda i: te.max(A[i, k], axis=k), "top")
    power = te.compute(A.shape, lambda i, j: te.exp(A[i, j] - top[i]), "power")
    total = te.compute(rows, lambda i: te.sum(power[i, r], axis=r), "total")
    return [A, te.compute(A.shape, lambda i, j: power[i, j] / total[i], "B")]


def argmin(rows, columns):
    """Of equal elements, it may give any."""
    reducer = te.comm_reducer(
        lambda a, b: [te.if_then_else(a[1] <= b[1], left, right) for left, right in zip(a, b, strict=True)],
        lambda index, value: (te.const(-1, index), te.const(math.inf, value)),
    )
    A, k = te.placeholder((rows, columns), name="A"), te.reduce_axis((0, columns), "k")
    return [A, *te.compute(rows, lambda i: reducer((k.var, A[i, k]), axis=k), "B")]


def layer(m, width, hidden, dtype="float16"):
    """relu(2 X W' + bias) V + X, with float32 sums."""
    X, W, V = (
        te.placeholder(s, dtype, name)
        for s, name in [((m, width), "X"), ((hidden, width), "W"), ((hidden, width), "V")]
    )
    bias = te.placeholder(hidden, "float32", "bias")
    k, r = te.reduce_axis((0, width), "k"), te.reduce_axis((0, hidden), "r")
    twice = te.compute(X.shape, lambda i, j: X[i, j] + X[i, j], "twice")
    first = te.compute(
        (m, hidden), lambda i, j: te.sum(twice[i, k].astype("float32") * W[j, k], axis=k), "first"
    )
    active = te.compute(first.shape, lambda i, j: te.max(first[i, j] + bias[j], 0).astype(dtype), "active")
    second = te.compute(
        X.shape, lambda i, j: te.sum(active[i, r].astype("float32") * V[r, j], axis=r), "second"
    )
    return [X, W, V, bias, te.compute(X.shape, lambda i, j: second[i, j] + X[i, j], "Y")]


def arrays_for(tensors, seed=0):
    """Whole numbers from -1 to 1."""
    rng = np.random.default_rng(seed)
    return [rng.integers(-1, 2, tuple(map(int, each.shape))).astype(each.dtype) for each in tensors]
