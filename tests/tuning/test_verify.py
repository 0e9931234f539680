"""A kernel whose output is right still fails if it writes anywhere else."""

import numpy as np
import pytest
import scipy.sparse as sp

import tilewright as tw
from tilewright.core.program import Kernel, Launch
from tilewright.runtime.cpu import CpuDevice
from tilewright.runtime.registry import open_device
from tilewright.tuning.verify import Output, Verifier, WrongResult, guards

SOURCES = {
    "cpu": "void twice(float *x, float *y) { %s }",
    "opencl": "__kernel void twice(__global float *x, __global float *y) { %s }",
    "cuda": 'extern "C" __global__ void twice(float *x, float *y) { %s }',
}
# Two pieces for a GPU's checksum kernel, and a remainder that is read back.
LARGE = 2 * 2 * 509 * 256 + 2000


def verify(name, stray, inputs=5000):
    device, x = open_device(name), np.arange(1, inputs + 1, dtype=np.float32)
    body = f"for (int i = 0; i < 10; i++) y[i] = 2 * x[i]; {stray};"
    executable = device.prepare([Launch(Kernel(SOURCES[name] % body, "twice", "PP"), ())])
    checks = [(x, Output(x.dtype, np.nan, 2.0 * x[:10], np.zeros(10)))]
    return Verifier(device, checks).run(executable, checks)


def test_a_kernel_that_stays_in_bounds_passes(device):
    assert verify(device, "x[3] = 4") == 0


@pytest.mark.parametrize(
    ("stray", "element"),
    [("y[10] = 0", 10), ("y[-1] = 0", -1), ("y[16000] = 1", 16000), ("y[10] += x[0] - 1", 10)],
)
def test_a_write_outside_an_output_is_caught(device, stray, element):
    with pytest.raises(WrongResult, match=f"out of bounds, to element {element} of 10 in argument 1"):
        verify(device, stray)


@pytest.mark.parametrize(
    "stray",
    [
        "x[20] = 0",
        "x[4999] = 0",
        "x[20] = 23, x[22] = 21",
        "for (int i = 0; i < 4 * 1018; i++) x[i] = -x[i]",
    ],
)
def test_a_write_to_an_input_is_caught(device, stray):
    with pytest.raises(WrongResult, match="changes argument 0"):
        verify(device, stray)


@pytest.mark.parametrize("element", [20, LARGE - 2001, LARGE - 2000, LARGE - 1])
def test_a_write_to_an_input_that_is_too_large_to_read_back_is_caught(device, element, monkeypatch):
    monkeypatch.setattr(guards, "_MAX_READ_BACK_BYTES", 0)
    assert verify(device, "", LARGE) == 0
    with pytest.raises(WrongResult, match="changes argument 0"):
        verify(device, f"x[{element}] = 0", LARGE)


def test_the_cpu_times_the_very_inputs_and_outputs_aligned_as_numpys():
    x, seen = np.ones(1000), []
    verifier = Verifier(open_device("cpu"), [(x, Output(x.dtype, np.nan, x.copy(), x))])
    verifier.timed(lambda stream, *addresses: seen.append(addresses))(1)()
    [(x_address, y_address)] = seen
    assert x_address == x.ctypes.data
    assert y_address % 64 == 16


def plan():
    a, x, y = (tw.ragged.RaggedArray([np.ones(shape)], device="cpu") for shape in [(4, 4), 4, 4])
    return tw.ragged.plan_gemv(1.0, a, [0], x, [0], 0.0, y, budget=0)


FAMILIES = {
    "sparse": (lambda: tw.sparse.tune(sp.eye(50, format="csr"), "cpu", budget=0), 1),
    "gemm": (lambda: tw.gemm.tune(8, 8, 8, a="fp32:row", device="cpu", budget=0), 2),
    "ragged": (plan, 2),
}


@pytest.mark.parametrize(("stray", "words"), [("output", "out of bounds"), ("input", "changes argument 0")])
@pytest.mark.parametrize("family", FAMILIES)
def test_no_family_returns_an_operator_that_writes_astray(family, stray, words, monkeypatch, own_cache):
    tune, output = FAMILIES[family]
    statement = f"((char *)a{output})[-1] ^= 1" if stray == "output" else "*(char *)a0 ^= 1"
    run = Verifier.run

    def run_with_a_stray_write(self, executable, checks):
        kernel = Kernel(f"void f(void *a0, void *a1, void *a2) {{ {statement}; }}", "f", "PPP")
        write = CpuDevice().prepare([Launch(kernel, ())])

        def both(stream, *arguments):
            executable(stream, *arguments)
            write(stream, *arguments[: output + 1], *[0] * (2 - output))

        return run(self, both, checks)

    monkeypatch.setattr(Verifier, "run", run_with_a_stray_write)
    with pytest.raises(WrongResult, match=words):
        tune()
