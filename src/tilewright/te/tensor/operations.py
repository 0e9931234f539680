"""Tensors, and the operations that define them."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.ir import expr as ir
from tilewright.ir.simplify import Simplifier
from tilewright.te.tensor.broadcasting import Broadcastable
from tilewright.te.tensor.expr import Expr, IterVar, Operand, Range, Var, dtype_name, expr_of, index_of
from tilewright.te.tensor.reduction import Fold, Reduce


@dataclass(frozen=True, eq=False)
class Storage(ir.Buffer):
    """A tensor's memory. A schedule that redefines the tensor keeps this, so its readers need no change."""

    @property
    def tensor(self) -> "Tensor":
        """The tensor as it was first defined."""
        found: Tensor = vars(self)["tensor"]
        return found


class Operation:
    def __init__(self, name: str, buffers: Sequence[Storage], tag: str = "", attrs: Any = None) -> None:
        self.name, self.tag, self.attrs = name, tag, dict(attrs or {})
        self.buffers = tuple(buffers)
        self.outputs = tuple(Tensor(self, index) for index in range(len(buffers)))
        for buffer, tensor in zip(buffers, self.outputs, strict=True):
            vars(buffer).setdefault("tensor", tensor)

    @property
    def num_outputs(self) -> int:
        return len(self.outputs)

    def output(self, index: int) -> "Tensor":
        return self.outputs[index]

    @property
    def input_tensors(self) -> list["Tensor"]:
        return []

    def same_as(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"{type(self).__name__.removesuffix('Op').lower()}({self.name})"


class PlaceholderOp(Operation):
    """The `op` of an input tensor. `placeholder` makes it."""


class ComputeOp(Operation):
    """The `op` of a computed tensor, which has the axes that a schedule works on. `compute` makes it.

    Example:
        i, j = C.op.axis
        (k,) = C.op.reduce_axis
    """

    def __init__(
        self,
        name: str,
        buffers: Sequence[Storage],
        axis: Sequence[IterVar],
        values: Sequence[ir.Expr],
        fold: Fold | None = None,
        tag: str = "",
        attrs: Any = None,
    ) -> None:
        super().__init__(name, buffers, tag, attrs)
        self.spatial, self.values, self.fold = tuple(axis), tuple(values), fold

    @property
    def axis(self) -> list[IterVar]:
        """An axis for each dimension of the result."""
        return list(self.spatial)

    @property
    def reduce_axis(self) -> list[IterVar]:
        """The axes that it reduces over, if any."""
        return list(self.fold.axes) if self.fold else []

    @property
    def body(self) -> list[Expr | Reduce]:
        """The expression of each output."""
        return [
            Reduce(self.fold, self.values, i) if self.fold else Expr(v) for i, v in enumerate(self.values)
        ]

    @property
    def ranges(self) -> list[tuple[IterVar, ir.Expr, ir.Expr]]:
        """Each axis with its start and extent, the spatial ones first."""
        spatial = [
            (axis, ir.ZERO, size) for axis, size in zip(self.spatial, self.buffers[0].shape, strict=True)
        ]
        fold = self.fold
        return [*spatial, *(zip(fold.axes, fold.starts, fold.extents, strict=True) if fold else ())]

    @property
    def expressions(self) -> tuple[ir.Expr, ...]:
        return self.values + (self.fold.expressions if self.fold else ())

    @property
    def input_tensors(self) -> list["Tensor"]:
        """The tensors that it reads."""
        buffers = dict.fromkeys(load.buffer for load in ir.loads(self.expressions))
        return [buffer.tensor for buffer in buffers if isinstance(buffer, Storage)]

    def redefined(self, values: Iterable[ir.Expr], fold: Fold | None) -> "ComputeOp":
        return ComputeOp(self.name, self.buffers, self.spatial, tuple(values), fold, self.tag, self.attrs)

    def rewritten(self, change: ir.Rewriter) -> "ComputeOp":
        return self.redefined(map(change, self.values), self.fold and self.fold.rewritten(change))


class Shape(tuple[Expr, ...]):
    """Programs for TVM treat a shape, or a slice of one, as a list as often as a tuple."""

    def __getitem__(self, where: Any) -> Any:
        found = super().__getitem__(where)
        return Shape(found) if isinstance(where, slice) else found

    def __add__(self, other: Any) -> Any:
        return Shape((*self, *other))

    def __radd__(self, other: Any) -> Any:
        return Shape((*other, *self))


class Tensor(Broadcastable):
    """A symbolic array, with a `shape`, a `dtype`, a `name`, and the `op` that defines it. It holds no data.

    `placeholder`, `compute` and `scan` make tensors. Indexing one gives an expression for that element.

    Example:
        B = te.compute(A.shape, lambda i: 2 * A[i])
    """

    def __init__(self, op: Operation, value_index: int) -> None:
        self.op, self.value_index = op, value_index
        self.buffer = op.buffers[value_index]
        self.name, self.dtype, self.ndim = self.buffer.name, self.buffer.dtype, len(self.buffer.shape)

    @property
    def shape(self) -> Shape:
        return Shape(Var(size) if isinstance(size, ir.Var) else Expr(size) for size in self.buffer.shape)

    def __call__(self, *indices: Any) -> Expr:
        if len(indices) != self.ndim:
            raise InputError(f"{self.name} has {self.ndim} dimensions, and was given {len(indices)} indices")
        return Expr(ir.Load(self.buffer, tuple(index_of(at, f"an index of {self.name}") for at in indices)))

    def __getitem__(self, indices: Any) -> Any:
        return _Slice(self, ())[indices]

    def __iter__(self) -> Any:
        raise InputError(f"{self.name} is one tensor, and cannot be unpacked or looped over")

    def as_expr(self) -> Expr:
        if self.ndim:
            raise InputError(
                f"{self.name} is a whole tensor, where one element is needed; "
                "index it inside a te.compute, or use topi's function for whole tensors"
            )
        return self()

    @property
    def is_whole(self) -> bool:
        """With no dimensions it stands for its element, unless it has a tag, as the results of topi do."""
        return bool(self.ndim or self.op.tag)

    def new_stage(self, shape: Sequence[Expr], body: Callable[..., Any], name: str, tag: str) -> Any:
        return compute(shape, body, name, tag)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Tensor):
            return self.buffer is other.buffer
        return self.as_expr() == other if self.ndim == 0 or isinstance(other, Operand) else NotImplemented

    def __ne__(self, other: object) -> Any:
        same = self == other
        return ~same if isinstance(same, Expr) else not same

    def __hash__(self) -> int:
        return hash(self.buffer)

    def same_as(self, other: object) -> bool:
        return isinstance(other, Tensor) and self == other

    def __repr__(self) -> str:
        return f"Tensor(shape={list(self.shape)}, op.name={self.op.name})"


@dataclass(frozen=True, eq=False)
class _Slice(Operand):
    """The `A[i]` of `A[i][j]`."""

    tensor: Tensor
    indices: tuple[Any, ...]

    def __getitem__(self, more: Any) -> Any:
        indices = self.indices + (tuple(more) if isinstance(more, tuple | list) else (more,))
        return _Slice(self.tensor, indices) if len(indices) < self.tensor.ndim else self.tensor(*indices)

    def as_expr(self) -> Expr:
        return self.tensor(*self.indices)

    def __eq__(self, other: object) -> Any:
        return self.as_expr() == other


def _shape(shape: Any, name: str) -> tuple[ir.Expr, ...]:
    given = shape if isinstance(shape, list | tuple | np.ndarray) else [shape]
    extents = tuple(Simplifier()(index_of(extent, f"each extent of {name}")) for extent in given)
    if any(not extent.fixed or (ir.constant(extent) or 0) < 0 for extent in extents):
        raise InputError(
            f"the shape of {name} must be made of int32 or int64 vars and numbers from 0 up, not {shape}"
        )
    return extents


def placeholder(shape: Any, dtype: Any = None, name: str = "placeholder") -> Tensor:
    """Declares an input tensor.

    Args:
        shape: Its sizes, as numbers or as expressions of vars.
        dtype: The type of its elements; by default float32.
        name: What printed loops and messages call it.

    Returns:
        The tensor.

    Example:
        A = te.placeholder((te.var("n"), 768), "float16", name="A")
    """
    buffer = Storage(str(name), dtype_name("float32" if dtype is None else dtype), _shape(shape, name))
    return PlaceholderOp(buffer.name, [buffer]).output(0)


def spatial_axes(names: Iterable[str], shape: Iterable[ir.Expr]) -> list[IterVar]:
    return [
        IterVar(n, "spatial", Range(Expr(ir.ZERO), Expr(extent)))
        for n, extent in zip(names, shape, strict=True)
    ]


def new_compute(
    name: str, axis: Sequence[IterVar], values: Sequence[ir.Expr], fold: Fold | None, **notes: Any
) -> ComputeOp:
    """An operation with new memory, in the shape of its axes."""
    shape = tuple(each.dom.extent.node for each in axis if each.dom)
    names = [name] if len(values) == 1 else [f"{name}.v{index}" for index in range(len(values))]
    buffers = [Storage(own, value.dtype, shape) for own, value in zip(names, values, strict=True)]
    return ComputeOp(name, buffers, axis, values, fold, **notes)


def compute(
    shape: Any,
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
    varargs_names: Sequence[str] | None = None,
) -> Any:
    """Defines a tensor by a formula for its elements. Nothing is computed until a built function is called.

    Args:
        shape: Its sizes, as numbers or as expressions of vars.
        fcompute: Takes an index for each dimension, and returns that element, or a tuple of elements.
            It is called once, on symbolic indices, and its parameters' names become those of the axes.
        name: What printed loops and messages call it.
        tag, attrs: A label and a dict of your own, kept as `op.tag` and `op.attrs`.
        varargs_names: The axes' names, for a function that takes `*indices`.

    Returns:
        The tensor; or a tuple of tensors, if `fcompute` returns several elements.

    Example:
        B = te.compute((n,), lambda i: 2 * A[i], name="B")
    """
    extents = _shape(shape, name)
    axis = spatial_axes(_axis_names(fcompute, len(extents), varargs_names, name), extents)
    body = fcompute(*[each.var for each in axis])
    results = list(body) if isinstance(body, list | tuple) else [body]
    if not results:
        raise InputError(f"the function of {name} returned no values")
    if folded := next((result for result in results if isinstance(result, Reduce)), None):
        positions = [(r.fold, r.value_index) if isinstance(r, Reduce) else None for r in results]
        if positions != [(folded.fold, index) for index in range(len(folded.values))]:
            raise InputError(
                f"{name} must return all the results of one reduction, in order, and nothing else"
            )
        op = new_compute(str(name), axis, folded.values, folded.fold, tag=tag, attrs=attrs)
    else:
        op = new_compute(str(name), axis, [expr_of(r).stored for r in results], None, tag=tag, attrs=attrs)
    _check_axes(op)
    return op.outputs if len(results) > 1 else op.output(0)


def _axis_names(fcompute: Any, count: int, varargs_names: Sequence[str] | None, name: str) -> list[str]:
    try:
        signature = inspect.signature(fcompute)
        signature.bind(*range(count))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} has {count} dimensions, so it needs a function of {count} indices"
        ) from error
    named = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [*named, *(varargs_names or ()), *(f"i{index}" for index in range(count))][:count]


def _check_axes(op: ComputeOp) -> None:
    spatial = {axis.node for axis in op.axis}
    known = spatial | {axis.node for axis in op.reduce_axis}
    uses = [(e, known) for e in op.expressions] + [(e, spatial) for e in (op.fold.init if op.fold else ())]
    for expr, allowed in uses:
        if stray := [var.name for var in expr.variables - allowed if var.loop]:
            raise InputError(
                f"{op.name} uses the axis {min(stray)}, which is not its own; "
                "a reduce axis must be listed in the axis= of a reduction such as te.sum"
            )
