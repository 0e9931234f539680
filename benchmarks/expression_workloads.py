"""The expressions that `expressions.py` times: each as tensor expressions, and as a PyTorch function.

The sizes suit an H100. For a CPU each batch is divided by 16, and each square size by 2.
"""

import math

from tilewright import te


def placeholders(*shapes):
    return [te.placeholder(shape, name=name) for name, shape in zip("xyz", shapes, strict=False)]


def axis(extent, name="k"):
    return te.reduce_axis((0, extent), name)


def softmax(rows, columns):
    [x], k, r = placeholders((rows, columns)), axis(columns), axis(columns, "r")
    top = te.compute(rows, lambda i: te.max(x[i, k], axis=k), name="top")
    power = te.compute(x.shape, lambda i, j: te.exp(x[i, j] - top[i]), name="power")
    total = te.compute(rows, lambda i: te.sum(power[i, r], axis=r), name="total")
    return [x, te.compute(x.shape, lambda i, j: power[i, j] / total[i], name="out")], lambda x: x.softmax(1)


def layernorm(rows, columns):
    from torch.nn.functional import layer_norm

    (x, w, b), k, r = placeholders((rows, columns), columns, columns), axis(columns), axis(columns, "r")
    total = te.compute(rows, lambda i: te.sum(x[i, k], axis=k), name="total")
    centred = te.compute(x.shape, lambda i, j: x[i, j] - total[i] / columns, name="centred")
    squares = te.compute(rows, lambda i: te.sum(centred[i, r] * centred[i, r], axis=r), name="squares")
    scale = te.compute(rows, lambda i: te.rsqrt(squares[i] / columns + 1e-5), name="scale")
    out = te.compute(x.shape, lambda i, j: centred[i, j] * scale[i] * w[j] + b[j], name="out")
    return [x, w, b, out], lambda x, w, b: layer_norm(x, x.shape[1:], w, b)


def _welford(a, b):
    count, gap = a[0] + b[0], b[1] - a[1]
    share = b[0] / te.max(count, 1)
    return count, a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share


def column_variance(rows, columns):
    """In one pass, by Welford's method, as PyTorch does it."""
    [x], k = placeholders((rows, columns)), axis(rows)
    welford = te.comm_reducer(_welford, lambda *dtypes: [te.const(0, each) for each in dtypes], "welford")
    *_, squares = te.compute(columns, lambda j: welford((1.0, x[k, j], 0.0), axis=k), name="moments")
    return [x, te.compute(columns, lambda j: squares[j] / (rows - 1), name="out")], lambda x: x.var(0)


def two_pass_variance(rows, columns):
    [x], k, r = placeholders((rows, columns)), axis(rows), axis(rows, "r")
    total = te.compute(columns, lambda j: te.sum(x[k, j], axis=k), name="total")
    centred = te.compute(x.shape, lambda i, j: x[i, j] - total[j] / rows, name="centred")
    squares = te.compute(columns, lambda j: te.sum(centred[r, j] * centred[r, j], axis=r), name="squares")
    return [x, te.compute(columns, lambda j: squares[j] / (rows - 1), name="out")], lambda x: x.var(0)


def transpose_add(n):
    x, y = placeholders((n, n), (n, n))
    out = te.compute((n, n), lambda i, j: x[i, j] + y[j, i], name="out")
    return [x, y, out], lambda x, y: (x + y.T).contiguous()


def stencil7(n):
    def in_torch(u):
        i = slice(1, -1)
        around = u[2:, i, i] + u[:-2, i, i] + u[i, 2:, i] + u[i, :-2, i] + u[i, i, 2:] + u[i, i, :-2]
        return around - 6 * u[i, i, i]

    def point(i, j, k):
        i, j, k = i + 1, j + 1, k + 1
        around = u[i + 1, j, k] + u[i - 1, j, k] + u[i, j + 1, k] + u[i, j - 1, k] + u[i, j, k + 1]
        return around + u[i, j, k - 1] - 6 * u[i, j, k]

    [u] = placeholders((n, n, n))
    return [u, te.compute((n - 2,) * 3, point, name="out")], in_torch


def conv_relu(batch, channels, side, window, is_depthwise=False):
    from torch.nn.functional import conv2d

    margin, group = window // 2, 1 if is_depthwise else channels
    x, w = placeholders((batch, channels, side, side), (channels, group, window, window))
    c, r, s = axis(group, "c"), axis(window, "r"), axis(window, "s")

    def pad(n, c, i, j):
        is_inside = te.all(i >= margin, i < side + margin, j >= margin, j < side + margin)
        return te.if_then_else(is_inside, x[n, c, i - margin, j - margin], 0.0)

    def convolve(n, f, i, j):
        if is_depthwise:
            return te.sum(padded[n, f, i + r, j + s] * w[f, 0, r, s], axis=[r, s])
        return te.sum(padded[n, c, i + r, j + s] * w[f, c, r, s], axis=[c, r, s])

    padded = te.compute((batch, channels, side + 2 * margin, side + 2 * margin), pad, name="padded")
    sums = te.compute(x.shape, convolve, name="sums")
    out = te.compute(x.shape, lambda n, f, i, j: te.max(sums[n, f, i, j], 0), name="out")
    return [x, w, out], lambda x, w: conv2d(x, w, padding=margin, groups=channels // group).relu()


def l1_distances(n, features):
    (x, y), k = placeholders((n, features), (n, features)), axis(features)
    out = te.compute((n, n), lambda i, j: te.sum(te.abs(x[i, k] - y[j, k]), axis=k), name="out")
    return [x, y, out], lambda x, y: (x[:, None] - y[None]).abs().sum(2)


def min_plus(n):
    (x, y), k = placeholders((n, n), (n, n)), axis(n)
    out = te.compute((n, n), lambda i, j: te.min(x[i, k] + y[k, j], axis=k), name="out")
    return [x, y, out], lambda x, y: (x[:, :, None] + y[None]).amin(1)


def nearest_centre(points, centres, features):
    (x, y), k, c = placeholders((points, features), (centres, features)), axis(features), axis(centres, "c")
    gaps = te.compute((points, centres, features), lambda i, j, k: x[i, k] - y[j, k], name="gaps")
    squares = te.compute(
        (points, centres), lambda i, j: te.sum(gaps[i, j, k] * gaps[i, j, k], axis=k), "squares"
    )
    argmin = te.comm_reducer(
        lambda a, b: [te.if_then_else(a[1] <= b[1], left, right) for left, right in zip(a, b, strict=True)],
        lambda index, value: (te.const(-1, index), te.const(math.inf, value)),
        "argmin",
    )
    index, _ = te.compute(points, lambda i: argmin((c.var, squares[i, c]), axis=c), name="nearest")
    out = te.compute(points, lambda i: index[i].astype("int64"), name="out")
    return [x, y, out], lambda x, c: ((x[:, None] - c[None]) ** 2).sum(2).argmin(1)


def small_bmm(batch, n):
    (x, y), k = placeholders((batch, n, n), (batch, n, n)), axis(n)
    out = te.compute(x.shape, lambda b, i, j: te.sum(x[b, i, k] * y[b, k, j], axis=k), name="out")
    return [x, y, out], lambda x, y: x @ y


def product(n):
    (x, y), k = placeholders((n, n), (n, n)), axis(n)
    return [
        x,
        y,
        te.compute((n, n), lambda i, j: te.sum(x[i, k] * y[k, j], axis=k), "out"),
    ], lambda x, y: x @ y


def workloads(is_cpu):
    """The twelve of the set, and then two that stand apart. Each is a function and its arguments."""
    batch, side = (16, 2) if is_cpu else (1, 1)
    twelve = {
        "softmax": (softmax, 16384 // batch, 4096),
        "softmax_long": (softmax, 512 // batch, 131072),
        "layernorm": (layernorm, 65536 // batch, 768),
        "column_variance": (column_variance, 65536 // batch, 1000),
        "transpose_add": (transpose_add, 8191 // side),
        "stencil7": (stencil7, 384 // side),
        "depthwise5_relu": (conv_relu, 32 // batch, 144, 56, 5, True),
        "conv3_relu": (conv_relu, 32 // batch, 64, 56, 3),
        "l1_distances": (l1_distances, 2048 // side, 256),
        "min_plus": (min_plus, 1024 // side),
        "nearest_centre": (nearest_centre, 262144 // batch, 512, 16),
        "small_bmm": (small_bmm, 4096 // batch, 32),
    }
    return twelve, {
        "product": (product, 1024),
        "two_pass_variance": (two_pass_variance, 65536 // batch, 1000),
    }
