"""What `compile` was given: a function's arguments, and example values for its sizes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import Any

from tilewright.codegen.archive import table
from tilewright.core.program import Array
from tilewright.ir import expr as ir
from tilewright.ir.arithmetic import evaluate
from tilewright.ir.dtypes import ITEM_BYTES, Number
from tilewright.runtime.cache import digest
from tilewright.te.tensor.expr import IterVar, allow_depth
from tilewright.te.tensor.operations import ComputeOp, Operation, PlaceholderOp, Tensor
from tilewright.te.tensor.recurrence import ScanOp

# Stands for the length of a range that depends on data or on other axes.
_USUAL_RANGE = 16
_STRUCTURE = {
    PlaceholderOp: "buffers",
    ComputeOp: "buffers spatial values fold",
    ScanOp: "buffers parts",
    IterVar: "node",
}


@dataclass(frozen=True, eq=False)
class Problem:
    args: tuple[Any, ...]
    """Tensors and vars."""
    values: Mapping[ir.Var, Number]
    """Of every size and scalar."""
    examples: Mapping[ir.Buffer, Array] = field(default_factory=dict)
    """The user's own inputs."""

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [arg for arg in self.args if isinstance(arg, Tensor)]

    @cached_property
    def outputs(self) -> list[Tensor]:
        return outputs_among(self.args)

    @cached_property
    def ops(self) -> list[Operation]:
        return ops_of(self.args)

    def size(self, extent: ir.Expr) -> int:
        return max(int(evaluate(extent, self.values)), 0) if extent.fixed else _USUAL_RANGE

    def shape(self, buffer: ir.Buffer) -> tuple[int, ...]:
        return tuple(map(self.size, buffer.shape))

    def count(self, buffer: ir.Buffer) -> int:
        return math.prod(self.shape(buffer))

    def iterations(self, op: ComputeOp) -> int:
        return math.prod(self.size(extent) for _, _, extent in op.ranges)

    @cached_property
    def nbytes(self) -> int:
        """What must pass through memory at least: each argument once."""
        return sum(self.count(each.buffer) * ITEM_BYTES[each.dtype] for each in self.tensors)

    @cached_property
    def identity(self) -> str:
        """The same for the same arithmetic at the same sizes, whatever its tensors and axes are called."""
        args = tuple(arg.buffer if isinstance(arg, Tensor) else arg.node for arg in self.args)
        sizes = [
            self.size(extent) for op in self.ops if isinstance(op, ComputeOp) for *_, extent in op.ranges
        ]
        return digest(table((*self.ops, *args), _structure), sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        """Producers go first, or pickling would recurse through the whole chain of stages."""
        depth = max(e.depth for op in self.ops if isinstance(op, ComputeOp) for e in op.expressions)
        return _unpickled, (depth, self.ops, self.args, self.values, self.examples)


def _unpickled(depth: int, ops: object, *parts: Any) -> Problem:
    allow_depth(depth)
    return Problem(*parts)


def outputs_among(args: Iterable[Any]) -> list[Tensor]:
    return [arg for arg in args if isinstance(arg, Tensor) and not isinstance(arg.op, PlaceholderOp)]


def ops_of(args: Sequence[Any]) -> list[Operation]:
    """Producers first."""
    roots = [arg.op for arg in args if isinstance(arg, Tensor)]
    return list(ir.post_order(roots, lambda op: [tensor.op for tensor in op.input_tensors]))


def _structure(thing: Any) -> tuple[str, list[str]]:
    if not is_dataclass(thing):
        return type(thing).__name__, _STRUCTURE[type(thing)].split()
    ignored = ("serial",) if isinstance(thing, ir.Call) else ("name", "serial", "terms")
    return type(thing).__name__, [each.name for each in fields(thing) if each.name not in ignored]
