"""The CPU engine: a blocked product around a register micro-kernel, as in BLIS."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import ClassVar

import numpy as np

from tilewright.core.program import Launch, Scratch
from tilewright.gemm.engines.case import MAX_TILE, Case, Tile, Variant
from tilewright.gemm.engines.cpu.model import seconds
from tilewright.gemm.engines.cpu.plan import IN_PLACE, CpuPlan, Method, Planner
from tilewright.gemm.engines.cpu.space import Candidates
from tilewright.gemm.engines.engine import KERNELS, Engine
from tilewright.gemm.problem import Problem, Scheduler
from tilewright.runtime.sources import read_kernel

MAX_CASES = 160
MAX_TASKS = 1 << 30
# Each option's default, and its least and greatest values.
_OPTIONS = {
    "swap": (0, 0, 1),
    "dot": (0, 0, 1),
    "rows": (6, 1, 16),
    "vectors": (2, 1, 8),
    "unpacked": (0, 0, 3),
    "prefetch": (0, 0, 2),
    "lookahead": (0, 0, 64),
    "split": (1, 1, MAX_TILE),
}


class Cpu(Engine):
    """The kernel broadcasts its A and loads vectors of its B. With `swap` those are the user's B and A."""

    name = ""
    defaults: ClassVar[Mapping[str, int]] = {name: default for name, (default, _, _) in _OPTIONS.items()}

    def serves(self) -> bool:
        return self.device.kind == "cpu"

    @cached_property
    def _planner(self) -> Planner:
        return Planner(self.problem, self.device)

    def _plan(self, case: Case) -> tuple[Method, CpuPlan]:
        return self._planner.plan(case, self.options(case))

    def estimate(self, case: Case) -> float:
        return seconds(self._planner, *self._plan(case))

    def launches(self, case: Case) -> list[Launch]:
        method, plan = self._plan(case)
        view = self._planner.views[method.swap, method.dot]
        macros: dict[str, int | str] = {
            **self._problem_macros,
            **_operand_macros(view),
            "DEPTH": self._planner.depth,
            "LANES": self._planner.lanes,
            "ROWS": method.rows,
            "VECTORS": method.vectors,
            "SWAP": method.swap,
            "DOT": method.dot,
            "B_IN_PLACE": int(method.b_source == IN_PLACE),
            "LOOKAHEAD": method.lookahead,
            "WIDE_SUMS": int(view.needs_wide_sums),
        }
        kernel = read_kernel(KERNELS / "cpu.c", "gemm", "P" * 9 + self.problem.call_codes, macros)
        # SLP vectorization of small struct copies causes store-forwarding stalls, and gains nothing.
        kernel = replace(self._with_epilogue(kernel), options=("-fno-tree-slp-vectorize",))
        rows = self.problem.m if self.problem.activations else 0
        scratch = *plan.scratch_bytes, rows * self.problem.k, 4 * rows
        return [Launch(kernel, (np.array(plan, np.int64), *map(Scratch, scratch)))]

    def prune_reason(self, case: Case) -> str | None:
        options = self.options(case)
        for name, (_, least, most) in _OPTIONS.items():
            if not least <= options[name] <= most:
                return f"{name} must be from {least} to {most}"
        method, plan = self._plan(case)
        repacks_a, repacks_b = case.variant.repacks
        if options["unpacked"] & (repacks_a + 2 * repacks_b):
            return "an operand cannot be both unpacked and repacked"
        if method.dot and (repacks_a or repacks_b or options["unpacked"]):
            return "dot products read both operands in place, so take neither repacking nor unpacked"
        if reason := self._planner.prune_reason(method):
            return reason
        lanes, view = self._planner.lanes, self._planner.views[method.swap, method.dot]
        if reason := self._planner.tiling_prune_reason(method, plan):
            return reason
        if method.dot and not view.weights and min(plan.step, plan.k) < lanes * self._planner.depth:
            return "dot products need a step of at least a vector"
        if method.b_source == IN_PLACE and view.b.blocked and plan.tile_n % lanes and plan.tile_n < plan.n:
            return "a vector operand that is unpacked from blocks needs tiles of whole vectors"
        if method.a_source == method.b_source == IN_PLACE and case.l0_k != case.l1.k:
            return "with nothing packed, L0's k must equal L1's"
        if plan.split > 1 and view.grouped:
            return "a grouped product's k is not split"
        if plan.split > plan.blocks:
            return "k is split into more parts than it has L1 tiles"
        if plan.tasks > MAX_TASKS and view.scheduler != Scheduler.LISTED:
            return "there are too many tiles to count"
        return "its scratch needs too much memory" if sum(plan.scratch_bytes) > self.device.memory else None

    def cases(self, variant: Variant) -> Iterator[Case]:
        """The most promising of each method's tilings, and then the most promising of the rest."""
        leaders, others = [], []
        candidates, estimate = Candidates(self, self._planner), cache(self.estimate)
        for method in candidates.methods(variant):
            tilings = dict.fromkeys(candidates.tilings(variant, method))
            ranked = sorted((case for case in tilings if not self.prune_reason(case)), key=estimate)
            leaders += ranked[:3]
            others += ranked[3:]
        if not leaders:
            # Scratch for the usual tiles does not fit in memory, or the variant has no use here.
            small = self.case(variant, Tile(48, 64, 64), 64, (1, 0))
            if not self._planner.prune_reason(self._plan(small)[0]):
                yield small
            return
        limit = 2 * min(map(estimate, leaders))
        promising = [case for case in leaders + sorted(others, key=estimate) if estimate(case) <= limit]
        yield from promising[: MAX_CASES // 2 if any(variant.repacks) else MAX_CASES]


def _operand_macros(view: Problem) -> dict[str, int | str]:
    macros: dict[str, int | str] = {}
    for name, operand, storage in zip("ABC", view.operands, view.storages, strict=True):
        macros |= {
            f"{name}_TYPE": operand.dtype.upper(),
            f"{name}_BY_ROW": int(operand.by_row),
            f"{name}_GROUP": storage.group,
            f"{name}_PIECE": storage.piece if operand.blocked else 0,
            f"{name}_PIECES_FIRST": int(operand.pieces_first),
        }
    return macros
