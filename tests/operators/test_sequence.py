"""Sequences beyond the contract: their numbers, their errors, and copies whose arrays share memory."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from helpers.contract import WEIGHTS, Arrays, N, matrix, operator, ragged_plan, result_of
from helpers.support import need_device
from numpy.testing import assert_array_equal

import tilewright as tw
from tilewright import te

duplicates = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)


@pytest.mark.parametrize("x", [matrix(), matrix().T])
def test_numbers_are_fixed_when_they_are_bound(x):
    step = operator("sparse", "cpu").bind(x, alpha=(alpha := np.array(2.0)))
    alpha[...] = 5
    assert_array_equal(step(), 2 * WEIGHTS @ x)


def gather():
    A, indices = te.placeholder(4), te.placeholder(4, "int32")
    B = te.compute(4, lambda i: A[indices[i]])
    return tw.build(te.create_schedule(B.op), [A, indices, B])


def test_a_failed_bounds_check_is_raised_by_its_own_call_alone():
    function, a = gather(), np.ones(4, np.float32)
    good, bad = (function.bind(a, np.full(4, index, np.int32), a.copy()) for index in (0, 9))

    def failures(step):
        count = 0
        for _ in range(5000):
            try:
                step()
            except tw.InputError:
                count += 1
        return count

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(failures, [good, bad])) == [0, 5000]
    indices = np.full(4, 9, np.int32)
    twice = tw.sequence([function.bind(a, indices, a.copy()), gather().bind(a, indices, a.copy())])
    with pytest.raises(tw.InputError):
        twice()
    indices[:] = 0
    twice()


def test_a_bound_block_product_lists_the_operator_that_was_bound():
    op = operator("sparse", "cpu")
    step = tw.sequence([op.bind(matrix()), op.bind(matrix(), values=op.tocsr().data)])
    assert [each is op for each in step.plans] == [True, True]


@duplicates
def test_a_copy_whose_views_came_apart_opens_and_refuses_to_run(duplicate):
    op, y = operator("sparse", "cpu"), matrix()
    step = duplicate(tw.sequence([op.bind(matrix(), y), op.bind(y.reshape(N, N))]))
    for use in step, duplicate(step), lambda: tw.sequence([step]):
        with pytest.raises(tw.InputError, match="bind its operators again"):
            use()
    assert step.plans[0].shape == (N, N)


@duplicates
def test_a_copy_keeps_the_links_that_it_can(duplicate):
    op, first, y = operator("sparse", "cpu"), ragged_plan("cpu"), matrix()
    second = tw.ragged.plan_gemv(1, first.A, [0] * N, first.Y[::-1], range(N), 0, first.X, budget=0)
    step = duplicate(tw.sequence([op.bind(matrix(), y), op.bind(y), first, second]))
    step()
    assert_array_equal(step.plans[-1].Y.to_host(), (matrix() @ WEIGHTS.T)[::-1] @ WEIGHTS.T)


@duplicates
def test_an_operator_and_its_transpose_stay_a_pair(duplicate):
    op = operator("sparse", "cpu")
    transposed, other = duplicate((op.T, op))
    other.update_values(2 * other.tocsr().data)
    assert_array_equal(transposed @ matrix(), 2 * WEIGHTS.T @ matrix())
    assert_array_equal(duplicate(op.T) @ matrix(), WEIGHTS.T @ matrix())


def test_sending_a_plan_to_another_process_leaves_its_tensors_where_they_are():
    tensors = Arrays("torch", "cpu")
    import torch.multiprocessing  # noqa: F401

    plan = tensors.bind("ragged", tensors.put(matrix()), tensors.put(matrix()))
    for each in pickle.loads(ForkingPickler.dumps(plan)), plan:
        assert_array_equal(result_of("ragged", each, matrix(2)), matrix(2) @ WEIGHTS.T)


def test_a_plan_adds_events_once_its_buffer_has_been_taken():
    plan = ragged_plan(need_device("opencl"))
    step = tw.sequence([plan])
    for call in plan, step:
        call()
    y = plan.Y.buffer
    for call in plan, step:
        y.finish()
        call()
        assert len(y.events) == 1
