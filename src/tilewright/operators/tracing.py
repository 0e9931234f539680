"""What an operator needs to stand in a PyTorch graph, short of importing PyTorch."""

import sys
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from tilewright.core.errors import InputError

_operators: WeakValueDictionary[int, Any] = WeakValueDictionary()
# PyTorch makes a number that changes between calls an input of the graph, unless it is 0 or 1.
_keys = count(2)


def enrol(operator: object) -> int:
    """A key by which a graph names the operator. Unlike an id, no other operator will ever have it."""
    key = next(_keys)
    _operators[key] = operator
    return key


def enrolled(key: int) -> Any:
    if (operator := _operators.get(key)) is None:
        raise InputError("the graph's operator has been dropped; keep it until the backward pass has run")
    return operator


def is_imported(module: str) -> bool:
    return sys.modules.get(module) is not None


# As `torch.compiler.assume_constant_result` would. A trace of `sys.modules` touches every module, and fails
# if a lazy one, or another thread, imports meanwhile.
vars(is_imported)["_dynamo_marked_constant"] = True


def is_tracing() -> bool:
    """Whether `torch.compile` is reading the caller's code, and not running it."""
    if not is_imported("torch"):
        return False
    import torch

    return bool(torch.compiler.is_dynamo_compiling())
