"""Operators as steps in PyTorch's graphs, for `torch.compile` and autograd.

This imports PyTorch, so import it only once a tensor is traced or wants a gradient. The compiler runs the
imports that it meets, so the steps are registered in time whichever of PyTorch and the operator came first.

A step takes its operator's key and fills outputs that the graph allocates. So a graph says nothing about an
operator but the key, on which the compiler guards, and stays right when another process finds it in a cache.
Arguments are checked when the step runs, by the code that checks an eager call.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from operator import matmul
from typing import Any

import torch
from torch._dynamo.variables import builtin
from torch.autograd import forward_ad

from tilewright.core.errors import InputError
from tilewright.operators.tracing import enrolled
from tilewright.runtime.arrays import GradientNeeded

Step = Callable[[int, list[Any], list[Any]], None]
"""`step(key, inputs, outputs)`. An input may be None."""


def _register(name: str, schema: str, run: Any, fake: Any, tags: Sequence[Any] = ()) -> Any:
    # Not `custom_op`, whose wrappers take longer than a small product.
    torch.library.define(f"tilewright::{name}", schema, tags=tags)
    torch.library.impl(f"tilewright::{name}", "default", torch.compiler.disable(run))
    torch.library.register_fake(f"tilewright::{name}", fake)
    return getattr(torch.ops.tilewright, name).default


def step(function: Callable[..., object], tags: Sequence[Any] = ()) -> Step:
    """Registers `function(operator, *inputs, *outputs)` under its own name."""

    def run(key: int, inputs: list[Any], outputs: list[Any]) -> None:
        function(enrolled(key), *inputs, *outputs)

    schema = "(SymInt key, Tensor?[] inputs, Tensor(a!)[] outputs) -> ()"
    registered: Step = _register(function.__name__, schema, run, lambda key, inputs, outputs: None, tags)
    return registered


def host_step(function: Callable[..., object]) -> Step:
    """A step whose Python must run on every call, which it would not inside the compiler's CUDA graphs."""
    # A PyTorch that lacks the tag makes no CUDA graph of code that has a tensor on the host.
    return step(function, [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else [])


def _raise_for(tensor: Any, name: str) -> None:
    raise GradientNeeded.of(name)


# The compiler turns an error in code that it traces into one of its own. One in a graph stays ours.
_refuse = _register(
    "refuse", "(Tensor tensor, str name) -> Tensor", _raise_for, lambda t, _: torch.empty_like(t)
)


# The compiler never calls `__matmul__`. It turns `op @ x` round and asks `__torch_function__`, and its table
# of reflected methods lacks this one, without which `op @ x` and `x @ op` would arrive there alike.
getattr(builtin, "BUILTIN_TO_TENSOR_RFN_MAP", {}).setdefault(matmul, torch.Tensor.__rmatmul__)


def reflected_matmul(function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """An operator's `__torch_function__`."""
    if function is not torch.Tensor.__rmatmul__:
        return NotImplemented
    x, operator = args
    return operator(x)


def wants_gradient(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(a, torch.Tensor) and a.requires_grad for a in arguments)


def screened(arguments: Mapping[str, Any], differentiable: Collection[str] = ()) -> Any:
    """The first argument, made to fail the call if any but the `differentiable` ones wants a gradient."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        raise InputError("operators do not work under torch.func or in forward mode; use backward()")
    first, *_ = arguments.values()
    for name, each in arguments.items():
        if each is not None and not isinstance(each, torch.Tensor):
            raise InputError(f"{name} is not a tensor; under torch.compile and autograd, every array must be")
        if name not in differentiable and wants_gradient(each):
            return _refuse(first.detach(), name)
    return first


def untracked(*arguments: Any) -> list[Any]:
    """For a call that `screened` will fail. A traced `no_grad` would leave gradients off after the error."""
    return [each.detach() if wants_gradient(each) else each for each in arguments]


def allocate(like: Any, shape: Sequence[int], dtype: Any, by_column: bool = False) -> Any:
    """On the device of `like`. Never a view, which autograd would not let the caller change in place."""
    order = list(range(len(shape)))
    return torch.empty_permuted(shape, order[::-1] if by_column else order, dtype=dtype, device=like.device)


class Product(torch.autograd.Function):  # type: ignore[misc]
    """A product that has a first derivative."""

    @classmethod
    def entry(cls) -> Callable[..., Any]:
        """`apply`, hidden from the compiler's front end, whose copy would detach a second derivative."""

        def apply(*arguments: Any) -> Any:
            return cls.apply(*arguments)

        torch.compiler.allow_in_graph(apply)
        return apply

    @staticmethod
    def remember(ctx: Any, key: int, result: Any) -> None:
        """A real result keeps its operator alive. A traced one would keep it as long as the compiled code."""
        ctx.key, ctx.operator = key, enrolled(key) if type(result) is torch.Tensor else None

    @staticmethod
    def require_first_order() -> None:
        if torch.is_grad_enabled():
            raise InputError("operators have no second derivative; leave out create_graph=True")
