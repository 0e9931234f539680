"""What a stage costs to compute, and how it reads its tensors."""

from collections.abc import Iterable, Sequence

from tilewright.ir import expr as ir
from tilewright.ir.dtypes import INDEX, ITEM_BYTES
from tilewright.ir.linear import Linear, linear
from tilewright.ir.simplify import Simplifier
from tilewright.te.auto.problem import Problem
from tilewright.te.tensor.expr import IterVar
from tilewright.te.tensor.operations import ComputeOp
from tilewright.te.tensor.reducer_laws import is_indifferent

# In additions. A GPU takes an absolute value on the way into the next instruction.
_COSTS = {"/": 8, "sqrt": 8, "fabs": 0, "floor": 1, "ceil": 1, "trunc": 1, "rint": 1, "copysign": 1}
_FUNCTION_COST = 20


def arithmetic_of(values: Iterable[ir.Expr]) -> int:
    """Roughly the instructions that the values take, besides their loads and indices."""
    found = list(ir.nodes(values, lambda node: () if isinstance(node, ir.Load) else node.children))
    # A product goes into the instruction of the sum that takes it.
    fused = {
        next((each for each in node.children if isinstance(each, ir.Binary) and each.op == "*"), None)
        for node in found
        if isinstance(node, ir.Binary) and node.op in ("+", "-")
    }

    def cost(node: ir.Expr) -> int:
        if node in fused or node.dtype == INDEX or isinstance(node, ir.Load) or not node.children:
            return 0
        if isinstance(node, ir.Call):
            return _COSTS.get(node.name, _FUNCTION_COST)
        return _COSTS.get(node.op, 1) if isinstance(node, ir.Binary) else 1

    return sum(map(cost, found))


def cost_of(op: ComputeOp) -> int:
    """Of one element, or of one term of a reduction."""
    values = op.fold.reducer.combine(op.fold.reducer.left, op.values) if op.fold else op.values
    return max(arithmetic_of(values), 1)


def loads_of(op: ComputeOp) -> list[ir.Load]:
    return [load for load in ir.loads(op.expressions) if load.buffer is not ir.STATUS]


def forms_of(load: ir.Load) -> list[Linear]:
    return [linear(Simplifier()(index)) for index in load.indices]


def is_affine(load: ir.Load) -> bool:
    return all(isinstance(term, ir.Var) or term.fixed for form in forms_of(load) for term in form.terms)


def plain_axes(load: ir.Load, axes: Sequence[IterVar]) -> list[IterVar | None]:
    """For each index, the axis that it is, or else None."""
    by_node = {axis.node: axis for axis in axes}
    return [by_node.get(index) for index in map(Simplifier(), load.indices)]  # type: ignore[call-overload]


def long_axes(op: ComputeOp) -> list[IterVar]:
    """The spatial axes that may have more than one value."""
    return [axis for axis, size in zip(op.axis, op.buffers[0].shape, strict=True) if size is not ir.ONE]


def bytes_read(problem: Problem, load: ir.Load) -> int:
    return problem.count(load.buffer) * ITEM_BYTES[load.dtype]


def reuse_of(problem: Problem, op: ComputeOp) -> float:
    """How often a reduction uses each element of its largest tensor."""
    sizes = [problem.count(load.buffer) for load in loads_of(op)]
    return problem.iterations(op) / max([*sizes, 1])


def contiguous_variables(problem: Problem, ops: Sequence[ComputeOp]) -> frozenset[ir.Var]:
    """Those along which the largest tensor that the ops read is contiguous."""
    largest = max(
        (each for op in ops for each in loads_of(op)), key=lambda e: bytes_read(problem, e), default=None
    )
    pairs = zip(largest.indices, largest.buffer.shape, strict=True) if largest else ()
    return next((index.variables for index, size in reversed([*pairs]) if size is not ir.ONE), frozenset())


def keeps_layout(op: ComputeOp) -> bool:
    """Whether every read is of one number, or of the same position in a tensor of the same shape."""
    own, shape = tuple(axis.node for axis in op.axis), op.buffers[0].shape
    return all(
        (load.indices == own and load.buffer.shape == shape) or load.variables.isdisjoint(own)
        for load in loads_of(op)
    )


def is_regular(op: ComputeOp) -> bool:
    """Whether its ranges are the same for all of its elements."""
    return all(each.fixed for _, start, extent in op.ranges for each in (start, extent))


def can_rearrange(op: ComputeOp) -> bool:
    """Whether its terms may be reduced in any order and grouping."""
    if not (fold := op.fold) or not fold.terms:
        return not (fold and fold.is_ordered)
    return is_indifferent(fold.reducer, fold.terms, fold.init)
