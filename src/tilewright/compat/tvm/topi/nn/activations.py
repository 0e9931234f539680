"""Rectifiers and softmax."""

from collections.abc import Callable
from typing import Any

from tilewright import te
from tilewright.compat.tvm.topi.arguments import axis_of, check_equal, shape_of
from tilewright.compat.tvm.topi.indexing import inserted, without
from tilewright.core.errors import InputError
from tilewright.te.tensor.broadcasting import elementwise


def relu(x: Any) -> Any:
    return elementwise(lambda value: te.max(value, te.const(0, value.dtype)), x, name="T_relu")


def _leaky(value: Any, slope: Any) -> Any:
    return te.if_then_else(value > 0, value, value * slope.astype(value.dtype))


def leaky_relu(x: Any, alpha: Any) -> Any:
    return elementwise(_leaky, x, alpha, name="T_leaky_relu")


def prelu(x: Any, slope: Any, axis: Any = 1) -> Any:
    shape = shape_of(x, "prelu")
    axis = axis_of(axis, x.ndim, "prelu")
    check_equal(
        shape_of(slope, "the slope of prelu", 1)[0], shape[axis], "the numbers of slopes and channels"
    )
    return te.compute(shape, lambda *at: _leaky(x(*at), slope(at[axis])), "T_prelu", "broadcast")


def _along(x: Any, axis: int, reducer: Any, term: Callable[..., Any], name: str, tag: str) -> Any:
    """Reduces `term` of the indices of `x` along an axis."""
    k = te.reduce_axis((0, x.shape[axis]), "k")
    shape = without(x.shape, [axis])
    return te.compute(shape, lambda *at: reducer(term(*inserted(at, [axis], [k])), axis=k), name, tag)


def _shifted(x: Any, axis: Any, who: str) -> tuple[int, Callable[..., Any]]:
    """The axis, and each element less the greatest along it, whose exponential cannot overflow."""
    axis = axis_of(axis, len(shape_of(x, who)), who)
    if "float" not in x.dtype:
        raise InputError(f"{who} takes floats, and {x.name} is {x.dtype}; convert it with astype")
    greatest = _along(x, axis, te.max, x, "T_softmax_maxelem", f"{who}_output")
    return axis, lambda *at: x(*at) - greatest(*without(at, [axis]))


def softmax(x: Any, axis: Any = -1) -> Any:
    (axis, shifted), tag = _shifted(x, axis, "softmax"), "softmax_output"
    exp = te.compute(x.shape, lambda *at: te.exp(shifted(*at)), "T_softmax_exp", tag)
    total = _along(x, axis, te.sum, exp, "T_softmax_expsum", tag)
    return te.compute(
        x.shape, lambda *at: exp(*at) / total(*without(at, [axis])), "T_softmax_norm", tag, {"axis": axis}
    )


def log_softmax(x: Any, axis: Any = -1) -> Any:
    (axis, shifted), tag = _shifted(x, axis, "log_softmax"), "log_softmax_output"
    total = _along(x, axis, te.sum, lambda *at: te.exp(shifted(*at)), "T_softmax_expsum", tag)

    def body(*at: Any) -> Any:
        return shifted(*at) - te.log(total(*without(at, [axis])))

    return te.compute(x.shape, body, "T_log_softmax", tag, {"axis": axis})
