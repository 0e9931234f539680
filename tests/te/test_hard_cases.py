"""Schedules of the kinds that have given wrong answers in TVM."""

import itertools

import numpy as np
import psutil
import pytest
from helpers.scheduling import BX, TX, TY, row_reduction, run, spread, two_stages, whole_numbers
from helpers.support import ROOT, need_device, oclgrind

import tilewright as tw
from tilewright import te
from tilewright.runtime.registry import open_device

argmax = te.comm_reducer(
    lambda x, y: tuple(te.if_then_else(x[1] >= y[1], a, b) for a, b in zip(x, y, strict=True)),
    lambda t, u: (te.const(-1, t), te.min_value(u)),
)


@pytest.fixture(params=["opencl", "cuda"])
def gpu(request):
    return need_device(request.param)


def test_more_parts_than_elements(device):
    s, A, B, C = two_stages(5)
    outer, _ = s[C].split(C.op.axis[0], nparts=16)
    s[B].compute_at(s[C], outer)
    if device != "cpu":
        s[C].bind(outer, TX)
    a = whole_numbers(5)
    np.testing.assert_array_equal(run(s, [A, C], device, a), (a + 1) * 2)


@pytest.mark.parametrize("reducer", [te.sum, te.max])
@pytest.mark.parametrize("parts", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_nested_rfactors_of_splits_that_do_not_divide(reducer, parts):
    s, A, B = row_reduction(3, 37, reducer)
    BF = s.rfactor(B, s[B].split(B.op.reduce_axis[0], 7)[parts[0]])
    assert BF.shape == ((6, 7)[parts[0]], 3)
    assert s[B].op is not B.op
    s.rfactor(BF, s[BF].split(BF.op.reduce_axis[0], 4)[parts[1]])
    a = whole_numbers(3, 37) - 9
    np.testing.assert_array_equal(run(s, [A, B], "cpu", a), a.sum(1) if reducer is te.sum else a.max(1))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("factor", [3, 7, 10])
def test_compute_at_under_a_fused_split_that_does_not_divide(symbolic, factor):
    s, A, B, C = two_stages(*((te.var("n"), te.var("m")) if symbolic else (5, 7)))
    s[B].compute_at(s[C], s[C].split(s[C].fuse(*C.op.axis), factor)[0])
    a = whole_numbers(5, 7)
    np.testing.assert_array_equal(run(s, [A, C], "cpu", a, shapes=[a.shape]), (a + 1) * 2)


@pytest.mark.parametrize(
    ("threads", "rows"), [(1, 3), (7, 1), (13, 3), (16, 2), (16, 3), (32, 3), (96, 2), (100, 1)]
)
def test_the_greatest_of_negative_values_across_threads_beside_threadidx_y_in_a_loop(gpu, threads, rows):
    s, A, B = row_reduction(11, 150, te.max)
    block, rest = s[B].split(B.op.axis[0], 2 * rows)
    _, row = s[B].split(rest, rows)
    s[B].bind(block, BX)
    s[B].bind(row, TY)
    s[B].bind(s[B].split(B.op.reduce_axis[0], threads)[1], TX)
    a = -1 - np.random.default_rng(0).random((11, 150), np.float32)
    np.testing.assert_array_equal(run(s, [A, B], gpu, a), a.max(1))


def test_a_reduction_over_threadidx_y_and_over_as_many_threads_as_the_call_has_columns(gpu):
    s, A, B = row_reduction(4, te.var("m"))
    s[B].bind(B.op.axis[0], TX)
    s[B].bind(B.op.reduce_axis[0], TY)
    function, b = tw.build(s, [A, B], gpu), np.ones(4, np.float32)
    for columns in 0, 1, 9, 70:
        function(a := whole_numbers(4, columns), b)
        np.testing.assert_array_equal(b, a.sum(1))
    with pytest.raises(tw.ScheduleError, match="threads a block"):
        function(whole_numbers(4, 5000), b)


@pytest.mark.parametrize("threads", [5, 32, 64])
def test_argmax_across_threads_keeps_the_first_of_a_tie(gpu, threads):
    A, k = te.placeholder((6, 200)), te.reduce_axis((0, 200))
    at, best = te.compute(6, lambda i: argmax((k, A[i, k]), axis=k))
    s = te.create_schedule(at.op)
    s[at].bind(at.op.axis[0], BX)
    s[at].bind(s[at].split(k, nparts=threads)[0], TX)
    a = whole_numbers(6, 200)
    np.testing.assert_equal(run(s, [A, at, best], gpu, a), [a.argmax(1), a.max(1)])


@pytest.mark.parametrize(("readers", "fetchers"), [(8, 32), (32, 8)])
def test_one_thread_axis_with_two_extents_is_guarded(gpu, readers, fetchers):
    A = te.placeholder(100, name="A")
    B = te.compute(97, lambda i: A[i] + A[i + 3], name="B")
    s = te.create_schedule(B.op)
    AS = s.cache_read(A, "shared", [B])
    block, thread = s[B].split(B.op.axis[0], readers)
    s[B].bind(block, BX)
    s[B].bind(thread, TX)
    s[AS].compute_at(s[B], thread)
    s[AS].bind(s[AS].split(AS.op.axis[0], fetchers)[1], TX)
    a = whole_numbers(100)
    np.testing.assert_array_equal(run(s, [A, B], gpu, a), a[:-3] + a[3:])


def test_softmax_in_one_kernel(gpu):
    A = te.placeholder((5, 70))
    k, r = te.reduce_axis((0, 70)), te.reduce_axis((0, 70))
    top = te.compute(5, lambda i: te.max(A[i, k], axis=k))
    powers = te.compute(A.shape, lambda i, j: te.exp(A[i, j] - top[i]))
    total = te.compute(5, lambda i: te.sum(powers[i, r], axis=r))
    B = te.compute(A.shape, lambda i, j: powers[i, j] / total[i])
    s = te.create_schedule(B.op)
    te.schedule.AutoInlineInjective(s)
    s[B].bind(B.op.axis[0], BX)
    for tensor, axis in (B, B.op.axis[1]), (top, k), (total, r):
        s[tensor].bind(s[tensor].split(axis, 32)[1], TX)
        if tensor is not B:
            s[tensor].compute_at(s[B], B.op.axis[0])
    a = whole_numbers(5, 70)
    np.testing.assert_allclose(run(s, [A, B], gpu, a), np.exp(a) / np.exp(a).sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize("length", [0, 1, 8, 21])
def test_a_vectorized_split_that_does_not_divide_has_a_vector_body_and_a_tail(device, length):
    s, A, B, C = two_stages(te.var("n"))
    s[B].compute_inline()
    outer, inner = s[C].split(C.op.axis[0], 4)
    s[C].vectorize(inner)
    if device != "cpu":
        s[C].bind(outer, BX)
    function = tw.build(s, [A, C], device)
    assert ("vload4" if device == "opencl" else "tw_float32x4") in function.get_source()
    a, room = whole_numbers(length), np.full(length + 8, 99, np.float32)
    function(a, room[:length])
    assert room.tolist() == [*((a + 1) * 2), *[99] * 8]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [((1 << 31) + 70,), (65540, 32770)])
@pytest.mark.parametrize("symbolic", [False, True])
def test_indices_past_two_to_the_31(device, shape, symbolic):
    size = int(np.prod(shape))
    if psutil.virtual_memory().available < 3 * size and device != "cpu":
        pytest.skip("the device's copy of a 2 GiB array does not fit")
    if device == "opencl" and open_device("opencl").native.max_mem_alloc_size < size:
        pytest.skip("this OpenCL device has no buffers of 2 GiB")
    A = te.placeholder([te.var("n") for _ in shape] if symbolic else shape, "int8")
    B = te.compute(8, lambda i: A(*[n - 1 for n in A.shape[:-1]], A.shape[-1] - 8 + i))
    s = te.create_schedule(B.op)
    spread(s, B, device)
    # Pages that are never touched take no memory.
    a = np.zeros(shape, np.int8)
    a.reshape(-1)[-8:] = range(1, 9)
    assert run(s, [A, B], device, a).tolist() == list(range(1, 9))


def test_a_loop_of_more_than_two_to_the_31_iterations():
    k = te.reduce_axis((0, (1 << 31) + 5))
    B = te.compute((), lambda: te.max(k.astype("int64"), axis=k))
    assert run(te.create_schedule(B.op), [B], "cpu") == (1 << 31) + 4


def test_rows_of_a_sparse_matrix(device):
    n = te.var("n")
    starts, values = te.placeholder(n + 1, "int32"), te.placeholder(te.var("entries"))

    def row(i):
        k = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(values[k], axis=k)

    B = te.compute(n, row)
    s = te.create_schedule(B.op)
    spread(s, B, device)
    s[B].split(B.op.reduce_axis[0], 4)
    got = run(s, [starts, values, B], device, np.int32([0, 0, 5, 6]), np.float32(range(6)), shapes=[3])
    assert got.tolist() == [0, 10, 5]


def test_an_argument_that_is_computed_at_a_loop_is_written_whole():
    s, A, B, C = two_stages(te.var("n"))
    s[B].compute_at(s[C], s[C].split(C.op.axis[0], 4)[0])
    a = whole_numbers(10)
    np.testing.assert_equal(run(s, [A, B, C], "cpu", a, shapes=[10, 10]), [a + 1, (a + 1) * 2])


def test_large_temporaries_under_a_parallel_loop_are_each_threads_own():
    s, A, B, C = two_stages(64, 50_000)
    s[B].compute_at(s[C], C.op.axis[0])
    s[C].parallel(C.op.axis[0])
    a, c = whole_numbers(64, 50_000), np.empty((64, 50_000), np.float32)
    tw.build(s, [A, C], threads=4)(a, c)
    np.testing.assert_array_equal(c, (a + 1) * 2)


def test_a_vectorized_argmax_that_reads_its_index_only_under_a_condition(device):
    A, k = te.placeholder((8, 16)), te.reduce_axis((0, 8))
    at, best = te.compute(16, lambda j: argmax((k, A[k, j]), axis=k))
    s = te.create_schedule(at.op)
    rest, lane = s[at].split(at.op.axis[0], 4)
    thread, vector = s[at].split(rest, 2)
    s[at].reorder(thread, k, vector, lane)
    s[at].vectorize(lane)
    if device != "cpu":
        s[at].bind(thread, TX)
    a = whole_numbers(8, 16)
    np.testing.assert_equal(run(s, [A, at, best], device, a), [a.argmax(0), a.max(0)])


def test_an_argument_that_is_computed_at_a_loop_on_the_host_is_a_kernel_of_its_own(gpu):
    _, A, B, _ = two_stages(4, 64)
    C = te.compute(A.shape, lambda i, j: B[i, 63 - j] * 2)
    s = te.create_schedule(C.op)
    s[B].compute_at(s[C], C.op.axis[0])
    for tensor in B, C:
        s[tensor].bind(tensor.op.axis[1], TX)
    a = whole_numbers(4, 64)
    np.testing.assert_equal(run(s, [A, B, C], gpu, a), [a + 1, (a[:, ::-1] + 1) * 2])


def nested_double_buffers(device):
    A = te.placeholder((4, 4, 8))
    B = te.compute(A.shape, lambda i, j, k: A[i, j, k] + 1)
    C = te.compute(A.shape, lambda i, j, k: B[i, j, 7 - k] * 2)
    D = te.compute(A.shape, lambda i, j, k: C[i, j, 7 - k] + 1)
    s = te.create_schedule(D.op)
    for tensor, reader, place in (C, D, 0), (B, C, 1):
        s[tensor].compute_at(s[reader], reader.op.axis[place])
        s[tensor].set_scope("shared")
        s[tensor].double_buffer()
    for tensor in B, C, D:
        s[tensor].bind(tensor.op.axis[2], TX)
    a = whole_numbers(4, 4, 8)
    np.testing.assert_array_equal(run(s, [A, D], device, a), a * 2 + 3)


def test_nested_double_buffers_and_the_example_do_not_race():
    code = f"""
import runpy
runpy.run_path({__file__!r})["nested_double_buffers"]("opencl")
from helpers.scheduling import np, run, whole_numbers
s, args = runpy.run_path({str(ROOT / "examples" / "schedules.py")!r})["gpu_gemm"](40, (2, 1), (4, 8), 8)
a = whole_numbers(40, 40)
print(np.array_equal(run(s, args, "opencl", a, a), a @ a))
"""
    assert oclgrind(code) == ("", "True\n")


def test_an_address_with_data_in_it_does_not_wrap():
    n = te.var("n")
    A, back = te.placeholder(n, "uint8"), te.placeholder(1, "int32")
    B = te.compute(4, lambda j: A[n - 4 + j - back[0]])
    a = np.zeros((1 << 31) + 16, np.uint8)
    a[-5:] = range(5)
    assert run(te.create_schedule(B.op), [A, back, B], "cpu", a, np.int32([1])).tolist() == [0, 1, 2, 3]


def test_rfactor_beside_an_axis_whose_range_depends_on_it():
    A, k = te.placeholder((7, 7)), te.reduce_axis((0, 7))
    j = te.reduce_axis((0, k + 1))
    B = te.compute((), lambda: te.sum(A[k, j], axis=[k, j]))
    s = te.create_schedule(B.op)
    s.rfactor(B, s[B].split(k, 3)[1])
    a = whole_numbers(7, 7)
    assert run(s, [A, B], "cpu", a) == np.tril(a).sum()


def test_a_long_chain_of_stages_each_inside_the_next():
    chain = [te.placeholder(3)]
    for _ in range(130):
        chain.append(te.compute(3, lambda i: chain[-1][i] + 1))
    s = te.create_schedule(chain[-1].op)
    for inner, outer in itertools.pairwise(chain[1:]):
        s[inner].compute_at(s[outer], outer.op.axis[0])
    assert run(s, [chain[0], chain[-1]], "cpu", np.float32([0, 1, 2])).tolist() == [130, 131, 132]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "unrolled"), [(32, 256, 16, 4), (7, 300, 13, 1), (9, 12, 3, 3)]
)
def test_sums_that_are_held_in_registers(dtype, rows, depth, columns, unrolled):
    A, B = te.placeholder((rows, depth), dtype), te.placeholder((depth, columns), dtype)
    k = te.reduce_axis((0, depth))
    C = te.compute((rows, columns), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k, init=1), name="C")
    s = te.create_schedule(C.op)
    outer, inner = s[C].split(k, unrolled)
    s[C].reorder(outer, C.op.axis[0], inner, C.op.axis[1])
    s[C].vectorize(C.op.axis[1])
    assert "C_sums" in tw.build(s, [A, B, C]).get_source()
    a, b = whole_numbers(rows, depth, dtype=dtype), whole_numbers(depth, columns, dtype=dtype, seed=1)
    np.testing.assert_array_equal(run(s, [A, B, C], "cpu", a, b), a @ b + 1)


def test_many_parallel_stages():
    chain = [te.placeholder((te.var("n"), 3))]
    for _ in range(40):
        chain.append(te.compute(chain[0].shape, lambda i, j: chain[-1][i, 2 - j] + j))
    s = te.create_schedule(chain[-1].op)
    for inner, outer in zip(chain[1::2], chain[2::2], strict=True):
        s[inner].compute_at(s[outer], outer.op.axis[0])
        s[outer].parallel(outer.op.axis[0])
    a = whole_numbers(50, 3)
    np.testing.assert_array_equal(run(s, [chain[0], chain[-1]], "cpu", a, shapes=[a.shape]), a + 40)


def test_a_reducer_that_chooses_between_its_element_and_an_input(gpu):
    labels, A, k = te.placeholder((64, 9), "int32"), te.placeholder((64, 9)), te.reduce_axis((0, 9))
    at, best = te.compute(64, lambda i: argmax((labels[i, k], A[i, k]), axis=k))
    s = te.create_schedule(at.op)
    spread(s, at, gpu)
    assert "restrict" not in tw.build(s, [labels, A, at, best], gpu).get_source()
    names, a = whole_numbers(64, 9, dtype="int32", seed=1), whole_numbers(64, 9)
    np.testing.assert_equal(
        run(s, [labels, A, at, best], gpu, names, a), [names[range(64), a.argmax(1)], a.max(1)]
    )
