"""What a report shows besides the trials. The store keeps it for ever, so any key may be missing."""

import base64
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

from tilewright.errors import StoreError
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.kernel import Kernel
from tilewright.tuning.records import Result
from tilewright.tuning.store import open_store

SHADES = 9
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
class Portrait:
    title: str = ""
    """It goes before the search's own."""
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
    """Those of the CPU, if not one a core."""
    hardware: str = ""
    """The device's identity, where no search tells it."""
    flops: float = 0.0
    nbytes: float = 0.0
    """What one run must move."""
    arithmetic: str = ""
    """`float32` or `float64` if the operations are ordinary multiply-adds, whose peak can be measured."""

    seconds: float = 0.0
    """A run of the finished operator, if that was timed afresh."""
    peer: str = ""
    peer_seconds: float = 0.0
    """From the same turns as `seconds`."""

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
    def from_json(cls, record: Mapping[str, Any]) -> "Portrait":
        """Keys that a later release added are passed over."""
        known = {field.name: record[field.name] for field in fields(cls) if record.get(field.name)}
        try:
            return cls(
                **known | {name: read(known[name]) for name, read in _READERS.items() if name in known}
            )
        except (TypeError, ValueError, zlib.error) as error:
            raise StoreError(
                f"the trial store holds a damaged portrait ({error}); tune the problem again"
            ) from error


def keep(result: Result, portrait: Portrait) -> None:
    """Files it beside the search's trials, for `tilewright report`. A read-only store does without."""
    if result.key:
        with suppress(StoreError), open_store() as store:
            store.set_portrait(result.key, portrait.to_json())


def of_kernels(kernels: Iterable[Kernel], device: DeviceInfo) -> Portrait:
    """The fields that any family has: the device, and each distinct source below its parameters."""
    entries: dict[tuple[str, tuple[tuple[str, int | str], ...]], list[str]] = {}
    for kernel in kernels:
        entries.setdefault((kernel.source, kernel.macros), []).append(kernel.entry)
    texts = []
    for (source, macros), names in entries.items():
        defines = (f"#define {name} {value}" for name, value in macros)
        texts.append("\n".join([f"// Entry: {', '.join(dict.fromkeys(names))}", *defines, "", source]))
    return Portrait(
        # A user's source may hold bytes that are not UTF-8.
        source="\n".join(texts).encode(errors="surrogateescape").decode(errors="replace"),
        language="c" if device.kind == "cpu" else device.kind,
        device=device.name,
        threads=device.threads or 0,
        hardware=device.identity,
    )


def _compressed(text: str) -> str:
    return base64.b64encode(zlib.compress(text.encode(errors="replace"))).decode()


def _expanded(text: str) -> str:
    return zlib.decompress(base64.b64decode(text)).decode()


def _node(record: Any) -> Node:
    steps, branches = record
    return Node(tuple(steps), tuple(map(_node, branches)))


_READERS: dict[str, Any] = {
    **dict.fromkeys(_COMPRESSED, _expanded),
    "facts": lambda pairs: tuple((label, text) for label, text in pairs),
    "shape": tuple,
    "row_lengths": lambda bins: tuple(Bin(*each) for each in bins),
    "graph": _node,
}
