"""What the GPU kernels share: their view of the operands, the repacking before them and the sum after."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from tilewright.gemm.case import BASIC, Case, Tile, Variant
from tilewright.gemm.engines.engine import KERNELS, Engine, parts, rounded_up
from tilewright.gemm.problem import Problem
from tilewright.runtime.kernel import Kernel, Launch, Scratch

Macros = Mapping[str, int | str]

PARAMETERS = "packed_a packed_b partial m n k x_pitch y_pitch band direction splits a b c".split()  # noqa: SIM905
"""Of a main kernel, as in `gpu.h`."""
SIGNATURE = "PPPiiiiiiiiPPP"
_COPYING_THREADS = 256
_MOST_PARTIAL_BYTES = 1 << 28
_LAUNCH_SECONDS = 1.5e-6
# For a device that does not tell: bytes a second to one multiprocessor.
_UNIT_BANDWIDTH = 2e10


class Side(NamedTuple):
    """An input as a main kernel reads it."""

    argument: str
    along_k: bool
    lines: int
    pitch: int
    """Elements in a line, with any padding."""


@dataclass(frozen=True)
class View:
    """Z = X Y: the problem, or its transpose, after any repacking."""

    problem: Problem
    x: Side
    y: Side

    @property
    def repacked_bytes(self) -> int:
        repacked = (side for side in (self.x, self.y) if side.argument.startswith("packed"))
        return sum(side.lines * side.pitch for side in repacked) * self.problem.a.itemsize


def slowest(*limits: float) -> float:
    """About the largest: limits that overlap in time are never quite hidden."""
    return float(sum(limit**4 for limit in limits) ** 0.25)


def tile_count(problem: Problem, tile: Tile) -> int:
    return parts(problem.m, tile.m) * parts(problem.n, tile.n)


def padded_pitch(length: int, itemsize: int) -> int:
    """Lines start on cache lines, unless that would make them much longer."""
    return rounded_up(length, (128 if length * itemsize >= 512 else 16) // itemsize)


@cache
def view_of(problem: Problem, repacks: tuple[bool, bool], swapped: bool) -> View:
    a, b = (
        Side(f"packed_{name}", along_k, lines, padded_pitch(length, problem.a.itemsize))
        if repacked
        else Side(name, along_k, lines, length)
        for name, along_k, (lines, length), repacked in zip(
            "ab", (problem.a.by_row, not problem.b.by_row), problem.stored_shapes, repacks, strict=False
        )
    )
    return View(problem.transposed, b, a) if swapped else View(problem, a, b)


class GpuEngine(Engine):
    """Its parameter `split` cuts k into parts that are multiplied apart, and summed by a second kernel."""

    @abstractmethod
    def _main(self, view: View, case: Case) -> tuple[Macros, Launch]:
        """The kernel's own macros, and its launch with neither macros nor arguments."""

    @abstractmethod
    def _misfit(self, view: View, case: Case) -> str | None: ...

    @abstractmethod
    def _seconds(self, view: View, case: Case) -> float:
        """Of the main kernel, were memory no limit."""

    def _starting_seconds(self, view: View, case: Case) -> float:
        return _LAUNCH_SECONDS

    def _swaps(self, case: Case) -> bool:
        """Unless the kernel has a choice, so that Z lies by rows."""
        return not self.problem.c.by_row

    def _along_sides(self, case: Case, of_m: str, of_n: str) -> tuple[int, int]:
        """Two parameters in the kernel's terms."""
        options = self.options(case)
        return (options[of_n], options[of_m]) if self._swaps(case) else (options[of_m], options[of_n])

    def _seen(self, case: Case) -> tuple[View, Case]:
        """In the kernel's terms, as the abstract methods take them."""
        swapped = self._swaps(case)
        return view_of(self.problem, case.variant.repacks, swapped), case.transposed if swapped else case

    @property
    def shared_limit(self) -> int:
        return self.device.dynamic_shared_bytes or self.device.shared_bytes

    @property
    def too_much_shared(self) -> str:
        return f"its stages need more than the device's {self.shared_limit // 1024} KB of shared memory"

    def misfit(self, case: Case) -> str | None:
        splits = self.options(case)["split"]
        if not 1 <= splits <= parts(self.problem.k, case.l1.k):
            return "k has fewer L1 tiles than the parts it is split into"
        if splits > 1 and 4 * splits * self.problem.m * self.problem.n > _MOST_PARTIAL_BYTES:
            return f"the partial sums of its split would pass {_MOST_PARTIAL_BYTES >> 20} MB"
        if tile_count(self.problem, case.l1) * splits >= 1 << 30:
            return "it has too many tiles for one launch"
        view, seen = self._seen(case)
        if 2 * view.repacked_bytes > self.device.memory:
            return "its repacked operands would fill half the device's memory"
        return self._misfit(view, seen)

    def estimate(self, case: Case) -> float:
        problem, splits = self.problem, self.options(case)["split"]
        bandwidth = 0.9 * self.device.peak_bandwidth or _UNIT_BANDWIDTH * self.device.units
        view, seen = self._seen(case)
        seconds = slowest(self._seconds(view, seen), sum(problem.nbytes) / bandwidth)
        seconds += self._starting_seconds(view, seen)
        if any(case.variant.repacks):
            seconds += _LAUNCH_SECONDS + 2 * view.repacked_bytes / bandwidth
        if splits > 1:
            seconds += _LAUNCH_SECONDS + 8 * splits * problem.m * problem.n / bandwidth
        return seconds

    def launches(self, case: Case) -> list[Launch]:
        problem, splits = self.problem, self.options(case)["split"]
        view, seen = self._seen(case)
        overlap = self.device.kind == "cuda" and self.device.capability >= 90
        types: Macros = {
            "CAPABILITY": self.device.capability,
            "OVERLAP": int(overlap),
            "INPUT": problem.a.dtype.upper(),
            "OUTPUT": problem.c.dtype.upper(),
        }
        own, main = self._main(view, seen)
        macros = {
            **types,
            **dict(zip(("TILE_M", "TILE_N", "TILE_K"), seen.l1, strict=True)),
            "STEP_K": case.l0_k,
            "X": view.x.argument,
            "Y": view.y.argument,
            "X_ALONG_K": int(view.x.along_k),
            "Y_ALONG_K": int(view.y.along_k),
            **({"Z": "partial", "OUTPUT": "FP32"} if splits > 1 else {"Z": "c"}),
            **own,
        }
        packed, before = self._repacking(case.variant, types)
        partial = Scratch(4 * splits * problem.m * problem.n * (splits > 1))
        sizes = view.problem.m, view.problem.n, problem.k, view.x.pitch, view.y.pitch
        main = replace(
            main,
            kernel=replace(main.kernel, macros=tuple(sorted(macros.items()))),
            args=(*packed, partial, *sizes, *seen.swizzle, splits),
        )
        after = []
        if splits > 1:
            size = problem.m * problem.n
            after = [self._copying("sum_splits", "Pqi", types, (partial, size, splits), size)]
        return [replace(launch, overlap=overlap) for launch in (*before, main, *after)]

    def _repacking(self, variant: Variant, types: Macros) -> tuple[list[Scratch], list[Launch]]:
        view, itemsize = view_of(self.problem, variant.repacks, False), self.problem.a.itemsize
        a, b = (
            (side.lines * does, shape[1], side.pitch)
            for side, shape, does in zip(
                (view.x, view.y), self.problem.stored_shapes, variant.repacks, strict=False
            )
        )
        packed = [Scratch(lines * pitch * itemsize) for lines, _, pitch in (a, b)]
        if not any(variant.repacks):
            return packed, []
        a_blocks = parts(packed[0].nbytes // 16, self._copying_threads)
        threads = a_blocks * self._copying_threads + packed[1].nbytes // 16
        return packed, [self._copying("repack", "PPiiiiiii", types, (*packed, a_blocks, *a, *b), threads)]

    @property
    def _copying_threads(self) -> int:
        return min(_COPYING_THREADS, self.device.block_threads)

    def _copying(
        self, name: str, leading: str, types: Macros, args: tuple[Scratch | int, ...], threads: int
    ) -> Launch:
        block = self._copying_threads
        kernel = Kernel.from_file(KERNELS / f"{name}.cu", name, f"{leading}PPP", {**types, "THREADS": block})
        return Launch(kernel, args, parts(threads, block), block)

    def _suits(self, variant: Variant) -> bool:
        """Whether it repacks just the operands whose lines are not aligned; else a few cases will do."""
        unaligned = tuple(
            bool(length * self.problem.a.itemsize % 16) for _, length in self.problem.stored_shapes[:2]
        )
        return variant.repacks == unaligned if any(unaligned) else variant.kind == BASIC

    def _best(self, cases: Iterable[Case], count: int) -> list[Case]:
        return sorted((case for case in dict.fromkeys(cases) if not self.misfit(case)), key=self.estimate)[
            :count
        ]

    def _splits(self, tile: Tile, blocks: int) -> set[int]:
        """1, and the splits that make about this many blocks."""
        most = min(
            blocks // tile_count(self.problem, tile),
            self.problem.k // (2 * tile.k),
        )
        return {1, max(most, 1), max(most // 2, 1)}

    def _swizzled(self, case: Case) -> Iterator[Case]:
        """The order matters once the tiles do not all run together."""
        rows, columns = parts(self.problem.m, case.l1.m), parts(self.problem.n, case.l1.n)
        yield case
        if rows * columns > self.device.units and min(rows, columns) > 1:
            for direction, count in enumerate((rows, columns)):
                for band in sorted({min(band, count) for band in (4, 8, 16)}):
                    yield replace(case, swizzle=(band, direction))


class BlockEngine(GpuEngine):
    """A kernel with a block for each job, and several blocks on a multiprocessor."""

    def _blocks(self, view: View, case: Case) -> int:
        return tile_count(view.problem, case.l1) * self.options(case)["split"]

    def _launch(self, view: View, case: Case, threads: int, shared_bytes: int) -> Launch:
        kernel = Kernel.from_file(KERNELS / f"{self.name}.cu", "gemm", SIGNATURE, {})
        return Launch(kernel, (), self._blocks(view, case), threads, shared_bytes)

    def _rounds(self, view: View, case: Case, cycles_a_k: float, threads: int, busy_threads: int) -> float:
        """Seconds, where a multiprocessor needs `busy_threads` to hide its waits."""
        each = parts(self._blocks(view, case), self.device.units)
        steps = parts(parts(view.problem.k, case.l1.k), self.options(case)["split"])
        starved = max(1.0, busy_threads / (each * threads))
        step = max(each * case.l1.k * cycles_a_k * math.sqrt(starved), 500)
        return (steps * step + each * case.l1.m * case.l1.n / 8) / 1.6e9
