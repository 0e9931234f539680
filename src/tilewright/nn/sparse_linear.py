"""A linear layer whose weight has a fixed pattern."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from tilewright.core.errors import InputError
from tilewright.nn.linear import check_features
from tilewright.sparse.intake import as_matrix, from_arrays, is_sparse
from tilewright.sparse.spmm.searching import OPERATIONS
from tilewright.sparse.tuning import tune


class SparseLinear(torch.nn.Module):  # type: ignore[misc]
    """`x @ weight.T + bias`. Only the weight's entries are kept, as the parameter `values`, and trained.

    Args:
        weight: A sparse matrix or a dense tensor of shape `(out, in)`. A dense one's zeros are dropped.
        bias: A vector, or None.
        rows: A count of x's rows for which to search the kernels, whenever the layer comes to a device.
        budget: Wall seconds for that search.

    Example:
        layer = tw.nn.SparseLinear(pruned.weight, pruned.bias)
        y = layer(x)
    """

    def __init__(
        self, weight: Any, bias: Any = None, *, rows: int | None = None, budget: float = 10.0
    ) -> None:
        super().__init__()
        place: dict[str, Any] = {}
        if isinstance(weight, torch.Tensor):
            if weight.ndim != 2:
                raise InputError(f"weight has shape {tuple(weight.shape)}, and must be a matrix")
            place = {"device": weight.device} | (
                {"dtype": weight.dtype} if weight.is_floating_point() else {}
            )
            weight = weight.detach() if is_sparse(weight) else weight.detach().cpu().to_sparse()
        matrix = as_matrix(weight)
        if matrix.dtype.kind == "c":
            raise InputError("weight is complex, and must be real")
        self.out_features, self.in_features = matrix.rows, matrix.columns
        self.values, self.bias = torch.nn.Parameter(torch.tensor(matrix.values, **place)), None
        if bias is not None:
            self.bias = torch.nn.Parameter(torch.as_tensor(bias).detach().to(self.values, copy=True))
            if self.bias.shape != (matrix.rows,):
                raise InputError(
                    f"bias has shape {tuple(self.bias.shape)}, and the weight has {matrix.rows:,} rows"
                )
        for name, array in ("crow_indices", matrix.indptr), ("col_indices", matrix.indices):
            self.register_buffer(name, torch.tensor(array, device=self.values.device))
        self._search: dict[str, Any] = {"budget": 0}
        if rows is not None:
            self._search = {"budget": budget, "columns": rows, "operations": OPERATIONS}
        self._operator: Any = None
        self._followed: list[tuple[Any, int]] = []
        self._follow()

    def _pattern(self) -> list[tuple[Any, int]]:
        """The index buffers, each with the count of its changes."""
        return [
            (each, 0 if each.is_inference() else each._version)
            for each in (self.crow_indices, self.col_indices)
        ]

    def _is_followed(self) -> bool:
        pairs = zip(self._pattern(), self._followed, strict=False)
        return all(now is then and changes == before for (now, changes), (then, before) in pairs)

    def _follow(self) -> None:
        """Makes the operator for the present pattern and device, unless it has that."""
        if self.values.is_meta:
            return
        if self.col_indices.is_floating_point():
            raise InputError("type() has rounded the layer's indices; use to(dtype), which leaves them alone")
        self._followed = self._pattern()
        indptr, indices = (each.cpu().numpy() for each in (self.crow_indices, self.col_indices))
        if (old := self._operator) is not None and old.device == str(self.values.device):
            held = old._held
            if np.array_equal(held.indptr, indptr) and np.array_equal(held.indices, indices):
                return
        self._operator = None
        matrix = from_arrays(
            (self.out_features, self.in_features), indptr, indices, np.ones(len(indices), np.float32)
        )
        if not np.array_equal(matrix.indices, indices):
            raise InputError("the layer's col_indices must rise within each row")
        self._operator = tune(matrix.as_scipy(), self.values.device, **self._search)

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._follow()
        return self

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        if (given := state.get(f"{prefix}values")) is not None and given.shape != self.values.shape:
            raise InputError(
                f"the checkpoint's {prefix}values has {given.numel():,} entries, and the layer has "
                f"{len(self.values):,}; make the layer from the same weight"
            )
        super()._load_from_state_dict(state, prefix, *rest)
        self._follow()

    def forward(self, x: Any) -> Any:
        """For an x of shape `(..., in_features)`."""
        check_features(x, self.in_features)
        if not torch.compiler.is_compiling() and not self._is_followed():
            self._follow()
        if self._operator is None:
            raise InputError("the layer has no valid pattern; load a checkpoint that has one")
        columns = x.reshape(x.shape[:-1].numel(), self.in_features).T.contiguous()
        y = self._operator(columns, values=self.values).T
        y = y if self.bias is None else y + self.bias.to(y.dtype)
        return y.contiguous().view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, entries={len(self.values)}"
