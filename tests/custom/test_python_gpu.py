"""Python kernels of Triton, CuPy and Numba. Each worker imports a large library, so all are slow."""

import pickle

import numpy as np
import pytest
from helpers.support import need_device, need_module, output_of, python

import tilewright as tw

pytestmark = pytest.mark.slow

# As IPython runs a cell: its text is in linecache, and in no file.
NOTEBOOK = '''
import linecache, sys
from helpers.quiet import hide_noise
hide_noise()
cell = """
import pickle, torch, triton
import tilewright as tw
import triton.language as tl
from triton.language import constexpr

FACTOR = tl.constexpr(2)

@triton.jit
def times(value):
    return FACTOR * value

@triton.jit
def scale(y, x, BLOCK: constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, times(tl.load(x + at)))

x = torch.arange(768.0, device=sys.argv[1])
y = torch.zeros_like(x)
kernel = tw.PythonKernel(lambda y, x, BLOCK: scale[(triton.cdiv(len(x), BLOCK),)](y, x, BLOCK))
result = tw.tune(kernel, {"BLOCK": [256, 96, 512]}, [y, x], {0: 2 * x}, strategy="exhaustive")
pickle.loads(pickle.dumps(result.kernel))(y, x)
assert torch.equal(y, 2 * x)
assert "power of 2" in result.trials[1].detail.splitlines()[0]
result.kernel(y, x)
assert tw.tune(kernel, {"BLOCK": [256]}, [0 * y, x], {0: 2 * x}, trials=0).new_trials == 0
print(*(trial.status for trial in result.trials))
"""
linecache.cache["<cell-1>"] = len(cell), None, cell.splitlines(True), "<cell-1>"
exec(compile(cell, "<cell-1>", "exec"))
'''


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_triton_kernel_from_a_notebook_is_tuned(name, monkeypatch):
    need_module("torch"), need_module("triton"), need_device(name)
    if name == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert output_of(python(NOTEBOOK, name)).split() == ["ok", "compile_error", "wrong"]


# Triton compiles for an H100 with none, given a driver that names one.
COMPILED_AHEAD = """
import runpy, time, types, torch, triton
from triton.backends.compiler import GPUTarget
from tilewright.custom.functions import Packed
from tilewright.custom.python.triton_compilers import TritonCompilers, job_of

triton.runtime.driver.set_active(types.SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
))
kernel, x = Packed.of(runpy.run_path("fill.py")["fill"], "fill").open(), torch.zeros(64)
compilers = TritonCompilers()
compilers.add("key", job_of(lambda: kernel[(1,)](x, BLOCK=64, num_warps=2)))
while compilers._waiting:
    time.sleep(0.01)
compilers.wait("key")
triton.knobs.compilation.listener = lambda cache_hit, **_: print(cache_hit)
for warps in 2, 4:
    kernel.warmup(x, grid=(1,), BLOCK=64, num_warps=warps)
"""
FILL = """
import triton, triton.language as tl

@triton.jit
def fill(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 1)
"""


def test_what_another_process_compiles_ahead_is_found_in_tritons_cache(tmp_path, monkeypatch):
    need_module("torch"), need_module("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    (tmp_path / "fill.py").write_text(FILL)
    assert output_of(python(COMPILED_AHEAD, cwd=tmp_path)).split() == ["True", "False"]


SPIN = """
extern "C" __global__ void spin(float *y, const float *x, long long cycles) {
    const long long start = clock64();
    while (clock64() - start < cycles) {}
    y[threadIdx.x] = 2 * x[threadIdx.x];
}"""


def test_gpu_work_is_timed_wherever_it_is_queued_and_without_the_hosts_time_where_it_can_be():
    need_device("cuda")
    cupy = need_module("cupy")
    raw, module = cupy.RawKernel(SPIN, "spin"), cupy.RawModule(code=SPIN)
    assign = cupy.ElementwiseKernel("T x", "T y", "y = x")
    kept = {}

    def launch(y, x, WAY):
        import time

        if not kept:
            kept.update(stream=cupy.cuda.Stream(non_blocking=True), middle=cupy.zeros_like(x))
        # Over 200 us at any clock rate.
        cycles = np.int64(600_000)
        if WAY == "current":
            time.sleep(0.005)
            module.get_function("spin")((1,), (64,), (y, x, cycles))
        elif WAY == "waits":
            raw((1,), (64,), (y, x, cycles))
            y.get()
        elif WAY.startswith("partly"):
            with kept["stream"] if WAY == "partly own" else cupy.cuda.Stream.null as stream:
                raw((1,), (64,), (kept["middle"], x, cycles))
                stream.synchronize()
            assign(kept["middle"], y)
        else:
            with kept["stream"] if WAY == "own" else cupy.cuda.Stream.null:
                raw((1,), (64,), (y, x, cycles))

    x = cupy.arange(1, 65, dtype=cupy.float32)
    ways = {"WAY": ["current", "default", "own", "waits", "partly default", "partly own"]}
    result = tw.tune(tw.PythonKernel(launch), ways, [cupy.zeros_like(x), x], {0: 2 * x})
    assert [trial.status for trial in result.trials] == ["ok"] * 6, result.trials
    assert all(200e-6 < trial.time < 4e-3 for trial in result.trials), result.trials


def test_returned_tensors_are_verified_on_the_gpu_and_captured():
    need_device("cuda")
    torch = need_module("torch")
    a, b = torch.randn(1024, 1024, device="cuda"), torch.randn(1024, 1024, device="cuda").T

    def launch(a, b, ROWS):
        import time

        time.sleep(0.005)
        c = torch.empty_like(a)
        for start in range(0, len(a) - ROWS + 1, ROWS):
            torch.mm(a[start : start + ROWS], b, out=c[start : start + ROWS])
        return c

    def verify(a, b, result):
        return torch.allclose(result, a @ b, atol=1e-2)

    space = {"ROWS": [512, 1024, 1000]}
    result = tw.tune(tw.PythonKernel(launch), space, [a, b], verify=verify, strategy="exhaustive")
    assert [trial.status for trial in result.trials] == ["ok", "ok", "wrong"], result.trials
    assert 10e-6 < result.best.time < 2e-3
    assert verify(a, b, pickle.loads(pickle.dumps(result.kernel))(a, b))


def test_a_numba_kernel_gets_numbas_arrays():
    need_device("cuda")
    cuda = need_module("numba.cuda", "numba")
    try:
        cuda.jit(lambda: None)[1, 1]()
    except AttributeError as error:
        pytest.skip(f"numba-cuda does not work with this NumPy: {error}")

    @cuda.jit
    def scale(y, x):
        y[cuda.grid(1)] = 2 * x[cuda.grid(1)]

    kernel = tw.PythonKernel(lambda y, x, BLOCK: scale[-(-len(x) // BLOCK), BLOCK](y, x))
    x = np.arange(1, 769, dtype=np.float32)
    args = [cuda.to_device(0 * x), cuda.to_device(x)]
    result = tw.tune(kernel, {"BLOCK": [64, 256, 512]}, args, {0: 2 * x}, strategy="exhaustive")
    assert [trial.status for trial in result.trials] == ["ok", "ok", "wrong"], result.trials
    assert result.best.time > 2e-6
