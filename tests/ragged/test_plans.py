import runpy
import tracemalloc

import numpy as np
import pytest
from fuzz.ragged import exactly
from helpers.support import ROOT, need_device, need_module, output_of, python

import tilewright as tw
from tilewright.ragged import RaggedArray, plan_gemv, sequence
from tilewright.ragged.engines.engine import Engine
from tilewright.tuning.verify import WrongResult

# Most tests have this one geometry, so that they share a kernel.
COUNT, SIZE = 6, 20
A_JS, X_JS = [[0, 1], [2, 3], [4, 5]], [[0, 1], [1, 2], [5, 5]]


def whole(*shape, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


MATRICES, VECTORS = whole(COUNT, SIZE, SIZE), whole(COUNT, SIZE, seed=1)


def products(a_js=A_JS, x_js=X_JS, matrices=MATRICES, vectors=VECTORS):
    return np.einsum("otij,otj->oi", matrices[np.array(a_js)], vectors[np.array(x_js)])


def planned(device, **options):
    a, x, y = (RaggedArray(each, device) for each in (MATRICES, VECTORS, np.full((3, SIZE), np.nan, "f4")))
    return plan_gemv(1, a, A_JS, x, X_JS, 0, y, **{"budget": 0} | options), a, x, y


def assert_holds(array, expected):
    np.testing.assert_array_equal(array.to_host(), expected)


def test_a_plan_follows_its_arrays_as_they_change(device):
    plan, a, x, y = planned(device)
    plan()
    assert_holds(y, products())
    matrices, vectors = MATRICES.copy(), VECTORS.copy()
    a[2] = matrices[2] = MATRICES[0].T
    x[5] = vectors[5] = 7
    plan()
    assert_holds(y, products(matrices=matrices, vectors=vectors))


def test_the_whole_formula_on_real_numbers(device):
    rng = np.random.default_rng(0)
    mats = [rng.standard_normal(shape) for shape in [(5, 300), (5, 1), (1, 300)]]
    xs, olds = [rng.standard_normal(n) for n in (300, 1)], [rng.standard_normal(n) for n in (5, 4, 1)]
    olds[2][:] = np.nan
    a, x, y, y_in = (RaggedArray(each, device) for each in (mats, xs, olds, olds))
    plan = plan_gemv(3, a, [[0, 1], [], 2], x, [(0, 1), [], 0], [0.1, -2, 0], y, y_in, 1 / 3, budget=0)
    plan()
    plan()
    first = 3 * (mats[0] @ xs[0] + mats[1] @ xs[1]) + 0.1 * olds[0]
    for got, exact in zip(y, [first, -2 * olds[1], 3 * mats[2] @ xs[0]], strict=True):
        np.testing.assert_allclose(got, exact + 1 / 3, rtol=1e-13)


def test_outputs_may_share_a_bias_that_only_some_read():
    a, x, y = (RaggedArray(each, "cpu") for each in (MATRICES, VECTORS, VECTORS[:3]))
    plan_gemv(1, a, A_JS, x, X_JS, [0, 2, 0], y, x[[4, 4, 4]], budget=0)()
    assert_holds(y, products() + np.outer([0, 2, 0], VECTORS[4]))


def test_planning_takes_no_memory_for_what_lies_between_strided_elements():
    history, table = np.zeros((3, SIZE, 1 << 18), "f4"), np.zeros((COUNT, SIZE, 1 << 16), "f4")
    table[:, ::-1, :SIZE] = MATRICES
    a, y = RaggedArray.from_buffer(table[:, ::-1, :SIZE]), RaggedArray.from_buffer(history[:, :, 5])
    planned("cpu")
    tracemalloc.start()
    plan = plan_gemv(1, a, A_JS, RaggedArray(VECTORS, "cpu"), X_JS, 0, y, budget=0)
    assert plan.time > 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    plan()
    assert_holds(y, products())
    assert peak < 4e6


def test_a_long_sum_of_one_repeated_product_is_not_taken_for_wrong():
    width, one = 1 << 22, np.ones(1, "f4")
    a, x = (
        RaggedArray.from_buffer(one, [0], [(1, width)], [(0, 0)]),
        RaggedArray.from_buffer(one, [0], [width], [0]),
    )
    plan = plan_gemv(1, a, [0], x, [0], 0, y := RaggedArray([one], "cpu"), budget=0, design="thread")
    plan()
    assert (y[0], plan.bytes) == (width, 12)


def test_an_infinity_or_a_nan_reaches_only_its_own_sums(device):
    plan, a, x, y = planned(device)
    matrices, vectors = MATRICES.copy(), abs(VECTORS) + 1
    matrices[0, 3, -1], matrices[2, 4, 0], vectors[3:5] = np.inf, np.nan, np.nan
    a[:], x[:] = matrices, vectors
    plan()
    assert_holds(y, products(matrices=matrices, vectors=vectors))
    assert np.isfinite(y.to_host()).sum() == 3 * SIZE - 2


def test_a_plan_with_nothing_to_do(device):
    none, empty = RaggedArray([], device), RaggedArray([np.zeros(0, "f4")], device)
    for y, indices in ((none, []), (empty, [[]])):
        plan = plan_gemv(1, none, indices, none, indices, 0, y)
        plan.update_indices(indices)
        sequence([plan, plan])()
        assert (plan.bytes, plan.flops, plan.time, plan.classes) == (0, 0, 0, [])


def test_a_plan_reports_what_it_does(device):
    plan, *_ = planned(device, tag="decoders")
    assert (plan.tag, plan.flops) == ("decoders", 2 * MATRICES.size)
    assert plan.bytes == MATRICES.nbytes + 4 * 4 * SIZE + 3 * 4 * SIZE
    assert 0 < plan.time < 1
    assert [(each.outputs, each.shapes) for each in plan.classes] == [(3, "20 x 20, 2 terms")]
    assert all(text in repr(plan) for text in ("decoders", device, plan.design))
    assert planned(device, design=plan.design.upper())[0].design == plan.design


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_a_search_leaves_the_arrays_alone_and_is_remembered(where):
    plan, a, x, y = planned(need_device(where), budget=60, trials=2)
    assert [trial.status for trial in plan.tuning.trials if trial.status != "pruned"] == ["ok", "ok"]
    assert (plan.design, plan.time > 0) == (plan.tuning.best.design, True)
    for array, given in ((a, MATRICES), (x, VECTORS), (y, np.full((3, SIZE), np.nan))):
        assert_holds(array, given)
    again = planned(where, budget=60, trials=2)[0]
    assert (again.tuning.new_trials, again.design) == (0, plan.design)
    plan()
    assert_holds(y, products())


def test_a_wrong_kernel_is_never_returned(monkeypatch):
    rendered = Engine._rendered

    def one_column_short(self, design, signature, macros, own, **rest):
        return rendered(self, design, signature, macros, [each | {"WIDTH": SIZE - 1} for each in own], **rest)

    monkeypatch.setattr(Engine, "_rendered", one_column_short)
    with pytest.raises(WrongResult, match="is wrong on cpu"):
        planned("cpu")


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("pins", "words"),
    [
        ({"design": "thread"}, ["| thread"]),
        ({"design": "Split", "group_size": 4}, ["| split size=4 ", "splits="]),
        ({"design": "shared"}, ["| shared", "vectors=2"]),
        ({"group_size": 64}, ["| group size=64"]),
    ],
)
def test_pins_hold(device, pins, words):
    plan, _, _, y = planned(device, **pins)
    assert all(word in plan.design for word in words)
    plan()
    assert_holds(y, products())


def test_a_tiny_plan_wakes_no_thread():
    code = """
import numpy as np, psutil, tilewright as tw
for size in (20, 2000):
    a, x, y = (tw.ragged.RaggedArray([np.ones(s, "f4")], "cpu") for s in ((size, size), size, size))
    before = psutil.Process().num_threads()
    tw.ragged.plan_gemv(1, a, [0], x, [0], 0, y, budget=0, threads=2)()
    print(psutil.Process().num_threads() - before, y[0][-1])
"""
    assert output_of(python(code)).split() == ["0", "20.0", "1", "2000.0"]


def test_new_indices_need_no_new_plan(device):
    plan, _, _, y = planned(device)
    a_js, x_js = [[5, 5], [0, 1], [3, 0]], np.array([[4, 3], [2, 1], [0, 0]], np.int32)
    plan.update_indices(a_js)
    plan()
    assert_holds(y, products(a_js))
    plan.update_indices(X_js=exactly(x_js, device))
    plan.check_indices()
    plan()
    assert_holds(y, products(a_js, x_js))
    plan.update_indices(RaggedArray(x_js[::-1], device)[::-1], [0, 1, 1, 2, 5, 5])
    plan()
    assert_holds(y, products(x_js))


@pytest.mark.parametrize(
    ("a_js", "message"),
    [
        ([[0, 1], [2, 6], [4, 5]], "output 1, term 1: index 6 in A_js is out of range"),
        ([[0], [1, 2, 3], [4, 5]], "output 0 has 1 terms in A_js, and 2 in the plan"),
        ([[0]] * 6, "A_js has indices for 6 outputs, and there are 3"),
        (np.zeros(5, int), "A_js has 5 indices, and the plan has 6 terms"),
    ],
)
def test_a_bad_index_on_the_host_changes_nothing(device, a_js, message):
    plan, _, _, y = planned(device)
    with pytest.raises(tw.InputError, match=message):
        plan.update_indices(a_js, np.zeros(6, int))
    plan()
    assert_holds(y, products())


@pytest.mark.parametrize("where", ["opencl", "cuda"])
@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (2**32, "not among the 8 items"),
        (-1, "not among"),
        (6, r"A\[6\] has shape \(20, 19\)"),
        (7, "overlaps"),
    ],
)
def test_a_bad_index_on_the_device_spoils_one_output_until_it_is_mended(where, index, cause):
    pool = RaggedArray([*MATRICES, MATRICES[0, :, 1:], MATRICES[0]], need_device(where))
    x = RaggedArray(VECTORS, where)
    y = RaggedArray.from_buffer(pool.buffer, [pool.starts[7] + SIZE * i for i in range(3)], [SIZE] * 3)
    plan = plan_gemv(1, pool, A_JS, x, X_JS, 0, y, budget=0)
    plan.update_indices(exactly(np.array([0, 1, 2, index, 4, 5]), where))
    plan()
    assert_holds(y, products() * [[1], [np.nan], [1]])
    with pytest.raises(tw.InputError, match=f"output 1, term 1: .*{cause}"):
        plan.check_indices()
    plan.update_indices(exactly(np.array(A_JS), where))
    plan()
    assert_holds(y, products())


def test_each_plan_of_a_sequence_sees_what_the_last_wrote(device):
    state = RaggedArray([*MATRICES, *VECTORS], device)
    a, low, high = state[:COUNT], state[COUNT : COUNT + 3], state[COUNT + 3 :]
    x_js, back = [[0, 1], [1, 2], [2, 0]], [[1, 1], [3, 2], [0, 4]]
    plans = [plan_gemv(1, a, A_JS, x, x_js, 0, y, budget=0) for x, y in ((low, high), (high, low))]
    step = sequence(plans)
    for a_js in (A_JS, back):
        low[:] = VECTORS[:3]
        plans[1].update_indices(a_js)
        step()
        assert_holds(low, products(a_js, x_js, vectors=products(A_JS, x_js)))
    assert sequence([step, plans[0]]).plans == (*plans, plans[0])


def test_a_sequence_takes_only_plans_of_one_device():
    first, second = planned("cpu")[0], planned(need_device("opencl"))[0]
    for plans, message in (([], "one step or more"), ([first, 3], "item 1"), ([first, second], "one device")):
        with pytest.raises(tw.InputError, match=message):
            sequence(plans)


def test_the_example_runs(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["neural_step.py"])
    runpy.run_path(ROOT / "examples" / "neural_step.py")
    assert "20 steps match NumPy's" in capsys.readouterr().out


def test_a_callers_queue_and_arrays():
    need_device("opencl")
    import pyopencl.array

    context = pyopencl.create_some_context(interactive=False)
    queue, other = pyopencl.CommandQueue(context), pyopencl.CommandQueue(context)
    x, y = pyopencl.array.to_device(queue, VECTORS), pyopencl.array.to_device(other, VECTORS)
    a, xs, ys = (
        RaggedArray(MATRICES, queue=queue),
        RaggedArray.from_buffer(x),
        RaggedArray.from_buffer(y[1:4]),
    )
    plan_gemv(1, a, A_JS, xs, X_JS, 0, ys, queue=queue, budget=0)()
    np.testing.assert_array_equal(y.get(), [VECTORS[0], *products(), *VECTORS[4:]])
    with pytest.raises(tw.InputError, match="A is of another OpenCL context"):
        plan_gemv(1, RaggedArray(MATRICES, "opencl"), A_JS, xs, X_JS, 0, ys, budget=0)


def test_a_tensor_that_has_moved_is_not_followed_to_freed_memory():
    weights = need_module("torch").tensor(MATRICES)
    a, x, y = RaggedArray.from_buffer(weights), RaggedArray(VECTORS, "cpu"), RaggedArray(VECTORS[:3], "cpu")
    plan = plan_gemv(1, a, A_JS, x, X_JS, 0, y, budget=0)
    step = sequence([plan])
    weights.resize_(1000, SIZE, SIZE)
    for use in (plan, step, a.to_host, lambda: sequence([plan])):
        with pytest.raises(tw.InputError, match="has moved"):
            use()


def test_autograd_learns_that_an_output_has_changed():
    torch = need_module("torch")
    y, weight = torch.ones(3, SIZE), torch.ones(SIZE, requires_grad=True)
    a, x = RaggedArray(MATRICES, "cpu"), RaggedArray(VECTORS, "cpu")
    plan, loss = plan_gemv(1, a, A_JS, x, X_JS, 0, RaggedArray.from_buffer(y), budget=0), (y * weight).sum()
    plan()
    np.testing.assert_array_equal(y, products())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_routing_and_a_sequence_are_captured_in_a_graph():
    need_device("cuda")
    torch = need_module("torch")
    ids, a, x = (torch.tensor(each, device="cuda") for each in (A_JS, MATRICES, VECTORS))
    y, graph = torch.zeros(3, SIZE, device="cuda"), torch.cuda.CUDAGraph()
    a, x, outputs = map(RaggedArray.from_buffer, (a, x, y))
    plan = plan_gemv(1, a, ids, x, X_JS, 1, outputs, budget=0)
    step = sequence([plan, plan])
    with torch.cuda.graph(graph):
        plan.update_indices(ids.T.contiguous().T)
        step()
    ids.copy_(5 - ids)
    graph.replay()
    np.testing.assert_array_equal(y.cpu(), 2 * products(5 - np.array(A_JS)))


def test_work_goes_on_the_current_stream_of_cupy():
    need_device("cuda")
    cupy = need_module("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        a, x, y = cupy.asarray(MATRICES), cupy.zeros((COUNT, SIZE), "f4"), cupy.zeros((3, SIZE), "f4")
        arrays = [RaggedArray.from_buffer(each) for each in (a, x, y)]
        plan = plan_gemv(1, arrays[0], A_JS, arrays[1], X_JS, 0, arrays[2], budget=0)
        ids, vectors = cupy.zeros(6, int), cupy.asarray(VECTORS)
        plan.update_indices(ids)
        cupy.ones(1 << 28).sum()
        x += vectors
        plan.update_indices(ids + 2)
        plan()
        np.testing.assert_array_equal(y.get(), products(np.full((3, 2), 2)))
