"""The reference interpreter: slow, plain, and strict about bounds and about memory that was never set."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.ir.arithmetic import evaluate
from tilewright.ir.dtypes import Number
from tilewright.ir.expr import Buffer, Expr, Load, Var
from tilewright.ir.stmt import Allocate, For, If, Let, Stmt, Store, parts


def interpret(body: Stmt, arrays: Mapping[Buffer, NDArray[Any]], scalars: Mapping[Var, Number]) -> None:
    """Runs the statement on the arrays, in place, with every loop in order."""
    memory = dict(arrays)
    values = dict(scalars)
    unset: dict[Buffer, NDArray[np.bool_]] = {}

    def value_of(expr: Expr) -> Any:
        return evaluate(expr, values, read)

    def check(buffer: Buffer, at: tuple[int, ...]) -> None:
        shape = memory[buffer].shape
        if not all(0 <= index < extent for index, extent in zip(at, shape, strict=True)):
            raise IndexError(f"{buffer.name}{list(at)} is outside its shape {shape}")

    def read(load: Load, at: tuple[int, ...]) -> Any:
        check(load.buffer, at)
        if load.buffer in unset and unset[load.buffer][at]:
            raise LookupError(f"{load.buffer.name}{list(at)} is read before it is set")
        return memory[load.buffer].item(at)

    def run(stmt: Stmt) -> None:
        match stmt:
            case Store(targets, sources):
                positions = [tuple(map(value_of, target.indices)) for target in targets]
                for target, at, value in zip(targets, positions, list(map(value_of, sources)), strict=True):
                    check(target.buffer, at)
                    memory[target.buffer][at] = value
                    if target.buffer in unset:
                        unset[target.buffer][at] = False
            case For(var, extent, _, inner):
                for values[var] in range(value_of(extent)):
                    run(inner)
            case If(condition, then, otherwise):
                run(then if value_of(condition) else otherwise)
            case Allocate(buffer):
                shape = tuple(map(value_of, buffer.shape))
                memory[buffer], unset[buffer] = np.zeros(shape, buffer.dtype), np.ones(shape, bool)
            case Let(var, value):
                values[var] = value_of(value)
            case _:
                for part in parts(stmt):
                    run(part)

    run(body)
