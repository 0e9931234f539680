"""What an operator needs to stand in a PyTorch graph, short of importing PyTorch."""

import sys
from collections.abc import Callable
from functools import wraps
from itertools import count
from typing import Any, NamedTuple, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from tilewright.core.errors import InputError
from tilewright.core.signature import Access, ArrayParameter, Signature

P = ParamSpec("P")
T = TypeVar("T")

_operators: WeakValueDictionary[int, Any] = WeakValueDictionary()
# PyTorch makes a number that changes between calls an input of the graph, unless it is 0 or 1.
_keys = count(2)


class TracedSignature(NamedTuple):
    """A signature in plain values, which `torch.compile` reads without tying its code to one operator."""

    names: tuple[str, ...]
    roles: str
    """For each parameter: r for an array that is read, w for one that may be written, and n for a number."""
    result: int | None
    result_dtype: str = ""
    result_shape: tuple[int | tuple[int, int], ...] = ()
    """A pair is the position of another array and one of its axes."""
    result_transposed: bool = False

    @classmethod
    def of(cls, signature: Signature) -> "TracedSignature":
        parameters, symbols, roles = signature.parameters, dict[str, tuple[int, int]](), ""
        for position, each in enumerate(parameters):
            if not isinstance(each, ArrayParameter):
                roles += "n"
                continue
            roles += "r" if each.access is Access.READ else "w"
            for axis, extent in enumerate(each.shape or ()):
                if isinstance(extent, str):
                    symbols.setdefault(extent, (position, axis))
        traced = cls(tuple(each.name for each in parameters), roles, signature.result)
        if signature.result is None:
            return traced
        result = parameters[signature.result]
        assert isinstance(result, ArrayParameter)
        shape = tuple(symbols[each] if isinstance(each, str) else each for each in result.shape or ())
        return traced._replace(
            result_dtype=result.dtype.name, result_shape=shape, result_transposed=result.transposed
        )


def enrol(operator: object) -> int:
    """A key by which a graph names the operator. Unlike an id, no other operator will ever have it."""
    key = next(_keys)
    _operators[key] = operator
    return key


def enrolled(key: int) -> Any:
    if (operator := _operators.get(key)) is None:
        raise InputError("the graph's operator has been dropped; keep it until the backward pass has run")
    return operator


def every_operator() -> list[Any]:
    return list(_operators.values())


def is_imported(module: str) -> bool:
    return sys.modules.get(module) is not None


# As `torch.compiler.assume_constant_result` would. A trace of `sys.modules` touches every module, and fails
# if a lazy one, or another thread, imports meanwhile.
vars(is_imported)["_dynamo_marked_constant"] = True


def is_tracing() -> bool:
    """Whether `torch.compile` is reading the caller's code, and not running it."""
    if not is_imported("torch._dynamo"):
        return False
    import torch

    return bool(torch.compiler.is_dynamo_compiling())


def untraced(function: Callable[P, T]) -> Callable[P, T]:
    """Hides a function and its callees from `torch.compile`, which goes on tracing after a graph break."""
    hidden: list[Callable[P, T]] = []

    @wraps(function)
    def call(*args: P.args, **named: P.kwargs) -> T:
        if not is_imported("torch._dynamo"):
            return function(*args, **named)
        if not hidden:
            import torch

            hidden.append(torch.compiler.disable(function))
        return hidden[0](*args, **named)

    return call
