"""Operators as steps in PyTorch's graphs, for `torch.compile` and autograd.

This imports PyTorch, so import it only once a tensor is traced or wants a gradient. The compiler runs the
imports that it meets, so the steps are registered in time whichever of PyTorch and the operator came first.

A step takes its operator's key and fills outputs that the graph allocates. So a graph says nothing about an
operator but the key, on which the compiler guards, and stays right when another process finds it in a cache.
Arguments are checked when the step runs, by the code that checks an eager call.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import matmul
from typing import Any

import torch
from torch._dynamo.variables import builtin
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import has_static_value

from tilewright.core.errors import InputError
from tilewright.operators.tracing import enrolled
from tilewright.runtime.arrays import GradientNeeded
from tilewright.runtime.openmp import BorrowedThreads

TORCH_THREADS = BorrowedThreads(torch._C.__file__)


def _register(name: str, schema: str, run: Any, fake: Any, tags: Sequence[Any] = ()) -> Any:
    # Not `custom_op`, whose wrappers take longer than a small product.
    torch.library.define(f"tilewright::{name}", schema, tags=tags)
    torch.library.impl(f"tilewright::{name}", "default", torch.compiler.disable(run))
    torch.library.register_fake(f"tilewright::{name}", fake)
    return getattr(torch.ops.tilewright, name).default


def step(function: Callable[..., object], on_host: bool = False, name: str = "") -> Callable[..., None]:
    """Registers `function(operator, *inputs, *outputs, *numbers)` as `step(key, inputs, outputs, numbers)`.

    An input may be None. With `on_host` its Python runs on every call, which it would not inside the
    compiler's CUDA graphs.
    """

    def run(key: int, inputs: list[Any], outputs: list[Any], numbers: list[Any]) -> None:
        function(enrolled(key), *inputs, *outputs, *numbers)

    # A PyTorch that lacks the tag makes no CUDA graph of code that has a tensor on the host.
    tags = [torch.Tag.cudagraph_unsafe] if on_host and hasattr(torch.Tag, "cudagraph_unsafe") else []
    schema = "(SymInt key, Tensor?[] inputs, Tensor(a!)[] outputs, Scalar[] numbers) -> ()"
    registered = _register(name or function.__name__, schema, run, lambda *arguments: None, tags)
    return lambda key, inputs, outputs, numbers=(): registered(key, inputs, outputs, list(numbers))


def _run(operator: Any, *flat: Any) -> None:
    """Puts the arguments back in order. A number that varies has come as an input, in a tensor of its own."""
    roles = operator._traced.roles
    given = iter(flat)
    inputs = {position: next(given) for position, role in enumerate(roles) if role != "w"}
    arguments = inputs | {position: next(given) for position, role in enumerate(roles) if role == "w"}
    for position in (position for position, role in enumerate(roles) if role == "n"):
        arguments[position] = next(given) if inputs[position] is None else inputs[position].item()
    operator._from_pytorch(tuple(arguments[position] for position in range(len(roles))))


_call_step, _call_step_on_host = step(_run, name="call"), step(_run, on_host=True, name="call_on_host")


def launch(key: int, roles: str, arguments: Sequence[Any]) -> None:
    """A call as one step of a graph. `roles` are those of the operator's `TracedSignature`."""
    inputs, outputs, numbers, on_host = [], [], [], False
    for role, argument in zip(roles, untracked(*arguments), strict=True):
        if role == "n" and isinstance(argument, float) and not has_static_value(argument):
            # As a number, each of its values would be compiled apart.
            argument = torch.ones((), dtype=torch.float64, device="cpu") * argument
        if role == "w":
            outputs.append(argument)
        elif role == "r" or isinstance(argument, int | float):
            inputs.append(argument if role == "r" else None)
            if role == "n":
                numbers.append(argument)
        else:
            # The compiler treats NumPy's scalars as tensors.
            inputs.append(torch.as_tensor(argument))
            on_host = True
    (_call_step_on_host if on_host else _call_step)(key, inputs, outputs, numbers)


def call(operator: Any, arguments: Sequence[Any], tracked: Callable[..., Any] | None = None) -> Any:
    """Any operator's call. `tracked(result_layout, *arguments)` makes one that has a gradient."""
    names, roles, position, dtype, shape, transposed = operator._traced
    arrays = {name: each for name, role, each in zip(names, roles, arguments, strict=True) if role != "n"}
    if not are_tensors(arrays.values()) and torch.compiler.is_dynamo_compiling():
        return outside_graph(operator._call, tuple(arguments))
    is_new = position is not None and arguments[position] is None
    first = screened(arrays, operator._differentiable if is_new else ())
    arguments = list(arguments)
    arguments[roles.replace("w", "r").index("r")] = first
    if is_new:
        shape = [each if isinstance(each, int) else _extent(arguments[each[0]], each[1]) for each in shape]
        layout = shape, getattr(torch, dtype), transposed
        if tracked is not None and operator._differentiable and wants_gradient(*arguments):
            return tracked(layout, *arguments)
        arguments[position] = allocate(first, *layout)
    launch(operator._key, roles, arguments)
    return None if position is None else arguments[position]


def _extent(tensor: Any, axis: int) -> Any:
    """The step explains a tensor that has too few axes."""
    return tensor.shape[axis] if axis < tensor.ndim else 0


def are_tensors(arrays: Iterable[Any]) -> bool:
    return all(each is None or isinstance(each, torch.Tensor) for each in arrays)


@torch.compiler.disable(reason="Tilewright joins a graph only where all of a call's arrays are tensors")  # type: ignore[untyped-decorator]
def outside_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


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
    if function is torch.Tensor.__rmatmul__:
        x, operator = args
        return operator(x)
    if function in (torch.Tensor.matmul, torch.Tensor.__matmul__, torch.matmul) and not kwargs:
        left, right = args
        return right.__rmatmul__(left) if isinstance(left, torch.Tensor) else left(right)
    return NotImplemented


def wants_gradient(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(a, torch.Tensor) and a.requires_grad for a in arguments)


def screened(arguments: Mapping[str, Any], differentiable: Collection[str] = ()) -> Any:
    """The first argument, made to fail the call if any but the `differentiable` ones wants a gradient."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        raise InputError("operators do not work under torch.func or in forward mode; use backward()")
    first, *_ = arguments.values()
    for name, each in arguments.items():
        if each is not None and not isinstance(each, torch.Tensor):
            raise InputError(f"{name} is not a tensor; under autograd or autocast, every array must be")
        if name not in differentiable and wants_gradient(each):
            return _refuse(first.detach(), name)
    return first


def untracked(*arguments: Any) -> list[Any]:
    """For a call that `screened` will fail. A traced `no_grad` would leave gradients off after the error."""
    return [each.detach() if wants_gradient(each) else each for each in arguments]


def allocate(like: Any, shape: Sequence[int], dtype: Any, transposed: bool = False) -> Any:
    """On the device of `like`. Never a view, which autograd would not let the caller change in place."""
    order = list(range(len(shape)))
    if transposed:
        order[-2:] = order[-1], order[-2]
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)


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
