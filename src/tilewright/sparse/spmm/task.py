"""A product with a block, or a sampled product, as a task for the tuner."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.core.program import Kernel, Launch
from tilewright.runtime.device import Device, DeviceInfo, Executable
from tilewright.sparse.choosing import launches_for
from tilewright.sparse.spmm import reference
from tilewright.sparse.spmm.problem import Pattern, Problem, Variant
from tilewright.sparse.spmm.program import Builder, planner_of
from tilewright.sparse.spmm.space import priors_of, space_of
from tilewright.sparse.task import SpmvTask
from tilewright.sparse.vectors import MAX_VECTORS, suits_slices, vectors_for
from tilewright.tuning.space import Config, Space, Union, config_text
from tilewright.tuning.task import Task, Timing
from tilewright.tuning.verify import Check
from tilewright.tuning.versions import code_digest

SLICES: Config = {"slices": True}
"""Stands for the design that `sparse/vectors.py` gives the matrix, which packs its values."""
_SUSTAINED_SHARE = 0.92
# Products of numbers a second, for a core or a multiprocessor.
_UNIT_RATE = 1e10


class BlockTask(Task):
    keeps_worker = True

    def __init__(
        self,
        pattern: Pattern,
        problem: Problem,
        device: DeviceInfo,
        seed: int = 0,
        matrix: SpmvTask | None = None,
    ) -> None:
        """With the task of a `matrix` of the problem's dtype, a product may take `SLICES`."""
        self.pattern, self.problem, self.device, self.seed, self.matrix = (
            pattern,
            problem,
            device,
            seed,
            matrix,
        )
        name = "spmm" if problem.operation == "product" else "sddmm"
        self.title = f"{name} {pattern}, {problem.k:,} columns of {problem.dtype}"
        size, numbers = pattern.nnz + pattern.rows, (pattern.rows + pattern.columns) * problem.k
        on_host = 0 if device.times_itself else numbers * 2e-8 + 20 * self.expected_time()
        self.timing = Timing(
            timeout=(20.0 if device.kind == "opencl" else 5.0) + size * 4e-7 + numbers * 2e-8 + on_host,
            rounds=1 if device.times_itself else Timing.rounds,
            varies_alignment=True,
            cold_build=1.5 if device.kind == "opencl" else 0.5,
            handover=0.2 + size * 2e-8,
            max_compilers=12 if device.times_itself else 4,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "own_space"}

    @cached_property
    def own_space(self) -> Space:
        """Without `SLICES`."""
        return space_of(self.pattern, self.problem, self.device)

    def own_priors(self) -> list[Config]:
        return priors_of(self.pattern, self.problem, self.device, self.own_space)

    def identity(self) -> tuple[str, str]:
        operation, dtype, k = self.problem
        return f"{self.pattern.digest} {operation} {dtype} {k}", code_digest("sparse")

    def features(self) -> dict[str, float]:
        pattern, problem = self.pattern, self.problem
        facts: dict[str, float] = {"rows": pattern.rows, "columns": pattern.columns, "nnz": pattern.nnz}
        facts |= {f"{problem.operation}_columns": problem.k, "value_bytes": problem.dtype.itemsize}
        return facts | {"row_longest": int(pattern.lengths.max(initial=0))}

    def space(self) -> Union:
        return Union((self.own_space, Space({"slices": [True]})) if self.matrix else (self.own_space,))

    def priors(self) -> Sequence[Config]:
        own = self.own_priors()
        if self.matrix is None:
            return own
        return [SLICES, *own] if suits_slices(self.matrix, self.problem.k) else [*own, SLICES]

    def admits(self, config: Config) -> bool:
        return config != SLICES or self.matrix is not None

    def describe(self, config: Config) -> str:
        return "slices" if config == SLICES else config_text(config)

    def expected_time(self) -> float:
        arithmetic = self.pattern.nnz * self.problem.k / (self.device.units * _UNIT_RATE)
        return max(
            arithmetic / (1 if self.device.kind == "cpu" else 2), self.device.rough_seconds(self.bytes)
        )

    @property
    def bytes(self) -> int:
        """The fewest that a call moves."""
        pattern, problem = self.pattern, self.problem
        blocks = (pattern.rows + pattern.columns) * problem.k * problem.dtype.itemsize
        return blocks + pattern.nnz * (4 + problem.real.itemsize)

    def floor(self, config: Config) -> float:
        is_from_memory = self.device.peak_bandwidth and self.bytes > self.device.cache_bytes
        return self.device.rough_seconds(self.bytes / _SUSTAINED_SHARE) if is_from_memory else 0.0

    def _builder(self, config: Config) -> Builder:
        return Builder(self.problem, Variant(self.problem.real), self.device, config)

    def kernels(self, config: Config) -> Sequence[Kernel]:
        return (super().kernels(config) if config == SLICES else self._builder(config).kernels())[:1]

    def build(self, config: Config) -> Sequence[Launch]:
        if config == SLICES and (matrix := self.matrix):
            vectors = vectors_for(self.problem.k, matrix.matrix.dtype, self.device)
            return launches_for(matrix, matrix.design(matrix.priors()[0]), vectors)
        plan = planner_of(self.problem, self.device, config).plan(self.pattern)
        return self._builder(config).launches(self.pattern, plan)

    def load(self, config: Config, device: Device) -> Executable:
        program, k = super().load(config, device), self.problem.k
        if config != SLICES:
            return program

        def in_passes(stream: Any, values: Any, *arguments: Any) -> None:
            for first in range(0, k, MAX_VECTORS):
                program(stream, *arguments, k, first)

        return in_passes

    def checks(self) -> Sequence[Check]:
        values = self.matrix.matrix.values if self.matrix else None
        if values is None:
            values = (
                np.random.default_rng(self.seed)
                .uniform(0.5, 1, self.pattern.nnz)
                .astype(self.problem.real.numpy)
            )
        return reference.whole_checks(self.pattern, self.problem, values, self.seed)
