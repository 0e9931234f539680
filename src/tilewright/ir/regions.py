"""Bound inference: the box of a buffer that some loops read."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from tilewright.ir.expr import ZERO, Binary, Buffer, Expr, Load, Select, Var, binary, constant, loads
from tilewright.ir.facts import HUGE
from tilewright.ir.linear import Linear, linear, multiplied
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import If, Stmt, own_expressions, parts

_WIDEST_LOOKUP = 256


@dataclass(frozen=True)
class Span:
    """The start may move with the loops outside. The extent is fixed, so that memory can be set aside."""

    start: Expr
    extent: Expr


@dataclass(frozen=True)
class _Reach:
    """From `start` to `start + width`, both included."""

    start: Linear
    width: Linear


def whole(shape: Sequence[Expr]) -> list[Span]:
    return [Span(ZERO, extent) for extent in shape]


def region(
    body: Stmt,
    buffers: Sequence[Buffer],
    varying: Collection[Var],
    simplify: Simplifier,
    exact_rows: bool = False,
) -> list[Span] | None:
    """A box that holds every read of the buffers, which have one shape, over all values of `varying`.

    It may stick out of the buffer. One as long as a dimension is that dimension, except the first if
    `exact_rows`. None means that nothing is read.
    """
    reads = list(_reads(body, frozenset(buffers), simplify))
    if not reads:
        return None
    spans = whole(buffers[0].shape)
    for dimension, size in enumerate(buffers[0].shape):
        found = [_reach(linear(simplify(read.indices[dimension])), varying, facts) for read, facts in reads]
        if reach := _union(found, simplify):
            extent = simplify(binary("max", reach.width.shifted(1).expr, 0))
            if (exact_rows and dimension == 0) or not simplify.proves("<=", size, extent):
                spans[dimension] = Span(simplify(reach.start.expr), extent)
    return spans


def greatest(expr: Expr, varying: Collection[Var], simplify: Simplifier) -> Expr | None:
    """A bound over all values of `varying`, if one follows from their limits."""
    reach = None if expr.buffers else _reach(linear(expr), varying, simplify)
    return simplify(reach.start.plus(reach.width).expr) if reach else None


def _reads(stmt: Stmt, buffers: frozenset[Buffer], facts: Simplifier) -> Iterator[tuple[Load, Simplifier]]:
    relevant = [expr for expr in own_expressions(stmt) if expr.buffers & buffers]
    yield from ((load, facts) for load in loads(relevant) if load.buffer in buffers)
    for part in parts(stmt):
        if isinstance(stmt, If) and part is stmt.body:
            yield from _reads(part, buffers, facts.assuming(stmt.condition))
        else:
            yield from _reads(part, buffers, facts)


def _union(reaches: Sequence[_Reach | None], simplify: Simplifier) -> _Reach | None:
    known = [reach for reach in reaches if reach]
    if len(known) < len(reaches):
        return None
    origin = known[0].start
    low: Expr = ZERO
    last = known[0].width.expr
    for reach in known[1:]:
        offset = reach.start.plus(origin, -1)
        if not offset.expr.fixed:
            return None
        low = simplify(binary("min", low, offset.expr))
        last = simplify(binary("max", last, offset.plus(reach.width).expr))
    return _Reach(origin.plus(linear(low)), linear(last).plus(linear(low), -1))


def _reach(form: Linear, varying: Collection[Var], facts: Simplifier) -> _Reach | None:
    # What depends on memory counts as varying: it may not be readable yet where the box is computed.
    moving = [term for term in form.terms if term.buffers or not term.variables.isdisjoint(varying)]
    start, width = form.plus(form.only(moving), -1), Linear({})
    # Bounded together, so that the guard of a split that does not divide keeps the box tight.
    inner = form.only(t for t in moving if not t.buffers and all(var in varying for var in t.variables))
    low, high = facts.bounds(inner)
    if high - low < HUGE:
        start, width = start.shifted(low), width.shifted(high - low)
        moving = [term for term in moving if term not in inner.terms]
    for term in moving:
        if not (reach := _term_reach(term, varying, facts)):
            low, high = facts.interval(term)
            # What data's type allows says nothing of use, and would be a vast buffer.
            if high - low >= (_WIDEST_LOOKUP if term.buffers else HUGE):
                return None
            reach = _Reach(Linear({}, low), Linear({}, high - low))
        times = form.terms[term]
        start = start.plus(reach.start if times > 0 else reach.start.plus(reach.width), times)
        width = width.plus(reach.width, abs(times))
    return _Reach(start, width)


def _term_reach(term: Expr, varying: Collection[Var], facts: Simplifier) -> _Reach | None:
    def of(operand: Expr) -> _Reach | None:
        return _reach(linear(operand), varying, facts)

    match term:
        case Var(limit=Expr() as limit):
            return _Reach(Linear({}), linear(limit).shifted(-1))
        case Binary("*", a, b) if b.fixed and facts.proves("<=", 0, b) and (reach := of(a)):
            return _Reach(multiplied(reach.start, linear(b)), multiplied(reach.width, linear(b)))
        case Binary("//" | "%" as op, a, b) if b.fixed and facts.proves("<=", 0, b):
            return _divided(op, of(a), b, facts)
        case Binary("min" | "max" as op, a, b) if (x := of(a)) and (y := of(b)):
            start, width = binary(op, x.start.expr, y.start.expr), binary("max", x.width.expr, y.width.expr)
            return _Reach(linear(start), linear(facts(width)))
        case Select(_, a, b):
            return _union([of(a), of(b)], facts)
    return None


def _divided(op: str, reach: _Reach | None, divisor: Expr, facts: Simplifier) -> _Reach | None:
    if reach:
        # How far past a multiple of the divisor the start can lie.
        slack = linear(divisor).shifted(-1)
        if number := constant(divisor):
            unit = math.gcd(reach.start.step, number)
            slack = Linear({}, number - unit + reach.start.offset % unit)
        crossings = facts(binary("//", slack.plus(reach.width).expr, divisor))
        if not number and not reach.width.terms:
            crossings = reach.width.expr
        start = linear(binary(op, reach.start.expr, divisor))
        if op == "//":
            return _Reach(start, linear(crossings))
        if crossings is ZERO:
            return _Reach(start, reach.width)
    return _Reach(Linear({}), linear(divisor).shifted(-1)) if op == "%" else None
