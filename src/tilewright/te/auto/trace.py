"""A schedule as plain data: a list of primitives that can be replayed, and printed as Python."""

import keyword
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.core.errors import InputError
from tilewright.ir.expr import Buffer
from tilewright.te.schedule.schedule import Schedule, create_schedule
from tilewright.te.schedule.stage import thread_axis

LOOPS, TENSORS = "leaf_iter_vars", "tensors"
_RESERVED = "s", "te", "schedule"
_LONGEST_NAME = 24


class Name(str):
    """A variable of the schedule's Python, which holds a tensor or an axis."""


class StageOf(str):
    """The stage of the tensor with this name."""


class Thread(str):
    """A thread axis."""


@dataclass(frozen=True)
class Step:
    """`results = s[stage].primitive(*args, **options)`. With no stage, the primitive is the schedule's."""

    stage: Name | None
    primitive: str
    args: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()
    results: tuple[Name, ...] = ()

    @property
    def unpacks(self) -> bool:
        return self.primitive == LOOPS or len(self.results) > 1

    def __str__(self) -> str:
        listed = ", ".join(
            [*map(_text, self.args), *(f"{key}={_text(value)}" for key, value in self.options)]
        )
        ending = {LOOPS: "", TENSORS: f"[{listed}]"}.get(self.primitive, f"({listed})")
        call = f"{f's[{self.stage}]' if self.stage else 's'}.{self.primitive}{ending}"
        names = ", ".join(self.results)
        if self.unpacks and len(self.results) == 1:
            names = f"[{names}]"
        return f"{names} = {call}" if names else call


def _text(arg: Any) -> str:
    match arg:
        case Name():
            return arg
        case StageOf():
            return f"s[{arg}]"
        case Thread():
            return f'te.thread_axis("{arg}")'
        case str():
            return f'"{arg}"'
        case tuple():
            return f"[{', '.join(map(_text, arg))}]"
    return repr(arg)


@dataclass(frozen=True, repr=False)
class Trace:
    """It prints as a Python function of the tensors, and calling it does what that function does."""

    parameters: tuple[Name, ...]
    outputs: tuple[Name, ...]
    steps: tuple[Step, ...]

    def __call__(self, *tensors: Any) -> Schedule:
        return self.replay(tensors)[0]

    def replay(self, tensors: Sequence[Any]) -> tuple[Schedule, dict[Name, Any]]:
        """The schedule, and what each name stands for."""
        if len(tensors) != len(self.parameters):
            raise InputError(f"the schedule takes {', '.join(self.parameters)}, each as its own argument")
        values = dict(zip(self.parameters, tensors, strict=True))
        schedule = create_schedule([values[name] for name in self.outputs])

        def value_of(arg: Any) -> Any:
            match arg:
                case Name():
                    return values[arg]
                case StageOf():
                    return schedule[values[Name(arg)]]
                case Thread():
                    return thread_axis(str(arg))
                case tuple():
                    return list(map(value_of, arg))
            return arg

        for step in self.steps:
            result = getattr(schedule[values[step.stage]] if step.stage else schedule, step.primitive)
            if step.primitive == TENSORS:
                result = result[step.args[0]]
            elif step.primitive != LOOPS:
                result = result(*value_of(step.args), **{key: value_of(each) for key, each in step.options})
            values.update(zip(step.results, result if step.unpacks else [result], strict=False))
        return schedule, values

    def __repr__(self) -> str:
        lines = [f"s = te.create_schedule([{', '.join(self.outputs)}])", *map(str, self.steps), "return s"]
        head = f"from tilewright import te\n\n\ndef schedule({', '.join(self.parameters)}):"
        return "\n    ".join([head, *lines]) + "\n"


class Recorder:
    """Writes a trace. Nothing is scheduled until that is replayed."""

    def __init__(self, start: Trace | None = None, tensors: Mapping[Buffer, Name] | None = None) -> None:
        """It goes on from `start`, in which the tensors have those names."""
        self.tensor = dict(tensors or {}).__getitem__
        self.steps = list(start.steps) if start else []
        self._taken = {*_RESERVED, *(start.parameters if start else ())}
        self._taken.update(name for step in self.steps for name in step.results)

    def name(self, wish: str) -> Name:
        """A new identifier, made of the letters and digits of a user's name."""
        word = "_".join(re.findall(r"[A-Za-z0-9]+", wish))[:_LONGEST_NAME].rstrip("_")
        name = word = word if word[:1].isalpha() and not keyword.iskeyword(word) else f"v_{word}"
        count = 1
        while name in self._taken:
            name = f"{word}_{(count := count + 1)}"
        self._taken.add(name)
        return Name(name)

    def call(
        self, stage: Name | None, primitive: str, *args: Any, results: Iterable[str] = (), **options: Any
    ) -> list[Name]:
        """`results` are the wished names of what the primitive returns. Options of None are left out."""
        names = [self.name(wish) for wish in results]
        given = tuple((key, value) for key, value in options.items() if value is not None)
        self.steps.append(Step(stage, primitive, args, given, tuple(names)))
        return names

    def finish(self, parameters: Sequence[Name], outputs: Sequence[Name]) -> Trace:
        return Trace(tuple(parameters), tuple(outputs), tuple(self.steps))


def without_unused_names(trace: Trace) -> Trace:
    """Drops the steps that only name tensors or loops which no step then uses."""
    used: set[Any] = set()
    for step in trace.steps:
        for arg in step.stage, *step.args, *(value for _, value in step.options):
            used.update(arg if isinstance(arg, tuple) else [arg])
    steps = (s for s in trace.steps if s.primitive not in (LOOPS, TENSORS) or used.intersection(s.results))
    return Trace(trace.parameters, trace.outputs, tuple(steps))
