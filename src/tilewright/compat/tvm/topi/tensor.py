"""`topi.tensor`: tensors made from nothing, or from a list of others."""

import functools
import operator
from typing import Any

from tilewright import te
from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.topi.arguments import items, shape_of
from tilewright.core.errors import InputError
from tilewright.te.tensor.broadcasting import elementwise
from tilewright.te.tensor.expr import expr_of

__getattr__ = missing_names("tvm.topi.tensor")


def full(shape: Any, dtype: Any, fill_value: Any) -> Any:
    return te.compute(shape, lambda *at: expr_of(fill_value).astype(dtype), "T_full", "elemwise")


def full_like(x: Any, fill_value: Any) -> Any:
    return full(shape_of(x, "full_like"), x.dtype, fill_value)


def elemwise_sum(xs: Any) -> Any:
    if not items(xs):
        raise InputError("elemwise_sum needs at least one tensor")
    return elementwise(
        lambda *terms: functools.reduce(operator.add, terms), *items(xs), name="T_elemwise_sum"
    )
