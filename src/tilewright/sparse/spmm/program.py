"""From a configuration to its kernels and launches."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.integers import ceil_div, floor_pow2
from tilewright.core.program import Kernel, Launch, Scratch
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.sources import read_kernel
from tilewright.sparse.graph.operators import WARP
from tilewright.sparse.spmm.plan import CpuPlanner, GpuPlanner, Plan
from tilewright.sparse.spmm.problem import HALVES, Pattern, Problem, Variant
from tilewright.tuning.space import Config

_KERNELS = Path(__file__).parent / "kernels"
WIDEST_LOAD = 16
_ZEROS = np.zeros(WIDEST_LOAD, np.uint8)
# Below this many products of numbers, waking another thread takes longer than its share of the work.
_PRODUCTS_A_THREAD, _MIN_COLUMNS = 64_000, 16


def vector_of(problem: Problem, device: DeviceInfo, alignment: int = WIDEST_LOAD) -> int:
    """The elements of one load."""
    if device.kind == "cpu":
        return min(floor_pow2(problem.k), max(device.vector_bytes // problem.real.itemsize, 4))
    return max(1, min(problem.k & -problem.k, alignment // problem.dtype.itemsize))


def shared_bytes(problem: Problem, device: DeviceInfo, config: Config, vector: int) -> int:
    if problem.operation == "sddmm":
        return 0
    ways = config["block"] // (WARP if device.capability else config["lanes"])
    return int(ways * config["lanes"] * config["stack"] * vector * problem.real.itemsize)


def planner_of(problem: Problem, device: DeviceInfo, config: Config) -> CpuPlanner | GpuPlanner:
    if device.kind == "cpu":
        # A 16-bit result would be rounded after each panel.
        is_rounded = problem.operation == "product" and problem.dtype in HALVES
        return CpuPlanner(
            config["clustered"], config["units"] * device.units, 0 if is_rounded else config["panel"]
        )
    teams, warp_teams = (
        config["block"] // config["lanes"],
        WARP // config["lanes"] if device.capability else 1,
    )
    sizes = teams, warp_teams, config["depth"], config["longest"]
    return GpuPlanner(config["clustered"], *sizes, problem.operation == "product")


@dataclass(frozen=True)
class Builder:
    """A product's call adds values, x, y, alpha and beta. A sampled product's adds u, v and its result."""

    problem: Problem
    variant: Variant
    device: DeviceInfo
    config: Config

    @property
    def vector(self) -> int:
        return vector_of(self.problem, self.device, self.variant.alignment)

    def kernels(self) -> list[Kernel]:
        problem, config, device, code = self.problem, self.config, self.device, self.problem.real.struct_code
        macros: dict[str, int | str] = {"REAL": problem.real.c_name, "VECTOR": self.vector}
        macros |= {"TYPE": problem.dtype.kernel_code, "VALUE_TYPE": self.variant.value_dtype.kernel_code}
        macros["INTERLEAVED"] = int(self.variant.is_interleaved)
        if problem.operation == "product":
            macros |= {"INDIRECT": int(self.variant.is_indirect), "STACK": self._stack}
        if device.kind == "cpu":
            codes = "PPPPiiiiiiiPPP" + 2 * code if problem.operation == "product" else "PPPiiiiiiiPPP"
            macros["PREFETCH"] = config["prefetch"]
            return [read_kernel(_KERNELS / f"{problem.operation}.c", problem.operation, codes, macros)]
        macros |= {"REAL_BYTES": problem.real.itemsize, "CAPABILITY": device.capability}
        macros |= {"OVERLAP": int(device.can_overlap), "BLOCK": config["block"]}
        macros |= {"LANES": config["lanes"], "UNROLL": config["unroll"]}
        entries = {"sddmm": "PPPiiiiiiPPP"}
        if problem.operation == "product":
            entries = {"product": "PPPPPPiiiiiiiPPP" + 2 * code, "add_partials": "PPiiiiiPPP" + 2 * code}
        return [read_kernel(_KERNELS / f"{problem.operation}.cu", *each, macros) for each in entries.items()]

    @property
    def _stack(self) -> int:
        """On the CPU the tiles are of equal size, so that little is done twice."""
        if self.device.kind != "cpu":
            return int(self.config["stack"])
        vectors = ceil_div(self.problem.k, self.vector)
        return ceil_div(vectors, ceil_div(vectors, int(self.config["stack"])))

    def launches(self, pattern: Pattern, plan: Plan, sources: Any = None) -> list[Launch]:
        """`sources` are for a variant whose values are indirect."""
        variant, k = self.variant, self.problem.k
        is_product, unit_count = self.problem.operation == "product", plan.units.nbytes // 16
        tables = plan.units, plan.segments, plan.columns
        if is_product:
            tables = *tables, plan.columns if sources is None else sources  # type: ignore[assignment]
            values_apart = pattern.nnz if variant.has_own_values else 0
            sizes = pattern.rows, pattern.columns, k, values_apart, variant.batch
        else:
            sizes = pattern.rows, pattern.columns, pattern.nnz, k, variant.batch
        if self.device.kind == "cpu":
            work = (pattern.nnz + pattern.rows) * max(k, _MIN_COLUMNS) * variant.batch
            threads = min(self.config["threads"], self.device.units, 1 + work // _PRODUCTS_A_THREAD)
            return [Launch(self.kernels()[0], (*tables, unit_count, *sizes, threads))]

        block, kernels, overlap = self.config["block"], self.kernels(), self.device.can_overlap
        if not is_product:
            blocks = unit_count * variant.batch
            return [Launch(kernels[0], (*tables, unit_count, *sizes), blocks, block, overlap=overlap)]
        partials = Scratch(variant.batch * plan.partials * k * self.problem.real.itemsize)
        blocks = unit_count * ceil_div(k, self.config["lanes"] * self._stack * self.vector) * variant.batch
        shared = shared_bytes(self.problem, self.device, self.config, self.vector)
        args: tuple[Any, ...] = *tables, _ZEROS, partials, unit_count, plan.partials, *sizes
        launches = [Launch(kernels[0], args, blocks, block, shared, overlap)]
        if split_count := plan.split_rows.nbytes // 16:
            args = plan.split_rows, partials, split_count, plan.partials, pattern.rows, k, variant.batch
            blocks = ceil_div(variant.batch * split_count * k // self.vector, block)
            launches.append(Launch(kernels[1], args, blocks, block, overlap=overlap))
        return launches
