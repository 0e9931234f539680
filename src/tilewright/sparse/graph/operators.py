"""The operators that a design is made of. `docs/designs.md` says what each one does."""

import re
from collections.abc import Collection
from dataclasses import MISSING, dataclass, fields
from inspect import get_annotations
from typing import Annotated, Any, ClassVar, get_args

from tilewright.core.errors import InputError

WARP = 32
_Count = Annotated[int, range(1, 1 << 31)]
_Flag = Annotated[bool, (False, True)]


def _powers(low: int, high: int) -> tuple[int, ...]:
    return tuple(1 << bit for bit in range(31) if low <= 1 << bit <= high)


def refusal(reason: str) -> InputError:
    return InputError(f"the design is not valid: {reason}")


def _word(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class Operator:
    """Designs come from users and from saved files, and their numbers become macros and array sizes.

    So each parameter is annotated with the values that it may have other than its default.
    """

    allowed: ClassVar[dict[str, Collection[Any]]]
    one_of: ClassVar[tuple[str, ...]] = ()
    """Parameters of which exactly one is given."""

    def __init_subclass__(cls) -> None:
        cls.allowed = {name: get_args(hint)[1] for name, hint in get_annotations(cls).items()}

    @classmethod
    def name(cls) -> str:
        return re.sub("(?<=.)([A-Z])", r"_\1", cls.__name__).lower()

    def __post_init__(self) -> None:
        for field in fields(self):
            value, values = getattr(self, field.name), self.allowed[field.name]
            if type(value) is type(field.default) and value == field.default:
                continue
            if isinstance(values, range):
                valid, choice = type(value) is int and value in values, f"{values[0]} to {values[-1]}"
            else:
                valid = any(type(value) is type(each) and value == each for each in values)
                choice = ", ".join(map(_word, values))
            if not valid:
                raise refusal(f"{self.name()} cannot have {field.name}={_word(value)}; it takes {choice}")
        if self.one_of and sum(bool(getattr(self, name)) for name in self.one_of) != 1:
            raise refusal(f"{self.name()} takes exactly one of {', '.join(f'{n}=' for n in self.one_of)}")

    def __str__(self) -> str:
        words = []
        for field in fields(self):
            value = getattr(self, field.name)
            if field.default is MISSING and len(fields(self)) == 1:
                words.append(_word(value))
            elif value != field.default:
                words.append(field.name if value is True else f"{field.name}={_word(value)}")
        return f"{self.name()}({', '.join(words)})" if words else self.name()


@dataclass(frozen=True)
class Gpu(Operator):
    block: Annotated[int, _powers(WARP, 1024)] = 256
    unroll: Annotated[int, range(1, 17)] = 4
    keep: Annotated[int, range(1 << 20)] = 64
    overlap: _Flag = True


@dataclass(frozen=True)
class Cpu(Operator):
    threads: Annotated[int, range(1, 1025)] = 0
    stealing: _Flag = False
    gather: _Flag = False
    prefetch: Annotated[int, range(1 << 20)] = 0


@dataclass(frozen=True)
class Blocks(Operator):
    rows: Annotated[int, range(1, 7)]
    columns: Annotated[int, range(1, 7)]


@dataclass(frozen=True)
class Sort(Operator):
    window: Annotated[int, range(2, 1 << 31)] = 0
    bins: Annotated[int, range(2, 1025)] = 0


@dataclass(frozen=True)
class Panels(Operator):
    count: Annotated[int, range(1, 1 << 16)] = 0
    width: _Count = 0
    atomic: _Flag = False
    one_of = "count", "width"


@dataclass(frozen=True)
class Bands(Operator):
    longest: Annotated[int, range(1 << 31)]


@dataclass(frozen=True)
class Split(Operator):
    width: _Count = 0
    diagonals: Annotated[int, range(1, 101)] = 0
    hot: Annotated[int, range(1, 65535)] = 0
    one_of = "width", "diagonals", "hot"


@dataclass(frozen=True)
class Stage(Operator):
    pass


@dataclass(frozen=True)
class Pad(Operator):
    to: Annotated[int | str, (*range(2, 17), "longest")]


@dataclass(frozen=True)
class Block(Operator):
    rows: _Count = 0
    nonzeros: _Count = 0
    count: Annotated[int, range(1, 1 << 16)] = 0
    chunk: _Count = 0
    one_of = "rows", "nonzeros", "count", "chunk"


@dataclass(frozen=True)
class Warp(Operator):
    rows: Annotated[int, _powers(1, 128)] = 0
    nonzeros: _Count = 0
    chunk: _Count = 0
    one_of = "rows", "nonzeros", "chunk"


@dataclass(frozen=True)
class Thread(Operator):
    rows: Annotated[int, (1,)] = 0
    nonzeros: Annotated[int, range(1, 17)] = 0
    chunk: _Count = 0
    one_of = "rows", "nonzeros", "chunk"


@dataclass(frozen=True)
class ByColumn(Operator):
    slots: Annotated[int, range(8, 65535)]
    atomic: _Flag = False


@dataclass(frozen=True)
class Interleave(Operator):
    ways: Annotated[int, _powers(1, 8)]


@dataclass(frozen=True)
class Indices(Operator):
    form: Annotated[int | str, (32, 16, "hot", "deltas", "diagonals")]


@dataclass(frozen=True)
class Values(Operator):
    form: Annotated[str, ("plain", "dictionary", "single", "float32", "symmetric")]


SUMS = ("thread", "warp", "segmented", "shared", "pass", "atomic")
"""The levels that `sum(...)` can name, innermost first."""

OPERATORS: dict[str, type[Operator]] = {kind.name(): kind for kind in Operator.__subclasses__()}
