"""A dense product as a task for the tuner."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from tilewright.core.errors import InputError
from tilewright.core.integers import ceil_div
from tilewright.core.program import Launch
from tilewright.gemm import reference
from tilewright.gemm.engines import Engines
from tilewright.gemm.engines.case import Case, Kind
from tilewright.gemm.problem import Problem, Scheduler
from tilewright.gemm.space.catalogue import Catalogue
from tilewright.gemm.spelling import config_of, description_of
from tilewright.runtime import host
from tilewright.runtime.cache import digest
from tilewright.runtime.device import DeviceInfo
from tilewright.tuning.space import Config, Listed, Union, config_key
from tilewright.tuning.strategies.context import ESTIMATE
from tilewright.tuning.task import Task, Timing
from tilewright.tuning.verify import Check
from tilewright.tuning.versions import code_digest

_MAX_COPIES = 128
_MAX_COPIED_BYTES = 1 << 30
_WIDEST_LOAD = 16
# A product of this many operations makes a GPU throttle its clock.
_THROTTLING_FLOPS = 1e10
# Operations a second that even a poor tiling reaches, on one core or multiprocessor.
_SLOWEST = {"cpu": 5e8, "opencl": 2e8, "cuda": 1e10}
# The 16-bit operations a second that one of Hopper's multiprocessors can sustain within the power limit.
_HOPPER_RATE = 6e12


def copies_to_rotate(problem: Problem, device: DeviceInfo) -> int:
    """The sets of operands to time on in rotation, so that the inputs have left a GPU's cache on reuse."""
    wanted = 1 + ceil_div(2 * device.cache_bytes, 1 + sum(problem.nbytes[:2]))
    # A large output pushes the inputs out by itself.
    return min(wanted, _MAX_COPIES, max(_MAX_COPIED_BYTES // (1 + sum(problem.nbytes)), 2))


def heuristic(problem: Problem, device: DeviceInfo) -> Case:
    """The case of the default space with the lowest estimated time."""
    task = GemmTask(problem, Catalogue.default(problem, device).distinct, device)
    return task.case(task.heuristic())


def require_room(problem: Problem, device: DeviceInfo) -> None:
    """Raises unless there is memory for the two checks, and for operands repacked in float32."""
    needed = 4 * sum(problem.nbytes) + sum(
        8 * math.prod(problem.shape_of(each, problem.m)) for each in problem.extras
    )
    host.require_memory(needed, f"tuning {problem}")
    if needed > device.memory:
        raise InputError(
            f"tuning {problem} needs about {needed / 1e9:.1f} GB, and {device} has "
            f"{device.memory / 1e9:.1f} GB"
        )


def _timing(problem: Problem, device: DeviceInfo) -> Timing:
    nbytes = sum(problem.nbytes)
    # A stack of matrices is made by several threads, and so takes less time.
    stacked = problem.scheduler == Scheduler.SLICED and min(problem.groups, host.default_threads()) >= 4
    timing = Timing(
        timeout=30.0 + 2e-8 * nbytes + 20 * problem.flops / (device.units * _SLOWEST[device.kind]),
        copies=copies_to_rotate(problem, device),
        varies_alignment=True,
        cold_build=1.5 if device.kind == "opencl" else 0.6,
        handover=0.15 + 2e-9 * (nbytes - problem.nbytes[1] / 2 if stacked else nbytes),
    )
    if device.kind == "cpu":
        return replace(timing, sampling_seconds=0.02, comparison_seconds=0.2)
    if problem.flops >= _THROTTLING_FLOPS:
        # The GPU's clock then swings by a tenth within tens of milliseconds, and good cases differ by less.
        return replace(timing, rounds=12, sampling_seconds=0.04, comparison_seconds=0.2)
    return replace(timing, rounds=1) if device.times_itself else timing


class GemmTask(Task):
    keeps_worker = True

    def __init__(self, problem: Problem, cases: Sequence[Case], device: DeviceInfo, seed: int = 0) -> None:
        self.problem, self.device, self.seed = problem, device, seed
        self.engines = Engines(problem, device)
        self.cases = {config_key(config_of(case)): case for case in cases}
        self._estimates: dict[Case, float] = {}
        self.title = f"gemm {problem}"
        self.timing = _timing(problem, device)

    def case(self, config: Config) -> Case:
        return self.cases[config_key(config)]

    def estimate(self, case: Case) -> float:
        if (seconds := self._estimates.get(case)) is None:
            seconds = self._estimates[case] = self.engines.of(case).estimate(case)
        return seconds

    @cached_property
    def _lowest_estimate(self) -> Case:
        return min(self.cases.values(), key=self.estimate)

    def heuristic(self) -> Config:
        return config_of(self._lowest_estimate)

    def expected_time(self) -> float:
        return self.estimate(self.case(self.heuristic()))

    def floor(self, config: Config) -> float:
        problem, device = self.problem, self.device
        if not device.peak_bandwidth:
            return 0.0
        # Other types have no tensor cores here, and other GPUs' rates are not known.
        has_rate = device.capability == 90 and problem.a.itemsize <= 2
        rate = _HOPPER_RATE * device.units * 2 / problem.a.itemsize if has_rate else math.inf
        return max(sum(problem.nbytes) / device.peak_bandwidth, problem.flops / rate)

    def identity(self) -> tuple[str, str]:
        return self.title, code_digest("gemm")

    def scope(self) -> str:
        return digest(*sorted(self.cases))

    def features(self) -> dict[str, float]:
        problem = self.problem
        facts: dict[str, float] = {"m": problem.m, "n": problem.n, "k": problem.k, "groups": problem.groups}
        for name, operand, multiple in zip("abc", problem.operands, problem.line_multiples, strict=True):
            facts |= {
                f"{name}_bytes": operand.itemsize,
                f"{name}_by_row": int(operand.by_row),
                f"{name}_blocked": int(operand.blocked),
                f"{name}_alignment": math.gcd(multiple * operand.itemsize, _WIDEST_LOAD),
            }
        kinds = {
            kind.name.lower(): int(Kind.of(problem) is kind) for kind in Kind if kind.base is not Kind.BASIC
        }
        bits = problem.weights.bits if problem.weights else 0
        return facts | kinds | {"weight_bits": bits, "gated": int(problem.gated)}

    def coordinates(self, config: Config) -> Mapping[str, Any]:
        case = self.case(config)
        repacks = dict(zip(("repacks_a", "repacks_b"), case.variant.repacks, strict=True))
        tiling = {name: value for name, value in config.items() if name not in ("kind", "padding")}
        return tiling | repacks | self.engines.of(case).options(case) | {ESTIMATE: self.estimate(case)}

    def space(self) -> Union:
        groups = defaultdict(list)
        for case in self.cases.values():
            groups[case.variant, case.engine].append(config_of(case))
        return Union(tuple(map(Listed, groups.values())))

    def priors(self) -> Sequence[Config]:
        """The models are rough, so the best few of many tile shapes go before many of the best shape."""
        if self.device.kind == "cpu":
            count, per_shape, repeat_penalty = 40, 4, 0.0
        elif self.problem.flops >= _THROTTLING_FLOPS:
            # There may be time for only a few trials, so a shape's later cases give way to other shapes.
            count, per_shape, repeat_penalty = 16, 4, 0.04
        else:
            count, per_shape, repeat_penalty = 40, 7, 0.0
        estimates = {case: self.estimate(case) for case in self.cases.values()}
        seen: dict[object, set[float]] = defaultdict(set)
        chosen = {}
        for case in sorted(estimates, key=estimates.__getitem__):
            # Of cases that the model cannot tell apart, one will do.
            taken = seen[case.variant.repacks, case.engine, case.l1[:2]]
            if len(taken) < per_shape and estimates[case] not in taken:
                chosen[case] = estimates[case] * (1 + repeat_penalty * len(taken))
                taken.add(estimates[case])
        return [config_of(case) for case in sorted(chosen, key=chosen.__getitem__)[:count]]

    def describe(self, config: Config) -> str:
        return description_of(self.case(config))

    def admits(self, config: Config) -> bool:
        return config_key(config) in self.cases

    def build(self, config: Config) -> Sequence[Launch]:
        case = self.case(config)
        return self.engines.of(case).launches(case)

    def checks(self) -> Sequence[Check]:
        return [each.flat for each in reference.checks(self.problem, self.seed)]
