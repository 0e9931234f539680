"""PyTorch layers over Tilewright's operators. Importing this imports PyTorch."""

from tilewright.nn.convolutions import GATConv, GCNConv
from tilewright.nn.graph import Graph
from tilewright.nn.sparse_linear import SparseLinear

__all__ = ["GATConv", "GCNConv", "Graph", "SparseLinear"]
