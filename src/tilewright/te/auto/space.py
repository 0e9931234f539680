"""The schedules of a problem: a choice of parameters for the sketch of each of its groups."""

import itertools
import math
import random
from collections.abc import Iterator
from functools import cached_property

from tilewright.ir import expr as ir
from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.grouping import Flat, Grouper, Node
from tilewright.te.auto.inlining import choose_inlined
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.sketches import sketch_of
from tilewright.te.auto.splitting import split_reductions
from tilewright.te.auto.trace import TENSORS, Name, Recorder, Trace, without_unused_names
from tilewright.te.schedule.schedule import Schedule, create_schedule
from tilewright.te.tensor.operations import Tensor
from tilewright.tuning.space import Config, Space

# A move is left out if the model takes it to be this much slower: a small move, and any move.
_SMALL_SLACK, _SLACK = 1.25, 2.0
_SMALL_MOVES = 24
# A group with less than this share of the time keeps its first guess.
_TUNED_SHARE = 0.02


class Schedules(Space):
    """All have the same groups. Long reductions have `split` times the parts that would fill the device.

    If it `is_plain`, every stage that is not inlined is a kernel of its own, of the simplest kind.
    """

    def __init__(self, problem: Problem, device: DeviceInfo, split: int, is_plain: bool = False) -> None:
        self._fixed = {"split": split, "plain": is_plain}
        recorder = Recorder()
        parameters = [recorder.name(arg.name) for arg in problem.args]
        outputs = [
            name for name, arg in zip(parameters, problem.args, strict=True) if _is_in(arg, problem.outputs)
        ]
        for position, tensor in enumerate(create_schedule(problem.outputs).tensors):
            if not _is_in(tensor, problem.tensors):
                recorder.call(None, TENSORS, position, results=[tensor.name])

        def replayed() -> tuple[Schedule, dict[ir.Buffer, Name]]:
            schedule, values = recorder.finish(parameters, outputs).replay(problem.args)
            return schedule, {each.buffer: name for name, each in values.items() if isinstance(each, Tensor)}

        schedule, self._names = replayed()
        named = len(recorder.steps)
        if split:
            split_reductions(recorder, problem, schedule, self._names, device, split)
        self.splits = recorder.steps[named:]
        if self.splits:
            schedule, self._names = replayed()
        inlined = choose_inlined(problem, schedule, device)
        for stage in reversed(inlined.stages):
            recorder.call(self._names[stage.op.buffers[0]], "compute_inline")
        self._start = recorder.finish(parameters, outputs)
        groups = (
            (Flat(Node(self._names[op.buffers[0]], op)) for op in inlined.ops.values())
            if is_plain
            else Grouper(problem, schedule, inlined, self._names, device).groups()
        )
        self.sketches = [sketch_of(group, problem, device) for group in groups][::-1]
        total = sum(each.seconds(each.priors[0]) for each in self.sketches)
        self._tuned = {
            i: each
            for i, each in enumerate(self.sketches)
            if each.seconds(each.priors[0]) >= _TUNED_SHARE * total
        }
        listed = {
            f"{i}.{name}": values
            for i, each in self._tuned.items()
            for name, values in each.parameters.items()
        }
        super().__init__({name: [value] for name, value in self._fixed.items()} | listed)

    def _own(self, config: Config, index: int) -> Config:
        sketch = self.sketches[index]
        return (
            {name: config[f"{index}.{name}"] for name in sketch.parameters}
            if index in self._tuned
            else sketch.priors[0]
        )

    @staticmethod
    def _named(index: int, own: Config) -> Config:
        return {f"{index}.{name}": value for name, value in own.items()}

    def seconds(self, config: Config) -> float:
        """By the sketches' models."""
        return sum(each.seconds(self._own(config, i)) for i, each in enumerate(self.sketches))

    def __contains__(self, config: Config) -> bool:
        return super().__contains__(config) and self.seconds(config) < math.inf

    def __iter__(self) -> Iterator[Config]:
        """Those near the priors. The rest are far too many, and most of them cannot run."""
        return itertools.chain(self.priors, *map(self.neighbours, self.priors))

    @cached_property
    def priors(self) -> list[Config]:
        found = []
        for rank in range(max((len(each.priors) for each in self._tuned.values()), default=1)):
            found.append(dict(self._fixed))
            for i, each in self._tuned.items():
                found[-1] |= self._named(i, each.priors[rank % len(each.priors)])
        return found

    def neighbours(self, config: Config, reach: int | None = None) -> Iterator[Config]:
        for i, sketch in self._tuned.items():
            own = self._own(config, i)
            limit = sketch.seconds(own) * (_SLACK if reach is None else _SMALL_SLACK)
            near = [each for each in sketch.neighbours(own) if sketch.seconds(each) < limit]
            yield from (
                config | self._named(i, each) for each in near[: None if reach is None else _SMALL_MOVES]
            )

    def sample(self, rng: random.Random) -> Config:
        """A few moves away from a prior."""
        config = rng.choice(self.priors)
        for _ in range(rng.randint(1, 3)):
            config = rng.choice([*self.neighbours(config), config])
        return config

    def trace(self, config: Config) -> Trace:
        recorder = Recorder(self._start, self._names)
        for i, sketch in enumerate(self.sketches):
            sketch.apply(recorder, self._own(config, i))
        return without_unused_names(recorder.finish(self._start.parameters, self._start.outputs))

    def describe(self, config: Config) -> str:
        parts = []
        for i, sketch in enumerate(self.sketches):
            own = self._own(config, i).items()
            words = [
                name if v is True else f"{name}={v}"
                for name, v in own
                if v is True or name == "vector" or v > 1
            ]
            parts.append(" ".join([f"{sketch.root.name}: {sketch.kind}", *words]))
        return "; ".join(parts)


def _is_in(arg: object, tensors: list[Tensor]) -> bool:
    return isinstance(arg, Tensor) and any(arg.buffer is each.buffer for each in tensors)
