"""New values written straight into a packed matrix, through a map of where each entry lies.

The packers know nothing of the map. It is found by packing a *probe*, whose values are the entries' own
numbers, and its negative: the two differ just where values are stored.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tilewright.core.dtypes import dtype_of
from tilewright.core.integers import ceil_div
from tilewright.core.program import Array, Buffer, Kernel, Launch, Program
from tilewright.core.signature import ArrayParameter, Signature
from tilewright.operators.operator import Operator
from tilewright.runtime.cpu import C_TYPES
from tilewright.runtime.device import Device, DeviceInfo, Executable, LoadedProgram
from tilewright.runtime.sources import read_kernel
from tilewright.sparse.graph.design import Design
from tilewright.sparse.packing.native import UNIT
from tilewright.sparse.packing.plan import ONE_VECTOR
from tilewright.sparse.packing.steps import Vectors
from tilewright.sparse.problem import Matrix

Packer = Callable[[Vectors, Matrix], Sequence[Launch]]
MAX_ENTRIES = 0x7F000000
"""So many positive, normal numbers has float32, and a probe needs one for each entry."""
_KERNELS = Path(__file__).parent / "kernels"
_BLOCK, _UNITS_A_THREAD = 256, 1000
_NEARBY_VALUES = 8192


class ValueMap(NamedTuple):
    """For one packed array, as `scatter.h` describes it. Each is an array, or its buffer on a device."""

    stream: Any
    units: Any
    sources: Any
    flag: Any = None
    """If the stream holds two triangles, the word that says whether they differ. See `scatter.cu`."""


class Mirror:
    """An operator's values in another order, in a buffer on its device. `sources` is as in `scatter.h`."""

    def __init__(self, sources: Array, dtype: np.dtype[Any], device: Device) -> None:
        self._size, self._width, self._dtype, self._device = (
            len(sources),
            UNIT // dtype.itemsize,
            dtype,
            device,
        )
        self._sources = np.pad(sources, (0, -len(sources) % self._width), constant_values=-1)
        self.buffer = device.allocate(len(self._sources) * dtype.itemsize)

    def write(self, values: Array) -> None:
        self._device.write(self.buffer, np.where(self._sources < 0, 0, values[self._sources]))

    def read(self) -> Array:
        self._device.read(self.buffer, found := np.empty(self._size, self._dtype))
        # Padding is -0.
        found += 0
        return found

    def value_map(self, probe: Matrix) -> ValueMap:
        units = np.arange(len(self._sources) // self._width, dtype=np.int32)
        return ValueMap(self.buffer, units, np.append(_entries_of(probe.values), np.int32(-1))[self._sources])


class Member(NamedTuple):
    """An operator that a route writes to."""

    programs: Mapping[Vectors, LoadedProgram]
    mirrors: Sequence[Mirror]
    pack: Packer
    probe: Matrix
    """In the operator's own form."""
    design: Design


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


def constants_of(launches: Sequence[Launch]) -> list[Any]:
    """The packed arrays that they read, on the host or on a device."""
    arguments = (arg for each in launches if all(each.grid) for arg in each.args)
    return [arg for arg in arguments if isinstance(arg, np.ndarray | Buffer)]


def maps_of(
    launches: Sequence[Launch], pack: Callable[[Matrix], Sequence[Launch]], probe: Matrix, twins: bool = False
) -> tuple[list[ValueMap], list[Any]]:
    """The maps; and a GPU's copies of the values as floats, which new values put out of date.

    `pack` gives launches like those, for any values. `twins` is for a GPU's two triangles.
    """
    dtype, maps, floats, constants = probe.dtype, [], [], constants_of(launches)
    packed = (constants_of(pack(replace(probe, values=values))) for values in (probe.values, -probe.values))
    for stream, *both in zip(constants, *packed, strict=True):
        if both[0].dtype == np.float32 != dtype:
            floats.append(stream)
        if both[0].dtype != np.uint8 or both[0].ndim != 1 or both[0].size % UNIT:
            continue
        numbers, negated = (each.view(dtype).reshape(-1, UNIT // dtype.itemsize) for each in both)
        with np.errstate(invalid="ignore"):
            is_value = (numbers.real > 0) & (numbers.real == -negated.real)
        if len(units := np.flatnonzero(is_value.any(axis=1)).astype(np.int32)):
            sources, count = np.where(is_value, _entries_of(numbers), -1)[units], len(units) // (1 + twins)
            # Else a format such as diagonals would go over all the values once for each of its parts.
            order = np.argsort(sources[:count].max(axis=1) // _NEARBY_VALUES, kind="stable")
            order = np.append(order, order + count) if twins else order
            maps.append(ValueMap(stream, units[order], sources[order], constants[1] if twins else None))
    return maps, floats


def launches_of(
    maps: Sequence[ValueMap], floats: Sequence[Any], dtype: np.dtype[Any], device: DeviceInfo
) -> list[Launch]:
    """For what `maps_of` returns. A call adds the values."""
    real, block = np.finfo(dtype).dtype, min(_BLOCK, device.block_threads)
    macros: dict[str, int | str] = {"REAL": C_TYPES[real.char], "REAL_BYTES": real.itemsize}
    macros["COMPLEX"] = int(real != dtype)

    def on_gpu(entry: str, codes: str, twins: bool) -> Kernel:
        return read_kernel(
            _KERNELS / "scatter.cu", entry, codes, macros | {"BLOCK": block, "TWINS": int(twins)}
        )

    launches = [Launch(on_gpu("set_flag", "PiP", False), (each, 1)) for each in floats]
    for *arrays, flag in maps:
        units, numbers = arrays[1].nbytes // 4, arrays[2].nbytes // 4
        if device.kind == "cpu":
            kernel = read_kernel(_KERNELS / "scatter.c", "scatter", "PPPiiP", macros)
            launches.append(Launch(kernel, (*arrays, units, min(device.units, 1 + units // _UNITS_A_THREAD))))
        elif flag is None:
            kernel = on_gpu("scatter", "PPPiP", False)
            launches.append(Launch(kernel, (*arrays, units), ceil_div(numbers, block), block))
        else:
            kernel = on_gpu("scatter", "PPPiPP", True)
            launches.append(Launch(on_gpu("set_flag", "PiP", True), (flag, 0)))
            launches.append(Launch(kernel, (*arrays, units // 2, flag), ceil_div(numbers // 2, block), block))
    return launches


def diagonal_sources(matrix: Matrix) -> Array:
    """For a `Mirror`."""
    numbered = replace(matrix, values=np.arange(1, matrix.nnz + 1, dtype=np.int32))
    return np.asarray(numbered.as_scipy().diagonal() - 1)


def _read(maps: Sequence[ValueMap], device: Device, entries: Array, dtype: np.dtype[Any]) -> Array:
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
    """Writes values into the programs of an operator and of its transpose, for as long as they keep those."""

    def __init__(self, members: Sequence[Member], device: Device) -> None:
        count, self._dtype = members[0].probe.nnz, members[0].probe.dtype
        super().__init__(Signature((ArrayParameter("data", dtype_of(self._dtype), (count,)),)), device)
        self.programs: list[list[Executable]] = [[*each.programs.values()] for each in members]
        self.readers: list[Callable[[], Array]] = []
        """For each member, a function that gives its values in CSR order."""
        self._maps: list[ValueMap] = []
        self._floats: list[Buffer] = []
        for programs, mirrors, pack, probe, design in members:
            self._added([each.value_map(probe) for each in mirrors])
            for key, each in programs.items():
                twins = key == ONE_VECTOR and "symmetric" in design.value_forms
                maps, floats = maps_of(each.launches, partial(pack, key), probe, twins)
                maps = self._added(maps)
                self._floats += floats
                if key == ONE_VECTOR:
                    self.readers.append(partial(_read, maps, device, _entries_of(probe.values), self._dtype))

    def _added(self, maps: Sequence[ValueMap]) -> list[ValueMap]:
        upload = self._device.upload
        uploaded = [each._replace(units=upload(each.units), sources=upload(each.sources)) for each in maps]
        self._maps += uploaded
        return uploaded

    def _build(self, key: None) -> Program:
        return Program(self._signature, launches_of(self._maps, self._floats, self._dtype, self._device.info))

    def write(self, values: Any) -> None:
        """Products that are under way on any stream end first, and later ones see the new values."""
        self._device.synchronize()
        self._call((values,))
        self._device.synchronize()

    def _saved(self) -> NoReturn:
        raise TypeError("a route belongs to its operator, and is not saved")
