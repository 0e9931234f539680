"""A whole program: its arguments, its body, and what must be true of a call's sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.core.errors import ScheduleError
from tilewright.ir.expr import Buffer, Expr, Var
from tilewright.ir.linear import linear
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import Stmt


@dataclass(frozen=True)
class Size:
    """A precondition on a call's sizes: `value` must not be negative."""

    value: Expr
    message: str


@dataclass(frozen=True)
class Read:
    """A read that is out of bounds where `outside` holds, which depends on a call's sizes."""

    reader: str
    source: str
    axes: tuple[Var, ...]
    outside: Expr
    index: Expr
    extent: Expr

    def error(self, index: object, extent: object, axes: Sequence[Var]) -> ScheduleError:
        where = f" along {', '.join(axis.name for axis in axes)}" if axes else ""
        return ScheduleError(
            f"{self.reader} reads out of bounds: "
            f"index {index}{where}, and {self.source} has {extent} elements; "
            f"give {self.reader} a smaller shape, or guard the read with te.if_then_else"
        )


@dataclass(frozen=True)
class Function:
    name: str
    parameters: tuple[Buffer | Var, ...]
    body: Stmt
    sizes: tuple[Size, ...] = ()
    reads: tuple[Read, ...] = ()


def simplifier_for(sizes: tuple[Size, ...]) -> Simplifier:
    return Simplifier(linear(size.value) for size in sizes)
