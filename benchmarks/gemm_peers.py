"""PyTorch's and Triton's 16-bit products, as programs that take a stream and the addresses of A, B and C."""

import time
from functools import cache
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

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


def autotuned(tilings, pre_hook=None):
    configs = [
        triton.Config(
            {"ROWS": m, "COLUMNS": n, "DEPTH": k}, num_stages=stages, num_warps=warps, pre_hook=pre_hook
        )
        for m, n, k, stages, warps in tilings
    ]
    return triton.autotune(configs, key=["m", "n", "k"])


@autotuned(TILINGS)
@triton.heuristics({"WHOLE": lambda given: given["k"] % given["DEPTH"] == 0})
@triton.jit
def by_pointers(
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
        sums.to(c.dtype.element_ty),
        (rows < m)[:, None] & (columns < n)[None, :],
    )


def size_boxes(given):
    rows, columns, depth = given["ROWS"], given["COLUMNS"], given["DEPTH"]
    given["a"].block_shape, given["b"].block_shape = [rows, depth], [columns, depth]
    given["c"].block_shape = [rows, columns]


@autotuned(TILINGS, size_boxes)
@triton.jit
def by_copy_engine(a, b, c, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    """The same by persistent blocks and TMA, for aligned shapes."""
    down, across = tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        tile_row, tile_column = tl.swizzle2d(tile // across, tile % across, down, across, 8)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(k, DEPTH)):
            x, y = a.load([tile_row * ROWS, step * DEPTH]), b.load([tile_column * COLUMNS, step * DEPTH])
            sums = tl.dot(x, y.T, sums)
        c.store([tile_row * ROWS, tile_column * COLUMNS], sums.to(c.dtype))


def torch_dtype(problem):
    return getattr(torch, problem.a.numpy.name)


def on_tensors(problem, function):
    @cache
    def tensor(address, shape):
        layout = {"data": (address, False), "shape": shape, "typestr": "<f2", "version": 2}
        halves = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device="cuda")
        return halves.view(torch_dtype(problem))

    shapes = [storage.shape for storage in problem.storages]

    def program(stream, *addresses):
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            function(*map(tensor, addresses, shapes))

    return program


def through_torch(problem):
    return on_tensors(problem, lambda a, b, c: torch.mm(a, b.T, out=c))


def triton_products(problem):
    """The programs by name, and the seconds that compiling and tuning them took."""
    m, n, k = problem.m, problem.n, problem.k
    units = torch.cuda.get_device_properties().multi_processor_count

    def tiles(tile):
        return triton.cdiv(m, tile["ROWS"]) * triton.cdiv(n, tile["COLUMNS"])

    def plain(*matrices):
        by_pointers[lambda tile: (tiles(tile),)](*matrices, m, n, k)

    def persistent(*matrices):
        maps = (TensorDescriptor.from_tensor(matrix, [16, 16]) for matrix in matrices)
        by_copy_engine[lambda tile: (min(tiles(tile), units),)](*maps, m, n, k)

    ways = {"Triton by pointers": plain} | ({} if n % 8 or k % 8 else {"Triton by TMA": persistent})
    operands = [
        torch.randn(each.shape, dtype=torch_dtype(problem), device="cuda") for each in problem.storages
    ]
    start = time.perf_counter()
    for way in ways.values():
        way(*operands)
    torch.cuda.synchronize()
    return {name: on_tensors(problem, way) for name, way in ways.items()}, time.perf_counter() - start
