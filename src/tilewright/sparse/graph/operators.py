"""The operators that a design is made of. `docs/designs.md` says what each one does."""

import re
from collections.abc import Collection
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar

from tilewright.core.errors import InputError

WARP = 32
_COUNT = range(1, 1 << 31)
_FLAG = (False, True)


def _powers(low: int, high: int) -> tuple[int, ...]:
    return tuple(1 << bit for bit in range(31) if low <= 1 << bit <= high)


def refusal(reason: str) -> InputError:
    return InputError(f"the design is not valid: {reason}")


def _word(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class Operator:
    """Designs come from users and from saved files, and their numbers become macros and array sizes."""

    allowed: ClassVar[dict[str, Collection[Any]]] = {}
    one_of: ClassVar[tuple[str, ...]] = ()
    """Parameters of which exactly one is given."""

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
    block: int = 256
    unroll: int = 4
    keep: int = 64
    overlap: bool = True
    allowed: ClassVar = {
        "block": _powers(WARP, 1024),
        "unroll": range(1, 17),
        "keep": range(1 << 20),
        "overlap": _FLAG,
    }


@dataclass(frozen=True)
class Cpu(Operator):
    threads: int = 0
    stealing: bool = False
    gather: bool = False
    prefetch: int = 0
    allowed: ClassVar = {
        "threads": range(1, 1025),
        "stealing": _FLAG,
        "gather": _FLAG,
        "prefetch": range(1 << 20),
    }


@dataclass(frozen=True)
class Blocks(Operator):
    rows: int
    columns: int
    allowed: ClassVar = {"rows": range(1, 7), "columns": range(1, 7)}


@dataclass(frozen=True)
class Sort(Operator):
    window: int = 0
    bins: int = 0
    allowed: ClassVar = {"window": range(2, 1 << 31), "bins": range(2, 1025)}


@dataclass(frozen=True)
class Panels(Operator):
    count: int = 0
    width: int = 0
    atomic: bool = False
    allowed: ClassVar = {"count": range(1, 1 << 16), "width": _COUNT, "atomic": _FLAG}
    one_of = "count", "width"


@dataclass(frozen=True)
class Bands(Operator):
    longest: int
    allowed: ClassVar = {"longest": range(1 << 31)}


@dataclass(frozen=True)
class Split(Operator):
    width: int = 0
    diagonals: int = 0
    hot: int = 0
    allowed: ClassVar = {"width": _COUNT, "diagonals": range(1, 101), "hot": range(1, 65535)}
    one_of = "width", "diagonals", "hot"


@dataclass(frozen=True)
class Stage(Operator):
    pass


@dataclass(frozen=True)
class Pad(Operator):
    to: int | str
    allowed: ClassVar = {"to": (*range(2, 17), "longest")}


@dataclass(frozen=True)
class Block(Operator):
    rows: int = 0
    nonzeros: int = 0
    count: int = 0
    chunk: int = 0
    allowed: ClassVar = {"rows": _COUNT, "nonzeros": _COUNT, "count": range(1, 1 << 16), "chunk": _COUNT}
    one_of = "rows", "nonzeros", "count", "chunk"


@dataclass(frozen=True)
class Warp(Operator):
    rows: int = 0
    nonzeros: int = 0
    chunk: int = 0
    allowed: ClassVar = {"rows": _powers(1, 128), "nonzeros": _COUNT, "chunk": _COUNT}
    one_of = "rows", "nonzeros", "chunk"


@dataclass(frozen=True)
class Thread(Operator):
    rows: int = 0
    nonzeros: int = 0
    chunk: int = 0
    allowed: ClassVar = {"rows": (1,), "nonzeros": range(1, 17), "chunk": _COUNT}
    one_of = "rows", "nonzeros", "chunk"


@dataclass(frozen=True)
class ByColumn(Operator):
    slots: int
    atomic: bool = False
    allowed: ClassVar = {"slots": range(8, 65535), "atomic": _FLAG}


@dataclass(frozen=True)
class Interleave(Operator):
    ways: int
    allowed: ClassVar = {"ways": _powers(1, 8)}


@dataclass(frozen=True)
class Indices(Operator):
    form: int | str
    allowed: ClassVar = {"form": (32, 16, "hot", "deltas", "diagonals")}


@dataclass(frozen=True)
class Values(Operator):
    form: str
    allowed: ClassVar = {"form": ("plain", "dictionary", "single")}


SUMS = ("thread", "warp", "segmented", "shared", "pass", "atomic")
"""The levels that `sum(...)` can name, innermost first."""

OPERATORS: dict[str, type[Operator]] = {kind.name(): kind for kind in Operator.__subclasses__()}
