"""Prints expressions, in any of the dialects.

A float16 or bfloat16 is a float that is rounded after every operation, and 16 bits in memory. A bool is an
int, and a byte in memory.
"""

import math
import re

from tilewright.codegen.dialects import IN_REGISTER_MACRO, VECTOR_MATH, VECTOR_MATH_MACRO, C, Dialect
from tilewright.ir.dtypes import BOOL, FLOATS, HALVES, INDEX, INTEGERS, ITEM_BYTES, LIMITS
from tilewright.ir.expr import (
    COMPARISONS,
    FALSE,
    STATUS,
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
    const,
)
from tilewright.ir.linear import linear
from tilewright.ir.passes.all_reduce import IN_BLOCK
from tilewright.ir.passes.cpu_vectors import IN_REGISTER
from tilewright.ir.scopes import Names
from tilewright.ir.simplify import Simplifier
from tilewright.ir.text import number_text

Text = tuple[str, int]
"""Source, and how tightly it binds."""

_LEVELS = ["?", "||", "&&", "|", "^", "&", "== !=", "< <=", "<< >>", "+ -", "* / %", "cast", "atom"]
BINDING = {op: level for level, ops in enumerate(_LEVELS, 1) for op in ops.split()}
_CAST, _ATOM = BINDING["cast"], BINDING["atom"]
_HELPER_NAMES = {"//": "floordiv", "%": "floormod", "<<": "shift_left", ">>": "shift_right"}
_LONGEST_NAME = 60


def identifier(name: str) -> str:
    """A name that cannot be a keyword, macro or built-in: of a safe form, or else ending in an underscore."""
    word = "_".join(re.findall(r"[A-Za-z0-9]+", name[:_LONGEST_NAME]))
    word = word if word[:1].isalpha() else f"v{word}"
    plain = re.fullmatch(r"[A-Za-z][0-9]{0,2}(_[a-z0-9]+)*|[a-z][a-z0-9_]*_(outer|inner|fused)", word)
    return word if plain else f"{word}_"


def within(text: Text, level: int) -> str:
    return f"({text[0]})" if text[1] < level else text[0]


def infix(a: Text, op: str, b: Text) -> Text:
    level = BINDING[op]
    # Brackets where C's order of bit operations and comparisons would surprise a reader.
    least = _CAST if op in ("<<", ">>", "&", "|", "^") else BINDING["<<"] if op in COMPARISONS else level
    return f"{within(a, least)} {op} {within(b, max(least, level + 1))}", level


class ValuePrinter:
    def __init__(self, dialect: Dialect, simplify: Simplifier, faults: tuple[str, ...]) -> None:
        self.dialect, self.simplify, self.faults = dialect, simplify, faults
        self.names = Names(identifier)
        self.index_type = "int64"
        self.declarations: dict[str, str] = {}
        """The helpers and types that what has been printed needs."""

    def type(self, dtype: str) -> str:
        dtype = self.index_type if dtype == INDEX else dtype
        if dtype in (BOOL, *FLOATS):
            return {BOOL: "int", "float64": "double"}.get(dtype, "float")
        name = {1: "char", 2: "short", 4: "int", 8: self.dialect.long}[ITEM_BYTES[dtype]]
        return f"unsigned {name}" if dtype[0] == "u" else self.dialect.byte if name == "char" else name

    def stored_type(self, buffer: Buffer) -> str:
        return self.type(
            "uint8" if buffer.dtype == BOOL else "uint16" if buffer.dtype in HALVES else buffer.dtype
        )

    def __call__(self, expr: Expr) -> str:
        return self.text(expr)[0]

    def element(self, load: Load) -> str:
        return f"{self.names[load.buffer]}[{self(load.indices[0])}]"

    def for_memory(self, value: Expr) -> str:
        if value.dtype not in HALVES:
            return self(value)
        if isinstance(value, Load):
            return self.element(value)
        return self._helper(f"to_{value.dtype}", "float32", [self.text(value)], "uint16")[0]

    def text(self, expr: Expr) -> Text:
        match expr:
            case Var():
                text = self.names[expr], _ATOM
                # A scalar argument of any integer type arrives as 64 bits.
                return self._converted(text, expr.dtype) if expr.dtype in INTEGERS else text
            case Const():
                return self._constant(expr)
            case Load():
                text = self.element(expr), _ATOM
                return self._from_half(text, expr.dtype)
            case Select(condition, then, otherwise):
                a, b, c = (within(self.text(part), BINDING["||"]) for part in (condition, then, otherwise))
                text = f"{a} ? {b} : {c}", BINDING["?"]
                return self._converted(text, INDEX) if expr.dtype == INDEX else text
            case Cast(value, dtype):
                return self._cast(self.text(value), value.dtype, dtype)
            case Call(name, (value,)) if name == IN_REGISTER:
                return self.in_register(self.text(value))
            case Call(name, (Load() as element, block)) if name == IN_BLOCK:
                own = self.stored_type(element.buffer)
                text = f"*({own} *)__cluster_map_shared_rank(&{self.element(element)}, {self(block)})", _CAST
                return self._from_half(text, expr.dtype)
            case Call(name, args) if name in self.dialect.helpers:
                return self._helper(name, expr.dtype, [self.text(arg) for arg in args])
            case Call(name, args):
                if name in VECTOR_MATH and self.dialect.math == C.math:
                    self._declare_vector_math(name, expr.dtype, len(args))
                function = self.dialect.math.format(name=name, f="" if expr.dtype == "float64" else "f")
                return self._rounded(
                    (f"{function}({', '.join([self(arg) for arg in args])})", _ATOM), expr.dtype
                )
            case Binary("==", a, b) if b is FALSE:
                return f"!{within(self.text(a), _CAST)}", _CAST
            case Binary():
                return self._binary(expr)
            case Fault():
                return self._fault(expr)
        raise AssertionError(expr)

    def _fault(self, fault: Fault) -> Text:
        dialect, word = self.dialect, self.dialect.long
        parameters = f"{dialect.spaces.get('global', '')}{word} *status, int number, {word} a, {word} b"
        self.declarations["fault"] = (
            f"{dialect.inline} void tw_fault({parameters}) {{ {dialect.record_fault} }}"
        )
        arguments = self.names[STATUS], str(self.faults.index(fault.message) + 1), *map(self, fault.details)
        result = const(math.nan if fault.dtype in FLOATS else 0, fault.dtype)
        return f"(tw_fault({', '.join(arguments)}), {self(result)})", _ATOM

    def _declare_vector_math(self, name: str, dtype: str, count: int) -> None:
        function, own = name if dtype == "float64" else f"{name}f", self.type(dtype)
        self.declarations.setdefault("vector math", VECTOR_MATH_MACRO)
        self.declarations[function] = f"TW_VECTOR_MATH {own} {function}({', '.join([own] * count)});"

    def in_register(self, text: Text) -> Text:
        self.declarations[IN_REGISTER] = IN_REGISTER_MACRO
        return f"TW_IN_REGISTER({text[0]})", _ATOM

    def _constant(self, number: Const) -> Text:
        value, dtype = number.value, number.dtype
        if dtype in FLOATS:
            f = "" if dtype == "float64" else "f"
            if not math.isfinite(value):
                return f"{0.0 if math.isnan(value) else math.copysign(1, value)}{f} / 0.0{f}", BINDING["/"]
            return number_text(const(value, "float32" if f else dtype)) + f, _CAST
        long = "L" * self.dialect.long.count("long")
        suffix = {"int64": long, "uint64": f"U{long}", "uint32": "U"}.get(dtype, "")
        if value in (LIMITS["int32"][0], LIMITS["int64"][0]):
            return f"{value + 1}{suffix} - 1", BINDING["-"]
        return f"{int(value)}{suffix}", _CAST

    def _converted(self, text: Text, dtype: str) -> Text:
        return f"({self.type(dtype)}){within(text, _CAST)}", _CAST

    def _cast(self, text: Text, source: str, dtype: str) -> Text:
        if dtype == BOOL:
            return infix(text, "!=", ("0", _ATOM))
        if dtype in HALVES:
            # Straight from a double, which would otherwise be rounded twice.
            wide = source if source == "float64" else "float32"
            return self._from_half(self._helper(f"to_{dtype}", wide, [text], "uint16"), dtype)
        if source in FLOATS and dtype not in FLOATS and dtype != "uint64" and self.type(dtype) != "int":
            # So that a value out of range wraps on every device, as far as 64 bits go.
            text = self._converted(text, "int64")
        return self._converted(text, dtype)

    def _from_half(self, bits: Text, dtype: str) -> Text:
        """Any other type is as memory has it."""
        return self._helper(f"from_{dtype}", "uint16", [bits], "float32") if dtype in HALVES else bits

    def _rounded(self, text: Text, dtype: str) -> Text:
        return self._cast(text, "float32", dtype) if dtype in HALVES else text

    def _binary(self, expr: Binary) -> Text:
        op, dtype = expr.op, expr.a.dtype
        a, b = self.text(expr.a), self.text(expr.b)
        if op in ("//", "%") and isinstance(expr.b, Const) and (divisor := int(expr.b.value)) > 0:
            if divisor.bit_count() == 1:
                amount = divisor.bit_length() - 1 if op == "//" else divisor - 1
                return infix(a, ">>" if op == "//" else "&", self._constant(const(amount, dtype)))
            if dtype[0] == "u" or (dtype == INDEX and self.simplify.lowest(linear(expr.a)) >= 0):
                return infix(a, op[0], b)
        if (name := _HELPER_NAMES.get(op, op)) in self.dialect.helpers:
            return self._helper(name, dtype, [a, b])
        op = {"and": "&&", "or": "||"}.get(op, op)
        if op in COMPARISONS or dtype in (INDEX, BOOL, "uint32", "uint64") or op in "&|^":
            return infix(a, op, b)
        if dtype in FLOATS:
            return self._rounded(infix(a, op, b), dtype)
        # Signed overflow is undefined in C, and ours wraps.
        return self._converted(infix(self._converted(a, self._unsigned(dtype)), op, b), dtype)

    def _unsigned(self, dtype: str) -> str:
        return "uint64" if ITEM_BYTES[dtype] == 8 else "uint32"

    def _helper(self, name: str, dtype: str, args: list[Text], result: str | None = None) -> Text:
        dtype = {INDEX: self.index_type, BOOL: "int32", **dict.fromkeys(HALVES, "float32")}.get(dtype, dtype)
        function, own, bits = f"tw_{name}_{dtype}", self.type(dtype), 8 * ITEM_BYTES[dtype]
        if function not in self.declarations:
            body = self.dialect.helpers.get(f"{name}_{dtype}", self.dialect.helpers[name]).format(
                T=own,
                U=self.type(self._unsigned(dtype)),
                bits=bits,
                mask=f"{(1 << bits) - 1:#x}",
                minus_one="0" if dtype[0] == "u" else "b == -1",
                is_nan="a != a" if dtype in FLOATS else "0",
                register="d" if bits == 64 else "f",
            )
            parameters = ", ".join(f"{own} {letter}" for letter in "ab"[: len(args)])
            head = f"{self.dialect.inline} {self.type(result or dtype)} {function}({parameters})"
            self.declarations[function] = f"{head} {{ {body} }}"
        return f"{function}({', '.join(text for text, _ in args)})", _ATOM
