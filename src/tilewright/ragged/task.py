"""A plan as a task for the tuner: a configuration has a tiling for each class."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from functools import cached_property, lru_cache
from typing import Any

from tilewright.core.program import Kernel, Launch
from tilewright.ragged.engines.engine import Engine
from tilewright.ragged.problem import Problem
from tilewright.ragged.space.classes import Class
from tilewright.ragged.space.design import Design, Tiling
from tilewright.ragged.synthetic_inputs import check_of, length_of
from tilewright.runtime.cache import digest
from tilewright.tuning.space import Config, Listed, Space, Union
from tilewright.tuning.task import Task, Timing
from tilewright.tuning.verify import Check
from tilewright.tuning.versions import code_digest

# A class with less than this share of the work is not searched beyond the engine's guesses.
_TUNED_SHARE = 0.02
# Matrices that take this share of a GPU's cache will have left it when a program calls their plan again.
_COLD_SHARE = 1 / 8
_REMEMBERED_TILINGS = 4096


class _Tilings(Space):
    """A move changes the threads, or takes one class to a tiling that is much like its own."""

    def __init__(self, threads: Sequence[int], classes: Sequence[Sequence[Tiling]]) -> None:
        texts = {str(i): list(map(str, tilings)) for i, tilings in enumerate(classes)}
        super().__init__({"threads": threads, **texts})
        self._threads = Space({"threads": threads})
        self._classes = [Listed([vars(tiling) for tiling in tilings]) for tilings in classes]

    def neighbours(self, config: Config, reach: int | None = None) -> Iterator[Config]:
        for moved in self._threads.neighbours({"threads": config["threads"]}, reach):
            yield config | moved
        for i, listed in enumerate(self._classes):
            for near in listed.neighbours(vars(Tiling.parse(config[str(i)])), reach):
                yield config | {str(i): str(Tiling(**near))}


class RaggedTask(Task):
    """To be searched or verified, its problem must be compact: see `synthetic_inputs.compacted`."""

    keeps_worker = True

    def __init__(self, problem: Problem, classes: Sequence[Class], engine: Engine, seed: int) -> None:
        self.problem, self.classes, self.engine, self.seed = problem, classes, engine, seed
        shapes = "; ".join(f"{each.outputs} of {each}" for each in engine.geometries)
        self.title = f"ragged gemv {problem.dtypes[0]}: {shapes}"

    @cached_property
    def timing(self) -> Timing:  # type: ignore[override]
        cache_bytes, nbytes, copies = self.engine.device.cache_bytes, self.problem.matrix_bytes, 1
        if 0 < _COLD_SHARE * cache_bytes < nbytes < 3 * cache_bytes:
            copies += math.ceil(2 * cache_bytes / nbytes)
        return Timing(
            timeout=30.0 + 1e-7 * self.engine.cost,
            sampling_seconds=0.03,
            copies=copies,
            cold_build=0.1,
            handover=0.1 + 3e-6 * len(self.problem.a),
        )

    def design(self, config: Config) -> Design:
        tilings = (Tiling.parse(config[str(i)]) for i in range(len(self.classes)))
        return Design(self.engine.name, config["threads"], tuple(tilings))

    def identity(self) -> tuple[str, str]:
        """Plans of the same classes share their trials, if about as many outputs share a matrix."""
        problem = self.problem
        factors = [
            factor in (0, 1) and factor if isinstance(factor, float) else "each" for factor in problem.factors
        ]
        facts = [list(map(str, problem.dtypes)), factors, problem.y_in is None, self.engine.name]
        classes = [
            (astuple(replace(each, sharing=0)), self.engine.bundle_sizes(each))
            for each in self.engine.geometries
        ]
        return digest("ragged", facts, classes), code_digest("ragged")

    def expected_time(self) -> float:
        return self.engine.device.rough_seconds(self.problem.matrix_bytes)

    def scope(self) -> str:
        return digest(astuple(self.engine.pins))

    def features(self) -> dict[str, float]:
        """Only plans with as many classes have the same names, and so can warm-start each other."""
        problem = self.problem
        facts: dict[str, float] = {"outputs": len(problem.y), "terms": len(problem.a), "flops": problem.flops}
        facts["value_bytes"] = problem.dtypes[0].itemsize
        for i, each in enumerate(self.engine.geometries):
            sizes = {"height": each.height.mean, "width": each.width.mean, "terms": each.terms.mean}
            traits = {"by_column": each.by_column, "aligned": each.aligned, "sharing": each.sharing}
            facts |= {f"class{i}_{name}": round(float(value), 2) for name, value in (sizes | traits).items()}
        return facts

    def coordinates(self, config: Config) -> Mapping[str, Any]:
        numbers = {"threads": config["threads"]}
        for i in range(len(self.classes)):
            numbers |= _numbers(i, config[str(i)])
        return numbers

    @cached_property
    def _space(self) -> Union:
        engine, guesses = self.engine, self.engine.guesses()
        classes = []
        for i, geometry in enumerate(engine.geometries):
            tilings = [guess.tilings[i] for guess in guesses]
            if geometry.cost >= _TUNED_SHARE * engine.cost:
                tilings += engine.tilings(geometry)
            classes.append(list(dict.fromkeys(tilings)))
        threads = sorted({*engine.thread_counts(), *(guess.threads for guess in guesses)})
        return Union((_Tilings(threads, classes),))

    def space(self) -> Union:
        return self._space

    def priors(self) -> Sequence[Config]:
        return [
            {"threads": guess.threads, **{str(i): str(tiling) for i, tiling in enumerate(guess.tilings)}}
            for guess in self.engine.guesses()
        ]

    def admits(self, config: Config) -> bool:
        return config in self._space

    def describe(self, config: Config) -> str:
        return str(self.design(config))

    def prune_reason(self, config: Config) -> str | None:
        return self.engine.prune_reason(self.design(config))

    def kernels(self, config: Config) -> Sequence[Kernel]:
        return [self.engine.kernel(self.design(config))]

    def build(self, config: Config) -> Sequence[Launch]:
        return self.launches(self.design(config))

    def launches(self, design: Design) -> Sequence[Launch]:
        tables = self.engine.tables(design, self.problem, self.classes)
        launch = self.engine.launch(design, tables, (length_of(self.problem.a), length_of(self.problem.x)))
        return [replace(launch, args=(*launch.args, tables.records))]

    def checks(self) -> Sequence[Check]:
        return [check_of(self.problem, self.seed)]


@lru_cache(_REMEMBERED_TILINGS)
def _numbers(index: int, text: str) -> dict[str, Any]:
    return {f"{index} {name}": value for name, value in vars(Tiling.parse(text)).items()}
