"""Dense matrix products, tuned for their shapes."""

from tilewright.gemm.packing import pack, unpack
from tilewright.gemm.quantizing import quantize
from tilewright.gemm.space.user import register, tile_shapes
from tilewright.gemm.tuning import tune

__all__ = ["pack", "quantize", "register", "tile_shapes", "tune", "unpack"]
