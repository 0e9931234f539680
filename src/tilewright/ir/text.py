"""The IR as text that reads like Python."""

import keyword
import re
from collections.abc import Iterable, Iterator

import numpy as np

from tilewright.ir.dtypes import FLOATS, INDEX
from tilewright.ir.expr import (
    FALSE,
    Binary,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    Fault,
    Load,
    Select,
    Var,
    nodes,
    strides,
)
from tilewright.ir.function import Function, simplifier_for
from tilewright.ir.scopes import Names
from tilewright.ir.stmt import (
    BLOCKS,
    NOTHING,
    THREADS,
    VIRTUAL,
    Allocate,
    AllReduce,
    Barrier,
    Elect,
    For,
    If,
    Let,
    Pragma,
    Prefetch,
    Stmt,
    Store,
    expressions,
    parts,
)
from tilewright.ir.subexpressions import share_values

_LEVELS = ["or", "and", "not", "< <= == !=", "|", "^", "&", "<< >>", "+ -", "* / // %"]
_BINDING = {op: level for level, ops in enumerate(_LEVELS, 1) for op in ops.split()}
_CALLED = {"div": "truncdiv", "rem": "truncmod"}
_LONGEST = 2000


def _spelled(name: str) -> str:
    word = re.sub(r"\W", "_", name)
    return word if word.isidentifier() and not keyword.iskeyword(word) else f"_{word}"


def number_text(value: Const) -> str:
    """The fewest digits that give the number back in its own type."""
    if value.dtype not in FLOATS:
        return str(value.value)
    # The caller may have asked NumPy for its legacy printing, which drops digits.
    with np.printoptions(legacy=False):
        return str(np.dtype(value.dtype.replace("bfloat16", "float32")).type(value.value))


class _Writer:
    def __init__(self, function: Function | None = None) -> None:
        self.names = Names(_spelled)
        self.simplify = simplifier_for(function.sizes if function else ())

    def listed(self, items: Iterable[Expr]) -> str:
        return ", ".join([self.expr(item) for item in items])

    def expr(self, expr: Expr, within: int = 0) -> str:
        match expr:
            case Var(name, loop=True) if name in THREADS:
                return name
            case Var():
                return self.names[expr]
            case Const():
                return number_text(expr)
            case Load(buffer, indices):
                return f"{self.names[buffer]}[{self.listed(indices) or '()'}]"
            case Cast(value, dtype):
                return self.expr(value, within) if dtype == INDEX else f"{dtype}({self.expr(value)})"
            case Call(name, args):
                return f"{name}({self.listed(args)})"
            case Fault():
                return "out_of_bounds()"
            case Select():
                return f"if_then_else({self.listed(expr.children)})"
            case Binary("==", a, b) if b is FALSE:
                level, text = _BINDING["not"], f"not {self.expr(a, _BINDING['not'])}"
            case Binary(op, a, b) if op in _BINDING:
                level = _BINDING[op]
                chains = level == _BINDING["<"]
                text = f"{self.expr(a, level + chains)} {op} {self.expr(b, level + 1)}"
            case Binary(op, a, b):
                return f"{_CALLED.get(op, op)}({self.listed((a, b))})"
        return f"({text})" if level < within else text

    def typed(self, thing: Buffer | Var) -> str:
        if isinstance(thing, Var):
            return "int" if thing.dtype == INDEX else thing.dtype
        return f"{thing.dtype}[{self.listed(thing.shape) or '()'}]"

    def block(self, head: str, body: Stmt) -> Iterator[str]:
        yield f"{head}:"
        with self.names.block():
            yield from (f"    {line}" for line in list(self.lines(body)) or ["pass"])

    def lines(self, stmt: Stmt) -> Iterator[str]:
        match stmt:
            case Store(targets, values):
                yield f"{self.listed(targets)} = {self.listed(values)}"
            case For(var, extent, kind, body):
                start = f'bind("{kind}", ' if kind in (*BLOCKS, *THREADS, VIRTUAL) else f"{kind}("
                start = "range(" if kind in ("serial", "scan") else start
                with self.names.block():
                    yield from self.block(f"for {self.names[var]} in {start}{self.expr(extent)})", body)
            case If(condition, body, otherwise):
                yield from self.block(f"if {self.expr(condition)}", body)
                if otherwise is not NOTHING:
                    yield from self.block("else", otherwise)
            case Elect(predicate, body):
                yield from self.block(f"if {self.expr(predicate)}", body)
            case Pragma(key, value, body):
                yield from self.block(f'with pragma("{key}", {value})', body)
            case Allocate(buffer):
                steps = self.listed(map(self.simplify, strides(buffer)))
                padding = f", strides=[{steps}]" if buffer.alignments else ""
                yield f'{self.names[buffer]} = allocate({self.typed(buffer)}, "{buffer.scope}"{padding})'
            case Let(var, value):
                yield f"{self.names[var]} = {self.expr(value)}"
            case AllReduce(reducer, slots, axes):
                along = ", ".join(f'"{axis}"' for axis in axes)
                yield (
                    f"{self.listed(slots)} = all_reduce({_spelled(reducer.name)}, {self.listed(slots)}, "
                    f"{along})"
                )
            case Prefetch(element):
                yield f"prefetch({self.expr(element)})"
            case Barrier():
                yield "barrier()"
            case _:
                for part in parts(stmt):
                    yield from self.lines(part)


def expr_text(expr: Expr) -> str:
    return _Writer().expr(expr) if expr.size < _LONGEST else f"<an expression of {expr.size:,} operations>"


def function_text(function: Function) -> str:
    writer = _Writer(function)
    head = ", ".join(f"{writer.names[thing]}: {writer.typed(thing)}" for thing in function.parameters)
    for node in nodes(expressions(function.body)):
        if isinstance(node, Var) and not node.loop:
            writer.names[node]
    return "\n".join(writer.block(f"def {_spelled(function.name)}({head})", share_values(function.body)))
