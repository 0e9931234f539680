"""Recurrences along the first dimension."""

from collections.abc import Sequence
from typing import Any

from tilewright.core.errors import InputError
from tilewright.ir.expr import binary
from tilewright.ir.simplify import Simplifier
from tilewright.te.tensor.expr import Expr, IterVar, Range
from tilewright.te.tensor.operations import ComputeOp, Operation, PlaceholderOp, Storage, Tensor


class ScanOp(Operation):
    """The `op` of a recurrence, whose `scan_axis` runs over its steps. `scan` makes it."""

    def __init__(
        self,
        name: str,
        init: Sequence[Tensor],
        update: Sequence[Tensor],
        state: Sequence[Tensor],
        inputs: Sequence[Tensor],
        tag: str,
        attrs: Any,
    ) -> None:
        names = [name] if len(state) == 1 else [f"{name}.v{index}" for index in range(len(state))]
        buffers = [Storage(own, t.dtype, t.buffer.shape) for own, t in zip(names, state, strict=True)]
        super().__init__(name, buffers, tag, attrs)
        self.init, self.update, self.state_placeholder = list(init), list(update), list(state)
        self.inputs = list(inputs)
        self.start = init[0].buffer.shape[0]
        self.steps = Simplifier()(binary("-", state[0].buffer.shape[0], self.start))
        self.scan_axis = IterVar(f"{name}.idx", "scan", Range(Expr(self.start), Expr(self.steps)))

    @property
    def parts(self) -> tuple[Storage, ...]:
        """The memory of its inits, its updates and its states."""
        return tuple(tensor.buffer for tensor in self.init + self.update + self.state_placeholder)

    @property
    def input_tensors(self) -> list[Tensor]:
        return self.init + self.update


def scan(
    init: Any,
    update: Any,
    state_placeholder: Any,
    inputs: Any = None,
    name: str = "scan",
    tag: str = "",
    attrs: Any = None,
) -> Any:
    """Defines a recurrence along the first dimension, such as a running sum.

    Args:
        init: A computed tensor with the first rows.
        update: A computed tensor that gives each later row, and reads earlier ones from the state.
        state_placeholder: A placeholder with the result's shape, which stands for the result in `update`.
            For several states, these three arguments are lists.
        inputs: The tensors that it reads. They need not be listed.
        name, tag, attrs: As for `compute`.

    Returns:
        The tensor of all the rows; or a tuple of tensors, for several states.

    Example:
        state = te.placeholder((n,), name="state")
        first = te.compute((1,), lambda t: A[0])
        later = te.compute((n,), lambda t: state[t - 1] + A[t])
        running_sum = te.scan(first, later, state)
    """
    inits, updates, states, given = (
        [part] if isinstance(part, Tensor) else list(part or ())
        for part in (init, update, state_placeholder, inputs)
    )
    if not 0 < len(inits) == len(updates) == len(states):
        raise InputError(f"{name} needs one init and one update for each state")
    for tensors, kind, what in (
        (inits + updates, ComputeOp, "compute"),
        (states, PlaceholderOp, "placeholder"),
    ):
        proper = all(isinstance(t, Tensor) and isinstance(t.op, kind) and t.ndim for t in tensors)
        if not proper or len(set(tensors)) < len(tensors):
            role = "state" if tensors is states else "init and update"
            raise InputError(
                f"each {role} of {name} must be a te.{what} of its own, with a dimension for time"
            )
    for first, step, state in zip(inits, updates, states, strict=True):
        shape = (states[0].shape[0], *state.shape[1:])
        if not state.shape == step.shape == shape or first.shape != (inits[0].shape[0], *shape[1:]):
            raise InputError(
                f"in {name}, the state {state.shape} and the update {step.shape} must have one shape, "
                f"the init {first.shape} may differ only in its first extent, "
                "and all states must have as many steps"
            )
        if not first.dtype == step.dtype == state.dtype:
            raise InputError(
                f"in {name}, the init is {first.dtype}, the update {step.dtype} and the state {state.dtype}; "
                "give them one dtype"
            )
    op = ScanOp(str(name), inits, updates, states, given, tag, attrs)
    return op.outputs if len(states) > 1 else op.output(0)
