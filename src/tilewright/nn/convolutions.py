"""Graph convolutions. Their parameters are named as PyTorch Geometric's are, so its checkpoints load."""

from typing import Any

import torch

from tilewright.core.errors import InputError
from tilewright.nn.graph import graph_of
from tilewright.sparse.pytorch import product_by_heads

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def _linear(inputs: int, outputs: int) -> Any:
    if min(inputs, outputs) < 1:
        raise InputError(f"a layer needs its counts of channels, 1 or more, not {inputs} and {outputs}")
    layer = torch.nn.Linear(inputs, outputs, bias=False)
    torch.nn.init.xavier_uniform_(layer.weight)
    return layer


def _is_plain_widening(layer: Any, x: Any) -> bool:
    """A user may have put another module in the layer's place, wrapped its `forward`, or given it a hook."""
    if type(layer) is not torch.nn.Linear or layer.bias is not None or x.layout != torch.strided:
        return False
    every_module = torch.nn.modules.module
    has_hooks = any(getattr(layer, name) or getattr(every_module, f"_global{name}") for name in _HOOKS)
    return not has_hooks and "forward" not in vars(layer) and layer.in_features < layer.out_features


def _sum_dtype(features: Any) -> Any:
    return torch.promote_types(features.dtype, torch.float32)


class GCNConv(torch.nn.Module):  # type: ignore[misc]
    """Kipf and Welling's convolution, with a loop at each node and symmetric normalisation.

    Args:
        in_channels, out_channels: The features of a node before and after.
        bias: Whether to add a learned vector.

    Example:
        conv = tw.nn.GCNConv(128, 64)
        y = conv(x, edge_index)
    """

    def __init__(self, in_channels: int, out_channels: int, *, bias: bool = True) -> None:
        super().__init__()
        self.lin = _linear(in_channels, out_channels)
        self.bias = torch.nn.Parameter(torch.zeros(out_channels)) if bias else None

    def forward(self, x: Any, edge_index: Any, edge_weight: Any = None) -> Any:
        """`edge_index` may be a `Graph`. `edge_weight` is in the order of its edges, and may require grad."""
        graph = graph_of(edge_index, x, has_batches=True)

        def spread(features: Any) -> Any:
            return graph.operator(features, values=graph.normalized(edge_weight, _sum_dtype(features)))

        # The two products commute, so the sparse one takes the narrower side.
        y = self.lin(spread(x)) if _is_plain_widening(self.lin, x) else spread(self.lin(x))
        return y if self.bias is None else y.add_(self.bias)


class GATConv(torch.nn.Module):  # type: ignore[misc]
    """Graph attention, with a loop at each node. It keeps one number for each edge and head, and no features.

    Args:
        in_channels, out_channels: The features of a node before, and those of each head after.
        heads: The independent attentions.
        concat: Whether the heads' features stand side by side, or are averaged.
        negative_slope: Of the leaky ReLU on the scores.
        dropout: The share of attention weights that are dropped in training.
        bias: Whether to add a learned vector.

    Example:
        conv = tw.nn.GATConv(128, 16, heads=4)
        y = conv(x, edge_index)
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.heads, self.concat, self.negative_slope, self.dropout = heads, concat, negative_slope, dropout
        self.lin, bound = _linear(in_channels, heads * out_channels), (6 / (heads + out_channels)) ** 0.5
        self.att_src, self.att_dst = (
            torch.nn.Parameter(torch.empty(1, heads, out_channels).uniform_(-bound, bound)) for _ in range(2)
        )
        self.bias = torch.nn.Parameter(torch.zeros(out_channels * (heads if concat else 1))) if bias else None

    def forward(self, x: Any, edge_index: Any) -> Any:
        """`edge_index` may be a `Graph`."""
        graph = graph_of(edge_index, x, has_batches=False)
        flat = self.lin(x)
        # One product serves all heads, since the gradient of a batch of products keeps a GPU nearly idle.
        # `attention` is two block-diagonal matrices, for targets and then sources, with a row for each head.
        both = torch.cat([self.att_dst, self.att_src])
        attention = both.transpose(1, 2).diag_embed(dim1=1, dim2=2).reshape(2 * self.heads, -1)
        # The scores are linear in x too, so they come from the narrower side. In float16 the gradient of
        # that folded matrix could overflow where the parameters' own do not.
        is_folded = flat.dtype != torch.float16 and _is_plain_widening(self.lin, x)
        ends = x @ (attention @ self.lin.weight).T if is_folded else flat @ attention.T
        ends = ends.unflatten(1, (2, self.heads)).to(_sum_dtype(flat))
        with torch.autocast(x.device.type, enabled=False):
            weights = graph.attention(ends, self.negative_slope)
            weights = torch.nn.functional.dropout(weights, self.dropout, self.training)
            y = product_by_heads(graph.operator, flat.unflatten(1, (self.heads, -1)), weights)
        y = y.flatten(1) if self.concat else y.mean(1)
        return y if self.bias is None else y + self.bias.to(y.dtype)
