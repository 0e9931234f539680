"""Generated code as JSON, for `export_library`. Every later release must be able to read what it writes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tilewright.codegen.plan import GeneratedCode, Repeat, Step
from tilewright.ir.expr import Binary, Buffer, Call, Cast, Const, Select, Var
from tilewright.ir.function import Read, Size

VERSION = 2
"""Version 2 added `faults`, and with them an argument to the entry points."""

# Each record's fields, in the order of its constructor. A field may be added at the end, with a default.
_RECORDS: dict[str, tuple[type, str]] = {
    "plan": (
        GeneratedCode,
        "name kind source parameters written variables sizes reads steps team options alignment faults",
    ),
    "step": (Step, "entry stage temporaries counters grid block"),
    "repeat": (Repeat, "counter extent steps"),
    "size": (Size, "value message"),
    "read": (Read, "reader source axes outside index extent"),
    "buffer": (Buffer, "name dtype shape"),
    "var": (Var, "name dtype loop limit"),
    "const": (Const, "value dtype"),
    "binary": (Binary, "op a b"),
    "cast": (Cast, "value dtype"),
    "call": (Call, "name args"),
    "select": (Select, "condition then otherwise"),
}


def table(root: Any, describe: Callable[[Any], tuple[str, Iterable[str]]]) -> list[list[Any]]:
    """A row for each distinct object, with the tag and fields that `describe` names. The root is the last.

    `{"row": n}` refers to an earlier row.
    """
    rows: list[list[Any]] = []
    row_of: dict[int, int] = {}

    def encode(thing: Any) -> Any:
        if isinstance(thing, tuple):
            return [encode(item) for item in thing]
        if thing is None or isinstance(thing, str | int | float):
            return thing
        if id(thing) not in row_of:
            tag, names = describe(thing)
            rows.append([tag, *[encode(getattr(thing, name)) for name in names]])
            row_of[id(thing)] = len(rows) - 1
        return {"row": row_of[id(thing)]}

    encode(root)
    return rows


def to_records(plan: GeneratedCode) -> list[list[Any]]:
    def describe(thing: Any) -> tuple[str, list[str]]:
        [found] = [(tag, names.split()) for tag, (kind, names) in _RECORDS.items() if isinstance(thing, kind)]
        return found

    return table(plan, describe)


def from_records(rows: list[list[Any]]) -> GeneratedCode:
    things: list[Any] = []

    def decode(field: Any) -> Any:
        if isinstance(field, Mapping):
            return things[field["row"]]
        return tuple(map(decode, field)) if isinstance(field, list) else field

    for tag, *fields in rows:
        things.append(_RECORDS[tag][0](*map(decode, fields)))
    if not isinstance(things[-1], GeneratedCode):
        raise TypeError("it holds no plan")
    return things[-1]
