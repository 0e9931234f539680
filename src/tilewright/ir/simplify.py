"""The simplifier. It rearranges only index arithmetic: floats and wrapping integers are just folded."""

import math
from collections.abc import Iterable

from tilewright.ir.arithmetic import apply, evaluate
from tilewright.ir.dtypes import BOOL, FLOATS, INDEX, LIMITS
from tilewright.ir.expr import (
    COMPARISONS,
    FALSE,
    TRUE,
    Binary,
    Cast,
    Const,
    Expr,
    Select,
    binary,
    conjunction,
    conjuncts,
    const,
    negation,
    with_children,
)
from tilewright.ir.facts import Facts
from tilewright.ir.linear import Linear, linear, multiplied

_OPPOSITE = {"<": "<=", "<=": "<", "==": "!=", "!=": "=="}
# Larger branches ignore their condition: each condition has its own memo, so shared values would be
# simplified again under every one.
_LARGEST_BRANCH = 200


class Simplifier(Facts):
    """Call it on an expression. `assuming` gives the one for the inside of an `if`."""

    def __init__(self, known: Iterable[Linear] = ()) -> None:
        super().__init__(known)
        self._done: dict[Expr, Expr] = {}
        self._forms: dict[Expr, Linear] = {}

    def __call__(self, expr: Expr) -> Expr:
        if not expr.children:
            return expr
        if expr not in self._done:
            result = self._done[expr] = self._simplified(expr)
            self._done.setdefault(result, result)
        return self._done[expr]

    def proves(self, op: str, a: Expr | int, b: Expr | int) -> bool:
        return self(binary(op, a, b)) is TRUE

    def _under(self, condition: Expr, expr: Expr) -> Expr:
        return (self.assuming(condition) if expr.size < _LARGEST_BRANCH else self)(expr)

    def _simplified(self, expr: Expr) -> Expr:
        match expr:
            case Select(condition, then, otherwise):
                if isinstance(condition := self(condition), Const):
                    return self(then if condition.value else otherwise)
                then = self._under(condition, then)
                otherwise = self._under(self(negation(condition)), otherwise)
                return then if then is otherwise else Select(condition, then, otherwise)
            case Binary("and", a, b):
                if (a := self(a)) is FALSE or (b := self._under(a, b)) is FALSE:
                    return FALSE
                return conjunction(conjuncts(a) + conjuncts(b))
            case Binary("or", a, b):
                a, b = self(a), self(b)
                if TRUE in (a, b):
                    return TRUE
                if a is FALSE or a is b:
                    return b
                return a if b is FALSE else Binary("or", a, b)
            case Binary("+" | "-" | "*") if expr.dtype == INDEX:
                return self._form(expr).expr
            case Binary(op, a, b):
                return self._binary(op, self(a), self(b))
            case Cast(value, dtype):
                return self._cast(self(value), dtype)
        return with_children(expr, [self(child) for child in expr.children])

    def _form(self, expr: Expr) -> Linear:
        """The linear form of sums and products, without building an expression for each partial result."""
        if not isinstance(expr, Binary) or expr.op not in ("+", "-", "*"):
            return linear(self(expr))
        if expr not in self._forms:
            x, y = self._form(expr.a), self._form(expr.b)
            added = expr.op != "*" and self._rejoined(x.plus(y, 1 if expr.op == "+" else -1))
            self._forms[expr] = added or multiplied(x, y)
        return self._forms[expr]

    def _cast(self, value: Expr, dtype: str) -> Expr:
        if value.dtype == dtype:
            return value
        if isinstance(value, Const):
            return Const(evaluate(Cast(value, dtype), {}), dtype)
        if isinstance(value, Cast) and value.value.dtype == INDEX and value.dtype not in FLOATS:
            (low, high), (least, most) = self.interval(value.value), LIMITS[value.dtype]
            if least <= low and high <= most:
                return self._cast(value.value, dtype)
        return Cast(value, dtype)

    def _binary(self, op: str, a: Expr, b: Expr) -> Expr:
        if isinstance(a, Const) and isinstance(b, Const):
            return const(apply(op, a.value, b.value, a.dtype), BOOL if op in COMPARISONS else a.dtype)
        if op == "==" and b is FALSE:
            return self._negated(a)
        if a.dtype != INDEX:
            return Binary(op, a, b)
        x, y = linear(a), linear(b)
        match op:
            case "<" | "<=" | "==" | "!=":
                return self._compared(op, x.plus(y, -1))
            case "min" | "max":
                low, high = self.bounds(x.plus(y, -1))
                if low >= 0 or high <= 0:
                    return a if (low >= 0) == (op == "max") else b
            case "//" | "%" if not y.terms and y.offset > 0:
                quotient, remainder = self._divided(x, y.offset)
                return remainder.expr if op == "%" else quotient.expr
            case "//" | "%" if self.lowest(x) >= 0 and self.lowest(y.plus(x, -1)) > 0:
                return a if op == "%" else const(0)
            case "div" | "rem" if self.lowest(x) >= 0 and self.lowest(y) >= 0:
                return self._binary("//" if op == "div" else "%", a, b)
            case "<<" | ">>" if not y.terms and 0 <= y.offset < 63:
                return self(binary("*" if op == "<<" else "//", a, 1 << y.offset))
            case "&" if not y.terms and y.offset >= 0 and y.offset & (y.offset + 1) == 0:
                return self._binary("%", a, const(y.offset + 1))
        return Binary(op, a, b)

    def _negated(self, condition: Expr) -> Expr:
        match condition:
            case Binary("==", inner, flag) if flag is FALSE:
                return inner
            case Binary(op, a, b) if op in COMPARISONS and a.dtype == INDEX:
                return self._binary(_OPPOSITE[op], b, a)
            case Binary("or", a, b):
                return self(Binary("and", negation(a), negation(b)))
        return negation(condition)

    def _compared(self, op: str, difference: Linear) -> Expr:
        """Compares `difference` with zero."""
        if op == "<=":
            op, difference = "<", difference.shifted(-1)
        low, high = self.bounds(difference)
        step = difference.step
        if op == "<" and (high < 0 or low >= 0):
            return const(high < 0, BOOL)
        if op != "<" and (low == high or low > 0 or high < 0 or difference.offset % step):
            return const((low == high == 0) == (op == "=="), BOOL)
        if len(difference.terms) == 1:
            difference = difference.divided(step)[0]
        if op != "<" and max(difference.terms.values()) < 0:
            difference = difference.times(-1)
        left = difference.only(term for term, coefficient in difference.terms.items() if coefficient > 0)
        right = left.plus(difference, -1)
        if not left.terms:
            return binary("<=", 1 - right.offset, right.only(right.terms).expr)
        if right.terms and right.offset < 0:
            left, right = left.shifted(-right.offset), right.only(right.terms)
        return Binary(op, left.expr, right.expr)

    def _divided(self, form: Linear, divisor: int) -> tuple[Linear, Linear]:
        """The floored quotient and the remainder."""
        whole, rest = form.divided(divisor)
        low, high = self.bounds(rest)
        if low // divisor == high // divisor:
            return whole.shifted(low // divisor), rest.shifted(-(low // divisor) * divisor)
        for unit in sorted({math.gcd(divisor, c) for c in rest.terms.values()} - {1}, reverse=True):
            # (4 a + b) // 8 is a // 2 where b is below 4.
            coarse, fine = rest.divided(unit)
            least, most = self.bounds(fine)
            if least >= 0 and most < unit:
                quotient, remainder = self._divided(coarse, divisor // unit)
                return whole.plus(quotient), fine.plus(remainder, unit)
        if low < 0 <= self.lowest(rest.shifted(whole.offset * divisor)):
            # Keep the dividend non-negative, so that C's truncating division can be used.
            whole, rest = whole.only(whole.terms), rest.shifted(whole.offset * divisor)
        value = rest.expr
        above, below = binary("//", value, divisor), binary("%", value, divisor)
        match value:
            case Binary("//", inner, Const(int(first))) if first > 0:
                above = binary("//", inner, first * divisor)
            case Binary("%", inner, Const(int(first))) if first > 0 and first % divisor == 0:
                below = binary("%", inner, divisor)
        return whole.plus(Linear({above: 1})), Linear({below: 1})

    def _rejoined(self, form: Linear) -> Linear:
        """Turns x // n * n + x % n back into x, which undoes a fuse in an address."""
        for term, coefficient in form.terms.items():
            if isinstance(term, Binary) and term.op == "%" and len(form.terms) > 1:
                divisor = linear(term.b)
                rounded = multiplied(linear(self(Binary("//", term.a, term.b))), divisor).times(coefficient)
                present = all(form.terms.get(part) == times for part, times in rounded.terms.items())
                if present and rounded.terms and (divisor.terms or divisor.offset):
                    rest = form.plus(rounded, -1).plus(Linear({term: coefficient}), -1)
                    return self._rejoined(rest.plus(linear(term.a), coefficient))
        return form
