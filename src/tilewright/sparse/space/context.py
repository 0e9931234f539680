"""What skeletons are built from: a matrix's features, a device, and the parameters that all share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.core.integers import ceil_div
from tilewright.runtime.device import DeviceInfo
from tilewright.sparse.graph import operators as g
from tilewright.sparse.graph.design import CODED_FORMS, CPU_LANES, Fork, Graph, Leaf, Then
from tilewright.sparse.packing.triangle import Outline
from tilewright.sparse.space.features import Features
from tilewright.tuning.space import Config

Parameters = dict[str, Sequence[Any]]
ALL_ROWS = 1 << 30
"""The sort window that stands for the whole matrix."""
_RESIDENT_THREADS = 2048
# A matrix larger than these is unlikely to stay in the caches.
_CPU_CACHED_ENTRIES, _GPU_CACHED_BYTES = 500_000, 24e6
_CPU_PIECE = 8192
_ENTRIES_WORTH_STEALING = 32_000


def up_to(values: Sequence[int], enough: float) -> list[int]:
    """The values up to the first that reaches `enough`. Larger ones would give the same kernel and layout."""
    return list(values[: sum(value < enough for value in values) + 1])


def outgrows_gpu_cache(matrix: Features) -> bool:
    return matrix.nnz * (matrix.value_bytes + 4) > _GPU_CACHED_BYTES


@dataclass(frozen=True)
class SpaceContext:
    matrix: Features
    device: DeviceInfo
    value_forms: Sequence[str]
    atomics: bool
    """Whether sums may be added in any order."""
    triangle: Outline | None = None
    """Given if the matrix is symmetric, and may be stored so."""
    is_evicted: bool = False
    """Whether other kernels push the matrix out of a GPU's cache between its products."""

    @property
    def on_cpu(self) -> bool:
        return self.device.kind == "cpu"

    @property
    def large(self) -> bool:
        """Whether bandwidth limits it. A small matrix is limited by latency, and needs many short threads."""
        limit = _CPU_CACHED_ENTRIES if self.on_cpu else 16 * self.device.units * _RESIDENT_THREADS
        return self.matrix.nnz > (limit // 4 if self.is_evicted else limit)

    @property
    def x_bytes(self) -> int:
        return self.matrix.columns * self.matrix.value_bytes

    @property
    def shared_bytes(self) -> int:
        """The shared memory of a block; on the CPU, the assumed size of a core's own cache."""
        return 256 << 10 if self.on_cpu else max(self.device.shared_bytes, self.device.dynamic_shared_bytes)

    @property
    def atomic_choices(self) -> list[bool]:
        return [False, True] if self.atomics else [False]

    @property
    def windows(self) -> list[int]:
        matrix = self.matrix
        # Wide sort windows scatter the writes to y, so threads contend. Only uneven rows repay that.
        wide = [32768, ALL_ROWS] if 2 * matrix.row_deviation > matrix.row_mean else []
        return up_to([1, 64, 256, 1024, 4096, *wide], matrix.rows if matrix.row_deviation else 0)

    @property
    def index_forms(self) -> list[int | str]:
        matrix = self.matrix
        promising: dict[int | str, bool] = {
            "hot": matrix.hot_share > 0.02 and matrix.columns > 1 << 16 and matrix.scatter < 0.45,
            "deltas": matrix.small_gaps > 0.5 and matrix.row_mean > 8,
            "diagonals": matrix.diagonal_fill > 0.4,
        }
        return [32, 16, *(form for form in promising if promising[form])]

    @property
    def uncoded_forms(self) -> list[str]:
        """The ways to store the values themselves, the smallest last."""
        return [form for form in self.value_forms if form not in CODED_FORMS]

    def shared_parameters(self) -> Parameters:
        device = self.device
        values = list(dict.fromkeys([*self.uncoded_forms, self.value_forms[-1]]))
        if self.on_cpu:
            return {
                "values": values,
                "interleave": [1, 2, 4, 8],
                "threads": sorted({1, ceil_div(device.units, 4), ceil_div(device.units, 2), device.units}),
                "stealing": [False, True],
                "gather": [False, True] if device.vector_bytes >= 32 else [False],
                "prefetch": [0, 2048, 8192],
            }
        outgrows_cache = outgrows_gpu_cache(self.matrix) or self.is_evicted
        return {
            "values": values,
            "interleave": [1, 2, 4],
            "block": [32, *(size for size in (64, 128, 256, 512, 1024) if size <= device.block_threads)],
            "unroll": [1, 2, 4, 8, 16],
            "keep": [0, 12, 20, 64] if outgrows_cache and device.capability >= 80 else [64],
        }

    def long_row_parameters(self) -> Parameters:
        """For `with_long_rows`: the length past which a row is long, and how much of one a block takes."""
        longest = self.matrix.row_longest
        parameters: Parameters = {"longest": up_to([32, 64, 128, 256, 512, 1024, 2048, 4096], longest)}
        if not self.on_cpu:
            parameters["piece"] = up_to([512, 1024, 2048, 4096, 8192, 32768], longest)
        return parameters

    def default_config(self) -> Config:
        """The values that a prior has unless it says otherwise."""
        matrix, device, large, smallest = self.matrix, self.device, self.large, self.value_forms[-1]
        # A dictionary adds a dependent load, which pays only where bandwidth is the limit.
        values = smallest if smallest == "single" or (large and not self.on_cpu) else self.uncoded_forms[-1]
        common: Config = {"values": values, "indices": 16, "atomic": False, "window": 1024}
        if self.on_cpu:
            return common | {
                "longest": 1024,
                "interleave": 8 if device.vector_bytes == 64 else 4,
                "threads": device.units,
                "stealing": device.units > 1 and matrix.nnz > _ENTRIES_WORTH_STEALING * device.units,
                "gather": device.fast_gather,
                "prefetch": 8192 if large else 0,
            }
        # Megabytes of the matrix to keep in L2. If not everything fits, x and y gain more from the cache.
        vector_bytes = (matrix.rows + matrix.columns) * matrix.value_bytes
        if self.is_evicted and large:
            keep = 0
        elif matrix.nnz * (matrix.value_bytes + 2) + vector_bytes < 1.5 * _GPU_CACHED_BYTES:
            keep = 64
        else:
            keep = 12 if vector_bytes < _GPU_CACHED_BYTES / 2 else 0
        common |= {"block": 256, "keep": keep}
        if large:
            return common | {"longest": 1024, "interleave": 2, "unroll": 4, "piece": 8192}
        return common | {"longest": 256, "interleave": 1, "unroll": 8, "piece": 2048}

    def execution(self, config: Config) -> g.Gpu | g.Cpu:
        if self.on_cpu:
            return g.Cpu(config["threads"], config["stealing"], config["gather"], config["prefetch"])
        unroll = max(config["steps"], 8 // config["interleave"]) if "steps" in config else g.Gpu.unroll
        return g.Gpu(config["block"], config.get("unroll", unroll), config["keep"])

    def slots(self, config: Config) -> int:
        """The entries that a warp takes in one step."""
        return int((CPU_LANES if self.on_cpu else g.WARP) * config["interleave"])

    def warps(self, config: Config) -> int:
        """The warps of a block. On the CPU a block is only a unit of work, of about this many slices."""
        return 8 if self.on_cpu else int(config["block"] // g.WARP)

    def leaf(
        self, config: Config, unit: g.Warp | g.Thread | g.ByColumn, block: g.Block | None = None, **more: Any
    ) -> Leaf:
        indices, values = g.Indices(config.get("indices", 16)), g.Values(config["values"])
        storage: dict[str, Any] = {"indices": indices, "values": values}
        return Leaf(unit, block, interleave=g.Interleave(config["interleave"]), **(storage | more))

    def fitted(self, config: Config, block: g.Block | None = None, **more: Any) -> Leaf:
        """Slices of about `depth` steps, in which each row gets as many lanes as its length needs."""
        return self.leaf(config, g.Warp(nonzeros=config["depth"] * self.slots(config)), block, **more)

    def general(self, config: Config) -> Graph:
        """The graph that suits any matrix: sorted and fitted slices, with long rows apart."""
        return self.with_long_rows(config, self.with_sort(config, self.fitted(config)))

    def with_sort(self, config: Config, graph: Graph) -> Graph:
        window = config["window"]
        return graph if window == 1 else Then(g.Sort(0 if window == ALL_ROWS else window), graph)

    def with_long_rows(self, config: Config, short: Graph) -> Graph:
        """Adds a band for any rows longer than `longest`, which are split among warps and blocks."""
        if self.matrix.row_longest <= config["longest"]:
            return short
        if self.on_cpu:
            long = self.leaf(config, g.Warp(chunk=_CPU_PIECE))
        else:
            unit = g.Warp(chunk=max(config["piece"] // self.warps(config), self.slots(config)))
            long = self.leaf(config, unit, g.Block(nonzeros=config["piece"]), sums=("warp", "shared", "pass"))
        return Fork(g.Bands(config["longest"]), short, replace(long, indices=g.Indices(16)))
