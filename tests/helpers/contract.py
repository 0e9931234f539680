"""One operator of each kind, as a function from one N x N matrix of float32 to another.

Each reads elements other than the one that it writes, so none is right in place by luck.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import scipy.sparse as sp

import tilewright as tw
from helpers import toy_family
from helpers.scheduling import spread
from helpers.support import need_device, need_module
from tilewright import te
from tilewright.runtime.registry import open_device

N = 16
# Small whole numbers, so that every result is exact.
WEIGHTS = np.random.default_rng(0).integers(-2, 3, (N, N)).astype(np.float32)
OWN_SOURCES = {
    "cpu": """void flip(const float *x, float *y, int n) {
        for (int i = 0; i < n; i++) y[i] = F * x[n - 1 - i];
    }""",
    "cuda": """template <int factor> __global__ void flip(const float *x, float *y, int n) {
        const int i = blockIdx.x * 32 + threadIdx.x;
        if (i < n) y[i] = factor * x[n - 1 - i];
    }""",
    "opencl": """kernel void flip(global const float *x, global float *y, int n) {
        const int i = get_global_id(0);
        if (i < n) y[i] = F * x[n - 1 - i];
    }""",
}


def matrix(seed=1):
    return np.random.default_rng(seed).integers(-3, 4, (N, N)).astype(np.float32)


def _dense(device):
    # Repacking gives it scratch.
    return tw.gemm.tune(N, N, N, a="fp32:row", device=device, budget=0, kernels="padding_ab")


def _listed(device):
    return tw.gemm.tune([N], N, N, "grouped_matmul", a="fp32:row", device=device, budget=0)


def _scheduled(device):
    A = te.placeholder((N, N), name="x")
    B = te.compute((N, N), lambda i, j: A[i, j] + 1, name="temporary")
    C = te.compute((N, N), lambda i, j: B[j, i] * 2, name="y")
    schedule = te.create_schedule(C.op)
    for tensor in B, C:
        spread(schedule, tensor, device)
    return tw.build(schedule, [A, C], device)


def _own(device):
    launching = {} if device == "cpu" else {"grid": "(n + 31) // 32", "block": 32}
    entry, language = "flip<F>" if device == "cuda" else "flip", "c" if device == "cpu" else device
    kernel = tw.SourceKernel(OWN_SOURCES[device], entry, language, **launching)
    x = matrix()
    return tw.tune(kernel, {"F": [3]}, [x, 0 * x, N * N], {1: 3 * np.flip(x)}, budget=0).kernel


def ragged_plan(device, x=None, y=None):
    """Each row of y is WEIGHTS times that of x. By default they are arrays of the plan's own."""
    Ragged = tw.ragged.RaggedArray
    X, Y = (Ragged(list(matrix()), device) if each is None else Ragged.from_buffer(each) for each in (x, y))
    A = Ragged([WEIGHTS], X.device, queue=getattr(x, "queue", None))
    return tw.ragged.plan_gemv(1, A, [0] * N, X, range(N), 0, Y, budget=0)


@dataclass(frozen=True)
class Kind:
    make: Callable
    expected: Callable
    arguments: Callable = lambda x, y, weights: (x, y)
    """Of a call that fills y. `weights` is WEIGHTS in x's library."""
    holds_code: bool = False


KINDS = {
    "sparse": Kind(
        lambda device: tw.sparse.tune(sp.csr_array(WEIGHTS), device, budget=0), lambda x: WEIGHTS @ x
    ),
    "dense": Kind(_dense, lambda x: x @ WEIGHTS, lambda x, y, weights: (x, weights, y)),
    "listed": Kind(_listed, lambda x: x @ WEIGHTS, lambda x, y, weights: ([x], [weights], [y])),
    "scheduled": Kind(_scheduled, lambda x: 2 * (x.T + 1), holds_code=True),
    "own": Kind(_own, lambda x: 3 * np.flip(x), lambda x, y, weights: (x, y, N * N), holds_code=True),
    "toy": Kind(lambda device: toy_family.tune(WEIGHTS, device, 0), lambda x: WEIGHTS * np.flip(x)),
    "ragged": Kind(ragged_plan, lambda x: x @ WEIGHTS.T),
}
CALLED = [name for name in KINDS if name != "ragged"]
"""Those that take arrays in a call. A plan takes them when it is made."""


@cache
def operator(kind, device):
    return KINDS[kind].make(need_device(device))


def result_of(kind, op, x):
    """On NumPy's arrays, or through a plan's own."""
    if kind == "ragged":
        op.X[:] = list(x)
        op()
        return np.array(op.Y.to_host())
    op(*KINDS[kind].arguments(x, y := np.full_like(x, np.nan), WEIGHTS))
    return y


class Arrays:
    """One library's arrays on one device."""

    def __init__(self, library, device):
        self.library, self.device = library, need_device(device)
        self.module = need_module(*{"pyopencl": ("pyopencl.array", "opencl")}.get(library, (library,)))
        if library == "pyopencl":
            self.queue = _queue()
        self.weights = self.put(WEIGHTS)

    def put(self, host):
        host = np.array(host, order="C")
        if self.library == "pyopencl":
            return self.module.to_device(self.queue, host)
        return (
            self.module.tensor(host, device=self.device)
            if self.library == "torch"
            else self.module.array(host)
        )

    def get(self, array):
        if self.library == "torch":
            return array.cpu().numpy()
        return array if self.library == "numpy" else array.get()

    def fill(self, array, host):
        if self.library == "pyopencl":
            array.set(host)
        else:
            array[...] = self.put(host)

    def call(self, kind, x, y, op=None):
        return (op or operator(kind, self.device))(*KINDS[kind].arguments(x, y, self.weights))

    def bind(self, kind, x, y):
        if kind == "ragged":
            return ragged_plan(self.device, x, y)
        return operator(kind, self.device).bind(*KINDS[kind].arguments(x, y, self.weights))


@cache
def _queue():
    """The caller's own, in a context that is not ours."""
    cl = need_module("pyopencl", "opencl")
    return cl.CommandQueue(cl.Context([open_device("opencl").native]))


ON_DEVICE = [("numpy", "cpu"), ("torch", "cpu"), ("pyopencl", "opencl"), ("torch", "cuda"), ("cupy", "cuda")]
STAGED = [("numpy", "opencl"), ("numpy", "cuda")]
