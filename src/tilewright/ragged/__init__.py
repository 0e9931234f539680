"""Many small and uneven matrix-vector products, in one tuned launch."""

from tilewright.operators.sequence import sequence
from tilewright.ragged.array import RaggedArray
from tilewright.ragged.tuning import plan_gemv

__all__ = ["RaggedArray", "plan_gemv", "sequence"]
