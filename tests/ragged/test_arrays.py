import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from helpers.fencing import assert_same
from helpers.support import need_device, need_module

import tilewright as tw
from tilewright.ragged import RaggedArray

SHAPES = [(3, 5), (7,), (0, 4), (1, 1), (9, 33), (0,), (2, 0), (40, 1)]


def numbers(shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.integers(-99, 100, shape).astype(dtype) for shape in shapes]


def assert_items(array, expected):
    items = array.to_host()
    assert [item.shape for item in items] == [np.shape(item) for item in expected] == array.shapes
    for item, wanted in zip(items, expected, strict=True):
        assert_same(item, np.asarray(wanted))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.int32])
@pytest.mark.parametrize("order", [None, "row", "F"])
def test_items_come_back_as_they_went_in(device, dtype, order):
    given = numbers(SHAPES, dtype)
    array = RaggedArray(given, device, order=order)
    assert (len(array), array.dtype, array.device.split(":")[0]) == (len(given), dtype, device)
    assert_items(array, given)
    assert_same(array[-4], given[4])
    assert array.strides[0][order != "F"] == 1


def test_each_matrix_keeps_its_order_and_the_widest_type_wins():
    matrix = numbers([(2, 3)])[0]
    array = RaggedArray([matrix, np.asfortranarray(matrix, np.float64), [[1, 2]]], "cpu")
    assert (array.strides[:2], array.dtype) == ([(3, 1), (1, 2)], np.float64)
    assert_items(RaggedArray([np.ones(1, np.float16), [100_000, 2049]], "cpu"), [[1], [100_000, 2049]])
    assert RaggedArray([matrix], "cpu", dtype="bf16").dtype == ml_dtypes.bfloat16


def test_views_share_the_buffer(device):
    given = numbers(SHAPES)
    array = RaggedArray(given, device)
    array[::-1][[3, 7]][0] = given[4] = given[4] * 2
    array[1:2] = np.array(5)
    array[[0, 7]] = [-given[0], np.arange(40)]
    assert_items(array, [-given[0], np.full(7, 5), *given[2:7], np.arange(40)[:, None]])
    row = RaggedArray.from_buffer(array.buffer, [array.starts[0] + 5], [5])
    assert_items(row, [-given[0][1]])


def test_an_item_is_a_copy_that_refuses_a_change_which_would_be_lost(device):
    array = RaggedArray(numbers([(4,)]), device)
    with pytest.raises(ValueError, match="read-only"):
        array[0][1] = 3


def test_setting_a_strided_item_leaves_its_gaps(device):
    whole = RaggedArray([np.arange(12.0)], device)
    RaggedArray.from_buffer(whole.buffer, [9], [(2, 2)], [(-6, 2)])[0] = [[-1, -2], [-3, -4]]
    assert_items(whole, [[0, 1, 2, -3, 4, -4, 6, 7, 8, -1, 10, -2]])


def test_a_bad_value_changes_no_item():
    given = numbers([(2,), (3,)])
    array = RaggedArray(given, "cpu")
    with pytest.raises(tw.InputError, match=r"item 1 has shape \(3,\), and its new value \(2,\)"):
        array[:] = [np.zeros(2), np.zeros(2)]
    assert_items(array, given)


def test_a_numpy_buffer_is_used_in_place():
    flat = np.arange(20.0)
    array = RaggedArray.from_buffer(flat[3:], shapes=[(2, 3), 4], order="column")
    flat *= 2
    assert_items(array, [[[6, 10, 14], [8, 12, 16]], [18, 20, 22, 24]])
    array[1] = 0
    assert flat[8:14].tolist() == [16, 0, 0, 0, 0, 26]


def test_a_strided_stack_is_used_in_place():
    stack = np.arange(240.0).reshape(4, 6, 10)[::-1, 1:, ::3].swapaxes(1, 2)
    assert_items(RaggedArray.from_buffer(stack), list(stack))


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_a_tensor_is_used_in_place(where):
    torch = need_module("torch")
    stack = torch.arange(24, dtype=torch.bfloat16, device=need_device(where)).view(2, 3, 4)[:, 1:].mT
    array = RaggedArray.from_buffer(stack)
    stack += 1
    assert_items(array, stack.tolist())
    assert_items(RaggedArray(stack, "cpu"), stack.tolist())


def test_pytorch_and_cupy_take_our_buffer_with_no_copy():
    array = RaggedArray([np.zeros(3, "f4")], need_device("cuda"))
    torch, cupy = need_module("torch"), need_module("cupy")
    torch.as_tensor(array.buffer, device="cuda")[0] = 1
    cupy.asarray(array.buffer)[2] = 2
    assert_items(array, [[1, 0, 2]])


def test_a_pyopencl_array_is_used_in_place():
    need_device("opencl")
    import pyopencl.array

    queue = pyopencl.CommandQueue(pyopencl.create_some_context(interactive=False))
    flat = pyopencl.array.to_device(queue, np.arange(10, dtype=np.float32))
    array = RaggedArray.from_buffer(flat[3:], [0, 4], [(2, 2), 3])
    array[1] = -1
    assert_items(array, [[[3, 4], [5, 6]], [-1, -1, -1]])
    assert flat.get().tolist() == [0, 1, 2, 3, 4, 5, 6, -1, -1, -1]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda array: pickle.loads(pickle.dumps(array))])
def test_a_copy_has_its_own_buffer(device, clone):
    given = numbers(SHAPES)
    array = RaggedArray(given, device)
    twin = clone(array)
    array[0] = 0
    assert_items(twin, given)


FLAT = np.zeros(10, np.float32)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RaggedArray([np.zeros((2, 2, 2))], "cpu"), "item 0 has 3 axes"),
        (lambda: RaggedArray([FLAT, 1.0], "cpu"), "item 1 has 0 axes"),
        (lambda: RaggedArray([FLAT * 1j], "cpu"), "item 0 must hold real numbers"),
        (lambda: RaggedArray([[[1, 2], [3]]], "cpu"), "item 0 cannot be read as an array"),
        (lambda: RaggedArray([FLAT], "cpu", dtype="int8"), "cannot hold int8"),
        (lambda: RaggedArray([FLAT + 0.5], "cpu", dtype="int32"), "numbers that int32 cannot hold"),
        (lambda: RaggedArray([FLAT], "cpu", order="diagonal"), "unknown order"),
        (lambda: RaggedArray([FLAT], "cpu")[1], "no item 1 among 1"),
        (lambda: RaggedArray([FLAT], "cpu")[::0], "cannot take the items"),
        (lambda: RaggedArray(np.array(3.0), "cpu"), "must be a list of vectors and matrices"),
        (lambda: RaggedArray.from_buffer([1.0], shapes=[1]), "a list is no buffer"),
        (lambda: RaggedArray.from_buffer(FLAT, [-(2**63)], [4], [-1]), "passes an end"),
        (lambda: RaggedArray.from_buffer(FLAT), "no stack of vectors or matrices"),
        (lambda: RaggedArray.from_buffer(FLAT, [8], [3]), "item 0, .* passes an end"),
        (lambda: RaggedArray.from_buffer(FLAT, [0, 1], [2, 3], [1, -1]), "item 1, .* passes an end"),
        (lambda: RaggedArray.from_buffer(FLAT, [2**63 - 1], [3]), "passes an end"),
        (lambda: RaggedArray.from_buffer(FLAT, [0], [3], [2**62]), "a stride of more than"),
        (lambda: RaggedArray.from_buffer(FLAT, [0], [-3]), "a size must be from 0"),
        (lambda: RaggedArray.from_buffer(FLAT, [0.5], [3]), "whole numbers"),
        (lambda: RaggedArray.from_buffer(FLAT, [0], [3, 3]), "1 starts for 2 shapes"),
        (lambda: RaggedArray.from_buffer(FLAT[::2], shapes=[2]), "must be contiguous"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(tw.InputError, match=message):
        make()
