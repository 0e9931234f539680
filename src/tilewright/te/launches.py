"""From the shapes of a call's arrays to its sizes, and from those to its launches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.codegen.limits import Limits, check_launch
from tilewright.codegen.plan import GeneratedCode, Repeat, Step, struct_code
from tilewright.core.errors import InputError
from tilewright.core.program import Extents, Kernel, Launch, Scratch
from tilewright.ir.arithmetic import evaluate
from tilewright.ir.bounds_check import check_read
from tilewright.ir.dtypes import INDEX, ITEM_BYTES
from tilewright.ir.expr import Buffer, Expr, Var
from tilewright.ir.linear import Linear, linear
from tilewright.ir.text import expr_text
from tilewright.runtime.device import DeviceInfo

Values = Mapping[Var, int]


@dataclass(frozen=True)
class _Source:
    """An extent of an argument that is `var * times + rest`."""

    var: Var
    argument: int
    dimension: int
    times: int
    rest: Expr


@dataclass(frozen=True)
class _Queued:
    step: Step
    counters: tuple[int, ...]
    grid: Extents
    block: Extents


@dataclass(frozen=True)
class LaunchGeometry:
    """The launches of one call. Calls whose geometries are equal can share a program."""

    sizes: tuple[int, ...] = field(compare=False)
    queued: tuple[_Queued, ...] = field(compare=False)
    temporaries: Mapping[Buffer, int] = field(compare=False)
    key: str

    def launches(self, plan: GeneratedCode, macros: tuple[tuple[str, int], ...]) -> list[Launch]:
        scratch = {buffer: Scratch(nbytes) for buffer, nbytes in self.temporaries.items()}
        return [
            Launch(
                kernel_of(plan, each.step, macros),
                (*(scratch[buffer] for buffer in each.step.temporaries), *each.counters),
                each.grid or 1,
                each.block or 1,
            )
            for each in self.queued
        ]


def limits_of(device: DeviceInfo) -> Limits:
    is_pocl = bool(device.emulating_vector_bytes)
    return Limits(device.kind, device.block_threads, device.shared_bytes, is_pocl, device.cluster_blocks)


def kernel_of(plan: GeneratedCode, step: Step, macros: tuple[tuple[str, int], ...] = ()) -> Kernel:
    signature = "".join(map(struct_code, (*step.temporaries, *step.counters, *plan.trailing)))
    return Kernel(plan.source, step.entry, signature, macros, plan.options)


def steps_of(steps: Sequence[Step | Repeat]) -> Iterator[Step]:
    for step in steps:
        yield from [step] if isinstance(step, Step) else steps_of(step.steps)


class LaunchPlanner:
    def __init__(self, plan: GeneratedCode, limits: Limits, threads: int) -> None:
        self._plan, self._limits = plan, limits
        self._given = {plan.team: threads} if plan.team else {}
        self._sources = _sources(plan)

    def __call__(self, facts: Sequence[Any]) -> LaunchGeometry:
        """`facts` has each array's shape and each index scalar's value, in the order of the arguments."""
        plan = self._plan
        values = dict(self._given)
        for parameter, fact in zip(plan.parameters, facts, strict=True):
            if isinstance(parameter, Buffer) and len(fact) != len(parameter.shape):
                raise _mismatch(parameter, fact, "")
            if isinstance(parameter, Var) and parameter.dtype == INDEX:
                values[parameter] = fact
        for source in self._sources:
            extent = facts[source.argument][source.dimension]
            values[source.var] = (extent - evaluate(source.rest, values)) // source.times
        for parameter, fact in zip(plan.parameters, facts, strict=True):
            if not isinstance(parameter, Buffer):
                continue
            if tuple(fact) != (shape := tuple(evaluate(extent, values) for extent in parameter.shape)):
                varies = any(extent.variables for extent in parameter.shape)
                raise _mismatch(parameter, fact, f", which is {shape} in this call" if varies else "")
        for size in plan.sizes:
            if evaluate(size.value, values) < 0:
                given = ", ".join(sorted(f"{var.name} = {values[var]}" for var in size.value.variables))
                raise InputError(f"{size.message}, and this call has {given}")
        for read in plan.reads:
            check_read(read, values)
        queued = tuple(self._queued(plan.steps, values))
        temporaries = {
            buffer: max(evaluate(buffer.shape[0], values), 0) * ITEM_BYTES[buffer.dtype]
            for step in steps_of(plan.steps)
            for buffer in step.temporaries
        }
        key = repr(
            [[(q.step.entry, q.counters, q.grid, q.block) for q in queued], list(temporaries.values())]
        )
        return LaunchGeometry(tuple(values[var] for var in plan.variables), queued, temporaries, key)

    def _queued(self, steps: Sequence[Step | Repeat], values: Values) -> Iterator[_Queued]:
        for step in steps:
            if isinstance(step, Repeat):
                for turn in range(evaluate(step.extent, values)):
                    yield from self._queued(step.steps, {**values, step.counter: turn})
                continue
            grid, block = (tuple(evaluate(e, values) for e in extents) for extents in (step.grid, step.block))
            if grid and all(grid):
                check_launch(step.stage, grid, block, self._limits)
            yield _Queued(step, tuple(values[counter] for counter in step.counters), grid, block)


def _mismatch(parameter: Buffer, shape: Sequence[int], detail: str) -> InputError:
    declared = ", ".join(map(expr_text, parameter.shape)) + "," * (len(parameter.shape) == 1)
    return InputError(
        f"{parameter.name} has shape {tuple(shape)}, and the function needs ({declared}){detail}"
    )


def _sources(plan: GeneratedCode) -> list[_Source]:
    known = {plan.team, *(parameter for parameter in plan.parameters if isinstance(parameter, Var))}
    extents = [
        (argument, dimension, extent)
        for argument, parameter in enumerate(plan.parameters)
        if isinstance(parameter, Buffer)
        for dimension, extent in enumerate(parameter.shape)
    ]
    sources: list[_Source] = []
    for _ in plan.variables:
        for argument, dimension, extent in sorted(extents, key=lambda item: item[2].size):
            unknown, form = [var for var in extent.variables if var not in known], linear(extent)
            if len(unknown) == 1 and (times := form.stride(unknown[0])):
                rest = form.plus(Linear({unknown[0]: times}), -1).expr
                sources.append(_Source(unknown[0], argument, dimension, times, rest))
                known.add(unknown[0])
    if missing := [var.name for var in plan.variables if var not in known]:
        raise InputError(
            f"the var {missing[0]} cannot be found from the arguments' shapes; add it to the arguments"
        )
    return sources
