"""A graph's edges as a sparse operator, for the layers that pass messages along them."""

from collections import deque
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch.utils.weak import WeakIdKeyDictionary

from tilewright.core.errors import InputError
from tilewright.nn.edge_softmax import EdgeSoftmax
from tilewright.nn.softmax_operator import Adjacency
from tilewright.sparse.problem import MAX_SIZE
from tilewright.sparse.spmm.problem import Pattern
from tilewright.sparse.spmm.searching import OPERATIONS
from tilewright.sparse.tuning import tune

_known = WeakIdKeyDictionary()
"""For each `edge_index` that a layer has met and that is still alive, a copy of it and its graph."""
_recent: deque["Graph"] = deque(maxlen=16)
"""Compiled code keeps no operator alive, and an `edge_index` may go before the backward pass."""


class Graph:
    """A fixed graph with its kernels, which `GCNConv` and `GATConv` take in place of `edge_index`.

    It adds a loop at each node, and is on the device of `edge_index`.

    Args:
        edge_index: As in PyTorch Geometric: of shape `(2, edges)`, the sources and then the targets.
        num_nodes: By default one more than the largest of those.
        columns: A count of features for which to search the kernels.
        budget: Wall seconds for that search.

    Example:
        graph = tw.nn.Graph(edge_index, len(x), columns=64, budget=10)
        y = conv(x, graph)
    """

    def __init__(
        self,
        edge_index: Any,
        num_nodes: int | None = None,
        *,
        columns: int | None = None,
        budget: float = 10.0,
    ) -> None:
        (sources, targets), size = _checked(edge_index, num_nodes)
        is_loop, nodes = sources == targets, np.arange(size)
        keys = np.concatenate([(targets * size + sources)[~is_loop], nodes * (size + 1)])
        listed, entries, counts = np.unique(keys, return_inverse=True, return_counts=True)
        rows, indices = np.divmod(listed, max(size, 1))
        indptr = np.searchsorted(rows, np.arange(size + 1))
        matrix = sp.csr_array((counts.astype(np.float32), indices, indptr), (size, size))
        search: dict[str, Any] = {"budget": 0}
        if columns is not None:
            search = {"budget": budget, "columns": columns, "operations": OPERATIONS}
        self.num_nodes, self.num_edges, self.operator = (
            size,
            len(sources),
            tune(matrix, edge_index.device, **search),
        )
        """Row i has the sources of the edges that end at node i."""

        # Of several loops at one node the last counts. Index `num_edges` stands for a weight of 1.
        loops = np.full(size, len(sources))
        np.maximum.at(last := np.full(size, -1), sources[is_loop], np.flatnonzero(is_loop))
        loops[last >= 0] = last[last >= 0]
        edges = np.concatenate([np.flatnonzero(~is_loop), loops])
        scales = np.bincount(rows, counts, size) ** -0.5
        # Tensors that are made for inference could not be saved for a later backward pass.
        with torch.inference_mode(False):
            self._normalized = torch.from_numpy(counts * scales[rows] * scales[indices]).to(edge_index.device)
            self._normalized32 = self._normalized.float()
            self._counts = (
                torch.from_numpy(matrix.data).to(edge_index.device) if len(keys) > len(listed) else None
            )
            self._edges, self._entries = (
                torch.from_numpy(each.astype(np.int32)).to(edge_index.device) for each in (edges, entries)
            )
        self._derive_adjacency()

    def _derive_adjacency(self) -> None:
        held = self.operator._held
        with torch.inference_mode(False):
            arrays = Adjacency.of(Pattern(held.rows, held.columns, held.indptr, held.indices))
            self._adjacency = [torch.from_numpy(each).to(self._edges.device) for each in arrays]

    def __getstate__(self) -> dict[str, Any]:
        """The adjacency's layout is the kernels' own affair, so it is not stored."""
        return {name: each for name, each in vars(self).items() if name != "_adjacency"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._derive_adjacency()

    def normalized(self, edge_weight: Any, dtype: Any) -> Any:
        """The values of D^-1/2 A D^-1/2, where D has the sums of the rows. `dtype` is float32 or float64."""
        if edge_weight is None:
            return self._normalized if dtype == torch.float64 else self._normalized32
        if edge_weight.shape != (self.num_edges,):
            raise InputError(
                f"edge_weight has shape {tuple(edge_weight.shape)}, and there are {self.num_edges:,} edges"
            )
        weights = torch.nn.functional.pad(edge_weight.to(dtype), (0, 1), value=1.0)[self._edges]
        values = weights.new_zeros(self.operator.nnz).index_add(0, self._entries, weights)
        degrees = self.operator(values.new_ones(self.num_nodes), values=values)
        scales = torch.where(degrees == 0, 1, degrees).rsqrt() * (degrees != 0)
        return values * self.operator.sddmm(scales, scales)

    def attention(self, ends: Any, slope: float) -> Any:
        """By head, each row's softmax of a leaky ReLU of `ends[row, 0] + ends[column, 1]`."""
        return EdgeSoftmax.apply(ends, slope, self.operator._key, self._counts, *self._adjacency)


def _checked(edge_index: Any, num_nodes: Any) -> tuple[Any, int]:
    is_dense = isinstance(edge_index, torch.Tensor) and edge_index.layout == torch.strided
    if (
        not is_dense
        or edge_index.ndim != 2
        or len(edge_index) != 2
        or edge_index.dtype not in (torch.int32, torch.int64)
    ):
        found = (
            f"{edge_index.dtype} of shape {tuple(edge_index.shape)}"
            if is_dense
            else f"a {type(edge_index).__name__}"
        )
        raise InputError(f"edge_index must be a dense int64 or int32 tensor of shape (2, edges), not {found}")
    ends = edge_index.as_subclass(torch.Tensor).cpu().numpy().astype(np.int64)
    size = int(ends.max(initial=-1)) + 1 if num_nodes is None else num_nodes
    if not isinstance(size, Integral) or not 0 <= int(size) <= MAX_SIZE:
        raise InputError(f"num_nodes must be a whole number from 0 to {MAX_SIZE:,}, not {size!r}")
    if (is_outside := (ends < 0) | (ends >= size)).any():
        raise InputError(
            f"edge_index has the node {ends[is_outside][0]:,}, and there are {int(size):,}, numbered from 0"
        )
    return ends, int(size)


def graph_of(edges: Any, x: Any, has_batches: bool) -> Graph:
    """`edges` is a graph or an `edge_index`, and x has a row for each node."""
    if x.ndim < 2 or (x.ndim > 2 and not has_batches):
        raise InputError(f"x has shape {tuple(x.shape)}, and must have a row of features for each node")
    nodes = x.shape[-2]
    graph = edges if isinstance(edges, Graph) else _remembered(edges, nodes, torch.compiler.is_compiling())
    if graph.num_nodes != nodes:
        raise InputError(f"x has {nodes:,} rows, and the graph has {graph.num_nodes:,} nodes")
    return graph


@torch.compiler.disable(reason="pass a tilewright.nn.Graph in place of edge_index, to compile a layer whole")  # type: ignore[untyped-decorator]
def _remembered(edge_index: Any, num_nodes: int, is_compiled: bool) -> Graph:
    """A tensor can change with no trace, so its numbers are compared on every call."""
    copy, graph = (
        _known.get(edge_index, (None, None)) if isinstance(edge_index, torch.Tensor) else (None, None)
    )
    if graph is None or graph.num_nodes != num_nodes or not torch.equal(copy, edge_index):
        graph = Graph(edge_index, num_nodes)
        _known[edge_index] = edge_index.clone(), graph
    if is_compiled:
        _recent.append(graph)
    return graph
