"""A schedule may rearrange a reduction only where its reducer gives the same result."""

import numpy as np
import pytest
from helpers.scheduling import TX, TY, run, whole_numbers
from scipy.special import logsumexp

import tilewright as tw
from tilewright import te

INF = float("inf")


def reducer(combine, *identity):
    return te.comm_reducer(
        combine, lambda *types: [te.const(x, t) for x, t in zip(identity, types, strict=True)], "mine"
    )


def pick(first, x, y):
    return tuple(te.if_then_else(first, a, b) for a, b in zip(x, y, strict=True))


def welford(x, y):
    count, delta = x[0] + y[0], y[1] - x[1]
    return count, x[1] + delta * y[0] / count, x[2] + y[2] + delta * delta * x[0] * y[0] / count


def softmax(x, y):
    top = te.max(x[0], y[0])
    return top, x[1] * te.exp(x[0] - top) + y[1] * te.exp(y[0] - top)


def log_add(x, y):
    return te.max(x, y) + te.log1p(te.exp(-te.abs(x - y)))


def compose(x, y):
    return x[0] * y[0], x[1] * y[0] + y[1]


def plain(a, k):
    return a


def reduction(combine, identity, dtype="float32", term=plain, length=12, where=None, init=None):
    A, k = te.placeholder(length, dtype, "A"), te.reduce_axis((0, length), "k")
    options = {"where": where and where(k), "init": init}
    results = te.compute(1, lambda _: reducer(combine, *identity)(term(A[k], k), axis=k, **options), "B")
    outputs = list(results) if isinstance(results, tuple) else [results]
    return te.create_schedule(outputs[0].op), [A, *outputs], k


def keep_order(s, B, k):
    outer, inner = s[B].split(k, 5)
    s[B].unroll(s[B].split(s[B].fuse(outer, inner), 2)[1])


def swap_a_single_iteration(s, B, k):
    s[B].reorder(*s[B].split(k, nparts=1)[::-1])


def swap(s, B, k):
    s[B].reorder(*s[B].split(k, 4)[::-1])


def swap_and_fuse(s, B, k):
    outer, inner = s[B].split(k, 4)
    s[B].reorder(inner, outer)
    s[B].fuse(inner, outer)


def factor_blocks(s, B, k):
    s.rfactor(B, s[B].split(k, 4)[0])


def factor_strides(s, B, k):
    s.rfactor(B, s[B].split(k, 4)[1])


def factor_then_swap(s, B, k):
    s.rfactor(B, s[B].split(k, 2)[0])
    swap(s, B, s[B].op.reduce_axis[0])


def threads_blocks(s, B, k):
    s[B].bind(s[B].split(k, 4)[0], TX)


def threads_strides(s, B, k):
    s[B].bind(s[B].split(k, 4)[1], TX)


def threads_transposed(s, B, k):
    for axis, thread in zip(s[B].split(k, 4), [TX, TY], strict=True):
        s[B].bind(axis, thread)


def cache_then_factor(s, B, k):
    cache = s.cache_write(list(B.op.outputs), "local")[0]
    factor_strides(s, cache, s[cache].op.reduce_axis[0])


IN_ORDER = [keep_order, swap_a_single_iteration, lambda s, B, k: s.rfactor(B, k)]
REORDERING = [swap, swap_and_fuse]
REGROUPING = [factor_blocks, threads_blocks]
BOTH = [factor_strides, factor_then_swap, threads_strides, threads_transposed, cache_then_factor]
ALL = IN_ORDER + REORDERING + REGROUPING + BOTH

# Each with the arguments of `reduction`, and the schedules that leave its result alone.
REDUCERS = {
    "subtraction": ((lambda x, y: x - y, [0]), IN_ORDER + REORDERING),
    "unsigned subtraction": ((lambda x, y: x - y, [0], "uint8"), IN_ORDER + REORDERING),
    "half subtraction": ((lambda x, y: x - y, [0], "float16"), IN_ORDER + REORDERING),
    "subtraction of tiny terms": (
        (lambda x, y: x - y, [0], "float32", lambda a, k: a * 1e-9),
        IN_ORDER + REORDERING,
    ),
    "subtraction of rare terms": (
        (lambda x, y: x - y, [0], "int32", lambda a, k: te.if_then_else(a == 1000, 1, 0)),
        IN_ORDER + REORDERING,
    ),
    "sum of squares": ((lambda x, y: x + y * y, [0]), IN_ORDER + REORDERING),
    "sum from 1": ((lambda x, y: x + y, [1], "int64"), IN_ORDER + REORDERING),
    "sum of large terms from 1": (
        (lambda x, y: x + y, [1], "float32", lambda a, k: a * 1e6),
        IN_ORDER + REORDERING,
    ),
    "product from 2": ((lambda x, y: x * y, [2], "float64"), IN_ORDER + REORDERING),
    "parity from true": ((lambda x, y: x ^ y, [True], "bool"), IN_ORDER + REORDERING),
    "average": ((lambda x, y: (x + y) / 2, [0]), IN_ORDER),
    "hash": ((lambda x, y: x * 31 + y, [0], "int32"), IN_ORDER),
    "signed saturation": ((lambda x, y: te.min(x + y, 1000), [0], "int32"), IN_ORDER),
    "nand": ((lambda x, y: ~(x & y), [True], "bool"), IN_ORDER),
    "sum and difference": (
        (lambda x, y: (x[0] + y[0], x[1] - y[1]), [0, 0], "float32", lambda a, k: (a, a)),
        IN_ORDER + REORDERING,
    ),
    "last nonzero": ((lambda x, y: te.if_then_else(y == 0, x, y), [0]), IN_ORDER + REGROUPING),
    "first with its index": (
        (lambda x, y: pick(x[0] >= 0, x, y), [-1, 0], "float32", lambda a, k: (k, a)),
        IN_ORDER + REGROUPING,
    ),
    "affine maps": ((compose, [1, 0], "float32", lambda a, k: (a, a + 1)), IN_ORDER + REGROUPING),
    "count above 5": ((lambda x, y: x + te.if_then_else(y > 5.0, 1.0, 0.0), [0]), IN_ORDER + REORDERING),
    "count of 777s": (
        (lambda x, y: x + te.if_then_else(y == 777, 1, 0), [0], "int32"),
        IN_ORDER + REORDERING,
    ),
    "count of NaNs": ((lambda x, y: x + te.if_then_else(te.isnan(y), 1.0, 0.0), [0]), IN_ORDER + REORDERING),
    "count of infinities": (
        (lambda x, y: x + te.if_then_else(te.isinf(y), 1.0, 0.0), [0]),
        IN_ORDER + REORDERING,
    ),
    "sum of clipped terms": ((lambda x, y: x + te.min(y, 50.0), [0]), IN_ORDER + REORDERING),
    "sum of small terms": ((lambda x, y: x + te.if_then_else(y < 100.0, y, 0.0), [0]), IN_ORDER + REORDERING),
    "clamped sum": ((lambda x, y: te.max(te.min(x + y, 100.0), -100.0), [0]), IN_ORDER),
    "24-bit saturation": ((lambda x, y: te.max(te.min(x + y, 2**23 - 1), -(2**23)), [0], "int32"), IN_ORDER),
    "slow decay": ((lambda x, y: x * 0.99999 + y, [0], "float64"), IN_ORDER),
    "sum without NaNs": ((lambda x, y: x + te.if_then_else(te.isnan(y), 0.0, y), [0]), ALL),
    "max by comparison": ((lambda x, y: te.if_then_else(x > y, x, y), [-INF]), ALL),
    "max that keeps NaN": ((lambda x, y: te.if_then_else(te.any(x > y, te.isnan(x)), x, y), [-INF]), ALL),
    "modular sum": ((lambda x, y: (x + y) % 1_000_000_007, [0], "int32"), ALL),
    "double log-sum-exp": ((log_add, [-INF], "float64"), ALL),
    "guarded weighted mean": (
        (
            lambda x, y: (x[0] + y[0], (x[0] * x[1] + y[0] * y[1]) / (x[0] + y[0] + 1e-9)),
            [0, 0],
            "float64",
            lambda a, k: (a, a * a),
        ),
        ALL,
    ),
    "half sum": ((lambda x, y: x + y, [0], "float16"), ALL),
    "product": ((lambda x, y: x * y, [1]), ALL),
    "wrapping product": ((lambda x, y: x * y, [1], "int8"), ALL),
    "modular product": ((lambda x, y: x * y % 10007, [1], "int32"), ALL),
    "max from 0": ((te.max, [0]), ALL),
    "largest magnitude": ((lambda x, y: te.if_then_else(te.abs(x) >= te.abs(y), x, y), [0]), ALL),
    "sum of magnitudes": ((lambda x, y: x + te.abs(y), [0]), ALL),
    "saturation of counts": ((lambda x, y: te.min(x + y, 9), [0], "int32", lambda a, k: te.popcount(a)), ALL),
    "hypot": ((te.hypot, [0]), ALL),
    "xor": ((lambda x, y: x ^ y, [0], "uint64"), ALL),
    "and": ((lambda x, y: x & y, [-1], "int32"), ALL),
    "any": ((lambda x, y: te.any(x, y), [False], "bool"), ALL),
    "log-sum-exp": ((log_add, [-INF]), ALL),
    "plain log-sum-exp": ((lambda x, y: te.log(te.exp(x) + te.exp(y)), [-3e38]), ALL),
    "softmax": ((softmax, [-INF, 0], "float32", lambda a, k: (a, 1.0)), ALL),
    "welford": ((welford, [0, 0, 0], "float32", lambda a, k: (1.0, a, 0.0)), ALL),
    "welford of groups": ((welford, [0, 0, 0], "float32", lambda a, k: (a, a * 2, a * a)), ALL),
    "argmax": ((lambda x, y: pick(x[1] >= y[1], x, y), [-1, -INF], "float32", lambda a, k: (k, a)), ALL),
    "argmax that ties with its identity": (
        (lambda x, y: pick(x[1] > y[1], x, y), [-1, 0], "uint8", lambda a, k: (k, a % 2)),
        ALL,
    ),
    "argmin of few values": (
        (lambda x, y: pick(x[1] < y[1], x, y), [-1, 99], "int32", lambda a, k: (k, a % 2)),
        ALL,
    ),
}


@pytest.mark.slow_after(8)
@pytest.mark.parametrize("name", REDUCERS)
def test_a_schedule_is_refused_just_where_it_would_change_the_result(name):
    definition, sound = REDUCERS[name]
    accepted = []
    for schedule in ALL:
        s, args, k = reduction(*definition)
        schedule(s, args[1], k)
        if not tw.lower(s, args).build_errors:
            accepted.append(schedule)
    assert accepted == [schedule for schedule in ALL if schedule in sound]


@pytest.mark.parametrize(
    ("schedule", "action"),
    [
        (factor_strides, "rfactor B"),
        (threads_blocks, "reduce axis k.outer of B across threads"),
        (swap, "put the reduce loops of B in the order k.inner, k.outer"),
    ],
)
def test_the_refusal_shows_terms_whose_result_changes(schedule, action):
    s, args, k = reduction(lambda x, y: x * 2 + y, [0], "int32")
    schedule(s, args[1], k)
    with pytest.raises(tw.ScheduleError, match=f"cannot {action}: .* mine .* terms .* give .*associative"):
        tw.build(s, args, "cuda")


def test_two_reduce_axes_keep_their_order_unless_they_are_swapped():
    A, j, k = te.placeholder((3, 4), "int32"), te.reduce_axis((0, 3)), te.reduce_axis((0, 4))
    B = te.compute(1, lambda _: reducer(lambda x, y: x * 3 + y, 0)(A[j, k], axis=[j, k]))
    s, a = te.create_schedule(B.op), whole_numbers(3, 4, dtype="int32")
    s[B].reorder(j, B.op.axis[0], k)
    assert run(s, [A, B], "cpu", a) == np.polyval(a.ravel(), 3)
    s[B].reorder(k, j)
    with pytest.raises(tw.ScheduleError, match="in the order"):
        tw.build(s, [A, B])


def test_an_identity_that_would_beat_the_initial_value_is_refused():
    s, args, k = reduction(te.max, [0], init=-5.0)
    factor_blocks(s, args[1], k)
    with pytest.raises(tw.ScheduleError, match="rfactor B"):
        tw.build(s, args)


def spread_terms(s, B, k, device, **split):
    """Gives each group of terms a thread, or on the CPU a partial result."""
    outer, inner = s[B].split(k, **split)
    part = outer if "nparts" in split else inner
    return s.rfactor(B, part) if device == "cpu" else s[B].bind(part, TX)


@pytest.mark.parametrize("groups", [5, 32, 64])
def test_neighbouring_groups_keep_the_order_of_their_terms(device, groups):
    s, args, k = reduction(compose, [1, 0], "int32", lambda a, k: (a * 0 + 3, a), length=100)
    spread_terms(s, args[1], k, device, nparts=groups)
    a = whole_numbers(100, dtype="int32")
    exact = sum(int(x) * 3**power for power, x in enumerate(a[::-1]))
    assert run(s, args, device, a)[1].view("uint32") == exact % 2**32


def test_groups_with_no_terms_do_not_make_a_nan(device):
    a = (padded := whole_numbers(8))[3:]
    for name, expected in [
        ("log-sum-exp", logsumexp(a)),
        ("softmax", [a.max(), np.exp(a - a.max()).sum()]),
        ("welford", [5, a.mean(), 5 * a.var()]),
    ]:
        s, args, k = reduction(*REDUCERS[name][0], length=8, where=lambda k: k >= 3)
        spread_terms(s, args[1], k, device, nparts=8)
        np.testing.assert_allclose(np.ravel(run(s, args, device, padded)), expected, rtol=1e-5)
