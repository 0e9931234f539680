"""topi against NumPy, in the interpreter, which is strict about bounds."""

import itertools

import numpy as np
import pytest
import scipy.special
from helpers.scheduling import TX, run, whole_numbers

import tilewright as tw
from tilewright import te
from tilewright.compat.tvm import topi
from tilewright.ir.interpreter import interpret

nn = topi.nn
X, Y = whole_numbers(2, 3, 4), whole_numbers(3, 1, seed=1)
IMAGE, FILTER = whole_numbers(2, 4, 5, 6), whole_numbers(2, 4, 3, 2, seed=1)


def placeholders(arrays):
    return [te.placeholder(each.shape, each.dtype) for each in arrays]


def check(operator, expected, *arrays, dtype=None):
    inputs = placeholders(arrays)
    output = operator(*inputs)
    actual = np.full(topi.utils.get_const_tuple(output.shape), 99, output.dtype)
    function = tw.lower(te.create_schedule(output.op), [*inputs, output]).function
    interpret(function.body, dict(zip(function.parameters, [*arrays, actual], strict=True)), {})
    assert (actual.shape, actual.dtype) == (expected.shape, dtype or expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


RENAMED = {"mod": np.fmod, "floor_mod": np.mod, "round": lambda x: np.floor(x + 0.5), "identity": np.copy}
RENAMED |= {"erf": scipy.special.erf, "sigmoid": scipy.special.expit, "rsqrt": lambda x: x**-0.5}
ARITHMETIC = "add subtract multiply floor_divide mod floor_mod maximum minimum greater less equal not_equal"
ARITHMETIC += " greater_equal less_equal logical_and logical_or logical_xor"
BITWISE = "left_shift right_shift bitwise_and bitwise_or bitwise_xor"


@pytest.mark.parametrize(
    ("dtype", "names"), [("float32", f"{ARITHMETIC} divide power"), ("int32", f"{ARITHMETIC} {BITWISE}")]
)
def test_binary_operators_broadcast(dtype, names):
    a, b = X[0, :1].astype(dtype) * np.array([1, 0, 1, -1], dtype), np.array([[2], [3], [5]], dtype)
    for name in names.split():
        reference = RENAMED.get(name) or getattr(np, name)
        check(getattr(topi, name), reference(a, b), a, b)
        check(lambda b, name=name: getattr(topi, name)(3, b), reference(3, b), b)


def test_functions_of_each_element():
    names = (
        "abs acos asin asinh atan atanh ceil cos cosh erf exp floor identity isfinite isinf isnan log log2"
    )
    x = np.float32([0.1, 0.5, 0.9])
    for name in f"{names} log10 negative round rsqrt sigmoid sin sinh sqrt tan tanh trunc".split():
        check(getattr(topi, name), (RENAMED.get(name) or getattr(np, name))(x), x)


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "all", "any"])
def test_reductions(name):
    x = np.greater(X, -7 if name == "all" else 5) if name in ("all", "any") else X
    for axis, keepdims in itertools.product([None, -1, (2, 0), ()], [False, True]):
        expected = getattr(np, name)(x, axis, keepdims=keepdims)
        check(lambda a, given=(axis, keepdims): getattr(topi, name)(a, *given), expected, x)


def scheduled(way, s, temp):
    stage = s[temp]
    outer, inner = stage.split(stage.op.reduce_axis[0], 4)
    if way == "reorder":
        stage.reorder(inner, outer)
    elif way == "rfactor":
        s.rfactor(temp, inner)
    else:
        stage.bind(inner, TX)


@pytest.mark.parametrize("way", ["reorder", "rfactor", "threads"])
def test_argmax_and_argmin_break_ties_by_index_under_any_schedule(way):
    x = whole_numbers(8, 11).clip(-2, 2)
    x[0], x[1], x[2, [3, 4, 9]] = np.inf, -np.inf, np.nan
    for name, last in itertools.product(["argmax", "argmin"], [False, True]):
        A = te.placeholder(x.shape)
        B = getattr(topi, name)(A, 1, select_last_index=last)
        scheduled(way, s := te.create_schedule(B.op), B.op.input_tensors[0])
        function, actual = tw.lower(s, [A, B]).function, np.full(8, 99, "int32")
        interpret(function.body, dict(zip(function.parameters, [x, actual], strict=True)), {})
        expected = 10 - getattr(np, name)(x[:, ::-1], 1) if last else getattr(np, name)(x, 1)
        assert actual.tolist() == expected.tolist()


J = np.int32([[-5, 1], [2, 30]])
CASES = {
    "argmax of all": (topi.argmax, np.int32(X.argmax()), X),
    "argmin keeps": (lambda x: topi.argmin(x, 1, True), np.int32(X.argmin(1, keepdims=True)), X),
    "argmax of the least": (topi.argmax, np.int32(0), np.int8([-128, -128])),
    "mean": (lambda x: topi.sum(x) / 24, X.mean(), X),
    "truncated": (lambda j: topi.divide(j, 2), np.int32([[-2, 0], [1, 15]]), J),
    "not": (topi.logical_not, X == 0, X),
    "invert": (topi.bitwise_not, ~J, J),
    "sign": (topi.sign, np.sign(X), X),
    "clip": (lambda x: topi.clip(x, -1, 2.5), X.clip(-1, 2.5), X),
    "clip integers": (lambda j: topi.clip(j, 0, 3), np.int8(J).clip(0, 3), np.int8(J)),
    "cast": (lambda x: topi.cast(x, "int16"), np.int16(X), X),
    "where": (lambda x, y: topi.where(topi.less(y, 0), x, 1.5), np.where(Y < 0, X, 1.5), X, Y),
    "full": (lambda: topi.full((2,), "float64", 0.1), np.full(2, 0.1)),
    "full_like": (lambda j: topi.full_like(j, 7), np.full_like(J, 7), J),
    "elemwise_sum": (lambda x: topi.elemwise_sum([x, x, x]), 3 * X, X),
    "broadcast_to": (lambda y: topi.broadcast_to(y, (2, 3, 4)), np.broadcast_to(Y, (2, 3, 4)), Y),
    "reshape": (lambda x: topi.reshape(x, (4, -1, 2)), X.reshape(4, 3, 2), X),
    "reshape nothing": (lambda x: topi.reshape(x, (0, 5)), X[:, :0].reshape(0, 5), X[:, :0]),
    "transpose": (topi.transpose, X.T, X),
    "permute": (lambda x: topi.transpose(x, (1, -1, 0)), X.transpose(1, 2, 0), X),
    "expand_dims": (lambda x: topi.expand_dims(x, -2, 2), X[:, :, None, None], X),
    "squeeze": (topi.squeeze, Y[:, 0], Y[None]),
    "squeeze one": (lambda y: topi.squeeze(y, -1), Y.T, Y[None]),
    "flip": (lambda x: topi.flip(x, 1), X[:, ::-1], X),
    "tile": (lambda y: topi.tile(y, (2, 2, 3)), np.tile(Y, (2, 2, 3)), Y),
    "tile the last": (lambda x: topi.tile(x, [2]), np.tile(X, 2), X),
    "repeat": (lambda x: topi.repeat(x, 2, 1), X.repeat(2, 1), X),
    "concatenate": (lambda x, y: topi.concatenate((y, x, -y), -1), np.hstack([Y, X[0], -Y]), X[0], Y),
    "stack": (lambda x: topi.stack([x, -x, x * 2], 1), np.stack([X, -X, X * 2], 1), X),
    "sections": (lambda x: topi.split(x, 2, 2)[1], X[..., 2:], X),
    "cuts": (lambda x: topi.split(x, [1, 3], -1)[1], X[..., 1:3], X),
    "slice": (lambda x: topi.strided_slice(x, [1, -1, 0], [9, -9], [1, -2, 3]), X[1:, ::-2, ::3], X),
    "slice sizes": (lambda x: topi.strided_slice(x, [1, 1], [2, -1], [5], [2, 1], "size"), X[:, 1:, 1:3], X),
    "take flat": (topi.take, X.take(J, mode="clip"), X, J),
    "take wraps": (lambda x, j: topi.take(x, j, 1, mode="wrap"), X.take(J, 1, mode="wrap"), X, J),
    "take one": (lambda x: topi.take(x, 2, 1, mode="fast"), X[:, 2], X),
    "take batches": (lambda x, j: topi.take(x, j, 1, 1), np.stack([X[0, [0, 1]], X[1, [2, 2]]]), X, J),
    "matmul": (lambda x, y: topi.matmul(x, y, True), X[0].T @ Y, X[0], Y),
    "tensordot": (
        lambda x, y: topi.tensordot(x, y, ([1, 0], [1, 2])),
        np.einsum("abc,dba->cd", X, X.T),
        X,
        X.T,
    ),
    "outer": (lambda y: topi.tensordot(y, y, 0), np.tensordot(Y, Y, 0), Y),
    "inner": (lambda x, y: topi.tensordot(x, y, 2), np.tensordot(X, X[0], 2), X, X[0]),
    "dense": (nn.dense, X[0, :2] @ X[1].T + Y[:, 0], X[0, :2], X[1], Y[:, 0]),
    "dense widens": (lambda j: nn.dense(j, j, None, "int32"), J @ J.T, np.int8(J)),
    "batch_matmul": (nn.batch_matmul, X[:1] @ X.mT, X[:1], X),
    "batch_matmul TN": (lambda x: nn.batch_matmul(x, x, None, None, True, False), X.mT @ X, X),
    "pad": (lambda y: nn.pad(y, [1, 0], [0, 2], 7), np.pad(Y, [(1, 0), (0, 2)], constant_values=7), Y),
    "pad evenly": (lambda j: nn.pad(j, [1, 1]), np.pad(J, 1), J),
    "dilate": (lambda j: nn.dilate(j, [1, 3]), np.int32([[-5, 0, 0, 1], [2, 0, 0, 30]]), J),
    "flatten": (nn.flatten, X.reshape(2, 12), X),
    "relu": (nn.relu, np.maximum(X, 0), X),
    "leaky_relu": (lambda x: nn.leaky_relu(x, 0.1), np.maximum(X, X / 10), X),
    "prelu": (nn.prelu, np.where(X > 0, X, X * Y), X, Y[:, 0]),
    "softmax": (lambda x: nn.softmax(x, 1), scipy.special.softmax(X, 1), X + 1000),
    "log_softmax": (nn.log_softmax, scipy.special.log_softmax(X, -1), X + 1000),
    "global_pool": (lambda x: nn.global_pool(x, "avg"), IMAGE.mean((2, 3), keepdims=True), IMAGE),
    "global max": (lambda x: nn.global_pool(x, "max", "NHWC"), IMAGE.max((1, 2), keepdims=True), IMAGE),
    "adaptive_pool": (
        lambda x: nn.adaptive_pool(x, (2, 1), "avg"),
        np.stack([IMAGE[:, :, :3].mean((2, 3)), IMAGE[:, :, 2:].mean((2, 3))], -1)[..., None],
        IMAGE,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_an_operator_is_numpys(case):
    check(*CASES[case])


def test_slices_are_pythons():
    x = np.arange(5, dtype="int32")
    for begin, end, step in itertools.product([-9, -2, 0, 5], [-9, -1, 3, 2**63 - 1], [-2, 1, 3]):
        bounds = [begin], [end], [step]
        check(lambda a, bounds=bounds: topi.strided_slice(a, *bounds), x[begin:end:step], x)


def convolved(x, w, stride, sides, dilation=1):
    x = np.pad(x, [(0, 0), (0, 0), sides[::2], sides[1::2]])
    height, width = (np.array(w.shape[2:]) - 1) * dilation + 1
    rows, columns = range(0, x.shape[2] - height + 1, stride[0]), range(0, x.shape[3] - width + 1, stride[1])
    patches = [[x[..., i : i + height : dilation, j : j + width : dilation] for j in columns] for i in rows]
    return np.einsum("yxncij,fcij->nfyx", np.array(patches), w)


@pytest.mark.parametrize(
    ("stride", "padding", "sides", "dilation"),
    [((2, 3), "SAME", (1, 1, 1, 0), 1), ((1, 2), 0, (0,) * 4, 2), ((3, 2), (0, 1, 2, 0), (0, 1, 2, 0), 1)],
)
def test_convolutions_in_each_layout(stride, padding, sides, dilation):
    expected, hwio = convolved(IMAGE, FILTER, stride, sides, dilation), FILTER.transpose(2, 3, 1, 0)
    geometry = stride, padding, dilation
    check(lambda x, w: nn.conv2d_nchw(x, w, *geometry), expected, IMAGE, FILTER)
    for operator, order in (nn.conv2d_nhwc, (0, 2, 3, 1)), (nn.conv2d_hwcn, (2, 3, 1, 0)):
        check(
            lambda x, w, f=operator: f(x, w, *geometry),
            expected.transpose(order),
            IMAGE.transpose(order),
            hwio,
        )
    if dilation == 1:
        reference = topi.testing.conv2d_nchw_python(IMAGE, FILTER, stride, padding)
        np.testing.assert_array_equal(reference, expected, strict=True)


def test_grouped_and_depthwise_convolutions():
    w = FILTER.transpose(1, 0, 2, 3)
    expected = np.hstack([convolved(IMAGE[:, [c]], w[c, :, None], (2, 2), (1, 0, 1, 0)) for c in range(4)])
    geometry, grouped = (2, (1, 0), 1), w.reshape(8, 1, 3, 2)
    check(lambda x, w: nn.depthwise_conv2d_nchw(x, w, *geometry), expected, IMAGE, w)
    check(lambda x, w: nn.group_conv2d_nchw(x, w, *geometry, 4), expected, IMAGE, grouped)
    nhwc = [np.moveaxis(each, 1, 3) for each in (expected, IMAGE)]
    check(lambda x, w: nn.depthwise_conv2d_nhwc(x, w, *geometry), *nhwc, w.transpose(2, 3, 0, 1))
    np.testing.assert_array_equal(topi.testing.conv2d_nchw_python(IMAGE, grouped, 2, (1, 0), 4), expected)


def test_a_convolution_has_the_stages_and_axes_that_schedules_expect():
    x, w = placeholders([np.int8(IMAGE), np.int8(FILTER)])
    assert nn.conv2d(x, w, 1, "VALID", 1).op.input_tensors == [x, w]
    y = nn.conv2d_nchw(x, w, 1, 1, 1, out_dtype="int32")
    assert (y.dtype, y.op.input_tensors[0].op.input_tensors) == ("int32", [x])
    assert [axis.name for axis in y.op.axis + y.op.reduce_axis] == ["nn", "ff", "yy", "xx", "rc", "ry", "rx"]
    nhwc = nn.conv2d(x, te.placeholder((1, 1, 6, 2)), 1, 0, 1, layout="NHWC")
    assert [axis.name for axis in nhwc.op.reduce_axis] == ["ry", "rx", "rc"]
    s, visited = te.create_schedule((z := nn.relu(y + 1)).op), []
    topi.utils.traverse_inline(s, z.op, lambda op: visited.append(op.name))
    assert visited == ["conv2d_nchw", "T_add", "T_relu"]
    assert "T_add" not in str(tw.lower(s, [x, w, z]))


@pytest.mark.parametrize(("kind", "include_pad"), [("max", True), ("avg", True), ("avg", False)])
@pytest.mark.parametrize(("dilation", "ceil_mode"), [(1, False), (1, True), (2, True)])
def test_pools(kind, include_pad, dilation, ceil_mode):
    x = IMAGE[:1, :1] - 9
    padded = np.pad(x[0, 0], [(1, 1), (1, 0)], constant_values=0 if kind == "avg" and include_pad else np.nan)
    span, reduce = 2 * dilation + 1, np.nanmax if kind == "max" else np.nanmean
    rows, columns = (range(0, 7 - span + (step if ceil_mode else 1), step) for step in (2, 3))
    expected = [
        [reduce(padded[i : i + span : dilation, j : j + span : dilation]) for j in columns] for i in rows
    ]
    rest = (1, 1, 1, 0), kind, ceil_mode, "NCHW", include_pad
    check(lambda a: nn.pool2d(a, (3, 3), (2, 3), dilation, *rest), np.float32([[expected]]), x)
    if dilation == 1:
        check(lambda a: nn.pool(a, (3, 3), (2, 3), *rest), np.float32([[expected]]), x)


def test_a_network_of_any_batch_compiles():
    x, w = te.placeholder((n := te.var("n"), *IMAGE.shape[1:])), te.placeholder(FILTER.shape)
    features = nn.flatten(nn.global_pool(nn.relu(nn.conv2d(x, w, 1, 1, 1)), "avg"))
    scores = nn.softmax(topi.concatenate([features, topi.strided_slice(features, [1], [9])]))
    best = topi.argmax(scores, 1)
    assert topi.utils.get_const_tuple(features.shape) == (n, 2)
    s = te.create_schedule(best.op)
    got = run(s, [x, w, scores, best], "cpu", IMAGE, FILTER, shapes=[(3, 2), (3,)])
    expected = np.maximum(convolved(IMAGE, FILTER, (1, 1), (1,) * 4), 0).mean((2, 3))[[0, 1, 1]]
    np.testing.assert_allclose(got[0], scipy.special.softmax(expected, 1), rtol=1e-4)
    assert got[1].tolist() == expected.argmax(1).tolist()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: topi.sum(X), "sum takes a tensor, and was given ndarray"),
        (lambda x: topi.sum(x, 4), "sum has no axis 4"),
        (lambda x: topi.all(x), "takes a tensor of bool"),
        (lambda x: topi.argmax(te.placeholder(0)), "no elements"),
        (lambda x: topi.reshape(x, (7, -1)), "are 240 and 238"),
        (lambda x: topi.transpose(x, (0, 0, 1, 2)), "an axis twice"),
        (lambda x: topi.squeeze(x, 0), "are 2 and 1"),
        (lambda x: topi.concatenate([x, topi.transpose(x)]), "are 4 and 5"),
        (lambda x: topi.split(x, 3), "2 elements into 3"),
        (lambda x: topi.split(x, [3, 1], 2), "must rise"),
        (lambda x: topi.strided_slice(x, [0], [1], [0]), "cannot be 0"),
        (lambda x: topi.take(x, x), "must be integers"),
        (lambda x: topi.broadcast_to(x, (4, 4, 5, 6)), "are 2 and 4"),
        (lambda x: topi.matmul(x, x), "inner extents"),
        (lambda x: nn.conv2d(x, x, 0, 0, 1), "stride of conv2d_nchw must be a constant integer from 1"),
        (lambda x: nn.conv2d(x, x, 1, "same", 1), "SAME"),
        (lambda x: nn.conv2d(x, x, 1, 0, 2), "does not fit"),
        (lambda x: nn.conv2d_nhwc(x, x, 1, 0, 1), "are 6 and 5"),
        (lambda x: nn.conv2d(x, x, 1, 0, 1, "NCHW4c"), "layout"),
        (lambda x: nn.global_pool(x, "min"), "pool_type"),
        (lambda x: nn.pad(x, [1, 1]), "are 2 and 4"),
        (lambda x: topi.utils.get_const_int(te.var("n")), "constant integer"),
        (lambda x: topi.utils.get_const_int(te.const(1.5)), "constant integer"),
        (lambda x: topi.einsum("ij", x), "tvm.topi.einsum is not supported"),
        (lambda x: nn.upsampling(x, 2, 2), "tvm.topi.nn.upsampling is not supported"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(tw.InputError, match=message):
        mistake(te.placeholder(IMAGE.shape))
