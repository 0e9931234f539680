"""A tensor expression as a task for the tuner."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

from tilewright.codegen.plan import GeneratedCode, fault_messages, size_variables
from tilewright.core.errors import ScheduleError
from tilewright.core.program import Kernel, Launch, Program
from tilewright.core.signature import Signature
from tilewright.runtime import host
from tilewright.runtime.cache import digest
from tilewright.runtime.device import Device, DeviceInfo
from tilewright.runtime.registry import open_device
from tilewright.te.auto.generating import Generator, GeneratorPool, ir_lock, launches_of
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.reads import cost_of
from tilewright.te.auto.reference import reference_of
from tilewright.te.auto.space import Schedules
from tilewright.te.auto.synthetic_inputs import Inputs
from tilewright.te.auto.trace import Trace
from tilewright.te.auto.verifier import ExpressionVerifier
from tilewright.te.launches import kernel_of, steps_of
from tilewright.te.lowering.lower import loops_of
from tilewright.te.schedule.schedule import create_schedule
from tilewright.te.tensor.operations import ComputeOp
from tilewright.tuning.space import Config, Union, config_key
from tilewright.tuning.task import Pruned, Task, Timing
from tilewright.tuning.verify import Check, Verifier
from tilewright.tuning.versions import code_digest

# How much more finely than fills the device long reductions are split, the likeliest first. 0 is not at all.
_SPLITS = 2, 8, 0
# In additions for each core or multiprocessor: what the reference may take before it is only a sample.
_REFERENCE_WORK = {"cpu": 3e8, "cuda": 3e8, "opencl": 3e7}
# Lowering takes about a quarter of the time that compiling does.
_CORES_A_LOWERER = 3
_HOPELESS = 3


class _Scheduled(dict[str, Any]):
    """A configuration as the worker gets it, which then need not derive the space."""

    trace: Trace


class ExpressionTask(Task):
    keeps_worker = True

    def __init__(self, problem: Problem, device: DeviceInfo, seed: int, name: str) -> None:
        self.problem, self.device, self.seed, self.name = problem, device, seed, name
        shapes = (" x ".join(map(str, problem.shape(each.buffer))) or "1" for each in problem.outputs)
        self.title = ", ".join(
            f"{each.name} ({shape})" for each, shape in zip(problem.outputs, shapes, strict=True)
        )
        self.work = sum(
            problem.iterations(op) * cost_of(op) for op in problem.ops if isinstance(op, ComputeOp)
        )
        self.timing = Timing(
            timeout=30 + 1e-8 * (self.work / device.units + problem.nbytes),
            sampling_seconds=0.03,
            varies_alignment=True,
            cold_build=0.5,
            handover=0.1,
            has_slow_sources=True,
        )
        self._codes: dict[str, GeneratedCode] = {}
        self._members: dict[tuple[int, bool], Schedules] = {}
        self._begun = itertools.count()
        self._traces: dict[str, Trace] = {}
        self._generator, lowerers = Generator(problem, device, name), host.cores() // _CORES_A_LOWERER
        self._pool = GeneratorPool(problem, device, name, lowerers) if lowerers else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problem, self.device, self.seed, self.name)

    def _member(self, split: int, is_plain: bool = False) -> Schedules:
        with ir_lock:
            if (split, is_plain) not in self._members:
                self._members[split, is_plain] = Schedules(self.problem, self.device, split, is_plain)
            return self._members[split, is_plain]

    def _home(self, config: Config) -> Schedules:
        return self._member(config["split"], config["plain"])

    @cached_property
    def _space(self) -> Union:
        members = [self._member(_SPLITS[0])]
        for split in _SPLITS[1:] if members[0].splits else ():
            if all(self._member(split).splits != each.splits for each in members):
                members.append(self._member(split))
        return Union(tuple(members))

    def space(self) -> Union:
        return self._space

    def heuristic(self) -> Config:
        return self._member(_SPLITS[0]).priors[0]

    def plain(self) -> Config:
        """The schedule that keeps every reduction in its written order."""
        return self._member(0, is_plain=True).priors[0]

    def priors(self) -> Sequence[Config]:
        ranks = (enumerate(each.priors) for each in self._space.members if isinstance(each, Schedules))
        return [
            config
            for _, config in sorted((pair for each in ranks for pair in each), key=lambda pair: pair[0])
        ]

    def check(self) -> bool:
        """Raises what is wrong under any schedule. Returns whether its kernels check indices as they run."""
        function, errors = loops_of(create_schedule(self.problem.outputs), self.problem.args, self.name, None)
        if errors:
            raise ScheduleError(errors[0])
        parts = function.parameters, (), size_variables(function), function.sizes, function.reads, ()
        launches_of(self.problem, GeneratedCode(self.name, self.device.kind, "", *parts), self.device)
        return bool(fault_messages(function.body))

    def identity(self) -> tuple[str, str]:
        return digest("expression", self.problem.identity), code_digest("te", "ir", "codegen")

    def features(self) -> dict[str, float]:
        """Expressions with the same sketches have the same names, and start from each other's best."""
        facts: dict[str, float] = {"work": self.work, "bytes": self.problem.nbytes}
        for i, sketch in enumerate(self._member(_SPLITS[0]).sketches):
            facts |= {f"{sketch.kind}{i}_size{axis}": size for axis, size in enumerate(sketch.shape)}
            reductions = sum(bool(node.op.fold) for node in (sketch.root, *sketch.members))
            facts[f"{sketch.kind}{i}_has_{reductions}_reductions"] = 1
        return facts

    def admits(self, config: Config) -> bool:
        return config in self._space

    def describe(self, config: Config) -> str:
        return self._home(config).describe(config)

    def prune_reason(self, config: Config) -> str | None:
        factor = self._home(config).seconds(config) / self._home(config).seconds(self._home(config).priors[0])
        return f"the model expects {factor:.0f} times the first guess's time" if factor > _HOPELESS else None

    def expected_time(self) -> float:
        return self._member(_SPLITS[0]).seconds(self.heuristic())

    def floor(self, config: Config) -> float:
        is_in_memory = self.device.peak_bandwidth and self.problem.nbytes > 2 * self.device.cache_bytes
        return self.problem.nbytes / self.device.peak_bandwidth if is_in_memory else 0.0

    def trace(self, config: Config) -> Trace:
        if isinstance(config, _Scheduled):
            return config.trace
        if (key := config_key(config)) not in self._traces:
            self._traces[key] = self._home(config).trace(config)
        return self._traces[key]

    def for_worker(self, config: Config) -> Config:
        sent = _Scheduled(config)
        sent.trace = self.trace(config)
        return sent

    def code(self, config: Config, pool: GeneratorPool | None = None) -> GeneratedCode:
        if (key := config_key(config)) not in self._codes:
            try:
                self._codes[key] = (pool or self._generator).generate(self.trace(config))
            except ScheduleError as error:
                raise Pruned(str(error)) from error
        return self._codes[key]

    def kernels(self, config: Config) -> Sequence[Kernel]:
        """All steps are in one source. The first candidate is lowered here, so as to start at once."""
        code = self.code(config, self._pool if next(self._begun) else None)
        return [kernel_of(code, step) for step in steps_of(code.steps)][:1]

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def build(self, config: Config) -> Sequence[Launch]:
        return launches_of(self.problem, self.code(config), self.device)

    def checks(self) -> Sequence[Check]:
        return self.verifier(open_device(self.device.name, self.device.threads)).checks

    def verifier(self, device: Device) -> Verifier:
        home = device if device.info.float64 else open_device("cpu")
        with ThreadPoolExecutor(1) as thread:
            inputs = Inputs(self.problem, self.seed)
            drawing = thread.submit(inputs.arrays)
            with ir_lock:
                reference = reference_of(
                    self.problem, inputs.grids, _REFERENCE_WORK[home.info.kind] * home.info.units
                )
                plain = Schedules(reference, home.info, _SPLITS[0], is_plain=True)
            code = Generator(reference, home.info, "reference").generate(plain.trace(plain.priors[0]))
            launches = launches_of(reference, code, home.info)
            if home.reads_host_memory:
                host.require_memory(Program(Signature(()), launches).scratch_bytes, f"verifying {self.title}")
            for each in launches[:1]:
                home.compile(each.kernel)
        return ExpressionVerifier(device, self.problem, drawing.result(), reference, launches, home)
