"""Bounds on index expressions, from interval arithmetic and the linear inequalities known to hold."""

from collections.abc import Iterable, Iterator
from typing import Self

from tilewright.ir.dtypes import INDEX, LIMITS
from tilewright.ir.expr import FALSE, Binary, Cast, Const, Expr, Select, Var, conjuncts
from tilewright.ir.linear import Linear, linear

Interval = tuple[int, int]

HUGE = 1 << 48
"""A bound past this says only that some size is unknown."""
_STEPS = 3


def inequalities(condition: Expr) -> Iterator[Linear]:
    """Linear forms that are non-negative wherever a simplified condition holds."""
    for part in conjuncts(condition):
        match part:
            # What memory holds can change between the test and a later use.
            case Binary("<" | "<=" | "==" as op, a, b) if a.dtype == INDEX and not part.buffers:
                slack = linear(b).plus(linear(a), -1)
                yield slack.shifted(-1) if op == "<" else slack
                if op == "==":
                    yield slack.times(-1)


class Facts:
    def __init__(self, known: Iterable[Linear] = ()) -> None:
        self._known = list(known)
        self._by_term: dict[Expr, list[Linear]] = {}
        for fact in self._known:
            for term in fact.terms:
                self._by_term.setdefault(term, []).append(fact)
        self._intervals: dict[Expr, Interval] = {}
        self._narrower: dict[Expr, Self] = {}

    def assuming(self, condition: Expr) -> Self:
        if condition not in self._narrower:
            more = [] if condition is FALSE else list(inequalities(condition))
            self._narrower[condition] = type(self)(self._known + more) if more else self
        return self._narrower[condition]

    def bounds(self, form: Linear) -> Interval:
        return self.lowest(form), -self.lowest(form.times(-1))

    def lowest(self, form: Linear, steps: int = _STEPS) -> int:
        """A lower bound. Each step eliminates a term with a known inequality, as Fourier-Motzkin does."""
        best = form.offset
        for term, coefficient in form.terms.items():
            best += min(coefficient * end for end in self.interval(term))
        tried = set()
        for term, coefficient in form.terms.items() if steps else ():
            for fact in self._facts_about(term):
                own = fact.terms.get(term, 0)
                if own * coefficient > 0 and (elimination := (id(fact), coefficient / own)) not in tried:
                    tried.add(elimination)
                    rest = form.times(abs(own)).plus(fact, -abs(coefficient))
                    best = max(best, -(-self.lowest(rest, steps - 1) // abs(own)))
        return best

    def _facts_about(self, term: Expr) -> list[Linear]:
        found = [fact for fact in self._by_term.get(term, ()) if len(fact.terms) > 1]
        return found + self.defining(term) if self.uses_definition(term) else found

    def uses_definition(self, term: Expr) -> bool:
        """Whether to reason from `defining(term)`. That is slow, so only if its interval is unbounded."""
        return max(map(abs, self.interval(term))) >= HUGE

    def defining(self, term: Expr) -> list[Linear]:
        """The inequalities that follow from the term's operation, such as `a - a // n * n >= 0`."""
        found = []
        match term:
            case Var(limit=Expr() as limit):
                found.append(linear(limit).plus(Linear({term: 1}, 1), -1))
            case Binary("//", a, Const(int(divisor))) if divisor > 0:
                remainder = linear(a).plus(Linear({term: divisor}), -1)
                found += [remainder, remainder.times(-1).shifted(divisor - 1)]
            case Binary("min" | "max" as op, a, b):
                sign = 1 if op == "max" else -1
                found += [Linear({term: sign}).plus(linear(side), -sign) for side in (a, b)]
        return found

    def interval(self, expr: Expr) -> Interval:
        """Quick bounds, by interval arithmetic and the facts about this expression alone."""
        if expr not in self._intervals:
            low, high = self.structural_interval(expr)
            for fact in self._by_term.get(expr, ()):
                if len(fact.terms) == 1 and (coefficient := fact.terms[expr]) > 0:
                    low = max(low, -(fact.offset // coefficient))
                elif len(fact.terms) == 1:
                    high = min(high, fact.offset // -coefficient)
            self._intervals[expr] = low, max(low, high)
        return self._intervals[expr]

    def structural_interval(self, expr: Expr) -> Interval:
        match expr:
            case Const():
                return int(expr.value), int(expr.value)
            case Var(limit=Expr() as limit):
                return 0, self.interval(limit)[1] - 1
            case Var(loop=True):
                return 0, LIMITS[INDEX][1]
            case Binary(op, a, b) if expr.dtype == INDEX:
                return combined(op, self.interval(a), self.interval(b))
            case Select(_, a, b) if expr.dtype == INDEX:
                ends = self.interval(a) + self.interval(b)
                return min(ends), max(ends)
            case Cast(value) if value.dtype in LIMITS:
                low, high = self.interval(value)
                if LIMITS[expr.dtype][0] <= low and high <= LIMITS[expr.dtype][1]:
                    return low, high
        return LIMITS[expr.dtype]


def combined(op: str, a: Interval, b: Interval) -> Interval:
    largest = max(map(abs, a))
    match op:
        case "+":
            return a[0] + b[0], a[1] + b[1]
        case "-":
            return a[0] - b[1], a[1] - b[0]
        case "*":
            ends = [x * y for x in a for y in b]
            return min(ends), max(ends)
        case "min":
            return min(a[0], b[0]), min(a[1], b[1])
        case "max":
            return max(a[0], b[0]), max(a[1], b[1])
        case "//" if b[0] > 0:
            ends = [x // y for x in a for y in b]
            return min(ends), max(ends)
        case "%" if b[0] >= 0:
            return 0, min(max(b[1] - 1, 0), a[1] if a[0] >= 0 else b[1])
        case "%":
            return b[0], max(b[1], 0)
        case "//" | "div" | "rem":
            return 0 if min(a[0], b[0]) >= 0 else -largest, largest
        case "<<" if b[0] >= 0:
            return min(a[0], 0) << min(b[1], 64), max(a[1], 0) << min(b[1], 64)
        case ">>" if b[0] >= 0:
            return min(a[0], 0), max(a[1], 0)
        case "&" | "|" | "^" if min(a[0], b[0]) >= 0:
            return 0, (1 << max(a[1], b[1]).bit_length()) - 1
    return LIMITS[INDEX]
