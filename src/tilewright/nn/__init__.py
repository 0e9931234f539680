"""PyTorch layers over Tilewright's operators. Importing this imports PyTorch."""

from tilewright.nn.conversion import convert
from tilewright.nn.convolutions import GATConv, GCNConv
from tilewright.nn.graph import Graph
from tilewright.nn.linear import Linear
from tilewright.nn.quantized_linear import QuantizedLinear
from tilewright.nn.sparse_linear import SparseLinear

__all__ = ["GATConv", "GCNConv", "Graph", "Linear", "QuantizedLinear", "SparseLinear", "convert"]
