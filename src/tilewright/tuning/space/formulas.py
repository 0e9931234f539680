"""Functions of named values, which users give as Python functions or as text."""

import ast
import inspect
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilewright.core.errors import InputError
from tilewright.tuning.space import arithmetic

MAX_LENGTH = 10_000
MAX_DEPTH = 200

Operators = Mapping[type[ast.AST], Callable[..., Any]]
"""Functions that take the place of Python's binary operators, its comparisons, or its subscript."""

BOUNDED_OPERATORS: Operators = {
    ast.Add: arithmetic.add,
    ast.Mult: arithmetic.multiply,
    ast.Mod: arithmetic.modulo,
    ast.Pow: arithmetic.power,
    ast.LShift: arithmetic.shift_left,
}
_FUNCTIONS: Mapping[str, Any] = {"abs": abs, "ceil": math.ceil, "floor": math.floor, "max": max, "min": min}
_VALUES = "values"
_ARITHMETIC = (
    *(ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Tuple, ast.List, ast.Call, ast.keyword),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Subscript, ast.Slice),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)


@dataclass(frozen=True)
class Formula:
    what: str
    """What messages call it."""
    function: Callable[[Mapping[str, Any]], Any]
    """It takes the values by name, in one mapping."""
    names: tuple[str, ...]
    cost: int = 1
    """The steps in one evaluation, where that is known."""
    is_list: bool = False
    """Whether it is a text with commas between its parts."""

    def __call__(self, values: Mapping[str, Any]) -> Any:
        try:
            return self.function(values)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise self.failure(error, {name: values[name] for name in self.names}) from error

    def failure(self, error: Exception, given: Mapping[str, Any]) -> InputError:
        at = ", ".join(f"{name} = {value!r:.40}" for name, value in given.items())
        return InputError(f"{self.what} fails{f' for {at}' if at else ''}: {error}")


def formula(
    given: object,
    what: str,
    offered: Collection[str],
    functions: Mapping[str, Any] = _FUNCTIONS,
    operators: Operators = BOUNDED_OPERATORS,
) -> Formula:
    if isinstance(given, str):
        quoted = repr(given if len(given) <= 200 else f"{given[:60]}...")
        return _parsed(given.strip(), f"{what} {quoted}", offered, functions, operators)
    if not callable(given):
        raise InputError(f"{what} must be a function or an expression in a string, not {given!r:.60}")
    names = names_taken(given, what, offered)
    return Formula(what, partial(_call_by_name, given, names), names)


def _call_by_name(function: Callable[..., Any], names: Sequence[str], values: Mapping[str, Any]) -> Any:
    return function(**{name: values[name] for name in names})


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


def _parsed(
    text: str, what: str, offered: Collection[str], functions: Mapping[str, Any], operators: Operators
) -> Formula:
    tree = _tree(text, what)
    nodes = list(ast.walk(tree))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    if not all(isinstance(node, _ARITHMETIC) for node in nodes) or not all(
        getattr(each, "id", None) in functions for each in called
    ):
        raise InputError(f"{what} may have only names, numbers, operators and {', '.join(functions)}")
    names = list(dict.fromkeys(n.id for n in nodes if isinstance(n, ast.Name) and n not in called))
    _require_known(names, what, offered)
    rewriter = _Rewriter(operators, called)
    parameters = ast.arguments([], [ast.arg(_VALUES)], None, [], [], None, [])
    whole = ast.fix_missing_locations(ast.Expression(ast.Lambda(parameters, rewriter.visit(tree).body)))
    try:
        code = compile(whole, "<formula>", "eval")
    except SyntaxError as error:
        raise InputError(f"{what} is not an expression: {error.msg}") from None
    function = eval(code, {"__builtins__": {}, **functions, **rewriter.scope})
    cost = sum(isinstance(node, ast.expr) for node in nodes)
    return Formula(what, function, tuple(names), cost, isinstance(tree.body, ast.Tuple | ast.List))


def _tree(text: str, what: str) -> ast.Expression:
    if len(text) > MAX_LENGTH:
        raise InputError(f"{what} has {len(text):,} characters, and the limit is {MAX_LENGTH:,}")
    too_deep = f"{what} has operators more than {MAX_DEPTH} deep; shorten it, or group its terms in brackets"
    try:
        tree = ast.parse(f"({text}\n)", mode="eval")
    except (SyntaxError, ValueError):
        raise InputError(f"{what} is not an expression; write it as in Python, with and, or, not") from None
    except (RecursionError, MemoryError):
        raise InputError(too_deep) from None
    level: list[ast.AST] = [tree.body]
    for _ in range(MAX_DEPTH + 1):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise InputError(too_deep)
    return tree


class _Rewriter(ast.NodeTransformer):
    """Turns each name that is not `called` into a look-up, and each of `operators` into a call.

    `scope` collects the functions that those calls need.
    """

    def __init__(self, operators: Operators, called: Collection[ast.expr]) -> None:
        self._operators, self._called = operators, called
        self.scope: dict[str, Callable[..., Any]] = {}

    def visit(self, node: ast.AST) -> Any:
        match node := self.generic_visit(node):
            case ast.Name(name) if node not in self._called:
                return ast.Subscript(ast.Name(_VALUES, ast.Load()), ast.Constant(name), ast.Load())
            case ast.BinOp(left, op, right) if type(op) in self._operators:
                return self._call(self._operators[type(op)], left, right)
            case ast.Subscript(value, index) if ast.Subscript in self._operators:
                return self._call(self._operators[ast.Subscript], value, index)
            case ast.Compare(left, ops, others) if all(type(op) in self._operators for op in ops):
                return self._call(partial(_chain, [self._operators[type(op)] for op in ops]), left, *others)
        return node

    def _call(self, function: Callable[..., Any], *operands: ast.expr) -> ast.Call:
        name = f"operator_{len(self.scope)}"
        self.scope[name] = function
        return ast.Call(ast.Name(name, ast.Load()), list(operands), [])


def _chain(comparisons: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """As Python's `a < b < c`."""
    results = map(operator.call, comparisons, operands, operands[1:])
    return next(results) if len(comparisons) == 1 else all(results)
