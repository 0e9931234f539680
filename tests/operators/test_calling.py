import array
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.support import assert_product, need_device, need_module, uneven, vector, with_lengths

import tilewright as tw

SQUARE = with_lengths([3, 0, 6, 1, 2, 4], 6)
X = vector(6)


def quick(device="cpu", matrix=SQUARE):
    return tw.sparse.tune(matrix, device, budget=0)


def test_strided_read_only_and_unaligned_vectors(device):
    op = quick(device)
    unaligned = np.zeros(49, np.uint8)[1:].view(np.float64)
    unaligned[:] = X
    for x in (np.repeat(X, 2)[::2], X[::-1].copy()[::-1], np.frombuffer(X.tobytes()), unaligned):
        assert_product(op @ x, SQUARE, X)
    assert_product(op @ np.broadcast_to(2.0, 6), SQUARE, np.full(6, 2.0))


def test_columns_of_one_array_do_not_overlap(device):
    both = np.column_stack([X, np.ones(6)])
    out = both[:, 1]
    assert quick(device)(both[:, 0], out=out, alpha=np.float32(2), beta=1) is out
    assert_product(both[:, 1], SQUARE, X, 2, 1, np.ones(6))
    np.testing.assert_array_equal(both[:, 0], X)


def test_lists_buffers_and_dlpack():
    class Exported:
        __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__

    op, out = quick(), array.array("d", [0.0] * 6)
    for x in (X.tolist(), memoryview(X), Exported()):
        assert_product(op @ x, SQUARE, X)
    assert op(X, out=out) is out
    assert_product(np.array(out), SQUARE, X)


POOL = np.zeros(12)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.ones(5), {}, r"x has shape \(5,\), and the operator needs \(6,\)"),
        (np.ones((6, 2, 1)), {}, r"x has shape \(6, 2, 1\)"),
        (np.ones(6, np.longdouble), {}, "x is float128, and the operator needs float64"),
        (np.array(list("abcdef")), {}, "x is <U1"),
        (None, {}, "x must be an array"),
        ([None] * 6, {}, "x must be an array that holds numbers"),
        (np.ma.ones(6), {}, "masked"),
        (X, {"out": np.ones(7)}, "out has shape"),
        (X, {"out": np.ones(6, int)}, "out is int64"),
        (X, {"out": np.frombuffer(bytes(48))}, "out is read-only"),
        (X, {"out": [0.0] * 6}, "out is a list"),
        (X, {"out": np.lib.stride_tricks.as_strided(POOL, (6,), (0,))}, "repeats one element"),
        (X, {"beta": 1.0}, "there is no `out`"),
        (X, {"alpha": 1j}, "alpha must be a real number"),
        (X, {"alpha": "2"}, "alpha must be a real number"),
    ],
)
def test_bad_calls_get_a_clear_error(device, x, options, message):
    with pytest.raises(tw.InputError, match=message):
        quick(device)(x, **options)


@pytest.mark.parametrize("x", [slice(0, 6), slice(5, 11), slice(0, 12, 2), slice(11, 5, -1)])
@pytest.mark.parametrize("out", [slice(0, 6), slice(6, 12), slice(1, 12, 2)])
def test_out_may_overlap_x(device, x, out):
    before = vector(12)
    pool = before.copy()
    quick(device)(pool[x], out=pool[out], beta=2.0)
    assert_product(pool[out], SQUARE, before[x], 1, 2, before[out])
    pool[out] = before[out]
    np.testing.assert_array_equal(pool, before)


def test_neighbours_in_one_buffer_do_not_overlap():
    pool = np.r_[X, X]
    assert_product(quick()(pool[:6], out=pool[6:]), SQUARE, X)
    assert_product(quick()(np.r_[X, X][6:], out=pool[:6]), SQUARE, X)


def test_calls_from_several_threads(device):
    matrix = uneven()
    op, xs = quick(device, matrix), [vector(matrix.shape[1], seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: [op @ x for _ in range(20)], xs))
    for x, ys in zip(xs, results, strict=True):
        assert_product(ys[0], matrix, x)
        assert all(np.array_equal(y, ys[0]) for y in ys)


def test_an_operator_is_freed_as_soon_as_it_is_dropped(device):
    op = quick(device)
    op @ X
    reference = weakref.ref(op)
    gc.disable()
    del op
    gc.enable()
    assert reference() is None


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_pytorch_tensors(place):
    torch = need_module("torch")
    op, x = quick(need_device(place)), torch.tensor(X, device=place)
    y = op @ x
    assert y.device == x.device
    assert_product(y.cpu().numpy(), SQUARE, X)
    both = torch.stack([x, torch.ones_like(x)], 1)
    op(both[:, 0], out=both[:, 1], beta=2.0)
    assert_product(both[:, 1].cpu().numpy(), SQUARE, X, 1, 2, np.ones(6))
    with torch.no_grad():
        assert_product((op @ torch.nn.Parameter(x)).cpu().numpy(), SQUARE, X)
    elsewhere = "meta" if place == "cpu" else "cpu"
    for call, message in [
        (lambda: op(x, out=x.float()), "out is float32"),
        (lambda: op @ x.to(elsewhere), f"x is on {elsewhere}"),
        (lambda: op @ x.to_sparse(), "dense"),
        (lambda: op(x.clone().requires_grad_(), out=y), "detach"),
    ]:
        with pytest.raises(tw.InputError, match=message):
            call()
    assert_product(op(x, out=X.copy()), SQUARE, X)


def test_autograd_learns_that_out_has_changed():
    torch = need_module("torch")
    x, y, weight = torch.tensor(X), torch.tensor(X), torch.tensor(X, requires_grad=True)
    loss = (weight * y).sum()
    quick()(x, out=y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert_product(quick()(x, out=x.clone()).numpy(), SQUARE, X)


def test_pyopencl_arrays_on_the_callers_queue():
    op = quick(need_device("opencl"))
    import pyopencl as cl
    from pyopencl.array import to_device

    queue = cl.CommandQueue(cl.Context([op._device.native]))
    pool = to_device(queue, np.r_[X, X])
    assert_product((op @ pool[6:]).get(), SQUARE, X)
    op(pool[:6], out=pool[6:], beta=1.0)
    assert_product(pool.get()[6:], SQUARE, X, 1, 1, X)
    op(pool[:6], out=pool[3:9])
    assert_product(pool.get()[3:9], SQUARE, X)
    with pytest.raises(tw.InputError, match="the operator is on cpu"):
        quick() @ pool[:6]


def test_cupy_arrays_on_the_current_stream():
    op, cupy = quick(need_device("cuda")), need_module("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.asarray(X)
        strided = op @ cupy.repeat(x, 2)[::2]
        y = cupy.zeros(6)
        stream.begin_capture()
        op(x, out=y, beta=1.0)
        graph = stream.end_capture()
        graph.launch()
        graph.launch()
        assert_product(y.get(), SQUARE, X, 2)
        assert_product(strided.get(), SQUARE, X)
    with pytest.raises(tw.InputError, match="x is on cuda:0, and the operator is on cpu"):
        quick() @ x


def test_jax_arrays(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    op, jax = quick(need_device("cuda"), SQUARE.astype(np.float32)), need_module("jax")
    y = op @ jax.numpy.asarray(X, "float32")
    assert isinstance(y, jax.Array)
    assert_product(np.asarray(y), SQUARE, X.astype(np.float32))


def test_graphs_and_streams_running_at_once_do_not_share_scratch():
    matrix = uneven()
    op, torch = quick(need_device("cuda"), matrix), need_module("torch")
    hosts = [vector(matrix.shape[1], seed=seed) for seed in range(4)]
    xs = [torch.zeros(len(x), dtype=torch.float64, device="cuda") for x in hosts]
    graphs, sums = [torch.cuda.CUDAGraph() for _ in xs], []
    for graph, x in zip(graphs, xs, strict=True):
        with torch.cuda.graph(graph):
            y = op @ x
            for _ in range(63):
                op(x, out=y, beta=1.0)
        sums.append(y)
    for x, host in zip(xs, hosts, strict=True):
        x.copy_(torch.tensor(host))
    torch.cuda.synchronize()

    def work(i):
        with torch.cuda.stream(torch.cuda.Stream()):
            # Holds the stream back, so that work on any other stream would read x too early.
            torch.cuda._sleep(20_000_000)
            doubled = 2 * xs[i]
            graphs[i].replay()
            return [op @ doubled for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        direct = list(pool.map(work, range(4)))
    torch.cuda.synchronize()
    for host, total, ys in zip(hosts, sums, direct, strict=True):
        assert_product(ys[0].cpu().numpy(), matrix, host, 2)
        assert all(torch.equal(y, ys[0]) for y in ys)
        torch.testing.assert_close(total, 32 * ys[0], rtol=1e-13, atol=0)
