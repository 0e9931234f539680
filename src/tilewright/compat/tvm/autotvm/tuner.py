"""`tvm.autotvm.tuner`. Each is one of Tilewright's strategies, so every candidate is verified."""

import json
import math
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.autotvm.callback import Callback
from tilewright.compat.tvm.autotvm.measure import ERROR_NUMBERS, MeasureInput, MeasureResult
from tilewright.compat.tvm.autotvm.space import Config
from tilewright.compat.tvm.autotvm.task import Task, logger
from tilewright.core.errors import CompileError
from tilewright.custom.tuning import tune
from tilewright.te.targets import device_of
from tilewright.tuning import space
from tilewright.tuning.records import Result, Trial
from tilewright.tuning.reference_check import ReferenceFailed

__getattr__ = missing_names("tvm.autotvm.tuner")

# A template's first configuration is often its slowest, and may pass the time limit.
_OTHER_REFERENCES = 4


class _Enough(Exception):
    """Early stopping."""


class Tuner:
    strategy = "model"

    def __init__(self, task: Task, *arguments: Any, **options: Any) -> None:
        self.task, self.space = task, task.config_space
        self.best_config: Config | None = None
        self.best_measure_pair: tuple[MeasureInput, MeasureResult] | None = None
        self.best_flops, self.best_iter = 0.0, 0
        self._reported: set[str] = set()
        self._entities = {
            name: {space.plain(json.loads(json.dumps(each.value, default=str))): each for each in entities}
            for name, entities in self.space.space_map.items()
        }

    def load_history(self, data_set: Any, min_seed_records: int = 0) -> None:
        """The search learns from the trial store, which has every earlier trial already."""

    def _config(self, config: space.Config) -> Config:
        return Config({name: entities[config[name]] for name, entities in self._entities.items()})

    def tune(
        self,
        n_trial: int,
        measure_option: dict[str, Any],
        early_stopping: int | None = None,
        callbacks: Sequence[Callback] = (),
        si_prefix: str = "G",
    ) -> None:
        """Trials of this task that the store has count among `n_trial`, and are logged as new ones are."""
        task, runner = self.task, measure_option["runner"]
        choices = space.Space({name: list(entities) for name, entities in self._entities.items()})
        limit, rng = len(self._reported) + n_trial, random.Random(0)
        kind, index = device_of(task.target)

        def schedule(**config: Any) -> Any:
            return task.instantiate(self._config(config))

        def report(result: Result) -> None:
            for trial in result.trials:
                if (key := space.config_key(trial.config)) not in self._reported:
                    self._reported.add(key)
                    self._report(trial, callbacks)
            if early_stopping and len(self._reported) >= self.best_iter + early_stopping:
                raise _Enough

        schedule.__name__ = task.name
        defaults = [None, *(choices.sample(rng) for _ in range(_OTHER_REFERENCES))]
        with suppress(_Enough):
            while limit and defaults:
                try:
                    result = tune(
                        schedule,
                        choices,
                        device=kind if index is None or kind == "cpu" else f"{kind}:{index}",
                        budget=math.inf,
                        trials=limit,
                        timeout=runner.timeout,
                        strategy=self.strategy,
                        progress=report,
                        cache=runner.cache,
                        default=defaults.pop(0),
                        flops=task.flop,
                    )
                except (ReferenceFailed, CompileError):
                    if not defaults:
                        raise
                    continue
                report(result)
                if result.interrupted:
                    raise KeyboardInterrupt
                return

    def _report(self, trial: Trial, callbacks: Sequence[Callback]) -> None:
        costs = (trial.seconds,) if trial.status == "ok" else (f"{trial.status}: {trial.detail}",)
        result = MeasureResult(costs, ERROR_NUMBERS[trial.status], trial.cost, time.time())
        measured = MeasureInput(self.task.target, self.task, self._config(trial.config))
        flops, count = self.task.flop / trial.time if trial.time else 0.0, len(self._reported)
        if trial.time and (not self.best_measure_pair or trial.time < self.best_measure_pair[1].costs[0]):
            self.best_config, self.best_measure_pair = measured.config, (measured, result)
            self.best_flops, self.best_iter = flops, count
        line = "No: %d\tGFLOPS: %.2f/%.2f\tresult: %s\t%s"
        logger.debug(line, count, flops / 1e9, self.best_flops / 1e9, result, measured.config)
        for callback in callbacks:
            callback(self, [measured], [result])


class RandomTuner(Tuner):
    strategy = "random"


class GridSearchTuner(Tuner):
    strategy = "exhaustive"


class XGBTuner(Tuner):
    """Its options are those of XGBoost, which is not used."""


class GATuner(Tuner):
    pass
