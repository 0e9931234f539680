"""Dense matrix products, tuned for one shape."""

from tilewright.gemm.spaces import register, tile_shapes
from tilewright.gemm.tuning import tune

__all__ = ["register", "tile_shapes", "tune"]
