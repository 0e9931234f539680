"""A matrix on a device, as the skeletons see it, and the parameters that they all share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.runtime.device import DeviceInfo
from tilewright.sparse.graph import operators as g
from tilewright.sparse.graph.design import CPU_LANES, Fork, Graph, Leaf, Then
from tilewright.sparse.space.features import Features
from tilewright.tuning.space import Config

Parameters = dict[str, Sequence[Any]]
ALL_ROWS = 1 << 30
"""The sort window that stands for the whole matrix."""
_RESIDENT_THREADS = 2048
# Past these, the matrix is unlikely to stay in the caches.
_CPU_CACHED_ENTRIES, _GPU_CACHED_BYTES = 500_000, 24e6
_CPU_PIECE = 8192
_WORTH_STEALING = 32_000


def until(values: Sequence[int], enough: float) -> list[int]:
    """Up to the first value that reaches `enough`: larger ones would give the same kernel and layout."""
    return list(values[: sum(value < enough for value in values) + 1])


@dataclass(frozen=True)
class SpaceContext:
    matrix: Features
    device: DeviceInfo
    value_forms: Sequence[str]
    atomics: bool
    """Whether sums may be added in any order."""

    @property
    def on_cpu(self) -> bool:
        return self.device.kind == "cpu"

    @property
    def large(self) -> bool:
        """Bound by bytes. A small matrix is bound by latency: it wants every thread in use, and few steps."""
        return self.matrix.nnz > (
            _CPU_CACHED_ENTRIES if self.on_cpu else 16 * self.device.units * _RESIDENT_THREADS
        )

    @property
    def x_bytes(self) -> int:
        return self.matrix.columns * self.matrix.value_bytes

    @property
    def shared_bytes(self) -> int:
        """What a block can have; on the CPU, what a core's own cache is taken to hold."""
        return 256 << 10 if self.on_cpu else max(self.device.shared_bytes, self.device.dynamic_shared_bytes)

    @property
    def atomic_choices(self) -> list[bool]:
        return [False, True][: 1 + self.atomics]

    @property
    def windows(self) -> list[int]:
        matrix = self.matrix
        # Wide windows scatter the writes to y, where threads meet. Only uneven rows repay that.
        wide = [32768, ALL_ROWS] if 2 * matrix.row_deviation > matrix.row_mean else []
        return until([1, 64, 256, 1024, 4096, *wide], matrix.rows * bool(matrix.row_deviation))

    @property
    def index_forms(self) -> list[int | str]:
        forms: list[int | str] = [32, 16]
        deltas = self.matrix.small_gaps > 0.5 and self.matrix.row_mean > 8
        forms += ["hot"] * (
            self.matrix.hot_share > 0.02 and self.matrix.columns > 1 << 16 and self.matrix.scatter < 0.45
        )
        return forms + ["deltas"] * deltas + ["diagonals"] * (self.matrix.diagonal_fill > 0.4)

    def shared_parameters(self) -> Parameters:
        device = self.device
        values = list(dict.fromkeys(["plain", self.value_forms[-1]]))
        if self.on_cpu:
            return {
                "values": values,
                "interleave": [1, 2, 4, 8],
                "threads": sorted({1, -(-device.units // 4), -(-device.units // 2), device.units}),
                "stealing": [False, True],
                "gather": [False, True][: 1 + (device.vector_bytes >= 32)],
                "prefetch": [0, 2048, 8192],
            }
        outgrows_cache = self.matrix.nnz * (self.matrix.value_bytes + 4) > _GPU_CACHED_BYTES
        overlap_may_lose = device.can_overlap and not self.large
        return {
            "values": values,
            "interleave": [1, 2, 4],
            "block": [
                block for block in (32, 64, 128, 256, 512, 1024) if block <= max(device.block_threads, 32)
            ],
            "unroll": [1, 2, 4, 8, 16],
            "keep": [0, 12, 20, 64] if outgrows_cache and device.capability >= 80 else [64],
            "overlap": [False, True] if overlap_may_lose else [True],
        }

    def long_row_parameters(self) -> Parameters:
        longest = self.matrix.row_longest
        lengths: Parameters = {"longest": until([32, 64, 128, 256, 512, 1024, 2048, 4096], longest)}
        return (
            lengths
            if self.on_cpu
            else lengths | {"piece": until([512, 1024, 2048, 4096, 8192, 32768], longest)}
        )

    def usual(self) -> Config:
        """Where the shared parameters start."""
        matrix, large, smallest = self.matrix, self.large, self.value_forms[-1]
        # A dictionary is one more load that waits for another, which pays only where bytes bind.
        wish: Config = {
            "values": smallest if smallest == "single" or (large and not self.on_cpu) else "plain"
        }
        wish |= {
            "indices": 16,
            "atomic": False,
            "window": 1024,
            "longest": 1024 if large or self.on_cpu else 256,
        }
        if self.on_cpu:
            return wish | {
                "interleave": 4,
                "threads": self.device.units,
                "stealing": self.device.units > 1 and matrix.nnz > _WORTH_STEALING * self.device.units,
                "gather": self.device.vector_bytes == 64,
                "prefetch": 8192 if large else 0,
            }
        size, vectors = (
            matrix.nnz * (matrix.value_bytes + 2),
            (matrix.rows + matrix.columns) * matrix.value_bytes,
        )
        return wish | {
            "interleave": 2 if large else 1,
            "block": 256,
            "unroll": 4 if large else 8,
            # The vectors gain more from the cache than the matrix does.
            "keep": 64
            if size + vectors < 1.5 * _GPU_CACHED_BYTES
            else 12
            if vectors < _GPU_CACHED_BYTES / 2
            else 0,
            "overlap": True,
            "piece": 8192 if large else 2048,
        }

    def execution(self, c: Config) -> g.Gpu | g.Cpu:
        if self.on_cpu:
            return g.Cpu(c["threads"], c["stealing"], c["gather"], c["prefetch"])
        return g.Gpu(c["block"], c.get("unroll", g.Gpu.unroll), c["keep"], c["overlap"])

    def slots(self, c: Config) -> int:
        """Of a slice."""
        return int((CPU_LANES if self.on_cpu else g.WARP) * c["interleave"])

    def warps(self, c: Config) -> int:
        """Of a block. On the CPU a block is only a unit of work, of about this many slices."""
        return 8 if self.on_cpu else int(c["block"] // g.WARP)

    def leaf(
        self, c: Config, unit: g.Warp | g.Thread | g.ByColumn, block: g.Block | None = None, **more: Any
    ) -> Leaf:
        storage: dict[str, Any] = {
            "indices": g.Indices(c.get("indices", 16)),
            "values": g.Values(c["values"]),
        }
        return Leaf(unit, block, interleave=g.Interleave(c["interleave"]), **(storage | more))

    def fitted(self, c: Config, block: g.Block | None = None, **more: Any) -> Leaf:
        return self.leaf(c, g.Warp(nonzeros=c["depth"] * self.slots(c)), block, **more)

    def sorting(self, c: Config, graph: Graph) -> Graph:
        return (
            graph if c["window"] == 1 else Then(g.Sort(0 if c["window"] == ALL_ROWS else c["window"]), graph)
        )

    def banded(self, c: Config, short: Graph) -> Graph:
        """Rows past `longest`, if there are any, are spread wide."""
        if self.matrix.row_longest <= c["longest"]:
            return short
        if self.on_cpu:
            long = self.leaf(c, g.Warp(chunk=_CPU_PIECE))
        else:
            unit = g.Warp(chunk=max(c["piece"] // self.warps(c), self.slots(c)))
            long = self.leaf(c, unit, g.Block(nonzeros=c["piece"]), sums=("warp", "shared", "pass"))
        return Fork(g.Bands(c["longest"]), short, replace(long, indices=g.Indices(16)))
