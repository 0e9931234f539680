"""Graph attention's weights: a softmax over each node's edges, of scores that its two ends add up to.

Every array is an argument, so that PyTorch's allocator has its memory.
"""

from functools import cache
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from tilewright.core.dtypes import dtype_of
from tilewright.nn.softmax_operator import Adjacency, SoftmaxOperator
from tilewright.operators.pytorch import step

_operator_for = cache(SoftmaxOperator)


@step
def edge_softmax_forward(operator: Any, *arguments: Any) -> None:
    *adjacency, ends, counts, weights, slope = arguments
    function = _operator_for(operator._device, dtype_of(ends.dtype), False, counts is not None)
    function(*adjacency, ends, slope, counts, weights)


@step
def edge_softmax_backward(operator: Any, *arguments: Any) -> None:
    count = len(Adjacency._fields)
    adjacency, (ends, *arrays, slope) = arguments[:count], arguments[count:]
    _operator_for(operator._device, dtype_of(ends.dtype), True)(*adjacency, ends, slope, *arrays)


class EdgeSoftmax(torch.autograd.Function):  # type: ignore[misc]
    """`apply(ends, slope, key, counts, *adjacency)` gives a weight for each head and entry.

    `key` is that of the graph's operator. `counts` has how often each edge is listed, or is None.
    """

    @staticmethod
    def forward(ctx: Any, ends: Any, slope: float, key: int, counts: Any, *adjacency: Any) -> Any:
        ends = ends.detach().contiguous()
        weights = ends.new_empty(ends.shape[2], adjacency[1].shape[0])
        edge_softmax_forward(key, [*adjacency, ends, counts], [weights], [slope])
        ctx.save_for_backward(ends, weights, *adjacency)
        ctx.slope, ctx.key = slope, key
        return weights

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        ends, weights, *adjacency = ctx.saved_tensors
        of_scores, of_ends = ends.new_empty(weights.shape[1], weights.shape[0]), torch.empty_like(ends)
        inputs = [*adjacency, ends, weights.detach(), gradient.contiguous()]
        edge_softmax_backward(ctx.key, inputs, [of_scores, of_ends], [ctx.slope])
        return of_ends, None, None, None, *(None for _ in adjacency)
