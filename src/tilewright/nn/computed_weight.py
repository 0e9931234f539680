"""A tensor that is computed only when it is read. Models ask their weights for a dtype on every call."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewright.core.errors import InputError


class ComputedWeight(torch.Tensor):  # type: ignore[misc]
    """It has no memory, so nothing can read it past `compute`."""

    compute: Callable[[], Any]

    def __new__(cls, shape: tuple[Any, ...], dtype: Any, device: Any, compute: Callable[[], Any]) -> Any:
        made = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        made.compute = compute
        return made

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this keeps `torch.nn.Transformer` from a fast path that would pass our layers by."""
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(zip((each.name for each in function._schema.arguments), args, strict=False)) | (
            kwargs or {}
        )
        written = [given.get(each.name) for each in function._schema.arguments if each.is_write]
        if any(isinstance(each, cls) for each in tree_leaves(written)):
            raise InputError(
                "a quantized weight cannot be changed in place; set the layer's weight to a new Parameter"
            )
        args, kwargs = tree_map_only(cls, lambda each: each.compute().contiguous(), (args, kwargs or {}))
        return function(*args, **kwargs)
