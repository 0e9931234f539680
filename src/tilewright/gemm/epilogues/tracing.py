"""From a user's function to an epilogue."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from tilewright.core.errors import Error, InputError
from tilewright.gemm.epilogues.epilogue import Epilogue, Extra, check_extras
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import BOOL, FLOATS


def traced(function: Any, extras: Any, gated: Any) -> Epilogue | None:
    """The function takes the sum, or a gated pair of them, and then the extras: by name, or else in order."""
    if function is None:
        if extras or gated:
            raise InputError("extras and gated need an epilogue, which says what to do with them")
        return None
    if not callable(function):
        raise InputError(f"epilogue must be a function of the sum and the extras, not {function!r:.60}")
    if not isinstance(extras, Mapping | None):
        raise InputError(f'extras must be a dict from names to axes, as {{"bias": "n"}}, not {extras!r:.60}')
    # Importing tensor expressions takes longer than making a cached operator.
    from tilewright.te.tensor.expr import Expr, expr_of

    outline = Epilogue((), tuple(Extra(*each) for each in (extras or {}).items()), bool(gated))
    check_extras(outline.extras)
    sums, named = list(map(Expr, outline.sums)), dict[str, Any]()
    for position, extra in enumerate(outline.extras):
        pair = tuple(map(Expr, outline.variables_of(position)))
        named[extra.name] = pair if len(pair) > 1 else pair[0]
    try:
        parameters = inspect.signature(function).parameters
        by_name = all(name in parameters for name in named)
        places = list(parameters)[len(sums) :]
        if not by_name and any(
            place in named and place != name for place, name in zip(places, named, strict=False)
        ):
            raise InputError(f"the epilogue takes {', '.join(places)}, and the extras are {', '.join(named)}")
        result = function(*sums, **named) if by_name else function(*sums, *named.values())
    except Error:
        raise
    except (TypeError, AttributeError, ValueError) as error:
        given = ", ".join(["two sums" if gated else "the sum", *named])
        raise InputError(
            f"the epilogue failed on tensor expressions of {given}: {error}; "
            "write it with tilewright.te's functions"
        ) from error
    root = ir.rewriter(_normalized, lambda node: True)(expr_of(result).as_type("float32"))
    return Epilogue.of(root, outline.extras, outline.gated).checked()


def _normalized(node: ir.Expr) -> ir.Expr:
    match node:
        case ir.Call("exp", (value,)) if node.dtype == "float32":
            # Devices have 2^x. The product's rounding is no more than x already has.
            return ir.Call("exp2", (ir.Binary("*", value, ir.const(math.log2(math.e), "float32")),))
        case ir.Cast(value, dtype) if dtype in FLOATS and value.dtype not in (*FLOATS, BOOL):
            return _in_floats(value, dtype)
    return node


def _in_floats(whole: ir.Expr, dtype: str) -> ir.Expr:
    """Whole numbers that only stand for floats, as in `if_then_else(x > 0, 1, 0)`."""
    match whole:
        case ir.Const(value):
            return ir.const(value, dtype)
        case ir.Select(condition, a, b):
            return ir.Select(condition, _in_floats(a, dtype), _in_floats(b, dtype))
        case ir.Cast(value) if value.dtype not in FLOATS:
            return _in_floats(value, dtype)
    return ir.Cast(whole, dtype)
