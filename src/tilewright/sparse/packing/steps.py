"""A step is what one kernel file does with one part: its parameters, its tables and its data."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.core.integers import ceil_div, ceil_pow2
from tilewright.core.program import Array
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.host import aligned_bytes, require_memory
from tilewright.sparse.graph.design import CODED_FORMS, CPU_LANES
from tilewright.sparse.graph.operators import WARP, Cpu, Gpu, Values
from tilewright.sparse.packing.native import UNIT
from tilewright.sparse.packing.part import Mode, Part
from tilewright.sparse.packing.tables import Table, table
from tilewright.sparse.problem import MAX_SIZE
from tilewright.tuning.task import Pruned

VALUE_FORMS = ("plain", "dictionary", "single", "float32")
"""In the order of `format.h`."""
_SUMS_PER_THREAD = 4
_REGISTER_BYTES = 512
_TINY_SIDE = 128


def is_tiny(rows: int, columns: int) -> bool:
    """Whether a matrix shares a general kernel, since compiling its own would hardly ever be repaid."""
    return max(rows, columns) <= _TINY_SIDE


@dataclass(frozen=True)
class Vectors:
    """How a kernel holds a row of X in SpMM: `group` threads take `item` numbers each. SpMV has 1 and 1."""

    item: int = 1
    group: int = 1

    @property
    def columns(self) -> int:
        return self.item * self.group


@dataclass(frozen=True, eq=False)
class Step:
    kernel: str
    macros: dict[str, int]
    tables: dict[str, Table]
    numbers: dict[str, int]
    blocks: int
    """On the CPU, the units of work that threads share."""
    costs: Array
    """The work of each block, in entries."""
    shared_bytes: int = 0
    packed: tuple[str, ...] = ()
    pack: Callable[[], tuple[Array, ...]] = tuple
    """Makes the arrays that `packed` names. Until then no entry has been copied."""


Stages = list[list[Step]]
"""The steps of a stage write different rows, and may run together; stages run in turn."""


@dataclass
class PackingContext:
    """What the steps of one plan share."""

    device: DeviceInfo
    execution: Gpu | Cpu
    rows: int
    columns: int
    dtype: np.dtype[Any]
    vectors: Vectors
    max_padding: float
    dictionary: Array | None
    fits_floats: bool
    """Whether the design has `values(float32)`, and those lose nothing."""
    partials: int = 0
    """Rows of scratch, which are the targets from `rows` on."""
    counters: int = 0

    @property
    def on_cpu(self) -> bool:
        return isinstance(self.execution, Cpu)

    @property
    def is_tiny(self) -> bool:
        return is_tiny(self.rows, self.columns)

    @property
    def item_bytes(self) -> int:
        return self.vectors.item * self.dtype.itemsize

    @property
    def threads(self) -> int:
        """The threads of a block."""
        return self.execution.block if isinstance(self.execution, Gpu) else 1

    @property
    def warps(self) -> int:
        return max(1, self.threads // WARP)

    def unroll(self, step_bytes: int) -> int:
        """The steps to keep in flight: as many as the design asks for, if the registers can hold them."""
        asked = self.execution.unroll if isinstance(self.execution, Gpu) else 1
        return max(1, min(asked, _REGISTER_BYTES // step_bytes))

    def lanes(self, ways: int) -> tuple[int, int]:
        """A slice's width in lanes, and its stack: the slots of each lane."""
        return (CPU_LANES * ways, 1) if self.on_cpu else (WARP // self.vectors.group, ways)

    def new_partials(self, count: int) -> int:
        """The target of the first of `count` new partial sums."""
        first, self.partials = self.rows + self.partials, self.partials + count
        if self.rows + self.partials > MAX_SIZE:
            raise Pruned(f"its rows and partial sums would be more than {MAX_SIZE:,}")
        return first

    def coding(self, part: Part, values: Values) -> tuple[bytes, Array]:
        """A `coding_t`, and the dictionary that it points to."""
        as_floats = values.form == "float32" and self.on_cpu
        if values.form not in CODED_FORMS:
            number_bytes = 4 if as_floats else self.dtype.itemsize
            dictionary, size = np.zeros(0, self.dtype), part.height * part.breadth * number_bytes
        else:
            assert self.dictionary is not None
            dictionary, size = self.dictionary, int(values.form == "dictionary")
        # A dictionary always has 256 entries, so that updated values fit in the same memory.
        codes, dictionary = len(dictionary) - 1, np.resize(dictionary, 256 if len(dictionary) else 0)
        return struct.pack("P4i", dictionary.ctypes.data, codes, size, as_floats, 0), dictionary

    def dictionary_or_floats(self, stream: Array, dictionary: Array, values: Values) -> Array:
        """What a kernel gets as its dictionary. On a GPU that may be the floats, as in `format.h`."""
        if values.form != "float32" or self.on_cpu:
            return dictionary
        require_memory(UNIT + len(stream) // 2, "the packed matrix")
        floats = np.zeros((UNIT + len(stream) // 2) // 4, np.float32)
        floats[:1].view(np.int32)[0] = not self.fits_floats
        # The stream's indices are converted too, and never read.
        with np.errstate(all="ignore"):
            floats[UNIT // 4 :] = stream.view(np.float64)
        return floats

    def output_macros(self, part: Part, targets: Array) -> dict[str, int]:
        """The macros that say how sums are written, and whether any goes to scratch."""
        partials = bool(len(targets)) and targets.max() >= self.rows
        return {"MODE": int(part.mode), "PARTIALS": int(partials)}


def place_tiles(units: Array) -> Array:
    """Where each tile starts, and the end."""
    offsets = np.concatenate([[0], np.cumsum(units, dtype=np.int64)])
    if offsets[-1] >= MAX_SIZE:
        raise Pruned(f"a packed part would pass {(UNIT << 31) >> 30} GiB")
    return offsets


def new_stream(offsets: Array) -> Array:
    require_memory(int(offsets[-1]) * UNIT, "the packed matrix")
    return aligned_bytes(int(offsets[-1]) * UNIT)


def combine(
    context: PackingContext, part: Part, firsts: Array, counts: Array | int, stride: int
) -> list[Step]:
    """A step that adds `counts` partial sums for each segment, from `firsts` on and `stride` apart."""
    targets = part.targets
    if part.height > 1:
        targets, firsts = (np.add.outer(each, np.arange(part.height)) for each in (targets, firsts))
        # The last row of blocks may reach past y.
        inside = (targets < context.rows) | (targets[:, :1] >= context.rows)
        counts = counts if isinstance(counts, int) else np.broadcast_to(counts[:, None], inside.shape)[inside]
        targets, firsts = targets[inside], firsts[inside]
    if not len(targets):
        return []
    longest, threads = int(np.max(counts)), context.threads // context.vectors.group
    ways = 1 if context.on_cpu else min(ceil_pow2(longest // 8 + 1), max(1, threads // 8))
    fills_device = len(targets) > _SUMS_PER_THREAD * threads * context.device.units
    each = _SUMS_PER_THREAD if ways == 1 and fills_device else 1
    size = 256 if context.on_cpu else threads // ways * each
    blocks = ceil_div(len(targets), size)
    macros = {"WAYS": ways, "EACH_THREAD": size if context.on_cpu else each}
    macros |= context.output_macros(part, targets)
    tables = {"outputs": table({"target": targets, "first": firsts, "count": counts})}
    numbers = {"output_count": len(targets), "stride": stride}
    costs = np.full(blocks, min(size, len(targets)) * (longest + 1))
    shared_bytes = context.threads * context.item_bytes if ways > 1 else 0
    return [Step("combine", macros, tables, numbers, blocks, costs, shared_bytes)]


def with_atomic_sums(context: PackingContext, part: Part) -> tuple[Stages, Part]:
    """Atomic sums only add, so a stage before them scales y by beta."""
    scaling = combine(context, part, np.zeros(part.segments, np.int32), 0, 0) if part.mode == Mode.SET else []
    return [scaling], replace(part, mode=Mode.ATOMIC)
