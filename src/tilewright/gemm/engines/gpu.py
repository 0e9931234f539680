"""What the GPU engines share: repacking before their kernel, finishing after it, and a model of both."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from tilewright.core.integers import ceil_div
from tilewright.core.program import Launch, Scratch
from tilewright.gemm.engines.case import Case, Kind, Repacks, Tile, Variant
from tilewright.gemm.engines.engine import KERNELS, Engine
from tilewright.gemm.engines.view import View, view_of
from tilewright.gemm.problem import KernelArguments
from tilewright.runtime.sources import read_kernel

Macros = Mapping[str, int | str]

PARAMETERS = [
    *["packed_a", "packed_b", "partial", "workspace", "row_scales"],
    *["width", "k", "groups", "band", "direction", "splits"],
    *KernelArguments._fields,
]
"""The parameters of a main kernel, as in `gpu.h`."""
_COPYING_THREADS = 256
MAX_PARTIAL_BYTES = 1 << 28
MAX_BLOCKS_PER_UNIT = 8
_LAUNCH_SECONDS = 1.5e-6
# The first launch takes this much longer, since it follows a kernel that it cannot overlap.
_START_SECONDS = 7e-7
# Bytes a second for each multiprocessor, if the device does not report its bandwidth.
_UNIT_BANDWIDTH = 2e10


def soft_max(*limits: float) -> float:
    """A little more than the largest, since work that overlaps in time is never hidden completely."""
    return float(sum(limit**4 for limit in limits) ** 0.25)


class GpuEngine(Engine):
    """The option `split` cuts k into parts that are multiplied apart, and summed by a finishing kernel.

    That kernel also writes a C in a blocked layout. k gets more parts than `split` if fewer could overflow.
    """

    @abstractmethod
    def _main(self, view: View, case: Case) -> tuple[Macros, Launch]:
        """The kernel's own macros, and its launch with neither macros nor arguments."""

    @abstractmethod
    def _prune_reason(self, view: View, case: Case) -> str | None: ...

    @abstractmethod
    def _seconds(self, view: View, case: Case) -> float:
        """The main kernel's time, if memory bandwidth were unlimited."""

    def _workspace(self, view: View, main: Launch) -> tuple[Scratch, list[Launch]]:
        """The main kernel's `workspace`, and the launches that fill it."""
        return Scratch(0), []

    def _swaps(self, case: Case) -> bool:
        """Whether the kernel computes the transposed product. By default it does so to write Z by rows."""
        return not self.problem.c.by_row

    def _in_kernel_order(self, case: Case, of_m: str, of_n: str) -> tuple[int, int]:
        """The options for m and for n, exchanged if the kernel computes the transposed product."""
        options = self.options(case)
        return (options[of_n], options[of_m]) if self._swaps(case) else (options[of_m], options[of_n])

    def _kernel_view(self, case: Case) -> tuple[View, Case]:
        """The problem and the case as the kernel sees them, which is how the abstract methods take them."""
        key = case.variant.repacks, self._swaps(case)
        view = self._views.get(key) or self._views.setdefault(key, view_of(self.problem, *key))
        return view, case.transposed if view.swapped else case

    @cached_property
    def _views(self) -> dict[tuple[Repacks, bool], View]:
        """A space asks for thousands, and `view_of` hashes the whole problem for each."""
        return {}

    def _split_step(self, case: Case) -> int:
        """The length by which the parts of a split k may differ."""
        return case.l1.k

    def _split_count(self, case: Case) -> int:
        needed = self.problem.min_splits(self._split_step(case)) if self.problem.needs_wide_sums else 1
        return max(self.options(case)["split"], needed)

    def _writes_c(self, case: Case) -> bool:
        """Whether the main kernel writes C itself, so that no finishing kernel is needed."""
        return self._split_count(case) == 1 and not self.problem.c.blocked

    @cached_property
    def _source_view(self) -> View:
        """The problem as given: neither repacked nor transposed."""
        return view_of(self.problem, (False, False), False)

    @property
    def _main_codes(self) -> str:
        return f"PPPPPiiiiii{self.problem.call_codes}"

    @property
    def _mma_k(self) -> int:
        """The k of one tensor core instruction."""
        return 32 // self.problem.a.itemsize

    @property
    def shared_limit(self) -> int:
        return self.device.dynamic_shared_bytes or self.device.shared_bytes

    @property
    def shared_limit_reason(self) -> str:
        return f"its stages need more than the device's {self.shared_limit // 1024} KB of shared memory"

    def prune_reason(self, case: Case) -> str | None:
        splits = self.options(case)["split"]
        if splits > 1 and self.problem.grouped:
            return "a grouped product cannot split k"
        if not 1 <= splits <= ceil_div(self.problem.k, case.l1.k):
            return "k has fewer L1 tiles than the parts it is split into"
        if splits > 1 and 4 * splits * self.problem.m * self.problem.n > MAX_PARTIAL_BYTES:
            return f"the partial sums of its split would pass {MAX_PARTIAL_BYTES >> 20} MB"
        jobs_per_tile = 2 if self.problem.grouped else self._split_count(case)
        if self._source_view.tiles(*case.l1[:2]) * jobs_per_tile >= 1 << 30:
            return "it has too many tiles for one launch"
        view, seen = self._kernel_view(case)
        if 2 * view.repacked_bytes > self.device.memory:
            return "its repacked operands would fill half the device's memory"
        return self._prune_reason(view, seen)

    def estimate(self, case: Case) -> float:
        problem, splits = self.problem, self._split_count(case)
        bandwidth = 0.85 * self.device.peak_bandwidth or _UNIT_BANDWIDTH * self.device.units
        view, seen = self._kernel_view(case)
        memory_seconds = sum(problem.nbytes) / bandwidth
        seconds = soft_max(self._seconds(view, seen), memory_seconds)
        seconds += _LAUNCH_SECONDS + _START_SECONDS
        if view.repacked_bytes:
            seconds += _LAUNCH_SECONDS + 2 * view.repacked_bytes / bandwidth
        if not self._writes_c(case):
            seconds += _LAUNCH_SECONDS + 8 * splits * problem.m * problem.n / bandwidth
        return seconds

    def launches(self, case: Case) -> list[Launch]:
        problem, splits = self.problem, self._split_count(case)
        view, seen = self._kernel_view(case)
        overlap = self.device.can_overlap
        shared: Macros = {
            "CAPABILITY": self.device.capability,
            "OVERLAP": int(overlap),
            **self._problem_macros,
            "X_TYPE": view.problem.a.dtype.upper(),
            "Y_TYPE": view.problem.b.dtype.upper(),
            "OUTPUT": problem.c.dtype.upper(),
        }
        writes_c = self._writes_c(case)
        sum_type = "INT32" if problem.integer else "FP32"
        unfinished: Macros = {"Z": "partial", "OUTPUT": sum_type, "EPILOGUE": 0}
        own, main = self._main(view, seen)
        macros = {
            **shared,
            **dict(zip(("TILE_M", "TILE_N", "TILE_K"), seen.l1, strict=True)),
            "STEP_K": case.l0_k,
            "SWAP": int(view.swapped),
            "X": view.x.argument,
            "Y": view.y.argument,
            **view.x.layout("X"),
            **view.y.layout("Y"),
            **({"Z": "c"} if writes_c else unfinished),
            **own,
        }
        main = replace(main, kernel=replace(main.kernel, macros=tuple(sorted(macros.items()))))
        if writes_c:
            main = replace(main, kernel=self._with_epilogue(main.kernel))
        packed, repacking = self._repacking(case.variant, shared)
        row_scales = Scratch(4 * problem.m if problem.activations else 0)
        if problem.activations:
            repacking.append(self._quantizing_launch(packed[0], row_scales, shared))
        workspace, preparing = self._workspace(view, main)
        partial = Scratch(0 if writes_c else 4 * splits * problem.m * problem.n)
        sizes = problem.n, problem.k, problem.groups
        main = replace(main, args=(*packed, partial, workspace, row_scales, *sizes, *seen.swizzle, splits))
        after = [] if writes_c else [self._finishing_launch(partial, row_scales, splits, shared)]
        return [replace(launch, overlap=overlap) for launch in (*repacking, *preparing, main, *after)]

    def _repacking(self, variant: Variant, shared: Macros) -> tuple[list[Scratch], list[Launch]]:
        problem, before = self.problem, self._source_view
        after = view_of(problem, variant.repacks, False)
        packed = [Scratch(side.repacked_bytes) for side in (after.x, after.y)]
        if not any(variant.repacks):
            return packed, []
        # A thread copies 16 bytes. An operand that is transposed needs threads for a multiple of 32 lines.
        a_threads, b_threads = (
            (copy.nbytes + 31 * side.storage.length * problem.a.itemsize) // 16 if repacks else 0
            for side, copy, repacks in zip((after.x, after.y), packed, variant.repacks, strict=True)
        )
        a_blocks = ceil_div(a_threads, self._copying_threads)
        layouts = before.x.layout("A") | before.y.layout("B")
        layouts |= after.x.layout("PACKED_A") | after.y.layout("PACKED_B")
        args: tuple[Scratch | int, ...] = (*packed, a_blocks, problem.n, problem.k, problem.groups)
        threads = a_blocks * self._copying_threads + b_threads
        return packed, [self._copying("repack", "PPiiii", {**shared, **layouts}, args, threads)]

    def _quantizing_launch(self, packed_a: Scratch, row_scales: Scratch, shared: Macros) -> Launch:
        problem, vector = self.problem, 1 if self.problem.k % 8 else 8
        # A few rows are spread thin for the sake of latency.
        most = min(1024 if problem.m <= self.device.units else 256, self.device.block_threads)
        threads = min(max(1 << (ceil_div(problem.k, vector) - 1).bit_length(), 32), most)
        macros = {**shared, "VECTOR": vector, "THREADS": threads}
        kernel = read_kernel(KERNELS / "quantize.cu", "quantize", f"PPii{problem.call_codes}", macros)
        pitch = self._source_view.x.storage.length
        return Launch(kernel, (packed_a, row_scales, problem.k, pitch), problem.m, threads)

    def _finishing_launch(self, partial: Scratch, row_scales: Scratch, splits: int, shared: Macros) -> Launch:
        c, storage = self.problem.c, self.problem.storages[2]
        macros = {**shared, "SWAP": int(not c.by_row), "C_GROUP": 0}
        macros["WIDE_SUMS"] = int(self.problem.needs_wide_sums)
        if c.blocked:
            macros |= {
                "C_GROUP": storage.group,
                "C_UNIT": storage.piece,
                "C_PIECES_FIRST": int(c.pieces_first),
            }
        launch = self._copying(
            "finish_planes", "PPii", macros, (partial, row_scales, self.problem.n, splits), storage.size
        )
        return replace(launch, kernel=self._with_epilogue(launch.kernel))

    @property
    def _copying_threads(self) -> int:
        return min(_COPYING_THREADS, self.device.block_threads)

    def _copying(
        self, name: str, leading: str, macros: Macros, args: tuple[Scratch | int, ...], threads: int
    ) -> Launch:
        block = self._copying_threads
        kernel = read_kernel(
            KERNELS / f"{name}.cu", name, leading + self.problem.call_codes, {**macros, "THREADS": block}
        )
        return Launch(kernel, args, ceil_div(threads, block), block)

    def _is_natural(self, variant: Variant) -> bool:
        """Whether it repacks exactly the operands that are slow to read. Other variants get few cases."""
        awkward = tuple(
            not side.operand.blocked
            and (side.vector(16) * side.operand.itemsize < 16 or (self.problem.is_8_bit and not side.along_k))
            for side in (self._source_view.x, self._source_view.y)
        )
        return variant.repacks == awkward and (any(awkward) or variant.kind is not Kind.OPTIMIZED)

    def _best(self, cases: Iterable[Case], count: int) -> list[Case]:
        runnable = (case for case in dict.fromkeys(cases) if not self.prune_reason(case))
        return sorted(runnable, key=self.estimate)[:count]

    def _splits(self, tile: Tile, blocks: int) -> set[int]:
        """1, and the counts of parts of k that make about this many blocks, or half as many."""
        if self.problem.grouped:
            return {1}
        most = min(blocks // self._source_view.tiles(tile.m, tile.n), self.problem.k // (2 * tile.k))
        # A case with a smaller split would run as the one with 1 does.
        needed = self.problem.min_splits(tile.k)
        return {1, *(count for count in (most, most // 2) if count > needed)}

    def _swizzle_variants(self, case: Case) -> Iterator[Case]:
        """The case, and with other swizzles too if its tiles need several waves, so that order matters."""
        rows, columns = map(ceil_div, self._source_view.typical[:2], case.l1)
        yield case
        if rows * columns > self.device.units and min(rows, columns) > 1:
            for direction, count in enumerate((rows, columns)):
                for band in sorted({min(band, count) for band in (4, 8, 16)}):
                    yield replace(case, swizzle=(band, direction))


class BlockEngine(GpuEngine):
    """A kernel with several blocks on a multiprocessor. Unless there are groups, a block has one job."""

    def _blocks(self, view: View, case: Case) -> int:
        return view.tiles(*case.l1[:2]) * self._split_count(case)

    def _launch(self, view: View, case: Case, threads: int, shared_bytes: int) -> Launch:
        kernel = read_kernel(KERNELS / f"{self.name}.cu", "gemm", self._main_codes, {})
        blocks, units = self._blocks(view, case), self.device.units
        if self.problem.grouped:
            # A call's groups may have many more tiles than those that were tuned for.
            blocks = min(max(blocks, units), MAX_BLOCKS_PER_UNIT * units)
        return Launch(kernel, (), blocks, threads, shared_bytes)
