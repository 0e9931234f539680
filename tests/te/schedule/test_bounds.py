"""No read is out of bounds: it is proved, or else checked, whatever its index depends on."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.scheduling import BX, TX, elementwise, run, spread, whole_numbers
from helpers.support import FIXTURES, need_device, need_module, oclgrind

import tilewright as tw
import tilewright.compat.tvm as tvm
from tilewright import te
from tilewright.ir.interpreter import interpret

TABLE = np.float32([10, 11, 12, 13, 14, 15, 16, 17])


def gather(device, dtype="int32", read=lambda A, j: A[j], table="float32", **options):
    A, J = te.placeholder(te.var("n"), table, "A"), te.placeholder(te.var("m"), dtype, "J")
    B = te.compute(J.shape, lambda i: read(A, J[i]), name="B")
    s = te.create_schedule(B.op, **options)
    loop = spread(s, B, device)
    if device == "cpu":
        s[B].parallel(loop)
    return tw.build(s, [A, J, B], device, name="take")


def take(function, indices, dtype="int32", table=TABLE):
    function(table, np.array(indices, dtype), out := np.zeros(len(indices), table.dtype))
    return out.tolist()


@pytest.mark.parametrize(
    ("dtype", "bad"),
    [
        ("int8", [-128, 8]),
        ("uint16", [8, 65535]),
        ("int32", [-1, 8, -(2**31), 2**31 - 1]),
        ("uint32", [2**32 - 1]),
        ("int64", [2**32 + 1, -(2**32) + 1, -(2**63), 2**62]),
        ("uint64", [2**32, 2**61]),
    ],
)
def test_a_bad_index_is_named_and_the_next_call_is_right(device, dtype, bad):
    function = gather(device, dtype)
    for index in bad:
        assert take(function, [7, 0], dtype) == [17, 10]
        with pytest.raises(tw.InputError, match=f"^B reads out of bounds: index {index}, .* 0 of A has 8 "):
            take(function, [3, index], dtype)
    assert take(function, [1, 2], dtype) == [11, 12]


def test_an_empty_table_has_no_good_index(device):
    function = gather(device)
    assert take(function, [], table=TABLE[:0]) == []
    with pytest.raises(tw.InputError, match=r"index 0, .* has 0 elements"):
        take(function, [0], table=TABLE[:0])


def test_an_index_does_not_wrap_back_into_bounds(device):
    function = gather(device, "int64", lambda A, j: A[j * 4 - 4 * 10**18 + 1])
    assert take(function, [10**18, 10**18 + 1], "int64") == [11, 15]
    with pytest.raises(tw.InputError, match="too large"):
        take(function, [10**18 + 2**62], "int64")
    with pytest.raises(tw.InputError, match="too large"):
        take(gather(device, "uint64"), [2**64 - 1], "uint64")
    with pytest.raises(tw.InputError, match=f"index {2**32},"):
        take(gather(device, "int32", lambda A, j: A[j * 4]), [2**30])


def test_an_index_from_a_float_must_be_a_number_that_fits(device):
    function = gather(device, "float32", lambda A, x: A[x.astype("int32") + 1])
    assert take(function, [-1, 6.9], "float32") == [10, 17]
    for bad in np.nan, np.inf, -1e30, 2.0**32:
        with pytest.raises(tw.InputError, match="dimension 0 of A is NaN, or too large"):
            take(function, [bad], "float32")


def test_each_dimension_is_checked_on_its_own(device):
    A, J = te.placeholder((4, 2), name="{A}"), te.placeholder(2, "int32")
    B = te.compute(1, lambda _: A[J[0], J[1]])
    s = te.create_schedule(B.op)
    spread(s, B, device)
    for indices, message in ([0, 2], "2, and dimension 1 of {A} has 2"), ([-1, 2], "-1, and dimension 0"):
        with pytest.raises(tw.InputError, match=message):
            run(s, [A, J, B], device, TABLE.reshape(4, 2), np.int32(indices))


def test_a_read_that_does_not_happen_is_no_error(device):
    def read(A, j):
        either = te.if_then_else(te.any(j < 0, j > 7, A[j] > 11), 100, 0)
        return te.if_then_else(te.all(j >= 0, j != 99), A[j], -1) + either

    function = gather(device, read=read)
    assert take(function, [-5, 99, 1, 2]) == [99, 99, 11, 112]
    with pytest.raises(tw.InputError, match="index 98"):
        take(function, [98])


def test_a_large_expression_evaluates_a_check_only_under_its_condition(device):
    def read(A, j):
        value = A[j]
        for _ in range(12):
            value = (value + value) * 0.5
        return te.if_then_else(j >= 0, value, 0)

    function = gather(device, read=read)
    assert take(function, [-1, 2]) == [0, 12]
    with pytest.raises(tw.InputError, match="index 8"):
        take(function, [8])


def test_a_chain_of_lookups_is_checked_at_every_link():
    def chase(A, j):
        for _ in range(20):
            j = A[j]
        return j

    function = gather("cpu", read=chase, table="int32")
    assert take(function, [0, 1], table=np.int32([1, 2, 0])) == [2, 0]
    with pytest.raises(tw.InputError, match="index 7"):
        take(function, [0], table=np.int32([1, 2, 7]))


@pytest.mark.parametrize(
    "schedule",
    [
        lambda s, T, B: None,
        lambda s, T, B: s[T].compute_inline(),
        lambda s, T, B: s[T].compute_at(s[B], B.op.axis[0]),
        lambda s, T, B: s[s.cache_read(T, "local", [B])].compute_at(s[B], B.op.axis[0]),
        lambda s, T, B: (s[B].split(B.op.axis[0], 2), s.cache_write(B, "local")),
        lambda s, T, B: s[B].vectorize(s[B].split(B.op.axis[1], 4)[1]),
        lambda s, T, B: s[B].vectorize(s[B].split(B.op.axis[0], 2)[1]),
        lambda s, T, B: s[B].prefetch(T, B.op.axis[0], 1),
    ],
)
def test_a_stage_keeps_its_own_bounds_however_it_is_scheduled(schedule):
    A, J = te.placeholder((8, 6)), te.placeholder(3, "int32")
    T = te.compute((4, 6), lambda i, j: A[i, j] * 2, name="T")
    B = te.compute((3, 6), lambda i, j: T[J[i], j], name="B")
    s, a = te.create_schedule(B.op), whole_numbers(8, 6)
    schedule(s, T, B)
    # What lies after the indices in memory is not one of them.
    good, bad = np.int32([3, 0, 1, 999])[:3], np.int32([3, 0, 4])
    np.testing.assert_array_equal(run(s, [A, J, B], "cpu", a, good), a[good] * 2)
    message = "^B reads out of bounds: index 4, and dimension 0 of T has 4"
    with pytest.raises(tw.InputError, match=message):
        run(s, [A, J, B], "cpu", a, bad)
    function = tw.lower(s, [A, J, B]).function
    with pytest.raises(tw.InputError, match=message):
        interpret(function.body, dict(zip(function.parameters, [a, bad, a[:3].copy()], strict=True)), {})


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_pointers_and_columns_of_a_sparse_matrix_are_checked(device, dtype):
    P, C = te.placeholder(3, dtype, "P"), te.placeholder(te.var("nnz"), dtype, "C")
    X = te.placeholder(8, name="X")

    def row(i):
        k = te.reduce_axis((P[i], P[i + 1]), "k")
        return te.sum(X[C[k]], axis=k, where=C[k] != -1)

    Y = te.compute(2, row, name="Y")
    s = te.create_schedule(Y.op)
    _, inner = s[Y].split(s[Y].op.reduce_axis[0], 4)
    if device != "cpu":
        s[Y].bind(Y.op.axis[0], BX)
        s[Y].bind(inner, TX)
    function, y, limits = tw.build(s, [P, C, X, Y], device), np.zeros(2, "float32"), np.iinfo(dtype)
    function(np.array([0, 1, 3], dtype), np.array([1, -1, 7], dtype), TABLE, y)
    assert y.tolist() == [11, 17]
    for pointers, columns, message in [
        ([0, 1, 3], [1, 8, 7], "index 8, and dimension 0 of X"),
        ([0, 2, 4], [1, 2, 7], "index 3, and dimension 0 of C"),
        ([-1, 1, 3], [1, 2, 7], "index -1, and dimension 0 of C"),
        (
            [0, 0, limits.max // 4],
            [1, 2, 7],
            f"axis k has {limits.max // 4} values, and dimension 0 of C has 3",
        ),
        ([limits.min, 0, 3], [1, 2, 7], "the range of its axis k"),
    ]:
        with pytest.raises(tw.InputError, match=message):
            function(np.array(pointers, dtype), np.array(columns, dtype), TABLE, y)


@pytest.mark.parametrize("step", [1, -1, 3])
def test_a_window_that_data_places_is_checked_to_its_last_element(step):
    A, J = te.placeholder(8), te.placeholder(1, "int64")
    B = te.compute(
        te.var("m"), lambda i: A[J[0] + i if step == 1 else J[0] - i if step == -1 else J[0] + i * step]
    )
    function = tw.build(te.create_schedule(B.op), [A, J, B])
    for start, length in itertools.product(range(-2, 10), range(4)):
        indices, out = start + step * np.arange(length), np.zeros(length, "float32")
        if bad := [index for index in indices if not 0 <= index < 8]:
            with pytest.raises(tw.InputError, match=f"index {bad[0]},"):
                function(TABLE, np.int64([start]), out)
        else:
            function(TABLE, np.int64([start]), out)
            np.testing.assert_array_equal(out, TABLE[indices])


def test_a_scan_may_look_up_only_its_past(device):
    J, S = te.placeholder(4, "int32"), te.placeholder((4, 1), name="S")
    first, step = te.compute((1, 1), lambda t, i: 5.0), te.compute((4, 1), lambda t, i: S[J[t], i] + 1)
    s = te.create_schedule((R := te.scan(first, step, S)).op)
    for tensor in (first, step) if device != "cpu" else ():
        s[tensor].bind(tensor.op.axis[1], TX)
    assert run(s, [J, R], device, np.int32([99, 0, 1, 0])).ravel().tolist() == [5, 6, 7, 6]
    with pytest.raises(tw.InputError, match="index 2, and the past of S has 2"):
        run(s, [J, R], device, np.int32([0, 0, 2, 0]))


@pytest.mark.parametrize("size", [200_000, te.var("n")])
@pytest.mark.parametrize(
    "read",
    [
        lambda A, i, n: A[te.if_then_else(i == 100_001, n, i)],
        lambda A, i, n: te.if_then_else(i % 100_002 == 100_001, A[i + n], 0),
        lambda A, i, n: te.if_then_else(A[i] == 0, A[i + 1], 0),
        lambda A, i, n: A[te.if_then_else(i * 0.5 == 50_000.5, -1, i)],
    ],
)
def test_one_bad_point_among_many_is_found(size, read):
    A = te.placeholder(size, name="A")
    B = te.compute(size, lambda i: read(A, i, size), name="B")
    with pytest.raises(tw.InputError, match="B reads out of bounds"):
        run(te.create_schedule(B.op), [A, B], "cpu", np.zeros(200_000, "float32"), shapes=[200_000])


def test_a_read_under_many_conditions_is_checked_too():
    def concatenated(pieces):
        def body(i):
            value = pieces[0][i]
            for place, piece in enumerate(pieces[1:], 1):
                value = te.if_then_else(i >= 2 * place, piece[i - 2 * place], value)
            return value

        B = te.compute(2 * len(pieces), body)
        return tw.build(te.create_schedule(B.op), [*pieces, B])

    rest = [te.placeholder(2) for _ in range(13)]
    assert "tw_fault" not in concatenated([te.placeholder(2), *rest]).get_source()
    with pytest.raises(tw.InputError, match="index 1, and dimension 0 of short has 1"):
        concatenated([te.placeholder(1, name="short"), *rest])(
            TABLE[:1], *[TABLE[:2]] * 13, np.zeros(28, "f4")
        )


@pytest.mark.parametrize(
    "index",
    [
        lambda i, j: i - i // 256 * 256,
        lambda i, j: i * i % 256,
        lambda i, j: j.astype("uint8"),
        lambda i, j: j & 255,
        lambda i, j: j % 256,
        lambda i, j: te.min(te.max(j, 0), 255),
    ],
)
def test_an_index_that_is_proved_costs_no_check(index):
    A, J = te.placeholder(256), te.placeholder(1 << 30, "int32")
    B = te.compute(1 << 30, lambda i: A[index(i, J[i])])
    assert "out_of_bounds" not in tw.lower(te.create_schedule(B.op), [A, J, B])


def test_checks_can_be_turned_off(device):
    function = gather(device, check_bounds=False)
    assert "tw_fault" in gather(device).get_source()
    assert "tw_fault" not in function.get_source()
    assert take(function, [7, 0]) == [17, 10]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_no_division_of_data_ends_the_process(device, dtype):
    least = np.iinfo(dtype).min
    a, b = np.array([least, 5], dtype), np.array([-1, 0], dtype)
    got = elementwise(lambda x, y: (x // y, te.truncdiv(x, y), x % y, te.truncmod(x, y)), device, a, b)
    np.testing.assert_array_equal(got, [[least, 0], [least, 0], [0, 0], [0, 0]])


def test_each_thread_gets_its_own_errors(device):
    function = gather(device)

    def outcome(index):
        try:
            return take(function, [index] * 100)[-1]
        except tw.InputError as error:
            return f"index {index}," in str(error)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(outcome, [1, 8, 2, 9] * 10)) == [11, True, 12, True] * 10


def test_timing_raises_too(device):
    timed = gather(device).time_evaluator(number=1)
    assert take(timed, [1]) == [11]
    with pytest.raises(tw.InputError, match="index 8"):
        take(timed, [8])


@pytest.mark.parametrize("target", ["opencl", "cuda"])
def test_a_call_that_does_not_wait_raises_at_the_next_wait(target):
    function, place = gather(need_device(target)), tvm.device(target)
    a, good, bad, out = (tvm.nd.array(x, place) for x in (TABLE, np.int32([1]), np.int32([8]), TABLE[:1]))
    for wait in out.numpy, place.sync, function.synchronize:
        function(a, good, out)
        assert out.numpy() == 11
        function(a, bad, out)
        with pytest.raises(tw.InputError, match="in an earlier call of take, B reads out of bounds: index 8"):
            wait()
        assert np.isnan(out.numpy())


@pytest.mark.parametrize("target", ["opencl", "cuda"])
def test_with_another_library_s_arrays_the_next_call_raises(target):
    function = gather(need_device(target))
    if target == "cuda":
        torch = need_module("torch")
        put, wait = lambda array: torch.tensor(array, device="cuda"), torch.cuda.synchronize
    else:
        cl, arrays = need_module("pyopencl", "opencl"), need_module("pyopencl.array", "opencl")
        queue = cl.CommandQueue(cl.Context([tvm.cl().open().native]))
        put, wait = lambda array: arrays.to_device(queue, array), queue.finish
    a, good, bad, out = map(put, (TABLE, np.int32([1]), np.int32([8]), TABLE[:1]))
    function(a, good, out)
    function(a, bad, out)
    wait()
    with pytest.raises(tw.InputError, match="in an earlier call of take"):
        function(a, good, out)
    function(a, good, out)
    function.synchronize()


def test_a_library_keeps_its_checks(device, tmp_path):
    """The fixture is `gather`, as exported in format 2."""
    gather(device).export_library(tmp_path / "take.so")
    for path in tmp_path / "take.so", FIXTURES / f"library-v2-{device}.zip":
        function = tw.load_module(path)
        assert take(function, [7]) == [17]
        with pytest.raises(tw.InputError, match="index 8, and dimension 0 of A has 8"):
            take(function, [8])


def test_a_tuned_schedule_keeps_its_checks():
    def schedule(width):
        A, J = te.placeholder(8, name="A"), te.placeholder(2, "int32")
        B = te.compute(2, lambda i: A[J[i]])
        s = te.create_schedule(B.op)
        s[B].split(B.op.axis[0], width)
        return s, [A, J, B]

    function = tw.tune(schedule, {"width": [1]}, budget=0).kernel
    assert take(function, [7, 0]) == [17, 10]
    with pytest.raises(tw.InputError, match="index 8"):
        take(function, [0, 8])
    with pytest.raises(tw.InputError, match="index 9"):
        tw.tune(schedule, {"width": [1]}, [TABLE, np.int32([0, 9]), np.zeros(2, "float32")], budget=0)


def test_checks_compile_for_cuda_with_no_gpu():
    need_module("cuda.bindings.nvrtc", "nvrtc")
    assert (
        "tw_fault" in gather("cuda", "float16", lambda A, x: A[x.astype("int64") * 3], "float16").get_source()
    )


def test_oclgrind_sees_no_access_out_of_bounds():
    code = f"""
import runpy, tilewright as tw
names = runpy.run_path({__file__!r})
try:
    names["take"](names["gather"]("opencl"), [8] * 70)
except tw.InputError as error:
    print(str(error)[:30])
"""
    assert oclgrind(code) == ("", "B reads out of bounds: index 8\n")
