"""What each primitive does to the generated source. docs/primitives.md shows what each does to the loops."""

import re

import numpy as np
import pytest
from helpers.scheduling import BX, TX, row_reduction, two_stages, whole_numbers

import tilewright as tw
from tilewright import te

CPU = {
    "split": (lambda s, A, B, C, i, j: s[C].split(j, 4), "j_inner < 4"),
    "nparts": (lambda s, A, B, C, i, j: s[C].split(j, nparts=4), "j_outer < 4"),
    "tile": (lambda s, A, B, C, i, j: s[C].tile(i, j, 2, 4), r"j_outer < 8.*\n.*i_inner < 2"),
    "fuse": (lambda s, A, B, C, i, j: s[C].fuse(i, j), r"C\[i_j_fused\]"),
    "reorder": (lambda s, A, B, C, i, j: s[C].reorder(j, i), r"j < 32.*\n.*i < 6"),
    "compute_at": (lambda s, A, B, C, i, j: s[B].compute_at(s[C], i), r"float B\[32\]"),
    "compute_inline": (lambda s, A, B, C, i, j: s[B].compute_inline(), r"\+ 1.0f\) \* 2.0f"),
    "AutoInlineInjective": (lambda s, A, B, C, i, j: te.AutoInlineInjective(s), r"\+ 1.0f\) \* 2.0f"),
    "vectorize": (lambda s, A, B, C, i, j: s[C].vectorize(j), r"\*\(tw_float32x\d+ \*\)&C"),
    "unroll": (lambda s, A, B, C, i, j: s[C].unroll(j), r"C\[i \* 32 \+ 31\]"),
    "parallel": (lambda s, A, B, C, i, j: s[C].parallel(i), r"run_team\(count"),
    "cache_read": (lambda s, A, B, C, i, j: s.cache_read(A, "local", [B]), r"A_local\[.*\] = A\["),
    "cache_write": (lambda s, A, B, C, i, j: s.cache_write(C, "local"), r"C\[.*\] = C_local\["),
    "storage_align": (lambda s, A, B, C, i, j: s[B].storage_align(B.op.axis[0], 32, 1), r"B\[i \* 33 \+ j\]"),
    "double_buffer": (
        lambda s, A, B, C, i, j: (s[B].compute_at(s[C], i), s[B].double_buffer()),
        r"B\[\(i & 1\) \* 32",
    ),
    "prefetch": (lambda s, A, B, C, i, j: s[C].prefetch(B, i, 2), r"__builtin_prefetch\(&B\[.*\+ 64\]"),
    "pragma": (lambda s, A, B, C, i, j: s[C].pragma(i, "auto_unroll_max_step", 32), r"C\[i \* 32 \+ 31\]"),
}


@pytest.mark.parametrize("name", CPU)
def test_on_the_cpu(name):
    (apply, sign), (s, A, B, C) = CPU[name], two_stages(6, 32)
    assert not re.search(sign, tw.build(s, [A, C]).get_source())
    apply(s, A, B, C, *C.op.axis)
    function, a, c = tw.build(s, [A, C]), whole_numbers(6, 32), np.empty((6, 32), np.float32)
    assert re.search(sign, function.get_source())
    function(a, c)
    np.testing.assert_array_equal(c, (a + 1) * 2)


def test_compute_root_undoes_compute_at():
    s, A, B, C = two_stages(6, 32)
    plain = tw.build(s, [A, C]).get_source()
    s[B].compute_at(s[C], C.op.axis[0])
    assert tw.build(s, [A, C]).get_source() != plain
    s[B].compute_root()
    assert tw.build(s, [A, C]).get_source() == plain


GPU = {
    "set_scope": (
        lambda s, B, C, step, rest: s[B].set_scope("shared"),
        r"__shared__.*B\[[\s\S]*__syncthreads",
    ),
    "bind": (lambda s, B, C, step, rest: s[C].bind(rest, te.thread_axis("threadIdx.y")), "= threadIdx.y"),
    # Virtual threads advance together, so each needs its own B.
    "vthread": (lambda s, B, C, step, rest: s[C].bind(step, te.thread_axis("vthread")), r"float B\[48\]"),
    "vectorize": (lambda s, B, C, step, rest: s[C].vectorize(rest), r"\*\(tw_float32x4 \*\)&C"),
    "unroll": (lambda s, B, C, step, rest: s[C].unroll(step), r"unroll 12\n.*j_outer"),
    "prefetch": (
        lambda s, B, C, step, rest: s[C].prefetch(B.op.input_tensors[0], step, 1),
        "prefetch.global.L2",
    ),
    "double_buffer": (lambda s, B, C, step, rest: (s[B].set_scope("shared"), s[B].double_buffer()), "& 1"),
    "pragma": (
        lambda s, B, C, step, rest: (s[C].unroll(rest), s[C].pragma(rest, "unroll_explicit", True)),
        r"C\[.* \+ 3\]",
    ),
}


@pytest.mark.parametrize("name", GPU)
def test_on_cuda(name):
    (apply, sign), (s, A, B, C) = GPU[name], two_stages(8, 48)
    s[C].bind(C.op.axis[0], TX)
    step, rest = s[C].split(C.op.axis[1], 4)
    s[B].compute_at(s[C], step)
    before = tw.build(s, [A, C], "cuda").get_source()
    apply(s, B, C, step, rest)
    after = tw.build(s, [A, C], "cuda").get_source()
    assert re.search(sign, after)
    assert not re.search(sign, before)


def test_rfactor_a_bound_reduce_axis_and_a_store_predicate():
    s, A, B = row_reduction(4, 256)
    BF = s.rfactor(B, s[B].split(B.op.reduce_axis[0], 32)[1])
    assert "B_rf[" in tw.build(s, [A, B]).get_source()
    s[B].bind(s[B].op.axis[0], BX)
    s[B].bind(s[B].op.reduce_axis[0], TX)
    s[BF].compute_at(s[B], s[B].op.reduce_axis[0])
    assert re.search(r"__shfl_down_sync[\s\S]*threadIdx_x == 0", tw.build(s, [A, B], "cuda").get_source())
    assert "barrier(" in tw.build(s, [A, B], "opencl").get_source()
    s[B].set_store_predicate(TX.var.equal(5))
    assert "threadIdx_x == 5" in tw.build(s, [A, B], "cuda").get_source()


@pytest.mark.parametrize(("axis", "scope"), [(None, "global"), (BX, "shared"), (TX, "local")])
def test_an_unset_scope_follows_the_attach_point(axis, scope):
    s, A, B, C = two_stages(4, 8)
    if axis is not None:
        s[C].bind(C.op.axis[0], axis)
    s[B].compute_at(s[C], C.op.axis[0])
    assert f'B = allocate(float32[1, 8], "{scope}")' in str(tw.lower(s, [A, C]))
