"""Index expressions as sums of terms with whole coefficients."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce

from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Binary, Const, Expr, Var, binary, const

MAX_PRODUCTS = 16


@dataclass(frozen=True)
class Linear:
    """`offset` plus multiples of terms. A term is a variable, a quotient, or any other non-linear part."""

    terms: Mapping[Expr, int]
    offset: int = 0

    def plus(self, other: "Linear", times: int = 1) -> "Linear":
        terms = dict(self.terms)
        for term, coefficient in other.terms.items():
            if total := terms.get(term, 0) + coefficient * times:
                terms[term] = total
            else:
                terms.pop(term, None)
        return Linear(terms, self.offset + other.offset * times)

    def times(self, factor: int) -> "Linear":
        return Linear({term: c * factor for term, c in self.terms.items() if factor}, self.offset * factor)

    def shifted(self, amount: int) -> "Linear":
        return Linear(self.terms, self.offset + amount)

    def only(self, terms: Iterable[Expr]) -> "Linear":
        return Linear({term: self.terms[term] for term in terms})

    def divided(self, divisor: int) -> tuple["Linear", "Linear"]:
        """(q, r) with self = q * divisor + r, where r keeps the terms that are no multiples."""
        whole = {term: c // divisor for term, c in self.terms.items() if c % divisor == 0}
        rest = {term: c for term, c in self.terms.items() if c % divisor}
        return Linear(whole, self.offset // divisor), Linear(rest, self.offset % divisor)

    @property
    def step(self) -> int:
        """Any two values differ by a multiple of this."""
        return math.gcd(*self.terms.values())

    def stride(self, var: Var) -> int | None:
        """How much it grows with each step of `var`, if that is constant."""
        elsewhere = any(var in term.variables and term is not var for term in self.terms)
        return None if elsewhere else self.terms.get(var, 0)

    @property
    def expr(self) -> Expr:
        """The canonical form: the largest strides first, the constant last."""
        order = sorted(self.terms.items(), key=lambda item: _sort_key(*item))
        total: Expr | None = None
        offset = self.offset
        for term, coefficient in order:
            if total is None and coefficient < 0 < offset:
                total, offset = const(offset), 0
            if total is None:
                total = _scaled(term, coefficient)
            else:
                total = Binary("+" if coefficient > 0 else "-", total, _scaled(term, abs(coefficient)))
        if total is None:
            return const(offset)
        return binary("+" if offset > 0 else "-", total, abs(offset)) if offset else total


def _scaled(term: Expr, coefficient: int) -> Expr:
    return term if coefficient == 1 else binary("*", term, coefficient)


def _rank(term: Expr) -> tuple[bool, list[int], int]:
    return term.fixed, sorted(var.serial for var in term.variables), term.size


def _sort_key(term: Expr, coefficient: int) -> tuple[object, ...]:
    return coefficient < 0, -len(factors(term)), -abs(coefficient), _rank(term)


def factors(term: Expr) -> list[Expr]:
    return [*factors(term.a), term.b] if isinstance(term, Binary) and term.op == "*" else [term]


def multiplied(a: Linear, b: Linear) -> Linear:
    if not b.terms:
        return a.times(b.offset)
    if len(a.terms) * len(b.terms) > MAX_PRODUCTS:
        return Linear({Binary("*", a.expr, b.expr): 1})
    total = b.times(a.offset).plus(a.only(a.terms), b.offset)
    for left, times in a.terms.items():
        for right, coefficient in b.terms.items():
            term = reduce(lambda x, y: Binary("*", x, y), sorted(factors(left) + factors(right), key=_rank))
            total = total.plus(Linear({term: coefficient}), times)
    return total


def linear(expr: Expr) -> Linear:
    """The terms of an expression that has been simplified."""
    assert expr.dtype == INDEX
    if isinstance(expr, Const):
        return Linear({}, int(expr.value))
    if not isinstance(expr, Binary):
        return Linear({expr: 1})
    if expr.op == "*" and isinstance(expr.b, Const):
        return linear(expr.a).times(int(expr.b.value))
    if expr.op not in ("+", "-"):
        return Linear({expr: 1})
    # Kept on the node, since a long sum is taken apart many times.
    if not (form := vars(expr).get("form")):
        form = vars(expr)["form"] = linear(expr.a).plus(linear(expr.b), 1 if expr.op == "+" else -1)
    return form
