"""A search space in Python: tilewright gemm --space examples/gemm_space.py"""

from tilewright import gemm


def wasteful(l1, m, n):
    if l1.m >= 2 * m or l1.n >= 2 * n:
        return "half of the tile is outside the matrix"
    return None


@gemm.register(
    "00_basic_matmul",
    layouts=[("row", "row", "row"), ("row", "column", "row")],
    dtypes=[("fp16", "fp16", "fp16")],
    swizzles=[(3, 0), (3, 1)],
    prune=wasteful,
)
def tiles(k):
    yield from gemm.tile_shapes(m=(64, 128), n=(64, 256), k=(64, 128), l0_k=(64, 64), step=64)
    if k >= 4096:
        yield (64, 64, 256), (64, 64, 128)
