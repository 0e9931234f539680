"""An epilogue as plain data, which can be hashed, pickled and saved, and the two that have kinds."""

import keyword
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

from tilewright.core.errors import InputError
from tilewright.ir import expr as ir
from tilewright.ir.arithmetic import FUNCTIONS
from tilewright.ir.dtypes import BOOL, HALVES

MAX_EXTRAS, MAX_STEPS = 6, 400
AXES = "m", "n", "mn", "gn"
"""In the order of their codes in `kernels/arguments.h`."""
SUMS = tuple(ir.Var(f"sum{half}", "float32") for half in (0, 1))
EXTRAS = tuple(tuple(ir.Var(f"extra{i}_{half}", "float32") for half in (0, 1)) for i in range(MAX_EXTRAS + 1))
"""The variables of every epilogue. The second of a pair is for a gated product's odd columns."""

_VARIABLES = {each.name: each for pair in (SUMS, *EXTRAS) for each in pair}
_TAKEN = "a", "b", "out", "group_ends", "self"
_DTYPES = BOOL, *HALVES, "float32"
_OF_FLOATS, _OF_CONDITIONS = ("+", "-", "*", "/", "min", "max", *ir.COMPARISONS), ("and", "or", "==", "!=")
_OF_TWO = "pow", "fmod", "hypot", "copysign", "atan2"

Step = tuple[Any, ...]
"""What kind of node, its name, type or value as text, and the positions of the steps that it reads."""


class Extra(NamedTuple):
    name: str
    axes: str
    absent: int | None = None
    """0 or 1, which stands for its elements if a call leaves it out. With None it must be given."""


@dataclass(frozen=True)
class Epilogue:
    steps: tuple[Step, ...]
    extras: tuple[Extra, ...] = ()
    gated: bool = False
    """Whether each pair of neighbouring columns gives one result."""

    @classmethod
    def of(cls, root: ir.Expr, extras: Sequence[Extra] = (), gated: bool = False) -> "Epilogue":
        positions: dict[ir.Expr, int] = {}
        steps = []
        for node in ir.nodes([root]):
            steps.append((*_head(node), *(positions[child] for child in node.children)))
            positions[node] = len(positions)
        return cls(tuple(steps), tuple(extras), gated)

    @classmethod
    def from_facts(cls, facts: Any) -> "Epilogue":
        extras = tuple(Extra(name, axes) for name, axes in facts["extras"])
        return cls(tuple(map(tuple, facts["steps"])), extras, bool(facts["gated"])).checked()

    @property
    def facts(self) -> dict[str, Any]:
        return {"steps": self.steps, "extras": [each[:2] for each in self.extras], "gated": self.gated}

    @property
    def expression(self) -> ir.Expr:
        return _expression(self.steps)

    @property
    def cost(self) -> int:
        """About how many instructions it takes."""
        costs = {"binary": 1, "select": 1, "cast": 2, "call": 20}
        return sum(4 if word in ("/", "exp2") else costs.get(kind, 0) for kind, word, *_ in self.steps)

    @property
    def sums(self) -> tuple[ir.Var, ...]:
        return SUMS[: 1 + self.gated]

    def variables_of(self, position: int) -> tuple[ir.Var, ...]:
        """Of an extra. One that has an element for each of B's columns comes in pairs, as the sums do."""
        return EXTRAS[position][: 1 + (self.gated and self.extras[position].axes in ("n", "gn"))]

    def checked(self) -> "Epilogue":
        """It may come from a file, and its names and numbers go into source."""
        check_extras(self.extras)
        if len(self.steps) > MAX_STEPS:
            raise InputError(f"the epilogue has {len(self.steps):,} operations, and may have {MAX_STEPS}")
        known = {*self.sums, *(each for i in range(len(self.extras)) for each in self.variables_of(i))}
        if self.expression.dtype != "float32" or not self.expression.variables <= known:
            raise InputError("the epilogue must give a float, from nothing but its arguments and numbers")
        return self

    def with_row_scales(self) -> "Epilogue":
        """Its sums are first multiplied by one more extra, of the axis m."""
        scale = EXTRAS[len(self.extras)][0]
        scaled = ir.substituting({each: ir.Binary("*", each, scale) for each in self.sums})
        return replace(
            self, steps=Epilogue.of(scaled(self.expression)).steps, extras=(*self.extras, Extra("", "m"))
        )


def check_extras(extras: Sequence[Extra]) -> None:
    if len(extras) > MAX_EXTRAS:
        raise InputError(f"there are {len(extras)} extras, and an epilogue may have {MAX_EXTRAS}")
    for position, (name, axes, _) in enumerate(extras):
        is_word = (
            isinstance(name, str) and name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        )
        if not is_word or name in (*_TAKEN, *(each.name for each in extras[:position])):
            raise InputError(
                f"an extra cannot be called {name!r:.60}; "
                f"use an identifier in ASCII other than {', '.join(_TAKEN)}"
            )
        if axes not in AXES:
            raise InputError(f"the axes of {name} must be one of {', '.join(AXES)}, not {axes!r:.60}")


def _head(node: ir.Expr) -> tuple[str, str]:
    match node:
        case ir.Var(name) if _VARIABLES.get(name) is node:
            return "var", name
        case ir.Const(value, dtype):
            return dtype, float(value).hex()
        case ir.Binary(op):
            return "binary", op
        case ir.Call(name):
            return "call", name
        case ir.Cast(_, dtype):
            return "cast", dtype
        case ir.Select():
            return "select", ""
    raise InputError(
        "an epilogue may read nothing but its arguments and numbers; pass an array among the extras"
    )


@cache
def _expression(steps: tuple[Step, ...]) -> ir.Expr:
    made: list[ir.Expr] = []
    for kind, word, *positions in steps:
        made.append(_node(kind, word, [made[position] for position in positions]))
    return made[-1]


def _node(kind: str, word: str, parts: list[ir.Expr]) -> ir.Expr:
    dtypes = {each.dtype for each in parts}
    match kind, parts:
        case "var", [] if word in _VARIABLES:
            return _VARIABLES[word]
        case _, [] if kind in _DTYPES:
            return ir.const(float.fromhex(word), kind)
        case "cast", [value] if word in _DTYPES:
            return ir.Cast(value, word)
        case "select", [condition, a, b] if condition.dtype == BOOL and a.dtype == b.dtype:
            return ir.Select(condition, a, b)
        case "binary", [a, b] if len(dtypes) == 1 and word in (
            _OF_CONDITIONS if BOOL in dtypes else _OF_FLOATS
        ):
            return ir.Binary(word, a, b)
        case "call", _ if (
            word in FUNCTIONS
            and len(parts) == 1 + (word in _OF_TWO)
            and len(dtypes - {BOOL}) == len(dtypes) == 1
        ):
            return ir.Call(word, tuple(parts))
    raise InputError(
        f"an epilogue works on float32, 16-bit floats and conditions, "
        f"and cannot have {kind!s:.20} {word!s:.30}"
    )


def _gelu() -> Epilogue:
    """The tanh form, as x / (1 + 2^(x (c + d x^2))), which unlike 1 + tanh loses nothing below 0."""
    number, add, times = partial(ir.const, dtype="float32"), partial(ir.Binary, "+"), partial(ir.Binary, "*")
    x = add(SUMS[0], EXTRAS[0][0])
    power = times(x, add(number(-2.302208198), times(number(-0.1029432396), times(x, x))))
    return Epilogue.of(ir.Binary("/", x, add(number(1), ir.Call("exp2", (power,)))), [Extra("bias", "n", 0)])


IDENTITY = Epilogue.of(SUMS[0])
GELU = _gelu()
SCALED = Epilogue.of(
    ir.Binary("*", ir.Binary("*", SUMS[0], EXTRAS[0][0]), EXTRAS[1][0]),
    [Extra("scale", "n", 1), Extra("per_token_scale", "m", 1)],
)
