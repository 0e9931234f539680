"""Keeps a call in order with the caller's own work, on whichever streams or queues that is."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tilewright.runtime.arrays import Library
from tilewright.runtime.device import Device, Stream


class Use(NamedTuple):
    library: Library
    array: Any
    is_changed: bool


class Group(NamedTuple):
    """The arrays of one library, and those among them that the call changes."""

    library: Library
    arrays: list[Any]
    changed: list[Any]


class StreamOrder:
    """Work goes on the first array's stream. It waits for the other arrays' streams, and they wait for it."""

    def __init__(self, device: Device, uses: Iterable[Use]) -> None:
        self._device = device
        groups: dict[Library, Group] = {}
        for library, array, is_changed in {(id(use.array), use.is_changed): use for use in uses}.values():
            if owner := library.owner_of(array):
                group = groups.setdefault(owner[0], Group(owner[0], [], []))
                group.arrays.append(owner[1])
                if is_changed:
                    group.changed.append(owner[1])
        self.groups = list(groups.values())
        """Only of libraries that have streams, or keep track of changes."""

    def streams(self) -> list[Stream]:
        """Each once, the one for the work first."""
        device = self._device
        found = [device.stream] if device.is_callers_stream else []
        for library, arrays, _ in self.groups:
            for stream in library.streams(arrays, device):
                if stream not in found:
                    found.append(stream)
        return found or [device.stream]

    def begin(self) -> list[Stream]:
        streams = self.streams()
        for other in streams[1:]:
            self._device.follow(streams[0], other)
        for library, arrays, _ in self.groups:
            library.before(arrays, streams[0])
        return streams

    def end(self, streams: Sequence[Stream]) -> None:
        for other in streams[1:]:
            self._device.follow(other, streams[0])
        for library, arrays, changed in self.groups:
            library.after(arrays, changed, streams[0])
