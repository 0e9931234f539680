"""Calling, timing, exporting and loading a built function."""

import gc
import runpy
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.scheduling import run, spread, two_stages, whole_numbers
from helpers.support import FIXTURES, ROOT, need_device, need_module, output_of, python

import tilewright as tw
import tilewright.compat.tvm as tvm
from tilewright import te

EXAMPLES = runpy.run_path(ROOT / "examples" / "schedules.py")


def reversing(device):
    """C = 2 (A + 1) backwards, through a temporary."""
    _, A, B, _ = two_stages(te.var("n"), 2)
    C = te.compute(A.shape, lambda i, j: B[A.shape[0] - 1 - i, j] * 2, name="C")
    s = te.create_schedule(C.op)
    for tensor in B, C:
        loop = spread(s, tensor, device)
        if device == "cpu":
            s[tensor].parallel(loop)
    return tw.build(s, [A, C], device, name="flip")


def reversed_(a):
    return (a[::-1] + 1) * 2


def library(name, device):
    """The ways into a library's arrays on the device, and back."""
    need_device(device)
    if name == "numpy":
        return np.array, np.array
    if name == "nd":
        return lambda a: tvm.nd.array(a, tvm.device(device)), lambda a: a.numpy()
    if name == "torch":
        torch = need_module("torch")
        return lambda a: torch.tensor(a, device=device), lambda a: a.cpu().numpy()
    if name == "cupy":
        return need_module("cupy").array, lambda a: a.get()
    cl, arrays = need_module("pyopencl", "opencl"), need_module("pyopencl.array", "opencl")
    queue = cl.CommandQueue(cl.Context([tvm.cl().open().native]))
    return lambda a: arrays.to_device(queue, a), lambda a: a.get()


PLACES = [(name, device) for name in ("numpy", "nd") for device in ("cpu", "cuda", "opencl")]
PLACES += [("torch", "cpu"), ("torch", "cuda"), ("cupy", "cuda"), ("pyopencl", "opencl")]


@pytest.mark.parametrize(("name", "device"), PLACES)
def test_each_librarys_arrays_as_sizes_change(name, device):
    put, get = library(name, device)
    function = reversing(device)
    for seed, rows in enumerate([5, 5, 5, 70, 0, 5]):
        a = whole_numbers(rows, 2, seed=seed)
        given, result = put(a), put(np.zeros_like(a))
        assert function(given, result) is None
        np.testing.assert_array_equal(get(result), reversed_(a))
        function(given, given)
        np.testing.assert_array_equal(get(given), reversed_(a))


@pytest.mark.parametrize(("name", "device"), PLACES)
def test_arrays_are_checked_even_after_a_good_call(name, device):
    put, get = library(name, device)
    s, A, B, C = two_stages(te.var("n"), 2)
    s[B].compute_inline()
    spread(s, C, device)
    function, a = tw.build(s, [A, C], device), whole_numbers(4, 2)
    for seed in range(3):
        function(put(a + seed), c := put(a))
        np.testing.assert_array_equal(get(c), (a + seed + 1) * 2)
    for arrays, message in [
        ([a], r"takes 2 arguments \(A, C\)"),
        ([a, a[:3]], r"C has shape \(3, 2\), and the function needs \(n, 2\), which is \(4, 2\)"),
        ([a.reshape(2, 4), a], r"A has shape \(2, 4\)"),
        ([a.ravel(), a], r"A has shape \(8,\)"),
        ([a.astype(np.float64), a], "A is .*float64"),
        ([a, a.view(np.int32)], "C is .*int32"),
    ]:
        with pytest.raises(tw.InputError, match=message):
            function(*map(put, arrays))
    if name != "nd":
        function(put(a.reshape(2, 4)).T, c := put(a))
        np.testing.assert_array_equal(get(c), (a.reshape(2, 4).T + 1) * 2)


def test_what_cannot_be_written_or_is_elsewhere():
    function, a = reversing("cpu"), whole_numbers(4, 2)
    function(a, a.copy())
    frozen = a.copy()
    frozen.flags.writeable = False
    for output, message in [
        (frozen, "read-only"),
        (a.tolist(), "cannot be used"),
        (np.ma.array(a), "masked"),
    ]:
        with pytest.raises(tw.InputError, match=message):
            function(a, output)
    with pytest.raises(tw.InputError, match="A is on opencl:0, and the function is on cpu"):
        function(tvm.nd.array(a, tvm.device(need_device("opencl"))), a)
    with pytest.raises(tw.InputError, match="A is on cpu, and the function is on opencl:0"):
        reversing("opencl")(tvm.nd.array(a), tvm.nd.array(a))


def test_a_tensor_that_needs_a_gradient_is_refused_after_a_call_without():
    torch = need_module("torch")
    function, a, c = reversing("cpu"), torch.ones(4, 2, requires_grad=True), torch.ones(4, 2)
    with torch.no_grad():
        for version in 1, 2:
            function(a, c)
            assert c._version == version
    with pytest.raises(tw.InputError, match="requires grad"):
        function(a, c)
    with pytest.raises(tw.InputError, match="not a plain array"):
        torch.vmap(lambda row: function(row, c))(torch.ones(3, 4, 2))


def test_outputs_that_overlap(device):
    s, A, B, C = two_stages(4)
    for tensor in B, C:
        spread(s, tensor, device)
    room = np.zeros(6, np.float32)
    with pytest.raises(tw.InputError, match="overlap"):
        tw.build(s, [A, B, C], device)(whole_numbers(4), room[:4], room[2:])


def test_scalars(device):
    n, shift, scale, bits = te.var("n"), te.var("shift"), te.var("scale", "float32"), te.var("bits", "uint8")
    B = te.compute(n * 2, lambda i: (i + shift) // 2 * scale + (bits + bits))
    s = te.create_schedule(B.op)
    spread(s, B, device)
    function, b = tw.build(s, [shift, scale, bits, B], device), np.zeros(4, np.float32)
    function(-3, 0.5, 129, b)
    assert b.tolist() == [1, 1.5, 1.5, 2]
    for arguments, message in [
        ((1.5, 1, 1, b), "shift must be an integer"),
        ((1, 1, 256, b), "fits uint8"),
        ((1, 1, 1, b[:3]), "needs"),
    ]:
        with pytest.raises(tw.InputError, match=message):
            function(*arguments)
    for args, name in ([scale, bits, B], "shift"), ([shift, bits, B], "scale"):
        with pytest.raises(tw.InputError, match=f"the var {name} .*add it"):
            tw.build(s, args, device)


def test_a_size_that_would_be_negative():
    A = te.placeholder(te.var("n"))
    B = te.compute(A.shape[0] - 2, lambda i: A[i + 2], name="B")
    k = te.reduce_axis((0, B.shape[0]))
    C = te.compute((), lambda: te.sum(B[k], axis=k))
    s = te.create_schedule(C.op)
    assert run(s, [A, C], "cpu", np.float32([1, 2, 3, 4])) == 7
    with pytest.raises(
        tw.InputError, match="n - 2, an extent of B, must be at least 0, and this call has n = 1"
    ):
        run(s, [A, C], "cpu", np.float32([1]))


def test_threads_call_one_function_at_once(device):
    function = reversing(device)

    def work(seed):
        a, c = whole_numbers(20_000, 2, seed=seed), np.empty((20_000, 2), np.float32)
        return all(function(a, c) or np.array_equal(c, reversed_(a)) for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_cuda_arrays_that_start_between_vectors(name):
    put, get = library(name, "cuda")
    function, a = tw.build(*EXAMPLES["gpu_add"](), "cuda"), whole_numbers(5000)
    for start in 0, 0, 1, 1, 0:
        x, y = put(a), put(np.zeros_like(a))
        function(x[start : start + 4099], x[:4099], y[start : start + 4099])
        np.testing.assert_array_equal(get(y)[start : start + 4099], a[start : start + 4099] + a[:4099])


def test_a_captured_graph_keeps_its_temporaries_and_streams_are_followed():
    put, get = library("torch", "cuda")
    torch, function, add = need_module("torch"), reversing("cuda"), tw.build(*EXAMPLES["gpu_add"](), "cuda")
    a, c, d = (put(whole_numbers(50, 2)) for _ in range(3))
    add(c.view(-1), c.view(-1), d.view(-1))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function(a, c)
        add(c.view(-1), c.view(-1), d.view(-1))
    for rows in range(60, 110):
        function(*[put(whole_numbers(rows, 2)) for _ in range(2)])
    gc.collect()
    a += 1
    graph.replay()
    np.testing.assert_array_equal(get(d), 2 * reversed_(get(a)))


def test_time_evaluator(device):
    function, a = reversing(device), whole_numbers(1000, 2)
    c = np.zeros_like(a)
    times = function.time_evaluator("flip", tvm.device(device), number=3, repeat=4, min_repeat_ms=2)(a, c)
    np.testing.assert_array_equal(c, reversed_(a))
    assert len(times.results) == 4
    assert 1e-7 < times.min <= times.median <= times.max < 1
    assert (times.mean, times.std) == pytest.approx((np.mean(times.results), np.std(times.results)))
    with pytest.raises(tw.InputError, match="its function is 'flip'"):
        function.time_evaluator("other")


def test_an_exported_library_runs_in_another_process(device, tmp_path):
    reversing(device).export_library(path := tmp_path / "flip.so")
    code = """
import sys, numpy as np, tilewright as tw
a = np.float32([[0, 1], [2, 3]])
tw.load_module(sys.argv[1])["flip"](a, a)
print(a.tolist())
"""
    assert output_of(python(code, str(path))) == "[[6.0, 8.0], [2.0, 4.0]]\n"


def test_libraries_of_format_1_still_load(device):
    """Each is a scan of running sums over the first `m` columns of A, times `scale`."""
    function = tw.load_module(FIXTURES / f"library-v1-{device}.zip")
    a, c = whole_numbers(5, 45), np.zeros((5, 42), np.float32)
    function(a, 0.5, c)
    np.testing.assert_array_equal(c, a[:, :42].cumsum(0) * 0.5)
    with pytest.raises(tw.InputError, match="out of bounds"):
        function(a, 0.5, np.zeros((5, 46), np.float32))


def test_files_that_are_not_libraries(tmp_path):
    reversing("cpu").export_library(good := tmp_path / "good.so")
    (cut := tmp_path / "cut.so").write_bytes(good.read_bytes()[:-40])
    with zipfile.ZipFile(odd := tmp_path / "odd.so", "w") as archive:
        archive.writestr("operator.json", '{"format": 1, "family": "library", "arrays": [], "plan": [["x"]]}')
    for path, message in [
        (cut, "damaged"),
        (odd, "damaged"),
        (tmp_path / "none", "No such"),
        (FIXTURES / "sparse-v1-simt.twk", "tilewright.load"),
    ]:
        with pytest.raises(tw.FileError, match=message):
            tw.load_module(path)
    with pytest.raises(tw.FileError, match="holds code"):
        tw.load(good)


@pytest.mark.slow
def test_the_example(device, capsys):
    EXAMPLES["main"]("llvm" if device == "cpu" else device)
    assert "product: right" in capsys.readouterr().out


def test_the_cache_tells_apart_programs_that_print_alike(own_cache):
    def built(first, second, constant):
        inputs = [te.placeholder(1, name="A") for _ in range(2)]
        B = te.compute(1, lambda i: 1 / (inputs[first][i] * constant) + inputs[second][i])
        return run(te.create_schedule(B.op), [*inputs, B], "cpu", np.float32([1]), np.float32([2]))

    results = [built(0, 1, 1.0), built(1, 0, 1.0), built(0, 1, 0.0), built(0, 1, -0.0)]
    files = len(list(own_cache.glob("binaries/*")))
    assert [*results, built(0, 1, 1.0)] == [3, 1.5, np.inf, -np.inf, 3]
    assert len(list(own_cache.glob("binaries/*"))) == files


def test_how_numpy_prints_does_not_reach_the_source():
    B = te.compute(1, lambda i: te.const(1 / 3, "float64"))
    with np.printoptions(legacy="1.13"):
        assert run(te.create_schedule(B.op), [B], "cpu") == 1 / 3
