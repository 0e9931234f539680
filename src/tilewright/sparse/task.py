"""A sparse product as a task for the tuner."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

from tilewright.core.errors import InputError
from tilewright.core.program import Kernel, Launch
from tilewright.runtime import host
from tilewright.runtime.device import DeviceInfo
from tilewright.sparse import program, reference
from tilewright.sparse.graph.design import CODED_FORMS, Design
from tilewright.sparse.graph.operators import Gpu
from tilewright.sparse.packing import triangle
from tilewright.sparse.packing.plan import PackingPlan, Planner
from tilewright.sparse.packing.steps import is_tiny
from tilewright.sparse.problem import Matrix
from tilewright.sparse.space.context import SpaceContext, outgrows_gpu_cache
from tilewright.sparse.space.features import Features, features
from tilewright.sparse.space.skeleton_space import SkeletonSpace
from tilewright.tuning.records import Trial
from tilewright.tuning.space import Config, Union
from tilewright.tuning.task import Pruned, Task, Timing
from tilewright.tuning.verify import Check
from tilewright.tuning.versions import code_digest

MAX_PADDING = 4.0
# Bytes a second that no core or multiprocessor reads, even from its own cache.
_UNIT_BANDWIDTH = 400e9
_MIN_OWN_INDEX_BYTES = {"diagonals": 0, "regular_and_rest": 0, "blocks": 0, "by_column": 4}
_MIN_INDEX_BYTES: dict[int | str, int] = {32: 4, 16: 2, "hot": 2, "deltas": 1, "diagonals": 0}
# The share of a GPU's peak bandwidth that reads mixed with writes can sustain.
_SUSTAINED_SHARE = 0.92
_MANY_COMPILERS_SIZE = 8_000_000
# For an entry of a GPU's `values(float32)`: a double and a 32-bit index, and half as much again.
_BYTES_WITH_FLOATS = 18


def _finalists_bytes(device: DeviceInfo) -> int:
    """What the packed finalists may take together."""
    return device.memory // 16 if device.kind == "cuda" else 256 << 20


class SpmvTask(Task):
    keeps_worker = True
    is_evicted = False
    """For the heuristic, as in `SpaceContext`."""

    def __init__(
        self,
        matrix: Matrix,
        device: DeviceInfo,
        seed: int = 0,
        max_padding: float = MAX_PADDING,
        atomics: bool = False,
    ) -> None:
        if matrix.dtype.char in "dD" and not device.float64:
            raise InputError(f"{device} has no float64; pass dtype='float32', or use another device")
        self.matrix, self.device, self.seed = matrix, device, seed
        self.max_padding, self.atomics = max_padding, atomics
        size = matrix.nnz + 4 * (matrix.rows + matrix.columns)
        self.title = f"spmv {matrix}"
        self.timing = Timing(
            # OpenCL drivers compile slowly, and finish doing so at the first launch.
            timeout=(20.0 if device.kind == "opencl" else 3.0) + size * 4e-7,
            rounds=1 if device.times_itself else Timing.rounds,
            varies_alignment=True,
            cold_build=1.5 if device.kind == "opencl" else 0.5,
            handover=0.1 + size * 1.5e-8,
            max_finalists=max(2, min(Timing.max_finalists, _finalists_bytes(device) // (12 * size + 1))),
            # A compiler takes some 50 MB, and each plan that waits for one takes memory for every row.
            max_compilers=12 if device.times_itself and size < _MANY_COMPILERS_SIZE else 4,
        )
        self._plans: dict[Design, PackingPlan | Pruned] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the cached planner and space, which the worker makes again."""
        return {key: value for key, value in vars(self).items() if key not in ("planner", "_skeleton_space")}

    @cached_property
    def planner(self) -> Planner:
        threads = self.device.units if self.device.kind == "cpu" else host.default_threads()
        return Planner(self.matrix, threads, self.max_padding)

    @cached_property
    def structure(self) -> Features:
        return features(self.planner.whole)

    @cached_property
    def _skeleton_space(self) -> SkeletonSpace:
        planner, structure = self.planner, self.structure
        forms = ["plain", "float32", *CODED_FORMS] if self._may_use_floats else ["plain", *CODED_FORMS]
        forms = list(filter(planner.can_store, forms))
        is_regular = structure.diagonal_fill > 0.4 or structure.block_columns > 1
        is_halved = is_regular and planner.can_store("symmetric")
        outline = triangle.outline(planner.whole, structure.block_rows) if is_halved else None
        return SkeletonSpace(
            SpaceContext(structure, self.device, forms, self.atomics, outline, self.is_evicted)
        )

    @property
    def _may_use_floats(self) -> bool:
        """A GPU stores them beside the doubles, so it needs memory to spare."""
        has_room = self.matrix.nnz * _BYTES_WITH_FLOATS < self.device.memory / 4
        return self.device.kind == "cpu" or (has_room and outgrows_gpu_cache(self.structure))

    def owning(self) -> "SpmvTask":
        """The same task over arrays that nobody else can change."""
        return SpmvTask(self.matrix.owned(), self.device, self.seed, self.max_padding, self.atomics)

    def identity(self) -> tuple[str, str]:
        is_default = (self.max_padding, self.atomics) == (MAX_PADDING, False)
        options = "" if is_default else f" {self.max_padding} {self.atomics}"
        return self.matrix.structure_digest() + options, code_digest("sparse")

    def features(self) -> dict[str, float]:
        return asdict(self.structure)

    def coordinates(self, config: Config) -> Mapping[str, Any]:
        """Adds quantities that all skeletons share, so that the model can generalise between them."""
        in_flight = config["interleave"] * config.get("unroll", 1)
        return config | {"loads_in_flight": in_flight, "least_time": self.least_time(config)}

    def space(self) -> Union:
        return self._skeleton_space.space

    def priors(self) -> Sequence[Config]:
        priors = self._skeleton_space.priors()
        if not is_tiny(self.matrix.rows, self.matrix.columns):
            return priors
        general = next(config for config in priors if config["skeleton"] == "fitted") | {"values": "plain"}
        return [general, *(config for config in priors if config != general)]

    def design(self, config: Config) -> Design:
        return self._skeleton_space.design(config)

    def plain_design(self, design: Design) -> Design:
        """The design with plain values. A CPU's triangle gives way to the heuristic, on as many threads."""
        if "symmetric" not in design.value_forms or isinstance(design.execution, Gpu):
            return design.with_values("plain")
        space = SkeletonSpace(SpaceContext(self.structure, self.device, ["plain"], self.atomics))
        return space.design(space.priors()[0] | {"threads": design.execution.threads})

    def describe(self, config: Config) -> str:
        return self.design(config).line

    def admits(self, config: Config) -> bool:
        return self.planner.can_store(config["values"])

    def is_covered_by(self, trials: Sequence[Trial]) -> bool:
        """New values on a known pattern may allow a smaller form than any that was tried."""
        form = self.priors()[0]["values"]
        return any(trial.config["values"] == form for trial in trials)

    def prune_reason(self, config: Config) -> str | None:
        return self.design_prune_reason(self.design(config))

    def design_prune_reason(self, design: Design) -> str | None:
        """Why the device cannot run a design, if that shows before planning."""
        if isinstance(design.execution, Gpu) == (self.device.kind == "cpu"):
            return f"{design.execution.name()}(...) is not a design for {self.device.kind}"
        if isinstance(design.execution, Gpu) and design.execution.block > self.device.block_threads:
            return f"a block holds at most {self.device.block_threads} threads"
        return None

    def least_time(self, config: Config) -> float:
        """The fewest bytes that the format can have, at the most that caches and memory can deliver."""
        device, moved = self.device, self._least_bytes(config)
        from_memory = (moved - device.cache_bytes) / device.peak_bandwidth if device.peak_bandwidth else 0
        return float(max(moved / (device.units * _UNIT_BANDWIDTH), from_memory))

    def floor(self, config: Config) -> float:
        """Only for a matrix that is read from memory on every call."""
        device, moved = (
            self.device,
            self._least_bytes(config) + self.matrix.columns * self.matrix.dtype.itemsize,
        )
        is_from_memory = device.peak_bandwidth and moved > device.cache_bytes
        return device.rough_seconds(moved / _SUSTAINED_SHARE) if is_from_memory else 0.0

    def expected_time(self) -> float:
        matrix = self.matrix
        return self.device.rough_seconds(matrix.nnz * 2 + (matrix.nnz + matrix.rows) * matrix.dtype.itemsize)

    def _least_bytes(self, config: Config) -> int:
        """Of the packed matrix and y."""
        matrix, size, form = self.matrix, self.matrix.dtype.itemsize, config["values"]
        value = {"plain": size, "symmetric": size // 2, "float32": 4, "dictionary": 1, "single": 0}[form]
        unlisted = _MIN_OWN_INDEX_BYTES.get(config["skeleton"], 0 if form == "symmetric" else 2)
        entries = matrix.rows * self.structure.row_longest if config["skeleton"] == "ell" else matrix.nnz
        return (
            entries * (value + _MIN_INDEX_BYTES.get(config.get("indices", 0), unlisted)) + matrix.rows * size
        )

    def _plan(self, design: Design) -> PackingPlan:
        """The plan, or the reason to prune, is cached from `kernels` until `build`."""
        if design not in self._plans:
            try:
                self._plans[design] = self.planner.plan(design, self.device)
            except Pruned as reason:
                self._plans[design] = Pruned(str(reason))
        if isinstance(plan := self._plans[design], Pruned):
            raise plan
        return plan

    def kernels(self, config: Config) -> Sequence[Kernel]:
        return program.kernels(self._plan(self.design(config)))[:1]

    def build(self, config: Config) -> Sequence[Launch]:
        design = self.design(config)
        try:
            return program.launches(self._plan(design))
        finally:
            self._plans.pop(design, None)

    def checks(self) -> Sequence[Check]:
        return reference.checks(self.planner.whole, self.seed)
