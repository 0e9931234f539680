"""What a report shows besides the trials. The store keeps it for ever, so any key may be missing."""

import base64
import math
import operator
import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

from tilewright.core.errors import StoreError
from tilewright.core.program import Kernel, source_of
from tilewright.runtime.device import DeviceInfo
from tilewright.tuning.records import Result
from tilewright.tuning.store import open_store

SHADES = 9
MAX_TEXT_BYTES = 16 << 20
MAX_PATTERN_CELLS = 1 << 20
_COMPRESSED = "source", "pattern"


class Bin(NamedTuple):
    """The rows whose lengths lie from `least` to `most`."""

    least: int
    most: int
    rows: int
    entries: int


class Node(NamedTuple):
    """Steps of a design, one after another, and the branches into which the last divides."""

    steps: tuple[str, ...]
    branches: tuple["Node", ...] = ()


@dataclass(frozen=True)
class KernelSummary:
    title: str = ""
    """If empty, the search's title is shown."""
    note: str = ""
    facts: tuple[tuple[str, str], ...] = ()
    """Labels, each with its text."""
    design: str = ""
    """What was chosen, as `Trial.design` has it."""
    source: str = ""
    language: str = ""

    device: str = ""
    """A name, such as `cuda:0`."""
    threads: int = 0
    """The CPU threads used, or 0 for one a core."""
    hardware: str = ""
    """The device's identity, for an operator that has no search to give it."""
    flops: float = 0.0
    nbytes: float = 0.0
    """The bytes that one call must read and write."""
    arithmetic: str = ""
    """`float32` or `float64` if the operations are ordinary multiply-adds, whose peak can be measured."""

    seconds: float = 0.0
    """The time per call of the finished operator, if it was timed again after the search."""
    peer: str = ""
    peer_seconds: float = 0.0
    """The vendor library's time per call, measured in alternation with `seconds`."""
    peer_spread: float = 0.0
    """How far the ratio of those two times moved from sample to sample, as a share of it."""
    disturbed: bool = False
    """Whether other work took most of the time while they were measured."""

    shape: tuple[int, ...] = ()
    pattern: str = ""
    """A matrix in cells, a line of digits to a band of rows: 0 is empty, and the densest is `SHADES`."""
    pattern_sampled: bool = False
    row_lengths: tuple[Bin, ...] = ()
    row_lengths_sampled: bool = False
    graph: Node | None = None

    def to_json(self) -> dict[str, Any]:
        record = {name: value for name, value in asdict(self).items() if value}
        return record | {name: _compressed(record[name]) for name in _COMPRESSED if name in record}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "KernelSummary":
        """Keys that a later release added are passed over."""
        known = {field.name: record[field.name] for field in fields(cls) if record.get(field.name)}
        try:
            summary = cls(**{name: _READERS[name](value) for name, value in known.items()})
            if summary.pattern and not (len(summary.shape) == 2 and all(summary.shape)):
                raise ValueError("its picture has no shape")
            if summary.row_lengths and not any(each.rows for each in summary.row_lengths):
                raise ValueError("its rows are not counted")
        except (TypeError, ValueError, OverflowError, RecursionError, zlib.error) as error:
            raise StoreError(
                f"the trial store holds a damaged summary ({error}); tune the problem again"
            ) from error
        return summary


def store_summary(result: Result, summary: KernelSummary) -> None:
    """Stores it with the search's trials, for `tilewright report`, unless the store is read-only."""
    if result.key:
        with suppress(StoreError), open_store() as store:
            store.set_summary(result.key, summary.to_json())


def of_kernels(kernels: Iterable[Kernel], device: DeviceInfo) -> KernelSummary:
    return of_source(source_of(kernels), device)


def of_source(source: str, device: DeviceInfo) -> KernelSummary:
    """The fields that any family has."""
    return KernelSummary(
        # A user's source may hold bytes that are not UTF-8.
        source=source.encode(errors="surrogateescape").decode(errors="replace"),
        language="c" if device.kind == "cpu" else device.kind,
        device=device.name,
        threads=device.threads or 0,
        hardware=device.identity,
    )


def _compressed(text: str) -> str:
    return base64.b64encode(zlib.compress(text.encode(errors="replace"))).decode()


def _expanded(text: str) -> str:
    decompressor = zlib.decompressobj()
    data = decompressor.decompress(base64.b64decode(text), MAX_TEXT_BYTES)
    if not decompressor.eof:
        raise ValueError(f"a text in it is cut short, or has more than {MAX_TEXT_BYTES:,} bytes")
    return data.decode()


def _pattern(text: str) -> str:
    pattern = _expanded(text)
    if len(pattern) > MAX_PATTERN_CELLS or not re.fullmatch(r"[0-9][0-9\n]*", pattern):
        raise ValueError("its picture is not one that Tilewright draws")
    return pattern


def _number(value: Any) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{value} is not a time or an amount")
    return float(value)


def _count(value: Any) -> int:
    if not 0 <= operator.index(value) < 2**63:
        raise ValueError("a count is out of range")
    return int(value)


def _node(record: Any) -> Node:
    steps, branches = record
    return Node(tuple(map(str, steps)), tuple(map(_node, branches)))


_READERS: dict[str, Any] = {
    **{
        field.name: {str: str, float: _number, int: _count}.get(type(field.default), bool)
        for field in fields(KernelSummary)
    },
    "source": _expanded,
    "pattern": _pattern,
    "facts": lambda pairs: tuple((str(label), str(text)) for label, text in pairs),
    "shape": lambda sizes: tuple(map(_count, sizes)),
    "row_lengths": lambda bins: tuple(Bin(*map(_count, each)) for each in bins),
    "graph": _node,
}
