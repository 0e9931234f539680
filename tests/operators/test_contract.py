"""What every operator does, whatever its family and its device."""

import copy
import gc
import io
import pickle
import subprocess
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import toy_family
from helpers.contract import CALLED, KINDS, ON_DEVICE, STAGED, WEIGHTS, Arrays, N, matrix, operator, result_of
from helpers.support import absent, need_device, need_module, output_of, python
from numpy.testing import assert_array_equal

import tilewright as tw

every_kind = pytest.mark.parametrize("kind", KINDS)
called = pytest.mark.parametrize("kind", CALLED)


@pytest.fixture(params=ON_DEVICE + STAGED, ids="-".join)
def arrays(request):
    return Arrays(*request.param)


@pytest.fixture(params=ON_DEVICE, ids="-".join)
def on_device(request):
    return Arrays(*request.param)


@pytest.fixture(params=["cpu", "cuda"])
def tensors(request):
    made = Arrays("torch", request.param)
    made.module.compiler.reset()
    return made


def test_the_toy_family_is_small_and_can_search():
    assert len(Path(toy_family.__file__).read_text().splitlines()) < 150
    op = toy_family.tune(WEIGHTS, "cpu", 30)
    assert [trial.status for trial in op.tuning.trials] == ["ok", "ok"]
    assert_array_equal(op(x=matrix()), KINDS["toy"].expected(matrix()))


@every_kind
def test_it_saves_pickles_and_copies(kind, device, tmp_path):
    op = operator(kind, device)
    op.save(path := tmp_path / "op.twk")
    right, wrong = (tw.load_module, tw.load) if KINDS[kind].holds_code else (tw.load, tw.load_module)
    with pytest.raises(tw.FileError, match=f"use .*{right.__name__}$"):
        wrong(path)
    for seed, other in enumerate(
        [right(path), pickle.loads(pickle.dumps(op)), copy.copy(op), copy.deepcopy(op)]
    ):
        assert other is not op
        assert (other.device, other.source) == (op.device, op.source)
        assert_array_equal(result_of(kind, other, matrix(seed)), KINDS[kind].expected(matrix(seed)))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_shares_nothing_that_can_change(duplicate, device):
    op = duplicate(operator("sparse", device))
    op.update_values(2 * op.tocsr().data)
    assert_array_equal(op @ matrix(), 2 * WEIGHTS @ matrix())
    assert_array_equal(operator("sparse", device) @ matrix(), WEIGHTS @ matrix())
    plan = duplicate(operator("ragged", device))
    plan.A[0] = 2 * WEIGHTS
    plan.update_indices(X_js=range(N)[::-1])
    assert_array_equal(result_of("ragged", plan, matrix()), 2 * matrix()[::-1] @ WEIGHTS.T)
    assert_array_equal(result_of("ragged", duplicate(plan), matrix()), 2 * matrix()[::-1] @ WEIGHTS.T)
    assert_array_equal(result_of("ragged", operator("ragged", device), matrix()), matrix() @ WEIGHTS.T)


def test_a_pickle_runs_in_another_process(device, tmp_path):
    (tmp_path / "all").write_bytes(pickle.dumps({kind: operator(kind, device) for kind in KINDS}))
    code = """
import pickle, sys
operators = pickle.load(open(sys.argv[1], "rb"))
from helpers.contract import KINDS, matrix, result_of
for kind, op in operators.items():
    if (result_of(kind, op, matrix()) == KINDS[kind].expected(matrix())).all():
        print(kind)
"""
    assert output_of(python(code, tmp_path / "all")).split() == list(KINDS)


@every_kind
def test_a_model_that_holds_a_step_is_saved_and_copied_with_its_tensors(kind, tensors):
    torch = tensors.module
    model = torch.nn.Module()
    model.x, model.y = torch.nn.Buffer(tensors.put(matrix())), torch.nn.Buffer(tensors.put(matrix()))
    model.step = tensors.bind(kind, model.x, model.y)
    torch.save(model, file := io.BytesIO())
    for other in torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(model):
        tensors.fill(other.x, matrix(2))
        other.step()
        assert_array_equal(tensors.get(other.y), KINDS[kind].expected(matrix(2)))
        assert_array_equal(tensors.get(model.y), matrix())


@every_kind
def test_it_shows_its_source(kind, device):
    assert {"cpu": "void", "cuda": "__global__", "opencl": "kernel"}[device] in operator(kind, device).source


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["scheduled", "own", "toy", "ragged"])
def test_it_exports(kind, place, tmp_path):
    """`test_export.py` has the sparse and dense products, whose examples check against float64."""
    operator(kind, place).export(tmp_path, "exported")
    try:
        done = subprocess.run(["make", "check"], cwd=tmp_path, capture_output=True, text=True)
    except FileNotFoundError:
        absent("make", "make is not installed")
    assert "right: the largest error is 0.00" in done.stdout, done.stdout + done.stderr


@called
def test_repeated_calls_follow_their_arrays(kind, arrays):
    for seed in range(4):
        arrays.call(kind, arrays.put(matrix(seed)), y := arrays.put(matrix(9)))
        assert_array_equal(arrays.get(y), KINDS[kind].expected(matrix(seed)))


@called
def test_strided_arrays_are_taken(kind, arrays):
    wide = np.repeat(matrix(), 2, axis=1)
    for _ in range(2):
        x, y = arrays.put(wide), arrays.put(wide)
        arrays.call(kind, x[:, ::2], y[:, 1::2])
        assert_array_equal(arrays.get(y)[:, 1::2], KINDS[kind].expected(matrix()))
        assert_array_equal(arrays.get(y)[:, ::2], matrix())
        arrays.call(kind, arrays.put(matrix().T).T, y := arrays.put(matrix(2)))
        assert_array_equal(arrays.get(y), KINDS[kind].expected(matrix()))


@called
def test_an_output_may_overlap_an_input(kind, arrays):
    """After calls that were apart, which take the short way."""
    pool = arrays.put(np.vstack([matrix(), matrix(2)]))
    for first, second in [(0, N), (0, N), (0, 0), (0, 4), (4, 0), (N, 1)]:
        before = arrays.get(pool).copy()
        arrays.call(kind, pool[first : first + N], pool[second : second + N])
        before[second : second + N] = KINDS[kind].expected(before[first : first + N].copy())
        assert_array_equal(arrays.get(pool), before)
        arrays.fill(pool, np.vstack([matrix(), matrix(2)]))


def test_a_plan_refuses_an_output_that_overlaps_an_input(on_device):
    x = on_device.put(matrix())
    with pytest.raises(tw.InputError, match="overlaps output"):
        on_device.bind("ragged", x, x)


@every_kind
def test_wrong_shapes_and_types_are_refused_and_nothing_is_written(kind, on_device):
    x, y = on_device.put(matrix()), on_device.put(matrix(2))
    for _ in range(2):
        on_device.bind(kind, x, on_device.put(matrix()))()
    short, wrong_type = on_device.put(matrix()[1:, 1:]), on_device.put(matrix().astype(np.int32))
    for given in (short, y), (x, short), (x, wrong_type):
        with pytest.raises(tw.InputError, match=r"shape|int32|15 items|Y has 15"):
            on_device.bind(kind, *given)() if kind == "ragged" else on_device.call(kind, *given)
    assert_array_equal(on_device.get(y), matrix(2))
    assert_array_equal(on_device.get(short), matrix()[1:, 1:])


@called
def test_threads_call_it_at_once(kind, device):
    def work(seed):
        results = [result_of(kind, operator(kind, device), matrix(seed)) for _ in range(20)]
        return all((each == KINDS[kind].expected(matrix(seed))).all() for each in results)

    operator(kind, device)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def chain(arrays, kinds):
    """A sequence in which each kind feeds the next, its first and last arrays, and what it computes."""
    stages = [arrays.put(matrix()) for _ in range(len(kinds) + 1)]
    steps = [arrays.bind(kind, x, y) for kind, x, y in zip(kinds, stages, stages[1:], strict=False)]

    def expected(x):
        for kind in kinds:
            x = KINDS[kind].expected(x)
        return x

    return tw.sequence([tw.sequence(steps[:2]), *steps[2:]]), stages[0], stages[-1], expected


def test_every_kind_joins_one_sequence(on_device):
    # OpenCL has no addresses for a list's table, so its matrices are copied.
    kinds = [kind for kind in KINDS if (kind, on_device.device) != ("listed", "opencl")]
    step, x, y, expected = chain(on_device, kinds)
    assert step.is_one_call
    for seed in range(3):
        on_device.fill(x, matrix(seed))
        step()
        assert_array_equal(on_device.get(y), expected(matrix(seed)))


def test_a_sequence_whose_arrays_need_copies_is_right_too(arrays):
    wide, middle, y = arrays.put(np.zeros((N, 2 * N), np.float32)), arrays.put(matrix()), arrays.put(matrix())
    step = tw.sequence([arrays.bind("own", wide[:, ::2], middle), arrays.bind("listed", middle, y)])
    assert not step.is_one_call
    for seed in range(2):
        arrays.fill(wide, np.repeat(matrix(seed), 2, axis=1))
        step()
        assert_array_equal(arrays.get(y), 3 * np.flip(matrix(seed)) @ WEIGHTS)


def test_a_bound_call_follows_new_values_and_returns_its_result(arrays):
    op = copy.copy(operator("sparse", arrays.device))
    step = op.bind(arrays.put(matrix()), alpha=2)
    assert_array_equal(arrays.get(step()), 2 * WEIGHTS @ matrix())
    op.update_values(-op.tocsr().data)
    assert step() is step.result
    assert_array_equal(arrays.get(step.result), -2 * WEIGHTS @ matrix())


@called
def test_a_bound_call_follows_a_tensor_that_moves_or_comes_to_need_a_gradient(kind, tensors):
    x, y = tensors.put(matrix()), tensors.put(matrix())
    step = tensors.bind(kind, x, y)
    step()
    x.data, version = tensors.put(matrix(2)), y._version
    step()
    assert_array_equal(tensors.get(y), KINDS[kind].expected(matrix(2)))
    assert y._version > version
    x.requires_grad_()
    with pytest.raises(tw.InputError, match="requires grad"):
        step()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_calls_and_sequences_compile_whole(tensors, backend):
    step, first, last, expected = chain(tensors, list(KINDS))
    operators = {kind: operator(kind, tensors.device) for kind in CALLED}
    arguments, weights = {kind: KINDS[kind].arguments for kind in CALLED}, tensors.weights

    def function(x):
        results = []
        for kind, op in operators.items():
            op(*arguments[kind](x + 1, y := x.new_empty(N, N), weights))
            results.append(2 * y)
        first.copy_(x - 1)
        step()
        return results, last + 1

    compiled = tensors.module.compile(function, fullgraph=True, backend=backend)
    for seed in range(2):
        results, chained = compiled(tensors.put(matrix(seed)))
        for kind, y in zip(CALLED, results, strict=True):
            assert_array_equal(tensors.get(y), 2 * KINDS[kind].expected(matrix(seed) + 1))
        assert_array_equal(tensors.get(chained), expected(matrix(seed) - 1) + 1)
        assert_array_equal(tensors.get(last), expected(matrix(seed) - 1))


def test_a_plan_joins_a_compiled_graph_only_while_no_other_tensor_can_reach_its_buffers(tensors):
    torch, plan = tensors.module, copy.copy(operator("ragged", tensors.device))
    plan.X[:] = list(matrix(2))
    torch.compile(lambda x: plan() or x + 1, fullgraph=True, backend="aot_eager")(tensors.weights)
    assert_array_equal(plan.Y.to_host(), matrix(2) @ WEIGHTS.T)
    torch.compiler.reset()
    x, y = (torch.as_tensor(each.buffer, device=tensors.device) for each in (plan.X, plan.Y))

    def doubled():
        x.mul_(2)
        plan()
        return y + 1

    result = torch.compile(doubled, backend="aot_eager")()
    assert_array_equal(tensors.get(result)[: N * N].reshape(N, N), 2 * matrix(2) @ WEIGHTS.T + 1)


@every_kind
def test_a_cuda_graph_holds_it_even_after_it_is_dropped(kind):
    tensors = Arrays("torch", "cuda")
    torch, x, y, z = tensors.module, *(tensors.put(matrix()) for _ in range(3))
    op = tensors.bind(kind, x, y) if kind == "ragged" else KINDS[kind].make("cuda")
    step = tw.sequence([tensors.bind("sparse", y, z), tensors.bind("toy", z, y)])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        op() if kind == "ragged" else tensors.call(kind, x, y, op)
        step()
        # Freeing its code and memory must not spoil the capture either.
        copy.copy(operator("own", "cuda"))
    kept, op = op.A if kind == "ragged" else None, None
    gc.collect()
    spoilers = [KINDS["sparse"].make("cuda") for _ in range(2)]
    for seed in range(3):
        tensors.fill(x, matrix(seed))
        graph.replay()
        assert_array_equal(tensors.get(y), WEIGHTS * np.flip(WEIGHTS @ KINDS[kind].expected(matrix(seed))))
    del kept, spoilers


@every_kind
@pytest.mark.parametrize("context", ["stream", "green context"])
def test_it_is_ordered_with_pytorchs_work(kind, context):
    tensors = Arrays("torch", "cuda")
    torch, x, y = tensors.module, tensors.put(matrix()), tensors.put(matrix())
    step, sources = tensors.bind(kind, x, y), [tensors.put(matrix(seed)) for seed in range(4)]
    calls = [step, step] + [step if kind == "ragged" else lambda: tensors.call(kind, x, y)] * 2
    for call in calls:
        call()
    torch.cuda.synchronize()

    def results():
        for source, call in zip(sources, calls, strict=True):
            torch.cuda._sleep(5_000_000)
            x.copy_(source)
            call()
            yield y.clone()
        torch.cuda.synchronize()

    if context == "stream":
        with torch.cuda.stream(torch.cuda.Stream()):
            seen = list(results())
    else:
        green = need_module("torch.cuda.green_contexts").GreenContext.create(num_sms=16, device_id=0)
        green.set_context()
        try:
            seen = list(results())
        finally:
            green.pop_context()
    for seed, each in enumerate(seen):
        assert_array_equal(tensors.get(each), KINDS[kind].expected(matrix(seed)))


class Foreign:
    """An array that offers nothing but DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@called
def test_it_is_ordered_with_the_work_of_a_dlpack_producer(kind):
    tensors = Arrays("torch", "cuda")
    torch, x, y = tensors.module, tensors.put(matrix()), tensors.put(matrix())
    tensors.weights, source = Foreign(tensors.weights), tensors.put(matrix(2))
    tensors.call(kind, Foreign(x), Foreign(y))
    # The default stream is busy, and the producer's is not.
    torch.cuda._sleep(100_000_000)
    with torch.cuda.stream(torch.cuda.Stream()):
        x.copy_(source)
        tensors.call(kind, Foreign(x), Foreign(y))
        seen = y.clone()
    torch.cuda.synchronize()
    assert_array_equal(tensors.get(seen), KINDS[kind].expected(matrix(2)))


@every_kind
def test_it_is_ordered_with_pyopencls_events(kind):
    arrays, cl = Arrays("pyopencl", "opencl"), need_module("pyopencl")
    x, y, source = arrays.put(matrix()), arrays.put(matrix()), arrays.put(matrix(2))
    call = arrays.bind(kind, x, y) if kind == "ragged" else lambda: arrays.call(kind, x, y)
    call()
    arrays.queue.finish()
    gate, writer, reader = cl.UserEvent(x.context), cl.CommandQueue(x.context), cl.CommandQueue(x.context)
    x.add_event(cl.enqueue_copy(writer, x.data, source.data, wait_for=[gate]))
    writer.flush()
    try:
        call()
        pending = [event.command_execution_status for event in y.events]
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert any(status != cl.command_execution_status.COMPLETE for status in pending)
    y.finish()
    assert_array_equal(y.get(queue=reader), KINDS[kind].expected(matrix(2)))


@every_kind
def test_shared_virtual_memory_is_taken(kind):
    arrays, tools = Arrays("pyopencl", "opencl"), need_module("pyopencl.tools")
    allocator = tools.SVMAllocator(arrays.queue.context, queue=arrays.queue)
    x, y = (arrays.module.to_device(arrays.queue, matrix(), allocator) for _ in range(2))
    step = arrays.bind(kind, x, y)
    for seed in range(2):
        x.set(matrix(seed))
        step()
        assert_array_equal(y.get(), KINDS[kind].expected(matrix(seed)))
    if kind != "ragged":
        arrays.call(kind, x, x)
        assert_array_equal(x.get(), KINDS[kind].expected(matrix(1)))


@every_kind
def test_tensors_with_no_memory_are_refused(kind, tensors):
    from torch.testing._internal.two_tensor import TwoTensor

    torch, y = tensors.module, tensors.put(matrix())
    stack = np.stack([matrix()] * 2)

    def call(x):
        return tensors.bind(kind, x, y)() if kind == "ragged" else tensors.call(kind, x, y)

    freed, shrunk = tensors.put(stack)[1], tensors.put(stack)[1]
    for _ in range(2):
        call(freed)
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(stack.nbytes - stack.itemsize)
    for attempt in [
        lambda: call(freed),
        lambda: call(shrunk),
        lambda: call(TwoTensor(tensors.put(stack), tensors.put(stack))[1]),
        lambda: torch.func.functionalize(lambda x: call(x[1]))(tensors.put(stack)),
        lambda: torch.vmap(call)(tensors.put(stack)),
    ]:
        with pytest.raises(tw.InputError, match="memory of its own"):
            attempt()


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_jax_arrays_of_bfloat16(place, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = need_module("jax")
    mm = tw.gemm.tune(N, N, N, a="bf16:row", device=need_device(place), budget=0)
    a, b = (
        jax.device_put(each.astype(jax.numpy.bfloat16), jax.devices(place)[0]) for each in (matrix(), WEIGHTS)
    )
    c = mm(a, b)
    assert (c.dtype, c.device) == (a.dtype, a.device)
    assert_array_equal(np.asarray(c, np.float32), matrix() @ WEIGHTS)


@every_kind
def test_it_goes_as_soon_as_it_is_dropped(kind, device):
    op = copy.copy(operator(kind, device))
    if kind in ("dense", "listed"):
        # Their copies share a program.
        op = KINDS[kind].make(device)
    for _ in range(2):
        result_of(kind, op, matrix())
    gone = [weakref.ref(each) for each in (op, *op._programs.values())]
    gc.disable()
    del op
    left = [each() for each in gone if each() is not None]
    gc.enable()
    assert len(gone) > 1
    assert left == []


def test_dropped_code_is_unloaded():
    def mappings_after_using(factor):
        loop = f"for (int i = 0; i < 4; i++) y[i] = {factor};"
        source = f"void fill(float *y) {{\n#pragma omp parallel for\n{loop} }}"
        y = np.zeros(4, np.float32)
        kernel = tw.tune(tw.SourceKernel(source, "fill"), {}, [y], {0: y + factor}, budget=0).kernel
        before = Path("/proc/self/maps").read_text().count(".bin")
        kernel(y)
        assert (y == factor).all()
        during = Path("/proc/self/maps").read_text().count(".bin")
        del kernel
        return before, during, Path("/proc/self/maps").read_text().count(".bin")

    gc.collect()
    mappings_after_using(1)
    before, during, after = mappings_after_using(2)
    assert before == after < during
