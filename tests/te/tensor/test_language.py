"""Types and arithmetic, against NumPy."""

import operator
import time

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from helpers.scheduling import elementwise, row_reduction, run, spread, two_stages, whole_numbers

import tilewright as tw
from tilewright import te

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]


def element(dtype):
    return te.placeholder((), dtype)()


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("int8", 1, "int32"),
        ("float16", 2, "float16"),
        ("float16", 2.0, "float32"),
        ("float16", "bfloat16", "float32"),
        ("float64", 2.0, "float64"),
        ("int64", 2.0, "float32"),
        ("int32", 1 << 40, "int64"),
        ("int32", "uint32", "uint32"),
        ("uint8", "int16", "int16"),
        ("bool", "int8", "int8"),
        ("int64", "float16", "float16"),
        ("float32", np.float32(2), "float32"),
    ],
)
def test_types_are_promoted_as_in_tvm(a, b, result):
    b = element(b) if isinstance(b, str) else b
    assert (element(a) * b).dtype == (b + element(a)).dtype == result


def test_defaults():
    assert (te.placeholder(3).dtype, te.var("n").dtype, te.const(1).dtype, te.const(1.5).dtype) == (
        "float32",
        "int32",
        "int32",
        "float32",
    )
    assert te.placeholder((1024 / 32, np.int64(2))).shape == (32, 2)
    assert te.compute(4, lambda i: i).dtype == "int32"
    assert te.compute(4, lambda i: i < 2).dtype == "bool"


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda A: te.var("n") / 2, "divides integers"),
        (lambda A: te.placeholder(2.5), "must be an integer"),
        (lambda A: te.placeholder(-1), "from 0 up"),
        (lambda A: te.placeholder(2, "complex64"), "'complex64' is not supported"),
        (lambda A: te.const(300, "int8"), "does not fit in int8"),
        (lambda A: A[0, 0] * 1e300, "does not fit in float32"),
        (lambda A: A[0, 0, 0], "has 2 dimensions"),
        (lambda A: A[0] + 1, "has 2 dimensions"),
        (lambda A: A[A[0, 0], 0], "must be an integer"),
        (lambda A: te.compute(4, lambda i, j: 0), "function of 1 indices"),
        (lambda A: te.compute(4, lambda i: 1 if i == 0 else 2), "if_then_else"),
        (lambda A: te.compute(4, lambda i: max(A[i, i], 0)), "te.max"),
        (lambda A: te.compute(4, lambda i: 0 < i < 3), "te.all"),
        (lambda A: te.compute(4, lambda i: None), "not NoneType"),
        (
            lambda A: te.compute(4, lambda i: A[i, te.reduce_axis((0, 4), "k")]),
            "axis k, which is not its own",
        ),
        (lambda A: te.compute(4, lambda i: te.sum(A[i, 0], axis=te.reduce_axis((0, 4))) + 1), "whole body"),
        (lambda A: te.compute(4, lambda i: te.sum(A[i, 0], axis=[i])), "te.reduce_axis"),
    ],
)
def test_nonsense_is_explained(write, message):
    with pytest.raises(tw.InputError, match=message):
        write(te.placeholder((4, 4), name="A"))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_floor_as_numpys_do(device, dtype):
    info = np.iinfo(dtype)
    edges = np.array([n for n in (info.min, -7, -1, 0, 1, 2, 5, 7, 33, info.max) if n >= info.min], dtype)
    a, b = (np.ascontiguousarray(side) for side in np.meshgrid(edges, edges))
    names = "add sub mul floordiv mod and_ or_ xor lshift rshift lt eq"
    ops = [getattr(operator, name) for name in names.split()]

    def body(x, y):
        four, three = te.const(4, dtype), te.const(3, dtype)
        by_constants = x // four, x % four, x // three, x % three
        return (
            *[op(x, y) for op in ops],
            *by_constants,
            -x,
            ~x,
            te.abs(x),
            te.max(x, y),
            te.popcount(x),
            te.truncmod(x, y),
        )

    with np.errstate(all="ignore"):
        expected = [*[op(a, b) for op in ops], a // 4, a % 4, a // 3, a % 3, -a, ~a, abs(a), np.maximum(a, b)]
        expected += [np.bitwise_count(a.view(f"u{a.itemsize}")), np.fmod(a, b)]
    for place, (got, want) in enumerate(zip(elementwise(body, device, a, b), expected, strict=True)):
        np.testing.assert_array_equal(got, want, str(place))


@pytest.mark.parametrize("dtype", FLOATS)
def test_math_functions(device, dtype):
    same = "exp exp2 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh floor ceil trunc abs"
    pairs = {name: getattr(np, name) for name in same.split()}
    pairs |= {
        "atan": np.arctan,
        "asinh": np.arcsinh,
        "erf": scipy.special.erf,
        "sigmoid": scipy.special.expit,
    }
    pairs |= {"rsqrt": lambda x: x**-0.5, "nearbyint": np.rint, "exp10": lambda x: 10**x}
    x = np.linspace(0.125, 3, 37).astype(dtype)
    results = elementwise(lambda v: (*[getattr(te, name)(v) for name in pairs], te.power(v, v)), device, x)
    wide = x.astype(np.float64)
    for name, got, want in zip(
        [*pairs, "power"], results, [*[f(wide) for f in pairs.values()], wide**wide], strict=True
    ):
        assert got.dtype == dtype
        np.testing.assert_allclose(
            got.astype(float), want, rtol=8 * float(ml_dtypes.finfo(dtype).eps), err_msg=name
        )


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values(device, dtype):
    x = np.array([2.5, -2.5, 0.5, -0.0, np.inf, -np.inf, np.nan, 7], dtype)
    rounded, *got = elementwise(
        lambda v: (
            te.round(v),
            te.max(v, 1),
            te.min(1, v),
            -v,
            v % 2,
            te.isnan(v),
            te.isinf(v),
            te.isfinite(v),
        ),
        device,
        x,
    )
    x, rounded, got = x.astype(float), rounded.astype(float), [each.astype(float) for each in got]
    np.testing.assert_array_equal(rounded, [3, -3, 1, 0, np.inf, -np.inf, np.nan, 7])
    with np.errstate(invalid="ignore"):
        np.testing.assert_equal(
            got, [np.maximum(x, 1), np.minimum(1, x), -x, x % 2, np.isnan(x), np.isinf(x), np.isfinite(x)]
        )
    assert not np.signbit(got[2][3])


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_16_bit_floats_are_rounded_after_every_operation(device, dtype):
    x = np.random.default_rng(0).uniform(1, 200, 500).astype(dtype)
    expected = x * x + x - x * np.array(3, dtype)
    np.testing.assert_array_equal(elementwise(lambda v: v * v + v - v * 3, device, x), expected, strict=True)


def test_a_python_float_keeps_its_digits_beside_float64(device):
    assert elementwise(lambda v: v * 0.1, device, np.ones(1)) == 0.1


@pytest.mark.parametrize("source", ["bool", "int8", "uint32", "int64", "float16", "bfloat16", "float64"])
def test_casts(device, source):
    x = np.array([0, 1, 2.75, 100.5, 1 + 2.0**-11 + 2.0**-40]).astype(source)
    targets = ["bool", *INTEGERS, *FLOATS]
    for target, got in zip(
        targets, elementwise(lambda v: [v.astype(t) for t in targets], device, x), strict=True
    ):
        np.testing.assert_array_equal(got, x.astype(target), strict=True)


def test_index_arithmetic_floors_and_is_exact(device):
    B = te.compute(9, lambda i: ((i - 4) // 3, (i - 4) % 3, te.truncdiv(i - 4, 3), i * 1_000_000_007 % 11))
    s = te.create_schedule(B[0].op)
    spread(s, B[0], device)
    i = np.arange(9)
    np.testing.assert_equal(
        run(s, B, device), [(i - 4) // 3, (i - 4) % 3, np.trunc((i - 4) / 3), i * 1_000_000_007 % 11]
    )


@pytest.mark.parametrize(("reducer", "value"), [(te.max, -np.inf), (te.min, np.inf), (te.max, np.nan)])
def test_reductions_keep_infinities_and_nans(reducer, value):
    s, A, B = row_reduction(1, 3, reducer)
    a = np.float32([[value, 1 if np.isnan(value) else value, 2 if np.isnan(value) else value]])
    np.testing.assert_array_equal(run(s, [A, B], "cpu", a), [value])


def test_a_scan_of_two_states(device):
    m, n = te.var("m"), te.var("n")
    X = te.placeholder((m, n), name="X")
    sums, pairs = te.placeholder((m, n)), te.placeholder((m, n))
    inits = [te.compute((2, n), lambda t, i: X[t, i]) for _ in range(2)]
    first = te.compute((m, n), lambda t, i: sums[t - 1, i] + X[t, i])
    second = te.compute((m, n), lambda t, i: pairs[t - 2, i] + first[t, n - 1 - i])
    results = te.scan(inits, [first, second], [sums, pairs])
    s = te.create_schedule(results[0].op)
    for tensor in *inits, first, second:
        spread(s, tensor, device)
    x = whole_numbers(7, 40)
    a, b = x.copy(), x.copy()
    for t in range(2, 7):
        a[t] = a[t - 1] + x[t]
        b[t] = b[t - 2] + a[t, ::-1]
    np.testing.assert_equal(run(s, [X, *results], device, x, shapes=[x.shape] * 2), [a, b])


NAMES = [
    "int",
    "a b",
    "A",
    "A",
    "张量",
    "",
    "1st",
    "min",
    "M_PI",
    "threadIdx.x",
    "x;\n#error */",
    "member",
    "float4",
    "a\\",
]


def test_any_name_gives_valid_source(device):
    n = te.var("for")
    inputs = [te.placeholder(n, name=name) for name in NAMES]
    k = te.reduce_axis((0, 2), "if")
    B = te.compute(n, lambda float: te.sum(sum(each[float] for each in inputs), axis=k), name="A")
    s = te.create_schedule(B.op)
    loop = spread(s, B, device)
    if device == "cpu":
        s[B].parallel(loop)
    b = np.zeros(3, np.float32)
    tw.build(s, [*inputs, B], device, name="main()")(
        *[np.full(3, i, np.float32) for i in range(len(NAMES))], b
    )
    assert b.tolist() == [2 * sum(range(len(NAMES)))] * 3
    compile(str(tw.lower(s, [*inputs, B])), "text", "exec")


def test_shared_subexpressions_are_computed_once_even_under_a_condition(device):
    def stirred(x):
        for _ in range(60):
            x = x * x % 1009 + x
        return x

    A = te.placeholder(20, "int64")
    B = te.compute(
        21, lambda i: stirred(te.if_then_else(te.all(i > 0, stirred(A[i - 1]) > 0), stirred(A[i - 1]), 3))
    )
    s = te.create_schedule(B.op)
    spread(s, B, device)
    a = np.arange(20)
    np.testing.assert_array_equal(run(s, [A, B], device, a), stirred(np.r_[3, 3, stirred(a[1:])]))
    assert len(str(tw.lower(s, [A, B]))) < 20_000


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floats_floor_as_numpys_do(dtype):
    most, rng = np.finfo(dtype).max, np.random.default_rng(0)
    edges = [-most, -7.5, -1, -0.0, 0, 0.1, 1, most / 1.5, np.inf]
    a, b = (side.ravel() for side in np.meshgrid(edges, edges))
    a, b = (
        np.r_[a, rng.normal(size=2000) / np.finfo(dtype).eps].astype(dtype),
        np.r_[b, rng.normal(size=2000)].astype(dtype),
    )
    with np.errstate(all="ignore"):
        for got, want in zip(
            elementwise(lambda x, y: (x // y, x % y), "cpu", a, b), divmod(a, b), strict=True
        ):
            np.testing.assert_array_equal(got, want)
            np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.slow
def test_long_chains_of_selects_and_a_long_condition(device):
    A, k = te.placeholder(300, "int32"), te.reduce_axis((0, 300))

    def window(i):
        total = A[i]
        for step in range(1, 40):
            total = te.if_then_else(i + step < 300, total + A[i + step], total)
        return total

    def table(i):
        found = -1
        for key in range(300):
            found = te.if_then_else(A[i] == key, A[key], found)
        return found

    def stirred(x):
        for _ in range(40):
            x = x * x % 1009 + 1
        return x

    tensors = [te.compute(300, window), te.compute(300, table)]
    tensors.append(te.compute(1, lambda _: te.sum(A[k], axis=k, where=stirred(A[k]) > 300)))
    s = te.create_schedule([tensor.op for tensor in tensors])
    for tensor in tensors:
        spread(s, tensor, device)
    a = np.random.default_rng(0).permutation(300).astype(np.int32)
    expected = [[a[i : i + 40].sum() for i in range(300)], a[a], [a[stirred(a) > 300].sum()]]
    np.testing.assert_equal(run(s, [A, *tensors], device, a), expected)
    assert len(tw.build(s, [A, *tensors], device).get_source()) < 60_000


@pytest.mark.slow
def test_a_long_sum_and_a_long_chain_of_stages():
    A = te.placeholder(1000)
    B = te.compute(1, lambda i: sum(A[i + j] for j in range(1000)))
    for _ in range(300):
        B = te.compute(1, lambda i: B[i] + 1)  # noqa: B023
    a, s = whole_numbers(1000), te.create_schedule(B.op)
    assert run(s, [A, B], "cpu", a) == a.sum() + 300
    te.AutoInlineInjective(s)
    assert run(s, [A, B], "cpu", a) == a.sum() + 300


def test_an_expression_past_the_limit_is_refused_quickly():
    A, start = te.placeholder(4), time.monotonic()
    with pytest.raises(tw.InputError, match="2,000 deep"):
        te.compute(4, lambda i: sum(A[i] for _ in range(10**9)))
    assert time.monotonic() - start < 60


def test_what_an_op_shows():
    s, A, B = row_reduction(4, 8)
    assert [axis.var.name for axis in B.op.axis + B.op.reduce_axis] == ["i", "k"]
    assert B.op.reduce_axis[0].dom.extent.value == 8
    assert B.op.input_tensors == [A]
    assert str(B.op.body) == "[sum(A[i, k], axis=[k])]"
    s, A, B, C = two_stages(4)
    assert (str(C.op.body[0]), s[C].op) == ("B[i] * 2.0", C.op)
