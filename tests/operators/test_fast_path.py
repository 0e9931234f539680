"""A repeated call goes through C alone, which must refuse and accept just what the binder does."""

import os
import sys
import tracemalloc
from operator import attrgetter

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.contract import KINDS, WEIGHTS, Arrays, matrix, operator
from helpers.scheduling import spread
from helpers.support import need_module
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import tilewright as tw
from tilewright import te
from tilewright.operators.binding import Binding
from tilewright.runtime.arrays import of_torch
from tilewright.runtime.arrays.library import Reader
from tilewright.runtime.arrays.of_numpy import NumpyArrays


@pytest.fixture
def bindings(monkeypatch):
    """Counts the calls that go the whole way."""
    made, bind = [], Binding.__init__
    monkeypatch.setattr(Binding, "__init__", lambda *arguments: made.append(1) or bind(*arguments))
    return made


@pytest.mark.parametrize(
    ("library", "device"), [("numpy", "cpu"), ("torch", "cpu"), ("torch", "cuda"), ("cupy", "cuda")]
)
@pytest.mark.parametrize("kind", ["sparse", "dense", "listed", "scheduled", "own", "toy"])
def test_a_second_call_skips_the_binder(kind, library, device, bindings):
    arrays = Arrays(library, device)
    for x in arrays.put(matrix()), arrays.put(matrix()).T:
        arrays.call(kind, x, arrays.put(matrix()))
    bindings.clear()
    if kind != "listed":
        arrays.call(kind, arrays.put(matrix(2)).T, y := arrays.put(matrix()))
        assert_array_equal(arrays.get(y), KINDS[kind].expected(matrix(2).T))
    arrays.call(kind, arrays.put(matrix(2)), y := arrays.put(matrix()))
    assert_array_equal(arrays.get(y), KINDS[kind].expected(matrix(2)))
    assert not bindings


@pytest.mark.parametrize("kind", ["sparse", "dense", "scheduled", "own", "toy"])
def test_a_second_call_on_pyopencl_arrays_skips_the_binder(kind, bindings):
    arrays = Arrays("pyopencl", "opencl")
    arrays.call(kind, arrays.put(matrix()), arrays.put(matrix()))
    bindings.clear()
    arrays.call(kind, arrays.put(matrix(2)), y := arrays.put(matrix()))
    assert_array_equal(arrays.get(y), KINDS[kind].expected(matrix(2)))
    assert not bindings


def test_a_repeated_call_on_pyopencl_arrays_is_still_checked():
    arrays, op = Arrays("pyopencl", "opencl"), KINDS["sparse"].make("opencl")
    cl, x, y = sys.modules["pyopencl"], arrays.put(matrix()), arrays.put(matrix(1))
    results = [op(x, alpha=alpha) for alpha in (1.0, 2.0, 3.0)]
    for alpha, result in enumerate(results, 1):
        assert_array_equal(result.get(), alpha * WEIGHTS @ matrix())
    op(x, y)
    with pytest.raises(tw.InputError, match="cannot hold"):
        op(x, y, 1e300)
    constant = cl.Buffer(x.context, cl.mem_flags.READ_ONLY, x.nbytes)
    with pytest.raises(tw.InputError, match="read-only"):
        op(x, cl.array.Array(x.queue, x.shape, x.dtype, data=constant))
    for alias in x.base_data, x.base_data.get_sub_region(0, x.nbytes):
        x.set(matrix())
        op(x, cl.array.Array(x.queue, x.shape, x.dtype, data=alias))
        assert_array_equal(x.get(), WEIGHTS @ matrix())


def test_arrays_that_a_probe_describes_as_cupy_does_take_the_short_way(bindings, monkeypatch):
    probe = attrgetter("ctypes.data", "dtype", "flags.writeable", "shape", "strides")
    monkeypatch.setattr(NumpyArrays, "reader", lambda *_: Reader(probe, lambda: 0))
    op = KINDS["sparse"].make("cpu")
    for seed in range(3):
        assert_array_equal(op @ matrix(seed), WEIGHTS @ matrix(seed))
    assert len(bindings) == 1
    assert_array_equal(op @ matrix().astype(np.int32), WEIGHTS @ matrix())


def test_a_pytorch_with_no_exchange_api_takes_the_short_way_too(bindings, monkeypatch):
    monkeypatch.setattr(of_torch, "_exchange_function", lambda kind: 0)
    tensors, op = Arrays("torch", "cpu"), KINDS["sparse"].make("cpu")
    for seed in range(3):
        assert_array_equal(op @ tensors.put(matrix(seed)), WEIGHTS @ matrix(seed))
    assert len(bindings) == 1
    assert_array_equal(op @ tensors.put(matrix()).T, WEIGHTS @ matrix().T)


POOL = np.zeros(4 * 16 + 4, np.float32)


@st.composite
def vectors(draw):
    """Views of one pool, of which most would do for a product of 16."""
    start, step = draw(st.integers(0, 32)), draw(st.sampled_from([1, 1, 1, 2]))
    view = POOL[start::step][: draw(st.sampled_from([16, 16, 16, 16, 15]))]
    view.flags.writeable = draw(st.integers(0, 9)) > 0
    return view if draw(st.integers(0, 9)) else view.view(np.int32)


def unplanned(arguments):
    op = operator("sparse", "cpu")
    binding = op._bind(arguments)
    with binding.queueing() as stream:
        op._dispatch(binding).queue(stream)
    return arguments[1]


numbers = st.sampled_from(
    [1.0, -2.0, 0.0, 3, True, np.float32(0.5), np.int8(2), 1e300, 10**400, 1j, "1", None]
)


@settings(max_examples=600)
@given(vectors(), vectors(), numbers, numbers)
def test_the_short_way_agrees_with_the_whole_way(x, out, alpha, beta):
    op, outcomes = operator("sparse", "cpu"), []
    for call in op._call, unplanned, op._call:
        POOL[:] = np.arange(POOL.size) % 5
        try:
            assert call((x, out, alpha, beta)) is out
            outcomes.append(POOL.tolist())
        except tw.InputError as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1] == outcomes[2]


def test_numbers_are_read_anew_and_held_to_their_types():
    source = (
        "void put(double *y, signed char a, unsigned long long b, float c) { y[0] = a, y[1] = b, y[2] = c; }"
    )
    y = np.zeros(3)
    kernel = tw.tune(tw.SourceKernel(source, "put"), {}, [y, 1, 2, 3.0], {0: [1, 2, 3]}, budget=0).kernel
    for values in (1, 2, 3.0), (-128, 2**63 - 1, -1.0), (-1, 2**64 - 1, np.inf), (127, 0, 0.5):
        kernel(y, *values)
        assert y.tolist() == list(map(float, values))
    for values in (128, 0, 0.0), (0, -1, 0.0), (0, 2**64, 0.0), (0, 0, 1e39):
        with pytest.raises(tw.InputError, match=r"fits|cannot hold"):
            kernel(y, *values)


def test_a_scalar_that_shapes_the_launches_is_not_taken_for_the_last_one():
    A, shift = te.placeholder(te.var("n")), te.var("shift")
    B = te.compute(4, lambda i: A[i + shift])
    spread(schedule := te.create_schedule(B.op), B, "cpu")
    function, a, b = (
        tw.build(schedule, [A, shift, B]),
        np.arange(20, dtype=np.float32),
        np.zeros(4, np.float32),
    )
    for by in [0, 1, 0, 1, *range(17)]:
        function(a, by, b)
        assert b[0] == by
    with pytest.raises(tw.InputError, match="out of bounds"):
        function(a, 17, b)


def test_negated_and_conjugated_tensors_are_not_taken_for_plain_ones():
    torch = need_module("torch")
    op, x = (
        tw.sparse.tune(sp.eye_array(3, dtype=complex), "cpu", budget=0),
        torch.randn(3, dtype=torch.complex128),
    )
    for each in x, x, x.conj(), torch._neg_view(x):
        assert torch.equal(op @ each, each)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_calls_leak_no_objects(library):
    arrays, op = Arrays(library, "cpu"), operator("sparse", "cpu")
    x, y, alpha = arrays.put(matrix()), arrays.put(matrix()), 1.5

    def calls(count):
        for _ in range(count):
            op(x, y, alpha), op @ x, op(x.T)

    tracemalloc.start()
    # Python keeps some thousands of freed tuples.
    calls(3000)
    start, _ = tracemalloc.get_traced_memory()
    before = list(map(sys.getrefcount, (x, y, alpha)))
    calls(1000)
    grown = tracemalloc.get_traced_memory()[0] - start
    tracemalloc.stop()
    assert grown < 20_000
    assert list(map(sys.getrefcount, (x, y, alpha))) == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_plans_its_calls_again(bindings):
    op = operator("sparse", "cpu")
    op @ matrix(), op @ matrix()
    bindings.clear()
    if not (child := os.fork()):
        os._exit(0 if (op @ matrix() == WEIGHTS @ matrix()).all() and bindings == [1] else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("bound", [False, True])
def test_an_interrupt_inside_the_short_way_is_not_lost(bound, monkeypatch):
    tensors, op, pending = Arrays("torch", "cpu"), KINDS["sparse"].make("cpu"), []

    def is_tracing():
        if pending:
            raise pending.pop()

    monkeypatch.setattr(tensors.module._C, "_is_tracing", is_tracing)
    x = tensors.put(matrix())
    call = op.bind(x) if bound else lambda: op @ x
    call(), call()
    pending.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        call()
