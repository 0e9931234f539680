"""A design says how a matrix is laid out and who computes what. Format and kernel follow from it."""

from collections.abc import Container
from dataclasses import asdict, dataclass, fields
from typing import Any, get_args

from tilewright.errors import InputError

WARP = 32
ALL_ROWS = 1 << 30
"""A sort window that stands for the whole matrix."""


def _powers(low: int, high: int) -> list[int]:
    return [1 << bit for bit in range(31) if low <= 1 << bit <= high]


class _Part:
    def _require(self, **allowed: Container[int] | type[bool]) -> None:
        """Designs come from saved files too, and their numbers become macros and array sizes."""
        for name, values in allowed.items():
            value = getattr(self, name)
            valid = (
                type(value) is bool if isinstance(values, type) else type(value) is int and value in values
            )
            if not valid:
                raise InputError(f"{type(self).__name__} cannot have {name}={value!r}")


@dataclass(frozen=True)
class Natural(_Part):
    def __str__(self) -> str:
        return "rows in their own order"


@dataclass(frozen=True)
class Sorted(_Part):
    window: int

    def __post_init__(self) -> None:
        self._require(window=_powers(2, ALL_ROWS))

    def __str__(self) -> str:
        return "rows sorted by length" + (
            "" if self.window == ALL_ROWS else f" in windows of {self.window:,}"
        )


@dataclass(frozen=True)
class Csr(_Part):
    short_columns: bool

    def __post_init__(self) -> None:
        self._require(short_columns=bool)

    def __str__(self) -> str:
        return "CSR"


@dataclass(frozen=True)
class Sliced(_Part):
    """Sliced ELL: a slice is `width` lanes wide, and each lane holds `stack` rows."""

    short_columns: bool
    width: int
    stack: int = 1

    def __post_init__(self) -> None:
        self._require(short_columns=bool, width=_powers(4, WARP), stack=_powers(1, 4))

    def __str__(self) -> str:
        return f"sliced ELL, {self.width} lanes wide" + (f" with {self.stack} rows a lane" * (self.stack > 1))


@dataclass(frozen=True)
class EqualRows(_Part):
    def __str__(self) -> str:
        return "equal rows to each block"


@dataclass(frozen=True)
class EqualNonzeros(_Part):
    count: int

    def __post_init__(self) -> None:
        self._require(count=_powers(32, 1 << 15))

    def __str__(self) -> str:
        return f"work split in tiles of up to {self.count:,} nonzeros"


@dataclass(frozen=True)
class FittedLanes(_Part):
    """Each slice gives its rows the fewest lanes that leave a lane at most `depth` entries."""

    depth: int

    def __post_init__(self) -> None:
        self._require(depth=range(1, 1 << 15))

    def __str__(self) -> str:
        return f"a row takes more lanes past {self.depth} entries a lane"


@dataclass(frozen=True)
class Reduction(_Part):
    """`lanes` partial sums a row. A row over `longest` is cut into pieces that are summed apart."""

    lanes: int
    longest: int
    piece: int

    def __post_init__(self) -> None:
        self._require(lanes=_powers(1, WARP), longest=_powers(8, 1 << 15), piece=_powers(32, 1 << 20))


@dataclass(frozen=True)
class Simt(_Part):
    """On a GPU: threads a block, loads in flight a thread, and whether the matrix bypasses the caches."""

    block: int
    unroll: int
    streaming: bool

    def __post_init__(self) -> None:
        self._require(block=_powers(WARP, 1024), unroll=_powers(1, 16), streaming=bool)

    def __str__(self) -> str:
        return (
            f"blocks of {self.block} threads, unrolled {self.unroll}x" + ", streaming loads" * self.streaming
        )


@dataclass(frozen=True)
class Vector(_Part):
    """On the CPU. With `stealing`, idle threads take others' work; `prefetch` is in bytes."""

    threads: int
    stealing: bool
    gather: bool
    prefetch: int

    def __post_init__(self) -> None:
        self._require(threads=range(1, 1025), stealing=bool, gather=bool, prefetch=range(1 << 20))

    def __str__(self) -> str:
        return (
            ("1 thread" if self.threads == 1 else f"{self.threads} threads")
            + " with work stealing" * self.stealing
            + ", gather instructions" * self.gather
            + f", prefetching {self.prefetch:,} bytes ahead" * bool(self.prefetch)
        )


@dataclass(frozen=True)
class Design:
    arrangement: Natural | Sorted
    storage: Csr | Sliced
    split: EqualRows | EqualNonzeros | FittedLanes
    reduction: Reduction
    execution: Simt | Vector

    def __post_init__(self) -> None:
        match self.storage, self.split, self.execution:
            case Sliced(width=width), FittedLanes(), Simt():
                fits = width == WARP and self.reduction.lanes == 1
            case Sliced(stack=stack), FittedLanes(), Vector():
                fits = stack == 1 and self.reduction.lanes == 1
            case Csr(), EqualNonzeros(count), Simt(block, unroll):
                fits = count == block * unroll >= self.reduction.longest and self.reduction.lanes == 1
            case (Csr(), EqualRows(), Simt()) | (Csr(), EqualNonzeros(), Vector()):
                fits = True
            case _:
                fits = False
        if not fits or (isinstance(self.storage, Csr) and self.arrangement != Natural()):
            raise InputError(f"there is no kernel for {self!r}")

    def describe(self, longest_row: int | None = None) -> str:
        """In plain words. Given the matrix's longest row, it leaves out what does not apply."""
        reduction = self.reduction
        columns = "16-bit columns where they fit" if self.storage.short_columns else "32-bit columns"
        phrases = [f"{self.storage}, {columns}", str(self.arrangement), str(self.split)]
        if isinstance(self.storage, Csr):
            phrases.append("1 lane a row" if reduction.lanes == 1 else f"{reduction.lanes} lanes a row")
        if longest_row is None or longest_row > reduction.longest:
            phrases.append(
                f"rows over {reduction.longest:,} summed apart in pieces of up to {reduction.piece:,}"
            )
        return "; ".join([*phrases, str(self.execution)])

    def __str__(self) -> str:
        return self.describe()

    def to_json(self) -> dict[str, Any]:
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: {"kind": type(part).__name__, **asdict(part)} for name, part in parts.items()}

    @classmethod
    def from_json(cls, data: Any) -> "Design":
        try:
            parts = {}
            for field in fields(cls):
                values = dict(data[field.name])
                kinds: dict[str, Any] = {k.__name__: k for k in get_args(field.type) or [Reduction]}
                parts[field.name] = kinds[values.pop("kind")](**values)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"the design is not valid: {error}") from error
        return cls(**parts)
