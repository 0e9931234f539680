"""`topi.math`: functions of each element."""

import operator
from collections.abc import Callable
from typing import Any

from tilewright import te
from tilewright.compat.lacking import missing_names
from tilewright.te.tensor.broadcasting import elementwise
from tilewright.te.tensor.expr import Expr

__getattr__ = missing_names("tvm.topi.math")

_AS_IN_TE = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor isfinite isinf isnan log log2 log10 "
    "round rsqrt sigmoid sin sinh sqrt tan tanh trunc"
)


def _unary(name: str, function: Callable[[Expr], Any]) -> Callable[[Any], Any]:
    return lambda x: elementwise(function, x, name=f"T_{name}")


def _sign(value: Expr) -> Expr:
    return ((value > 0).astype("int32") - (value < 0).astype("int32")).astype(value.dtype)


globals().update({name: _unary(name, getattr(te, name)) for name in _AS_IN_TE.split()})
# TVM's are approximations of these.
fast_exp, fast_erf, fast_tanh = (_unary(f"fast_{name}", getattr(te, name)) for name in ("exp", "erf", "tanh"))
identity = _unary("identity", lambda value: value)
negative = _unary("negative", operator.neg)
sign = _unary("sign", _sign)


def clip(x: Any, a_min: Any, a_max: Any) -> Any:
    def clipped(value: Expr, low: Expr, high: Expr) -> Any:
        return te.max(te.min(value, _bound(high, value.dtype)), _bound(low, value.dtype))

    return elementwise(clipped, x, a_min, a_max, name="T_clip")


def _bound(limit: Expr, dtype: str) -> Expr:
    """A constant that does not fit an integer type is an error, where a cast would wrap it."""
    return te.const(limit, dtype) if "int" in dtype and hasattr(limit, "value") else limit.astype(dtype)


def cast(x: Any, dtype: Any, span: Any = None) -> Any:
    return elementwise(lambda value: value.astype(dtype), x, name="T_cast")
