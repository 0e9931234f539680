"""A solve's loop as one persistent kernel, which keeps the matrix and the vectors in shared memory.

An iteration then costs three trips between blocks, where launches cost four kernels.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from tilewright.core.errors import DeviceError
from tilewright.core.integers import round_up
from tilewright.core.program import Kernel, Launch, Scratch
from tilewright.linalg.launches import MAX_SUMS, Vectors
from tilewright.linalg.layout import Layout, steps_of
from tilewright.linalg.methods import Method, Product
from tilewright.linalg.partition import Partition, partition
from tilewright.linalg.state import STATE_BYTES
from tilewright.runtime.device import Device, DeviceInfo
from tilewright.runtime.templates import kernel_template
from tilewright.sparse.operator import SparseOperator

Loop = Literal["launches", "renumbered", "block", "cluster", "grid"]
"""What runs the iterations.

That is a launch for each pass, with the unknowns as given or renumbered; or one kernel of a block, a
cluster or the whole GPU.
"""
LOOPS: tuple[Loop, ...] = get_args(Loop)
MAX_ROUNDS = 2048
"""Of one launch, after which Python can hear Ctrl-C."""

_TEMPLATE = Path(__file__).parent / "kernels" / "persistent.cu.j2"
_CLUSTER_BLOCKS = 8
_MAX_STATIC_SHARED_BYTES = 47 << 10
# Measured on an H100: an iteration of cg with nothing to do; each block; each entry and row of a block.
_IDLE_SECONDS = {"launches": 5.3e-6, "block": 0.9e-6, "cluster": 2.7e-6, "grid": 3.6e-6}
_BLOCK_SECONDS, _ENTRY_SECONDS, _ROW_SECONDS = 1.4e-8, 1.4e-10, 1e-9
# What one multiprocessor reads from the L2 cache, in bytes a second.
_CACHE_BANDWIDTH = 3e10
_MAX_SLOWDOWN = 2


def block_counts(loop: Loop, device: DeviceInfo) -> list[int]:
    """None if the device cannot run that kernel. OpenCL does not promise that blocks run at the same time."""
    capability = device.capability if device.kind == "cuda" else 0
    if loop == "cluster" and capability >= 90:
        return [_CLUSTER_BLOCKS]
    if loop == "grid" and capability >= 70:
        return [*range(32, device.units, 32), device.units]
    return [1] if loop == "block" and device.block_threads >= 32 else []


def _shared_bytes(device: DeviceInfo) -> int:
    return device.dynamic_shared_bytes or min(device.shared_bytes - 1024, _MAX_STATIC_SHARED_BYTES)


class Job(NamedTuple):
    """What the speed of a loop depends on."""

    method: Method
    vectors: Vectors
    restart: int
    entries: int

    def seconds(self, loop: Loop, blocks: int) -> float:
        """Roughly those of an iteration; infinite if the vectors would not fit."""
        vectors, device, size = self.vectors, self.vectors.device, self.vectors.dtype.itemsize
        if loop == "launches":
            moved = self.entries * (size + 4) + (10 + self.restart) * vectors.nbytes
            return _IDLE_SECONDS[loop] + device.rough_seconds(moved)
        # Two vectors' worth is left for the halos.
        room = blocks * _shared_bytes(device) - (6 + len(self.method.vectors) + self.restart) * vectors.nbytes
        spilled = max(self.entries * (size + 2) - room, 0)
        if room < 0 or spilled > device.cache_bytes / 2:
            return math.inf
        work = self.entries * _ENTRY_SECONDS + vectors.size * (1 + self.restart / 10) * _ROW_SECONDS
        return _IDLE_SECONDS[loop] + blocks * _BLOCK_SECONDS + (work + spilled / _CACHE_BANDWIDTH) / blocks

    def blocks(self, loop: Loop) -> int:
        """The count that is likely to be fastest, or else to fit; 0 if the device cannot run the loop."""
        counts = block_counts(loop, self.vectors.device)[::-1]
        return min(counts, key=lambda blocks: self.seconds(loop, blocks), default=0)

    def loops(self) -> list[Loop]:
        """Those that are worth trying, the likeliest first. A persistent kernel may yet prove not to fit."""
        possible = [loop for loop in LOOPS if loop == "launches" or self.blocks(loop)]
        seconds = {loop: self.seconds(loop, self.blocks(loop)) for loop in possible}
        limit = _MAX_SLOWDOWN * min(seconds.values())
        return [
            loop
            for loop in sorted(seconds, key=seconds.__getitem__)
            if loop == "launches" or seconds[loop] < limit
        ]


class PersistentLoop:
    """Call it with the most iterations to run. It follows the operator's values."""

    def __init__(self, device: Device, launch: Launch, mirror: object) -> None:
        self._device, self._program, self._mirror = device, device.prepare([launch]), mirror

    def __call__(self, rounds: int) -> None:
        self._program(self._device.stream, rounds)


def persistent_loop(loop: Loop, layout: Layout, op: SparseOperator) -> PersistentLoop | None:
    """None if the vectors do not fit in shared memory, or the GPU cannot hold all the blocks at once."""
    vectors, matrix, device = layout.vectors, op._held, op._device
    blocks = Job(layout.method, vectors, layout.restart, matrix.nnz).blocks(loop)
    parts = partition(matrix.indptr, matrix.indices, blocks, vectors.block, bool(device.info.capability))
    if (launching := _Launching(loop, layout, parts)).least_bytes > _shared_bytes(device.info):
        return None
    mirror = op._mirror(parts.sources)
    made = PersistentLoop(device, launching.launch(mirror.buffer), mirror)
    try:
        # A process may have been given only some of the multiprocessors, which no attribute tells.
        made(0)
    except DeviceError:
        if blocks == 1:
            raise
        return None
    return made


class _Launching:
    """The kernel for a method and a partition, and the shared memory that it needs."""

    def __init__(self, loop: Loop, layout: Layout, parts: Partition) -> None:
        self._loop, self._layout, self._parts, vectors = loop, layout, parts, layout.vectors
        self._steps = steps_of(layout.method.iteration, layout.preconditioner)
        self._owned = [name for name in layout.memory if name != "b" and name not in layout.aliases]
        sources = (step.source for step in self._steps if isinstance(step, Product))
        self._multiplied = {layout.aliases.get(name, name) for name in sources}
        rows, halo, exports, slices, entries = parts.counts
        size, self._max_exports = vectors.dtype.itemsize, int(exports.max())
        sum_bytes = max(layout.groups, 1) * MAX_SUMS * vectors.scalar_bytes
        # Half of a letter is its tag.
        self._mail_bytes = 2 * (len(self._steps) * sum_bytes + self._max_exports * size)
        sizes = dict.fromkeys(self._multiplied, (rows + halo) * size)
        sizes["basis"] = layout.restart * rows * size
        if layout.restart:
            sizes["small"] = layout.memory["small"].nbytes
        pieces: Sequence[Any] = [
            STATE_BYTES,
            self._mail_bytes if loop == "cluster" else 0,
            max(MAX_SUMS * vectors.scalar_bytes * vectors.terms, sum_bytes),
            sum_bytes,
            4 * halo,
            2 * exports,
            16 * slices,
            *(sizes.get(name, rows * size) for name in self._owned),
        ]
        needed = sum(round_up(each, 16) for each in pieces)
        self.least_bytes = int(np.max(needed))
        self._wanted_bytes = int(np.max(needed + entries * (size + 2)))

    def launch(self, values: Any) -> Launch:
        """A call adds the rounds."""
        layout, parts, vectors = self._layout, self._parts, self._layout.vectors
        blocks, most = len(parts.firsts) - 1, _shared_bytes(vectors.device)
        source = kernel_template(_TEMPLATE).render(
            steps=self._steps, owned=self._owned, multiplied=self._multiplied, aliases=layout.aliases
        )
        macros = vectors.pass_macros(layout.preconditioner) | {
            "OVERLAP": 0,
            "BLOCKS": blocks,
            "CLUSTER": int(self._loop == "cluster"),
            "SHARED_BYTES": most,
        }
        tables = parts.firsts, parts.order, parts.halos, parts.exports, parts.slices, parts.columns
        mail = Scratch(16 + (blocks * self._mail_bytes if self._loop == "grid" else 0))
        pointers = *tables, values, mail, layout.record, *(layout.memory[name] for name in self._owned)
        kernel = Kernel(source, "iterate", "P" * len(pointers) + "iiiii", tuple(sorted(macros.items())))
        shared_bytes = min(self._wanted_bytes, most)
        args = *pointers, layout.stride, layout.restart, self._max_exports, shared_bytes
        return Launch(kernel, args, blocks, vectors.block, shared_bytes, cooperative=self._loop == "grid")
