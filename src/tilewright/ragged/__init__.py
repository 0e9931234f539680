"""Many small and uneven matrix-vector products, in one tuned launch."""

from tilewright.ragged.array import RaggedArray
from tilewright.ragged.planning import plan_gemv
from tilewright.ragged.sequencing import sequence

__all__ = ["RaggedArray", "plan_gemv", "sequence"]
