"""Evaluates expressions of floats and conditions on whole arrays, of NumPy or of PyTorch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.core.dtypes import DTYPES
from tilewright.ir.arithmetic import FUNCTIONS, OPERATIONS
from tilewright.ir.expr import Binary, Call, Cast, Const, Expr, Select, Var, nodes

_BY_NAME = {"/": "divide", "min": "minimum", "max": "maximum"}
_TORCH_NAMES = {"fabs": "abs", "rint": "round"}


def evaluate_on_arrays(roots: Sequence[Expr], values: Mapping[Var, Any], library: Any = np) -> list[Any]:
    """The arrays broadcast together. Both sides of a selection are computed."""
    done: dict[Expr, Any] = {**values}  # type: ignore[dict-item]
    place = {} if library is np else {"device": next(iter(values.values())).device}
    with np.errstate(all="ignore"):
        for node in nodes(roots):
            parts = [done[child] for child in node.children]
            dtype = DTYPES[node.dtype].numpy if library is np else getattr(library, node.dtype)
            match node:
                case Const(value):
                    done[node] = library.full((), value, dtype=dtype, **place)
                case Binary(op):
                    done[node] = (getattr(library, _BY_NAME[op]) if op in _BY_NAME else OPERATIONS[op])(
                        *parts
                    )
                case Call(name):
                    done[node] = _called(name, parts, library)
                case Select():
                    done[node] = library.where(*parts)
                case Cast():
                    done[node] = parts[0]
            done[node] = np.asarray(done[node], dtype) if library is np else done[node].to(dtype)
    return [done[root] for root in roots]


def _called(name: str, args: Sequence[Any], library: Any) -> Any:
    if name == "round":
        size = abs(args[0])
        return library.copysign(library.floor(size) + (size % 1 >= 0.5), args[0])
    if library is not np:
        return getattr(library, _TORCH_NAMES.get(name, name))(*args)
    return (np.vectorize(math.erf, otypes="d") if name == "erf" else FUNCTIONS[name])(*args)
