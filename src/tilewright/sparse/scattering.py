"""New values written straight into a packed matrix, through a map of where each entry lies.

The packers know nothing of the map. It is found by packing a *probe*, whose values are the entries' own
numbers, and its negative: the two differ just where values are stored.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tilewright.core.dtypes import dtype_of
from tilewright.core.integers import ceil_div
from tilewright.core.program import Array, Buffer, Launch, Program
from tilewright.core.signature import ArrayParameter, Signature
from tilewright.operators.operator import Operator
from tilewright.runtime.cpu import C_TYPES
from tilewright.runtime.device import Device, Executable, LoadedProgram
from tilewright.runtime.sources import read_kernel
from tilewright.sparse.packing.native import UNIT
from tilewright.sparse.packing.plan import ONE_VECTOR
from tilewright.sparse.packing.steps import Vectors
from tilewright.sparse.problem import Matrix

Packer = Callable[[Vectors, Matrix], Sequence[Launch]]
MAX_ENTRIES = 0x7F000000
"""So many positive, normal numbers has float32, and a probe needs one for each entry."""
_KERNELS = Path(__file__).parent / "kernels"
_BLOCK, _UNITS_A_THREAD = 256, 1000


class _ValueMap(NamedTuple):
    """For one packed array, as `scatter.h` describes it."""

    stream: Buffer
    units: Buffer
    sources: Buffer


def probe_values(count: int, dtype: np.dtype[Any]) -> Array:
    """The smallest normal numbers in order, which every conversion on the way to a packer keeps."""
    tiny = np.finfo(dtype).smallest_normal
    word = np.dtype(f"i{tiny.itemsize}")
    return np.asarray((np.arange(count, dtype=word) + tiny.view(word)).view(tiny.dtype), dtype)


def _entries_of(probe: Array) -> Array:
    """The inverse of `probe_values`."""
    tiny = np.finfo(probe.dtype).smallest_normal
    word = np.dtype(f"i{tiny.itemsize}")
    return (probe.real.view(word) - tiny.view(word)).astype(np.int32)  # type: ignore[no-any-return]


def _maps_of(
    loaded: LoadedProgram, pack: Callable[[Matrix], Sequence[Launch]], probe: Matrix
) -> list[_ValueMap]:
    """`pack` gives launches like those that were loaded, for any values."""

    def packed(matrix: Matrix) -> list[Array]:
        return [
            arg for each in pack(matrix) if all(each.grid) for arg in each.args if isinstance(arg, np.ndarray)
        ]

    dtype, device, maps = probe.dtype, loaded.device, []
    buffers = [arg for launch in loaded.launches for arg in launch.args if isinstance(arg, Buffer)]
    pairs = zip(buffers, packed(probe), packed(replace(probe, values=-probe.values)), strict=True)
    for buffer, positive, negative in pairs:
        if positive.dtype != np.uint8 or positive.ndim != 1 or positive.size % UNIT:
            continue
        numbers, negated = (
            each.view(dtype).reshape(-1, UNIT // dtype.itemsize) for each in (positive, negative)
        )
        with np.errstate(invalid="ignore"):
            is_value = (numbers.real > 0) & (numbers.real == -negated.real)
        sources = np.where(is_value, _entries_of(numbers), -1)
        if len(units := np.flatnonzero(is_value.any(axis=1)).astype(np.int32)):
            maps.append(_ValueMap(buffer, device.upload(units), device.upload(sources[units])))
    return maps


def _read(maps: Sequence[_ValueMap], device: Device, entries: Array, dtype: np.dtype[Any]) -> Array:
    """What the packed arrays hold now. `entries` has the probe's number for each value that is wanted."""

    def read(buffer: Buffer, dtype: Any, width: int = 1) -> Array:
        contents: Array = np.empty(buffer.nbytes // np.dtype(dtype).itemsize, dtype).reshape(-1, width)
        device.read(buffer, contents)
        return contents

    values: Array = np.empty(len(entries), dtype)
    width = UNIT // dtype.itemsize
    for each in maps:
        sources, units = read(each.sources, np.int32, width), read(each.units, np.int32)[:, 0]
        values[sources[sources >= 0]] = read(each.stream, dtype, width)[units][sources >= 0]
    return values[entries]


class Route(Operator):
    """Writes values into the programs of an operator and of its transpose, for as long as they keep those.

    Each member is an operator's programs, its way to pack one of them, and its form of the probe.
    """

    def __init__(
        self, members: Sequence[tuple[Mapping[Vectors, LoadedProgram], Packer, Matrix]], device: Device
    ) -> None:
        count, self._dtype = members[0][2].nnz, members[0][2].dtype
        super().__init__(Signature((ArrayParameter("data", dtype_of(self._dtype), (count,)),)), device)
        self.programs: list[list[Executable]] = [[*programs.values()] for programs, _, _ in members]
        self.readers: list[Callable[[], Array]] = []
        """For each member, a function that gives its values in CSR order."""
        self._maps: list[_ValueMap] = []
        for programs, pack, probe in members:
            maps = {key: _maps_of(loaded, partial(pack, key), probe) for key, loaded in programs.items()}
            self._maps += chain(*maps.values())
            self.readers.append(
                partial(_read, maps[ONE_VECTOR], device, _entries_of(probe.values), self._dtype)
            )

    def _build(self, key: None) -> Program:
        real, info = np.finfo(self._dtype).dtype, self._device.info
        macros: dict[str, int | str] = {"REAL": C_TYPES[real.char], "REAL_BYTES": real.itemsize}
        macros["COMPLEX"] = int(real != self._dtype)
        launches = []
        for each in self._maps:
            units = each.units.nbytes // 4
            if info.kind == "cpu":
                kernel = read_kernel(_KERNELS / "scatter.c", "scatter", "PPPiiP", macros)
                launches.append(Launch(kernel, (*each, units, min(info.units, 1 + units // _UNITS_A_THREAD))))
            else:
                block = min(_BLOCK, info.block_threads)
                kernel = read_kernel(_KERNELS / "scatter.cu", "scatter", "PPPiP", macros | {"BLOCK": block})
                launches.append(
                    Launch(kernel, (*each, units), ceil_div(each.sources.nbytes // 4, block), block)
                )
        return Program(self._signature, launches)

    def write(self, values: Any) -> None:
        """Products that are under way on any stream end first, and later ones see the new values."""
        self._device.synchronize()
        self._call((values,))
        self._device.synchronize()

    def _saved(self) -> NoReturn:
        raise TypeError("a route belongs to its operator, and is not saved")
