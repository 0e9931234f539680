"""A large output is judged on the device, and gets the verdict that the host would give."""

import numpy as np
import pytest
from helpers.support import need_device

import tilewright as tw
from tilewright.core.program import Kernel, Launch
from tilewright.gemm import reference
from tilewright.runtime.registry import open_device
from tilewright.tuning.verify import Output, Verifier, WrongResult, on_device
from tilewright.tuning.verify.guards import GuardedArray

HEADS = {
    "opencl": "__kernel void twice(__global float *x, __global float *y)",
    "cuda": 'extern "C" __global__ void twice(float *x, float *y)',
}
SIZE = on_device.MIN_BYTES // 4 + 77
X = np.random.default_rng(0).uniform(1, 2, SIZE).astype(np.float32)


@pytest.fixture(params=HEADS)
def gpu(request):
    return open_device(need_device(request.param))


def verify(device, body, initial=np.nan):
    expected = 4.0 * X.astype(float)
    source = f"{HEADS[device.info.kind]} {{ const int n = {SIZE}; {body}; }}"
    checks = [(X, Output(X.dtype, initial, expected, np.full(SIZE, 0.25, np.float32), scale=0.5))]
    verifier = Verifier(device, checks)
    # A right result is there already, and must not count for the next kernel.
    right = source.replace(body, "for (int i = 0; i < n; i++) y[i] = 2 * x[i]")
    for each in right, source:
        share = verifier.run(device.prepare([Launch(Kernel(each, "twice", "PP"), ())]), checks)
    return share


def test_a_right_output_is_never_read_back_and_its_error_is_known(gpu, monkeypatch):
    monkeypatch.setattr(GuardedArray, "read", None)
    share = verify(gpu, "for (int i = 0; i < n; i++) y[i] += x[i] + (i == n - 1) * 0.125f", initial=X)
    assert share == pytest.approx(0.5, abs=1e-5)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for (int i = 1; i < n; i++) y[i] = 2 * x[i]", "element 0 is nan"),
        ("for (int i = 0; i < n - 1; i++) y[i] = 2 * x[i]", f"element {SIZE - 1} is nan"),
        ("for (int i = 0; i < n; i++) y[i] = 2 * x[i] + (i == 70001) * 0.26f", "element 70001 is"),
        ("for (int i = 0; i <= n; i++) y[i] = 2 * x[i % n]", f"out of bounds, to element {SIZE} "),
        ("for (int i = -1; i < n; i++) y[i] = 2 * x[i < 0 ? 0 : i]", "out of bounds, to element -1 "),
    ],
)
def test_one_wrong_element_is_named(gpu, body, message):
    with pytest.raises(WrongResult, match=message):
        verify(gpu, body)


@pytest.mark.parametrize(("c", "layout"), [("fp16", "row"), ("bf16", "column"), ("fp32", "row")])
def test_a_dense_product_gets_the_hosts_error_and_a_spoilt_one_fails(gpu, c, layout, monkeypatch):
    bucket = tw.gemm.tune(
        300, 70, 24, a=f"{c}:row", c=f"{c}:{layout}", device=gpu.info.name, budget=0
    )._buckets[0]
    calls = reference.checks(bucket.problem, 0)
    checks = [call.flat for call in calls]
    on_host = Verifier(gpu, checks).run(bucket.program, checks)
    monkeypatch.setattr(on_device, "MIN_BYTES", 0)
    verifier = Verifier(gpu, checks)

    def spoilt(stream, *arguments):
        bucket.program(stream, *arguments)
        output = verifier._outputs[id(calls[0].c.expected)].buffer
        gpu.write(output, np.array([999], calls[0].c.dtype), output.nbytes - calls[0].c.dtype.itemsize)

    with pytest.raises(WrongResult, match=f"element {300 * 70 - 1} is"):
        verifier.run(spoilt, checks[:1])
    monkeypatch.setattr(GuardedArray, "read", None)
    assert verifier.run(bucket.program, checks) == pytest.approx(on_host)
