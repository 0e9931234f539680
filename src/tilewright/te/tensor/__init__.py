"""What is computed: expressions, tensors, reductions and scans."""

from tilewright.te.tensor.operations import ComputeOp, Operation, PlaceholderOp, Tensor

__all__ = ["ComputeOp", "Operation", "PlaceholderOp", "Tensor"]
