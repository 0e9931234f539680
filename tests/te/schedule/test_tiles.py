"""The primitives for whole tiles and rows: pad, partition, the scope thread, and cache_read's options."""

import numpy as np
import pytest
from helpers.expressions import product
from helpers.scheduling import BX, TX, row_reduction, run, two_stages, whole_numbers

import tilewright as tw
from tilewright import te
from tilewright.ir.interpreter import interpret


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_padded_tile_has_no_guards_and_reads_nothing_out_of_bounds(is_packed):
    A, B, C = product(5, 7, 3)
    s = te.create_schedule(C.op)
    sums = s.cache_write(C, "local")
    stages = [sums, s.cache_read(B, "local", [sums])] if is_packed else [sums]
    _, column, _, _ = s[C].tile(*C.op.axis, 4, 4)
    for each in stages:
        s[each].compute_at(s[C], column)
        s[each].pad(each.op.axis[1], 3)
    lowered = tw.lower(s, [A, B, C])
    assert lowered.count(" if ") == 2, lowered
    arrays = whole_numbers(5, 3), whole_numbers(3, 7), np.zeros((5, 7), "float32")
    interpret(lowered.function.body, dict(zip(lowered.function.parameters, arrays, strict=True)), {})
    np.testing.assert_array_equal(arrays[2], arrays[0] @ arrays[1])


def test_padding_is_refused_where_the_reads_are_not_a_tile():
    A, J = te.placeholder(9), te.placeholder(9, "int32")
    B = te.compute(9, lambda i: A[i] + 1, name="B")
    C = te.compute(9, lambda i: B[J[i]])
    s = te.create_schedule(C.op)
    s[B].compute_at(s[C], C.op.axis[0])
    s[B].pad()
    with pytest.raises(tw.ScheduleError, match="cannot pad B"):
        tw.build(s, [A, J, C])


def test_partition_gives_full_tiles_a_loop_with_no_test():
    s, A, B, C = two_stages(3, 10)
    s[B].compute_inline()
    s[C].pragma(s[C].split(C.op.axis[1], 4)[1], "partition")
    assert "if j_outer < 2:\n                for j_inner in range(4):\n                    C[" in tw.lower(
        s, [A, C]
    )
    np.testing.assert_array_equal(run(s, [A, C], "cpu", a := whole_numbers(3, 10)), (a + 1) * 2)


def in_threads(factor):
    s, A, B = row_reduction(3, 100)
    row = s.cache_read(A, "thread", [B])
    s[B].bind(B.op.axis[0], BX)
    s[B].bind(s[B].split(B.op.reduce_axis[0], 32)[1], TX)
    s[row].compute_at(s[B], B.op.axis[0])
    s[row].bind(s[row].split(s[row].split(row.op.axis[1], factor)[0], 32)[1], TX)
    return s, [A, B]


@pytest.mark.parametrize("target", ["opencl", "cuda"])
def test_each_thread_holds_only_its_own_elements(target):
    assert "A_thread[4]" in tw.build(*in_threads(1), target).source
    with pytest.raises(tw.ScheduleError, match="may read what another has written"):
        tw.build(*in_threads(2), target)


def test_a_cluster_is_refused_where_there_are_none():
    s, A, B = row_reduction(3, 4)
    s[B].bind(B.op.axis[0], BX)
    s[B].bind(B.op.reduce_axis[0], te.thread_axis("threadIdx.z"))
    s[B].pragma(B.op.axis[0], "cluster")
    with pytest.raises(tw.ScheduleError, match="over a cluster"):
        tw.build(s, [A, B], "opencl")


def test_a_cache_may_transpose_take_some_reads_and_see_through_inlined_stages():
    A, k = te.placeholder((6, 5), name="A"), te.reduce_axis((0, 5), "k")
    B = te.compute(A.shape, lambda i, j: A[i, j] + 1)
    C = te.compute((6, 6), lambda i, j: te.sum(B[i, k] * B[j, k], axis=k), name="C")
    s = te.create_schedule(C.op)
    s[B].compute_inline()
    s.cache_read(A, "local", [C], order=[1, 0], indexed_by=[C.op.axis[1], k])
    assert "(A[i, k] + 1.0) * (A_local[k, j] + 1.0)" in tw.lower(s, [A, C])
    np.testing.assert_array_equal(run(s, [A, C], "cpu", a := whole_numbers(6, 5)), (a + 1) @ (a + 1).T)
    with pytest.raises(tw.ScheduleError, match="order must be"):
        s.cache_read(A, "local", [C], order=[1, 1])
    with pytest.raises(tw.ScheduleError, match="none of its reads"):
        s.cache_read(A, "local", [C], indexed_by=[k])
