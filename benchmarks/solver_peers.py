"""Solvers on CUDA that a user could write with other libraries. Each runs just so many iterations."""

from tilewright.core.program import Buffer
from tilewright.runtime.timing import among_others, time_in_turn


def graph_cg(op, b, count):
    """cuSPARSE at its best, and vector steps that torch.compile has fused, `count` iterations a graph."""
    import torch

    from tilewright.baselines import cusparse

    b, device = torch.as_tensor(b, device="cuda"), op._device
    x, r, p, q, rho = b * 0, b.clone(), b.clone(), b * 0, b @ b
    ends = (Buffer(each.data_ptr(), each.nbytes, each) for each in (p, q))
    products = [work for _, work in cusparse.products(op._matrix, device, *ends)]
    times = time_in_turn([among_others(device, work) for work in products], 0.05)
    product = products[times.index(min(times))]

    # Dynamic shapes leave the sums unsplit, and many times slower. So does PyTorch's limit of eight shapes.
    torch.compiler.reset()

    @torch.compile(dynamic=False, fullgraph=True)
    def update(x, r, p, q, rho):
        alpha = rho / (p * q).sum()
        x += alpha * p
        r -= alpha * q
        new = (r * r).sum()
        p.copy_(r + new / rho * p)
        rho.copy_(new)

    update(x, r, p, q, rho)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(count):
            product(torch.cuda.current_stream().cuda_stream)
            update(x, r, p, q, rho)

    # The default argument keeps alive what the graph points into.
    def solve(iterations, kept=(product, q)):
        x.zero_(), r.copy_(b), p.copy_(b), rho.copy_(b @ b)
        for _ in range(iterations // count):
            graph.replay()

    return solve


def cupy_bicgstab(matrix, b, rtol, maxiter):
    """It looks at the residual in every iteration, as CuPy's own solvers do."""
    import cupy

    x, r, p, rho, target = 0 * b, b.copy(), b.copy(), b @ b, rtol * float(cupy.linalg.norm(b))
    for _ in range(maxiter):
        v = matrix @ p
        alpha = rho / (b @ v)
        r -= alpha * v
        t = matrix @ r
        omega = (t @ r) / (t @ t)
        x += alpha * p + omega * r
        r -= omega * t
        if cupy.linalg.norm(r) <= target:
            return x, 0
        rho, before = b @ r, rho
        p = r + (rho / before * alpha / omega) * (p - omega * v)
    return x, maxiter
