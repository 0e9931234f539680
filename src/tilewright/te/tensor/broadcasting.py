"""Arithmetic on whole tensors. `A + B` is a new stage, whose operands broadcast as NumPy's do."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.core.errors import InputError
from tilewright.ir import expr as ir
from tilewright.ir.simplify import Simplifier
from tilewright.te.tensor.expr import Expr, Operand, expr_of, operation

# The operators that apply to whole tensors, and what TVM calls their stages. As there, `<` does not.
_STAGE_NAMES = {
    "+": "T_add",
    "-": "T_subtract",
    "*": "T_multiply",
    "/": "T_divide",
    "//": "T_floor_divide",
    "%": "T_floor_mod",
    "&": "T_bitwise_and",
    "|": "T_bitwise_or",
    "^": "T_bitwise_xor",
    "<<": "T_left_shift",
    ">>": "T_right_shift",
}


class Broadcastable(Operand):
    """The operators of a tensor. Unless it `is_whole`, it stands for its one element."""

    name: str
    ndim: int

    @property
    @abstractmethod
    def shape(self) -> Sequence[Expr]: ...

    @abstractmethod
    def __call__(self, *indices: Any) -> Expr: ...

    @abstractmethod
    def new_stage(self, shape: Sequence[Expr], body: Callable[..., Any], name: str, tag: str) -> Any:
        """`te.compute`, which is defined in terms of this class."""

    def combine(self, op: str, left: Any, right: Any) -> Any:
        if self.is_whole and op in _STAGE_NAMES and not any(map(_uses_axes, (left, right))):
            return elementwise(partial(operation, op), left, right, name=_STAGE_NAMES[op])
        return super().combine(op, left, right)

    def __neg__(self) -> Any:
        return self._mapped(Operand.__neg__, "T_negative")

    def __invert__(self) -> Any:
        return self._mapped(Operand.__invert__, "T_bitwise_not")

    def astype(self, dtype: Any) -> Any:
        return self._mapped(lambda value: value.astype(dtype), "T_cast")

    def _mapped(self, function: Callable[[Expr], Expr], name: str) -> Any:
        return elementwise(function, self, name=name) if self.is_whole else function(self.as_expr())


def _uses_axes(operand: Any) -> bool:
    """Whether it belongs to the body of a stage, as `A[i]` does."""
    return not isinstance(operand, Broadcastable) and any(v.loop for v in expr_of(operand).node.variables)


def known(extent: Any) -> int | None:
    """An expression's value, if that is a whole number and depends on no var."""
    node = Simplifier()(expr_of(extent).node)
    return int(node.value) if isinstance(node, ir.Const) and float(node.value).is_integer() else None


def common_shape(shapes: Sequence[Sequence[Any]], what: str) -> list[Expr]:
    """The shape that all broadcast to. Only a constant 1 stretches: a var must equal what it meets."""
    rank = max(map(len, shapes))
    common = [expr_of(1)] * rank
    for shape in shapes:
        for axis, extent in enumerate(map(expr_of, shape), rank - len(shape)):
            old, new = known(common[axis]), known(extent)
            if new == 1 or known(common[axis] - extent) == 0:
                continue
            if old == 1 or (old is None and new is not None):
                common[axis] = extent
            elif old is None:
                # The bounds checks then refuse a call in which the two differ.
                common[axis] = operation("max", common[axis], extent)
            elif new is not None:
                listing = " and ".join(str(list(each)) for each in shapes)
                raise InputError(f"{what} cannot broadcast the shapes {listing}: {old} is not {new} or 1")
    return common


def broadcast_indices(shape: Sequence[Expr], indices: Sequence[Any]) -> list[Any]:
    """Where a tensor of this shape is read for the element of the result at `indices`."""
    own = indices[len(indices) - len(shape) :]
    return [0 if known(extent) == 1 else index for extent, index in zip(shape, own, strict=True)]


def elementwise(function: Callable[..., Any], *operands: Any, name: str) -> Any:
    """The tensor of `function` of the operands' elements. If none is a tensor, it is an expression."""
    tensors = [each for each in operands if isinstance(each, Broadcastable)]

    def body(*indices: Any) -> Any:
        return function(
            *[
                each(*broadcast_indices(each.shape, indices))
                if isinstance(each, Broadcastable)
                else expr_of(each)
                for each in operands
            ]
        )

    if not tensors:
        return body()
    shape = common_shape([tensor.shape for tensor in tensors], name.removeprefix("T_"))
    return tensors[0].new_stage(shape, body, name, "broadcast" if len(tensors) > 1 else "elemwise")
