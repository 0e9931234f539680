"""PyTorch's and Triton's float16 products, as programs that take a stream and the addresses of A, B and C."""

import time
from functools import cache
from types import SimpleNamespace

import torch
import triton
import triton.language as tl

# Rows, columns and depth of a tile; stages; warps.
TILINGS = [
    (128, 256, 64, 3, 8),
    (128, 256, 64, 4, 8),
    (256, 128, 64, 4, 8),
    (128, 128, 64, 4, 4),
    (128, 128, 128, 3, 8),
    (128, 64, 64, 5, 4),
    (64, 256, 64, 4, 4),
    (64, 128, 128, 4, 4),
    (64, 64, 128, 5, 4),
    (64, 32, 128, 6, 4),
    (16, 64, 256, 4, 4),
    (16, 32, 256, 5, 2),
]


@triton.autotune(
    [
        triton.Config({"ROWS": m, "COLUMNS": n, "DEPTH": k}, num_stages=stages, num_warps=warps)
        for m, n, k, stages, warps in TILINGS
    ],
    key=["m", "n", "k"],
)
@triton.heuristics({"WHOLE": lambda given: given["k"] % given["DEPTH"] == 0})
@triton.jit
def product(
    a, b, c, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, WHOLE: tl.constexpr
):
    """A by rows, B by columns, C by rows; the tiles in bands of eight rows."""
    down, across = tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS)
    tile_row, tile_column = tl.swizzle2d(
        tl.program_id(0) // across, tl.program_id(0) % across, down, across, 8
    )
    rows, columns = tile_row * ROWS + tl.arange(0, ROWS), tile_column * COLUMNS + tl.arange(0, COLUMNS)
    depths = tl.arange(0, DEPTH)
    left, right = (
        a + (rows % m)[:, None] * k + depths[None, :],
        b + (columns % n)[None, :] * k + depths[:, None],
    )
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, k, DEPTH):
        if WHOLE:
            x, y = tl.load(left), tl.load(right)
        else:
            x, y = (
                tl.load(left, depths[None, :] < k - first, 0.0),
                tl.load(right, depths[:, None] < k - first, 0.0),
            )
        sums = tl.dot(x, y, sums)
        left, right = left + DEPTH, right + DEPTH
    tl.store(
        c + rows[:, None] * n + columns[None, :],
        sums.to(tl.float16),
        (rows < m)[:, None] & (columns < n)[None, :],
    )


def on_tensors(problem, function):
    @cache
    def tensor(address, shape):
        layout = {"data": (address, False), "shape": shape, "typestr": "<f2", "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device="cuda")

    def program(stream, *addresses):
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            function(*map(tensor, addresses, problem.stored_shapes))

    return program


def through_torch(problem):
    return on_tensors(problem, lambda a, b, c: torch.mm(a, b.T, out=c))


def triton_product(problem):
    """The program, and the seconds that compiling and tuning it took."""
    m, n, k = problem.m, problem.n, problem.k

    def multiply(a, b, c):
        product[lambda tile: (triton.cdiv(m, tile["ROWS"]) * triton.cdiv(n, tile["COLUMNS"]),)](
            a, b, c, m, n, k
        )

    operands = [torch.randn(shape, dtype=torch.float16, device="cuda") for shape in problem.stored_shapes]
    start = time.perf_counter()
    multiply(*operands)
    torch.cuda.synchronize()
    return on_tensors(problem, multiply), time.perf_counter() - start
