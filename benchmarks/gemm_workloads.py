"""The fused, quantised and grouped products that are measured: their inputs, peers and exact results."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Workload(NamedTuple):
    name: str
    tuning: dict
    """The arguments of `tune`."""
    inputs: Callable
    """Makes the arguments of a call, at random."""
    peers: dict
    """Functions of those arguments, by name."""
    exact: Callable
    """The results in float64, one at a time, each with the largest error that its sums may have."""
    flops: int
    unread: float = 0.0
    """The share of B that no row needs."""


def named(sizes):
    return "x".join(map(str, sizes))


def group_ends(groups, rows, skewed):
    """Even; or at random with the share of the i-th busiest group as 1 / i, which is Zipf's law."""
    if not skewed:
        return np.arange(1, groups + 1) * rows // groups
    rng = np.random.default_rng(0)
    shares = rng.permutation(1 / np.arange(1, groups + 1))
    return rng.multinomial(rows, shares / shares.sum()).cumsum()


def mixed_sizes(count, least, most, step):
    return np.random.default_rng(0).integers(least // step, most // step, (count, 3), endpoint=True) * step


def tanh_gelu(x, tanh):
    return 0.5 * x * (1 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))


class OnCuda:
    """PyTorch's tensors: A and C by rows, and B by columns, as a linear layer holds its weights."""

    def __init__(self):
        import torch

        self.torch, self.tanh = torch, torch.tanh

    def tuning(self, kind, sizes, inputs="fp16", output=None, **more):
        operands = {"a": f"{inputs}:row", "b": f"{inputs}:column", "c": f"{output or inputs}:row"}
        return dict(zip("mnk", sizes, strict=True)) | operands | {"kind": kind, "device": "cuda", **more}

    def normal(self, *shape, dtype="float16", scale=1.0):
        return self.torch.randn(shape, device="cuda", dtype=getattr(self.torch, dtype)).mul_(scale)

    def weights(self, *shape, **how):
        return self.normal(*shape[:-2], shape[-1], shape[-2], **how).mT

    def integers(self, values):
        return self.torch.tensor(values, dtype=self.torch.int32, device="cuda")

    def product(self, a, b):
        a, b = a.double(), b.double()
        return a @ b, 2.0**-23 * (4 + math.sqrt(b.shape[0]) / 4) * (a.abs() @ b.abs())

    def gelu_peers(self):
        torch = self.torch
        return {
            "cuBLASLt, fused": lambda a, b, bias: torch._addmm_activation(bias, a, b, use_gelu=True),
            "addmm and gelu": lambda a, b, bias: torch.nn.functional.gelu(
                torch.addmm(bias, a, b), approximate="tanh"
            ),
        }

    def sliced_peers(self, ends):
        return {"torch._grouped_mm": lambda a, b, ends: self.torch._grouped_mm(a, b, offs=ends)}

    list_peer = "a graph of cuBLAS calls"


class OnCpu:
    """NumPy's arrays in float32, all by rows. The peers are what a user would write."""

    tanh, list_peer = np.tanh, "NumPy"

    def __init__(self, threads):
        self.threads, self.rng = threads, np.random.default_rng(0)

    def tuning(self, kind, sizes, inputs=None, **more):
        where = {"a": "fp32:row", "device": "cpu", "threads": self.threads}
        return dict(zip("mnk", sizes, strict=True)) | where | {"kind": kind, **more}

    def normal(self, *shape, dtype=None, scale=1.0):
        return self.rng.standard_normal(shape, np.float32) * np.float32(scale)

    weights = normal

    def integers(self, values):
        return np.array(values, np.int32)

    def product(self, a, b):
        a, b = a.astype(np.float64), b.astype(np.float64)
        return a @ b, 2.0**-23 * (4 + math.sqrt(b.shape[0]) / 4) * (abs(a) @ abs(b))

    def gelu_peers(self):
        return {"NumPy": lambda a, b, bias: tanh_gelu(a @ b + bias, np.tanh)}

    def sliced_peers(self, ends):
        def loop(a, b, _):
            c = np.empty((len(a), b.shape[2]), np.float32)
            for matrix, (start, end) in zip(b, itertools.pairwise([0, *ends]), strict=True):
                np.matmul(a[start:end], matrix, out=c[start:end])
            return c

        return {"NumPy": loop}


def gelu(on, m, n, k):
    def exact(a, b, bias):
        sums, error = on.product(a, b)
        yield tanh_gelu(sums + bias, on.tanh), 1.13 * error + 2.0**-20 * abs(sums + bias)

    def inputs():
        return on.normal(m, k), on.weights(k, n, scale=k**-0.5), on.normal(n)

    tuning = on.tuning("matmul_gelu", (m, n, k))
    return Workload(named((m, n, k)), tuning, inputs, on.gelu_peers(), exact, 2 * m * n * k)


def quantised(on, m, n, k):
    torch = on.torch

    def exact(a, b, scale, per_token_scale):
        scaled = (a.double() @ b.double()) * scale.double() * per_token_scale.double()[:, None]
        yield scaled, 2.0**-22 * abs(scaled)

    def inputs():
        a, b = (torch.randint(-128, 128, (size, k), dtype=torch.int8, device="cuda") for size in (m, n))
        return a, b.T, *(on.normal(size, dtype="float32", scale=k**-0.25 / 74) for size in (n, m))

    peers = {"torch._int_mm, with no scaling": lambda a, b, *_: torch._int_mm(a, b)}
    tuning = on.tuning("quant_matmul", (m, n, k), "int8", output="fp16")
    return Workload(named((m, n, k)), tuning, inputs, peers, exact, 2 * m * n * k)


def sliced(on, groups, m, n, k, skewed):
    ends = group_ends(groups, m, skewed).tolist()

    def exact(a, b, _):
        for matrix, (start, end) in zip(b, itertools.pairwise([0, *ends]), strict=True):
            yield on.product(a[start:end], matrix)

    def inputs():
        return (
            on.normal(m, k, dtype="bfloat16"),
            on.weights(groups, k, n, dtype="bfloat16"),
            on.integers(ends),
        )

    empty = 1 - len(set(ends) - {0}) / groups
    name = f"{named((groups, m, n, k))}, {'skewed' if skewed else 'even'}"
    tuning = on.tuning("grouped_matmul_slice_m", (m, n, k), "bf16", group_count=groups)
    return Workload(name, tuning, inputs, on.sliced_peers(ends), exact, 2 * m * n * k, empty)


def listed(on, count, least, most, step):
    sizes = mixed_sizes(count, least, most, step).tolist()

    def inputs():
        return [on.normal(m, k) for m, _, k in sizes], [on.weights(k, n) for _, n, k in sizes]

    name, flops = f"{count} of {least} to {most} by {step}", 2 * sum(map(math.prod, sizes))
    peers = {on.list_peer: lambda a, b: [x @ y for x, y in zip(a, b, strict=True)]}
    tuning = on.tuning("grouped_matmul", list(zip(*sizes, strict=True)))
    return Workload(name, tuning, inputs, peers, lambda a, b: map(on.product, a, b), flops)
