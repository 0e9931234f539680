"""All the kernels for one pattern on one device: which configuration each problem has, and its programs."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.core.program import Array, Launch
from tilewright.runtime import forks
from tilewright.runtime.device import Device
from tilewright.sparse.spmm import reference
from tilewright.sparse.spmm.plan import Plan
from tilewright.sparse.spmm.problem import Pattern, Problem, Variant
from tilewright.sparse.spmm.program import Builder, planner_of
from tilewright.sparse.spmm.task import SLICES, BlockTask
from tilewright.sparse.task import SpmvTask
from tilewright.tuning.records import Result, ranked
from tilewright.tuning.search import search
from tilewright.tuning.settings import Settings
from tilewright.tuning.space import Config
from tilewright.tuning.verify import Verifier

# Programs keep what they use, so this only bounds what waits for another.
_KEPT_PLANS = 8
_MAX_VERIFIED_BATCH = 2


class Library:
    def __init__(self, pattern: Pattern, device: Device, sources: Array | None = None) -> None:
        """`sources` are for the transpose of an operator's pattern, as `Pattern.transposed` gives them."""
        self.pattern, self.device, self._sources = pattern, device, sources
        self.searched: dict[Problem, Config] = {}
        """The best that a search has found of these kernels."""
        self.sliced: dict[Problem, bool] = {}
        """For a product that was searched, whether `SLICES` was faster still."""
        self.uses_store = False
        """Whether a problem that has not been searched here takes the result of a stored search."""
        self._asked: set[Problem] = set()
        self._plans: dict[Hashable, Plan] = {}
        self._uploaded: dict[Hashable, Any] = {}
        self._verified: set[Hashable] = set()
        self._lock = forks.reentrant_lock()

    @cached_property
    def T(self) -> "Library":
        pattern, sources = self.pattern.transposed()
        made = Library(pattern, self.device, sources)
        made.uses_store = self.uses_store
        return made

    @property
    def has_transpose(self) -> bool:
        return "T" in vars(self)

    def use_store(self, uses_store: bool) -> None:
        self.uses_store = uses_store
        if self.has_transpose:
            self.T.uses_store = uses_store

    def learn_from(self, other: "Library") -> None:
        """For the same pattern."""
        self.searched, self.sliced = dict(other.searched), dict(other.sliced)

    def adopt(self, problem: Problem, result: Result) -> None:
        if result.best is None:
            return
        self.sliced[problem] = result.best.config == SLICES
        if own := next(
            (each for each in (result.best, *ranked(result.trials)) if each.config != SLICES), None
        ):
            self.searched[problem] = own.config

    def recall(self, problem: Problem, matrix: SpmvTask | None = None) -> None:
        """Looks in the store, once."""
        if self.uses_store and problem not in self._asked and problem not in self.sliced:
            self._asked.add(problem)
            task = BlockTask(self.pattern, problem, self.device.info, matrix=matrix)
            self.adopt(problem, search(task, self.device.info, Settings(1.0, calls=0)))

    def config(self, problem: Problem) -> Config:
        self.recall(problem)
        return (
            self.searched.get(problem) or BlockTask(self.pattern, problem, self.device.info).own_priors()[0]
        )

    def launches(self, problem: Problem, variant: Variant, device: Device) -> list[Launch]:
        """Verified, with their constants on the device, which may be another context of the library's."""
        with self._lock:
            builder = Builder(problem, variant, device.info, self.config(problem))
            self._verify(builder, device)
            planner = planner_of(problem, device.info, builder.config)
            if (plan := self._plans.pop((planner, device), None)) is None:
                *tables, partials = planner.plan(self.pattern)
                plan = Plan._make([*(self._on(device, each) for each in tables), partials])
            self._plans[planner, device] = plan
            if len(self._plans) > _KEPT_PLANS:
                del self._plans[next(iter(self._plans))]
            sources = self._on(device, self._sources) if variant.is_indirect else None
            return builder.launches(self.pattern, plan, sources)

    def _on(self, device: Device, array: Any) -> Any:
        """The pattern's own arrays are shared by all plans."""
        if array is not self.pattern.indices and array is not self._sources:
            return device.upload(array)
        if (key := (id(array), device)) not in self._uploaded:
            self._uploaded[key] = device.upload(np.asarray(array))
        return self._uploaded[key]

    def _verify(self, builder: Builder, device: Device) -> None:
        """Each kernel once, on a sample of the rows."""
        if (key := (tuple(builder.kernels()), device)) in self._verified:
            return
        problem, variant = builder.problem, builder.variant
        variant = variant._replace(batch=min(variant.batch, _MAX_VERIFIED_BATCH))
        sample = reference.sample_of(self.pattern, max(problem.k, 1) * variant.batch)
        sources = np.arange(sample.nnz, dtype=np.int32)[::-1].copy() if variant.is_indirect else None
        plan = planner_of(problem, device.info, builder.config).plan(sample)
        program = device.prepare(replace(builder, variant=variant).launches(sample, plan, sources))
        checks = reference.random_checks(sample, problem, variant, sources)
        Verifier(device, checks).run(program, checks)
        self._verified.add(key)
