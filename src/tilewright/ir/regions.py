"""Bound inference: the box of a buffer that some loops read."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from tilewright.core.errors import ScheduleError
from tilewright.ir.expr import ZERO, Binary, Buffer, Expr, Load, Select, Var, binary, constant, loads
from tilewright.ir.facts import HUGE
from tilewright.ir.linear import Linear, linear, multiplied
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import If, Stmt, own_expressions, parts

_WIDEST_LOOKUP = 256


@dataclass(frozen=True)
class Span:
    """One dimension of a box. The start may depend on outer loops; the extent is fixed, for allocation."""

    start: Expr
    extent: Expr


@dataclass(frozen=True)
class _Range:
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
    is_padded: bool = False,
) -> list[Span] | None:
    """A box that holds every read of the buffers, which have one shape, over all values of `varying`.

    It may extend past the buffer. A span at least as long as its dimension becomes the whole dimension,
    except for the first with `exact_rows`, and for all if the buffers are padded. None means that nothing
    is read.
    """
    reads = list(_reads(body, frozenset(buffers), simplify))
    if not reads:
        return None
    spans = whole(buffers[0].shape)
    for dimension, size in enumerate(buffers[0].shape):
        found = [
            _range_of(linear(simplify(read.indices[dimension])), varying, facts) for read, facts in reads
        ]
        if bounds := _union(found, simplify):
            extent = simplify(binary("max", bounds.width.shifted(1).expr, 0))
            if is_padded or (exact_rows and dimension == 0) or not simplify.proves("<=", size, extent):
                spans[dimension] = Span(simplify(bounds.start.expr), extent)
        elif is_padded:
            raise ScheduleError(
                f"cannot pad {buffers[0].name}: the reads of its dimension {dimension} do not lie in one tile"
            )
    return spans


def greatest(expr: Expr, varying: Collection[Var], simplify: Simplifier) -> Expr | None:
    """An upper bound over all values of `varying`, if one follows from their limits."""
    bounds = None if expr.buffers else _range_of(linear(expr), varying, simplify)
    return simplify(bounds.start.plus(bounds.width).expr) if bounds else None


def _reads(stmt: Stmt, buffers: frozenset[Buffer], facts: Simplifier) -> Iterator[tuple[Load, Simplifier]]:
    relevant = [expr for expr in own_expressions(stmt) if expr.buffers & buffers]
    yield from ((load, facts) for load in loads(relevant) if load.buffer in buffers)
    for part in parts(stmt):
        if isinstance(stmt, If) and part is stmt.body:
            yield from _reads(part, buffers, facts.assuming(stmt.condition))
        else:
            yield from _reads(part, buffers, facts)


def _union(ranges: Sequence[_Range | None], simplify: Simplifier) -> _Range | None:
    known = [bounds for bounds in ranges if bounds]
    if len(known) < len(ranges):
        return None
    origin = known[0].start
    low: Expr = ZERO
    last = known[0].width.expr
    for bounds in known[1:]:
        offset = bounds.start.plus(origin, -1)
        if not offset.expr.fixed:
            return None
        low = simplify(binary("min", low, offset.expr))
        last = simplify(binary("max", last, offset.plus(bounds.width).expr))
    return _Range(origin.plus(linear(low)), linear(last).plus(linear(low), -1))


def _range_of(form: Linear, varying: Collection[Var], facts: Simplifier) -> _Range | None:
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
        if not (bounds := _term_range(term, varying, facts)):
            low, high = facts.interval(term)
            # An index loaded from memory is bounded only by its type, which could mean a vast buffer.
            if high - low >= (_WIDEST_LOOKUP if term.buffers else HUGE):
                return None
            bounds = _Range(Linear({}, low), Linear({}, high - low))
        times = form.terms[term]
        start = start.plus(bounds.start if times > 0 else bounds.start.plus(bounds.width), times)
        width = width.plus(bounds.width, abs(times))
    return _Range(start, width)


def _term_range(term: Expr, varying: Collection[Var], facts: Simplifier) -> _Range | None:
    def of(operand: Expr) -> _Range | None:
        return _range_of(linear(operand), varying, facts)

    match term:
        case Var(limit=Expr() as limit):
            return _Range(Linear({}), linear(limit).shifted(-1))
        case Binary("*", a, b) if b.fixed and facts.proves("<=", 0, b) and (bounds := of(a)):
            return _Range(multiplied(bounds.start, linear(b)), multiplied(bounds.width, linear(b)))
        case Binary("//" | "%" as op, a, b) if b.fixed and facts.proves("<=", 0, b):
            return _divided(op, of(a), b, facts)
        case Binary("min" | "max" as op, a, b) if (x := of(a)) and (y := of(b)):
            start, width = binary(op, x.start.expr, y.start.expr), binary("max", x.width.expr, y.width.expr)
            return _Range(linear(start), linear(facts(width)))
        case Select(_, a, b):
            return _union([of(a), of(b)], facts)
    return None


def _divided(op: str, bounds: _Range | None, divisor: Expr, facts: Simplifier) -> _Range | None:
    if bounds:
        # How far past a multiple of the divisor the start can lie.
        slack = linear(divisor).shifted(-1)
        if number := constant(divisor):
            unit = math.gcd(bounds.start.step, number)
            slack = Linear({}, number - unit + bounds.start.offset % unit)
        crossings = facts(binary("//", slack.plus(bounds.width).expr, divisor))
        if not number and not bounds.width.terms:
            crossings = bounds.width.expr
        start = linear(binary(op, bounds.start.expr, divisor))
        if op == "//":
            return _Range(start, linear(crossings))
        if crossings is ZERO:
            return _Range(start, bounds.width)
    return _Range(Linear({}), linear(divisor).shifted(-1)) if op == "%" else None
