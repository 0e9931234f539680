"""What would change a result is refused, with the stage, the axis and the remedy."""

import numpy as np
import pytest
from helpers.scheduling import BX, TX, TY, row_reduction, run, two_stages

import tilewright as tw
from tilewright import te


def refused(s, args, message, target="llvm"):
    with pytest.raises(tw.InputError, match=message):
        tw.build(s, args, target)


@pytest.mark.parametrize(
    "mark",
    [
        lambda stage, k: stage.parallel(k),
        lambda stage, k: stage.vectorize(k),
        lambda stage, k: stage.bind(k, BX),
        lambda stage, k: stage.bind(k, te.thread_axis("vthread")),
    ],
)
def test_a_reduce_axis_whose_iterations_would_race(mark):
    s, A, B = row_reduction(4, 16)
    mark(s[B], s[B].split(B.op.reduce_axis[0], 4)[1])
    assert "k_inner" in str(tw.lower(s, [A, B]))
    refused(s, [A, B], r"axis k\.inner of B.*it is a reduction.*rfactor")


def test_an_argument_that_is_never_written():
    s, A, B, C = two_stages(4)
    s[B].compute_inline()
    assert "C[i] = (A[i] + 1.0) * 2.0" in str(tw.lower(s, [A, B, C], simple_mode=True))
    refused(s, [A, B, C], "B as an argument: it is inlined.*compute_root")
    refused(te.create_schedule(B.op), [A, B, C], "C as an argument: this schedule never writes it")


def test_an_argument_of_which_only_a_part_is_computed():
    _, A, B, _ = two_stages(8)
    C = te.compute(4, lambda i: B[2 * i], name="C")
    s = te.create_schedule(C.op)
    s[B].compute_at(s[C], C.op.axis[0])
    refused(s, [A, B, C], "cannot return B.*axis i of C.*compute_root")


@pytest.mark.parametrize("n", [8, 1 << 20, te.var("n")])
@pytest.mark.parametrize(
    "read",
    [
        lambda A, i, n: A[i + 1],
        lambda A, i, n: A[i - 1],
        lambda A, i, n: A[n - i],
        lambda A, i, n: te.sum(A[(k := te.reduce_axis((0, i + 1), "k")) + 1], axis=k),
        lambda A, i, n: te.if_then_else(i < n, A[i + 1], 0),
    ],
)
def test_a_read_out_of_bounds(n, read):
    A = te.placeholder(n, name="A")
    B = te.compute(n, lambda i: read(A, i, n), name="B")
    refused(te.create_schedule(B.op), [A, B], "B reads out of bounds.*along .*dimension 0 of A.*if_then_else")


@pytest.mark.parametrize(
    "read",
    [
        lambda A, i: te.if_then_else(i < 7, A[i + 1], 0),
        lambda A, i: te.if_then_else(te.any(i == 0, i == 7), 0, A[i - 1] * A[i + 1]),
        lambda A, i: te.if_then_else(te.all(i > 0, A[i - 1] > 5), 1.0, 0),
        lambda A, i: A[te.min(i + 1, 7)] - 1,
    ],
)
def test_a_guarded_read_is_accepted(read):
    A = te.placeholder(8)
    B = te.compute(8, lambda i: read(A, i))
    assert run(te.create_schedule(B.op), [A, B], "cpu", np.ones(8, np.float32))[-1] == 0


def test_a_read_that_is_out_of_bounds_for_some_sizes_is_refused_at_the_call():
    A = te.placeholder(te.var("n"), name="A")
    B = te.compute(te.var("m"), lambda i: A[2 * i], name="B")
    function, a = tw.build(te.create_schedule(B.op), [A, B]), np.float32(range(5))
    function(a, b := np.zeros(3, np.float32))
    assert b.tolist() == [0, 2, 4]
    with pytest.raises(tw.InputError, match="index 6 along i, and dimension 0 of A has 5"):
        function(a, np.zeros(4, np.float32))


def test_a_scan_that_reads_its_present():
    state = te.placeholder(4, name="S")
    result = te.scan(te.compute(1, lambda t: 1.0), te.compute(4, lambda t: state[t] + 1, name="U"), state)
    refused(te.create_schedule(result.op), [result], "U reads out of bounds.*the past of S")


@pytest.mark.parametrize("target", ["cuda", "opencl"])
def test_too_much_shared_memory(target):
    s, A, B, C = two_stages(2, 1 << 24)
    s[C].bind(C.op.axis[0], BX)
    s[B].compute_at(s[C], C.op.axis[0])
    refused(s, [A, C], r"C needs 67,108,864 bytes of shared memory \(B .*smaller tiles", target)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda b, c, i, j: None, "cannot run B on a GPU: none of its axes is bound"),
        (lambda b, c, i, j: (b.compute_inline(), c.parallel(i)), "axis i of C in parallel on a GPU"),
        (lambda b, c, i, j: (c.bind(i, TX), c.bind(j, TX)), "axis j of C to threadIdx.x: axis i has that"),
        (lambda b, c, i, j: (b.compute_inline(), c.bind(i, TX), c.bind(j, TY)), "4,096 threads a block"),
        (
            lambda b, c, i, j: (b.set_scope("shared"), c.bind(i, BX)),
            "B in shared memory: it is computed outside",
        ),
        (
            lambda b, c, i, j: (c.bind(i, BX), b.compute_at(c, i), b.bind(b.op.axis[1], BX)),
            "bind B to blocks",
        ),
        (
            lambda b, c, i, j: (b.compute_inline(), c.bind(i, TX), c.set_store_predicate(TX.var.equal(0))),
            "lost",
        ),
        (lambda b, c, i, j: c.set_store_predicate(i < 3), "left unwritten"),
        (lambda b, c, i, j: b.double_buffer(), "double-buffer B: it is computed only once"),
        (
            lambda b, c, i, j: (c.bind(i, BX), b.compute_at(c, i), b.double_buffer()),
            "that loop is blockIdx.x",
        ),
        (lambda b, c, i, j: c.storage_align(i, 8, 1), "an argument is contiguous"),
    ],
)
def test_what_a_gpu_cannot_do(schedule, message):
    s, A, B, C = two_stages(64, 64)
    schedule(s[B], s[C], *C.op.axis)
    refused(s, [A, C], message, "cuda")


def test_thread_bindings_are_lowered_but_not_built_for_the_cpu():
    s, A, _, C = two_stages(8)
    s[C].bind(C.op.axis[0], TX)
    assert 'bind("threadIdx.x", 8)' in str(tw.lower(s, [A, C], simple_mode=True))
    refused(s, [A, C], "axis i of C on the CPU: it is bound to threadIdx.x")


def test_a_stage_that_is_also_read_outside_its_loop():
    _, A, B, C = two_stages(8)
    D = te.compute(8, lambda i: B[i] + C[i], name="D")
    s = te.create_schedule(D.op)
    s[B].compute_at(s[C], C.op.axis[0])
    refused(s, [A, D], "compute B at axis i of C: it is also read outside")


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda s, A, B, i, k: s[B].split(i), "either factor or nparts"),
        (lambda s, A, B, i, k: s[B].split(i, 0), "1 or more"),
        (
            lambda s, A, B, i, k: [s[B].split(i, 2) for _ in "12"],
            "has been split or fused; its loops are now i.outer",
        ),
        (lambda s, A, B, i, k: s[B].fuse(i, k), "only some of them are reductions"),
        (lambda s, A, B, i, k: s[B].fuse(s[B].split(i, 2)[0], k), "not neighbours"),
        (lambda s, A, B, i, k: s[B].reorder(i, i), "given twice"),
        (lambda s, A, B, i, k: s[B].compute_inline(), "it is a reduction"),
        (lambda s, A, B, i, k: s.rfactor(B, i), "not a reduction"),
        (lambda s, A, B, i, k: (s.cache_write(B, "local"), s[B].unroll(k)), r"not one of s\[B\].op's axes"),
        (lambda s, A, B, i, k: s.cache_read(B, "local", [B]), "that stage reads A"),
        (lambda s, A, B, i, k: s[A].compute_inline(), "it is an input"),
        (lambda s, A, B, i, k: s[te.placeholder(1, name="Z")], "Z is not in this schedule"),
        (lambda s, A, B, i, k: s[B].tensorize(i, None), "tensorize is not supported"),
        (lambda s, A, B, i, k: s[B].pragma(i, "debug_skip_region"), "'debug_skip_region' is not supported"),
        (lambda s, A, B, i, k: s[B].set_scope("wmma.accumulator"), "'wmma.accumulator' is not supported"),
        (lambda s, A, B, i, k: tw.build(s, [B]), "placeholder A is read"),
        (lambda s, A, B, i, k: tw.build(s, [A, A, B]), "twice"),
        (lambda s, A, B, i, k: tw.build(s, [A, B], "metal"), "metal is not supported"),
        (lambda s, A, B, i, k: tw.build(s, [A, B], "lvm"), "unknown target"),
    ],
)
def test_misuse_is_explained(misuse, message):
    s, A, B = row_reduction(4, 8)
    with pytest.raises(tw.InputError, match=message):
        misuse(s, A, B, *B.op.axis, *B.op.reduce_axis)


def doubling_scan():
    X, S = te.placeholder((9, 4), name="X"), te.placeholder((9, 4))
    Y = te.compute(X.shape, lambda t, i: X[t, i] + 1, name="Y")
    M = te.compute(X.shape, lambda t, i: S[t - 1, i] * 2, name="M")
    U = te.compute(X.shape, lambda t, i: M[t, i] + Y[t - 1, i], name="U")
    R = te.scan(te.compute((1, 4), lambda _, i: X[0, i]), U, S, name="R")
    return te.create_schedule(R.op), X, Y, M, U, R


def test_what_would_mix_or_miss_the_steps_of_a_scan():
    s, X, Y, M, U, R = doubling_scan()
    outer, inner = s[R].split(R.op.scan_axis, 3)
    s[Y].compute_at(s[R], inner)
    refused(s, [X, Y, R], "cannot return Y")
    s[M].compute_at(s[R], outer)
    refused(s, [X, R], r"M at axis R\.idx\.outer of R: it needs each step")
    s[U].fuse(*U.op.axis)
    with pytest.raises(tw.ScheduleError, match="cache_write before fuse"):
        s.cache_write(U, "global")
    with pytest.raises(tw.ScheduleError, match="each needs the one before"):
        s[R].parallel(inner)


def test_a_symbolic_factor_must_be_positive_after_rfactor_too():
    s, A, B = row_reduction(1, 10)
    s.rfactor(B, s[B].split(B.op.reduce_axis[0], factor := te.var("q"))[1])
    function, a, b = tw.build(s, [A, B, factor]), np.ones((1, 10), np.float32), np.zeros(1, np.float32)
    function(a, b, 3)
    assert b == 10
    with pytest.raises(tw.InputError, match="q, a split of B, must be at least 1"):
        function(a, b, 0)


def test_index_arithmetic_past_64_bits_must_ask_to_wrap():
    def hashed(i):
        return (i * 6364136223846793005 + 1) % 1009

    def built(n, body):
        B = te.compute(n, body, name="B")
        return lambda size: run(te.create_schedule(B.op), [B], "cpu", shapes=[size])

    np.testing.assert_array_equal(built(8, lambda i: hashed(i.astype("int64")))(8), hashed(np.arange(8)))
    assert built(te.var("n"), hashed)(1) == 1
    for n in 8, te.var("n"):
        with pytest.raises(tw.InputError, match="in B must fit in 64 bits"):
            built(n, hashed)(8)


def test_kernels_cannot_be_launched_as_often_as_data_says():
    N, (_, A, B, _) = te.placeholder(1, "int32"), two_stages(4, 8)
    k = te.reduce_axis((0, N[0]))
    C = te.compute(8, lambda j: te.sum(B[k, j], axis=k))
    s = te.create_schedule(C.op)
    s[C].reorder(k, *C.op.axis)
    s[B].compute_at(s[C], k)
    for tensor in B, C:
        s[tensor].bind(tensor.op.axis[-1], TX)
    refused(s, [N, A, C], "launch B from a loop whose range depends on data", "cuda")


def test_a_read_in_an_empty_range_or_under_a_flag_is_accepted():
    A, flag = te.placeholder(te.var("n")), te.var("flag", "bool")
    B = te.compute(te.var("m"), lambda i: te.if_then_else(flag, A[i], 0))
    C = te.compute(B.shape, lambda i: te.sum(B[i - 1], axis=te.reduce_axis((0, i))))
    got = run(te.create_schedule(C.op), [A, flag, C], "cpu", np.float32([1, 2, 3]), True, shapes=[3])
    assert got.tolist() == [0, 1, 4]


def test_a_read_out_of_bounds_by_way_of_floats():
    A = te.placeholder(8, name="A")
    B = te.compute(16, lambda i: A[te.round(i * 0.5).astype("int32")], name="B")
    refused(te.create_schedule(B.op), [A, B], "index 8 along i")


def test_index_arithmetic_is_refused_only_where_it_can_pass_64_bits():
    one = te.const(1, "int64")
    B = te.compute(128, lambda i: ((one << i % 63), te.max_value("int64") - i))
    np.testing.assert_equal(
        run(te.create_schedule(B[0].op), B, "cpu"), [1 << np.arange(128) % 63, 2**63 - 1 - np.arange(128)]
    )
    C = te.compute(100_000, lambda i: te.sum((k := te.reduce_axis((i, i + 1))) * k * k * k % 7, axis=k))
    refused(te.create_schedule(C.op), [C], "must fit in 64 bits")


def test_kernels_cannot_be_launched_in_parallel():
    s, A, B, C = two_stages(4, 16)
    s[C].parallel(C.op.axis[0])
    s[B].compute_at(s[C], C.op.axis[0])
    for tensor in B, C:
        s[tensor].bind(tensor.op.axis[1], TX)
    refused(s, [A, C], "launch B from a loop that is parallel, as axis i is", "cuda")


def test_a_double_buffer_cannot_run_ahead_of_an_argument_in_its_loop():
    _, A, B, C = two_stages(4)
    D = te.compute(4, lambda i: C[i] + 1)
    s = te.create_schedule(D.op)
    for tensor in B, C:
        s[tensor].compute_at(s[D], D.op.axis[0])
    s[C].double_buffer()
    refused(s, [A, B, D], "double-buffer C over axis i: it reads B, which the same iteration computes")
