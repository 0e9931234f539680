"""An operator of each kind, tensors for it, and PyTorch's own result in float64."""

from functools import cache, partial

import numpy as np

import tilewright as tw
from helpers.support import need_module, vector, with_lengths

M, N, K, GROUPS = 24, 40, 32, 3
ENDS = [5, 5, 20]
KINDS = {
    "plain": {"b": "fp32:column"},
    "by_column": {"a": "fp32:column", "c": "fp32:column"},
    "half": {"a": "bf16:row", "b": "bf16:column", "c": "fp32:row"},
    "ranged": {"m": (0, M)},
    "blocked": {"b": "fp32:nZ", "c": "fp32:zN"},
    "gelu": {"kind": "matmul_gelu", "b": "fp32:column"},
    "scaled": {"kind": "quant_matmul", "a": "int8:row", "b": "int8:column", "c": "fp32:row"},
    "sliced": {"kind": "grouped_matmul_slice_m", "b": "fp32:column", "group_count": GROUPS},
    "listed": {"kind": "grouped_matmul", "c": "fp32:column", "group_count": GROUPS},
}


def compiled(function, backend="aot_eager", **options):
    return need_module("torch").compile(function, fullgraph=True, backend=backend, **options)


def sparse(place="cpu", dtype=np.float64, seed=0):
    """A 5 x 7 operator, and its matrix as a dense tensor."""
    matrix = with_lengths([3, 0, 6, 1, 2], 7, dtype=dtype)
    matrix.data = vector(matrix.nnz, dtype, seed)
    return tw.sparse.tune(matrix, place, budget=0), need_module("torch").tensor(
        matrix.toarray(), device=place
    )


def new_gemm(kind, place="cpu"):
    options = {"m": M, "a": "fp32:row", **KINDS[kind]}
    return tw.gemm.tune(n=N, k=K, device=place, budget=0, **options)


gemm = cache(new_gemm)


def arguments(kind, place="cpu", m=M):
    torch = need_module("torch")
    random = partial(torch.randn, device=place)
    a, b = random(m, K) / 4, random(N, K).T
    match kind:
        case "by_column":
            return a.T.contiguous().T, b.contiguous()
        case "half":
            return a.bfloat16(), b.bfloat16()
        case "blocked":
            return a, tw.gemm.pack(b, "nZ")
        case "gelu":
            return a, b, random(N)
        case "scaled":
            return (40 * a).to(torch.int8), (10 * b).to(torch.int8), random(N), random(m)
        case "sliced":
            return a, random(GROUPS, N, K).mT, torch.tensor(ENDS, device=place)
        case "listed":
            sizes = (M, N, K // GROUPS), (0, 3, 2), (3, 5, 0), (7, 1, 9)
            return [random(m, k) for m, _, k in sizes], [random(k, n) for _, n, k in sizes]
    return a, b


def expected(kind, a, b, *vectors):
    torch = need_module("torch")
    if kind == "listed":
        return [expected("plain", x, y) for x, y in zip(a, b, strict=True)]
    if kind == "blocked":
        return tw.gemm.pack(expected("plain", a, tw.gemm.unpack(b, "nZ", (K, N))), "zN")
    c = a.double() @ b.double()
    if kind == "gelu":
        c = torch.nn.functional.gelu(c + sum(vectors), approximate="tanh")
    elif kind == "scaled":
        c = c * vectors[0] * vectors[1][:, None]
    elif kind == "sliced":
        group = (torch.arange(len(a), device=a.device)[:, None] >= vectors[0]).sum(1)
        c = sum(c[g] * (group == g)[:, None] for g in range(GROUPS))
    return c.float()


def assert_close(actual, wanted, tolerance=1e-4):
    need_module("torch").testing.assert_close(actual, wanted, rtol=tolerance, atol=tolerance)


def assert_gradients(result, wanted, inputs, tolerance=1e-4):
    torch = need_module("torch")
    weights = torch.randn_like(wanted)
    assert_close(result, wanted)
    assert_close(*(torch.autograd.grad(each, inputs, weights) for each in (result, wanted)), tolerance)
