"""Functions of named values, which users give as Python functions or as text."""

import ast
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.errors import InputError

_FUNCTIONS: Mapping[str, Any] = {"abs": abs, "ceil": math.ceil, "floor": math.floor, "max": max, "min": min}
_ARITHMETIC = (
    *(ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Tuple, ast.List, ast.Call, ast.keyword),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Subscript, ast.Slice),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)


@dataclass(frozen=True)
class Formula:
    what: str
    """What messages call it."""
    function: Callable[..., Any]
    names: tuple[str, ...]

    def __call__(self, values: Mapping[str, Any]) -> Any:
        given = {name: values[name] for name in self.names}
        try:
            return self.function(**given)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            at = ", ".join(f"{name} = {value!r:.40}" for name, value in given.items())
            raise InputError(f"{self.what} fails{f' for {at}' * bool(at)}: {error}") from error


def formula(
    given: object, what: str, offered: Collection[str], functions: Mapping[str, Any] = _FUNCTIONS
) -> Formula:
    if isinstance(given, str):
        return _parsed(given.strip(), f"{what} {given!r}", offered, functions)
    if not callable(given):
        raise InputError(f"{what} must be a function or an expression in a string, not {given!r:.60}")
    return Formula(what, given, names_taken(given, what, offered))


def names_taken(function: Callable[..., Any], what: str, offered: Collection[str]) -> tuple[str, ...]:
    """Those of `offered` that it has as parameters; all of them if it takes any keyword."""
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    _require_known([each.name for each in named if each.default is each.empty], what, offered)
    if any(each.kind == each.VAR_KEYWORD for each in parameters):
        return tuple(offered)
    return tuple(each.name for each in named if each.name in offered)


def _require_known(names: list[str], what: str, offered: Collection[str]) -> None:
    if unknown := [name for name in names if name not in offered]:
        raise InputError(f"{what} takes {unknown[0]}, which is not among {', '.join(offered)}")


def _parsed(text: str, what: str, offered: Collection[str], functions: Mapping[str, Any]) -> Formula:
    try:
        tree = ast.parse(f"({text}\n)", mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InputError(f"{what} is not an expression; write it as in Python, with and, or, not") from None
    nodes = list(ast.walk(tree))
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    if not all(isinstance(node, _ARITHMETIC) for node in nodes) or not all(
        getattr(each, "id", None) in functions for each in called
    ):
        raise InputError(f"{what} may have only names, numbers, operators and {', '.join(functions)}")
    names = list(dict.fromkeys(n.id for n in nodes if isinstance(n, ast.Name) and n not in called))
    _require_known(names, what, offered)
    code, scope = compile(tree, "<formula>", "eval"), {"__builtins__": {}, **functions}
    return Formula(what, lambda **values: eval(code, scope, values), tuple(names))
